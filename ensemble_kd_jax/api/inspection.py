"""Shows what a run would read and drop, without a work directory and without JAX."""

import itertools
import os
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ensemble_kd_jax.cleaning.cleaner import CHUNK_SIZE, Cleaner, sample_pairs
from ensemble_kd_jax.cleaning.rules import LeakIndex
from ensemble_kd_jax.cleaning.statistics import summarize_lines
from ensemble_kd_jax.cleaning.tokens import Pair, TokenizedLines
from ensemble_kd_jax.config.data import DataConfig
from ensemble_kd_jax.config.loading import load_config
from ensemble_kd_jax.data.reasons import REASON_LABELS
from ensemble_kd_jax.errors import UserError
from ensemble_kd_jax.pipeline.work_directory import read_defaults_version
from ensemble_kd_jax.recipes.inputs import build_splits
from ensemble_kd_jax.report.inspection import format_inspection
from ensemble_kd_jax.stages.data import ReadTextStage

MAX_ROW_COUNT = 500_000  # Of the training files, after `data.skip`.
EXAMPLE_COUNT = 3  # For each reason.


@dataclass(frozen=True, repr=False)
class Inspection:
    """The result of `inspect_data`. It prints as `ekd inspect` does."""

    data: dict[str, Any]

    def __repr__(self) -> str:
        return format_inspection(self.data)


def inspect_data(
    config: str | os.PathLike[str],
    settings: Mapping[str, Any] | None = None,
    *,
    workdir: str | os.PathLike[str] | None = None,
) -> Inspection:
    """Describe the data of a run, as `ekd inspect` does.

    Args:
        config: The name of a preset, or the path of a config file.
        settings: Overrides by dotted key, as in {"data.dir": "corpus"}.
        workdir: A work directory whose defaults apply. It is not written to.
    """
    data = load_config(os.fspath(config), settings, read_defaults_version(workdir)).data
    splits = build_splits(data)
    pairs, train_record = _read_training_pairs(splits.raw_train, data)
    sample = sample_pairs(pairs)
    held_out = [(stage, list(stage.read_rows())) for stage in splits.all_held_out if stage not in splits.samples]
    for stage, rows in held_out:
        if not rows:
            raise UserError(f"There are no sentence pairs in {' and '.join(stage.origins)}.")
    cleaner = Cleaner(
        sample,
        valid=next((rows for stage, rows in held_out if stage.name == "valid"), ()),
        test_sources=(row[0] for stage, rows in held_out if stage.name != "valid" for row in rows),
    )
    held_out_records = [
        _summarize_split(stage, rows, len(rows)) | {"leaks": leak_count}
        for (stage, rows), leak_count in zip(held_out, _count_leaks(pairs, [rows for _, rows in held_out]), strict=True)
    ]
    return Inspection(
        {
            "languages": list(data.languages),
            "train": _summarize_split(splits.raw_train, sample, len(pairs)) | train_record,
            "held_out": held_out_records,
            "sampled_splits": [stage.name for stage in splits.samples],
            "cleaning": {"enabled": data.clean, **_summarize_cleaning(cleaner, sample)},
        }
    )


def _read_training_pairs(stage: ReadTextStage, data: DataConfig) -> tuple[list[Pair], dict[str, Any]]:
    """Return the pairs that the stages before cleaning select, up to MAX_ROW_COUNT, and counts of the rows read."""
    digests: set[int] = set()
    counts: Counter[str] = Counter()

    def is_selected(row: Pair) -> bool:
        if not all(row):
            counts["empty"] += 1
            return False
        is_duplicate = hash(row) in digests
        digests.add(hash(row))
        if is_duplicate:
            counts["duplicates"] += 1
        return not (is_duplicate and data.deduplicate)

    rows = itertools.islice(filter(is_selected, stage.read_rows()), data.skip, data.limit and data.skip + data.limit)
    pairs = list(itertools.islice(rows, MAX_ROW_COUNT))
    if not pairs:
        condition = f" after data.skip={data.skip}" if data.skip else ""
        raise UserError(f"There are no sentence pairs in {' and '.join(stage.origins)}{condition}.")
    record = {"empty": counts["empty"], "duplicates": counts["duplicates"], "deduplicate": data.deduplicate}
    return pairs, record | {"is_complete": next(rows, None) is None}


def _summarize_split(stage: ReadTextStage, sample: Sequence[Pair], pair_count: int) -> dict[str, Any]:
    sides = {name: summarize_lines([pair[index] for pair in sample]) for index, name in enumerate(("source", "target"))}
    return {"name": stage.name, "files": stage.origins, "pairs": pair_count, **sides}


def _count_leaks(pairs: Sequence[Pair], held_out_sets: Sequence[Sequence[Pair]]) -> list[int]:
    """Count, for each held-out set, the training pairs that have one of its sources."""
    indexes = [LeakIndex(row[0] for row in rows) for rows in held_out_sets]
    counts = [0] * len(indexes)
    for chunk in itertools.batched(pairs, CHUNK_SIZE):
        sources = TokenizedLines.from_lines([pair[0] for pair in chunk])
        for position, index in enumerate(indexes):
            counts[position] += int(index.find_leaks(chunk, sources).sum())
    return counts


def _summarize_cleaning(cleaner: Cleaner, sample: Sequence[Pair]) -> dict[str, Any]:
    dropped: dict[str, list[Pair]] = {reason: [] for reason in REASON_LABELS}
    for pair, reason in cleaner.classify_pairs(sample):
        if reason:
            dropped[reason].append(pair)
    return {
        "pairs": len(sample),
        "dropped": {reason: len(pairs) for reason, pairs in dropped.items()},
        "examples": {
            reason: list(map(list, dict.fromkeys(pairs)))[:EXAMPLE_COUNT] for reason, pairs in dropped.items()
        },
        "notes": cleaner.notes,
    }
