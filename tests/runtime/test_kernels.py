"""The accelerators' special forms of attention and of cache updates against the plain ones."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_trees_close

from ensemble_kd_jax.runtime.kernels import Kernels, KVCache, _attend_with_cudnn


@pytest.mark.parametrize(
    ("row_count", "query_count", "mask_query_count", "merged_row_count"),
    [(32, 4, 4, 2), (32, 1, 1, 2), (24, 5, 1, 3), (6, 4, 4, 3), (3, 4, 1, 3), (2, 72, 72, 2)],
)
def test_attention_over_merged_rows_equals_plain_attention(
    monkeypatch, row_count, query_count, mask_query_count, merged_row_count
):
    rng = np.random.default_rng(0)
    queries, cotangent = rng.standard_normal((2, row_count, query_count, 2, 8), np.float32)
    cache = KVCache(*rng.standard_normal((2, row_count, 8, 2, 8), np.float32))
    mask = rng.random((row_count, mask_query_count, 8)) < 0.5
    mask[0, 0] = False
    has_keys = mask.any(-1)[..., None, None]  # The result of a fully masked query is undefined.
    dot_product_attention = jax.nn.dot_product_attention
    cudnn_row_counts = []

    def attend_with_xla(queries, keys, values, *, mask, implementation):
        if implementation == "cudnn":
            cudnn_row_counts.append(len(queries))
        with jax.default_matmul_precision("highest"):
            return dot_product_attention(queries, keys, values, mask=mask, implementation="xla")

    @jax.jit(static_argnums=0)
    def compute_result_and_gradients(attend):
        result, backward = jax.vjp(lambda queries, cache: attend(queries, cache, mask) * has_keys, queries, cache)
        return result, backward(cotangent)

    monkeypatch.setattr(jax.nn, "dot_product_attention", attend_with_xla)
    actual = compute_result_and_gradients(_attend_with_cudnn)
    assert cudnn_row_counts == [merged_row_count]
    assert all(np.isfinite(array).all() for array in jax.tree.leaves(actual))
    assert_trees_close(actual, compute_result_and_gradients(Kernels().compute_attention))


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@pytest.mark.parametrize("cache_update", ["scatter", "one_hot"])
def test_write_rows_replaces_exactly_the_indexed_rows(cache_update, dtype):
    rng = np.random.default_rng(0)
    array, rows = (rng.standard_normal((row_count, 2, 5)).astype(dtype) for row_count in (9, 3))
    indices = np.array([8, 0, 4])
    expected = array.copy()
    expected[indices] = rows
    written = jax.jit(Kernels(cache_update=cache_update).write_rows)(array, indices, rows)
    np.testing.assert_array_equal(np.asarray(written), expected, strict=True)
