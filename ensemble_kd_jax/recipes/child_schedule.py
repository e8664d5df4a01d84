"""Derives the training steps and the learning rate of a child from the size of its corpus."""

import dataclasses
import math

from ensemble_kd_jax.config.training import TrainConfig
from ensemble_kd_jax.config.transfer import ChildConfig
from ensemble_kd_jax.recipes.builder import scale_steps

TOKEN_SCALE = 10_300  # A child trains on this many target tokens times the square root of its pair count.
FULL_RATE_PAIR_COUNT = 10_000  # From this size, a child has the parent's learning rate.
MIN_LEARNING_RATE_FACTOR = 0.3  # That of 2,000 pairs.


def derive_child_train_config(train_config: TrainConfig, child: ChildConfig, pair_count: int) -> TrainConfig:
    """Return the parent's `train_config` with the values of `child`. Unset factors follow `pair_count`."""
    token_count = min(TOKEN_SCALE * math.sqrt(pair_count), train_config.steps * train_config.batch_tokens)
    steps = math.ceil(token_count / child.batch_tokens)
    size_factor = min(1, max(MIN_LEARNING_RATE_FACTOR, round((pair_count / FULL_RATE_PAIR_COUNT) ** 0.75, 2)))
    return dataclasses.replace(
        train_config,
        steps=scale_steps(train_config.steps, child.steps_factor) if child.steps_factor else steps,
        learning_rate=train_config.learning_rate * (child.learning_rate_factor or size_factor),
        batch_tokens=child.batch_tokens,
        dropout=child.dropout,
        consistency_weight=(
            train_config.consistency_weight if child.consistency_weight is None else child.consistency_weight
        ),
        validate_every=child.validate_every,
    )
