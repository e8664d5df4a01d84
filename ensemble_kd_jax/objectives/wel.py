"""The teachers' term of the WEL loss (Eq. 9): their forward passes and their mean probabilities.

`cross_entropy` adds those probabilities to the label's, so both terms of the loss take one pass over the logits.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from ensemble_kd_jax.data.batching import Batch
from ensemble_kd_jax.models.ensemble import StackedModels
from ensemble_kd_jax.nn.context import ForwardContext
from ensemble_kd_jax.nn.layers import gather_outside_layers
from ensemble_kd_jax.nn.ops import Weights, compute_logits, compute_softmax
from ensemble_kd_jax.runtime import sharding
from ensemble_kd_jax.runtime.tuning import ComputeConfig

TeacherStates = Float[Array, "rows teachers length model_dim"]


class TeacherOutputs(NamedTuple):
    """The last hidden states and the output layers of teachers of one architecture, and their weights in the target."""

    hidden: Float[Array, "teachers tokens model_dim"]
    projection: Float[Array, "teachers vocabulary model_dim"]
    mixture_weights: Float[Array, " teachers"]
    bias: Float[Array, "teachers vocabulary"] | None = None

    @classmethod
    def from_states(cls, group: StackedModels, states: TeacherStates, teacher_weight: float) -> "TeacherOutputs":
        hidden = lax.collapse(states.swapaxes(0, 1), 1, 3)
        return cls(hidden, sharding.gather_shards(group.projection), group.mixture_weights * teacher_weight, group.bias)


def run_teachers(group: StackedModels, batch: Batch, compute: ComputeConfig) -> TeacherStates:
    """The last hidden states of each member of `group`, without dropout."""

    def run_teacher(weights: Weights) -> Array:
        network = group.network_config.bind_params(gather_outside_layers(weights))
        return network(batch, ForwardContext(compute)).decoder[-1].astype(compute.precision)

    # Sequentially, so that activations and gathered embeddings take the memory of one teacher.
    states: Array = lax.map(run_teacher, group.weights)
    return states.swapaxes(0, 1)


def sum_teacher_probabilities(
    teachers: Sequence[TeacherOutputs], compute: ComputeConfig
) -> Float[Array, "tokens vocabulary"]:
    """Sum the probabilities of all `teachers` times their mixture weights."""

    def add_teacher(total: Array, teacher: TeacherOutputs) -> tuple[Array, None]:
        logits = compute_logits(teacher.hidden, teacher.projection, teacher.bias, compute)
        return total + compute_softmax(logits, compute, teacher.mixture_weights), None

    total = jnp.zeros((teachers[0].hidden.shape[1], teachers[0].projection.shape[1]))
    for group in teachers:
        total, _ = lax.scan(add_teacher, total, group, unroll=compute.tuning.unrolls_teacher_softmax)
    return total
