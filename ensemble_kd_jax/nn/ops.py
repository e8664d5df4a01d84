"""Matrix multiplication in each precision, and the softmax over a vocabulary."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from ensemble_kd_jax.config.decoding import Precision
from ensemble_kd_jax.runtime.cpu.allocator import copy_aligned
from ensemble_kd_jax.runtime.kernels import compute_dot
from ensemble_kd_jax.runtime.tuning import ComputeConfig

Weights = dict[str, Any]  # By NNX attribute path, joined with dots.


class QuantizedMatrix(NamedTuple):
    """A matrix as int8 values times a scale for each of its outputs. It has no gradient."""

    values: Any
    scales: Any


def _quantize_matrix(x: Any, axis: int, array_module: Any = jnp) -> QuantizedMatrix:
    scales = array_module.abs(x).max(axis, keepdims=True) / 127 + 1e-30
    return QuantizedMatrix(array_module.rint(x * (1 / scales)).astype("int8"), scales)


def convert_matrix(matrix: np.ndarray, precision: Precision, *, transposed: bool = False) -> Any:
    """Convert a constant float32 `matrix`, on the host, to a right operand of `compute_matmul`."""
    if precision != "int8":
        return copy_aligned(np.asarray(matrix, jnp.dtype(precision)))
    values, scales = _quantize_matrix(matrix, -1 if transposed else -2, np)
    return jax.tree.map(copy_aligned, QuantizedMatrix(values, scales.mT if transposed else scales))


def convert_weight(name: str, weight: np.ndarray, precision: Precision) -> Any:
    """Prepare a constant `weight` for inference: the kernel of a linear layer is converted to `precision`."""
    return convert_matrix(weight, precision) if name.endswith("kernel") else copy_aligned(weight)


def compute_matmul(
    left: Array, right: Array | QuantizedMatrix, compute: ComputeConfig, *, transposed: bool = False, dtype: Any = None
) -> Array:
    """Multiply `left` by `right`, or by its transpose, over the last two axes.

    The inputs are rounded to `compute.precision`. The result has `dtype`, by default that of activations.
    """
    dtype = dtype or compute.activation_dtype
    if isinstance(right, QuantizedMatrix):
        rows = _quantize_matrix(left.astype(jnp.float32), -1)
        product = compute_dot(rows.values, right.values, transposed=transposed, dtype=jnp.int32)
        return (product.astype(jnp.float32) * rows.scales * right.scales).astype(dtype)
    return compute.kernels.multiply_matrices(left, right, compute.precision, transposed=transposed, dtype=dtype)


def compute_logits(
    hidden: Float[Array, "... tokens model_dim"],
    projection: Float[Array, "... vocabulary model_dim"] | QuantizedMatrix,
    bias: Float[Array, "... vocabulary"] | None,
    compute: ComputeConfig,
    dtype: Any = None,
) -> Float[Array, "... tokens vocabulary"]:
    """Return float32 logits. The product has `dtype` first, and the compiler fuses the cast into its consumers."""
    logits = compute_matmul(hidden, projection, compute, transposed=True, dtype=dtype).astype(jnp.float32)
    return logits if bias is None else logits + bias[..., None, :]


def compute_shifted_exp(logits: Array, maximum: Array, compute: ComputeConfig) -> Array:
    """exp(logits - maximum), where `maximum` is that of `logits` over the last axis."""
    return compute.kernels.compute_exp(logits - maximum[..., None])


def compute_logsumexp(logits: Array, compute: ComputeConfig) -> Array:
    maximum = logits.max(-1)
    return maximum + jnp.log(compute_shifted_exp(logits, maximum, compute).sum(-1))


def compute_softmax(logits: Array, compute: ComputeConfig, scale: Array | float = 1.0) -> Array:
    """The softmax over the last axis, times `scale`."""
    unnormalized = compute_shifted_exp(logits, logits.max(-1), compute)
    return unnormalized * (scale / unnormalized.sum(-1, keepdims=True))
