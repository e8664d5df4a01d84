"""Initializes a child model's source embeddings from its parent's, which have the shape [vocabulary, width]."""

import numpy as np
from jaxtyping import Int

from ensemble_kd_jax.align.lexicon import Lexicon
from ensemble_kd_jax.align.linear import normalize_rows
from ensemble_kd_jax.data.vocabulary import EOS_ID, Vocabulary

LEXICON_PRIOR_COUNT = 1.0  # A subword with this link count takes half of its embedding from the lexicon.


def copy_rows_by_index(parent_embeddings: np.ndarray, vocabulary_size: int) -> np.ndarray:
    """The cold start: give each child subword the parent's row with the same id, modulo the parent's size."""
    return np.resize(parent_embeddings, (vocabulary_size, parent_embeddings.shape[1]))


def find_identical_pieces(child: Vocabulary, parent: Vocabulary) -> Int[np.ndarray, "pairs 2"]:
    """Return the (child, parent) ids of the subwords in both vocabularies, special tokens included."""
    parent_ids = {piece: token for token, piece in enumerate(parent.pieces)}
    return np.array([(token, parent_ids[piece]) for token, piece in enumerate(child.pieces) if piece in parent_ids])


def copy_rows_by_token(
    parent_embeddings: np.ndarray, vocabulary_size: int, id_pairs: Int[np.ndarray, "pairs 2"], seed: int
) -> np.ndarray:
    """Copy the parent's row for each of the (child, parent) `id_pairs`, and initialize the other rows randomly."""
    noise = np.random.default_rng(seed).standard_normal((vocabulary_size, parent_embeddings.shape[1]), np.float32)
    embeddings = rescale_embeddings(noise, parent_embeddings)
    child_ids, parent_ids = id_pairs.T
    embeddings[child_ids] = parent_embeddings[parent_ids]
    return embeddings


def rescale_embeddings(vectors: np.ndarray, parent_embeddings: np.ndarray) -> np.ndarray:
    """Rescale zero-mean `vectors` [count, width] to the mean and mean radius of the parent's non-special rows."""
    subword_rows = parent_embeddings[EOS_ID + 1 :]
    mean = subword_rows.mean(0)
    return mean + normalize_rows(vectors) * np.linalg.norm(subword_rows - mean, axis=1).mean()


def blend_with_lexicon(embeddings: np.ndarray, parent_embeddings: np.ndarray, lexicon: Lexicon) -> np.ndarray:
    """Interpolate each row with the mean embedding of its translations, by a weight that grows with its link count."""
    weights = (lexicon.link_counts / (lexicon.link_counts + LEXICON_PRIOR_COUNT))[:, None]
    return ((1 - weights) * embeddings + weights * (lexicon.translations @ parent_embeddings)).astype(np.float32)
