"""Cross-entropy over the vocabulary, a chunk of tokens at a time, so that no model's logits exist whole."""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float, Int

from ensemble_kd_jax.nn.ops import compute_logits, compute_logsumexp, compute_matmul, compute_softmax
from ensemble_kd_jax.objectives.wel import TeacherOutputs, sum_teacher_probabilities
from ensemble_kd_jax.runtime.tuning import ComputeConfig


class Targets(NamedTuple):
    """The distribution to learn at each token: the teachers' weighted probabilities, and the remainder on the label.

    `smoothing` is the fraction of the label's probability that is spread evenly over the other subwords.
    """

    labels: Int[Array, " tokens"]
    weights: Float[Array, " tokens"]
    smoothing: Array | float
    teachers: tuple[TeacherOutputs, ...] = ()
    bias: Float[Array, " vocabulary"] | None = None  # On the student's own logits. It does not learn.
    is_masked: Bool[Array, " vocabulary"] | None = None  # Which subwords `bias` masks. Their target probability is 0.
    ignores_teachers: Bool[Array, " tokens"] | None = None  # Which tokens have only the smoothed label as their target.


@functools.partial(jax.custom_vjp, nondiff_argnums=(3,))
def compute_cross_entropy(
    hidden: Float[Array, "tokens model_dim"],
    projection: Float[Array, "vocabulary model_dim"],
    targets: Targets,
    compute: ComputeConfig,
) -> tuple[Array, Array]:
    """The weighted sums of the loss and of the labels' plain negative log-likelihood. Only the first has a gradient."""
    return _compute_forward(hidden, projection, targets, compute)[0]


def _split_chunks(x: Array, chunk_count: int) -> Array:
    padded = jnp.pad(x, [(0, -len(x) % chunk_count)] + [(0, 0)] * (x.ndim - 1))
    return padded.reshape(chunk_count, -1, *x.shape[1:])


def _compute_forward(
    hidden: Array, projection: Array, targets: Targets, compute: ComputeConfig
) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
    """Compute the gradients here too, while each chunk's logits exist."""

    def zero_masked(x: Array, *new_axes: int) -> Array:
        return x if targets.is_masked is None else jnp.where(jnp.expand_dims(targets.is_masked, new_axes), 0, x)

    vocabulary_size = len(projection)
    array_count = 2 + sum(len(group.hidden) for group in targets.teachers)  # Each model's logits, and the error.
    total_bytes = array_count * len(hidden) * vocabulary_size * jnp.dtype(compute.activation_dtype).itemsize
    tuning = compute.tuning
    chunk_count = math.ceil(max(len(hidden) / tuning.loss_chunk_tokens, total_bytes / tuning.loss_chunk_bytes))
    projection = projection.astype(compute.precision)
    label_weight = 1 - sum(group.mixture_weights.sum() for group in targets.teachers)
    masked_count = 0 if targets.is_masked is None else targets.is_masked.sum()
    other_count = vocabulary_size - masked_count - 1
    uniform_probability = label_weight * targets.smoothing / other_count

    label_probability = label_weight * (1 - targets.smoothing) - uniform_probability  # On top of the uniform one.
    projection_sum = zero_masked(projection.astype(jnp.float32), 1).sum(0)
    bias_sum = 0 if targets.bias is None else zero_masked(targets.bias).sum()

    def add_chunk(
        projection_gradient: Array, chunk: tuple[Array, Array, Array, list[Array], Array | None]
    ) -> tuple[Array, tuple]:
        states, labels, weights, teacher_states, ignores_teachers = chunk
        logits = compute_logits(states, projection, targets.bias, compute)
        log_normalizer = compute_logsumexp(logits, compute)
        probabilities = compute_softmax(logits, compute)
        is_label = labels[:, None] == jnp.arange(vocabulary_size)
        target_probabilities = jnp.where(is_label, label_probability + uniform_probability, uniform_probability)
        if targets.teachers:
            groups = zip(targets.teachers, teacher_states, strict=True)
            teachers = [group._replace(hidden=group_states.swapaxes(0, 1)) for group, group_states in groups]
            target_probabilities += sum_teacher_probabilities(teachers, compute)
            if ignores_teachers is not None:
                smoothed_labels = jnp.where(is_label, 1 - targets.smoothing, targets.smoothing / other_count)
                target_probabilities = jnp.where(ignores_teachers[:, None], smoothed_labels, target_probabilities)
        error = ((probabilities - zero_masked(target_probabilities)) * weights[:, None]).astype(compute.precision)
        label_logits = jnp.take_along_axis(logits, labels[:, None], -1)[:, 0]
        if targets.teachers:
            # The target is recovered from the error, so that it has one consumer and an accelerator never stores it.
            weighted_target = probabilities * weights[:, None] - error
            losses = (weighted_target * (log_normalizer[:, None] - logits)).sum(-1)
        else:
            logit_sums = (states.astype(jnp.float32) * projection_sum).sum(-1) + bias_sum
            losses = weights * (log_normalizer - label_probability * label_logits - uniform_probability * logit_sums)
        sums = jnp.stack([losses.sum(), ((log_normalizer - label_logits) * weights).sum()])
        projection_gradient += compute_matmul(compute.kernels.prevent_transpose_folding(states.T), error, compute)
        return projection_gradient, (sums, compute_matmul(error, projection, compute))

    teacher_states = [group.hidden.swapaxes(0, 1) for group in targets.teachers]
    inputs = hidden.astype(compute.precision), targets.labels, targets.weights, teacher_states, targets.ignores_teachers
    projection_gradient, (sums, hidden_gradient) = lax.scan(
        add_chunk, jnp.zeros(projection.shape[::-1]), jax.tree.map(lambda x: _split_chunks(x, chunk_count), inputs)
    )
    loss, negative_log_likelihood = sums.sum(0)
    hidden_gradient = lax.collapse(hidden_gradient, 0, 2)[: len(hidden)]
    return (loss, negative_log_likelihood), (
        hidden_gradient,
        compute.kernels.prevent_transpose_folding(projection_gradient).T,
    )


def _compute_backward(_: ComputeConfig, gradients: tuple[Array, Array], cotangents: tuple[Array, Array]) -> tuple:
    return *((gradient * cotangents[0]).astype(gradient.dtype) for gradient in gradients), None


compute_cross_entropy.defvjp(_compute_forward, _compute_backward)
