"""sacreBLEU's default chrF, vectorized over many pairs of lines. Its statistics equal sacreBLEU's."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Float, Int

CHARACTER_ORDER = 6
BETA = 2
_CODE_POINT_BITS = 21


def compute_pairwise_statistics(
    rows: Sequence[Sequence[str]], hypothesis_columns: slice, reference_columns: slice
) -> Int[np.ndarray, "rows hypotheses references 18"]:
    """Return the hypothesis, reference and matching n-gram counts of each order, for pairs of columns of `rows`."""
    # The terminator gives every line a position, which `reduceat` requires. No counted n-gram includes it.
    lines = ["".join(line.split()) + " " for row in rows for line in row]
    code_points = np.frombuffer("".join(lines).encode("utf-32-le", "surrogatepass"), "<u4")
    lengths = np.fromiter(map(len, lines), np.int64)
    column_count = len(rows[0])
    ngram_ids, columns = np.divmod(np.repeat(np.arange(len(lines)), lengths), column_count)
    row_offsets = np.searchsorted(ngram_ids, np.arange(len(rows)))
    remaining_lengths = np.repeat(lengths.cumsum() - 1, lengths) - np.arange(len(code_points))
    statistics: list[np.ndarray] = []
    for order in range(1, CHARACTER_ORDER + 1):
        # An id extends that of the n-gram's prefix, which begins as the row index. So each row's ids are contiguous.
        keys, ngram_ids = np.unique(
            ngram_ids << _CODE_POINT_BITS | np.roll(code_points, 1 - order), return_inverse=True
        )
        cells = (columns * len(keys) + ngram_ids)[remaining_lengths >= order]
        counts = np.bincount(cells, minlength=column_count * len(keys)).astype(np.int32).reshape(column_count, -1)
        first_ids = np.minimum.reduceat(ngram_ids, row_offsets)
        matches = [
            np.add.reduceat(np.minimum(hypothesis_counts, counts[reference_columns]), first_ids, 1, np.int32).T
            for hypothesis_counts in counts[hypothesis_columns]
        ]
        totals = np.maximum(lengths - order, 0).reshape(-1, column_count)
        reference_totals = totals[:, None, reference_columns]
        hypothesis_totals = np.where(reference_totals, totals[:, hypothesis_columns, None], 0)
        statistics += np.broadcast_arrays(hypothesis_totals, reference_totals, np.stack(matches, 1))
    return np.stack(statistics, -1)


def compute_chrf(statistics: Float[np.ndarray, "*batch 18"]) -> Float[np.ndarray, "*batch"]:
    """Return chrF, from 0 to 100, from the statistics of a sentence or their sum over a corpus."""
    hypothesis_totals, reference_totals, matches = (statistics[..., offset::3] for offset in range(3))
    order_count = np.maximum(np.count_nonzero(np.minimum(hypothesis_totals, reference_totals), axis=-1), 1)
    precision = (matches / np.maximum(hypothesis_totals, 1)).sum(-1) / order_count
    recall = (matches / np.maximum(reference_totals, 1)).sum(-1) / order_count
    denominator = BETA**2 * precision + recall
    return 100 * ((1 + BETA**2) * precision * recall / np.where(denominator, denominator, 1))
