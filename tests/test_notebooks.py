"""Each notebook installs the package, and runs from top to bottom in a real kernel at a small size."""

import importlib.metadata
import re
import shutil
import subprocess
from pathlib import Path
from unittest import mock

import nbclient
import nbformat
import numpy as np
import pytest
from helpers import QUICK_SETTINGS, find_stage_directory, read_report, write_cipher_corpus, write_shared_config
from IPython.core.inputtransformer2 import TransformerManager
from packaging.requirements import Requirement

ROOT = Path(__file__).parents[1]
NOTEBOOK_NAMES = sorted(path.stem for path in ROOT.glob("notebooks/*.ipynb"))


def read_notebook(name, root_directory=ROOT):
    return nbformat.read(root_directory / "notebooks" / f"{name}.ipynb", 4)


def run_notebook(name, directory, setup_code="", **parameters):
    """Run a notebook in `directory`, with `parameters` overriding its parameter cell, and return all its output."""
    notebook = read_notebook(name)
    index = next(index for index, cell in enumerate(notebook.cells) if "parameters" in cell.metadata.get("tags", ()))
    notebook.cells.insert(index + 1, nbformat.v4.new_code_cell(f"globals().update({parameters!r})\n{setup_code}"))
    nbclient.NotebookClient(notebook, timeout=300, resources={"metadata": {"path": directory}}).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    return "".join(output.get("text") or "".join(output.data.values()) for output in outputs)


def run_install_cell(name, root_directory, installed=(), failure_count=0):
    """Run a notebook's first code cell with a mock of %pip, and return the arguments of each %pip call."""
    source = next(cell.source for cell in read_notebook(name, root_directory).cells if cell.cell_type == "code")
    run_magic = mock.Mock()
    namespace = {"get_ipython": lambda: mock.Mock(run_line_magic=run_magic)}

    def find_distributions(name):
        return [name in installed or (name == "ensemble_kd_jax" and run_magic.call_count > failure_count)]

    with (
        mock.patch.object(importlib.metadata, "distributions", find_distributions),
        mock.patch.object(importlib.metadata, "packages_distributions", lambda: {"numpy": ["numpy"], "unused": ["x"]}),
    ):
        exec(TransformerManager().transform_cell(source), namespace)
    return [call.args[1].format_map(namespace) for call in run_magic.call_args_list]


def run_make_notebooks(directory, *arguments):
    shutil.copytree(ROOT / "notebooks", directory / "notebooks")
    subprocess.run(["make", "-f", ROOT / "Makefile", "notebooks", *arguments], cwd=directory, check=True)


@pytest.mark.parametrize("name", NOTEBOOK_NAMES)
def test_notebook_installs_from_its_clone_unless_installed(name, monkeypatch):
    monkeypatch.chdir(ROOT / "notebooks")
    (arguments,) = run_install_cell(name, ROOT)
    assert f'"ensemble_kd_jax @ {ROOT.resolve().as_uri()}"' in arguments
    assert run_install_cell(name, ROOT, installed=["ensemble_kd_jax"]) == []


@pytest.mark.parametrize("name", NOTEBOOK_NAMES)
def test_notebook_keeps_imported_packages_or_requires_a_restart(name, monkeypatch):
    monkeypatch.chdir(ROOT / "notebooks")
    (arguments,) = run_install_cell(name, ROOT)
    assert Path(re.search(r'--constraint "(.+?)"', arguments)[1]).read_text() == f"numpy=={np.__version__}\n"
    with pytest.raises(RuntimeError, match="Restart the session"):
        run_install_cell(name, ROOT, failure_count=1)
    with pytest.raises(RuntimeError, match="installation failed"):
        run_install_cell(name, ROOT, failure_count=2)


@pytest.mark.parametrize("name", NOTEBOOK_NAMES)
@pytest.mark.parametrize(
    ("plugin", "expected"),
    [("jax-cuda12-plugin", "jax[cuda12]"), ("jax-cuda13-plugin", "jax[cuda13]"), ("libtpu", "jax[tpu]"), ("", "jax")],
)
def test_notebook_upgrades_the_preinstalled_accelerator_plugin(name, plugin, expected, monkeypatch):
    monkeypatch.chdir(ROOT / "notebooks")
    monkeypatch.setenv("TPU_SKIP_MDS_QUERY", "1")  # Machines without a TPU have such variables too.
    monkeypatch.setattr(shutil, "which", lambda command: command == "nvidia-smi" and "cuda" in plugin)
    (arguments,) = run_install_cell(name, ROOT, installed=[plugin])
    assert f'"{expected}"' in arguments


