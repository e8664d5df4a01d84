"""The paired bootstrap, with sacreBLEU's resamples and formulas, for any metric that has additive statistics."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Real

SIGNIFICANCE_LEVEL = 0.05
MIN_SENTENCE_COUNT = 30  # A bootstrap over one or two sentences finds any difference significant.
RESAMPLE_COUNT = 1000
_SEED = 12345  # sacreBLEU's default.


def get_key_prefix(metric: str) -> str:
    """Return the prefix of the keys `interval` and `p_value` for `metric` in a system's record."""
    return "" if metric == "bleu" else f"{metric}_"


class BootstrapResult(NamedTuple):
    score: float
    interval: float  # Half the width of the 95% confidence interval.
    p_value: float | None  # Against the first system, for which it is None.

    def to_dict(self, metric: str) -> dict[str, float | None]:
        """Return the entries of `metric` in a system's record."""
        prefix = get_key_prefix(metric)
        return {metric: self.score, f"{prefix}interval": self.interval, f"{prefix}p_value": self.p_value}


def run_paired_bootstrap(
    statistics: Real[np.ndarray, "rows systems counts"], compute_scores: Callable[[np.ndarray], np.ndarray]
) -> list[BootstrapResult]:
    """Return each system's result. `compute_scores` maps sums of `statistics`, [batch, counts], to scores [batch]."""
    row_count, system_count, _ = statistics.shape
    columns = statistics.reshape(row_count, -1).astype(np.float64)
    rng = np.random.default_rng(_SEED)
    row_weights = (
        np.bincount(rng.integers(row_count, size=row_count), minlength=row_count) for _ in range(RESAMPLE_COUNT)
    )
    totals = np.stack([columns.sum(0), *(weights @ columns for weights in row_weights)])
    scores = compute_scores(totals.reshape(len(totals) * system_count, -1)).reshape(-1, system_count)
    tail_count = RESAMPLE_COUNT // 40
    lower_bounds, upper_bounds = np.sort(scores[1:], axis=0)[[tail_count, -1 - tail_count]]
    differences = abs(scores - scores[:, :1])
    extreme_counts = np.count_nonzero(differences[1:] - differences[1:].mean(0) > differences[0], axis=0)
    # sacreBLEU gives a system that equals the first its smallest p-value, as if they differed significantly.
    is_identical = (statistics == statistics[:, :1]).all((0, 2))
    p_values = np.where(is_identical, 1, (extreme_counts + 1) / (RESAMPLE_COUNT + 1))
    intervals = (upper_bounds - lower_bounds) / 2
    return list(map(BootstrapResult, scores[0].tolist(), intervals.tolist(), [None, *p_values[1:].tolist()]))


def compare_line_scores(line_scores: Float[np.ndarray, "rows systems"]) -> list[BootstrapResult]:
    """`run_paired_bootstrap` for a metric whose corpus score is the mean of its lines' scores."""
    return run_paired_bootstrap(line_scores[..., None], lambda totals: totals[:, 0] / len(line_scores))
