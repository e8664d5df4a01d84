"""The stage that tokenizes a bitext and packs it into rows."""

import dataclasses
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.lib.recfunctions import repack_fields

from ensemble_kd_jax.config.data import Augmentation
from ensemble_kd_jax.config.fields import define_optional_field
from ensemble_kd_jax.data import packing
from ensemble_kd_jax.data.augmentation import MIN_ROW_LENGTH
from ensemble_kd_jax.data.corpus import Corpus, CorpusWriter
from ensemble_kd_jax.errors import UserError
from ensemble_kd_jax.pipeline.stage import Stage
from ensemble_kd_jax.stages.data import CHUNK_SIZE, BitextResults, BitextStage
from ensemble_kd_jax.stages.vocabulary import VocabularyStage

MAX_PAIRS_PER_EPOCH = 500_000_000  # Of a weighted corpus, whose packed rows have an index for each repetition.


@dataclass(frozen=True)
class TokenizeStage(BitextStage):
    """Writes the pairs of `train` that are within `max_length`, as a packed corpus and as text."""

    kind = "corpus"
    train: BitextStage
    vocabulary: VocabularyStage
    max_length: int
    augmentation: Augmentation | None = define_optional_field(
        None
    )  # Of the batches of every model that is trained on it.

    @property
    def invalidating_inputs(self) -> list[Stage]:
        return self.indirect_inputs  # The vocabularies, which determine the token ids.

    @property
    def min_row_length(self) -> int:
        return MIN_ROW_LENGTH if self.augmentation else 0

    def run(self, work_directory: Path) -> BitextResults:
        vocabularies = self.vocabulary.load_vocabularies(work_directory)
        directory = self.get_directory(work_directory)
        added_masks = []

        def tokenize_pairs(writer: CorpusWriter) -> Iterator[tuple[str, str]]:
            for chunk in itertools.batched(self.train.read_pairs(work_directory), CHUNK_SIZE):
                sources = vocabularies.source.encode_many([pair[0] for pair in chunk])
                targets = vocabularies.target.encode_many([pair[1] for pair in chunk])
                is_added = writer.add_pairs(sources, targets, range(len(chunk)), [1] * len(chunk))
                added_masks.append(is_added)
                yield from itertools.compress(chunk, is_added)

        with CorpusWriter(directory, self.max_length) as writer:
            pair_count = self._write_pairs(work_directory, tokenize_pairs(writer))
        if not pair_count:
            raise UserError(f"Every training pair is longer than data.max_length ({self.max_length} subwords).")
        weights = self.train.load_weights(work_directory)[np.concatenate(added_masks)]
        self._save_weights(work_directory, weights)
        return {
            "pairs": pair_count,
            "dropped_long": self.train.read_results(work_directory)["pairs"] - pair_count,
            "padding": pack_stored_corpus(directory, weights, self.min_row_length),
        }


def pack_stored_corpus(directory: Path, weights: np.ndarray | None = None, min_row_length: int = 0) -> float:
    """Pack the corpus in `directory` into rows, and return the fraction of their positions that is padding.

    `weights` [pairs] is the mean number of times that the rows have each pair. Its tokens are stored only once.
    """
    corpus = Corpus.load(directory)
    if weights is None or (weights == 1).all():
        buckets = packing.pack_corpus(corpus, min_row_length)
    else:
        indices = _repeat_indices(weights)
        corpus = Corpus(corpus.tokens, repack_fields(corpus.pairs[["source_length", "target_length"]])[indices])
        buckets = [
            dataclasses.replace(bucket, pair_indices=indices[bucket.pair_indices])
            for bucket in packing.pack_corpus(corpus, min_row_length)
        ]
    packing.save_buckets(directory, buckets)
    token_count = int(corpus.pairs["source_length"].sum() + corpus.pairs["target_length"].sum()) + 2 * len(corpus)
    return 1 - token_count / sum(len(bucket) * (bucket.source_length + bucket.target_length) for bucket in buckets)


def _repeat_indices(weights: np.ndarray) -> np.ndarray:
    """Return each index of `weights` that many times. A fraction is carried over to the next index."""
    ends = np.floor(weights.cumsum(dtype=np.float64) + 0.5).astype(np.int64)
    if ends[-1] > MAX_PAIRS_PER_EPOCH:
        raise UserError(
            f"With the weights of the training corpora an epoch has {ends[-1]:,} pairs, over the limit of "
            f"{MAX_PAIRS_PER_EPOCH:,}. Lower the ratio of the largest weight to the smallest, now {weights.max():g}."
        )
    return np.repeat(np.arange(len(weights), dtype=np.int32), np.diff(ends, prepend=0))
