"""Trains the mapping W by gradient descent on the adversarial, pair and orthogonality losses (Eq. 2 to 6).

Vectors are rows, so the paper's Wx is `x @ mapping`. It is normalized to unit length wherever it is used.
"""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax
from jaxtyping import Float, Int

from ensemble_kd_jax.align import csls
from ensemble_kd_jax.align.precision import jit_in_float32
from ensemble_kd_jax.config.transfer import AlignConfig
from ensemble_kd_jax.runtime import progress

INPUT_DROPOUT = 0.1
LABEL_SMOOTHING = 0.1
NEGATIVE_SLOPE = 0.2
type Layers = list[tuple[Array, Array]]  # Each layer's kernel and bias.
type State = tuple[Any, optax.OptState]  # Parameters, and their optimizer's state.


class MappingBatch(NamedTuple):
    """The inputs of a training step. They are sampled on the host, which avoids compiling random number generation."""

    paired_source: Float[np.ndarray, "batch source_width"]
    paired_target: Float[np.ndarray, "batch target_width"]
    source_indices: Int[np.ndarray, "discriminator_steps batch"]
    target_indices: Int[np.ndarray, "discriminator_steps batch"]
    dropout_scales: Float[np.ndarray, "discriminator_steps 2 batch target_width"]


def _normalize_rows(vectors: Array) -> Array:
    return vectors * lax.rsqrt((vectors**2).sum(-1, keepdims=True) + 1e-12)


def _compute_mean_cosine(first: Array, second: Array) -> Array:
    return (_normalize_rows(first) * _normalize_rows(second)).sum(-1).mean()


def compute_discriminator_loss(layers: Layers, vectors: Array, labels: Array | float) -> Array:
    """The smoothed binary cross-entropy, where label 1 is the target language: Eq. 2, or Eq. 3 with flipped labels."""
    hidden = vectors * vectors.shape[-1] ** 0.5
    for kernel, bias in layers[:-1]:
        hidden = jax.nn.leaky_relu(hidden @ kernel + bias, NEGATIVE_SLOPE)
    kernel, bias = layers[-1]
    logits = hidden @ kernel + bias
    return optax.sigmoid_binary_cross_entropy(logits, LABEL_SMOOTHING + labels * (1 - 2 * LABEL_SMOOTHING)).mean()


def compute_pair_loss(mapping: Array, pairs: tuple[Any, Any], spaces: tuple[Any, Any], config: AlignConfig) -> Array:
    """Eq. 4, with the cosine or CSLS as the similarity. No gradient flows through the selection of neighbors.

    Args:
        mapping: W, [source width, target width].
        pairs: The source and the target vectors of a batch of pairs.
        spaces: The source and the target vectors among which CSLS finds neighbors.
        config: Provides `pair_loss` and `neighbourhood`.
    """
    paired_source, paired_target = pairs
    source, target = spaces
    mapped = _normalize_rows(paired_source @ mapping)
    if config.pair_loss == "cosine":
        return -_compute_mean_cosine(mapped, paired_target)

    def compute_neighbor_similarity(queries: Array, keys: Array) -> Array:
        constants = lax.stop_gradient((queries, keys))
        _, indices = csls.select_top_keys(*constants, jnp.zeros(len(keys)), config.neighbourhood)
        return (queries[:, None] * keys[indices]).sum(-1).mean()

    return (
        compute_neighbor_similarity(mapped, target)
        + compute_neighbor_similarity(paired_target, _normalize_rows(source @ mapping))
        - 2 * _compute_mean_cosine(mapped, paired_target)
    )


def compute_orthogonality_loss(mapping: Array, vectors: Array) -> Array:
    """Eq. 5: the negative cosine between `vectors` and their reconstruction through the transposed mapping."""
    return -_compute_mean_cosine(vectors, vectors @ mapping @ mapping.T)


def _create_optimizer(config: AlignConfig) -> optax.GradientTransformation:
    return optax.adam(optax.linear_schedule(config.learning_rate, 0, config.steps))


