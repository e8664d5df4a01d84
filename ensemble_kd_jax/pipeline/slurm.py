"""Runs stages as Slurm jobs, through submitit.

Slurm holds all the state: a job's name identifies its stage and its work directory.
"""

import functools
import re
import shlex
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from ensemble_kd_jax.config.cluster import SlurmConfig
from ensemble_kd_jax.errors import UserError, format_user_error
from ensemble_kd_jax.pipeline import integrity, runner
from ensemble_kd_jax.pipeline.stage import Stage, find_pending_inputs, sort_topologically
from ensemble_kd_jax.pipeline.work_directory import StageStatus
from ensemble_kd_jax.runtime import cancellation
from ensemble_kd_jax.runtime.progress import logger
from ensemble_kd_jax.storage.files import compute_digest, refresh_directory

LOG_DIRECTORY = "slurm"
POLL_SECONDS = 10
MAX_ATTEMPTS = 6
_ARRAY_SUFFIX = ".shards"  # Appended to a stage's key in the name of its job array.
_ERROR_PREFIX = "ekd: "
PlanBuilder = Callable[[], Sequence[Stage]]  # Rebuilds the target stages in a job, since they may hold entire models.


class Job(NamedTuple):
    id: str
    state: str


def list_jobs(work_directory: Path) -> dict[str, Job]:
    """Return the queued jobs of `work_directory` by name. An array is pending only if all its tasks are."""
    if not ((work_directory / LOG_DIRECTORY).is_dir() and shutil.which("squeue")):
        return {}
    suffix = _get_job_suffix(work_directory)
    jobs: dict[str, Job] = {}
    for line in _run_command("squeue", "--noheader", "--all", "--me", "--format=%F %T %j").splitlines():
        job_id, state, full_name = line.split(" ", 2)
        name = full_name.removesuffix(suffix)
        if name != full_name and (name not in jobs or jobs[name].state == "PENDING" or state != "PENDING"):
            jobs[name] = Job(job_id, state)
    return jobs


def add_job_states(statuses: Iterable[StageStatus], work_directory: Path) -> Iterator[StageStatus]:
    """Yield `statuses`, updated from Slurm's queue and the jobs' logs."""
    jobs = list_jobs(work_directory)
    for status in statuses:
        job = jobs.get(status.key + _ARRAY_SUFFIX) or jobs.get(status.key)
        if job and status.state != "done":
            yield status._replace(state="queued" if job.state == "PENDING" else "running", note=f"job {job.id}")
        elif status.state in ("interrupted", "to do") and (log_path := _find_latest_log(work_directory, status.key)):
            yield status._replace(state="failed", note=str(log_path))
        else:
            yield status


def run_on_slurm(
    build_plan: PlanBuilder,
    target_stages: Sequence[Stage],
    write_report: Callable[[], object],
    work_directory: Path,
    slurm_config: SlurmConfig,
) -> None:
    """Submit the stages that are neither done nor queued, and wait until all are done.

    Args:
        build_plan: Returns `target_stages` inside a job.
        target_stages: The stages to run, with their transitive inputs.
        write_report: Runs as the last job, so that the run completes even if this process exits.
        work_directory: A directory on a disk that all nodes share.
        slurm_config: The partitions and the resources of a job.
    """
    stages = sort_topologically(target_stages)
    integrity.verify_stages(stages, work_directory)
    if all(stage.is_done(work_directory) for stage in stages):
        return
    if not all(option.startswith("--") for option in shlex.split(slurm_config.options)):
        raise UserError(
            f"slurm.options takes long options, as in '--account=mt --exclusive', not {slurm_config.options!r}."
        )
    if not shutil.which("sbatch"):
        raise UserError("slurm.partition is set, but this machine has no sbatch command.")
    jobs = _list_active_jobs(work_directory)
    pending_stages = [stage for stage in stages if not _is_done(stage, work_directory)]
    submitter = _Submitter(build_plan, work_directory, slurm_config)
    job_ids = submitter.submit_stages(pending_stages, jobs)
    report_job_name = f"report-{compute_digest([stage.key for stage in target_stages])[:12]}"
    if report_job_name not in jobs:
        task = functools.partial(_run_report_task, build_plan, write_report, work_directory)
        submitter.submit_job(report_job_name, [task], job_ids, gpu_count=None)
    logger.info(f"{len(job_ids)} stages are queued in Slurm. They continue if you exit; ekd status shows them.")
    _wait_for_stages(pending_stages, work_directory)
    integrity.verify_stages(stages, work_directory)


