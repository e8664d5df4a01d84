"""Mutual exclusion for a work directory on gs://. A bucket has no locks, so the holder renews a lease object."""

import contextlib
import socket
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock

from ensemble_kd_jax.errors import UserError
from ensemble_kd_jax.runtime import cancellation
from ensemble_kd_jax.runtime.progress import logger
from ensemble_kd_jax.storage import gcs
from ensemble_kd_jax.storage.files import compute_digest

LEASE_NAME = ".lease"
RENEW_SECONDS = 20
LEASE_TIMEOUT_SECONDS = 180


def is_held(work_directory: Path) -> bool:
    with gcs.open_bucket(work_directory / LEASE_NAME) as (bucket, object_name):
        return _is_unexpired(bucket.get_blob(object_name))


def _is_unexpired(blob: Any) -> bool:
    return bool(blob) and time.time() - blob.updated.timestamp() < LEASE_TIMEOUT_SECONDS


@contextlib.contextmanager
def hold_lease(work_directory: Path) -> Iterator[None]:
    """Wait for the lease, and renew it during the block.

    The lease of a killed command passes at once to the next command with the same host and local copy.
    """
    work_directory.mkdir(parents=True, exist_ok=True)
    try:
        lock = filelock.FileLock(work_directory / ".lock").acquire(blocking=False)
    except filelock.Timeout:
        raise UserError(f"Another command on this machine is running in {gcs.format_uri(work_directory)}.") from None
    with lock, gcs.open_bucket(work_directory / LEASE_NAME) as (bucket, object_name):
        lease = _Lease(bucket, object_name, work_directory)
        stop_event = threading.Event()

        def renew_periodically() -> None:
            while not stop_event.wait(RENEW_SECONDS):
                with contextlib.suppress(Exception):  # The next upload retries the renewal, and raises if it fails.
                    lease.renew_if_due()

        lease.acquire()
        gcs.lease_checks[work_directory] = lease.renew_if_due
        renewal_thread = threading.Thread(target=renew_periodically, daemon=True)
        renewal_thread.start()
        try:
            yield
        finally:
            stop_event.set()
            renewal_thread.join()
            del gcs.lease_checks[work_directory]
            with contextlib.suppress(Exception):  # An unreleased lease expires.
                lease.release()


class _Lease:
    """The lease object. Every write has the generation that was last read as its precondition."""

    def __init__(self, bucket: Any, object_name: str, work_directory: Path) -> None:
        self._bucket = bucket
        self._object_name = object_name
        self._uri = gcs.format_uri(work_directory)
        self._holder_id = compute_digest([socket.gethostname(), str(work_directory)])
        self._renewed_at = 0.0
        self._lock = threading.Lock()

    def acquire(self) -> None:
        from google.api_core.exceptions import PreconditionFailed

        while True:
            with contextlib.suppress(PreconditionFailed):  # Another waiting command was first.
                self._write_object(self._wait_until_available())
                return

    def _wait_until_available(self) -> Any:
        """Return the lease object, if there is one, once no other command holds it."""
        is_logged = False
        while _is_unexpired(blob := self._bucket.get_blob(self._object_name)) and not self._is_holder(blob):
            if not is_logged:
                logger.info(
                    f"Waiting for another command in {self._uri}, or {LEASE_TIMEOUT_SECONDS} s if it was killed."
                )
            is_logged = True
            cancellation.requested.wait(RENEW_SECONDS / 4)
            cancellation.raise_if_cancelled()
        return blob

    def renew_if_due(self) -> None:
        with self._lock:
            if time.time() - self._renewed_at >= RENEW_SECONDS:
                blob = self._bucket.get_blob(self._object_name)
                if not self._is_holder(blob):
                    raise UserError(f"Another command has taken over {self._uri}.")
                self._write_object(blob)

    def release(self) -> None:
        blob = self._bucket.get_blob(self._object_name)
        if self._is_holder(blob):
            blob.delete(if_generation_match=blob.generation)

    def _is_holder(self, blob: Any) -> bool:
        return bool(blob) and (blob.metadata or {}).get("holder") == self._holder_id

    def _write_object(self, previous_blob: Any) -> None:
        started_at = time.time()
        blob = self._bucket.blob(self._object_name)
        blob.metadata = {"holder": self._holder_id}
        blob.upload_from_string("", if_generation_match=previous_blob.generation if previous_blob else 0)
        self._renewed_at = started_at
