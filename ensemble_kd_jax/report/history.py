"""Keeps the report of each run of a work directory, and shows how those runs differ."""

import contextlib
import dataclasses
import shlex
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ensemble_kd_jax.config import loading
from ensemble_kd_jax.config.fields import get_default
from ensemble_kd_jax.config.schema import Config
from ensemble_kd_jax.pipeline.stage import Stage, sort_topologically
from ensemble_kd_jax.pipeline.work_directory import PLAN_NAME
from ensemble_kd_jax.report.score_table import format_table
from ensemble_kd_jax.runtime.progress import logger
from ensemble_kd_jax.storage import gcs
from ensemble_kd_jax.storage.files import (
    CorruptFileError,
    compute_digest,
    read_record,
    report_malformed,
    write_bytes,
    write_record,
)

HISTORY_DIRECTORY = "reports"
_ID_LENGTH = 8
# The keys that say where a run executes. The recipe is not a setting either, as it has its own column.
_IGNORED_KEYS = ("pod.", "slurm.", "recipe")


class RunSummary(NamedTuple):
    finished: float  # In seconds since the epoch.
    run_id: str
    is_current: bool  # Whether report.json is this run's.
    cells: dict[str, str]  # By column heading.
    settings: dict[str, Any] | None  # By dotted key. None if the run's config was not stored.


def store_report(work_directory: Path, report: dict[str, Any], page: str, config: Config) -> None:
    """Add a finished run's report to the history. A repeated run replaces its own entry, and keeps its time."""
    path = _fetch_entry_path(work_directory, report)
    finished = time.time()
    with contextlib.suppress(FileNotFoundError, CorruptFileError):
        finished = read_record(path)["finished"]
    _write_entry(path, report | {"config": dataclasses.asdict(config), "finished": finished}, page.encode())


def store_current_report(work_directory: Path) -> None:
    """Add report.json to the history if it is missing there. Call this before a new run replaces the plan."""
    if entry := _read_current_entry(work_directory):
        path = _fetch_entry_path(work_directory, entry)
        page_path = work_directory / "report.html"
        if not path.exists():
            _write_entry(path, entry, page_path.read_bytes() if page_path.is_file() else None)


def log_additional_training(
    work_directory: Path, config: Config, recipe_name: str, target_stages: Sequence[Stage]
) -> None:
    """Log the models to train that the previous command had not planned, and the cause, such as an omitted flag.

    Call this before a new run replaces the plan.
    """
    path = work_directory / PLAN_NAME
    with contextlib.suppress(FileNotFoundError, NotADirectoryError, CorruptFileError), report_malformed(path):
        plan = read_record(path)
        names = [
            stage.name
            for stage in sort_topologically(target_stages)
            if stage.runs_on == "mesh" and stage.key not in plan["stages"] and not stage.is_done(work_directory)
        ]
        if not names:
            return
        previous = {"recipe": plan.get("recipe", plan["config"]["recipe"])} | _flatten_config(plan["config"])
        current = {"recipe": recipe_name} | _flatten_config(dataclasses.asdict(config))
        changes = [
            f"{_format_setting(key, value)} (was {shlex.quote(str(previous[key]))})"
            for key, value in current.items()
            if value != previous[key]
        ]
        cause = ", ".join(changes) or "other input files or a changed custom recipe"
        logger.info(
            f"Unlike the previous command in this work directory, this one has {cause}. "
            f"It trains {', '.join(names)}. Earlier models and checkpoints are kept."
        )


def _format_setting(key: str, value: Any) -> str:
    return f"{key}={shlex.quote(str(value))}"


def _compute_run_id(report: dict[str, Any]) -> str:
    """Runs are the same if their recipe, student and stages are."""
    student = report.get("student", report["final"])
    return compute_digest([report["recipe"], student, sorted(report["time"]["stages"])])[:_ID_LENGTH]


def _fetch_entry_path(work_directory: Path, report: dict[str, Any]) -> Path:
    path = work_directory / HISTORY_DIRECTORY / f"{_compute_run_id(report)}.json"
    gcs.download_path(path)
    return path


def _write_entry(path: Path, entry: dict[str, Any], page: bytes | None) -> None:
    path.parent.mkdir(exist_ok=True)
    if page is not None:
        write_bytes(path.with_suffix(".html"), page)
        gcs.upload_path(path.with_suffix(".html"))
    write_record(path, entry)
    gcs.upload_path(path)


