"""Scores of translations, and alignments of word vectors."""

import itertools
import math
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from ensemble_kd_jax.config.transfer import AlignConfig
from ensemble_kd_jax.data import markup, text
from ensemble_kd_jax.errors import UserError
from ensemble_kd_jax.evaluation.external_metric import MetricCommand, Segment

PathLike = str | os.PathLike[str]


def corpus_scores(hypotheses: Iterable[str], *references: Iterable[str | None], language: str) -> dict[str, Any]:
    """Return sacreBLEU's `bleu`, `chrf` and `signature` against one or more reference sets, as `ekd evaluate`.

    A reference that is empty or None is absent, if its sentence has another.
    """
    from ensemble_kd_jax.evaluation.metrics import score_rows

    columns = {"hypotheses": hypotheses}
    for number, lines in enumerate(references, 1):
        strings = lines if isinstance(lines, str) else ["" if line is None else line for line in lines]
        columns[f"references {number}"] = strings
    rows = text.validate_rows(columns)
    if not rows or not references:
        raise UserError("corpus_scores needs hypotheses and at least one set of references.")
    _require_plain_columns(rows, [f"The {name}" for name in columns], language)
    return score_rows(rows, language)


def score_files(
    paths: Sequence[Path],
    language: str,
    encoding: str,
    *,
    compound_split: bool,
    source_path: Path | None = None,
    metric: str | None = None,
) -> dict[str, Any]:
    """Score the hypotheses in `paths[0]` against the references in the other files, reading each file once.

    With the command line `metric`, the result also has `metric`, the mean of that command's scores.
    """
    from ensemble_kd_jax.evaluation.metrics import get_first_reference, score_rows

    command = parse_metric_command(metric, has_source=source_path is not None)
    if not command:
        if source_path:
            raise UserError("--source has no effect without --metric. Remove it.")
        return score_rows(read_plain_rows(paths, language, encoding), language, compound_split=compound_split)
    rows = list(read_plain_rows([*paths, source_path] if source_path else paths, language, encoding))
    scores = score_rows((row[: len(paths)] for row in rows), language, compound_split=compound_split)
    segments = [
        Segment(row[-1] if source_path else "", row[0], get_first_reference(row[1 : len(paths)])) for row in rows
    ]
    return scores | {"metric": math.fsum(command.score_segments(segments)) / len(segments)}


def parse_metric_command(metric: str | None, *, has_source: bool) -> MetricCommand | None:
    command = None if metric is None else MetricCommand.from_string(metric)
    if command and command.has_sources and not has_source:
        raise UserError(
            f"The metric command {metric!r} receives the sources, so it requires --source FILE. "
            "For a metric that reads no sources, put only {hypotheses} and {references} in the command."
        )
    return command


def read_plain_rows(paths: Sequence[Path], language: str, encoding: str) -> Iterator[tuple[str, ...]]:
    """Iterate over the rows of line-aligned files, after checking that their first lines are plain sentences."""
    rows = text.read_parallel(paths, encoding)
    sample: list[tuple[str, ...]] = []
    try:
        sample.extend(itertools.islice(rows, markup.SAMPLE_LINES))
    finally:  # Markup or a header row also causes unequal line counts, and is the more specific error.
        _require_plain_columns(sample, paths, language)
    if not sample:
        raise UserError(f"{paths[0]} and its references have no text.")
    return itertools.chain(sample, rows)


def _require_plain_columns(rows: Sequence[Sequence[str]], names: Sequence[object], language: str) -> None:
    for index, name in enumerate(names):
        markup.require_plain_text((row[index] for row in rows), name, language)


def align_vectors(
    source_vectors: PathLike,
    target_vectors: PathLike,
    output: PathLike,
    *,
    dictionary: PathLike | None = None,
    test_dictionary: PathLike | None = None,
    unsupervised: bool = False,
    encoding: str = "utf-8",
    seed: int = 1,
    **align_options: Any,
) -> dict[str, Any]:
    """Do what `ekd align` does, and return its report. `align_options` are the `align` keys."""
    # Deferred, so that the scoring commands start quickly.
    from ensemble_kd_jax.config.loading import build_config
    from ensemble_kd_jax.storage import gcs

    align_config = build_config(AlignConfig, align_options)
    if seed < 0:
        raise UserError(f"seed must be at least 0, not {seed}.")
    if dictionary and unsupervised:
        raise UserError("unsupervised=True and dictionary are mutually exclusive.")

    from ensemble_kd_jax.align.job import AlignmentInputs, align_files

    inputs = AlignmentInputs(
        gcs.fetch_path(source_vectors),
        gcs.fetch_path(target_vectors),
        gcs.fetch_path(dictionary) if dictionary else None,
        gcs.fetch_path(test_dictionary) if test_dictionary else None,
        encoding=encoding,
        unsupervised=unsupervised,
    )
    return align_files(inputs, gcs.require_local_path(output), align_config, seed)
