"""Measures a mapping's precision, and detects a collapsed mapping."""

import math

import numpy as np
from jaxtyping import Int

from ensemble_kd_jax.errors import UserError

PRECISION_RANKS = (1, 5, 10)
MIN_Z_SCORE = 3
MAX_TESTED_PAIRS = 2000
MIN_DISTINCT_FRACTION = 0.05  # Distinct nearest targets, as a fraction of the smaller vocabulary.


def compute_gold_ranks(
    candidates: Int[np.ndarray, "source count"], gold_pairs: Int[np.ndarray, "pairs 2"]
) -> np.ndarray:
    """Return the best rank of a gold translation for each distinct source, or infinity if none is a candidate."""
    is_match = candidates[gold_pairs[:, 0]] == gold_pairs[:, 1:]
    ranks = np.full(len(candidates), np.inf)
    np.minimum.at(ranks, gold_pairs[:, 0], np.where(is_match.any(1), is_match.argmax(1) + 1, np.inf))
    return ranks[np.unique(gold_pairs[:, 0])]


def compute_precisions(ranks: np.ndarray) -> dict[str, float]:
    precisions = {f"precision_at_{rank}": float((ranks <= rank).mean()) for rank in PRECISION_RANKS}
    return precisions | {"measured_words": len(ranks)}


def validate_seeds(source: np.ndarray, target: np.ndarray) -> None:
    """Raise unless the similarities among `source` rows correlate with those among their `target` rows (Mantel test).

    The fit of a mapping cannot show this, because a mapping has enough parameters to fit many false pairs.
    """
    stride = math.ceil(len(source) / MAX_TESTED_PAIRS)
    centered = [side[::stride] - side[::stride].mean(0) for side in (source, target)]
    upper_triangle = np.triu_indices(len(centered[0]), 1)
    source_gram, target_gram = ((side @ side.T)[upper_triangle] for side in centered)
    covariance = ((source_gram - source_gram.mean()) * (target_gram - target_gram.mean())).mean()
    if not covariance * len(source_gram) ** 0.5 > MIN_Z_SCORE * source_gram.std() * target_gram.std():
        raise UserError(
            f"The mapping collapsed: the {len(source):,} seed pairs fit these vectors no better than chance. "
            "Provide more or better pairs, or vectors trained on more text."
        )


def validate_spread(mapped: np.ndarray, neighbors: np.ndarray, target_count: int) -> int:
    """Return the number of distinct `neighbors`. Raise if there are too few, or if `mapped` is not finite."""
    if not np.isfinite(mapped).all():
        raise UserError("The mapping collapsed: it contains NaN or infinity. Lower its learning rate.")
    distinct_count = len(np.unique(neighbors))
    if distinct_count < max(2, MIN_DISTINCT_FRACTION * min(len(neighbors), target_count)):
        raise UserError(
            f"The mapping collapsed: {len(neighbors):,} source words map to only {distinct_count:,} target words. "
            "Provide vectors trained on more text, or restore the default values of the align keys."
        )
    return distinct_count
