"""The forms of the platform-dependent operations that XLA's CPU backend runs fastest."""

import functools
from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Int

from ensemble_kd_jax.config.decoding import Precision
from ensemble_kd_jax.runtime.kernels import Heads, Kernels, KVCache, Mask, apply_optimization_barrier, compute_dot

_compute_float32_dot = functools.partial(compute_dot, transposed=False, dtype=jnp.float32)


@dataclass(frozen=True)
class CpuKernels(Kernels):
    """Activations are float32, and so is attention, whose matrices are too small to repay rounding.

    Cached keys are [rows, heads, depth, entries] and values [rows, heads, entries, depth].
    """

    key_alignment: ClassVar[int] = 1

    def get_activation_dtype(self, precision: Precision) -> Any:
        return jnp.float32

    def multiply_matrices(
        self, left: Array, right: Array, precision: Precision, *, transposed: bool, dtype: Any
    ) -> Array:
        if precision == "float32":
            return compute_dot(left, right, transposed=transposed, dtype=dtype)
        return _multiply_rounded(left, right, precision, transposed).astype(dtype)

    def prevent_transpose_folding(self, x: Array) -> Array:
        # A transpose that is folded into a low-precision multiplication has a slow kernel or none.
        return apply_optimization_barrier(x)

    def compute_exp(self, x: Array) -> Array:
        # The selection changes no sum. It keeps the exponential in XLA's own loop, twice as fast as its library's.
        return jnp.where(x < -80, 0, jnp.exp(x))

    def arrange_cache(self, keys: Heads, values: Heads) -> KVCache:
        return KVCache(keys.swapaxes(1, 2).mT, values.swapaxes(1, 2))

    def update_cache(self, cache: KVCache, entries: Int[Array, "rows length"], keys: Heads, values: Heads) -> KVCache:
        rows = jnp.arange(len(keys))[:, None, None]
        heads = jnp.arange(keys.shape[2])[:, None]
        return KVCache(
            cache.keys.at[rows, heads, :, entries[:, None]].set(keys.swapaxes(1, 2), mode="drop"),
            cache.values.at[rows, heads, entries[:, None]].set(values.swapaxes(1, 2), mode="drop"),
        )

    def compute_attention(self, queries: Heads, cache: KVCache, mask: Mask) -> Heads:
        scores = _compute_float32_dot(queries.swapaxes(1, 2) * queries.shape[-1] ** -0.5, cache.keys)
        scores = jnp.where(mask[:, None], scores, -1e30)
        weights = jnp.exp(scores - lax.stop_gradient(scores).max(-1, keepdims=True))
        return (_compute_float32_dot(weights, cache.values) * (1 / weights.sum(-1, keepdims=True))).swapaxes(1, 2)


@functools.partial(jax.custom_vjp, nondiff_argnums=(2, 3))
def _multiply_rounded(left: Array, right: Array, precision: Precision, transposed: bool) -> Array:
    """Multiply with inputs in `precision` and a float32 result, in the backward pass too.

    JAX's own gradient would multiply a float32 cotangent by a rounded input, which is a float32 multiplication.
    """
    return _multiply_forward(left, right, precision, transposed)[0]


def _multiply_forward(
    left: Array, right: Array, precision: Precision, transposed: bool
) -> tuple[Array, tuple[Array, Array]]:
    left = left.astype(precision)
    right = right.astype(precision)
    return _compute_float32_dot(left, right, transposed=transposed), (left, right)


def _multiply_backward(
    precision: Precision, transposed: bool, inputs: tuple[Array, Array], cotangent: Array
) -> tuple[Array, Array]:
    left, right = inputs
    cotangent = cotangent.astype(precision)
    first, second = (cotangent, left) if transposed else (left, cotangent)
    return (
        _compute_float32_dot(cotangent, right, transposed=not transposed),
        _compute_float32_dot(apply_optimization_barrier(first.mT), second),
    )


_multiply_rounded.defvjp(_multiply_forward, _multiply_backward)
