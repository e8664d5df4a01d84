"""Every kind of file that the package reads, as Windows, macOS and spreadsheets save it."""

import gzip
import json
import unicodedata

import pytest

from ensemble_kd_jax.align import files
from ensemble_kd_jax.config import loading
from ensemble_kd_jax.config.data import DataConfig
from ensemble_kd_jax.data import tables, text
from ensemble_kd_jax.data.datasets import locate_splits
from ensemble_kd_jax.errors import UserError


def read_vector_lists(path):
    vectors = files.read_vectors(path, "utf-8")
    return vectors.words, vectors.matrix.tolist()


# Text to translate, references, monolingual text and teachers' files are all read as lines.
CONTENTS_AND_READERS = {
    "lines": ("Ein Café.\nGröße\n", lambda path: list(text.read_lines(path))),
    "bitext": ("A café.\tEin Café.\nSize\tGröße\n", lambda path: list(tables.read_tsv(path, ("en", "de")))),
    "dictionary": ("café\tCafé\nsize\tGröße\n", lambda path: files.read_dictionary(path, "utf-8")),
    "vectors": ("2 2\ncafé 0.5 1\nGröße -1 2\n", read_vector_lists),
}
SUPPORTED_ENCODERS = {
    "Notepad": lambda content: content.replace("\n", "\r\n").rstrip().encode("utf-8-sig"),
    "macOS": lambda content: unicodedata.normalize("NFD", content).encode(),
}
REJECTED_ENCODERS = {
    "Excel's Unicode text": (lambda content: content.replace("\n", "\r\n").encode("utf-16"), "encoding"),
    "Excel's text": (lambda content: content.replace("\n", "\r\n").encode("cp1252"), "encoding"),
    "Excel for Mac": (lambda content: content.replace("\n", "\r").encode(), "CR alone"),
}


@pytest.mark.parametrize("application", [*SUPPORTED_ENCODERS, *REJECTED_ENCODERS])
@pytest.mark.parametrize("kind", CONTENTS_AND_READERS)
def test_a_saved_file_gives_the_clean_result_or_an_error_with_the_cause(kind, application, tmp_path):
    content, read = CONTENTS_AND_READERS[kind]
    (clean_path := tmp_path / "clean.txt").write_bytes(content.encode())
    encode = SUPPORTED_ENCODERS.get(application) or REJECTED_ENCODERS[application][0]
    (saved_path := tmp_path / "my file.TXT").write_bytes(encode(content))
    if application in SUPPORTED_ENCODERS:
        assert read(saved_path) == read(clean_path)
    else:
        with pytest.raises(UserError, match=REJECTED_ENCODERS[application][1]):
            read(saved_path)


@pytest.mark.parametrize("kind", CONTENTS_AND_READERS)
def test_a_workbook_is_named_as_one(kind, tmp_path):
    (tmp_path / "custom.xlsx").write_bytes(b"PK\3\4\x14\0\xff")
    with pytest.raises(UserError, match="not plain text"):
        CONTENTS_AND_READERS[kind][1](tmp_path / "custom.xlsx")


def test_an_extension_that_windows_hides_is_shown(tmp_path):
    (tmp_path / "train.en.txt").write_text("a\n")
    with pytest.raises(UserError, match=r"has train\.en\.txt"):
        locate_splits(DataConfig(dir=str(tmp_path), source="en", target="de"))


def test_a_config_from_notepad(tmp_path):
    content = 'def get_config():\n    return {"data": {"dir": "Größe"}}\n'
    (tmp_path / "custom.py").write_bytes(SUPPORTED_ENCODERS["Notepad"](content))
    assert loading.load_config(str(tmp_path / "custom.py")).data.dir == "Größe"
    (tmp_path / "custom.py").write_bytes(content.encode("utf-16"))
    with pytest.raises(UserError, match="UTF-8"):
        loading.load_config(str(tmp_path / "custom.py"))


@pytest.mark.parametrize("language", ["en", "de", "mn", "ro", "zh"])
def test_ntrex_is_read_whole(shared_data_directory, language, ekd, tmp_path):
    path = shared_data_directory / "ntrex" / f"test.{language}.gz"
    (tmp_path / "unix").write_bytes(gzip.decompress(path.read_bytes()).replace(b"\r\n", b"\n"))
    lines = list(text.read_lines(path))
    assert len(lines) == 1997 and all(lines) and "\r" not in "".join(lines)
    output = ekd("evaluate", "--hypotheses", path, "--references", tmp_path / "unix", "--language", language, "--json")
    assert json.loads(output)["bleu"] == pytest.approx(100)
