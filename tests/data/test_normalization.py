"""Text normalization, alone and inside the vocabularies. The sample text is model-written."""

import random
import sys
import unicodedata

import numpy as np
import pytest

from ensemble_kd_jax.config.data import VocabularyConfig
from ensemble_kd_jax.data.corpus import RaggedTokens
from ensemble_kd_jax.data.normalization import normalize_text
from ensemble_kd_jax.data.vocabulary import MarianVocabulary, Vocabulary

SPACES = "\t\n\v\f\r\x85\u2028\u2029" + "".join(
    character for character in map(chr, range(sys.maxunicode >> 4)) if unicodedata.category(character) == "Zs"
)
INVISIBLE = (
    "\0\x1b\x1f\x7f\x9f\xad\u034f\u061c\u180b\u180e\u200b\u200c\u200d\u200e\u200f\u202a\u202e\u2060\u2066\u3164"
    "\ufe00\ufe0f\ufeff\U000e0041\U000e0100"
)
SPELLINGS = [
    "ᠮᠣᠩᠭᠣᠯ\u202fᠤᠨ ᠬᠠᠷ\u180eᠠ 1990\u202fᠦ ᠠᠭ\u180b\u202fᠤᠨ ᠡᠭ\u180c\u180eᠡ ᠪ\u200d᠂",
    "می\u200cروم PDF\u200cها ه\u200d.ش حتماً\u200cها",
    "क्\u200dष क्\u200cष അവന്\u200d ශ්\u200dරී র\u200d্যাব ಬಸ್\u200c",
    "👩🏽\u200d💻 ❤\ufe0f\u200d🔥 1\ufe0f\u20e3 🏴\U000e0067\U000e0062\U000e0073\U000e0063\U000e0074\U000e007f",
    "葛\U000e0100城 你好，世界！（测试） 10 m² … ½",
]


@pytest.mark.parametrize("line", ["A café in 2 towns.", "Сайн байна уу?", "你好 世界"])
def test_spaces_and_invisible_characters_give_the_clean_line(line):
    for space in SPACES:
        assert normalize_text(space + line.replace(" ", space) + space) == line
        assert normalize_text(line.replace(" ", f" {space}\u200b ")) == line
    decomposed = unicodedata.normalize("NFD", line)
    for character in INVISIBLE.replace("\ufe00", "").replace("\U000e0100", "") if "你" in line else INVISIBLE:
        assert normalize_text(character.join(["", *decomposed, ""])) == line
        assert normalize_text(character) == ""


@pytest.mark.parametrize("line", SPELLINGS)
def test_invisible_characters_that_are_part_of_a_spelling_are_kept(line):
    assert normalize_text(line) == line
    assert normalize_text("\u200e".join(line)) == line


def test_contextual_characters_are_removed_at_word_edges():
    assert normalize_text("\u200cمی\u200c\u200cروم\u200c ᠬᠠᠷ\u180e ᠤᠨ\u202f") == "می\u200cروم ᠬᠠᠷ ᠤᠨ"


def test_normalization_is_idempotent_and_independent_of_word_boundaries(vocabularies):
    rng = random.Random(0)
    alphabet = [*"   \t\xa0\u202f\u202f\u180e\u180b\u200b\u200c\u200d\ufe0fé1ᠠᠠمक्❤"]
    lines = ["".join(rng.choices(alphabet, k=rng.randrange(9))) for _ in range(3000)]
    for line in lines:
        normalized = normalize_text(line)
        assert normalize_text(normalized) == normalized, ascii(line)
        assert normalize_text(line, keep_no_break_spaces=True).replace("\xa0", " ") == normalized
    vocabulary = vocabularies.source
    np.testing.assert_equal(
        tuple(vocabulary.encode_many(lines)), tuple(RaggedTokens.from_sentences(vocabulary.encode(lines)))
    )


def test_vocabularies_learn_and_encode_normalized_text(pairs):
    lines = [source for source, _ in pairs]
    noisy_lines = ["\ufeff" + line.replace(" ", "\xa0").replace("e", "e\xad") for line in lines]
    vocabulary = Vocabulary.from_lines(noisy_lines, VocabularyConfig(size=330))
    assert vocabulary == Vocabulary.from_lines(lines, VocabularyConfig(size=330))
    assert vocabulary.encode([*noisy_lines, "\u200b"]) == [*vocabulary.encode(lines), []]
    marian = MarianVocabulary(vocabulary.proto, (*vocabulary.pieces, ">>de<<"))
    expected = [[len(vocabulary), *ids] for ids in vocabulary.encode(lines)]
    assert marian.encode(f"\u200e>>de<< {line}" for line in noisy_lines) == expected
    assert marian.encode([">>de<< \u200b"]) == [[]]
