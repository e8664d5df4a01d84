"""Sentence splitting, loop warnings and output files in ekd translate."""

import bz2
import lzma
import stat
import subprocess
import sys

import pytest

from ensemble_kd_jax.cli.main import main
from ensemble_kd_jax.decode.hypothesis import Hypothesis
from ensemble_kd_jax.decode.translator import Translator
from ensemble_kd_jax.runtime.backend import get_backend

FLAGS = ["--precision=float32", "--length-ratio=0.5", "--length-extra=4"]


@pytest.fixture
def translate_text(ekd, make_model, tmp_path):
    make_model().save(tmp_path / "model")

    def translate_text(content, *flags):
        (tmp_path / "input.en").write_text(content, encoding="utf-8")
        return ekd("translate", "--model", tmp_path / "model", "--input", tmp_path / "input.en", *FLAGS, *flags)

    return translate_text


def test_sentences_are_split_by_default(translate_text):
    content = "A cat.\nThe dog.\nA cat. The dog.\n\u200b\n"
    first, second, both, blank, _ = translate_text(content).split("\n")
    assert (both, blank) == (f"{first} {second}", "")
    assert translate_text(content, "--no-split-sentences").split("\n")[2] != both


@pytest.mark.parametrize(("suffix", "decompress"), [(".de", bytes), (".XZ", lzma.decompress), (".bz2", bz2.decompress)])
def test_the_output_is_compressed_by_suffix_and_keeps_its_mode(translate_text, tmp_path, suffix, decompress):
    output_path = tmp_path / f"output{suffix}"
    output_path.touch(0o600)
    translate_text("A cat.\n", "--output", output_path)
    assert decompress(output_path.read_bytes()).decode() == translate_text("A cat.\n")
    assert stat.S_IMODE(output_path.stat().st_mode) == 0o600
    assert list(tmp_path.glob("output*")) == [output_path]


@pytest.mark.parametrize("flags", [[], ["--nbest=2"]])
def test_lines_whose_output_loops_are_named_on_standard_error(make_model, tmp_path, monkeypatch, capfd, flags):
    translations = {
        "A dog runs.": "Ein Hund rennt.",
        "A man sits.": "Ein Mann sitzt auf auf auf auf auf.",
        "": "",
        "No no no no no!": "Nein nein nein nein nein!",
        "It costs 1000000000 euros.": "Es kostet 1000000000 Euro.",
        "A woman reads.": "一个女人在看书看书看书看书看书。",
        "Two children play outside.": "Zwei Kinder spielen draußen. Zwei Kinder spielen draußen.",
    }
    monkeypatch.setattr(
        Translator, "generate_nbest", lambda _, lines, *__: [[Hypothesis(translations[line], -1, 2)] for line in lines]
    )
    make_model().save(tmp_path)
    (tmp_path / "input.en").write_text("\n".join(translations), encoding="utf-8")
    assert not main(["translate", f"--model={tmp_path}", f"--input={tmp_path}/input.en", "--shard-lines=4", *flags])
    output, messages = capfd.readouterr()
    assert [row.rpartition("\t")[2] for row in output.splitlines()] == list(translations.values())
    assert [message.partition(" on ")[2] for message in messages.splitlines()] == ["line 2.", "lines 6, 7."]


def test_the_second_process_neither_imports_flax_nor_compiles(translate_text, tmp_path):
    if not get_backend().tuning.exports_searches:
        pytest.skip("this platform does not store traces")
    expected = translate_text("A cat.\n")
    script = """
import sys
from jax._src import compiler
from ensemble_kd_jax.cli.main import main
del compiler.backend_compile_and_load
sys.exit(main() or "flax" in sys.modules)
"""
    command = [sys.executable, "-c", script, "translate", "--model", tmp_path / "model", *FLAGS]
    assert subprocess.check_output(command, input=b"A cat.\n").decode() == expected
