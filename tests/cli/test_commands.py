"""`ekd translate` and `ekd score` as users call them."""

import dataclasses
import gzip
import json
import select
import subprocess
import sys

import pytest
import reference
from helpers import start_command

from ensemble_kd_jax.cli.main import COMMANDS, main
from ensemble_kd_jax.config.data import VocabularyConfig
from ensemble_kd_jax.data.vocabulary import Vocabulary, VocabularyPair
from ensemble_kd_jax.decode.translator import Translator
from ensemble_kd_jax.models import loading

FLAGS = ["--precision=float32", "--length-ratio=0.5", "--length-extra=4"]
LINES = ["The dog sees a café.", "", "<b>[red]</b> </s> \u2028 你好", "A cat."]


@pytest.fixture
def model_directory(make_model, tmp_path):
    make_model().save(tmp_path / "модель a")
    return tmp_path / "модель a"


@pytest.fixture
def source_path(tmp_path):
    (tmp_path / "in.en").write_text("\n".join(LINES), encoding="utf-8")
    return tmp_path / "in.en"


def has_only_loop_warnings(messages):
    """An untrained model's translations loop."""
    return all(line.startswith(b"The translation loops") for line in messages.splitlines())


def test_pipes_and_files_agree_under_an_ascii_locale(ekd, model_directory, source_path, tmp_path):
    expected = ekd("translate", "--model", model_directory, "--input", source_path, *FLAGS)
    assert [bool(line) for line in expected.split("\n")] == [True, False, True, True, False]
    ekd(
        "translate",
        "--model",
        model_directory,
        "--input",
        source_path,
        "--output",
        tmp_path / "out.gz",
        "--shard-lines=1",
        *FLAGS,
    )
    assert gzip.decompress((tmp_path / "out.gz").read_bytes()).decode() == expected
    assert not (tmp_path / "out.gz.partial").exists()
    ascii_environment = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    process = start_command("translate", "--model", model_directory, *FLAGS, env=ascii_environment)
    output, messages = process.communicate(("\ufeff" + "\r\n".join(LINES)).encode(), timeout=120)
    assert output == expected.encode() and has_only_loop_warnings(messages)


def test_a_pipe_is_translated_line_by_line_and_may_be_closed(ekd, model_directory, source_path):
    expected = ekd("translate", "--model", model_directory, "--input", source_path, *FLAGS).split("\n")
    process = start_command("translate", "--model", model_directory, *FLAGS, bufsize=0)
    for line, translation in zip(LINES[:3], expected, strict=False):
        process.stdin.write(line.encode() + b"\n")
        assert select.select([process.stdout], [], [], 120)[0]
        assert process.stdout.readline().decode() == translation + "\n"
    process.stdout.close()
    process.stdin.write(LINES[0].encode() + b"\n")
    assert has_only_loop_warnings(process.stderr.read()) and process.wait(120) == 0


def test_an_interrupted_output_keeps_the_old_file_and_resumes(ekd, model_directory, source_path, tmp_path, monkeypatch):
    generate_nbest = Translator.generate_nbest
    offsets = []
    output = tmp_path / "out.de"

    def interrupt_once(self, lines, offset, on_progress):
        offsets.append(offset)
        if offset == 3 and offsets.count(3) == 1:
            raise KeyboardInterrupt
        return generate_nbest(self, lines, offset, on_progress)

    monkeypatch.setattr(Translator, "generate_nbest", interrupt_once)
    output.write_text("old")
    arguments = [
        "translate",
        "--model",
        model_directory,
        "--input",
        source_path,
        "--output",
        output,
        "--shard-lines=1",
        *FLAGS,
    ]
    ekd(*arguments, fails=True)
    assert output.read_text() == "old"
    ekd(*arguments)
    assert [offsets.count(offset) for offset in (1, 2, 3)] == [1, 1, 2]
    assert output.read_bytes().count(b"\n") == 4


def test_nbest_rows(ekd, model_directory, source_path):
    arguments = ["translate", "--model", model_directory, "--input", source_path, *FLAGS]
    rows = [row.split("\t", 2) for row in ekd(*arguments, "--nbest=3").split("\n")[:-1]]
    assert "".join(row[0] for row in rows) == "1112333444"
    assert float(rows[0][1]) >= float(rows[1][1]) >= float(rows[2][1])
    assert rows[0][2] == ekd(*arguments).split("\n")[0]


