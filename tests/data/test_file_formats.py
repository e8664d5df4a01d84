"""Encodings, compression and binary formats of input files."""

import bz2
import gzip
import lzma
import re

import pytest

from ensemble_kd_jax.config.data import DataConfig
from ensemble_kd_jax.data import text
from ensemble_kd_jax.errors import UserError
from ensemble_kd_jax.recipes.inputs import build_splits

LINES = ["Zwei weiße Hunde.", "Größe"]
CONTENT = "\n".join(LINES) + "\n"
COMPRESSORS = {".gz": gzip.compress, ".xz": lzma.compress, ".bz2": bz2.compress, ".zst": text.zstd.compress}


def write_file(path, content):
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(content)
    return path


def test_the_advised_encoding_applies_to_one_file(tmp_path):
    hypotheses = write_file(tmp_path / "output" / "a, b.de", CONTENT.encode())
    references = write_file(tmp_path / "a, b.de", CONTENT.encode("cp1252"))
    with pytest.raises(UserError) as error:
        list(text.read_parallel([hypotheses, references]))
    advice = re.search(r"add (.*)=ENCODING", str(error.value))[1]
    assert list(text.read_parallel([hypotheses, references], f"{advice}=cp1252")) == [(line, line) for line in LINES]


@pytest.mark.parametrize("encoding", ["cp1252", "latin-1", "gbk", "shift_jis", "utf-16-le", "a.de=cp1252"])
@pytest.mark.parametrize("content", [CONTENT, "“你好”\n" * 100])
def test_a_shared_encoding_never_corrupts_utf8(tmp_path, encoding, content):
    path = write_file(tmp_path / "a.de", content.encode())
    with pytest.raises(UserError, match=re.escape(f"{path}=")):
        list(text.read_lines(path, encoding))
    assert list(text.read_lines(path, f"{encoding},{path}=utf-8")) == content.splitlines()


@pytest.mark.parametrize("encoding", ["gbk", "iso2022_jp", "utf-16-le", "utf-16"])
def test_a_bare_encoding_reads_its_own_files(tmp_path, encoding):
    # The first line in GBK is also valid UTF-8.
    assert list(text.read_lines(write_file(tmp_path / "a", "猫\n日本\n".encode(encoding)), encoding)) == ["猫", "日本"]


def test_a_utf16_file_is_not_read_in_a_single_byte_encoding(tmp_path):
    with pytest.raises(UserError, match="not cp1252 text"):
        list(text.read_lines(write_file(tmp_path / "a", CONTENT.encode("utf-16")), "cp1252"))


def test_stage_keys_have_encodings_and_no_paths(tmp_path):
    keys = []
    for directory in (tmp_path / "first", tmp_path / "second"):
        for name in ("train.en", "train.de", "valid.en"):
            write_file(directory / name, CONTENT.encode())
        path = write_file(directory / "valid.de", CONTENT.encode("cp1252"))
        data = {"dir": str(directory), "source": "en", "target": "de"}
        for file_name in (path, "valid.de"):
            stages = build_splits(DataConfig(**data, encoding=f"{file_name}=cp1252"))
            assert stages.raw_train.key == build_splits(DataConfig(**data)).raw_train.key
            assert list(stages.held_out[0].read_rows()) == [(line, line) for line in LINES]
            keys.append(stages.held_out[0].key)
    assert len(set(keys)) == 1 and keys[0] != build_splits(DataConfig(**data)).held_out[0].key
    with pytest.raises(UserError, match=r"train\.en is valid UTF-8"):
        build_splits(DataConfig(**data, encoding="cp1252"))


@pytest.mark.parametrize("suffix", COMPRESSORS)
def test_compressed_files(tmp_path, suffix):
    compressed = COMPRESSORS[suffix](CONTENT.encode())
    assert list(text.read_lines(write_file(tmp_path / f"a{suffix.upper()}", compressed * 2))) == LINES * 2
    for name, content, message in [
        (f"a{suffix}", compressed[:-6], "truncated or corrupt"),
        (f"a{suffix}", CONTENT.encode(), f"not compressed in the {suffix} format"),
        ("a.txt", compressed, f"add {suffix} to the file name"),
    ]:
        with pytest.raises(UserError, match=message):
            list(text.read_lines(write_file(tmp_path / name, content)))


@pytest.mark.parametrize("encoding", ["utf-8", "latin-1"])
@pytest.mark.parametrize(
    ("content", "message"),
    [(b"PAR1\x15\x04\x15\xff", "Parquet"), (b"PK\x03\x04\x14", "zip"), (b"a" * 257 + b"ustar\x0000", "tar")],
    ids=["parquet", "zip", "tar"],
)
def test_binary_formats_are_named(tmp_path, content, message, encoding):
    with pytest.raises(UserError, match=f"is a {message}"):
        list(text.read_lines(write_file(tmp_path / "train.de", content), encoding))


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r\n\n"])
def test_cr_line_ends_with_a_final_lf(tmp_path, ending):
    with pytest.raises(UserError, match="CR alone"):
        list(text.read_lines(write_file(tmp_path / "a", f"one\rtwo\rthree{ending}".encode())))
