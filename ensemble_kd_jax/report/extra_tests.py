"""Collects `test_sets` of report.json: a record for each test set of a run that has several."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from ensemble_kd_jax.data.datasets import label_corpora
from ensemble_kd_jax.recipes.experiment import Experiment
from ensemble_kd_jax.report.comparison import build_conclusion
from ensemble_kd_jax.report.external_metric import add_metric_scores
from ensemble_kd_jax.stages.evaluation import EvaluateStage, count_overlaps

ScoreCollector = Callable[[EvaluateStage, dict[str, Any], Path], dict[str, Any]]


def collect_test_sets(
    report: dict[str, Any], experiment: Experiment, work_directory: Path, collect_scores: ScoreCollector
) -> list[dict[str, Any]]:
    """Return each test set's name, counts, scores by system and conclusion. `report` describes the first set."""
    if not experiment.extra_tests:
        return []
    valid, first_test = experiment.inputs.text.held_out
    reports = [report]  # For each test set, the report that the run would have with only that set.
    for split, comparison, overlaps, metric_stages in experiment.extra_tests:
        sources = {split.name: split.read_lines(work_directory, "source")}
        counts = {
            "pairs": split.read_results(work_directory)["pairs"],
            **{key: overlap.get_counts(work_directory)[split.name] for key, overlap in overlaps.items()},
            "seen_in_valid": count_overlaps(sources, valid.read_lines(work_directory, "source"))[split.name],
        }
        significance = comparison.read_results(work_directory)["systems"]
        evaluations = {evaluation.system.name: evaluation for evaluation in comparison.evaluations}
        systems = {
            name: system | collect_scores(evaluations[name], significance[name], work_directory)
            for name, system in report["systems"].items()
        }
        reports.append(report | {"systems": systems, "data": report["data"] | {split.name: counts}})
        add_metric_scores(reports[-1], experiment.config.metric.name, metric_stages, work_directory)
    splits = [first_test, *(extra_test.split for extra_test in experiment.extra_tests)]
    return list(map(_build_record, label_corpora([split.files[0].path for split in splits]), reports))


def _build_record(name: str, report: dict[str, Any]) -> dict[str, Any]:
    scores = {system_name: system["test"] for system_name, system in report["systems"].items()}
    return {"name": name, **report["data"]["test"], "systems": scores, "verdict": build_conclusion(report)}
