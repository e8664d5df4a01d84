"""Opening a work directory, its plan, and the status of its stages."""

import contextlib
import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

import filelock

from ensemble_kd_jax.config.fields import DEFAULTS_VERSION
from ensemble_kd_jax.errors import UserError
from ensemble_kd_jax.pipeline import integrity, lease
from ensemble_kd_jax.pipeline.stage import (
    MANIFEST_NAME,
    METRICS_NAME,
    RESULTS_KEY,
    Stage,
    get_stage_directory,
    read_manifest,
    sort_topologically,
)
from ensemble_kd_jax.runtime import distributed
from ensemble_kd_jax.storage import gcs
from ensemble_kd_jax.storage.files import (
    CorruptFileError,
    get_directory_size,
    read_record,
    report_malformed,
    write_record,
)

PLAN_NAME = "plan.json"
DEFAULTS_NAME = "defaults.json"
REPORT_NAMES = ("report.json", "report.html")


class StageStatus(NamedTuple):
    key: str
    state: Literal[
        "done", "corrupt", "running", "interrupted", "to do", "queued", "failed"
    ]  # The last two are Slurm's.
    seconds: float | None = None
    step: int | None = None
    bytes: int | None = None
    note: str = ""


def create_lock(directory: Path) -> filelock.BaseFileLock:
    """Create an operating system lock on `directory`, which is released if the process is killed."""
    return filelock.FileLock(directory / ".lock")


@contextlib.contextmanager
def open_work_directory(location: str | os.PathLike[str], target_stages: Sequence[Stage]) -> Iterator[Path]:
    """Yield the local path of the work directory at `location`, for running `target_stages`.

    For a gs:// URI, the leader holds its lease and downloads the required stages into a local copy.
    """
    work_directory = gcs.get_local_path(location, writing=True)
    stages = sort_topologically(target_stages)

    def acquire_copy() -> None:
        exit_stack.enter_context(lease.hold_lease(work_directory))
        gcs.download_path(work_directory, recursive=False, name_filter=(PLAN_NAME, *REPORT_NAMES).__contains__)
        for stage in stages:
            gcs.download_path(stage.get_directory(work_directory))

    with contextlib.ExitStack() as exit_stack:
        if gcs.get_object_location(work_directory):
            distributed.run_on_leader(acquire_copy)
        distributed.run_on_leader(lambda: integrity.invalidate_dependents(stages, work_directory))
        yield work_directory


def fetch_work_directory(location: str | os.PathLike[str], required_stages: Sequence[Stage] = ()) -> Path:
    """Return the local path of the work directory at `location`, for reading, with `required_stages` verified.

    For a gs:// URI, only the records and the files of `required_stages` are downloaded.
    """
    work_directory = gcs.get_local_path(location)
    gcs.download_path(work_directory, name_filter=(PLAN_NAME, MANIFEST_NAME, METRICS_NAME).__contains__)
    for stage in required_stages:
        gcs.download_path(stage.get_directory(work_directory))
    integrity.verify_stages(required_stages, work_directory)
    return work_directory


def write_plan(
    work_directory: Path, target_stages: Sequence[Stage], final_stage: Stage, config: dict[str, Any], recipe_name: str
) -> None:
    """Record a run's config and stage keys. Raise `UserError` rather than overwrite another program's files."""
    plan_path = work_directory / PLAN_NAME
    if plan_path.exists():
        try:
            read_record(plan_path)  # Rejects a newer format, and another program's file.
        except CorruptFileError:
            if not (work_directory / "stages").is_dir():
                raise
    else:
        if (work_directory / DEFAULTS_NAME).exists():
            read_record(work_directory / DEFAULTS_NAME)  # Rejects another program's file.
        for path in (work_directory / name for name in REPORT_NAMES):
            if path.exists():
                raise UserError(f"{path} is not from a run, and a run would overwrite it. Use another work directory.")
    work_directory.mkdir(parents=True, exist_ok=True)
    if not _has_runs(work_directory):
        write_record(work_directory / DEFAULTS_NAME, {"defaults_version": config["defaults_version"]})
        gcs.upload_path(work_directory / DEFAULTS_NAME)
    keys = [stage.key for stage in sort_topologically(target_stages)]
    write_record(plan_path, {"recipe": recipe_name, "config": config, "stages": keys, "final": final_stage.key})
    gcs.upload_path(plan_path)


def read_defaults_version(location: str | os.PathLike[str] | None) -> int:
    """Return the version of the defaults that the work directory at `location` was created with, or the latest."""
    if location is None:
        return DEFAULTS_VERSION
    work_directory = gcs.fetch_path(location, (PLAN_NAME, DEFAULTS_NAME).__contains__)
    if not _has_runs(work_directory):
        return DEFAULTS_VERSION
    if not (path := work_directory / DEFAULTS_NAME).exists():
        return 1
    advice = f'Restore it, or replace it with {{"format": 1, "defaults_version": N}} for the N in {PLAN_NAME}.'
    with report_malformed(path, advice):
        return int(read_record(path, advice)["defaults_version"])


def _has_runs(work_directory: Path) -> bool:
    return (work_directory / PLAN_NAME).exists() or any(work_directory.glob("stages/*/[!.]*"))


def read_planned_keys(work_directory: Path) -> list[str]:
    """Return the stage keys of the latest run in `work_directory`."""
    plan_path = work_directory / PLAN_NAME
    if not plan_path.is_file():
        raise UserError(f"{gcs.format_uri(work_directory)} is not a work directory: no run has started there.")
    with report_malformed(plan_path):
        return list(read_record(plan_path)["stages"])


def read_statuses(work_directory: Path, keys: Sequence[str]) -> Iterator[StageStatus]:
    is_remote = bool(gcs.get_object_location(work_directory))
    is_leased = is_remote and lease.is_held(work_directory)
    for key in keys:
        directory = get_stage_directory(work_directory, key)
        if (directory / MANIFEST_NAME).exists():
            yield _get_finished_status(directory, is_remote=is_remote)
        elif directory.exists():
            event = _read_last_event(directory)
            is_running = is_leased if is_remote else _is_locked(directory)
            yield StageStatus(key, "running" if is_running else "interrupted", event.get("seconds"), event.get("step"))
        else:
            yield StageStatus(key, "to do")


def _get_finished_status(directory: Path, *, is_remote: bool) -> StageStatus:
    """Verify only file sizes, for speed. The local copy of a remote stage has only its records."""
    try:
        if not is_remote:
            integrity.verify_stage(directory, sizes_only=True)
        results = read_manifest(directory)[RESULTS_KEY]
        byte_count = None if is_remote else get_directory_size(directory)
        return StageStatus(directory.name, "done", results["seconds"], step=results.get("steps"), bytes=byte_count)
    except CorruptFileError as error:
        return StageStatus(directory.name, "corrupt", note=str(error))


def _is_locked(directory: Path) -> bool:
    try:
        with create_lock(directory).acquire(blocking=False):
            return False
    except filelock.Timeout:
        return True


def _read_last_event(directory: Path) -> dict[str, Any]:
    """Return the last complete line of the stage's metrics, or an empty dictionary if it is missing or invalid."""
    with contextlib.suppress(FileNotFoundError, IndexError, TypeError, ValueError):
        return dict(json.loads((directory / METRICS_NAME).read_bytes().split(b"\n")[-2]))
    return {}
