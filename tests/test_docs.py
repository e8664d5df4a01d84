"""The manual's commands and programs run as written."""

import re
import runpy
import shlex
import shutil
from pathlib import Path

from helpers import load_system_weights, read_report, write_shared_config

import ensemble_kd_jax
from ensemble_kd_jax.cli.main import create_parser
from ensemble_kd_jax.config import loading

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *DOCS.glob("*.md")]


def read_code_blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(encoding="utf-8").replace("\\\n", ""), re.DOTALL)


def read_commands(page):
    """Return the arguments of each ekd command in `page`, with redirections converted to flags."""
    lines = (
        line.replace(" < ", " --input ").replace(" > ", " --output ")
        for block in read_code_blocks(page, "sh")
        for line in block.splitlines()
    )
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("ekd ")]


def read_anchors(page):
    headings = re.findall("^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_every_command_parses_with_valid_keys():
    commands = [command for page in PAGES for command in read_commands(page)]
    assert len(commands) > 8
    for command in commands:
        arguments, flags = create_parser().parse_known_args(command)
        if flags:
            loading.load_config(arguments.config, dict(flag.removeprefix("--config.").split("=") for flag in flags))


def test_translating_page_runs(ekd, finished_work_directory, corpus_directory, tmp_path, monkeypatch, capfd):
    shutil.copytree(finished_work_directory, tmp_path / "work")
    shutil.copytree(corpus_directory, tmp_path / "corpus")
    monkeypatch.chdir(tmp_path)
    for command in read_commands(DOCS / "translating.md"):
        ekd(*command)
    exec(*read_code_blocks(DOCS / "translating.md", "python"), {})
    assert re.fullmatch(r"[A-Z]\w+( \w+)+\.\n", capfd.readouterr().out)


def test_python_page_runs(work_directory, corpus_directory, tmp_path, monkeypatch, capfd):
    shutil.copytree(corpus_directory, tmp_path / "corpus")
    monkeypatch.chdir(tmp_path)
    original_run = ensemble_kd_jax.run
    monkeypatch.setattr(
        ensemble_kd_jax, "run", lambda _, *args, **kwargs: original_run(write_shared_config(), *args, **kwargs)
    )
    (tmp_path / "page.py").write_text("".join(read_code_blocks(DOCS / "python.md", "python")), encoding="utf-8")
    runpy.run_path("page.py")
    assert capfd.readouterr().err.count(": done") == 3  # The student, its evaluation and the significance test.
    report = read_report(work_directory)
    assert report["recipe"] == "warm_wel"
    assert report["systems"]["warm-wel"]["valid"]["bleu"] > 10


def test_hugging_face_page_runs(ekd, corpus_directory, tmp_path, monkeypatch):
    shutil.copytree(corpus_directory, tmp_path / "corpus")
    shutil.copytree(ROOT / "tests/marian/joint", tmp_path / "Helsinki-NLP/opus-mt-en-de")
    monkeypatch.chdir(tmp_path)
    extra_flags = {"run": ["--config.train.steps=5", "--config.train.batch_tokens=512"]}
    outputs = {
        name: ekd(name, *arguments, *extra_flags.get(name, []))
        for name, *arguments in read_commands(DOCS / "huggingface.md")
    }
    assert "the starting model" in outputs["run"] and (tmp_path / "tuned-hf" / "README.md").exists()
    initial_weights = load_system_weights(tmp_path / "tuned", "start")
    tuned_weights = load_system_weights(tmp_path / "tuned", "teacher-l2r-1")
    assert 0 < abs(tuned_weights["embedding.table"] - initial_weights["embedding.table"]).max() < 5 * 1e-4
    assert (tuned_weights["output_bias"] == initial_weights["output_bias"]).all()


def test_every_link_resolves():
    for page in PAGES:
        for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
            target = page.parent / name if name else page
            assert target.exists(), (page, name)
            assert not anchor or anchor in read_anchors(target), (page, anchor)


def test_every_source_path_in_the_architecture_page_exists():
    paths = re.findall(r"`((?:\w+/)+(?:\w+\.\w+)?)`", (DOCS / "architecture.md").read_text(encoding="utf-8"))
    assert "stages/sel_corpus.py" in paths
    for path in paths:
        assert (ROOT / "ensemble_kd_jax" / path).exists() or (ROOT / path).exists(), path


def test_example_config_loads(tmp_path):
    (tmp_path / "config.py").write_text(*read_code_blocks(DOCS / "configuration.md", "python"))
    assert loading.load_config(str(tmp_path / "config.py")).student.decoder_layers == 2
