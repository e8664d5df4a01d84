"""Dropout's random masks."""

import dataclasses

import jax.numpy as jnp
import numpy as np
import pytest

from ensemble_kd_jax.nn.context import ForwardContext
from ensemble_kd_jax.runtime.backend import get_backend


def create_context(seeds):
    return ForwardContext(get_backend().get_compute_config("float32"), 0.3, jnp.asarray(seeds, jnp.uint32))


def test_dropout_masks_have_the_requested_rate_and_are_independent():
    context = create_context(np.arange(64))  # Consecutive seeds are the hardest case.
    first, second = (np.asarray(context.skip_streams(count).apply_dropout(jnp.ones((64, 64, 128)))) for count in (0, 1))
    assert abs(first.mean() - 1) < 0.005
    is_kept = first > 0
    assert abs(is_kept.mean() - 0.7) < 0.003
    for neighbor in (second > 0, *(np.roll(is_kept, 1, axis) for axis in range(3))):
        assert abs(np.corrcoef(is_kept.ravel(), neighbor.ravel())[0, 1]) < 0.006
    assert is_kept.mean((0, 1)).std() == pytest.approx((0.21 / 4096) ** 0.5, rel=0.3)
    assert (np.asarray(dataclasses.replace(context, dropout_rate=0.0).apply_dropout(jnp.ones((64, 99)))) == 1).all()


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_dropout_masks_equal_those_of_format_1(dtype):
    """A run that resumes from a format-1 checkpoint must draw the same masks. Never regenerate these values."""
    context = create_context([0, 4_000_000_000])
    outputs = [context.skip_streams(count).apply_dropout(jnp.ones((2, 4, 8), dtype)) for count in range(3)]
    masks = [np.packbits(np.asarray(output > 0)).tobytes().hex() for output in outputs]
    assert masks == ["7d2ed2e2e7abfcf7", "c9c6bbea7774b37e", "fe9f37fffbdeba7d"]
