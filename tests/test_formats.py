"""This version opens what released versions stored. The directories under formats/ are never rewritten."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import find_stage_directory, read_report

from ensemble_kd_jax.train.checkpoints import CheckpointStore

FORMATS_DIRECTORY = Path(__file__).parent / "formats"


@pytest.fixture(params=sorted(path.parent.name for path in FORMATS_DIRECTORY.glob("*/work")))
def stored_run(request, tmp_path):
    """A copy of a run that was interrupted with one teacher finished and one half trained, and the first's scores."""
    return shutil.copytree(FORMATS_DIRECTORY / request.param, tmp_path / "stored")


def test_stored_model_reproduces_its_scores(ekd, stored_run):
    (model_directory,) = stored_run.glob("work/stages/teacher-l2r-1-*/model")
    inputs = ["--source", stored_run / "data/valid.en", "--target", stored_run / "data/valid.de"]
    actual = ekd("score", "--model", model_directory, *inputs, "--precision=float32")
    expected = (stored_run / "scores.txt").read_text()
    assert list(map(float, actual.split())) == pytest.approx(list(map(float, expected.split())), abs=0.01)


def test_stored_run_keeps_its_stages_resumes_from_its_checkpoint_and_can_be_extended(ekd, stored_run):
    work_directory = stored_run / "work"
    manifests = {path: path.read_bytes() for path in work_directory.glob("stages/*/stage.json")}
    (metrics_path,) = work_directory.glob("stages/teacher-l2r-2-*/metrics.jsonl")
    stored_metrics = metrics_path.read_text()
    assert ekd("status", "--workdir", work_directory).count("interrupted") == 1
    config_flags = ["--config", stored_run / "config.py", "--config.data.dir", stored_run / "data"]
    ekd("run", "--workdir", work_directory, *config_flags)
    assert all(path.read_bytes() == content for path, content in manifests.items())
    planned_keys = json.loads((work_directory / "plan.json").read_text())["stages"]
    assert {path.name for path in work_directory.glob("stages/*")} == set(planned_keys)
    assert metrics_path.read_text().startswith(stored_metrics)
    assert metrics_path.read_text() != stored_metrics

    first_report = read_report(work_directory)
    manifests = {path: path.read_bytes() for path in work_directory.glob("stages/*/stage.json")}
    ekd("run", "--workdir", work_directory, *config_flags, "--config.train.extra_steps=8")
    assert all(path.read_bytes() == content for path, content in manifests.items())
    report = read_report(work_directory)
    assert report["student"] == "teacher-l2r-1-extended"
    assert report["systems"]["teacher-l2r-1"]["model"] == first_report["systems"]["teacher-l2r-1"]["model"]
    losses = [read_validation_loss(work_directory, name) for name in ("teacher-l2r-1", "teacher-l2r-1-extended")]
    assert losses[1] < losses[0]


def read_validation_loss(work_directory, name):
    lines = (find_stage_directory(work_directory, name) / "metrics.jsonl").read_text().splitlines()
    return min(event["loss"] for event in map(json.loads, lines) if event["event"] != "train")


def test_stored_checkpoint_of_two_hosts_has_the_state_that_they_resumed_from():
    """Two hosts with `train.shards=0` read the checkpoint in formats/1, and wrote it again in parts."""
    (whole_directory,) = FORMATS_DIRECTORY.glob("1/work/stages/*/partial")
    expected_state, expected_progress = CheckpointStore(whole_directory).restore_latest()
    state, progress = CheckpointStore(FORMATS_DIRECTORY / "1-pod" / "partial").restore_latest()
    assert progress == expected_progress
    np.testing.assert_equal(state.to_dict(), expected_state.to_dict())
