"""The fused, chunked loss against the naive formula."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_trees_close

from ensemble_kd_jax.objectives.cross_entropy import Targets, compute_cross_entropy
from ensemble_kd_jax.objectives.wel import TeacherOutputs
from ensemble_kd_jax.runtime.tuning import ComputeConfig


@pytest.mark.parametrize(
    ("teacher_weight", "smoothing", "chunk_tokens", "ignored_count"),
    [(0, 0, 64, 0), (0, 0.1, 8, 0), (0.75, 0.1, 8, 0), (1, 0.1, 5, 11)],
)
def test_fused_loss_and_gradient_equal_the_naive_formula(
    backend, teacher_weight, smoothing, chunk_tokens, ignored_count
):
    rng = np.random.default_rng(0)
    hidden, projection, teacher_hidden, teacher_projection = (
        jnp.asarray(rng.normal(size=shape), jnp.float32) for shape in [(37, 8), (50, 8), (3, 37, 6), (3, 50, 6)]
    )
    labels = jnp.asarray(rng.integers(50, size=37))
    weights = jnp.asarray(rng.integers(3, size=37), jnp.float32)
    teachers = TeacherOutputs(teacher_hidden, teacher_projection, jnp.full(3, teacher_weight / 3))
    targets = Targets(labels, weights, smoothing, (teachers,) if teacher_weight else ())
    ignores_teachers = jnp.arange(37) < ignored_count
    targets = targets._replace(ignores_teachers=ignores_teachers if ignored_count else None)
    teacher_weight = jnp.where(ignores_teachers, 0, teacher_weight)
    compute = ComputeConfig("float32", dataclasses.replace(backend.tuning, loss_chunk_tokens=chunk_tokens))

    def compute_naive_loss(hidden, projection):
        log_probabilities = jax.nn.log_softmax(hidden @ projection.T)
        smoothed_labels = jnp.where(jax.nn.one_hot(labels, 50), 1 - smoothing, smoothing / 49)
        teacher_probabilities = jax.nn.softmax(teacher_hidden @ teacher_projection.mT).mean(0)
        losses = -teacher_weight * (teacher_probabilities * log_probabilities).sum(-1)
        losses -= (1 - teacher_weight) * (smoothed_labels * log_probabilities).sum(-1)
        return 2 * (losses * weights).sum(), -(log_probabilities[jnp.arange(37), labels] * weights).sum()

    def compute_fused_loss(hidden, projection):
        loss, negative_log_likelihood = compute_cross_entropy(hidden, projection, targets, compute)
        return 2 * loss, negative_log_likelihood

    with jax.default_matmul_precision("highest"):
        actual, expected = (
            jax.jit(jax.value_and_grad(function, (0, 1), has_aux=True))(hidden, projection)
            for function in (compute_fused_loss, compute_naive_loss)
        )
    assert_trees_close(actual, expected, 1e-4)
