"""Induces an initial dictionary from the geometry of the two spaces alone, following VecMap."""

import itertools

import numpy as np

from ensemble_kd_jax.align import csls
from ensemble_kd_jax.align.linear import normalize_rows, preprocess_vectors, solve_procrustes
from ensemble_kd_jax.config.transfer import AlignConfig
from ensemble_kd_jax.errors import UserError

WORD_COUNTS = (1000, 500, 2000, 4000)  # Successive attempts use this many of the most frequent words.
QUANTILE_COUNT = 128
ITERATIONS = 60
MIN_AGREEMENT = 0.8  # The mean cosine between two attempts' mapped vectors.


def induce_pairs(source: np.ndarray, target: np.ndarray, config: AlignConfig, rng: np.random.Generator) -> np.ndarray:
    """Return (source, target) indices from the first attempt that agrees with an earlier one.

    A failed attempt scores as well as a successful one, so only a solution that is reached twice is accepted.
    """
    previous_results: list[np.ndarray] = []
    for max_count in itertools.islice(itertools.cycle(WORD_COUNTS), config.attempts):
        count = min(max_count, len(source), len(target), config.words)
        mapping = _run_attempt(source[:count], target[:count], config.neighbourhood, rng)
        mapped = normalize_rows(source[: WORD_COUNTS[0]] @ mapping)
        if any((mapped * previous).sum(1).mean() > MIN_AGREEMENT for previous in previous_results):
            return csls.find_mutual_pairs(
                normalize_rows(source[:count] @ mapping), target[:count], config.neighbourhood
            )
        previous_results.append(mapped)
    raise UserError(
        f"The mapping collapsed: no two of {config.attempts} unsupervised attempts agree, so none is distinguishable "
        "from chance. Provide a dictionary of seed pairs, or vectors trained on more text."
    )


def _compute_similarity_quantiles(vectors: np.ndarray) -> np.ndarray:
    """Return quantiles of each word's similarities within its language, which are invariant to rotation."""
    left, singular_values, _ = np.linalg.svd(vectors, full_matrices=False)
    indices = np.linspace(0, len(vectors) - 1, QUANTILE_COUNT).astype(int)
    return preprocess_vectors(np.sort(left * singular_values @ left.T, axis=1)[:, indices])


def _run_attempt(source: np.ndarray, target: np.ndarray, neighbor_count: int, rng: np.random.Generator) -> np.ndarray:
    """Match words by their similarity quantiles, then alternate Procrustes and matching. Return the mapping.

    Each iteration matches against a random quarter of the other side, which lets the search escape local optima.
    """
    source_features = _compute_similarity_quantiles(source)
    target_features = _compute_similarity_quantiles(target)
    for _ in range(ITERATIONS):
        source_sample, target_sample = (rng.permutation(len(source))[: len(source) // 4 + 1] for _ in range(2))
        forward = csls.find_best_targets(source_features, target_features[target_sample], neighbor_count)
        backward = csls.find_best_targets(target_features, source_features[source_sample], neighbor_count)
        source_matches = source.take(source_sample.take(backward), 0)
        target_matches = target.take(target_sample.take(forward), 0)
        mapping = solve_procrustes(np.concatenate([source, source_matches]), np.concatenate([target_matches, target]))
        source_features = normalize_rows(source @ mapping)
        target_features = target
    return mapping
