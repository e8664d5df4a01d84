"""Stages that run the external metric of `metric.command`. No other stage depends on them."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ensemble_kd_jax.data import text
from ensemble_kd_jax.evaluation.external_metric import MetricCommand, Segment
from ensemble_kd_jax.pipeline.stage import Resources, Stage
from ensemble_kd_jax.stages.data import ReadTextStage
from ensemble_kd_jax.stages.evaluation import EvaluateStage
from ensemble_kd_jax.storage.files import compute_file_digest, write_bytes


@dataclass(frozen=True)
class _CommandStage(Stage[dict[str, Any]]):
    command: MetricCommand
    script_digests: tuple[str, ...]  # An edit of the metric's script computes the scores again.

    @property
    def runs_on(self) -> Resources:
        return "device"


@dataclass(frozen=True)
class ProbeMetricStage(_CommandStage):
    """Runs `command` on a few lines of `split`, to reject a broken command before any training."""

    kind = "metric-probe"
    validates_input = True
    split: ReadTextStage

    def run(self, work_directory: Path) -> dict[str, Any]:
        self.command.validate_output(*(self.split.read_lines(work_directory, side) for side in ("source", "target")))
        return {}


@dataclass(frozen=True)
class MetricStage(_CommandStage):
    """Stores the score of each line that `evaluation` translated. The results are the means by split name."""

    kind = "metric"
    evaluation: EvaluateStage

    @property
    def invalidating_inputs(self) -> list[Stage]:
        return self.inputs

    def read_scores(self, work_directory: Path, split: ReadTextStage) -> list[float]:
        return list(map(float, text.read_stored_lines(self._get_output_path(work_directory, split))))

    def _get_output_path(self, work_directory: Path, split: ReadTextStage) -> Path:
        return self.get_directory(work_directory) / f"{split.name}.txt"

    def run(self, work_directory: Path) -> dict[str, Any]:
        outputs = [self.evaluation.read_output(work_directory, split) for split in self.evaluation.splits]
        segments = [
            Segment(source, hypothesis, reference)
            for split, hypotheses in zip(self.evaluation.splits, outputs, strict=True)
            for (source, reference), hypothesis in zip(split.read_pairs(work_directory), hypotheses, strict=True)
        ]
        scores = iter(self.command.score_segments(segments))  # One call, since a neural metric is slow to load.
        results = {}
        for split, hypotheses in zip(self.evaluation.splits, outputs, strict=True):
            split_scores = [next(scores) for _ in hypotheses]
            write_bytes(self._get_output_path(work_directory, split), text.encode_lines(map(str, split_scores)))
            results[split.name] = statistics.fmean(split_scores)
        return results


def build_metric_stages(command_line: str, evaluations: Sequence[EvaluateStage]) -> tuple[Stage, ...]:
    """Return the probe and a `MetricStage` for each of `evaluations`, or no stages if `command_line` is empty."""
    if not command_line:
        return ()
    command = MetricCommand.from_string(command_line)
    digests = tuple(map(compute_file_digest, command.list_scripts()))
    return (
        ProbeMetricStage("metric-probe", command, digests, evaluations[0].splits[0]),
        *(
            MetricStage(f"metric-{evaluation.name.removeprefix('evaluate-')}", command, digests, evaluation)
            for evaluation in evaluations
        ),
    )
