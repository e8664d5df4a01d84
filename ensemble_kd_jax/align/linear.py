"""Closed-form linear mappings. Vectors are rows, so a mapping has the shape [source width, target width]."""

import numpy as np

RIDGE = 0.01  # A fraction of the mean variance. It bounds the gain of directions that no pair spans.


def normalize_rows(vectors: np.ndarray) -> np.ndarray:
    """Scale each row to unit length. A zero row stays zero."""
    lengths = np.sqrt(np.einsum("ij,ij->i", vectors, vectors))[:, None]
    return vectors / np.maximum(lengths, 1e-12)


def preprocess_vectors(vectors: np.ndarray) -> np.ndarray:
    """Normalize the rows, subtract their mean, and normalize them again, in float32."""
    vectors = normalize_rows(np.asarray(vectors, np.float32))
    vectors -= vectors.mean(0, np.float64).astype(np.float32)
    return normalize_rows(vectors)


def solve_procrustes(source: np.ndarray, target: np.ndarray) -> np.ndarray:
    """Return the orthogonal W that minimizes |source @ W - target|. It is semi-orthogonal if the widths differ."""
    left, _, right = np.linalg.svd(source.T @ target, full_matrices=False)
    return left @ right


def solve_reweighted(source: np.ndarray, target: np.ndarray) -> np.ndarray:
    """Return the mapping that whitens `source`, weights canonical directions by correlation, and half de-whitens.

    This is VecMap's last step, applied to the source only so that the target space is unchanged. It equals least
    squares onto `target` multiplied by its covariance to the power -1/4.
    """
    mapping = _compute_covariance_power(source, -1) @ source.T @ target @ _compute_covariance_power(target, -1 / 4)
    return mapping * float(min(mapping.shape) ** 0.5 / max(np.linalg.norm(mapping), 1e-12))


def _compute_covariance_power(vectors: np.ndarray, power: float) -> np.ndarray:
    variances, directions = np.linalg.eigh(vectors.T @ vectors)
    return directions * (variances + RIDGE * variances.mean() + 1e-12) ** power @ directions.T
