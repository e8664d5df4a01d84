"""The report's record and table row on robustness."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ensemble_kd_jax.stages.robustness import RobustnessStage


def collect_robustness_record(stage: RobustnessStage, work_directory: Path) -> dict[str, Any]:
    """Return the measured system, its scores by split, and the file of the spans that it failed to copy."""
    results = stage.read_results(work_directory)
    record: dict[str, Any] = {"system": stage.system.name}
    for split in stage.splits:
        path = stage.get_failures_path(work_directory, split).relative_to(work_directory)
        record[split.name] = results[split.name] | {"failures": path.as_posix()}
    return record


def format_robustness_row(report: Mapping[str, Any]) -> dict[str, str]:
    """Return the cells of the robustness row by heading, or none if the report has no such record."""
    if "robustness" not in report:
        return {}
    split = report["verdict"]["split"]
    scores = report["robustness"][split]
    copied_count, probe_count = map(sum, zip(*scores["spans"].values(), strict=True))
    bleu_scores = {label: scores[f"{label}_bleu"] for label in ("plain", "capitals", "typos")}
    return {
        f"robustness ({split})": report["robustness"]["system"],
        "spans copied": f"{copied_count / probe_count:.1%} of {probe_count}",
        **{f"{label} BLEU": f"{bleu:.1f}" for label, bleu in bleu_scores.items() if bleu is not None},
    }
