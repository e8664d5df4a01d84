"""Token dropout, and consistency between two dropout masks (R-Drop; Liang et al., 2021)."""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from ensemble_kd_jax.data.batching import Batch
from ensemble_kd_jax.data.vocabulary import EOS_ID, MASK_ID
from ensemble_kd_jax.nn.context import ForwardContext
from ensemble_kd_jax.objectives.wel import TeacherOutputs
from ensemble_kd_jax.runtime.tuning import ComputeConfig


def drop_tokens(batch: Batch, rate: float, context: ForwardContext) -> Batch:
    """Replace each subword of the source and of the decoder's input by the mask token, with probability `rate`.

    Augmented rows are exempt, since a masked subword in a span would teach a model to invent one.
    """

    def mask_tokens(tokens: Array, context: ForwardContext) -> Array:
        is_dropped = context.generate_bits(tokens.shape) < jnp.asarray(rate * 2.0**32).astype(jnp.uint32)
        if batch.is_augmented is not None:
            is_dropped &= ~batch.is_augmented[:, None]
        return jnp.where(is_dropped & (tokens > EOS_ID), MASK_ID, tokens)

    return batch._replace(
        source=mask_tokens(batch.source, context), inputs=mask_tokens(batch.inputs, context.skip_streams(1))
    )


def duplicate_rows(batch: Batch) -> Batch:
    """Append a copy of every row with another seed. Each of the two has half the row's weight."""
    doubled: Batch = jax.tree.map(lambda x: jnp.concatenate([x, x]), batch)
    return doubled._replace(weights=doubled.weights / 2, seeds=jnp.concatenate([batch.seeds, ~batch.seeds]))


def add_consistency_teacher(
    teachers: tuple[TeacherOutputs, ...],
    hidden: Float[Array, "tokens model_dim"],
    projection: Float[Array, "vocabulary model_dim"],
    bias: Float[Array, " vocabulary"] | None,
    weight: float,
    compute: ComputeConfig,
) -> tuple[TeacherOutputs, ...]:
    """Give `weight` of each token's target to the prediction of its copy, for a batch from `duplicate_rows`.

    To first order in the difference of the two predictions, the gradient is proportional to that of R-Drop with
    alpha = weight / (1 - weight). As one more teacher, it needs no second pass over the vocabulary.
    """
    copy = TeacherOutputs(
        hidden=jnp.roll(hidden, len(hidden) // 2, 0)[None].astype(compute.precision),
        projection=projection[None].astype(compute.precision),
        mixture_weights=jnp.full(1, weight),
        bias=None if bias is None else bias[None],
    )
    others = (group._replace(mixture_weights=(1 - weight) * group.mixture_weights) for group in teachers)
    return *others, lax.stop_gradient(copy)
