"""What the training loop needs of an objective."""

import abc
from dataclasses import dataclass
from typing import Any

from jax import Array

from ensemble_kd_jax.data.batching import Batch
from ensemble_kd_jax.nn.ops import Weights
from ensemble_kd_jax.runtime.tuning import ComputeConfig

LossTerms = dict[str, tuple[Array, Array]]


@dataclass(frozen=True)
class Objective(abc.ABC):
    """A hashable, pure function that returns named (sum, count) terms. The loop minimizes the mean of "loss"."""

    network_config: Any
    compute: ComputeConfig

    @abc.abstractmethod
    def __call__(self, weights: Weights, loss_inputs: Any, batch: Batch) -> LossTerms:
        """`loss_inputs` holds the traced values that do not learn, such as the dropout rate and the teachers."""

    def compute_cacheable_states(self, loss_inputs: Any, batch: Batch) -> tuple[Array, ...]:
        """The frozen models' outputs that are the same in every epoch, as `batch.frozen_states` may supply them."""
        return ()

    def mark_sharded(self, loss_inputs: Any, shard_count: int) -> Any:
        """Mark the arrays of `loss_inputs` that `shard_count` devices may split among them."""
        return loss_inputs
