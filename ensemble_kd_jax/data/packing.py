"""Packs sentence pairs into rows of one or two fixed shapes, with almost no padding."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ensemble_kd_jax.data.corpus import Corpus
from ensemble_kd_jax.storage.files import CorruptFileError, read_record, report_malformed, write_record

SENTENCES_PER_ROW = 3.5  # Fewer leave gaps that no pair fills; more make attention expensive.
LENGTH_MULTIPLE = 16
_RECORD_NAME = "lanes.json"
_PAIR_INDICES_NAME = "lane-{}-members.npy"
_OFFSETS_NAME = "lane-{}-offsets.npy"


@dataclass(frozen=True)
class LengthBucket:
    """Rows of one shape. Row r holds the pairs `pair_indices[offsets[r]:offsets[r + 1]]`."""

    source_length: int
    target_length: int
    pair_indices: np.ndarray
    offsets: np.ndarray

    def __len__(self) -> int:
        return len(self.offsets) - 1


def pack_corpus(corpus: Corpus, min_row_length: int = 0) -> list[LengthBucket]:
    """Pack `corpus` into one bucket that suits most pairs, and a second for any that are much too long for it."""
    source_lengths = corpus.pairs["source_length"].astype(np.int16) + 1
    target_lengths = corpus.pairs["target_length"].astype(np.int16) + 1
    max_source_length = int(source_lengths.max())
    max_target_length = int(target_lengths.max())
    # A row's sides have the same length ratio as the sentences, so that both fill up together.
    length_ratio = float(source_lengths.mean() / target_lengths.mean())
    target_length = _round_up_length(
        max(SENTENCES_PER_ROW * target_lengths.mean(), min_row_length / min(1, length_ratio))
    )
    sufficient_length = _round_up_length(max(max_target_length, max_source_length / length_ratio))
    if target_length < sufficient_length <= 1.25 * target_length:
        target_length = sufficient_length
    source_length = math.ceil(target_length * length_ratio)
    fits = (source_lengths <= source_length) & (target_lengths <= target_length)
    buckets = [pack_bucket(corpus, fits, source_length, target_length)]
    if not fits.all():
        buckets.append(
            pack_bucket(corpus, ~fits, _round_up_length(max_source_length), _round_up_length(max_target_length))
        )
    return [bucket for bucket in buckets if len(bucket)]


def _round_up_length(length: float) -> int:
    return LENGTH_MULTIPLE * math.ceil(length / LENGTH_MULTIPLE)


def pack_bucket(corpus: Corpus, pair_mask: np.ndarray, source_length: int, target_length: int) -> LengthBucket:
    """Pack the pairs that `pair_mask` selects into rows of `source_length` and `target_length` tokens.

    Rows are planned on the two-dimensional histogram of lengths, so planning takes little time for any corpus size.
    """
    rng = np.random.default_rng(0)
    histogram_shape = (source_length + 1, target_length + 1)
    sorted_indices, bin_counts = _sort_by_bin(corpus, pair_mask, histogram_shape, rng)
    bin_offsets = bin_counts.cumsum() - bin_counts
    pair_indices = [sorted_indices[:0]]
    row_sizes = [np.zeros(1, np.int64)]
    for bins, row_count in _generate_row_patterns(bin_counts.reshape(histogram_shape), rng):
        columns = []
        for bin_index in bins:
            columns.append(sorted_indices[bin_offsets[bin_index] : bin_offsets[bin_index] + row_count])
            bin_offsets[bin_index] += row_count
        pair_indices.append(np.stack(columns, axis=1).ravel())
        row_sizes.append(np.full(row_count, len(bins)))
    return LengthBucket(source_length, target_length, np.concatenate(pair_indices), np.concatenate(row_sizes).cumsum())


def _sort_by_bin(
    corpus: Corpus, pair_mask: np.ndarray, histogram_shape: tuple[int, int], rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Return the selected pairs' indices, sorted by bin and shuffled within each, and the flat histogram.

    A pair's bin is given by its source length and its target length, both with the EOS token.
    """
    bin_count = math.prod(histogram_shape)
    pair_indices = np.flatnonzero(pair_mask).astype(np.int32)
    rng.shuffle(pair_indices)
    bins = (corpus.pairs["source_length"] + 1) * histogram_shape[1] + corpus.pairs["target_length"] + 1
    bins = bins.astype(np.min_scalar_type(bin_count))[pair_indices]
    bin_counts = np.bincount(bins, minlength=bin_count)
    return pair_indices[np.argsort(bins, kind="stable")], bin_counts


