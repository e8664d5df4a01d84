"""Checksums of a finished stage's files, and their verification."""

import contextlib
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ensemble_kd_jax.pipeline import legacy_outputs
from ensemble_kd_jax.pipeline.stage import (
    MANIFEST_NAME,
    METRICS_NAME,
    PARTIAL_DIRECTORY,
    Stage,
    format_rebuild_advice,
    read_manifest,
)
from ensemble_kd_jax.runtime.progress import logger
from ensemble_kd_jax.storage import gcs
from ensemble_kd_jax.storage.files import (
    Checksums,
    CorruptFileError,
    compute_checksums,
    list_files,
    report_malformed,
    verify_checksums,
    verify_sizes,
    write_bytes,
)

_verified_legacy_states: set[frozenset[tuple[Path, int, int, int]]] = set()


def compute_output_checksums(directory: Path) -> Checksums:
    """Compute the checksums of a stage's files, except the manifest, resumption state and TensorBoard events."""
    excluded_paths = {directory / MANIFEST_NAME, *directory.glob("events.out.tfevents.*")}
    paths = (path for path in list_files(directory) if not path.is_relative_to(directory / PARTIAL_DIRECTORY))
    return compute_checksums(directory, [path for path in paths if path not in excluded_paths])


def verify_stages(stages: Iterable[Stage], work_directory: Path) -> None:
    """Raise `CorruptFileError`, with rebuild instructions, for the first finished stage that is corrupt."""
    for stage in stages:
        if stage.is_done(work_directory):
            verify_stage(stage.get_directory(work_directory))


def verify_stage(directory: Path, *, sizes_only: bool = False) -> None:
    """Verify the finished stage in `directory`. With `sizes_only`, only records are read."""

    def verify_files() -> None:
        manifest = read_manifest(directory)
        with report_malformed(directory / MANIFEST_NAME):
            if "checksums" in manifest:
                _verify_checksums(directory, manifest["checksums"], sizes_only=sizes_only)
            else:
                _verify_legacy_outputs(directory, manifest, sizes_only=sizes_only)
        if not sizes_only and _has_invalid_lines(directory / METRICS_NAME):
            raise CorruptFileError(directory / METRICS_NAME, "is truncated or corrupt")

    try:
        gcs.read_verified(verify_files)
    except CorruptFileError as error:
        advice = format_rebuild_advice(directory)
        if Path(error.path).name == METRICS_NAME:
            advice = "Remove that file and rerun. The model is kept, and the report omits its learning curve."
        raise CorruptFileError(error.path, error.reason, advice) from error


def _verify_legacy_outputs(directory: Path, manifest: dict[str, Any], *, sizes_only: bool) -> None:
    """The check reads whole files, so it is repeated only after one of them changes."""
    statuses = ((path, path.stat()) for path in list_files(directory))
    state = frozenset((path, status.st_size, status.st_mtime_ns, status.st_ctime_ns) for path, status in statuses)
    if state not in _verified_legacy_states:
        legacy_outputs.verify_outputs(directory, manifest, sizes_only=sizes_only)
        if not sizes_only:
            _verified_legacy_states.add(state)


def _verify_checksums(directory: Path, checksums: dict[str, Any], *, sizes_only: bool) -> None:
    verify = verify_sizes if sizes_only else verify_checksums
    verify(directory, {name: expected for name, expected in checksums.items() if name != METRICS_NAME})
    # The metrics are verified last, since their advice assumes an intact model.
    if METRICS_NAME in checksums and (directory / METRICS_NAME).exists():
        verify(directory, {METRICS_NAME: checksums[METRICS_NAME]})


def invalidate_dependents(stages: Iterable[Stage], work_directory: Path) -> None:
    """Mark as unfinished each of the topologically sorted `stages` that has an unfinished invalidating input."""
    for stage in stages:
        is_stale = not all(input_stage.is_done(work_directory) for input_stage in stage.invalidating_inputs)
        if is_stale and stage.is_done(work_directory):
            logger.info(f"{stage.name}: will run again, because one of its inputs is being rebuilt.")
            manifest_path = stage.get_directory(work_directory) / MANIFEST_NAME
            manifest_path.unlink(missing_ok=True)
            gcs.upload_path(manifest_path)


def truncate_invalid_metrics(directory: Path) -> None:
    """Truncate an unfinished stage's metrics at their first invalid line, so that training can append to them."""
    path = directory / METRICS_NAME
    if _has_invalid_lines(path):
        write_bytes(path, path.read_bytes()[: _count_valid_bytes(path)])


def _has_invalid_lines(path: Path) -> bool:
    return path.exists() and _count_valid_bytes(path) != path.stat().st_size


def _count_valid_bytes(path: Path) -> int:
    """Return the length of the complete events at the start of a metrics file."""
    byte_count = 0
    with path.open("rb") as lines, contextlib.suppress(TypeError, ValueError):
        for line in lines:
            if not line.endswith(b"\n") or "event" not in json.loads(line):
                break
            byte_count += len(line)
    return byte_count
