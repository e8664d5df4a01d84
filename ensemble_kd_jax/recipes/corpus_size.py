"""Counts a corpus's pairs while planning, for the defaults that follow its size."""

import itertools

from ensemble_kd_jax.config.data import DataConfig
from ensemble_kd_jax.recipes.input_cache import cache_per_command
from ensemble_kd_jax.stages.data import ReadTextStage


def count_pairs(raw_train: ReadTextStage, data: DataConfig, max_count: int = 1_000_000) -> int:
    """Return the number of training pairs before cleaning, up to `max_count`. A dataset is not opened."""
    limit = min(data.limit or max_count, max_count)
    return max(1, _count_rows(raw_train, data.skip, limit)) if raw_train.files else limit


@cache_per_command
def _count_rows(raw_train: ReadTextStage, skip: int, limit: int) -> int:
    return sum(1 for _ in itertools.islice(filter(all, raw_train.read_rows()), skip, skip + limit))
