"""Adds the scores of `metric.command` to a run's report."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ensemble_kd_jax.evaluation.bootstrap import compare_line_scores
from ensemble_kd_jax.pipeline.stage import Stage
from ensemble_kd_jax.stages.external_metric import MetricStage


def add_metric_scores(report: dict[str, Any], name: str, stages: Sequence[Stage], work_directory: Path) -> None:
    """Add the scores of the `MetricStage`s among `stages`, with a paired bootstrap against the report's student."""
    stages_by_system = {stage.evaluation.system.name: stage for stage in stages if isinstance(stage, MetricStage)}
    if not stages_by_system:
        return
    report["metric"] = {"name": name}
    student_first = sorted(stages_by_system, key=lambda system: system != report["student"])
    *other_splits, last_split = stages_by_system[report["student"]].evaluation.splits
    line_scores = [stages_by_system[system].read_scores(work_directory, last_split) for system in student_first]
    for system, result in zip(student_first, compare_line_scores(np.transpose(line_scores)), strict=True):
        scores = report["systems"][system]
        scores[last_split.name] |= result.to_dict("metric")
        for split in other_splits:
            scores[split.name]["metric"] = stages_by_system[system].read_results(work_directory)[split.name]