def _read_current_entry(work_directory: Path) -> dict[str, Any] | None:
    """Return report.json as an entry of the history, or None if it is missing or corrupt, which a run repairs."""
    path = work_directory / "report.json"
    with contextlib.suppress(FileNotFoundError, NotADirectoryError, CorruptFileError), report_malformed(path):
        entry = read_record(path)
        _compute_run_id(entry)  # Checks that this is a run's report.
        entry |= {"config": None, "finished": path.stat().st_mtime}
        with contextlib.suppress(FileNotFoundError, CorruptFileError):
            plan = read_record(work_directory / PLAN_NAME)
            if set(plan["stages"]) == set(entry["time"]["stages"]):  # Otherwise a later run has replaced the plan.
                entry["config"] = plan["config"]
        return entry
    return None


def read_history(work_directory: Path) -> list[RunSummary]:
    """Return the finished runs, oldest first. Nothing is written, except to the local copy of a gs:// directory."""
    directory = work_directory / HISTORY_DIRECTORY
    report_path = work_directory / "report.json"
    gcs.download_path(work_directory, recursive=False, name_filter=(PLAN_NAME, report_path.name).__contains__)
    gcs.download_path(directory, name_filter=lambda name: name.endswith(".json"))
    current_entry = _read_current_entry(work_directory)
    current_id = _compute_run_id(current_entry) if current_entry else None
    runs = {}
    for path in [report_path, *directory.glob(f"{'[0-9a-f]' * _ID_LENGTH}.json")]:
        try:
            with report_malformed(path):
                if entry := current_entry if path == report_path else read_record(path):
                    run_id = _compute_run_id(entry)
                    cells = dict(_format_cells(entry))
                    settings = _flatten_config(entry["config"]) if entry["config"] else None
                    runs[run_id] = RunSummary(float(entry["finished"]), run_id, run_id == current_id, cells, settings)
        except CorruptFileError as error:
            logger.info(f"A run is not listed: {gcs.format_uri(path)} {error.reason}.")
    return sorted(runs.values())


def _format_cells(entry: dict[str, Any]) -> Iterator[tuple[str, str]]:
    yield "finished", time.strftime("%Y-%m-%d %H:%M", time.localtime(entry["finished"]))
    yield "recipe", str(entry["recipe"])
    yield "final model", str(entry["final"])
    system = entry["systems"][entry["final"]]
    split = entry["verdict"]["split"]
    yield "valid BLEU", f"{system['valid']['bleu']:.2f}"
    yield f"{split} BLEU", f"{system[split]['bleu']:.2f}"
    yield f"{split} chrF", f"{system[split]['chrf']:.2f}"
    if "metric" in entry:
        yield f"{split} {entry['metric']['name']}", f"{system[split]['metric']:.4f}"


def _flatten_config(config: dict[str, Any]) -> dict[str, Any]:
    """Return the settings that can change a result. A key that is newer than `config` has its default of that time."""
    defaults_version = config.get("defaults_version", 1)
    settings = {}
    for key, field in loading.iterate_fields(Config):
        section, _, name = key.rpartition(".")
        if not (field.metadata["operational"] or key.startswith(_IGNORED_KEYS)):
            values = config.get(section, {}) if section else config
            settings[key] = values.get(name, get_default(field, defaults_version))
    return settings | {"defaults_version": defaults_version}


def format_history(runs: Sequence[RunSummary]) -> str:
    """Return a table with a row for each of `runs`: its final model's scores, and the settings that differ."""
    known_settings = [run.settings for run in runs if run.settings]
    first_settings = next(iter(known_settings), {})
    keys = [key for key, value in first_settings.items() if any(other[key] != value for other in known_settings)]
    headings = list(dict.fromkeys(heading for run in runs for heading in run.cells))
    rows = [["run", *headings, "settings that differ" if len(runs) > 1 else ""]]
    for run in runs:
        settings = "(not stored)"
        if run.settings:
            settings = " ".join(_format_setting(key, run.settings[key]) for key in keys)
        label = f"{run.run_id}*" if run.is_current else run.run_id
        rows.append([label, *(run.cells.get(heading, "") for heading in headings), settings])
    return f"{format_table(rows)}\nA run's page is {HISTORY_DIRECTORY}/RUN.html. The one marked * is report.html."
