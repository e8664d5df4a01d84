"""Stages that score systems, and count held-out lines that occur in the training text."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

from ensemble_kd_jax.config.decoding import DecodeConfig
from ensemble_kd_jax.data import text
from ensemble_kd_jax.data.normalization import normalize_for_matching
from ensemble_kd_jax.errors import UserError
from ensemble_kd_jax.evaluation.metrics import compare_outputs, compute_half_bleu, compute_scores
from ensemble_kd_jax.pipeline.stage import Resources, Stage, StageResults
from ensemble_kd_jax.stages.data import BitextStage, ReadTextStage
from ensemble_kd_jax.stages.training import ModelStage
from ensemble_kd_jax.storage.files import write_bytes


class SignificanceTestResults(StageResults):
    systems: dict[str, dict[str, Any]]  # By system name.


def count_overlaps(held_out: Mapping[str, Iterable[str]], other_lines: Iterable[str]) -> dict[str, int]:
    """Count the lines of each `held_out` split that are in `other_lines`, after normalization and case folding."""
    line_counts = {name: Counter(map(normalize_for_matching, lines)) for name, lines in held_out.items()}
    shared_lines = set().union(*line_counts.values()).intersection(map(normalize_for_matching, other_lines))
    return {name: sum(counts[line] for line in shared_lines) for name, counts in line_counts.items()}


@dataclass(frozen=True)
class OverlapStage(Stage[dict[str, Any]]):
    """Counts the held-out sources that occur in `train`. The results are keyed by split name."""

    kind = "overlap"
    side: ClassVar[str] = "source"
    train: BitextStage
    held_out: tuple[ReadTextStage, ...]

    def run(self, work_directory: Path) -> dict[str, Any]:
        held_out = {split.name: split.read_lines(work_directory, self.side) for split in self.held_out}
        return {**count_overlaps(held_out, self.train.read_lines(work_directory, self.side)), "normalized": True}

    def get_counts(self, work_directory: Path) -> dict[str, Any]:
        """Return the counts by split. They are recomputed if the stored stage counted only exact matches."""
        results = self.read_results(work_directory)
        return results if results.get("normalized") else self.run(work_directory)


@dataclass(frozen=True)
class ReferenceOverlapStage(OverlapStage):
    """Counts the held-out references that occur in `train`."""

    kind = "reference-overlap"
    side = "target"


@dataclass(frozen=True)
class HeldOutDecodingStage(Stage[dict[str, Any]]):
    """A stage that runs `system` on the held-out `splits`. The results are keyed by split name."""

    system: ModelStage
    splits: tuple[ReadTextStage, ...]
    decode_config: DecodeConfig = field(metadata={"serialized_name": "settings"})

    @property
    def runs_on(self) -> Resources:
        return "device"

    @property
    def invalidating_inputs(self) -> list[Stage]:
        return self.inputs


@dataclass(frozen=True)
class EvaluateStage(HeldOutDecodingStage):
    """Stores and scores the translations of each split."""

    kind = "evaluate"

    def get_output_path(self, work_directory: Path, split: ReadTextStage) -> Path:
        return self.get_directory(work_directory) / f"{split.name}.txt"

    def read_output(self, work_directory: Path, split: ReadTextStage) -> list[str]:
        """Return the translations of `split`, one for each of its pairs."""
        path = self.get_output_path(work_directory, split)
        expected_count = split.read_results(work_directory)["pairs"]
        try:
            *lines, remainder = path.read_bytes().decode().split("\n")
            if len(lines) == expected_count and not remainder:
                return lines
        except (FileNotFoundError, UnicodeDecodeError):
            pass
        raise UserError(
            f"Stage {self.key} is corrupt: {path.name} does not have {expected_count:,} complete lines. "
            f"Delete {self.get_directory(work_directory)} and run the same command to rebuild it."
        )

    def run(self, work_directory: Path) -> dict[str, Any]:
        from ensemble_kd_jax.decode.translator import Translator
        from ensemble_kd_jax.runtime.backend import get_backend

        translator = Translator(self.system.load_ensemble(work_directory), self.decode_config, get_backend())
        results: dict[str, Any] = {}
        for split in self.splits:
            hypotheses = translator.translate(list(split.read_lines(work_directory, "source")))
            results[split.name] = self._store_and_score(hypotheses, split, work_directory)
        return results | {"precision": translator.precision}

    def _store_and_score(self, hypotheses: list[str], split: ReadTextStage, work_directory: Path) -> Mapping[str, Any]:
        write_bytes(self.get_output_path(work_directory, split), text.encode_lines(hypotheses))
        references = list(split.read_lines(work_directory, "target"))
        return compute_scores(hypotheses, [references], split.languages[1])


@dataclass(frozen=True)
class SignificanceTestStage(Stage[SignificanceTestResults]):
    """Computes each system's left and right BLEU on the last split, and its paired bootstrap against the first."""

    kind = "compare"
    evaluations: tuple[EvaluateStage, ...]

    @property
    def invalidating_inputs(self) -> list[Stage]:
        return self.inputs

    def run(self, work_directory: Path) -> SignificanceTestResults:
        split = self.evaluations[0].splits[-1]
        names = [evaluation.system.name for evaluation in self.evaluations]
        outputs = [evaluation.read_output(work_directory, split) for evaluation in self.evaluations]
        references = list(split.read_lines(work_directory, "target"))
        bootstrap_results = compare_outputs(outputs, [references], split.languages[1]).results["bleu"]
        half_scores = compute_half_bleu(outputs, references, split.languages[1])
        rows = zip(names, bootstrap_results, half_scores, strict=True)
        return {
            "systems": {
                name: {"interval": result.interval, "p_value": result.p_value} | scores for name, result, scores in rows
            }
        }
