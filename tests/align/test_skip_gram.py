"""Skip-gram training, against a NumPy oracle and on corpora with a known structure."""

import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy.special import expit

from ensemble_kd_jax.align import skip_gram
from ensemble_kd_jax.align.linear import normalize_rows
from ensemble_kd_jax.align.skip_gram import SEPARATOR, Parameters, SkipGramBatch
from ensemble_kd_jax.runtime import cancellation
from ensemble_kd_jax.runtime.compilation import JitFunction

# Single characters share no n-grams, so only the contexts relate them. All training tests share one compilation.
SUBWORDS = [chr(0x4E00 + index) for index in range(128)]
TOPIC_SIZE = 16
WIDTH = 16


def create_corpus(sentences):
    return np.array([token for sentence in sentences for token in (*sentence, SEPARATOR)], np.int32)


def create_topic_sentences(sentence_count):
    """Each sentence samples its tokens from one range of TOPIC_SIZE ids."""
    rng = np.random.default_rng(0)
    topics = rng.integers(len(SUBWORDS) // TOPIC_SIZE, size=(sentence_count, 1))
    return (topics * TOPIC_SIZE + rng.integers(TOPIC_SIZE, size=(sentence_count, 6))).tolist()


def train_vectors(sentences, seed=0):
    return skip_gram.train_skip_gram(create_corpus(sentences), SUBWORDS, WIDTH, 5, seed)


def measure_topic_accuracy(tokens, vectors):
    similarities = normalize_rows(vectors) @ normalize_rows(vectors).T
    np.fill_diagonal(similarities, -np.inf)
    return np.mean(tokens[similarities.argmax(1)] // TOPIC_SIZE == tokens // TOPIC_SIZE)


def convert_to_dense(matrix):
    dense = np.zeros((matrix.rows.max() + 1, matrix.columns.max() + 1))
    np.add.at(dense, (matrix.rows, matrix.columns), matrix.values)
    return dense


def compute_expected_gradients(features, contexts, dense_matrix, batch):
    """word2vec's gradients, one pair at a time, averaged over the window sizes 1 to 3, with 5 negatives for a pair."""
    feature_gradients = np.zeros_like(features)
    context_gradients = np.zeros_like(contexts)
    for tokens, sentence_ids, negatives in zip(*batch, strict=True):
        for center, neighbor, window_index in np.ndindex(len(tokens), len(tokens), 3):
            if not 0 < abs(center - neighbor) <= window_index + 1:
                continue
            if sentence_ids[center] != sentence_ids[neighbor] or tokens[center] == SEPARATOR:
                continue
            vector = dense_matrix[tokens[center]] @ features
            examples = [(tokens[neighbor], 1, 1), *((token, 0, 5 / len(negatives)) for token in negatives)]
            for token, label, weight in examples:
                error = (expit(vector @ contexts[token]) - label) * weight / 3
                feature_gradients += error * np.outer(dense_matrix[tokens[center]], contexts[token])
                context_gradients[token] += error * vector
    return feature_gradients, context_gradients


def test_updates_match_numpy_oracle():
    matrix = skip_gram.build_feature_matrix(["walk", "walks", "talks", "a", "unused"])
    dense_matrix = convert_to_dense(matrix)
    rng = np.random.default_rng(0)
    expected = [rng.normal(size=(row_count, 4)) for row_count in reversed(dense_matrix.shape)]
    accumulators = [np.full_like(table, skip_gram.INITIAL_ACCUMULATOR) for table in expected]
    batch = SkipGramBatch(
        tokens=np.array([[0, 1, 2, 3, 0, 0, 1], [3, 3, 2, 1, 0, SEPARATOR, SEPARATOR]]),
        sentence_ids=np.array([[0, 0, 0, 0, 0, 1, 1], [1, 1, 1, 2, 3, SEPARATOR, SEPARATOR]]),
        negatives=np.array([[1, 1, 3], [0, 2, 3]]),
    )
    parameters = Parameters(*(jnp.asarray(table.astype(np.float32)) for table in expected))
    state = optax.adagrad(1.0, skip_gram.INITIAL_ACCUMULATOR).init(parameters)
    update_parameters = JitFunction(skip_gram.update_parameters)
    for learning_rate in (0.3, 0.1):
        parameters, state = update_parameters(parameters, state, matrix, batch, learning_rate)
        gradients = compute_expected_gradients(*expected, dense_matrix, batch)
        for actual, table, accumulator, gradient in zip(parameters, expected, accumulators, gradients, strict=True):
            accumulator += gradient**2
            table -= learning_rate * gradient / np.sqrt(accumulator)
            np.testing.assert_allclose(actual, table, atol=1e-3)


def test_feature_rows_have_the_cosine_of_their_ngram_sets():
    dense_matrix = convert_to_dense(skip_gram.build_feature_matrix(["abc", "abcd", " "]))
    # With the whole subword they have 7, 10 and 2 features. The first two share "<ab", "abc" and "<abc".
    cosine = 3 / np.sqrt(7 * 10)
    np.testing.assert_allclose(dense_matrix @ dense_matrix.T, [[1, cosine, 0], [cosine, 1, 0], [0, 0, 1]], atol=1e-6)


def test_batches_subsample_frequent_tokens_across_chunks(monkeypatch):
    monkeypatch.setattr(skip_gram, "CHUNK_LENGTH", 4096)
    corpus = create_corpus([[0] * 9 + [token] for token in range(1, 2001)])
    counts = np.bincount(corpus[corpus != SEPARATOR])
    epochs, batches = zip(*skip_gram.generate_batches(corpus, counts, 2, np.random.default_rng(0)), strict=True)
    tokens = np.stack([batch.tokens for batch in batches])
    sampled_counts = np.bincount(tokens[tokens != SEPARATOR])
    assert (sampled_counts[1:] == 2).all()
    # word2vec keeps a token of relative frequency f with probability (sqrt(f / t) + 1) * t / f.
    assert sampled_counts[0] == pytest.approx(2 * 18_000 * (np.sqrt(0.9 / 1e-3) + 1) * 1e-3 / 0.9, rel=0.1)
    np.testing.assert_allclose(epochs, np.arange(len(epochs)) * 2 / len(epochs))


def test_training_learns_topics_and_depends_only_on_the_seed():
    sentences = create_topic_sentences(1000)
    tokens, vectors = train_vectors(sentences)
    assert measure_topic_accuracy(tokens, vectors) > 0.95
    assert (np.diff(np.bincount(np.ravel(sentences))[tokens]) <= 0).all()
    np.testing.assert_array_equal(train_vectors(sentences)[1], vectors)
    assert not np.allclose(train_vectors(sentences, seed=1)[1], vectors)


def test_training_is_stable_when_one_token_dominates():
    tokens, vectors = train_vectors(create_topic_sentences(1000) + [[0] * 100] * 1000)
    assert measure_topic_accuracy(tokens, vectors) > 0.95


@pytest.mark.parametrize(("sentences", "expected_tokens"), [([[5]], [5]), ([[], [7, 3, 7]], [7, 3])])
def test_tiny_corpus_gives_finite_vectors_for_its_tokens(sentences, expected_tokens):
    tokens, vectors = train_vectors(sentences)
    assert tokens.tolist() == expected_tokens
    assert vectors.shape == (len(expected_tokens), WIDTH)
    assert np.isfinite(vectors).all()


def test_training_can_be_cancelled():
    cancellation.requested.set()
    try:
        with pytest.raises(cancellation.CancelledError):
            train_vectors(create_topic_sentences(100))
    finally:
        cancellation.requested.clear()
