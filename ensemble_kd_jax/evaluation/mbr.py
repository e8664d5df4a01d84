"""Minimum Bayes risk (MBR) selection among the translations of a source, with sentence chrF as the utility."""

from collections.abc import Sequence

import numpy as np

from ensemble_kd_jax.evaluation.chrf import compute_chrf, compute_pairwise_statistics

MIN_CANDIDATE_COUNT = 3  # Two candidates have no consensus: chrF favors recall, so the longer one would win.


def select_mbr(rows: Sequence[Sequence[str]]) -> list[str]:
    """Return the candidate of each row with the highest mean chrF against all candidates of that row.

    The rows have equal lengths. An empty candidate scores 0, so it is selected only if its row has no other.
    Of candidates with equal utilities, the first is selected.
    """
    utilities = compute_chrf(compute_pairwise_statistics(rows, slice(None), slice(None))).sum(-1)
    # Rounding keeps the order of summation from breaking ties.
    return [row[index] for row, index in zip(rows, np.argmax(utilities.round(9), axis=-1), strict=True)]
