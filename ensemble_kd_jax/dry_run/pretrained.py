"""Times a pretrained teacher on a sample, if its weights are local."""

import itertools
import time
from collections.abc import Iterable
from typing import NamedTuple

from ensemble_kd_jax.config.decoding import DecodeConfig
from ensemble_kd_jax.stages.pretrained import MAX_SHARD_LINES, PretrainedModelStage

SAMPLE_SIZES = (4, 32, 256, MAX_SHARD_LINES)  # Larger batches are faster, so the sample grows while it is cheap.
MIN_PROBE_SECONDS = 2


class TeacherTiming(NamedTuple):
    start_seconds: float
    character_seconds: float

    def estimate_seconds(self, character_count: float) -> float:
        return self.start_seconds + character_count * self.character_seconds


def time_teacher(
    teacher: PretrainedModelStage, decode_config: DecodeConfig, sources: Iterable[str]
) -> TeacherTiming | None:
    """Return None if the weights are not downloaded yet. The teacher's languages are checked in either case."""
    lines = list(itertools.islice(sources, MAX_SHARD_LINES))
    started_at = time.perf_counter()
    with teacher.create_translator(decode_config, download_weights=False) as translator:
        if not translator.precision:
            return None
        start_seconds = time.perf_counter() - started_at
        for size in SAMPLE_SIZES:
            started_at = time.perf_counter()
            translator.generate_nbest(lines[:size])
            seconds = time.perf_counter() - started_at
            if seconds > MIN_PROBE_SECONDS or size >= len(lines):
                break
    return TeacherTiming(start_seconds, seconds / max(1, sum(map(len, lines[:size]))))
