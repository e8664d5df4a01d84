"""Aligns files of word vectors, and writes the mapped vectors, an induced dictionary and a report."""

import contextlib
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ensemble_kd_jax.align import files, quality
from ensemble_kd_jax.align.files import Vectors
from ensemble_kd_jax.align.linear import preprocess_vectors
from ensemble_kd_jax.align.mapping import align_spaces
from ensemble_kd_jax.config.transfer import AlignConfig
from ensemble_kd_jax.data import text
from ensemble_kd_jax.errors import UserError
from ensemble_kd_jax.storage.files import write_atomically, write_record

DATA_FILES = ("source.mapped.vec", "target.normalised.vec", "induced.tsv")
REPORT_FILE = "alignment.json"


class AlignmentInputs(NamedTuple):
    source_vectors: Path
    target_vectors: Path
    dictionary: Path | None = None
    test_dictionary: Path | None = None
    encoding: str = "utf-8"
    unsupervised: bool = False


def align_files(inputs: AlignmentInputs, output_directory: Path, config: AlignConfig, seed: int) -> dict[str, Any]:
    """Write DATA_FILES and REPORT_FILE into `output_directory`, and return the report."""
    _validate_output_directory(output_directory, [value for value in inputs if isinstance(value, Path)])
    # Dictionaries are small, so reading them first reports their errors early.
    seed_words, test_words = (
        files.read_dictionary(path, inputs.encoding) if path else []
        for path in (inputs.dictionary, inputs.test_dictionary)
    )
    source, skipped_source_count = files.parse_vector_file(inputs.source_vectors, inputs.encoding)
    target, skipped_target_count = files.parse_vector_file(inputs.target_vectors, inputs.encoding)
    if not (inputs.dictionary or inputs.unsupervised):
        seed_words = [(word, word) for word in source.words]
    seed_pairs, seed_coverage = _look_up_pairs(inputs.dictionary, seed_words, source, target)
    test_pairs, test_coverage = _look_up_pairs(inputs.test_dictionary, test_words, source, target)
    output_directory.mkdir(parents=True, exist_ok=True)

    alignment = align_spaces(source.matrix, target.matrix, seeds=seed_pairs, config=config, seed=seed)
    report: dict[str, Any] = {f"precision_at_{rank}": None for rank in quality.PRECISION_RANKS}
    report |= {"coverage": seed_coverage, "measured_on": None, "seed_coverage": seed_coverage, **alignment.results}
    report |= {"skipped_source_words": skipped_source_count, "skipped_target_words": skipped_target_count}
    if len(test_pairs):
        report |= quality.compute_precisions(quality.compute_gold_ranks(alignment.candidates, test_pairs))
        report |= {"coverage": test_coverage, "measured_on": "test dictionary"}
        report["test_words_in_seeds"] = len(np.intersect1d(test_pairs[:, 0], seed_pairs[:, 0]))
    elif "held_out" in report:
        report |= report["held_out"] | {"measured_on": "held-out seeds"}

    # The data files are renamed only after all of them are complete, and the report is written last.
    with contextlib.ExitStack() as stack:
        mapped_path, target_path, induced_path = (
            stack.enter_context(write_atomically(output_directory / name)) for name in DATA_FILES
        )
        files.write_vectors(mapped_path, Vectors(source.words, alignment.mapped))
        files.write_vectors(target_path, Vectors(target.words, preprocess_vectors(target.matrix)))
        induced = zip(source.words, alignment.neighbors, strict=True)
        induced_path.write_bytes(text.encode_lines(f"{word}\t{target.words[index]}" for word, index in induced))
        (output_directory / REPORT_FILE).unlink(missing_ok=True)
    write_record(output_directory / REPORT_FILE, report)
    return report


def _validate_output_directory(directory: Path, input_paths: list[Path]) -> None:
    output_paths = [directory / name for name in (*DATA_FILES, REPORT_FILE)]
    for input_path in input_paths:
        if any(path.exists() and path.samefile(input_path) for path in output_paths):
            raise UserError(f"{input_path} is an input and would be overwritten. Specify another output directory.")
    if directory.exists() and not directory.is_dir():
        raise UserError(f"{directory} is a file; the output must be a directory.")


def _look_up_pairs(
    path: Path | None, word_pairs: list[tuple[str, str]], source: Vectors, target: Vectors
) -> tuple[np.ndarray, float | None]:
    """Return the row indices of the pairs whose words have vectors, and the fraction of source words they cover."""
    source_rows, target_rows = ({word: row for row, word in enumerate(side.words)} for side in (source, target))
    pairs = [
        (source_rows[source_word], target_rows[target_word])
        for source_word, target_word in word_pairs
        if source_word in source_rows and target_word in target_rows
    ]
    if path and not pairs:
        raise UserError(
            f"No pair in {path} has a vector for both of its words. Its first, {word_pairs[0]}, must be a source word "
            "and then a target word, spelled as in the vector files."
        )
    coverage = len({row for row, _ in pairs}) / len({word for word, _ in word_pairs}) if word_pairs else None
    return np.array(pairs, int).reshape(-1, 2), coverage
