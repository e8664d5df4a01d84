"""Translates with a pretrained teacher in a child process, which releases all of its memory when it ends."""

import contextlib
import dataclasses
import functools
import os
import queue
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

from ensemble_kd_jax.config.decoding import DecodeConfig
from ensemble_kd_jax.config.fields import get_hashed_values
from ensemble_kd_jax.decode.hypothesis import Hypothesis
from ensemble_kd_jax.decode.translator import join_nbest_lists
from ensemble_kd_jax.errors import UserError
from ensemble_kd_jax.pretrained import worker
from ensemble_kd_jax.pretrained.files import require_transformers
from ensemble_kd_jax.runtime import cancellation
from ensemble_kd_jax.runtime.cpu.cores import count_cores
from ensemble_kd_jax.runtime.progress import logger
from ensemble_kd_jax.storage.files import compute_digest

POLL_SECONDS = 0.2
WORKER_CODE = f"import {worker.__name__} as worker; worker.serve_requests()"


class _Worker:
    """The parent's end of a worker process. `precision` is the value of `decode.precision`."""

    def __init__(self, teacher: worker.TeacherSettings, precision: str, *, download_weights: bool) -> None:
        require_transformers()
        self.teacher = teacher
        self.requested_precision = precision
        self._replies: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._process: Any = subprocess.Popen(
            [sys.executable, "-P", "-c", WORKER_CODE],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
            start_new_session=True,  # Only the parent handles Ctrl-C.
        )
        self._error: BaseException | None = None
        worker.read_messages(self._process.stdout, self._replies, lambda: self._replies.put(("closed", None)))
        request = {
            "teacher": teacher,
            "precision": precision,
            "core_count": count_cores(),
            "download_weights": download_weights,
        }
        self.precision = self.send_request(request, lambda _: None)

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        with contextlib.suppress(BrokenPipeError):
            self._process.stdin.close()

    def send_request(self, request: object, on_progress: Callable[[int], None]) -> Any:
        """Return the worker's result for `request`. An error ends the worker, and later requests raise it too."""
        if self._error:
            raise self._error
        try:
            return self._exchange_messages(request, on_progress)
        except BaseException as error:
            self._error = error
            self.close()
            raise

    def _exchange_messages(self, request: object, on_progress: Callable[[int], None]) -> Any:
        with contextlib.suppress(BrokenPipeError):  # The "closed" reply reports it.
            worker.write_message(self._process.stdin, request)
        subject = f"teachers.pretrained: {self.teacher.files.name}"
        while True:
            cancellation.raise_if_cancelled()
            try:
                kind, value = self._replies.get(timeout=POLL_SECONDS)
            except queue.Empty:
                continue
            match kind:
                case "result":
                    return value
                case "progress":
                    on_progress(value)
                case "user_error":
                    raise UserError(f"{subject} {value}")
                case "error":
                    raise RuntimeError(f"{subject} failed in its process:\n{value}")
                case "closed":
                    status = self._process.wait()
                    cancellation.raise_if_cancelled()  # Slurm signals every process of a job.
                    raise UserError(
                        f"{subject} lost its process (exit status {status}), possibly for lack of memory. "
                        "The same command resumes from the finished shards."
                    )


_keeps_workers = threading.Event()
_idle_workers: list[_Worker] = []  # At most one, so that two models never share the memory.


@contextlib.contextmanager
def reuse_workers() -> Iterator[None]:
    """Keep a model loaded between the block's consecutive translators for it."""
    _keeps_workers.set()
    try:
        yield
    finally:
        _keeps_workers.clear()
        while _idle_workers:
            _idle_workers.pop().close()


class PretrainedTranslator:
    """A `ShardTranslator` and a context manager. Without `download_weights`, `precision` is None if uncached."""

    def __init__(
        self,
        teacher: worker.TeacherSettings,
        decode_config: DecodeConfig,
        nbest_size: int = 1,
        *,
        download_weights: bool = True,
    ) -> None:
        self.decode_config = decode_config
        self.nbest_size = nbest_size
        self._teacher = teacher
        self._download_weights = download_weights

    @functools.cached_property
    def fingerprint(self) -> str:
        teacher = dataclasses.asdict(self._teacher) | {"files": get_hashed_values(self._teacher.files)}
        return compute_digest([teacher, get_hashed_values(self.decode_config), self.nbest_size])

    def __enter__(self) -> Self:
        precision = self.decode_config.precision
        idle_worker = _idle_workers.pop() if _idle_workers else None
        if idle_worker and (idle_worker.teacher, idle_worker.requested_precision) != (self._teacher, precision):
            idle_worker.close()
            idle_worker = None
        self._worker = idle_worker or _Worker(self._teacher, precision, download_weights=self._download_weights)
        self.precision = self._worker.precision
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        if _keeps_workers.is_set() and self.precision and not error_type:
            _idle_workers.append(self._worker)
        else:
            self._worker.close()

    def generate_nbest(
        self, lines: Sequence[str], first_line_number: int = 1, on_progress: Callable[[int], None] = lambda _: None
    ) -> list[list[Hypothesis]]:
        """As `Translator.generate_nbest`. A line whose output reaches the length limit is empty, never truncated."""
        on_progress(0)
        line_parts = self._worker.send_request((list(lines), self.decode_config), on_progress)
        if line_numbers := [number for number, parts in enumerate(line_parts, first_line_number) if not all(parts)]:
            logger.info(
                f"{self._teacher.files.name} wrote no EOS token within the length limit on {len(line_numbers):,} "
                f"of {len(lines):,} lines, first on line {line_numbers[0]:,}. Their translations are empty."
            )
        length_penalty = self.decode_config.length_penalty
        return [
            join_nbest_lists(parts if all(parts) else [], self.nbest_size, length_penalty)[: self.nbest_size]
            for parts in line_parts
        ]