def _list_active_jobs(work_directory: Path) -> dict[str, Job]:
    """List the jobs after waiting for those in the COMPLETING state, which may either end or be requeued."""
    for _ in range(MAX_ATTEMPTS):
        jobs = list_jobs(work_directory)
        if all(job.state != "COMPLETING" for job in jobs.values()):
            break
        time.sleep(POLL_SECONDS)
    return {name: job for name, job in jobs.items() if job.state != "COMPLETING"}


@dataclass(frozen=True)
class _Submitter:
    build_plan: PlanBuilder
    work_directory: Path
    config: SlurmConfig

    def submit_stages(self, pending_stages: list[Stage], jobs: dict[str, Job]) -> list[str]:
        """Submit the `pending_stages` that are not in `jobs`, and return the job ids of all queued stages."""
        pending_keys = {stage.key for stage in pending_stages}
        validating_stages = sort_topologically(stage for stage in pending_stages if stage.validates_input)
        validating_keys = [stage.key for stage in validating_stages]
        job_ids: dict[str, str] = {}
        for stage in sort_topologically([*validating_stages, *pending_stages]):
            if stage.key in jobs:
                job_ids[stage.key] = jobs[stage.key].id
            elif stage.key in pending_keys:
                required_keys = [input_stage.key for input_stage in find_pending_inputs(stage, job_ids)]
                if stage.key not in validating_keys:
                    required_keys += validating_keys
                job_ids[stage.key] = self._submit_stage(
                    stage, [job_ids[key] for key in required_keys if key in job_ids]
                )
        return list(job_ids.values())

    def _submit_stage(self, stage: Stage, dependency_ids: list[str]) -> str:
        gpu_count = {"host": None, "mesh": self.config.gpus}.get(stage.runs_on, min(1, self.config.gpus))
        task = functools.partial(_run_stage_task, self.build_plan, stage.key, self.work_directory)
        partition_count = self.config.decode_jobs
        if stage.runs_on == "shards" and partition_count > 1:
            tasks = [functools.partial(task, (index, partition_count)) for index in range(partition_count)]
            dependency_ids = [self.submit_job(stage.key + _ARRAY_SUFFIX, tasks, dependency_ids, gpu_count)]
        return self.submit_job(stage.key, [task], dependency_ids, gpu_count)

    def submit_job(
        self, name: str, tasks: Sequence[Callable[[], object]], dependency_ids: list[str], gpu_count: int | None
    ) -> str:
        """Submit `tasks` as a job or an array, and return its id. `gpu_count=None` selects the CPU partition."""
        try:
            import submitit
        except ImportError as error:
            raise UserError("slurm.partition requires submitit: pip install submitit") from error

        config = self.config
        options = (option.lstrip("-").partition("=") for option in shlex.split(config.options))
        user_parameters = {option_name: value or True for option_name, _, value in options}
        log_directory = self.work_directory.resolve() / LOG_DIRECTORY / name.removesuffix(_ARRAY_SUFFIX)
        executor = submitit.SlurmExecutor(log_directory)
        executor.update_parameters(
            job_name=name + _get_job_suffix(self.work_directory),
            partition=config.cpu_partition if gpu_count is None and config.cpu_partition else config.partition,
            gpus_per_node=gpu_count or None,
            cpus_per_task=config.cpus,
            srun_args=[f"--cpus-per-task={config.cpus}"],  # Slurm 22.05's srun does not inherit it from sbatch.
            mem=config.memory,
            time=config.minutes,
            dependency=":".join(["afterok", *dict.fromkeys(dependency_ids)]) if dependency_ids else None,
            stderr_to_stdout=True,
            additional_parameters={"requeue": True, "kill-on-invalid-dep": "yes"} | user_parameters,
        )
        try:
            return str(executor.map_array(_run_job, tasks)[0].job_id).partition("_")[0]
        except submitit.core.utils.FailedJobError as error:
            raise UserError(f"Slurm rejected the job {name}; earlier jobs continue. {str(error).strip()}") from error


