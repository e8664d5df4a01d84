"""The readers of vector files and dictionaries, and `ekd align`."""

import gzip
import json
import subprocess
import sys
import unicodedata

import numpy as np
import pytest
from test_mapping import WORD_COUNT, compute_dense_csls, create_rotated_spaces

from ensemble_kd_jax.align import files
from ensemble_kd_jax.errors import UserError

TOKENS = ["café", "10\u00a0km", "\u00a0", "a\u2028b", "#", '"', "2024", "猫"]
ROWS = "".join(f"{token} {row} -0.5 1e-2\n" for row, token in enumerate(TOKENS))


def write_file(path, content):
    content = content.encode() if isinstance(content, str) else content
    path.write_bytes(gzip.compress(content) if path.suffix.lower() == ".gz" else content)
    return path


@pytest.mark.parametrize("name", ["plain.vec", "词 向量.GZ"])
@pytest.mark.parametrize(
    "content",
    [
        ROWS,
        "8 3\n" + ROWS.replace("\n", " \n"),
        "\ufeff8 3\r\n" + ROWS.replace("\n", "\r\n").rstrip(),
        ROWS.replace(" ", "\t") + "\n\n",
        unicodedata.normalize("NFD", ROWS),
        "9 3\n" + ROWS + "café 9 9 9\n",
    ],
)
def test_format_variants_give_the_same_vectors(tmp_path, name, content):
    words, matrix = files.read_vectors(write_file(tmp_path / name, content))
    assert words == TOKENS and matrix.dtype == np.float32
    np.testing.assert_allclose(matrix, [[row, -0.5, 0.01] for row in range(8)])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (ROWS + "short 1 2\n", "line 9: 'short' is followed by 2 values, but the vectors are 3 wide"),
        (ROWS * 300 + "New York 1 2 3\n", "line 2401: 'New' is followed by 4 values"),
        (ROWS + "alone\n", "line 9: 'alone' is followed by 0 values"),
        ("8 4\n" + ROWS, "line 2: 'café' is followed by 3 values"),
        (ROWS + "bad 1 nan 3\n", "line 9: 'nan' is not a finite number"),
        (ROWS + "bad 1 2,5 3\n", "line 9: '2,5' is not a finite number"),
        ("20 3\n" + ROWS, "has 8 vectors, but its first line says 20"),
        ("cat,1,2,3\n", "line 1: a row must be a word and its numbers"),
        ("0 3\n", "no word vectors"),
        ("", "no word vectors"),
        ("你好 1 2\n".encode("gbk"), "line 1: not utf-8 text.*--encoding"),
    ],
    ids=lambda value: ascii(value[-20:]),
)
def test_invalid_vector_file_is_rejected_with_the_cause(tmp_path, content, message):
    with pytest.raises(UserError, match=message):
        files.read_vectors(write_file(tmp_path / "bad.vec", content))


def test_a_truncated_word_is_skipped_and_counted(tmp_path):
    content = b"10 3\n" + "你好".encode()[:-1] + b" 7 7 7\n" + ROWS.encode() + b"caf\xc3 8 8 8\n"
    (words, matrix), skipped_count = files.parse_vector_file(write_file(tmp_path / "a.vec", content), "utf-8")
    assert (words, matrix[:, 0].tolist(), skipped_count) == (TOKENS, list(range(8)), 2)
    with pytest.raises(UserError, match="line 2: not utf-8"):
        files.read_vectors(write_file(tmp_path / "b.vec", "le 1 2\ncafé 1 2\nthé 3 4\n".encode("latin-1")))


@pytest.mark.parametrize(
    "content",
    [
        "en\tde\ndog\tHund\n\t\ncat\tKatze\n",
        "My dictionary\n\nEnglish\tGerman\ndog\tHund\ncat\tKatze\n",
        "Target Source\nHund dog\nKatze cat\n",
        '"word"\t"translation"\n"dog"\t"Hund"\n"cat"\t"Katze"\n',
    ],
)
def test_a_dictionary_header_is_not_a_pair(tmp_path, content):
    assert files.read_dictionary(write_file(tmp_path / "pairs", content)) == [("dog", "Hund"), ("cat", "Katze")]


def test_dictionary_variants_are_read_and_invalid_rows_rejected(tmp_path):
    path = write_file(
        tmp_path / "pairs", "\ufeff猫 cat\r\n猫\tkitten \n\n猫  cat\n纽约\tNew York\n10\u00a0km cafe\u0301"
    )
    pairs = [("猫", "cat"), ("猫", "kitten"), ("纽约", "New York"), ("10\u00a0km", "café")]
    assert files.read_dictionary(path) == pairs
    assert files.read_dictionary(write_file(path, "猫 cat".encode("gbk")), f"{path}=gbk") == pairs[:1]
    for content, message in {
        "a b\nc\n": "line 2: found 1 field",
        "a b c\n": "line 1: found 3",
        "My dictionary\n\ndog\tHund\n": "line 1: .* looks like a title",
        "a;b\nc;d\n": "semicolons",
        "\n": "no word",
    }.items():
        with pytest.raises(UserError, match=message):
            files.read_dictionary(write_file(path, content))


