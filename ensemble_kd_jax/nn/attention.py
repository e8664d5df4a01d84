"""Multi-head attention and its masks. The cache is an explicit value that the caller owns."""

import jax.numpy as jnp
from flax import nnx
from jax import Array
from jaxtyping import Int

from ensemble_kd_jax.config.architecture import Architecture
from ensemble_kd_jax.nn.layers import Hidden, Linear, Rng
from ensemble_kd_jax.runtime.kernels import Heads, KVCache, Mask
from ensemble_kd_jax.runtime.tuning import ComputeConfig


def create_segment_mask(query_segments: Int[Array, "rows queries"], key_segments: Int[Array, "rows keys"]) -> Mask:
    """Let each query of a packed row attend to the keys of its own sentence."""
    return query_segments[:, :, None] == key_segments[:, None, :]


def create_self_mask(segments: Int[Array, "rows length"], *, causal: bool) -> Mask:
    mask = create_segment_mask(segments, segments)
    return mask & jnp.tri(segments.shape[1], dtype=bool) if causal else mask


def _split_heads(x: Hidden, head_count: int) -> Heads:
    return x.reshape(*x.shape[:-1], head_count, -1)


class SelfAttention(nnx.Module):
    def __init__(self, architecture: Architecture, rng: Rng) -> None:
        self.head_count = architecture.heads
        self.query_key_value = Linear(architecture.width, 3 * architecture.width, rng)
        self.output = Linear(architecture.width, architecture.width, rng)

    def __call__(
        self,
        x: Hidden,
        mask: Mask,
        compute: ComputeConfig,
        cache: KVCache | None = None,
        entries: Int[Array, "rows length"] | None = None,
    ) -> tuple[Hidden, KVCache]:
        """Attend over `x` or, with a `cache`, write the keys and values of `x` at its `entries` and attend over it.

        Returns:
            The output, and the keys and values that were attended over.
        """
        projections = self.query_key_value.apply_split(x, 3, compute)
        queries, keys, values = (_split_heads(projection, self.head_count) for projection in projections)
        if cache is None or entries is None:
            cache = compute.kernels.arrange_cache(keys, values)
        else:
            cache = compute.kernels.update_cache(cache, entries, keys, values)
        return self.output(compute.kernels.compute_attention(queries, cache, mask).reshape(x.shape), compute), cache


class CrossAttention(nnx.Module):
    def __init__(self, architecture: Architecture, rng: Rng) -> None:
        self.head_count = architecture.heads
        self.query = Linear(architecture.width, architecture.width, rng)
        self.key_value = Linear(architecture.width, 2 * architecture.width, rng)
        self.output = Linear(architecture.width, architecture.width, rng)

    def project_memory(self, encoded: Hidden, compute: ComputeConfig) -> KVCache:
        """Project the encoder's states to keys and values."""
        projections = self.key_value.apply_split(encoded, 2, compute)
        return compute.kernels.arrange_cache(*(_split_heads(x, self.head_count) for x in projections))

    def __call__(self, x: Hidden, memory: KVCache, mask: Mask, compute: ComputeConfig) -> Hidden:
        queries = _split_heads(self.query(x, compute), self.head_count)
        return self.output(compute.kernels.compute_attention(queries, memory, mask).reshape(x.shape), compute)
