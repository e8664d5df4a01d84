"""Aligns words, and induces a lexicon between two source languages by pivoting through their target language."""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from ensemble_kd_jax.data.batching import expand_runs
from ensemble_kd_jax.data.corpus import Corpus

MAX_LINKS = 20_000_000  # A larger corpus is sampled, which keeps memory near 2 GB.
EM_ITERATIONS = 8
DIAGONAL_TENSION = 2.0
NULL_LINK_SCORE = 1e-4
MIN_LINK_COUNT = 0.01
MIN_SEED_PROBABILITY = 0.3


class Lexicon(NamedTuple):
    translations: sparse.csr_array  # [child subwords, parent subwords]; a row sums to 1, or is empty.
    link_counts: np.ndarray  # Each child subword's expected links to target subwords that the parent links to.

    @classmethod
    def from_links(cls, child_links: sparse.csr_array, parent_links: sparse.csr_array) -> "Lexicon":
        """Compose the results of `align_words` for the child's and the parent's bitext."""
        target_to_parent = _convert_to_probabilities(parent_links.T.tocsr())
        # Squaring favors a subword's usual translation over the subwords that only co-occur with it.
        translations = _convert_to_probabilities(child_links.power(2) @ target_to_parent)
        return cls(translations, child_links @ target_to_parent.sum(1))

    def get_seed_pairs(self) -> np.ndarray:
        """Return (child, parent) ids for the child subwords with at least one link and a dominant translation."""
        probabilities = self.translations.max(1).toarray().ravel()
        child_ids = np.flatnonzero((self.link_counts >= 1) & (probabilities >= MIN_SEED_PROBABILITY))
        return np.stack([child_ids, self.translations.argmax(1)[child_ids]], 1)


class Sentences(NamedTuple):
    """One side of a bitext. Sentence `i` is `tokens[starts[i] : starts[i] + lengths[i]]`."""

    tokens: np.ndarray
    starts: np.ndarray
    lengths: np.ndarray


class Alignment(NamedTuple):
    """The candidate links of a bitext. A link joins a source token and a target token of one sentence pair."""

    source_ids: np.ndarray  # By entry, which is a distinct (source id, target id).
    target_ids: np.ndarray
    link_entries: np.ndarray  # By link, as are the following.
    link_pairs: np.ndarray
    link_counts: np.ndarray  # The geometric mean of the two directions' posteriors.


class _Side(NamedTuple):
    """One end of every candidate link."""

    tokens: np.ndarray
    occurrences: np.ndarray  # The token's index among all sampled tokens of this side.
    relative_positions: np.ndarray  # Within the sentence, in (0, 1).


def align_words(corpus: Corpus, source_size: int, target_size: int) -> sparse.csr_array:
    """Return the expected link counts between subwords, as [source_size, target_size], in a sample of `corpus`."""
    pairs = corpus.pairs[np.random.default_rng(0).permutation(len(corpus))]
    pairs = pairs[(pairs["source_length"].astype(np.int64) * pairs["target_length"]).cumsum() <= MAX_LINKS]
    sides = (Sentences(corpus.tokens, pairs[f"{side}_start"], pairs[f"{side}_length"]) for side in ("source", "target"))
    alignment = align_sentences(*sides, target_size=target_size)
    counts = np.bincount(alignment.link_entries, alignment.link_counts)
    is_kept = counts > MIN_LINK_COUNT
    coordinates = (alignment.source_ids[is_kept], alignment.target_ids[is_kept])
    return sparse.csr_array((counts[is_kept], coordinates), (source_size, target_size))


def align_sentences(
    sources: Sentences, targets: Sentences, *, target_size: int, iteration_count: int = EM_ITERATIONS
) -> Alignment:
    """Train IBM model 1 with a diagonal prior in both directions. Target ids must be less than `target_size`."""
    link_pairs, source, target = _enumerate_links(sources, targets)
    prior = np.exp(-DIAGONAL_TENSION * abs(source.relative_positions - target.relative_positions))
    entries, link_entries = np.unique(source.tokens.astype(np.int64) * target_size + target.tokens, return_inverse=True)
    source_ids, target_ids = np.divmod(entries, target_size)
    directions = ((source_ids, target.occurrences), (target_ids, source.occurrences))
    del source, target  # Frees the tokens and positions of the links.
    link_counts = np.ones(len(link_entries))
    for _ in range(iteration_count):
        counts = np.bincount(link_entries, link_counts)
        link_counts.fill(1)
        for condition_ids, occurrences in directions:
            scores = (counts / (np.bincount(condition_ids, counts)[condition_ids] + 1))[link_entries]
            scores *= prior
            scores /= (np.bincount(occurrences, scores) + NULL_LINK_SCORE)[occurrences]
            link_counts *= scores
        np.sqrt(link_counts, out=link_counts)
    return Alignment(source_ids, target_ids, link_entries, link_pairs, link_counts)


def _enumerate_links(sources: Sentences, targets: Sentences) -> tuple[np.ndarray, _Side, _Side]:
    """Return the pair index, the source end and the target end of all candidate links."""
    pair_indices, link_indices = expand_runs(sources.lengths * targets.lengths)
    source_positions, target_positions = np.divmod(link_indices, targets.lengths[pair_indices])

    def build_side(sentences: Sentences, positions: np.ndarray) -> _Side:
        lengths = sentences.lengths
        return _Side(
            tokens=sentences.tokens[sentences.starts[pair_indices] + positions],
            occurrences=(lengths.cumsum() - lengths)[pair_indices] + positions,
            relative_positions=(positions + 0.5) / lengths[pair_indices],
        )

    return pair_indices, build_side(sources, source_positions), build_side(targets, target_positions)


def _convert_to_probabilities(counts: sparse.csr_array) -> sparse.csr_array:
    return sparse.diags_array(1 / np.maximum(counts.sum(1), 1e-9)) @ counts
