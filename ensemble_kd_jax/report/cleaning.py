"""The report's record and sentences on cleaning."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from ensemble_kd_jax.data.reasons import format_reason_counts
from ensemble_kd_jax.pipeline.stage import Stage
from ensemble_kd_jax.stages.cleaning import CleanStage

_CORPUS_LABELS = {"train": "training pairs", "parent": "pairs of the parent"}


def collect_cleaning_records(stages: Sequence[Stage], work_directory: Path) -> dict[str, dict[str, Any]]:
    """Return the outcome of each cleaning stage, under "train" or "parent"."""
    records = {}
    for stage in stages:
        if isinstance(stage, CleanStage):
            results = stage.read_results(work_directory)
            records["parent" if stage.name.startswith("parent") else "train"] = {
                "pairs": results["pairs"] + sum(results["dropped"].values()),
                "dropped": results["dropped"],
                "file": stage.get_dropped_path(work_directory).relative_to(work_directory).as_posix(),
                "notes": results["notes"],
            }
    return records


def describe_cleaning(report: Mapping[str, Any]) -> Iterator[str]:
    """Yield a paragraph for each cleaned corpus."""
    for corpus, record in report.get("cleaning", {}).items():
        pairs = f"{record['pairs']:,} {_CORPUS_LABELS[corpus]}"
        if dropped_count := sum(record["dropped"].values()):
            counts = format_reason_counts(record["dropped"])
            summary = f"Cleaning dropped {dropped_count:,} of {pairs}: {counts}. They are in {record['file']}."
        else:
            summary = f"Cleaning kept all {pairs}."
        yield " ".join([summary, *record["notes"]])
