"""Skip-gram with negative sampling and fastText's character n-grams, which relate the inflections of a word.

Tokens are trained in blocks that share their negative samples, so all scores of a block are one matrix multiplication.
AdaGrad bounds each update, however often a token occurs in the batch.
"""

import itertools
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jaxtyping import Float, Int

from ensemble_kd_jax.align.linear import normalize_rows
from ensemble_kd_jax.align.precision import jit_in_float32
from ensemble_kd_jax.runtime import cancellation, progress

SEPARATOR = -1  # Follows each sentence of the corpus.
WINDOW = 3
NGRAM_LENGTHS = (3, 4, 5)
NEGATIVES_PER_PAIR = 5
NEGATIVE_EXPONENT = 0.75
SUBSAMPLING_THRESHOLD = 1e-3
LEARNING_RATE = 0.2
INITIAL_ACCUMULATOR = 10.0
BLOCK_LENGTH = 32
NEGATIVES_PER_BLOCK = 16
BATCH_TOKENS_PER_SUBWORD = 2  # An update touches all parameters, so the batch grows with the vocabulary.
SEGMENT_LENGTH = 256  # Consecutive corpus positions that shuffling keeps together.
CHUNK_LENGTH = 1 << 20  # Corpus positions in memory at a time.


class Parameters(NamedTuple):
    features: Float[Array, "features width"]
    contexts: Float[Array, "subwords width"]


class FeatureMatrix(NamedTuple):
    """A sparse matrix in coordinate format, sorted by row. A subword's vector is its row times the feature vectors."""

    rows: Int[np.ndarray, " entries"]
    columns: Int[np.ndarray, " entries"]
    values: Float[np.ndarray, " entries"]


class SkipGramBatch(NamedTuple):
    tokens: Int[np.ndarray, "blocks length"]
    sentence_ids: Int[np.ndarray, "blocks length"]
    negatives: Int[np.ndarray, "blocks negatives"]