def _generate_row_patterns(histogram: np.ndarray, rng: np.random.Generator) -> Iterator[tuple[list[int], int]]:
    """Consume `histogram` [source length, target length]. Yield a row's flat bins, and the number of such rows."""
    bin_counts = histogram.ravel()
    remaining_count = int(histogram.sum())
    while remaining_count:
        capacity = np.array(histogram.shape)
        bins: list[int] = []
        while lengths := _select_next_lengths(histogram[: capacity[0], : capacity[1]], rng, is_row_empty=not bins):
            capacity -= lengths
            histogram[lengths] -= 1
            bins.append(lengths[0] * histogram.shape[1] + lengths[1])
        # Repeat the row, but leave half of its smallest bin to complete other rows.
        repeat_count = int(min(bin_counts[index] // bins.count(index) for index in bins)) // 2
        np.subtract.at(bin_counts, bins, repeat_count)
        remaining_count -= (repeat_count + 1) * len(bins)
        yield bins, repeat_count + 1


def _select_next_lengths(
    histogram: np.ndarray, rng: np.random.Generator, *, is_row_empty: bool
) -> tuple[int, int] | None:
    """Select the lengths of a row's next pair from `histogram`, which is cropped to the pairs that still fit.

    A row starts with the longest pair, and then prefers one that fills it or leaves room for exactly one more.
    """
    if histogram[-1, -1]:
        return histogram.shape[0] - 1, histogram.shape[1] - 1
    source_lengths, target_lengths = np.nonzero(histogram)
    if not len(source_lengths):
        return None
    total_lengths = source_lengths + target_lengths
    weights = histogram[source_lengths, target_lengths]
    completion_weights = weights * histogram[::-1, ::-1][source_lengths, target_lengths]
    if not is_row_empty and completion_weights.any():
        weights = completion_weights
    elif is_row_empty or 2 * np.average(total_lengths, weights=weights) > sum(histogram.shape):
        weights = np.where(total_lengths == total_lengths.max(), 1, 0)
    index = np.searchsorted(weights.cumsum(), rng.random() * weights.sum(), side="right")
    return int(source_lengths[index]), int(target_lengths[index])


def save_buckets(directory: Path, buckets: list[LengthBucket]) -> None:
    for index, bucket in enumerate(buckets):
        np.save(directory / _PAIR_INDICES_NAME.format(index), bucket.pair_indices)
        np.save(directory / _OFFSETS_NAME.format(index), bucket.offsets)
    row_lengths = [[bucket.source_length, bucket.target_length] for bucket in buckets]
    write_record(directory / _RECORD_NAME, {"widths": row_lengths})


def load_buckets(directory: Path) -> list[LengthBucket]:
    """Memory-map what `save_buckets` wrote. A missing or malformed file raises `CorruptFileError`."""

    def load_array(name: str) -> np.ndarray:
        if not (path := directory / name).is_file():
            raise CorruptFileError(path, "is missing")
        with report_malformed(path):
            return np.asarray(np.load(path, mmap_mode="r"))

    return [
        LengthBucket(
            source_length,
            target_length,
            pair_indices=load_array(_PAIR_INDICES_NAME.format(index)),
            offsets=load_array(_OFFSETS_NAME.format(index)),
        )
        for index, (source_length, target_length) in enumerate(read_record(directory / _RECORD_NAME)["widths"])
    ]
