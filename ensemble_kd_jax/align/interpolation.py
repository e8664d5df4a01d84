"""Interpolates a child's embeddings from its parent's, by their subwords' similarity in a multilingual space."""

from collections import Counter
from collections.abc import Iterable

import numpy as np
from jaxtyping import Float, Int
from scipy import special

from ensemble_kd_jax.align.linear import preprocess_vectors
from ensemble_kd_jax.data.vocabulary import Vocabulary

TEMPERATURE = 0.05  # Of the softmax over cosines.
NEIGHBOR_COUNT = 10  # For CSLS, which penalizes a parent's subword that is close to many of the child's.
CHUNK_ROWS = 2048


def select_words(lines: Iterable[str], vocabulary: Vocabulary, words_per_subword: int) -> list[list[int]]:
    """Return the ids of the most frequent words that have each subword. Words are separated by whitespace."""
    word_counts = Counter(word for line in lines for word in line.split())
    subword_counts = np.zeros(len(vocabulary), int)
    words = []
    for ids in vocabulary.encode(word for word, _ in word_counts.most_common()):
        if (subword_counts[ids] < words_per_subword).any():
            subword_counts[ids] += 1
            words.append(ids)
    return words


def interpolate_embeddings(
    child_vectors: Float[np.ndarray, "child dim"],
    parent_vectors: Float[np.ndarray, "parent dim"],
    parent_embeddings: Float[np.ndarray, "parent width"],
) -> tuple[Float[np.ndarray, "child width"], Int[np.ndarray, " child"]]:
    """Return the softmax-weighted mean of the centered `parent_embeddings`, and the index with the largest weight.

    The vectors are in one space. Centering each language separately removes the direction that only identifies it.
    """
    child_vectors = preprocess_vectors(child_vectors)
    parent_vectors = preprocess_vectors(parent_vectors)

    def split_rows(vectors: np.ndarray) -> list[np.ndarray]:
        return np.split(vectors, range(CHUNK_ROWS, len(vectors), CHUNK_ROWS))

    penalties = np.concatenate(
        [np.sort(chunk @ child_vectors.T)[:, -NEIGHBOR_COUNT:].mean(1) / 2 for chunk in split_rows(parent_vectors)]
    )
    centered = parent_embeddings - parent_embeddings.mean(0)
    embeddings = []
    neighbors = []
    for chunk in split_rows(child_vectors):
        scores = chunk @ parent_vectors.T - penalties
        embeddings.append(special.softmax(scores / TEMPERATURE, 1) @ centered)
        neighbors.append(scores.argmax(1))
    return np.concatenate(embeddings), np.concatenate(neighbors)
