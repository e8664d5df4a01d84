"""Low-precision matrix multiplication."""

import jax
import numpy as np
import pytest
from helpers import assert_trees_close

from ensemble_kd_jax.nn.ops import compute_matmul


@pytest.mark.parametrize("transposed", [False, True])
def test_a_bfloat16_matmul_has_the_gradient_of_a_float32_one(backend, transposed):
    rng = np.random.default_rng(0)
    # Small integers are exact in bfloat16.
    left, right, cotangent = (
        rng.integers(-4, 5, shape).astype(np.float32) for shape in [(2, 5, 7), (2, 7, 3), (2, 5, 3)]
    )

    def multiply_matrices(left, right):
        compute = backend.get_compute_config("bfloat16")
        return compute_matmul(left, right.mT if transposed else right, compute, transposed=transposed).astype("float32")

    result, backward = jax.vjp(multiply_matrices, left, right)
    assert_trees_close((result, *backward(cotangent)), (left @ right, cotangent @ right.mT, left.mT @ cotangent))