def train_skip_gram(
    corpus: Int[np.ndarray, " positions"], subwords: Sequence[str], width: int, epochs: int, seed: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the ids that occur in `corpus`, most frequent first, and their normalized, then centered vectors.

    `corpus` holds indices into `subwords`, with SEPARATOR after each sentence. It may be memory-mapped.
    """
    counts = np.zeros(len(subwords), np.int64)
    for start in range(0, len(corpus), CHUNK_LENGTH):
        chunk = corpus[start : start + CHUNK_LENGTH]
        counts += np.bincount(chunk[chunk != SEPARATOR], minlength=len(subwords))
    rng = np.random.default_rng(seed)
    matrix = build_feature_matrix(subwords)
    parameters = Parameters(
        jnp.asarray(rng.uniform(-1 / width, 1 / width, (matrix.columns.max() + 1, width)).astype(np.float32)),
        jnp.asarray(np.zeros((len(subwords), width), np.float32)),
    )
    state = optax.adagrad(LEARNING_RATE, INITIAL_ACCUMULATOR).init(parameters)
    matrix = jax.device_put(matrix)
    with progress.track_task("skip-gram", epochs) as update_task:
        for epoch, batch in generate_batches(corpus, counts, epochs, rng):
            cancellation.raise_if_cancelled()
            parameters, state = _jitted_update(parameters, state, matrix, batch, LEARNING_RATE * (1 - epoch / epochs))
            update_task(int(epoch), "")
    tokens = np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)]
    vectors = normalize_rows(np.asarray(_jitted_embed(parameters, matrix))[tokens])
    return tokens, vectors - vectors.mean(0)


def build_feature_matrix(subwords: Sequence[str]) -> FeatureMatrix:
    """A subword's features are the whole subword and its character n-grams. Each row has unit length."""
    ngram_lists = []
    for text in (f"<{subword}>" for subword in subwords):
        ngrams = [text[start : start + length] for length in NGRAM_LENGTHS for start in range(len(text) - length + 1)]
        ngram_lists.append(sorted(set(ngrams)))
    subword_counts = Counter(itertools.chain.from_iterable(ngram_lists))
    shared_ngrams = (ngram for ngram, count in subword_counts.items() if count > 1)
    ngram_columns = {ngram: column for column, ngram in enumerate(shared_ngrams, len(subwords))}
    entries = []
    for row, ngrams in enumerate(ngram_lists):
        # The features of only one subword get equal gradients, so they are merged into column `row`.
        counts = Counter([row, *(ngram_columns.get(ngram, row) for ngram in ngrams)])
        entries += [(row, column, math.sqrt(count / counts.total())) for column, count in counts.items()]
    rows, columns, values = zip(*entries, strict=True)
    return FeatureMatrix(np.array(rows, np.int32), np.array(columns, np.int32), np.array(values, np.float32))


def generate_batches(
    corpus: np.ndarray, counts: np.ndarray, epochs: int, rng: np.random.Generator
) -> Iterator[tuple[float, SkipGramBatch]]:
    """Yield shuffled, subsampled batches of one shape, each with the fractional number of epochs before it."""
    ratios = SUBSAMPLING_THRESHOLD * counts.sum() / np.maximum(counts, 1)
    keep_probabilities = np.append(np.sqrt(ratios) + ratios, 0)  # SEPARATOR indexes the appended 0.
    negative_weights = counts**NEGATIVE_EXPONENT
    negative_probabilities = negative_weights / negative_weights.sum()
    block_count = math.ceil(BATCH_TOKENS_PER_SUBWORD * len(counts) / BLOCK_LENGTH)
    chunk_count = math.ceil(len(corpus) / CHUNK_LENGTH)
    for epoch in range(epochs):
        segment_starts = rng.permutation(np.arange(0, len(corpus), SEGMENT_LENGTH))
        for chunk_index, starts in enumerate(np.array_split(segment_starts, chunk_count)):
            segments = (corpus[start : start + SEGMENT_LENGTH] for start in starts)
            chunk = np.concatenate([part for segment in segments for part in (segment, [SEPARATOR])])
            is_kept = rng.random(len(chunk), np.float32) < keep_probabilities[chunk]
            columns = np.stack([chunk[is_kept], np.cumsum(chunk == SEPARATOR)[is_kept]]).astype(np.int32)
            padding = -columns.shape[1] % (block_count * BLOCK_LENGTH)
            columns = np.pad(columns, ((0, 0), (0, padding)), constant_values=SEPARATOR)
            # Consecutive blocks go to different batches, which spreads the padding evenly.
            tokens, sentence_ids = columns.reshape(2, block_count, -1, BLOCK_LENGTH).swapaxes(1, 2)
            shape = (len(tokens), block_count, NEGATIVES_PER_BLOCK)
            negatives = rng.choice(len(counts), shape, p=negative_probabilities).astype(np.int32)
            for index, batch in enumerate(map(SkipGramBatch, tokens, sentence_ids, negatives)):
                yield epoch + (chunk_index + index / len(tokens)) / chunk_count, batch


def embed_subwords(parameters: Parameters, matrix: FeatureMatrix) -> Float[Array, "subwords width"]:
    terms = parameters.features[matrix.columns] * matrix.values[:, None]
    return jax.ops.segment_sum(terms, matrix.rows, len(parameters.contexts), indices_are_sorted=True)


def compute_loss(parameters: Parameters, matrix: FeatureMatrix, batch: SkipGramBatch) -> Float[Array, ""]:
    """The sum over pairs in one block and sentence, weighted by the probability that a dynamic window includes them."""
    positions = np.arange(batch.tokens.shape[1])
    distances = abs(positions[:, None] - positions)
    window_weights = np.where(distances > 0, np.maximum(WINDOW + 1 - distances, 0) / WINDOW, 0)
    sentence_ids = batch.sentence_ids[:, :, None]
    is_pair = (sentence_ids == sentence_ids.mT) & (sentence_ids != SEPARATOR)
    pair_weights = jnp.where(is_pair, window_weights, 0)
    negative_weights = pair_weights.sum(-1, keepdims=True) * NEGATIVES_PER_PAIR / batch.negatives.shape[1]
    centers = embed_subwords(parameters, matrix)[batch.tokens]
    positive_losses = jax.nn.softplus(-centers @ parameters.contexts[batch.tokens].mT)
    negative_losses = jax.nn.softplus(centers @ parameters.contexts[batch.negatives].mT)
    return (pair_weights * positive_losses).sum() + (negative_weights * negative_losses).sum()


def update_parameters(
    parameters: Parameters, state: Any, matrix: FeatureMatrix, batch: SkipGramBatch, learning_rate: float
) -> tuple[Parameters, Any]:
    gradients = jax.grad(compute_loss)(parameters, matrix, batch)
    updates, state = optax.adagrad(learning_rate, INITIAL_ACCUMULATOR).update(gradients, state)
    return optax.apply_updates(parameters, updates), state


_jitted_embed = jit_in_float32(embed_subwords)
_jitted_update = jit_in_float32(update_parameters, donate_argnums=(0, 1))
