"""Linear layers, layer normalization, embeddings and the feed-forward block.

Constructors draw from a NumPy generator, which needs no compilation and gives the same weights on any device.
With None instead, they create placeholders for weights that are bound later.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array, lax
from jaxtyping import Float, Int

from ensemble_kd_jax.config.architecture import Architecture
from ensemble_kd_jax.nn.ops import Weights, compute_matmul
from ensemble_kd_jax.runtime.sharding import ShardedArray, gather_shards
from ensemble_kd_jax.runtime.tuning import ComputeConfig

Rng = np.random.Generator | None
Hidden = Float[Array, "rows length model_dim"]
EPSILON = 1e-5


@jax.custom_jvp
def _apply_relu(x: Array) -> Array:
    """Its gradient reads the output, so the input is never stored and the preceding multiplication can fuse it."""
    return jnp.maximum(x, 0)


# XLA would rewrite `output > 0` as a comparison of the input.
_apply_relu.defjvps(lambda tangent, output, _: jnp.where(output != 0, tangent, 0))

ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "relu": _apply_relu,
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "gelu_tanh": jax.nn.gelu,
    "swish": jax.nn.swish,
}


def _init_normal(rng: Rng, shape: tuple[int, int], standard_deviation: float) -> nnx.Param:
    if rng is None:
        return nnx.Param(jax.ShapeDtypeStruct(shape, jnp.float32))
    return nnx.Param(rng.standard_normal(shape, np.float32) * np.float32(standard_deviation))


class Linear(nnx.Module):
    def __init__(self, input_dim: int, output_dim: int, rng: Rng) -> None:
        self.kernel = _init_normal(rng, (input_dim, output_dim), (2 / (input_dim + output_dim)) ** 0.5)
        self.bias = nnx.Param(np.zeros(output_dim, np.float32))

    def __call__(self, x: Float[Array, "... input_dim"], compute: ComputeConfig) -> Float[Array, "... output_dim"]:
        return self._apply_gathered(functools.partial(_apply_affine, compute=compute), x)

    def apply_split(self, x: Array, part_count: int, compute: ComputeConfig) -> list[Array]:
        """Apply the layer and split the features of its output into `part_count` equal parts."""

        def apply_parts(x: Array, kernel: Array, bias: Array) -> list[Array]:
            parameters, tree = jax.tree.flatten((kernel, bias))
            parts = zip(*(jnp.split(parameter, part_count, -1) for parameter in parameters), strict=True)
            return [
                _apply_affine(x, kernel, bias, compute)
                for kernel, bias in (jax.tree.unflatten(tree, part) for part in parts)
            ]

        if not compute.tuning.splits_fused_projections:
            return jnp.split(self(x, compute), part_count, -1)
        return self._apply_gathered(apply_parts, x)

    def _apply_gathered[T](self, function: Callable[[Array, Array, Array], T], x: Array) -> T:
        """Call `function(x, kernel, bias)`. A sharded kernel is gathered for this call, and again for its gradient."""

        def gather_and_call(x: Array, kernel: ShardedArray, bias: Array) -> T:
            x, kernel = lax.optimization_barrier((x, kernel))  # Otherwise XLA may gather all layers first.
            return function(x, gather_shards(kernel), bias)

        kernel = self.kernel.get_value()
        apply_layer: Any = jax.checkpoint(gather_and_call) if isinstance(kernel, ShardedArray) else function
        result: T = apply_layer(x, kernel, self.bias[...])
        return result


def gather_outside_layers(weights: Weights) -> Weights:
    """Inside `shard_map`, gather the sharded weights except for those of the blocks, which gather their own."""
    return {name: x if ".layers." in f".{name}" else gather_shards(x) for name, x in weights.items()}


def _apply_affine(x: Array, kernel: Array, bias: Array, compute: ComputeConfig) -> Array:
    product = compute_matmul(x.reshape(-1, x.shape[-1]), kernel, compute)
    # Broadcast before the cast, so that the bias's gradient is summed in float32.
    return (product + jnp.broadcast_to(bias, product.shape).astype(product.dtype)).reshape(*x.shape[:-1], -1)


class LayerNorm(nnx.Module):
    """It computes in float32, and returns its input's dtype."""

    def __init__(self, model_dim: int, epsilon: float) -> None:
        self.epsilon = epsilon
        self.scale = nnx.Param(np.ones(model_dim, np.float32))
        self.bias = nnx.Param(np.zeros(model_dim, np.float32))

    def __call__(self, x: Hidden) -> Hidden:
        standardized = jax.nn.standardize(x.astype(jnp.float32), epsilon=self.epsilon)
        return (standardized * self.scale[...] + self.bias[...]).astype(x.dtype)


class FeedForward(nnx.Module):
    def __init__(self, architecture: Architecture, rng: Rng) -> None:
        self.activation = architecture.activation
        self.up = Linear(architecture.width, architecture.feedforward, rng)
        self.down = Linear(architecture.feedforward, architecture.width, rng)

    def __call__(self, x: Hidden, compute: ComputeConfig) -> Hidden:
        return self.down(ACTIVATIONS[self.activation](self.up(x, compute)), compute)


def compute_sinusoids(length: int, model_dim: int) -> Float[np.ndarray, "length model_dim"]:
    """Position encodings from position 0: all sines and then all cosines, as in Marian."""
    angles = np.arange(length)[:, None] * 10000.0 ** (-np.arange(0, model_dim, 2) / model_dim)
    return np.concatenate([np.sin(angles), np.cos(angles)], axis=1).astype(np.float32)


class Embedding(nnx.Module):
    def __init__(self, vocabulary_size: int, model_dim: int, rng: Rng) -> None:
        self.table = _init_normal(rng, (vocabulary_size, model_dim), model_dim**-0.5)

    def __call__(
        self, tokens: Int[Array, "rows length"], positions: Int[Array, "#rows #length"], max_length: int
    ) -> Hidden:
        """The scaled float32 embeddings of `tokens` plus the encodings of `positions`, which are below `max_length`."""
        table = self.table[...]
        model_dim = table.shape[1]
        return table[tokens] * model_dim**0.5 + jnp.asarray(compute_sinusoids(max_length, model_dim))[positions]
