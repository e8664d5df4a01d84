"""The status of a run's stages, and estimates for those that are not done."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ensemble_kd_jax.pipeline.slurm import add_job_states
from ensemble_kd_jax.pipeline.stage import sort_topologically
from ensemble_kd_jax.pipeline.work_directory import StageStatus, fetch_work_directory, read_planned_keys, read_statuses
from ensemble_kd_jax.report.history import RunSummary, read_history
from ensemble_kd_jax.storage import gcs

if TYPE_CHECKING:
    from ensemble_kd_jax.dry_run.estimates import Estimate


def read_run_status(location: str) -> list[StageStatus]:
    """Return the status of each stage of the latest run in the work directory at `location`, a path or a URI."""
    work_directory = fetch_work_directory(location)
    return _read_stage_statuses(work_directory, read_planned_keys(work_directory))


def read_run_history(location: str) -> list[RunSummary]:
    """Return the finished runs of the work directory at `location`, oldest first."""
    return read_history(gcs.get_local_path(location))


def estimate_run(
    config_name: str, location: str, overrides: Mapping[str, Any]
) -> tuple[list[StageStatus], dict[str, "Estimate | None"]]:
    """Plan a run without starting it. Return its stages' statuses, and by key the estimates for unfinished ones."""
    # `read_run_status` does not need these slow imports, and an invalid config is rejected before the second.
    from ensemble_kd_jax.recipes.overrides import plan_experiment
    from ensemble_kd_jax.stages.data import BitextStage

    experiment = plan_experiment(config_name, overrides, workdir=location)
    stages = sort_topologically(experiment.target_stages)

    from ensemble_kd_jax.dry_run.estimates import estimate_stages

    work_directory = fetch_work_directory(location, [stage for stage in stages if isinstance(stage, BitextStage)])
    estimates = estimate_stages(stages, work_directory, experiment.config.parallel)
    return _read_stage_statuses(work_directory, [stage.key for stage in stages]), estimates


def _read_stage_statuses(work_directory: Path, keys: list[str]) -> list[StageStatus]:
    return list(add_job_states(read_statuses(work_directory, keys), work_directory))
