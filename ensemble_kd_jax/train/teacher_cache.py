"""Runs an objective's teachers once for each row of the corpus, and not again in each epoch.

That takes a quarter off a WEL step on a CPU. An accelerator runs them inside the step.
"""

import contextlib
import functools
import itertools
import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any

import jax
import numpy as np
from jax import Array

from ensemble_kd_jax.data.batching import Batch, BatchLoader
from ensemble_kd_jax.objectives.base import Objective
from ensemble_kd_jax.runtime.backend import Backend, replicate_lazily
from ensemble_kd_jax.runtime.compilation import JitFunction
from ensemble_kd_jax.storage.removal import is_on_drive

MAX_CACHE_BYTES = 8 << 30


@contextlib.contextmanager
def open_batch_loader(
    batches: BatchLoader, objective: Objective, loss_inputs: Any, backend: Backend, *, step_count: int, directory: Path
) -> Iterator[Callable[[int], Batch]]:
    """Yield a function from a step to its batch, which on CPU cores comes with its teachers' states.

    If `step_count` covers several epochs, the states are kept in a temporary file in `directory`, up to
    MAX_CACHE_BYTES or a quarter of the free disk space.
    """
    if not backend.has_core_workers:
        yield batches.__getitem__
        return
    if is_on_drive(directory):  # The cache would count against the quota.
        directory = Path(tempfile.gettempdir())
    is_reused = step_count > 1.5 * batches.steps_per_epoch
    max_bytes = min(MAX_CACHE_BYTES, shutil.disk_usage(directory).free // 4) if is_reused else 0
    with tempfile.TemporaryFile(dir=directory) as file:
        yield TeacherStateCache(batches, objective, loss_inputs, backend, file=file, max_bytes=max_bytes).load_batch


class TeacherStateCache:
    """A row's states are the same whether they were cached or not, so a resumed training run starts with none."""

    def __init__(
        self,
        batches: BatchLoader,
        objective: Objective,
        loss_inputs: Any,
        backend: Backend,
        *,
        file: IO[bytes],
        max_bytes: int,
    ) -> None:
        self._batches = batches
        self._objective = objective
        self._loss_inputs = loss_inputs
        self._get_device_inputs = replicate_lazily(loss_inputs)
        self._backend = backend
        self._batch_tokens = backend.get_micro_batch_tokens(objective.network_config.architecture, objective.compute)
        self._file: Any = file
        self._max_bytes = max_bytes
        self._used_bytes = 0
        self._offsets: dict[tuple[int, int], int] = {}  # By bucket and row.
        self._record_dtypes: dict[int, np.dtype] = {}  # By bucket: the arrays of one row's states.

    def load_batch(self, step: int) -> Batch:
        batch = self._batches[step]
        bucket, rows = self._batches.get_rows(step)
        if bucket not in self._record_dtypes:
            shapes = jax.eval_shape(self._objective.compute_cacheable_states, self._loss_inputs, batch)
            self._record_dtypes[bucket] = np.dtype([("", x.dtype, x.shape[1:]) for x in shapes])
        if not (names := self._record_dtypes[bucket].names):
            return batch
        # An augmented row differs in each epoch.
        is_augmented = np.zeros(len(rows), bool) if batch.is_augmented is None else batch.is_augmented
        missing = [index for index, row in enumerate(rows) if is_augmented[index] or (bucket, row) not in self._offsets]
        row_count = min(len(rows), max(1, self._batch_tokens // batch.labels.shape[1]))
        jobs = [
            (indices, self._backend.submit(self._run_teachers, batch, indices, row_count))
            for indices in itertools.batched(missing, row_count)
        ]
        records = np.empty(len(rows), self._record_dtypes[bucket])
        record_bytes = records.view(np.uint8).reshape(len(rows), -1)
        for index in set(range(len(rows))) - set(missing):
            self._file.seek(self._offsets[bucket, rows[index]])
            self._file.readinto(record_bytes[index])
        for indices, job in jobs:
            for name, states in zip(names, job.result(), strict=True):
                records[name][list(indices)] = states[: len(indices)]
        cacheable = [index for index in missing if not is_augmented[index]]
        for index in cacheable[: (self._max_bytes - self._used_bytes) // records.itemsize]:
            self._offsets[bucket, rows[index]] = self._file.seek(self._used_bytes)
            self._used_bytes += self._file.write(record_bytes[index])
        return batch._replace(frozen_states=tuple(records[name] for name in names))

    def _run_teachers(self, device: Any, batch: Batch, indices: Sequence[int], row_count: int) -> list[np.ndarray]:
        rows = jax.tree.map(lambda x: x[np.resize(indices, row_count)], batch)
        return list(map(np.asarray, _compute_states(self._objective, self._get_device_inputs(device), rows)))


@functools.partial(JitFunction, static_argnums=0)
def _compute_states(objective: Objective, loss_inputs: Any, batch: Batch) -> tuple[Array, ...]:
    return objective.compute_cacheable_states(loss_inputs, batch)
