"""Teachers' states, cached across epochs."""

import dataclasses
import tempfile
from unittest import mock

import numpy as np
import pytest
from helpers import SHALLOW, create_backend

from ensemble_kd_jax.data import packing
from ensemble_kd_jax.data.batching import BatchLoader
from ensemble_kd_jax.data.corpus import Corpus
from ensemble_kd_jax.models.ensemble import Ensemble
from ensemble_kd_jax.objectives.translation import LossInputs, TranslationObjective
from ensemble_kd_jax.runtime.compilation import JitFunction
from ensemble_kd_jax.train import teacher_cache
from ensemble_kd_jax.train.teacher_cache import TeacherStateCache, open_batch_loader

STEP_COUNT = 24


@pytest.fixture(params=["float32", "bfloat16"])
def loader_arguments(request, make_model):
    backend = create_backend("cpu")  # An accelerator runs the teachers inside the step.
    rng = np.random.default_rng(0)
    lengths = [*rng.integers(2, 9, 60), 60, 61, 62, 63]
    corpus = Corpus.from_sentences(*([rng.integers(5, 400, length).tolist() for length in lengths] for _ in range(2)))
    buckets = packing.pack_corpus(corpus)
    assert len(buckets) == 2
    wide = dataclasses.replace(SHALLOW, width=24)
    teachers = Ensemble([make_model(1, SHALLOW), make_model(2, SHALLOW), make_model(3, wide)])
    loss_inputs = LossInputs(0.1, 0.1, teachers.stack_members(request.param), 0.5)
    objective = TranslationObjective(make_model(0, SHALLOW).network_config, backend.get_compute_config(request.param))
    return BatchLoader(corpus, buckets, 200, "l2r", 1), objective, loss_inputs, backend


def test_cached_states_are_bit_identical_to_recomputed_ones(loader_arguments, tmp_path, monkeypatch):
    run_teachers = TeacherStateCache._run_teachers
    row_counts = []

    def record_row_count(self, device, batch, indices, row_count):
        row_counts.append(len(indices))
        return run_teachers(self, device, batch, indices, row_count)

    def load_states(step_count):
        """Return every step's states, and the number of rows that the teachers were run on."""
        row_counts.clear()
        with open_batch_loader(*loader_arguments, step_count=step_count, directory=tmp_path) as load_batch:
            states = [[x.astype(np.float32) for x in load_batch(step).frozen_states] for step in range(STEP_COUNT)]
        return states, sum(row_counts)

    monkeypatch.setattr(TeacherStateCache, "_run_teachers", record_row_count)
    expected, uncached_row_count = load_states(1)
    cached, cached_row_count = load_states(STEP_COUNT)
    monkeypatch.setattr(teacher_cache, "MAX_CACHE_BYTES", 30_000)
    partly_cached, partly_cached_row_count = load_states(STEP_COUNT)
    np.testing.assert_equal(cached, expected)
    np.testing.assert_equal(partly_cached, expected)
    assert cached_row_count < uncached_row_count / 3
    assert cached_row_count < partly_cached_row_count < uncached_row_count
    assert not list(tmp_path.iterdir())


def test_the_loss_equals_that_with_teachers_inside_the_step(loader_arguments, make_model, tmp_path):
    batches, objective, loss_inputs, _ = loader_arguments
    weights = make_model(0, SHALLOW).weights
    compute_loss = JitFunction(lambda weights, batch: objective(weights, loss_inputs, batch)["loss"][0])
    with open_batch_loader(*loader_arguments, step_count=STEP_COUNT, directory=tmp_path) as load_batch:
        *_, last_batch = map(load_batch, range(STEP_COUNT))
    assert len(last_batch.frozen_states) == 2
    expected = float(compute_loss(weights, batches[STEP_COUNT - 1]))
    assert float(compute_loss(weights, last_batch)) == pytest.approx(expected, 1e-4)


@pytest.mark.parametrize("loader_arguments", ["float32"], indirect=True)
def test_the_cache_is_not_on_google_drive(loader_arguments, tmp_path):
    (directory := tmp_path / "MyDrive").mkdir()
    with (
        mock.patch("tempfile.TemporaryFile", wraps=tempfile.TemporaryFile) as create_file,
        open_batch_loader(*loader_arguments, step_count=STEP_COUNT, directory=directory),
    ):
        assert not create_file.call_args.kwargs["dir"].is_relative_to(directory)
