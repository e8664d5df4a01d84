"""The stage that measures a system's robustness to spans, capitals and typos."""

import itertools
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ensemble_kd_jax.data import text
from ensemble_kd_jax.evaluation.robustness import MAX_LINE_COUNT, measure_robustness
from ensemble_kd_jax.stages.data import ReadTextStage
from ensemble_kd_jax.stages.evaluation import HeldOutDecodingStage
from ensemble_kd_jax.storage.files import write_bytes


@dataclass(frozen=True)
class RobustnessStage(HeldOutDecodingStage):
    """Its results are the `RobustnessScores` of `system` on up to MAX_LINE_COUNT lines of each split, by its name."""

    kind = "robustness"

    def get_failures_path(self, work_directory: Path, split: ReadTextStage) -> Path:
        """The file with the span, the source and the translation of each failed probe."""
        return self.get_directory(work_directory) / f"{split.name}-failures.tsv"

    def run(self, work_directory: Path) -> dict[str, Any]:
        from ensemble_kd_jax.decode.translator import Translator
        from ensemble_kd_jax.runtime.backend import get_backend

        translator = Translator(self.system.load_ensemble(work_directory), self.decode_config, get_backend())
        results = {}
        for split in self.splits:
            pairs = list(itertools.islice(split.read_pairs(work_directory), MAX_LINE_COUNT))
            results[split.name], failures = measure_robustness(translator.translate, pairs, split.languages[1])
            rows = (f"{probe.span}\t{probe.source}\t{translation}" for probe, translation in failures)
            write_bytes(self.get_failures_path(work_directory, split), text.encode_lines(rows))
        return results
