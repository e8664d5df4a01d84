"""Work directories on gs://, against an emulator on loopback."""

import contextlib
import shutil
import threading

import numpy as np
import pytest
from google.api_core.exceptions import PreconditionFailed
from google.auth.credentials import AnonymousCredentials
from helpers import ONE_TEACHER, build_run_arguments, load_system_weights

from ensemble_kd_jax.data.batching import BatchLoader
from ensemble_kd_jax.errors import UserError
from ensemble_kd_jax.models.loading import load_ensemble
from ensemble_kd_jax.pipeline import lease
from ensemble_kd_jax.runtime import cancellation
from ensemble_kd_jax.storage import gcs
from ensemble_kd_jax.storage.files import get_cache_directory

WORK_URI = "gs://bucket/my runs/work"


def list_object_names(bucket):
    return [blob.name for blob in bucket.list_blobs()]


def download_metrics(bucket):
    return next(blob for blob in bucket.list_blobs() if blob.name.endswith("metrics.jsonl")).download_as_text()


def test_a_stopped_run_resumes_from_the_bucket_on_another_machine(
    bucket, finished_work_directory, corpus_directory, ekd, monkeypatch
):
    arguments = build_run_arguments(corpus_directory, WORK_URI, **ONE_TEACHER)
    get_batch = BatchLoader.__getitem__

    def cancel_at_step_150(loader, step):
        if step == 149:
            cancellation.requested.set()
        return get_batch(loader, step)

    with monkeypatch.context() as patch:
        patch.setattr(BatchLoader, "__getitem__", cancel_at_step_150)
        assert "stopped" in ekd(*arguments, fails=True)
    shutil.rmtree(get_cache_directory() / "buckets")
    assert any("checkpoint-150/" in name for name in list_object_names(bucket))
    status = ekd("status", "--workdir", WORK_URI)
    assert "interrupted" in status and "step 150" in status
    initial_metrics = download_metrics(bucket)
    assert f"{WORK_URI}/report.html" in ekd(*arguments)
    assert download_metrics(bucket).startswith(initial_metrics)
    assert not [name for name in list_object_names(bucket) if "partial" in name or "/." in name]
    np.testing.assert_equal(
        load_ensemble([WORK_URI]).members[0].weights, load_system_weights(finished_work_directory, "teacher-l2r-1")
    )


def test_a_copy_is_synchronized_and_reading_does_not_change_a_run(bucket):
    work_directory = gcs.get_local_path(WORK_URI, writing=True)
    (work_directory / "inner").mkdir(parents=True)
    for name in ("kept", "changed", "inner/removed", ".hidden"):
        (work_directory / name).write_text("old")
    gcs.upload_path(work_directory)
    gcs.download_path(copy := gcs.get_local_path(WORK_URI))
    (work_directory / "changed").write_text("new")
    (work_directory / "inner/removed").unlink()
    gcs.upload_path(work_directory)
    (work_directory / "unsent").write_text("new")
    original_inode = (copy / "kept").stat().st_ino
    gcs.download_path(copy)
    contents = {path.name: path.read_text() for path in copy.rglob("*") if path.is_file()}
    assert contents == {"kept": "old", "changed": "new"} and (copy / "kept").stat().st_ino == original_inode
    assert (work_directory / "unsent").exists()


def test_a_second_machine_waits_for_the_lease(bucket, monkeypatch):
    monkeypatch.setattr(lease, "RENEW_SECONDS", 0.2)
    work_directory = gcs.get_local_path(WORK_URI, writing=True)
    lease_acquired = threading.Event()

    def acquire_lease():
        with lease.hold_lease(work_directory):
            lease_acquired.set()

    with (
        lease.hold_lease(work_directory),
        pytest.raises(UserError, match="on this machine"),
        contextlib.ExitStack() as stack,
    ):
        stack.enter_context(lease.hold_lease(work_directory))
    bucket.blob(f"my runs/work/{lease.LEASE_NAME}").upload_from_string("another machine")
    (thread := threading.Thread(target=acquire_lease, daemon=True)).start()
    assert lease.is_held(work_directory) and not lease_acquired.wait(0.5)
    monkeypatch.setattr(lease, "LEASE_TIMEOUT_SECONDS", 0)
    thread.join(30)
    assert lease_acquired.is_set() and not list_object_names(bucket)


def test_a_command_that_loses_the_race_for_the_lease_tries_again(bucket, monkeypatch):
    write_object = lease._Lease._write_object
    errors = [PreconditionFailed("another command was first")]

    def write_or_fail(self, previous_blob):
        if errors:
            raise errors.pop()
        write_object(self, previous_blob)

    monkeypatch.setattr(lease._Lease, "_write_object", write_or_fail)
    with lease.hold_lease(work_directory := gcs.get_local_path(WORK_URI, writing=True)):
        assert not errors and lease.is_held(work_directory)


def test_a_command_that_lost_its_lease_writes_no_more(bucket, monkeypatch):
    with lease.hold_lease(work_directory := gcs.get_local_path(WORK_URI, writing=True)):
        for name in (lease.LEASE_NAME, "other_object"):
            bucket.blob(f"my runs/work/{name}").upload_from_string("another machine")
        monkeypatch.setattr(lease, "RENEW_SECONDS", 0.0)
        with pytest.raises(UserError, match="taken over"):
            gcs.upload_path(work_directory)
    assert len(list_object_names(bucket)) == 2


def test_invalid_uris_are_rejected(bucket, corpus_directory, tmp_path, ekd):
    assert "gs://bucket/none" in ekd(*build_run_arguments("gs://bucket/none", tmp_path), fails=True)
    assert "gs://other/work" in ekd(*build_run_arguments(corpus_directory, "gs://other/work"), fails=True)
    assert "gs://BUCKET/PATH" in ekd("status", "--workdir=gs://bucket/../..", fails=True)


def test_credentials_without_a_project_open_a_bucket(monkeypatch):
    for variable in ("STORAGE_EMULATOR_HOST", "GOOGLE_CLOUD_PROJECT", "GCLOUD_PROJECT"):
        monkeypatch.delenv(variable, raising=False)
    monkeypatch.setattr("google.auth.default", lambda **_: (AnonymousCredentials(), None))
    monkeypatch.setattr("socket.socket.connect", lambda *_: pytest.fail("Opening a bucket must send no request."))
    monkeypatch.setattr(gcs, "_get_client", gcs._get_client.__wrapped__)
    with gcs.open_bucket(gcs.get_local_path(WORK_URI)) as (opened_bucket, object_name):
        assert (opened_bucket.name, object_name) == ("bucket", "my runs/work")
