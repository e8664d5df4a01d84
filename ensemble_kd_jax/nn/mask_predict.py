"""Mask-Predict's network: the Transformer with a bidirectional decoder, and a head for the target's length."""

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jaxtyping import Float, Int, Shaped

from ensemble_kd_jax.data.batching import Batch
from ensemble_kd_jax.data.vocabulary import EOS_ID
from ensemble_kd_jax.nn.attention import create_segment_mask
from ensemble_kd_jax.nn.configs import TransformerConfig
from ensemble_kd_jax.nn.layers import Hidden, Linear, Rng
from ensemble_kd_jax.nn.transformer import Transformer
from ensemble_kd_jax.runtime.kernels import Mask, compute_dot
from ensemble_kd_jax.runtime.tuning import ComputeConfig

LENGTH_OFFSETS = np.arange(-128, 128)  # The length head's classes: the target's length minus the source's.


class MaskPredictTransformer(Transformer):
    """A target is its slots and then the EOS token, which is never masked. A slot's own state predicts it."""

    is_causal = False

    def __init__(self, config: TransformerConfig, rng: Rng) -> None:
        super().__init__(config, rng)
        self.length = Linear(config.architecture.width, len(LENGTH_OFFSETS), rng)
        # Adam would take thousands of steps to learn that large offsets are rare.
        self.length.bias = nnx.Param(-2 * np.log1p(np.abs(LENGTH_OFFSETS), dtype=np.float32))

    def compute_length_logits(
        self, encoded: Hidden, batch: Batch, compute: ComputeConfig
    ) -> Float[Array, "rows length offsets"]:
        """The logits at each target position, from the mean of its own source's states."""
        is_sentence_source = create_segment_mask(batch.target_segments, batch.source_segments)
        total = compute_dot(is_sentence_source.astype(encoded.dtype), encoded, transposed=False, dtype=encoded.dtype)
        mean = total / jnp.maximum(1, is_sentence_source.sum(-1, keepdims=True, dtype=jnp.float32))
        return self.length(mean, compute).astype(jnp.float32)


def create_slot_mask(batch: Batch) -> Mask:
    """For each target position, the slots of its sentence."""
    return create_segment_mask(batch.target_segments, batch.target_segments) & (batch.labels > EOS_ID)[:, None]


def compute_ranks(values: Shaped[Array, "rows length"], mask: Mask) -> Int[Array, "rows length"]:
    """For each position, how many of those in its `mask` have a lower value, or the same value and a lower index."""
    value = values[:, :, None]
    other = values[:, None]
    return (mask & ((other < value) | ((other == value) & jnp.tri(values.shape[1], k=-1, dtype=bool)))).sum(-1)
