"""Retrieval by CSLS(x, y) = 2 cos(x, y) - r(x) - r(y), where r is the mean cosine to the other side's nearest words.

All vectors have unit length. Queries are scored in blocks, so the full score matrix is never materialized.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float, Int

from ensemble_kd_jax.align.precision import jit_in_float32

QUERIES_PER_BLOCK = 512


def select_top_keys(
    queries: Array, keys: Array, penalties: Float[Array, " keys"], count: int
) -> tuple[Float[Array, "queries count"], Int[Array, "queries count"]]:
    """Return each query's `count` highest values of query . key - penalty, and the indices of those keys.

    top_k is slow on wide rows, so it searches only the groups of keys that have the highest maxima.
    """
    count = min(count, len(keys))
    group_size = math.isqrt(len(keys) // count)
    padding = -len(keys) % group_size
    scores = queries @ jnp.pad(keys, ((0, padding), (0, 0))).T
    scores = scores - jnp.pad(penalties, (0, padding), constant_values=jnp.inf)
    groups = scores.reshape(len(queries), -1, group_size)
    top_groups = lax.top_k(groups.max(-1), count)[1]
    values, indices = lax.top_k(jnp.take_along_axis(groups, top_groups[..., None], 1).reshape(len(queries), -1), count)
    return values, jnp.take_along_axis(top_groups, indices // group_size, 1) * group_size + indices % group_size


_jitted_select_top_keys = jit_in_float32(select_top_keys, static_argnums=3)


def _search_in_blocks(
    queries: np.ndarray, keys: np.ndarray, penalties: np.ndarray, count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Apply `select_top_keys` to any number of queries, with one compiled block shape."""
    device_arrays = jax.device_put((keys, penalties))
    padded = np.pad(queries, ((0, -len(queries) % QUERIES_PER_BLOCK), (0, 0)))
    blocks = padded.reshape(-1, QUERIES_PER_BLOCK, padded.shape[1])
    results = [jax.device_get(_jitted_select_top_keys(block, *device_arrays, count)) for block in blocks]
    values, indices = (np.concatenate(parts)[: len(queries)] for parts in zip(*results, strict=True))
    return values, indices


def compute_neighbor_similarity(queries: np.ndarray, keys: np.ndarray, neighbor_count: int) -> np.ndarray:
    """Return each query's mean cosine to its `neighbor_count` nearest keys, which is CSLS's r."""
    return _search_in_blocks(queries, keys, np.zeros(len(keys), np.float32), neighbor_count)[0].mean(1)


def rank_targets(
    source: np.ndarray, target: np.ndarray, neighbor_count: int, count: int
) -> Int[np.ndarray, "source count"]:
    """Return the indices of each source's `count` best targets, best first. r(x) does not affect their order."""
    return _search_in_blocks(source, target, compute_neighbor_similarity(target, source, neighbor_count) / 2, count)[1]


def find_best_targets(source: np.ndarray, target: np.ndarray, neighbor_count: int) -> Int[np.ndarray, " source"]:
    return rank_targets(source, target, neighbor_count, 1)[:, 0]


def find_mutual_pairs(source: np.ndarray, target: np.ndarray, neighbor_count: int) -> Int[np.ndarray, "pairs 2"]:
    """Return the (source, target) indices of mutual nearest neighbors."""
    forward = find_best_targets(source, target, neighbor_count)
    backward = find_best_targets(target, source, neighbor_count)
    source_indices = np.flatnonzero(backward[forward] == np.arange(len(source)))
    return np.stack([source_indices, forward[source_indices]], 1)


def compute_mean_best_score(source: np.ndarray, target: np.ndarray, neighbor_count: int) -> float:
    """Return the mean CSLS of each source's best target, which evaluates a mapping without a dictionary."""
    penalties = compute_neighbor_similarity(target, source, neighbor_count) / 2
    half_scores = _search_in_blocks(source, target, penalties, 1)[0]
    return float(2 * half_scores.mean() - compute_neighbor_similarity(source, target, neighbor_count).mean())
