"""Compares any systems' translations with a baseline's."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from ensemble_kd_jax.api.evaluation import parse_metric_command, read_plain_rows
from ensemble_kd_jax.data import markup, text
from ensemble_kd_jax.errors import UserError
from ensemble_kd_jax.evaluation import metrics
from ensemble_kd_jax.evaluation.bootstrap import compare_line_scores
from ensemble_kd_jax.evaluation.external_metric import Segment

if TYPE_CHECKING:
    from ensemble_kd_jax.api.inference import Model

PathLike = str | os.PathLike[str]
type Text = PathLike | Iterable[str]  # The path of a file, or its lines.


def compare_systems(
    baseline: "Text | Model",
    *systems: "Text | Model",
    references: Text | Sequence[Text],
    language: str,
    source: Text | None = None,
    metric: str | None = None,
    page: PathLike | None = None,
    encoding: str = "utf-8",
) -> dict[str, Any]:
    """Do what `ekd compare` does, and return the object that it prints with --json.

    Args:
        baseline: The path of a file of translations, a list of translations, a model's directory, or a `Model`.
        *systems: The systems to compare with `baseline`, in the same forms.
        references: A path or a list of strings. Several reference sets are a list of `Path` objects or of lists.
        language: The target language code, which selects BLEU's tokenizer.
        source: A path or a list of strings. Models, and a `metric` that reads sources, require it.
        metric: The command line of an external metric.
        page: The HTML file to write, with the lines that differ most.
        encoding: The encoding of the files, as in --encoding.
    """
    reference_sets = _list_reference_sets(references)
    if not systems or not reference_sets:
        raise UserError("compare_systems requires a baseline, at least one system and at least one set of references.")
    command = parse_metric_command(metric, has_source=source is not None)
    system_inputs = {"baseline": baseline} | {f"system {number}": system for number, system in enumerate(systems, 1)}
    reference_inputs = {f"references {number}": lines for number, lines in enumerate(reference_sets, 1)}
    inputs: dict[str, Any] = system_inputs | reference_inputs | ({} if source is None else {"source": source})
    names = {label: os.fspath(value) if _is_path(value) else label for label, value in inputs.items()}
    model_labels = [label for label, system in system_inputs.items() if _is_model(system)]
    if model_labels and source is None:
        raise UserError(f"{names[model_labels[0]]} is a model, so it requires the text to translate: --source FILE.")
    page_path = None if page is None else _validate_page_path(page, filter(_is_path, inputs.values()))
    columns = read_columns({label: inputs[label] for label in inputs if label not in model_labels}, language, encoding)
    reference_columns = [columns[label] for label in reference_inputs]
    first_references = list(map(metrics.get_first_reference, zip(*reference_columns, strict=True)))
    sources = columns.get("source", [""] * len(first_references))
    if model_labels:
        from ensemble_kd_jax.api.inference import load  # Imports JAX.

        metrics.validate_tokenizer(first_references, language)
        if command:
            command.validate_output(sources, first_references)
        models = {label: load(inputs[label]) if _is_path(inputs[label]) else inputs[label] for label in model_labels}
        for label in model_labels:
            columns[label] = models.pop(label).translate(sources)  # `pop` frees the model's device memory.

    outputs = [columns[label] for label in system_inputs]
    results, line_scores, signature = metrics.compare_outputs(outputs, reference_columns, language)
    if command:
        segments = [segment for lines in outputs for segment in map(Segment, sources, lines, first_references)]
        line_scores = np.reshape(command.score_segments(segments), (len(outputs), -1)).T
        results["metric"] = compare_line_scores(line_scores)
    records: list[dict[str, Any]] = [{"name": names[label]} for label in system_inputs]
    for metric_key, system_results in results.items():
        for record, result in zip(records, system_results, strict=True):
            record |= result.to_dict(metric_key)
    comparison = {"baseline": records[0], "systems": records[1:], "lines": len(sources), "signature": signature}
    if page_path:
        from ensemble_kd_jax.report.differences import render_differences
        from ensemble_kd_jax.storage.files import write_bytes

        context = {label: columns[label] for label in ("source", *reference_inputs) if label in columns}
        content = render_differences(comparison, context, outputs, line_scores)
        write_bytes(page_path, content.encode(errors="replace"))  # A path may not be UTF-8.
    return comparison


def _is_path(value: object) -> bool:
    return isinstance(value, str | os.PathLike)


def _is_model(system: Any) -> bool:
    if _is_path(system):
        return os.fspath(system).startswith("gs:/") or Path(system).expanduser().is_dir()
    return hasattr(system, "translate")


def _list_reference_sets(references: Any) -> list[Text]:
    if _is_path(references):
        return [references]
    items = list(references)
    return [items] if any(isinstance(item, str) for item in items) else items


def _validate_page_path(page: PathLike, input_paths: Iterable[PathLike]) -> Path:
    path = Path(page).expanduser()
    if path.suffix.lower() not in (".html", ".htm") or path.is_dir() or not path.parent.is_dir():
        raise UserError(f"Cannot write the page {path}: it must be a .html file in a directory that exists.")
    if path.resolve() in (Path(input_path).expanduser().resolve() for input_path in input_paths):
        raise UserError(f"{path} is both an input and the page; its text would be lost.")
    return path.resolve()


def read_columns(texts: dict[str, Any], language: str, encoding: str) -> dict[str, Sequence[str]]:
    """Return the lines of each of `texts`, by label. Files are read as by `ekd evaluate`."""
    paths = {label: Path(value).expanduser() for label, value in texts.items() if _is_path(value)}
    columns: dict[str, Sequence[str]] = {}
    if paths:
        rows = read_plain_rows(list(paths.values()), language, encoding)
        columns |= zip(paths, zip(*rows, strict=True), strict=True)
    for label, lines in texts.items():
        if label not in paths:
            strings = ("" if line is None and label.startswith("references") else line for line in lines)
            columns[label] = text.validate_lines(strings, f"The {label}")
            markup.require_plain_text(columns[label], f"The {label}", language)
    line_counts = set(map(len, columns.values()))
    if len(line_counts) > 1 or 0 in line_counts:
        counts = " and ".join(f"{len(lines):,} in the {label}" for label, lines in columns.items())
        raise UserError(f"The texts must have the same, nonzero number of lines, but there are {counts}.")
    return columns
