"""Splitting long lines, and joining their translations. The sample text is model-written."""

import pytest

from ensemble_kd_jax.data.vocabulary import MarianVocabulary
from ensemble_kd_jax.decode import segmentation


def split_to_text(vocabulary, line, max_length):
    parts = segmentation.split_line(line, vocabulary, "en", max_length)
    assert max(map(len, parts)) <= max_length
    return vocabulary.decode(list(map(list, parts)))


@pytest.mark.parametrize(
    "line",
    ["word " * 200 + "end", "x" * 999, "你好，世界！（测试）" * 30, "a, b; " * 90 + "😀" * 40, "q" + "\u0301" * 99],
    ids=["words", "one word", "Chinese", "emoji", "one grapheme"],
)
def test_splitting_preserves_all_text(vocabularies, line):
    assert "".join(split_to_text(vocabularies.source, line, 31)).replace(" ", "") == line.replace(" ", "")


@pytest.mark.parametrize(
    "span",
    [
        "ᠮᠣᠩᠭᠣᠯ\u202fᠤᠨ",
        "ᠬᠠᠷ\u180eᠠ",
        "10\xa0km\u202fwest",
        "https://example.org/a,b;c?Query=1.Two!x",
        "https://example.org/wiki/北京市",
        "first.Last@example.org",
        "1,234,567.89",
        "12 345 678",
        "👩🏽\u200d💻",
    ],
)
@pytest.mark.parametrize("context", ["{} ", "the {} and ", "请看{}，"])
def test_protected_spans_are_not_split_while_another_break_exists(vocabularies, span, context):
    vocabulary = vocabularies.source
    (tokens,) = vocabulary.encode([span])
    (expected,) = vocabulary.decode([tokens])
    for count in (3, 4, 7):
        parts = split_to_text(vocabulary, ("- " + context.format(span)) * count, len(tokens) + 4)
        assert sum(part.count(expected) for part in parts) == count


@pytest.mark.parametrize(
    "parts",
    [
        ["The dog sees a cat?", "the cat sees, at the house, a dog"],
        ["the dog sees a cat,", "the cat sees a dog at the house and a cat"],
        ["the dog sees a cat.", "the cat sees, at the house, a dog"],
    ],
)
def test_sentence_punctuation_is_a_better_break_than_a_comma_and_that_than_a_space(vocabularies, parts):
    (tokens,) = vocabularies.source.encode([" ".join(parts)])
    assert split_to_text(vocabularies.source, " ".join(parts), len(tokens) - 1) == parts


def test_each_sentence_repeats_the_target_language_code(vocabularies):
    vocabulary = MarianVocabulary(vocabularies.source.proto, (*vocabularies.source.pieces, ">>de<<", ">>nl<<"), "de")
    for prefix in ("", ">>nl<< ", "\u200e>>nl<<"):
        expected = vocabulary.encode([f"{prefix}A cat.", f"{prefix}The dog."])
        assert segmentation.split_line(f"{prefix}A cat. The dog.", vocabulary, "en", 30) == list(map(tuple, expected))


def test_parts_are_joined_with_spaces_only_in_scripts_that_use_them():
    assert segmentation.join_parts(["Eins.", "Zwei."]) == "Eins. Zwei."
    assert segmentation.join_parts(["一。", "二。"]) == "一。二。"
    assert segmentation.join_parts(["“一。”", "二……", "“Three.”", "四"]) == "“一。”二……“Three.” 四"