def _apply_gradient(config: AlignConfig, compute_loss: Callable[[Any], Array], state: State) -> State:
    parameters, optimizer_state = state
    updates, optimizer_state = _create_optimizer(config).update(jax.grad(compute_loss)(parameters), optimizer_state)
    return optax.apply_updates(parameters, updates), optimizer_state


def _run_step(
    config: AlignConfig, states: tuple[State, State], spaces: tuple[Array, Array], batch: MappingBatch
) -> tuple[State, State]:
    """Update the discriminator and then the mapping. `states` holds the mapping's state first."""
    mapping_state, discriminator_state = states
    source, target = spaces

    def update_discriminator(state: State, inputs: tuple) -> tuple[State, None]:
        source_indices, target_indices, dropout_scales = inputs
        mapped = _normalize_rows(source[source_indices] @ mapping_state[0])
        vectors = jnp.stack([mapped, target[target_indices]]) * dropout_scales
        labels = jnp.arange(2.0)[:, None, None]
        return _apply_gradient(config, lambda layers: compute_discriminator_loss(layers, vectors, labels), state), None

    if config.adversarial_weight:
        inputs = (batch.source_indices, batch.target_indices, batch.dropout_scales)
        discriminator_state, _ = lax.scan(update_discriminator, discriminator_state, inputs)

    def compute_mapping_loss(mapping: Array) -> Array:
        vectors = source[batch.source_indices[0]]
        loss = config.orthogonality_weight * compute_orthogonality_loss(mapping, vectors)
        if config.pair_weight:
            pairs = (batch.paired_source, batch.paired_target)
            loss += config.pair_weight * compute_pair_loss(mapping, pairs, spaces, config)
        if config.adversarial_weight:
            mapped = _normalize_rows(vectors @ mapping)
            loss += config.adversarial_weight * compute_discriminator_loss(discriminator_state[0], mapped, 1.0)
        return loss

    return _apply_gradient(config, compute_mapping_loss, mapping_state), discriminator_state


def _init_states(config: AlignConfig, mapping: Array, layers: Layers) -> tuple[State, ...]:
    return tuple((parameters, _create_optimizer(config).init(parameters)) for parameters in (mapping, layers))


_jitted_step = jit_in_float32(_run_step, static_argnums=0)
_jitted_init_states = jit_in_float32(_init_states, static_argnums=0)


def train_mapping(
    mapping: Float[np.ndarray, "source_width target_width"],
    *,
    source: np.ndarray,
    target: np.ndarray,
    pairs: Int[np.ndarray, "pairs 2"],
    config: AlignConfig,
    rng: np.random.Generator,
) -> np.ndarray:
    """Return `mapping` after `config.steps` training steps.

    `pairs` may index any rows of `source` and `target`. Unpaired words are sampled from the first `config.words` rows.
    """
    widths = (target.shape[1], config.discriminator_width, config.discriminator_width, 1)
    layers = [
        (rng.standard_normal((fan_in, fan_out), np.float32) / fan_in**0.5, np.zeros(fan_out, np.float32))
        for fan_in, fan_out in itertools.pairwise(widths)
    ]
    states = _jitted_init_states(config, mapping, layers)
    spaces = jax.device_put((source[: config.words], target[: config.words]))
    index_shape = (config.discriminator_steps, config.batch)
    dropout_shape = (config.discriminator_steps, 2, config.batch, target.shape[1])
    with progress.track_task("align", config.steps) as update_task:
        for step in range(config.steps):
            sampled_pairs = rng.choice(pairs, config.batch)
            source_indices, target_indices = (rng.integers(len(space), size=index_shape) for space in spaces)
            is_kept = rng.random(dropout_shape, np.float32) >= INPUT_DROPOUT
            batch = MappingBatch(
                paired_source=source[sampled_pairs[:, 0]],
                paired_target=target[sampled_pairs[:, 1]],
                source_indices=source_indices,
                target_indices=target_indices,
                dropout_scales=is_kept.astype(np.float32) / np.float32(1 - INPUT_DROPOUT),
            )
            states = _jitted_step(config, states, spaces, batch)
            update_task(step + 1, "")
    (mapping, _), _ = states
    return np.asarray(mapping)
