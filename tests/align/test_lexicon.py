"""Word alignment, and the lexicon that two bitexts give through their common target language."""

import numpy as np

from ensemble_kd_jax.align import embedding_transfer, lexicon
from ensemble_kd_jax.data.corpus import Corpus

VOCABULARY_SIZE = 60


def align_synthetic_language(seed, sentence_count):
    """Return each target word's source word, and the links of a locally reordered bitext that lacks the last word."""
    rng = np.random.default_rng(seed)
    source_words = rng.permutation(VOCABULARY_SIZE)
    targets = [rng.choice(VOCABULARY_SIZE - 1, rng.integers(3, 12)) for _ in range(sentence_count)]
    orders = [np.argsort(np.arange(len(target)) + rng.uniform(0, 4, len(target))) for target in targets]
    sources = [source_words[target[order]] for target, order in zip(targets, orders, strict=True)]
    return source_words, lexicon.align_words(Corpus.from_sentences(sources, targets), VOCABULARY_SIZE, VOCABULARY_SIZE)


def test_lexicon_recovers_the_dictionary_and_an_unseen_word_keeps_its_embedding():
    child_words, child_links = align_synthetic_language(1, 150)
    parent_words, parent_links = align_synthetic_language(2, 600)
    induced = lexicon.Lexicon.from_links(child_links, parent_links)
    expected_pairs = np.stack([child_words, parent_words], 1)[:-1]
    assert sorted(induced.get_seed_pairs().tolist()) == sorted(expected_pairs.tolist())
    parent_embeddings = np.eye(VOCABULARY_SIZE)
    embeddings = embedding_transfer.blend_with_lexicon(np.zeros_like(parent_embeddings), parent_embeddings, induced)
    assert (embeddings[child_words[:-1], parent_words[:-1]] > 0.7).all()
    assert not embeddings[child_words[-1]].any()
