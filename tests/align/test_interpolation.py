"""Embeddings that are interpolated by similarity in a multilingual space."""

import numpy as np

from ensemble_kd_jax.align import interpolation


def test_a_subword_gets_the_embedding_of_its_translation_despite_a_language_offset(monkeypatch):
    monkeypatch.setattr(interpolation, "CHUNK_ROWS", 64)
    rng = np.random.default_rng(0)
    parent_vectors = rng.standard_normal((300, 48))
    parent_embeddings = rng.standard_normal((300, 8)) + 5
    translations = rng.permutation(300)[:200]
    child_vectors = parent_vectors[translations] + 0.2 * rng.standard_normal((200, 48)) + 3 * parent_vectors[0]
    embeddings, neighbors = interpolation.interpolate_embeddings(child_vectors, parent_vectors, parent_embeddings)
    is_checked = translations != 0  # The offset is parallel to that vector.
    np.testing.assert_array_equal(neighbors[is_checked], translations[is_checked])
    expected = (parent_embeddings - parent_embeddings.mean(0))[translations]
    np.testing.assert_allclose(embeddings[is_checked], expected[is_checked], atol=0.05)


def test_selected_words_cover_every_subword_and_prefer_frequent_words(vocabularies, pairs):
    vocabulary = vocabularies.source
    lines = [source for source, _ in pairs]
    words = interpolation.select_words([*lines, "zebra " * 100_000], vocabulary, 1)
    assert vocabulary.decode(words[:1]) == ["zebra"]
    assert {token for ids in words for token in ids} >= {token for ids in vocabulary.encode(lines) for token in ids}
    for index, ids in enumerate(words):
        assert set(ids) - {token for previous in words[:index] for token in previous}
