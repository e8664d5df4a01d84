"""Runs a plan's text stages on a sample of the text, in a temporary directory."""

import itertools
import math
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ensemble_kd_jax.data import text
from ensemble_kd_jax.pipeline.stage import MANIFEST_NAME, RESULTS_KEY, Stage, sort_topologically
from ensemble_kd_jax.stages.data import (
    CHUNK_SIZE,
    WEIGHTS_NAME,
    BitextStage,
    DeduplicateStage,
    MonolingualStage,
    ReadTextStage,
    SelectPairsStage,
)
from ensemble_kd_jax.stages.decoding import ExternalTranslationsStage
from ensemble_kd_jax.stages.splits import ConcatenateCorporaStage
from ensemble_kd_jax.stages.vocabulary import VocabularyStage
from ensemble_kd_jax.storage.files import get_directory_size, write_atomically, write_record

SAMPLE_PAIR_COUNT = 30_000  # A text with at least twice as many pairs is subsampled to about this many.
_RawTextStage = MonolingualStage | SelectPairsStage | DeduplicateStage | ReadTextStage


class StageCost(NamedTuple):
    seconds: float
    bytes: float


class SampledRun:
    """A work directory with subsampled text, and the factors that scale its measurements to the real run."""

    def __init__(self, stages: Sequence[Stage], directory: Path, work_directory: Path) -> None:
        self.directory = directory
        self._work_directory = work_directory
        self._scales: dict[str, float] = {}
        unsampled_stages = (source for stage in stages if _needs_unsampled_input(stage) for source in stage.inputs)
        self._unsampled_keys = {stage.key for stage in sort_topologically(unsampled_stages)}

    def get_scale(self, stage: Stage) -> float:
        """Return the size of the real stage's input divided by that of the sampled stage's."""
        text_inputs = (source for source in stage.inputs if not isinstance(source, VocabularyStage))
        return self._scales.get(stage.key) or max(map(self.get_scale, text_inputs), default=1.0)

    def run_stage(self, stage: Stage) -> StageCost:
        """Run `stage` on the sample, and extrapolate its cost linearly to the real input."""
        directory = stage.get_directory(self.directory)
        directory.mkdir(parents=True, exist_ok=True)
        scale = self.get_scale(stage)
        is_reused = isinstance(stage, _RawTextStage) and stage.is_done(self._work_directory)
        started_at = time.perf_counter()
        results = stage.read_results(self._work_directory) if is_reused else stage.run(self.directory)
        seconds = time.perf_counter() - started_at
        has_external_input = _has_external_input(stage)
        cost = StageCost(seconds if has_external_input else seconds * scale, get_directory_size(directory) * scale)
        if isinstance(stage, _RawTextStage):
            is_held_out = isinstance(stage, ReadTextStage) and not stage.is_training
            stride = (
                1 if is_held_out or stage.key in self._unsampled_keys else max(1, results["pairs"] // SAMPLE_PAIR_COUNT)
            )
            self._subsample_text(stage, self._work_directory if is_reused else self.directory, stride)
            results["pairs"] = math.ceil(results["pairs"] / stride)
            scale = stride if has_external_input or is_reused else stride * scale
        self._scales[stage.key] = scale
        write_record(directory / MANIFEST_NAME, {RESULTS_KEY: results})
        return cost

    def estimate_characters(self, bitext: BitextStage, side: str) -> float:
        return sum(map(len, bitext.read_lines(self.directory, side))) * self.get_scale(bitext)

    def estimate_text_bytes(self, bitext: BitextStage, side: str) -> float:
        return bitext.get_text_path(self.directory, side).stat().st_size * self.get_scale(bitext)

    def _subsample_text(self, stage: BitextStage, source_directory: Path, stride: int) -> None:
        for side in ("source", "target"):
            with write_atomically(stage.get_text_path(self.directory, side)) as path, path.open("wb") as file:
                lines = itertools.islice(stage.read_lines(source_directory, side), 0, None, stride)
                file.writelines(map(text.encode_lines, itertools.batched(lines, CHUNK_SIZE)))
        if (weights_path := stage.get_directory(source_directory) / WEIGHTS_NAME).exists():
            np.save(stage.get_directory(self.directory) / WEIGHTS_NAME, np.load(weights_path)[::stride])


def _needs_unsampled_input(stage: Stage) -> bool:
    """Whether the output size of `stage` is not proportional to its input size."""
    if isinstance(stage, SelectPairsStage):
        return bool(stage.skip or stage.limit)
    return isinstance(stage, DeduplicateStage | ConcatenateCorporaStage)


def _has_external_input(stage: Stage) -> bool:
    """Whether `stage` reads entire user files, however its input stages are sampled."""
    if isinstance(stage, MonolingualStage):
        return bool(stage.files)
    return isinstance(stage, ExternalTranslationsStage | ReadTextStage)
