"""Tokenized bitext in flat, memory-mapped arrays."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

# A sentence is a span of tokens without its EOS token. Pairs may share a span, as SEL's pairs share their source.
PAIR_DTYPE = np.dtype(
    [
        ("source_start", "<i8"),
        ("target_start", "<i8"),
        ("source_length", "<i4"),
        ("target_length", "<i4"),
        ("weight", "<f4"),
    ]
)
TOKEN_DTYPE = np.dtype("<i4")
_TOKENS_NAME = "tokens.bin"
_PAIRS_NAME = "pairs.bin"
Sentences = Sequence[Sequence[int]]


class RaggedTokens(NamedTuple):
    """The concatenated `tokens` of sentences with these `lengths`."""

    tokens: np.ndarray
    lengths: np.ndarray

    @classmethod
    def from_sentences(cls, sentences: Sentences) -> "RaggedTokens":
        lengths = np.fromiter(map(len, sentences), np.int64, len(sentences))
        return cls(np.fromiter(itertools.chain.from_iterable(sentences), TOKEN_DTYPE, lengths.sum()), lengths)


@dataclass(frozen=True)
class Corpus:
    """`pairs`, of PAIR_DTYPE, locate their sentences in the flat array `tokens`."""

    tokens: np.ndarray
    pairs: np.ndarray

    @classmethod
    def from_sentences(cls, sources: Sentences, targets: Sentences) -> "Corpus":
        """Build a small corpus in memory, with a weight of 1 for every pair."""
        return _build_corpus(
            RaggedTokens.from_sentences(sources),
            RaggedTokens.from_sentences(targets),
            source_indices=range(len(targets)),
            weights=[1] * len(targets),
        )

    @classmethod
    def load(cls, directory: Path) -> "Corpus":
        return cls(map_array(directory / _TOKENS_NAME, TOKEN_DTYPE), map_array(directory / _PAIRS_NAME, PAIR_DTYPE))

    def __len__(self) -> int:
        return len(self.pairs)


def map_array(path: Path, dtype: np.dtype) -> np.ndarray:
    """Memory-map a file as a flat, read-only array."""
    return np.asarray(np.memmap(path, dtype, "r"))


def _build_corpus(
    sources: RaggedTokens,
    targets: RaggedTokens,
    source_indices: Sequence[int],
    weights: Sequence[float],
    token_offset: int = 0,
) -> Corpus:
    lengths = np.concatenate([sources.lengths, targets.lengths])
    starts = token_offset + lengths.cumsum() - lengths
    indices = np.asarray(source_indices, np.int64)
    pairs = np.empty(len(indices), PAIR_DTYPE)
    pairs["source_start"] = starts[indices]
    pairs["source_length"] = lengths[indices]
    pairs["target_start"] = starts[len(sources.lengths) :]
    pairs["target_length"] = targets.lengths
    pairs["weight"] = weights
    return Corpus(np.concatenate([sources.tokens, targets.tokens]), pairs)


class CorpusWriter:
    """A context manager that writes a corpus in chunks. `max_length` limits a sentence's tokens, EOS included."""

    def __init__(self, directory: Path, max_length: int) -> None:
        self._max_length = max_length
        self._tokens_file = (directory / _TOKENS_NAME).open("wb")
        self._pairs_file = (directory / _PAIRS_NAME).open("wb")

    def __enter__(self) -> "CorpusWriter":
        return self

    def __exit__(self, *_: object) -> None:
        with self._tokens_file, self._pairs_file:  # Closes both, even if one fails to flush.
            pass

    def add_pairs(
        self, sources: RaggedTokens, targets: RaggedTokens, source_indices: Sequence[int], weights: Sequence[float]
    ) -> np.ndarray:
        """Add a pair for each target, with the source at its entry of `source_indices`.

        Returns:
            A mask [targets] of the pairs that were added; the others exceed `max_length`.
        """
        token_offset = self._tokens_file.tell() // TOKEN_DTYPE.itemsize
        chunk = _build_corpus(sources, targets, source_indices, weights=weights, token_offset=token_offset)
        fits: np.ndarray = np.maximum(chunk.pairs["source_length"], chunk.pairs["target_length"]) < self._max_length
        self._tokens_file.write(chunk.tokens.tobytes())
        self._pairs_file.write(chunk.pairs[fits].tobytes())
        return fits
