"""The operations whose fastest form depends on the platform, as accelerators run them."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Bool, Float, Int, Shaped

from ensemble_kd_jax.config.decoding import Precision

Heads = Float[Array, "rows length heads depth"]
Mask = Bool[Array, "rows #queries keys"]

CUDNN_MAX_DEPTH = 128
CUDNN_QUERY_TILE = 64  # cuDNN spends as long on fewer queries as on this many.
CUDNN_MAX_MERGED_ROWS = 16


class KVCache(NamedTuple):
    """One attention layer's keys and values, in the layout of the kernels that arranged them."""

    keys: Array
    values: Array


def compute_dot(left: Array, right: Array, *, transposed: bool, dtype: Any) -> Array:
    """Multiply `left` by `right`, or by its transpose, over the last two axes. The result has `dtype`.

    float32 inputs are multiplied in float32, where an accelerator's default would round them.
    """
    batch_axes = tuple(range(left.ndim - 2))
    contracted_axes = ((left.ndim - 1,), (right.ndim - (1 if transposed else 2),))
    precision = lax.Precision.HIGHEST if left.dtype == jnp.float32 else None
    return lax.dot_general(left, right, (contracted_axes, (batch_axes, batch_axes)), precision, dtype)


def apply_optimization_barrier(x: Array) -> Array:
    """Keep the compiler from fusing the producer of `x` with its consumers, or from passing a layout across it."""
    return lax.optimization_barrier(x.ravel()).reshape(x.shape)


@dataclass(frozen=True)
class Kernels:
    """Activations are bfloat16 unless the precision is float32, and caches are [rows, entries, heads, depth].

    Attributes:
        attention: "cudnn" uses cuDNN's fused attention for the shapes and dtypes that it supports.
        cache_update: "one_hot" replaces scatters, which a TPU runs serially, with a matrix multiplication.
        has_bfloat16: False for a GPU before Ampere, whose activations are float32 in every precision.
    """

    attention: Literal["xla", "cudnn"] = "xla"
    cache_update: Literal["scatter", "one_hot"] = "scatter"
    has_bfloat16: bool = True
    key_alignment: ClassVar[int] = 8  # Fused attention needs a multiple of this many keys.

    def get_activation_dtype(self, precision: Precision) -> Any:
        return jnp.bfloat16 if self.has_bfloat16 and precision != "float32" else jnp.float32

    def multiply_matrices(
        self, left: Array, right: Array, precision: Precision, *, transposed: bool, dtype: Any
    ) -> Array:
        """`compute_dot` of inputs that are rounded to `precision`."""
        return compute_dot(left.astype(precision), right.astype(precision), transposed=transposed, dtype=dtype)

    def prevent_transpose_folding(self, x: Array) -> Array:
        """Return `x`, which lies between a transpose and a matrix multiplication. Accelerators fold those for free."""
        return x

    def compute_exp(self, x: Array) -> Array:
        """exp(x) for x <= 0."""
        return jnp.exp(x)

    def arrange_cache(self, keys: Heads, values: Heads) -> KVCache:
        return KVCache(keys, values)

    def update_cache(self, cache: KVCache, entries: Int[Array, "rows length"], keys: Heads, values: Heads) -> KVCache:
        """Write each row's `keys` and `values` at its distinct cache `entries`."""
        write = jax.vmap(self.write_rows)
        return KVCache(write(cache.keys, entries, keys), write(cache.values, entries, values))

    def write_rows(
        self, array: Shaped[Array, "size ..."], indices: Int[Array, " count"], rows: Shaped[Array, "count ..."]
    ) -> Array:
        """`array` with `rows` at the distinct, valid `indices` of its first axis."""
        if self.cache_update == "scatter":
            return array.at[indices].set(rows, unique_indices=True, mode="promise_in_bounds")
        one_hot = jnp.arange(len(array))[:, None] == indices
        written = compute_dot(one_hot.astype(rows.dtype), lax.collapse(rows, 1), transposed=False, dtype=array.dtype)
        return jnp.where(one_hot.any(1, keepdims=True), written, lax.collapse(array, 1)).reshape(array.shape)

    def compute_attention(self, queries: Heads, cache: KVCache, mask: Mask) -> Heads:
        """Scaled dot-product attention. The result for a query whose keys are all masked is finite but undefined."""
        depth = queries.shape[-1]
        is_aligned = depth % 8 == 0 and depth <= CUDNN_MAX_DEPTH and mask.shape[-1] % self.key_alignment == 0
        if self.attention == "cudnn" and queries.dtype == jnp.bfloat16 and is_aligned:
            return _attend_with_cudnn(queries, cache, mask)
        with jax.default_matmul_precision("highest" if queries.dtype == jnp.float32 else None):
            return jax.nn.dot_product_attention(queries, *cache, mask=mask[:, None], implementation="xla")


def _attend_with_cudnn(queries: Heads, cache: KVCache, mask: Mask) -> Heads:
    """Rows with few queries, as in a search step, are concatenated under a block-diagonal mask to fill a tile."""
    row_count, query_count = queries.shape[:2]
    key_count = mask.shape[-1]
    max_merged = max(1, min(CUDNN_MAX_MERGED_ROWS, CUDNN_QUERY_TILE // query_count))
    merged = math.gcd(row_count, 1 << (max_merged.bit_length() - 1))

    def merge_rows(x: Array) -> Array:
        return x.reshape(row_count // merged, -1, *x.shape[2:])

    # cuDNN adds the mask as a large negative bias, which can overflow in the gradient of a fully masked query.
    mask = jnp.broadcast_to(mask | ~mask.any(-1, keepdims=True), (row_count, query_count, key_count))
    mask = mask.reshape(-1, merged, query_count, 1, key_count) & np.eye(merged, dtype=bool)[:, None, :, None]
    mask = mask.reshape(-1, 1, merged * query_count, merged * key_count)
    attended: Array = _run_cudnn(merge_rows(queries), *map(merge_rows, cache), mask)
    return attended.reshape(queries.shape)


def _call_cudnn(queries: Array, keys: Array, values: Array, mask: Array) -> Array:
    return jax.nn.dot_product_attention(queries, keys, values, mask=mask, implementation="cudnn")


def _fold_batch_axis(size: int, is_batched: list[bool], *arrays: Array) -> tuple[Array, bool]:
    """The vmap rule for an ensemble's members. JAX's own rule fails on a mask that the heads share."""
    stacked = (x if flag else lax.broadcast(x, [size]) for x, flag in zip(arrays, is_batched, strict=True))
    attended = _call_cudnn(*(lax.collapse(x, 0, 2) for x in stacked))
    return attended.reshape(size, -1, *attended.shape[1:]), True


_batchable_cudnn = jax.custom_batching.custom_vmap(_call_cudnn)
_batchable_cudnn.def_vmap(_fold_batch_axis)
_run_cudnn: Any = jax.custom_vjp(_batchable_cudnn)  # A custom vmap rule has no reverse mode, so gradients bypass it.
_run_cudnn.defvjp(lambda *arrays: jax.vjp(_call_cudnn, *arrays), lambda pullback, cotangent: pullback(cotangent))