def _run_job(task: Callable[[], object]) -> None:
    """Run `task` inside a job. Requeue the job if a time limit warning or a preemption cancels it."""
    import submitit

    job_id = submitit.JobEnvironment().job_id
    time_limit_event = threading.Event()

    def handle_time_limit_warning(*_: object) -> None:
        time_limit_event.set()
        cancellation.requested.set()

    signal.signal(signal.SIGUSR2, handle_time_limit_warning)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # submitit would ignore it.
    try:
        task()
    except cancellation.CancelledError:
        logger.info("Stopped, with the progress saved.")
        if time_limit_event.is_set() or re.search(r"PreemptTime=\d", _run_command("scontrol", "show", "job", job_id)):
            _run_command("scontrol", "requeue", job_id)
        sys.exit(1)
    except Exception as error:
        if message := format_user_error(error):
            sys.exit(_ERROR_PREFIX + message)
        raise


def _run_stage_task(
    build_plan: PlanBuilder, key: str, work_directory: Path, partition: tuple[int, int] | None = None
) -> None:
    """Run the stage `key`, or only its `partition`, given as (index, count)."""
    stages = {stage.key: stage for stage in sort_topologically(build_plan())}
    if key not in stages:
        raise UserError("An input file has changed since this job was submitted. Run the command again.")
    with cancellation.handle_signals():
        if partition:
            runner.run_partition(stages[key], work_directory, *partition)
        else:
            runner.run_stage(stages[key], work_directory)


def _run_report_task(build_plan: PlanBuilder, write_report: Callable[[], object], work_directory: Path) -> None:
    integrity.verify_stages(sort_topologically(build_plan()), work_directory)
    write_report()


def _wait_for_stages(stages: list[Stage], work_directory: Path) -> None:
    """Poll until `stages` are done. Raise `UserError` if an unfinished stage has no job in the queue."""
    pending = {stage.key: stage for stage in stages}
    while pending:
        jobs = list_jobs(work_directory)  # Listed first, so that a job that ends during the loop is seen as done.
        for stage in list(pending.values()):
            if _is_done(stage, work_directory):
                logger.info(f"{stage.name}: done")
                del pending[stage.key]
            elif stage.key not in jobs:
                cause = _describe_failure(work_directory, [stage.key, *pending])
                raise UserError(f"The job of {stage.name} ended unfinished; independent jobs continue. {cause}")
        if pending:
            time.sleep(POLL_SECONDS)


def _describe_failure(work_directory: Path, keys: list[str]) -> str:
    """Quote the log of the first stage in `keys` that has one."""
    for key in keys:
        if log_path := _find_latest_log(work_directory, key):
            return f"{log_path} ends: {_read_last_error(log_path).removeprefix(_ERROR_PREFIX)}"
    return "It was cancelled."


def _find_latest_log(work_directory: Path, key: str) -> Path | None:
    """Return the log of the stage's latest job. Among an array's logs, prefer one that ends in a `UserError`."""
    paths = (work_directory / LOG_DIRECTORY / key).glob("*_log.out")
    job_ids = {path: int(path.name.partition("_")[0]) for path in paths}
    latest_paths = [path for path, job_id in job_ids.items() if job_id == max(job_ids.values())]
    return max(latest_paths, key=lambda path: _read_last_error(path).startswith(_ERROR_PREFIX), default=None)


def _read_last_error(log_path: Path) -> str:
    """Return the `UserError` message near the end of a log, or else its last line."""
    lines = log_path.read_text(errors="replace").strip().splitlines()[-5:] or [""]
    return next((line for line in lines if line.startswith(_ERROR_PREFIX)), lines[-1])


def _is_done(stage: Stage, work_directory: Path) -> bool:
    refresh_directory(stage.get_directory(work_directory))
    return stage.is_done(work_directory)


def _get_job_suffix(work_directory: Path) -> str:
    return f"@{compute_digest(str(work_directory.resolve()))[:8]}"


def _run_command(*command: str) -> str:
    """Return the output of a Slurm command, retrying while a busy controller lets it time out."""
    for _ in range(MAX_ATTEMPTS):
        process = subprocess.run(command, capture_output=True, text=True, errors="replace")
        if "timed out" not in process.stderr:
            break
    if process.returncode:
        raise UserError(f"{command[0]} failed; submitted jobs continue. {process.stderr.strip()}")
    return process.stdout
