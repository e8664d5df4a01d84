"""Describes a pair by its lengths, by a lexicon and by a bigram model of each side, all learned from the corpus.

The models are cross-fitted: a pair belongs to a fold, and is described by the counts of the other folds. Otherwise
a noisy pair with rare words would explain itself.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import sparse

from ensemble_kd_jax.align.lexicon import Sentences, align_sentences
from ensemble_kd_jax.cleaning.tokens import (
    DIGIT,
    HASH_MULTIPLIER,
    IDEOGRAPH,
    TERMINATOR,
    TokenizedLines,
    TokenizedPairs,
)

FOLD_COUNT = 8
MAX_ID_BITS = 18
BIGRAM_EXTRA_BITS = 2
EM_ITERATIONS = 4
MIN_TRANSLATION_PROBABILITY = 0.02
MIN_LINK_COUNT = 0.1
BIGRAM_SMOOTHING = 0.3
COUNT_BIN_EDGES = np.array([0.5, 3.5, 20, 200])  # Of a word in the other folds.
RATIO_BIN_EDGES = np.array([1e-6, 1.5, 6, 30])  # Of a word's probability given the other side, over its frequency.


class Features(NamedTuple):
    """Arrays of [pairs, features]."""

    lexical: np.ndarray  # How well each side's words are explained by the other side.
    length: np.ndarray
    boundary: np.ndarray  # Whether each side begins and ends as sentences do, and how well those parts are explained.
    source_order: np.ndarray
    target_order: np.ndarray
    plausibility: np.ndarray  # Scores that are known, without any training, to be higher for clean pairs.


def assign_folds(tokens: TokenizedPairs) -> np.ndarray:
    """Return each pair's fold. Pairs with the same source share one."""
    return (tokens[0].line_hashes >> 8).astype(np.int32) % FOLD_COUNT


def select_terms(lines: TokenizedLines) -> TokenizedLines:
    """Return the words and numbers, which are the tokens to align."""
    return lines.select_tokens(lines.classes >= IDEOGRAPH)


def _count_in_other_folds(
    ids: np.ndarray, folds: np.ndarray, size: int, weights: np.ndarray | None = None
) -> np.ndarray:
    """Return the flattened [folds, size] counts of `ids` outside each fold."""
    flat_counts = np.bincount(folds.astype(np.int64) * size + ids, weights, FOLD_COUNT * size)
    counts = flat_counts.astype(np.float32).reshape(FOLD_COUNT, size)
    return (counts.sum(0) - counts).ravel()


def _add_boundaries(lines: TokenizedLines) -> np.ndarray:
    """Return the hashes with a 0 before each line and after the last. Line `i` has `lengths[i] + 1` bigrams."""
    hashes = np.zeros(len(lines.hashes) + len(lines) + 1, np.uint32)
    hashes[np.arange(len(lines.hashes)) + lines.line_indices + 1] = lines.hashes
    return hashes


