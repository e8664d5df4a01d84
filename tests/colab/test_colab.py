"""The notebooks in a virtual environment with Colab's Python and libraries, and with a mock of Drive.

It needs a package index, and Python 3.13 as `python3.13` or as $COLAB_PYTHON.
"""

import json
import os
import shutil
import subprocess
from pathlib import Path

import nbclient
import nbformat
import pytest
from helpers import QUICK_SETTINGS, REPOSITORY, read_report, write_cipher_corpus, write_shared_config
from nbclient.exceptions import DeadKernelError

pytestmark = pytest.mark.long
DIRECTORY = Path(__file__).parent
# Ends the kernel as a disconnect does, after the first teacher's first checkpoint.
DISCONNECT_CODE = """
import os, signal, threading, time

def disconnect():
    while not any(Path(WORK).glob("stages/teacher-*/**/latest.json")):
        time.sleep(0.01)
    os.kill(os.getpid(), signal.SIGKILL)

threading.Thread(target=disconnect, daemon=True).start()
"""


@pytest.fixture(scope="module")
def environment_directory(tmp_path_factory):
    python = os.environ.get("COLAB_PYTHON", "python3.13")
    directory = tmp_path_factory.mktemp("colab")
    if not shutil.which(python) or subprocess.run([python, "-m", "venv", directory]).returncode:
        pytest.skip("Python 3.13 is not installed; set COLAB_PYTHON")
    install_command = [directory / "bin/python", "-m", "pip", "install", "--quiet", "--no-compile"]
    subprocess.run([*install_command, "--requirement", DIRECTORY / "preinstalled.txt"], check=True)
    (directory / "kernels/colab").mkdir(parents=True)
    command = [str(directory / "bin/python"), "-m", "ipykernel_launcher", "-f", "{connection_file}"]
    (directory / "kernels/colab/kernel.json").write_text(json.dumps({"argv": command, "language": "python"}))
    (directory / "profile_default/startup").mkdir(parents=True)
    shutil.copy(DIRECTORY / "startup.py", directory / "profile_default/startup")
    return directory


@pytest.fixture
def run_on_colab(environment_directory, tmp_path, monkeypatch):
    """Runs a notebook in a new kernel, with `tmp_path` as /content and a clone in it, and returns its output."""
    for name in ("JUPYTER_PATH", "IPYTHONDIR"):
        monkeypatch.setenv(name, str(environment_directory))
    monkeypatch.setenv("TRASH_LOG", str(tmp_path / "trash.log"))
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    monkeypatch.delenv("PYTHONPATH", raising=False)
    for name in ("configs", "ensemble_kd_jax", "notebooks"):
        shutil.copytree(REPOSITORY / name, tmp_path / "clone" / name)
    for name in ("LICENSE", "README.md", "pyproject.toml", "requirements.txt"):
        shutil.copy(REPOSITORY / name, tmp_path / "clone")

    def run_notebook(name, setup_code="", **parameters):
        source = (REPOSITORY / f"notebooks/{name}.ipynb").read_text().replace("/content/", f"{tmp_path}/")
        notebook = nbformat.reads(source, 4)
        index = next(index for index, cell in enumerate(notebook.cells) if "tags" in cell.metadata)
        notebook.cells.insert(index + 1, nbformat.v4.new_code_cell(f"globals().update({parameters!r})\n{setup_code}"))
        check_code = "import numpy; assert numpy.__version__ == importlib.metadata.version('numpy') == '2.1.3'"
        notebook.cells.insert(index + 1, nbformat.v4.new_code_cell(check_code))
        resources = {"metadata": {"path": tmp_path / "clone/notebooks"}}
        nbclient.NotebookClient(notebook, kernel_name="colab", timeout=1800, resources=resources).execute()
        outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
        return "".join(output.get("text", "") for output in outputs)

    return run_notebook


def test_transfer_runs_in_the_kernel_that_installed_it(run_on_colab, corpus_directory, tmp_path):
    overrides = {"data.dir": str(write_cipher_corpus(corpus_directory, tmp_path)), "transfer.compare": "none"}
    assert "hot-start: done" in run_on_colab(
        "transfer", PRESET=write_shared_config(has_parent=True), SETTINGS=overrides
    )
    assert read_report(tmp_path / "drive/MyDrive/ekd-transfer")["systems"]


def test_distil_keeps_its_work_on_drive_without_filling_the_trash(run_on_colab, corpus_directory, tmp_path):
    overrides = QUICK_SETTINGS | {"data.dir": str(corpus_directory), "train.checkpoint_seconds": 1}
    assert "swel: done" in run_on_colab("distil", SETTINGS=overrides | {"teachers.r2l": 0})
    work_directory = tmp_path / "drive/MyDrive/ekd-distil"
    assert any(work_directory.glob("served/*/model.bin"))
    trash_bytes = sum(int(line.split()[0]) for line in (tmp_path / "trash.log").read_text().splitlines())
    stored_bytes = sum(path.stat().st_size for path in work_directory.rglob("*") if path.is_file())
    assert trash_bytes < stored_bytes / 2


def test_own_data_resumes_after_a_disconnect_erases_the_upload(run_on_colab, corpus_directory, tmp_path):
    overrides = {key: value for key, value in QUICK_SETTINGS.items() if not key.startswith("distil.sel_students")}
    overrides |= {"teachers.l2r": 1, "teachers.r2l": 0, "control": False, "train.checkpoint_seconds": 0}
    upload_directory = shutil.copytree(corpus_directory, tmp_path / "corpus")
    with pytest.raises(DeadKernelError):
        run_on_colab("own_data", DISCONNECT_CODE, DATA=str(upload_directory), SETTINGS=overrides)
    shutil.rmtree(upload_directory)
    (metrics_path,) = tmp_path.glob("drive/MyDrive/ekd-own/stages/teacher-*/metrics.jsonl")
    first_event = metrics_path.read_text().splitlines()[0]  # Its time would differ after a restart from scratch.
    del overrides["train.checkpoint_seconds"]
    output = run_on_colab("own_data", DATA=str(upload_directory), SETTINGS=overrides)
    assert "teacher-l2r-1: done" in output and "vocabulary: done" not in output
    assert metrics_path.read_text().splitlines()[0] == first_event
    assert read_report(tmp_path / "drive/MyDrive/ekd-own")["systems"]
