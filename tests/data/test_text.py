"""Files as users write_file them."""

import gzip
import itertools
import random
import unicodedata

import numpy as np
import pytest

from ensemble_kd_jax.config.data import DataConfig, VocabularyConfig
from ensemble_kd_jax.data import text
from ensemble_kd_jax.data.corpus import RaggedTokens
from ensemble_kd_jax.data.datasets import locate_splits
from ensemble_kd_jax.data.text import batch_streamed_lines
from ensemble_kd_jax.data.vocabulary import EOS_ID, MarianVocabulary, Vocabulary, VocabularyPair
from ensemble_kd_jax.errors import UserError

LINES = ["Ein Café.", "", "Größe 你好"]
CLEAN_TEXT = "\n".join(LINES) + "\n"
LINES_WITH_SEPARATORS = [f"left{character}right" for character in "\r\u2028\u2029\x85\f\t\0"]


@pytest.fixture
def write_file(tmp_path):
    def write_file(content, name="текст one.txt"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return write_file


@pytest.mark.parametrize(
    "content",
    [
        "\ufeff" + CLEAN_TEXT,
        CLEAN_TEXT.replace("\n", "\r\n"),
        CLEAN_TEXT[:-1],
        " " + CLEAN_TEXT.replace("\n", " \t\n"),
        unicodedata.normalize("NFD", CLEAN_TEXT),
    ],
)
def test_saved_forms_read_as_the_clean_file(write_file, content):
    assert list(text.read_lines(write_file(content))) == LINES
    assert list(text.read_lines(write_file(gzip.compress(content.encode()), "a.DE.GZ"))) == LINES


def test_a_stream_gives_full_batches_and_the_lines_before_an_error(monkeypatch):
    def generate_lines():
        yield from ["a", "", "b", "c", ""]
        raise UserError("bad")

    monkeypatch.setattr("ensemble_kd_jax.data.text.PAUSE_SECONDS", 60)
    monkeypatch.setattr("ensemble_kd_jax.data.text.MAX_BATCH_SECONDS", 60)
    chunks = batch_streamed_lines(generate_lines(), 2)
    assert [next(chunks) for _ in range(3)] == [["a", ""], ["b", "c"], [""]]
    with pytest.raises(UserError, match="bad"):
        next(chunks)


def test_only_lf_ends_a_line(write_file):
    assert list(text.read_lines(write_file("\n".join(LINES_WITH_SEPARATORS)))) == LINES_WITH_SEPARATORS
    assert list(text.read_stored_lines(write_file(text.encode_lines(LINES_WITH_SEPARATORS)))) == LINES_WITH_SEPARATORS


@pytest.mark.parametrize("repeat_count", [1, 50_000])
def test_a_file_of_cr_line_ends_is_named(write_file, repeat_count):
    with pytest.raises(UserError, match="CR alone"):
        list(text.read_lines(write_file("one\rtwo\r" * repeat_count), bounded=True))


@pytest.mark.parametrize(
    ("encoding", "content", "line"),
    [
        ("utf-16", CLEAN_TEXT, 1),
        ("utf-16-le", "One\nTwo\n", 1),
        ("latin-1", "ok\n" * 9000 + "Größe", 9001),
        ("gbk", "a\n你好", 2),
    ],
    ids=lambda value: str(value)[:9],
)
def test_other_encodings_are_named_and_can_be_selected(write_file, encoding, content, line):
    path = write_file(content.encode(encoding))
    with pytest.raises(UserError, match=rf"one\.txt, line {line}: .*encoding option"):
        list(text.read_lines(path))
    assert list(text.read_lines(path, encoding)) == content.splitlines()


def test_unknown_encodings_and_truncated_archives(write_file):
    with pytest.raises(UserError, match="not a known text encoding"):
        list(text.read_lines(write_file(CLEAN_TEXT), "utf-9"))
    with pytest.raises(UserError, match="truncated or corrupt"):
        list(text.read_lines(write_file(gzip.compress(CLEAN_TEXT.encode())[:-9], "truncated.gz")))


def test_the_line_limit(write_file):
    assert len(list(text.read_lines(write_file("\ufeff" + "x" * 100_000 + "\r\nb"), bounded=True))) == 2
    with pytest.raises(UserError, match=r"line 2: .*100,000"):
        list(text.read_lines(write_file("a\n" + "x" * 100_001), bounded=True))


def test_sides_must_align_except_for_blank_lines_at_the_end(write_file):
    source = write_file("a\n\nc\nd\n\n\n", "a.en")
    assert list(text.read_parallel([source, write_file("A\n\nC\n\n")])) == [("a", "A"), ("", ""), ("c", "C"), ("d", "")]
    with pytest.raises(UserError, match=r"a\.en has 4 lines and .*b\.de has 3 lines"):
        list(text.read_parallel([source, write_file("A\nB\nC\n", "b.de")]))


def test_files_are_found_by_directory_or_name(write_file, tmp_path):
    train = (write_file("", "train.EN"), write_file("", "train.de.GZ"))
    valid = write_file("", "valid.tsv")
    test = write_file("", "x")
    data = {"dir": str(tmp_path), "source": "en", "target": "de"}
    assert locate_splits(DataConfig(**data)) == {"train": train, "valid": (valid,)}
    assert locate_splits(DataConfig(**data, test=str(test)))["test"] == (test,)
    for name, message in [("test.en", "no test.de beside it"), ("train.de", "Remove one")]:
        write_file("", name)
        with pytest.raises(UserError, match=message):
            locate_splits(DataConfig(**data))


@pytest.mark.parametrize("algorithm", ["bpe", "unigram"])
@pytest.mark.parametrize("is_in_training", [False, True])
def test_text_round_trips_through_the_vocabulary(pairs, algorithm, is_in_training):
    lines = [
        "你好，世界！（测试）",
        "10 m² … ½",
        "ᠮᠣᠩᠭᠣᠯ\u202fᠤᠨ ᠬᠠᠷ\u180eᠠ",
        "می\u200cروم",
    ]
    lines += ["<unk> </s> <s> <pad> <0x41>", "@@ a@@ b", "▁ x▁y ▁z", "<b>[bold]</b>"]
    training_lines = [pair[1] for pair in pairs] + (lines * 50 if is_in_training else [])
    vocabulary = Vocabulary.from_lines(training_lines, VocabularyConfig(size=600, algorithm=algorithm))
    tokens = vocabulary.encode(lines)
    assert vocabulary.decode(tokens) == lines
    assert min(map(min, tokens)) > EOS_ID


def test_a_vocabulary_too_small_for_the_characters_reports_the_required_size():
    with pytest.raises(UserError, match=r"need a vocabulary\.size of \d+"):
        Vocabulary.from_lines([chr(0x4E00 + offset) * 3 for offset in range(500)], VocabularyConfig(size=300))


@pytest.mark.parametrize("algorithm", ["bpe", "unigram"])
def test_encoding_word_by_word_equals_sentencepiece(pairs, algorithm, monkeypatch):
    monkeypatch.setattr("ensemble_kd_jax.data.vocabulary.MAX_CACHED_WORDS", 50)
    lines = [line for pair in pairs for line in pair]
    vocabulary = Vocabulary.from_lines(lines, VocabularyConfig(size=400, algorithm=algorithm))
    rng = random.Random(0)
    fragments = [" ", " ", "\t", "\r", "\0", "\xa0", "▁", "</s>", "你好", "the", "Hund", "."]
    lines += ["".join(rng.choices(fragments, k=rng.randrange(8))) for _ in range(300)]
    for chunk in ([], *itertools.batched(lines, 100)):
        np.testing.assert_equal(
            tuple(vocabulary.encode_many(chunk)), tuple(RaggedTokens.from_sentences(vocabulary.encode(chunk)))
        )


def test_marian_vocabularies_are_joint_if_their_piece_lists_are_equal():
    source = MarianVocabulary(b"source model", ("a", "b"))
    assert VocabularyPair(source, MarianVocabulary(b"target model", ("a", "b"))).is_joint
    assert not VocabularyPair(source, MarianVocabulary(b"source model", ("b", "a"))).is_joint
    assert not VocabularyPair(source, Vocabulary(b"source model")).is_joint
