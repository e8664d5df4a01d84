"""Plans the evaluation of a test set after the first, in stages of its own, so that adding one repeats no other."""

import dataclasses
from typing import NamedTuple

from ensemble_kd_jax.pipeline.stage import Stage
from ensemble_kd_jax.stages.data import ReadTextStage
from ensemble_kd_jax.stages.evaluation import OverlapStage, SignificanceTestStage
from ensemble_kd_jax.stages.external_metric import build_metric_stages


class ExtraTest(NamedTuple):
    split: ReadTextStage
    comparison: SignificanceTestStage  # Its evaluations have only `split`.
    overlaps: dict[str, OverlapStage]  # By their key in report.json.
    metric_stages: tuple[Stage, ...]


def build_extra_test(
    split: ReadTextStage, comparison: SignificanceTestStage, overlaps: dict[str, OverlapStage], metric_command: str
) -> ExtraTest:
    """Return copies of the first test set's `comparison`, evaluations and `overlaps` that read `split`."""
    evaluations = tuple(
        dataclasses.replace(evaluation, name=f"test-{evaluation.name}", splits=(split,))
        for evaluation in comparison.evaluations
    )
    return ExtraTest(
        split,
        dataclasses.replace(comparison, name=f"test-{comparison.name}", evaluations=evaluations),
        {
            key: dataclasses.replace(stage, name=f"test-{stage.name}", held_out=(split,))
            for key, stage in overlaps.items()
        },
        build_metric_stages(metric_command, evaluations),
    )