@pytest.fixture
def arguments(tmp_path, monkeypatch):
    """Write rotated vectors whose first 40 words are identical in both languages, and two dictionaries."""
    monkeypatch.chdir(tmp_path)
    source, target, gold = create_rotated_spaces()
    target_words = [f"s{row}" if row < 40 else f"t{row}" for row in np.argsort(gold)]
    files.write_vectors(tmp_path / "s.vec", files.Vectors([f"s{row}" for row in range(WORD_COUNT)], source))
    files.write_vectors(tmp_path / "t.vec", files.Vectors(target_words, target))
    write_file(tmp_path / "seeds", "".join(f"s{row} t{row}\n" for row in range(40, 340)))
    write_file(tmp_path / "test", "s400 t400\ns400 t1\ns401 t402\nunknown t403\ns404 unknown\n")
    return ["align", "--source-vectors=s.vec", "--target-vectors=t.vec", "--output=out"]


def test_command_writes_a_report_and_a_dictionary_that_matches_its_vectors(ekd, arguments, tmp_path):
    report = json.loads(ekd(*arguments, "--dictionary=seeds", "--test-dictionary=test", "--json"))
    assert (report["precision_at_1"], report["coverage"], report["seed_pairs"]) == (0.5, 0.5, 300)
    output_directory = tmp_path / "out"
    assert json.loads((output_directory / "alignment.json").read_text()) == {"format": 1, **report}
    mapped, target = (
        files.read_vectors(output_directory / name) for name in ("source.mapped.vec", "target.normalised.vec")
    )
    expected_words = [target.words[row] for row in compute_dense_csls(mapped.matrix, target.matrix).argmax(1)]
    assert files.read_dictionary(output_directory / "induced.tsv") == list(
        zip(mapped.words, expected_words, strict=True)
    )
    assert "60 words of the held-out seeds" in ekd(*arguments, "--dictionary=seeds")
    assert "also seed words" in ekd(*arguments, "--dictionary=seeds", "--test-dictionary=seeds")
    assert len(list(output_directory.iterdir())) == 4


def test_identical_tokens_are_the_seeds_without_a_dictionary(ekd, arguments, tmp_path):
    content = (tmp_path / "s.vec").read_bytes()
    (tmp_path / "s.vec").write_bytes(content.replace(b"\ns400 ", b"\ns400\xe4\xbd "))
    summary = ekd(*arguments)
    assert "Supervised, with 40 seed pairs" in summary and "Skipped 1 word" in summary
    assert "Unsupervised, with 0 seed pairs" in ekd(*arguments, "--unsupervised")


def test_rejected_input_leaves_existing_output_unchanged(ekd, arguments, tmp_path):
    ekd(*arguments)
    before = {path: path.read_bytes() for path in (tmp_path / "out").iterdir()}
    write_file(tmp_path / "swapped", "t50 s50\n")
    write_file(tmp_path / "shifted", "".join(f"s{row} t{row + 1}\n" for row in range(40, 340)))
    write_file(tmp_path / "tiny.vec", ROWS)
    write_file(tmp_path / "cc.zh.300.bin", bytes(range(256)))
    for flag, message in {
        "--dictionary=out/induced.tsv": "would be overwritten",
        "--source-vectors=out/../out/source.mapped.vec": "would be overwritten",
        "--dictionary=swapped": "No pair in swapped",
        "--dictionary=shifted": "collapsed",
        "--source-vectors=tiny.vec": "needs 20 vectors",
        "--source-vectors=cc.zh.300.bin": "binary",
        "--target-vectors=missing": "missing: No such file",
        "--output=seeds": "must be a directory",
        "--steps=-1": "steps must be at least 0",
    }.items():
        other_arguments = [argument for argument in arguments if not argument.startswith(flag.partition("=")[0])]
        assert message in ekd(*other_arguments, flag, fails=True)
    assert {path: path.read_bytes() for path in (tmp_path / "out").iterdir()} == before


def test_help_and_the_readers_need_no_jax():
    program = """
import contextlib, sys
import ensemble_kd_jax.align.files
from ensemble_kd_jax.cli.main import main
with contextlib.suppress(SystemExit):
    main(["align", "--help"])
assert "jax" not in sys.modules
"""
    assert b"--source-vectors" in subprocess.check_output([sys.executable, "-c", program])


@pytest.mark.parametrize(("seed_count", "min_precision"), [(None, 0.57), (50, 0.55)])
def test_chinese_maps_onto_english(ekd, shared_data_directory, tmp_path, seed_count, min_precision):
    directory = shared_data_directory / "vectors-zh-en"
    pairs = files.read_dictionary(directory / "dict.train.txt.gz")[:seed_count]
    seeds = write_file(tmp_path / "seeds", "".join(f"{source} {target}\n" for source, target in pairs))
    inputs = {"source-vectors": "zh.vec.gz", "target-vectors": "en.vec.gz", "test-dictionary": "dict.test.txt.gz"}
    flags = [f"--{flag}={directory / name}" for flag, name in inputs.items()]
    report = json.loads(ekd("align", *flags, "--dictionary", seeds, "--output", tmp_path, "--json"))
    assert report["precision_at_1"] >= min_precision and report["coverage"] == 1