@pytest.mark.parametrize("name", NOTEBOOK_NAMES)
def test_notebook_requires_a_repository_outside_a_clone(name, tmp_path, monkeypatch):
    run_make_notebooks(tmp_path, "REPOSITORY=")
    monkeypatch.chdir(tmp_path)
    assert "REPOSITORY" in read_notebook(name).cells[0].source
    with pytest.raises(ValueError, match="Set REPOSITORY"):
        run_install_cell(name, tmp_path)


@pytest.mark.parametrize("origin", ["https://user:token@example.com/owner/ekd.git", "git@example.com:owner/ekd.git"])
def test_make_notebooks_writes_the_origin_without_credentials(origin, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for variable in ("GIT_DIR", "GIT_WORK_TREE"):  # A git hook sets these to the real repository.
        monkeypatch.delenv(variable, raising=False)
    subprocess.run(["git", "init", "--quiet"], check=True)
    subprocess.run(["git", "remote", "add", "origin", origin], check=True)
    run_make_notebooks(tmp_path)
    for name in NOTEBOOK_NAMES:
        (arguments,) = run_install_cell(name, tmp_path)
        assert '"ensemble_kd_jax @ git+https://example.com/owner/ekd.git"' in arguments


def test_distil_notebook_runs(finished_work_directory, corpus_directory, tmp_path):
    shutil.rmtree(find_stage_directory(shutil.copytree(finished_work_directory, tmp_path / "ekd-distil"), "swel"))
    overrides = QUICK_SETTINGS | {"data.dir": str(corpus_directory), "distil.control_dropout": None}
    output = run_notebook("distil", tmp_path, SETTINGS=overrides)
    final_name = read_report(finished_work_directory)["final"]
    assert "swel: done" in output and "<iframe" in output and f"{final_name:14}Der Hund" in output
    assert list(tmp_path.glob(f"ekd-distil/served/{final_name}-*/model.bin"))


@pytest.mark.long
def test_transfer_notebook_runs(finished_work_directory, corpus_directory, tmp_path):
    overrides = {"data.dir": str(write_cipher_corpus(corpus_directory, tmp_path)), "transfer.compare": "none"}
    output = run_notebook("transfer", tmp_path, PRESET=write_shared_config(has_parent=True), SETTINGS=overrides)
    assert "hot-start: done" in output and re.search(r"hot-start +\d+\.\d  \w", output)


@pytest.mark.long
def test_own_data_notebook_runs(corpus_directory, tmp_path):
    overrides = {
        key: value for key, value in QUICK_SETTINGS.items() if not key.startswith(("teachers.", "distil.sel_students"))
    }
    overrides |= {"control": False, "decode.length_ratio": 0, "decode.shard_lines": 600, "train.validate_every": 300}
    teachers = {"HUB_TEACHER": str(ROOT / "tests/marian/joint"), "FILE_TEACHER": str(corpus_directory / "train.de")}
    # The Marian fixture has random weights, so the run would reject it as a degenerate teacher.
    setup_code = (
        "from ensemble_kd_jax.evaluation.degeneracy import DefectClassifier\n"
        "DefectClassifier.classify_rows = lambda classifier, rows: [None] * len(rows)"
    )
    output = run_notebook("own_data", tmp_path, setup_code, DATA=str(corpus_directory), SETTINGS=overrides, **teachers)
    assert "decode-outside-1: done" in output and "file-1: done" in output and output.count("Translation(text=") == 3


def test_requirements_accept_the_versions_that_colabs_kernel_has_imported():
    def read_requirements(path):
        lines = filter(None, (line.partition("#")[0].strip() for line in path.read_text().splitlines()))
        return {requirement.name: requirement.specifier for requirement in map(Requirement, lines)}

    specifiers = read_requirements(ROOT / "requirements.txt")
    preinstalled = read_requirements(ROOT / "tests/colab/preinstalled.txt")
    for name in specifiers.keys() & {"matplotlib", "numpy", "pandas", "pillow", "protobuf", "psutil", "pyarrow"}:
        (pin,) = preinstalled[name]
        assert pin.version in specifiers[name], name