@dataclass(frozen=True)
class _BigramModel:
    bit_count: int
    unigram_counts: np.ndarray
    bigram_counts: np.ndarray
    token_count: float

    @classmethod
    def from_lines(cls, lines: TokenizedLines, folds: np.ndarray, bit_count: int) -> "_BigramModel":
        first_ids, _, bigram_ids = cls._get_ids(lines, bit_count)
        bigram_folds = np.repeat(folds, lines.lengths + 1)
        return cls(
            bit_count=bit_count,
            unigram_counts=_count_in_other_folds(first_ids, bigram_folds, 2**bit_count),
            bigram_counts=_count_in_other_folds(bigram_ids, bigram_folds, 2 ** (bit_count + BIGRAM_EXTRA_BITS)),
            token_count=len(first_ids) * (1 - 1 / FOLD_COUNT),
        )

    @staticmethod
    def _get_ids(lines: TokenizedLines, bit_count: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the ids of each bigram's first token, of its second token, and of the bigram."""
        hashes = _add_boundaries(lines)
        ids = (hashes >> (32 - bit_count)).astype(np.int32)
        bigram_hashes = (hashes[:-1] * HASH_MULTIPLIER ^ hashes[1:]) * HASH_MULTIPLIER
        return ids[:-1], ids[1:], (bigram_hashes >> (32 - bit_count - BIGRAM_EXTRA_BITS)).astype(np.int32)

    def describe_lines(self, lines: TokenizedLines, folds: np.ndarray) -> tuple[list[np.ndarray], list[np.ndarray]]:
        """Return the order and boundary features, from the pointwise mutual information of adjacent tokens."""
        first_ids, second_ids, bigram_ids = self._get_ids(lines, self.bit_count)
        offsets = np.repeat(folds, lines.lengths + 1) << self.bit_count
        expected = self.unigram_counts.take(offsets + first_ids) * self.unigram_counts.take(offsets + second_ids)
        observed = self.bigram_counts.take((offsets << BIGRAM_EXTRA_BITS) + bigram_ids)
        scores = np.log((observed + BIGRAM_SMOOTHING) / (expected / self.token_count + BIGRAM_SMOOTHING))
        first = lines.starts + np.arange(len(lines))
        last = first + lines.lengths
        scale = np.sqrt(lines.lengths + 1)
        parts = (np.clip(scores, 0, 3), np.minimum(scores, 0), np.clip(scores, -1, 1))
        boundary = [scores[first], scores[last], scores[np.maximum(last - 1, first)]]
        order = [*(np.add.reduceat(part, first) / scale for part in parts), scale]
        return order, boundary


@dataclass(frozen=True)
class _TranslationTable:
    """One direction of the lexicon: it explains the terms of one side by those of the other, the given side."""

    bit_count: int
    probabilities: sparse.csr_array  # [folds * given ids, explained ids].
    term_counts: np.ndarray  # Flattened [folds, explained ids].
    total_count: float

    def describe_lines(
        self, given: TokenizedLines, explained: TokenizedLines, is_shared: np.ndarray, folds: np.ndarray
    ) -> tuple[np.ndarray, list[np.ndarray]]:
        """Return a histogram of the explained terms by count and probability ratio, and the coverage of the line."""
        given_ids = (folds[given.line_indices] << self.bit_count) + given.get_ids(self.bit_count)
        row_offsets = np.append(0, given.lengths.cumsum()).astype(np.int32)
        weights = (1 / given.lengths[given.line_indices]).astype(np.float32)
        mixtures = sparse.csr_array((weights, given_ids, row_offsets), (len(given), self.probabilities.shape[0]))
        ids = explained.get_ids(self.bit_count)
        rows = explained.line_indices
        probabilities = (mixtures @ self.probabilities)[rows, ids] if len(ids) else np.zeros(0)
        counts = self.term_counts.take((folds[rows] << self.bit_count) + ids)
        ratio_bins = np.searchsorted(RATIO_BIN_EDGES, probabilities * self.total_count / (counts + 1))
        shared_bin = len(RATIO_BIN_EDGES) + 1
        ratio_bins[is_shared] = shared_bin
        count_bins = np.searchsorted(COUNT_BIN_EDGES, counts)
        count_bins[explained.classes == DIGIT] = len(COUNT_BIN_EDGES) + 1
        cell_count = (len(COUNT_BIN_EDGES) + 2) * (shared_bin + 1)
        cells = rows * cell_count + count_bins * (shared_bin + 1) + ratio_bins
        histogram = np.bincount(cells, minlength=len(given) * cell_count).reshape(len(given), cell_count)

        # A term counts for the pair if it is explained, and against it if it is well known but not explained.
        evidence = np.where(ratio_bins >= 2, 1, -np.minimum(counts / 10, 1))
        positions = (np.arange(len(ids)) - explained.starts[rows] + 0.5) / explained.lengths[rows]
        scale = np.sqrt(explained.lengths + 1)
        coverage = [explained.sum_by_line(evidence * weight) / scale for weight in (positions**2, (1 - positions) ** 2)]
        return histogram / scale[:, None], coverage


class FeatureModel:
    """The cross-fitted models of a sample of pairs."""

    def __init__(self, tokens: TokenizedPairs) -> None:
        folds = assign_folds(tokens)
        bit_count = min(len(tokens[0].hashes).bit_length() + 1, MAX_ID_BITS)
        self._bigram_models = [_BigramModel.from_lines(side, folds, bit_count) for side in tokens]
        self._tables = _build_translation_tables((select_terms(tokens[0]), select_terms(tokens[1])), folds, bit_count)
        self._length_ratio = np.median(tokens[1].character_counts / tokens[0].character_counts)

    def describe_pairs(self, tokens: TokenizedPairs, folds: np.ndarray) -> Features:
        terms = [select_terms(side) for side in tokens]
        histograms = []
        orders = []
        plausibility = []
        boundary: list[np.ndarray] = []
        for side, other_side in ((0, 1), (1, 0)):
            is_shared = terms[side].find_shared_tokens(terms[other_side])
            histogram, coverage = self._tables[side].describe_lines(terms[other_side], terms[side], is_shared, folds)
            side_order, side_boundary = self._bigram_models[side].describe_lines(tokens[side], folds)
            histograms.append(histogram)
            orders.append(np.stack(side_order, 1))
            plausibility += [sum(coverage) / np.sqrt(terms[side].lengths + 1), side_order[2] / side_order[3]]
            boundary += side_boundary + coverage
        has_terminator = [_find_terminated_lines(side) for side in tokens]
        boundary += [has_terminator[0] & ~has_terminator[1], has_terminator[1] & ~has_terminator[0]]
        length = self._describe_lengths(tokens)
        return Features(
            lexical=np.hstack(histograms),
            length=length,
            boundary=np.stack(boundary, 1),
            source_order=orders[0],
            target_order=orders[1],
            plausibility=np.stack([*plausibility, -length[:, 3] - length[:, 4]], 1),
        )

    def _describe_lengths(self, tokens: TokenizedPairs) -> np.ndarray:
        sources, targets = tokens
        log_ratios = np.log((targets.character_counts / self._length_ratio + 1) / (sources.character_counts + 1))
        scale = np.sqrt(sources.lengths + targets.lengths) / 5
        terminator_counts = [side.sum_by_line(side.classes == TERMINATOR) for side in tokens]
        differences = (log_ratios, log_ratios * scale, np.clip(terminator_counts[1] - terminator_counts[0], -1, 1))
        return np.stack([scale, *(np.maximum(sign * values, 0) for values in differences for sign in (1, -1))], 1)


def _find_terminated_lines(lines: TokenizedLines) -> np.ndarray:
    """Return, by line, whether a sentence terminator follows its last word or number."""
    relevant = lines.select_tokens(lines.classes >= TERMINATOR)
    is_terminator = np.concatenate([[False], relevant.classes == TERMINATOR])
    return is_terminator[relevant.lengths.cumsum()] & (relevant.lengths > 0)


def _build_translation_tables(terms: TokenizedPairs, folds: np.ndarray, bit_count: int) -> list[_TranslationTable]:
    """Return the tables that explain the source and the target."""
    size = 2**bit_count
    ids = [side.get_ids(bit_count) for side in terms]
    sentences = (Sentences(side_ids, side.starts, side.lengths) for side_ids, side in zip(ids, terms, strict=True))
    alignment = align_sentences(*sentences, target_size=size, iteration_count=EM_ITERATIONS)
    totals = np.bincount(alignment.link_entries, alignment.link_counts)
    is_kept = totals > MIN_LINK_COUNT
    is_link_kept = is_kept[alignment.link_entries]
    link_counts = _count_in_other_folds(
        (is_kept.cumsum() - 1)[alignment.link_entries[is_link_kept]],
        folds[alignment.link_pairs[is_link_kept]],
        int(is_kept.sum()),
        alignment.link_counts[is_link_kept],
    ).reshape(FOLD_COUNT, -1)
    entry_ids = (alignment.source_ids[is_kept], alignment.target_ids[is_kept])
    term_counts = [
        _count_in_other_folds(side_ids, folds[side.line_indices], size)
        for side_ids, side in zip(ids, terms, strict=True)
    ]
    tables = []
    for side, given_side in ((0, 1), (1, 0)):
        probabilities = link_counts / (term_counts[given_side].reshape(FOLD_COUNT, size)[:, entry_ids[given_side]] + 1)
        entry_folds, entries = np.nonzero(probabilities > MIN_TRANSLATION_PROBABILITY)
        rows = (entry_folds * size + entry_ids[given_side][entries]).astype(np.int32)
        coordinates = (rows, entry_ids[side][entries].astype(np.int32))
        matrix = sparse.csr_array((probabilities[entry_folds, entries], coordinates), (FOLD_COUNT * size, size))
        tables.append(_TranslationTable(bit_count, matrix, term_counts[side], len(ids[side]) * (1 - 1 / FOLD_COUNT)))
    return tables
