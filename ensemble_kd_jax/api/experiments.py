"""Runs a recipe locally, on a pod or on Slurm, and returns its report."""

import functools
import html
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rich.console import Console

from ensemble_kd_jax.config.schema import Config
from ensemble_kd_jax.errors import UserError
from ensemble_kd_jax.pipeline import slurm
from ensemble_kd_jax.pipeline.stage import Stage
from ensemble_kd_jax.pipeline.work_directory import REPORT_NAMES, open_work_directory
from ensemble_kd_jax.recipes.experiment import Experiment, Recipe
from ensemble_kd_jax.recipes.overrides import plan_experiment
from ensemble_kd_jax.report import history, terminal
from ensemble_kd_jax.runtime import distributed
from ensemble_kd_jax.storage import gcs
from ensemble_kd_jax.storage.files import read_record, write_bytes, write_record

if TYPE_CHECKING:
    from ensemble_kd_jax.api.inference import Model

PathLike = str | os.PathLike[str]


@dataclass(frozen=True, repr=False)
class Report:
    """A finished run's results. It prints as a table, and a notebook displays it as the HTML page."""

    workdir: str
    data: dict[str, Any]  # The content of report.json.
    page: str  # The content of report.html.

    @classmethod
    def open(cls, workdir: PathLike) -> "Report":
        """Return the report of the latest finished run in the work directory `workdir`."""
        path = gcs.fetch_path(Path(workdir, "report.json"))
        if not path.is_file():
            raise UserError(f"{workdir} is not the work directory of a finished run.")
        page = gcs.fetch_path(path.with_suffix(".html")).read_text(encoding="utf-8")
        return cls(gcs.format_uri(path.parent.absolute()), read_record(path), page)

    @property
    def systems(self) -> dict[str, dict[str, Any]]:
        """Each system's scores and costs, as in `systems["swel"]["test"]["bleu"]`."""
        return dict(self.data["systems"])

    @property
    def final(self) -> str:
        """The name of the best single model on validation BLEU that has the student's architecture and order."""
        return str(self.data["final"])

    def folder(self, system: str | None = None) -> str:
        """Return the model directory of `system`, by default that of the final model."""
        system = system or self.final
        if system not in self.systems:
            raise UserError(f"The run has no system {system!r}. It has {', '.join(self.systems)}.")
        if pretrained_name := self.systems[system].get("pretrained"):
            raise UserError(f"{system} is not stored in the work directory. Load {pretrained_name} with transformers.")
        return f"{self.workdir}/{self.systems[system]['model']}"

    def model(self, system: str | None = None) -> "Model":
        """Load the model of `system`, by default the final model, with the run's `decode` keys as defaults."""
        from ensemble_kd_jax.api.inference import Model
        from ensemble_kd_jax.models.loading import load_ensemble

        return Model(load_ensemble([self.folder(system)]), self.data.get("decode"))

    def __repr__(self) -> str:
        console = Console(force_jupyter=False, color_system=None, width=100)
        with console.capture() as capture:
            console.print(terminal.render_table(self.data))
        return capture.get()

    def _repr_html_(self) -> str:
        """Embed the page in an iframe, which isolates its styles from the notebook's."""
        page = html.escape(self.page)
        return f'<iframe sandbox srcdoc="{page}" style="width: 100%; height: 720px; border: 0"></iframe>'


def run(
    config: PathLike, workdir: PathLike, settings: Mapping[str, Any] | None = None, *, recipe: Recipe | None = None
) -> Report:
    """Run a recipe as `ekd run` does, reusing the finished stages of `workdir`.

    Args:
        config: The name of a preset, or the path of a config file.
        workdir: The work directory, local or on gs://.
        settings: Overrides by dotted key, as in {"train.steps": 500}.
        recipe: A custom recipe, which replaces the one that the config names.
    """
    return run_experiment(plan_experiment(os.fspath(config), settings, recipe, workdir), workdir)


def run_experiment(experiment: Experiment, workdir: PathLike) -> Report:
    """Run the unfinished stages of a planned `experiment` in `workdir`, and write its report."""
    config = experiment.config
    if config.slurm.partition and (config.pod.coordinator or gcs.get_object_location(gcs.get_local_path(workdir))):
        raise UserError("With slurm.partition each job has one node and a shared disk: no pod.coordinator or gs://.")
    with (
        distributed.connect_cluster(config.pod),
        open_work_directory(workdir, experiment.target_stages) as work_directory,
    ):
        distributed.run_on_leader(lambda: history.store_current_report(work_directory))
        distributed.run_on_leader(
            lambda: history.log_additional_training(
                work_directory, config, experiment.recipe_name, experiment.target_stages
            )
        )
        experiment.write_plan(work_directory)
        if config.slurm.partition:
            # The jobs receive these functions pickled, and plan the experiment again.
            plan_stages = functools.partial(_plan_target_stages, config, experiment.recipe)
            write_report = functools.partial(_plan_and_write_report, config, experiment.recipe, work_directory)
            slurm.run_on_slurm(plan_stages, experiment.target_stages, write_report, work_directory, config.slurm)
        else:
            experiment.run(work_directory)
        data, page = distributed.run_on_leader(lambda: _write_report(experiment, work_directory))
        return Report(gcs.format_uri(work_directory.absolute()), data, page)


def _plan_target_stages(config: Config, recipe: Recipe | None) -> list[Stage]:
    return Experiment.from_config(config, recipe).target_stages


def _plan_and_write_report(config: Config, recipe: Recipe | None, work_directory: Path) -> None:
    _write_report(Experiment.from_config(config, recipe), work_directory)


def _write_report(experiment: Experiment, work_directory: Path) -> tuple[dict[str, Any], str]:
    from ensemble_kd_jax.report import summary
    from ensemble_kd_jax.report.html import render_page  # Imports Matplotlib, which is slow.

    report = summary.build_report(experiment, work_directory)
    page = render_page(report, experiment, work_directory)
    history.store_report(work_directory, report, page, experiment.config)
    write_bytes(work_directory / "report.html", page.encode())
    write_record(work_directory / "report.json", report)
    for name in REPORT_NAMES:
        gcs.upload_path(work_directory / name)
    return report, page