def test_score_prints_log_probabilities(ekd, model_directory, source_path, tmp_path):
    ensemble = loading.load_ensemble([model_directory])
    arguments = [
        "score",
        "--model",
        model_directory,
        "--source",
        source_path,
        "--target",
        source_path,
        "--precision=float32",
    ]
    expected = [reference.score_pair(ensemble, tokens, tokens) for tokens in ensemble.vocabularies.source.encode(LINES)]
    assert list(map(float, ekd(*arguments).split())) == pytest.approx(expected, 1e-4)
    source_path.write_text("a\n" + "dog " * 3000)
    assert "Line 2 is past the limit" in ekd(*arguments, fails=True)


def test_incompatible_models_are_rejected_by_name(ekd, make_model, model_directory, source_path, pairs, tmp_path):
    other = Vocabulary.from_lines([pair[0] for pair in pairs], VocabularyConfig(size=400))
    for second_model, reason in [
        (dataclasses.replace(make_model(), languages=("de", "en")), "en-de and the second de-en"),
        (make_model(order="r2l"), "L2R and the second R2L"),
        (dataclasses.replace(make_model(), vocabularies=VocabularyPair(other, other)), "different vocabularies"),
    ]:
        second_model.save(tmp_path / "second")
        message = ekd(
            "translate", "--model", model_directory, "--model", tmp_path / "second", "--input", source_path, fails=True
        )
        assert str(model_directory) in message and str(tmp_path / "second") in message and reason in message


def test_redirected_input_is_not_overwritten(ekd, model_directory, source_path, monkeypatch):
    with source_path.open() as stream:
        monkeypatch.setattr("sys.stdin", stream)
        assert "both the input and the output" in ekd(
            "translate", "--model", model_directory, "--output", source_path, fails=True
        )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--beam=0", "beam must be at least 1"),
        ("--nbest=9", "n-best"),
        ("--weight=1 --weight=2", "weights"),
        ("--weight=-1", "positive"),
        ("--model={directory}", "neither a model directory"),
        ("--input={directory}/absent", "No such file"),
        ("--output={directory}/absent/out", "Cannot write"),
        ("--output={directory}/in.en", "both the input and the output"),
    ],
)
def test_invalid_arguments_are_rejected(ekd, model_directory, source_path, tmp_path, arguments, message):
    flags = [flag.format(directory=tmp_path) for flag in arguments.split()]
    if "--input" not in arguments:
        flags.append(f"--input={source_path}")
    assert message in ekd("translate", "--model", model_directory, *flags, fails=True)


def test_a_truncated_or_newer_model_is_rejected(ekd, model_directory, source_path):
    arguments = ["translate", "--model", model_directory, "--input", source_path]
    (model_directory / "target.spm").write_bytes((model_directory / "target.spm").read_bytes()[:900])
    assert "truncated" in ekd(*arguments, fails=True)
    (model_directory / "model.json").write_text(json.dumps({"format": 99}))
    assert "format 99" in ekd(*arguments, fails=True)


@pytest.mark.parametrize("command", COMMANDS)
def test_help(command, capsys):
    with pytest.raises(SystemExit) as exit_info:
        main([command, "--help"])
    assert exit_info.value.code == 0
    output = capsys.readouterr().out
    assert f"usage: ekd {command}" in output and "--verbose" in output


def test_keys_are_printed_with_the_presets_values(ekd):
    lines = ekd("keys", "--config=base", "train.steps", "model.norm").splitlines()
    assert lines[0].split()[0] == "model.norm=" and lines[0].endswith(": pre, post")
    assert lines[1].split()[:4] == ["train.steps=100000", "*", "Training", "steps"]
    assert "model.style=" in ekd("keys", "hugging")
    assert "No key" in ekd("keys", "zebra", fails=True)


def test_verbose_prints_the_traceback_before_the_message(ekd):
    message = ekd("keys", "zebra", fails=True)
    verbose_message = ekd("keys", "zebra", "--verbose", fails=True)
    assert "Traceback" not in message
    assert verbose_message.startswith("Traceback") and "in run_command" in verbose_message
    assert verbose_message.endswith(message)


def test_slow_libraries_are_imported_only_when_needed():
    script = """
import sys
from ensemble_kd_jax.cli.main import main

assert main(["run", "--config=tiny", "--workdir=unused", "--config.train.stepz=1"]) == 1
assert not {"jax", "numpy", "sentencepiece"} & sys.modules.keys()

import ensemble_kd_jax.api.experiments, ensemble_kd_jax.api.status, ensemble_kd_jax.api.translation_job
import ensemble_kd_jax.cli.printing, ensemble_kd_jax.report.html

assert "jax" not in sys.modules
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
