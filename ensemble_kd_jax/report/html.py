"""Renders report.html: one self-contained page, with its plots as inline SVG."""

import io
import itertools
import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jinja2
import matplotlib
from matplotlib.figure import Figure

from ensemble_kd_jax.config.loading import describe_keys
from ensemble_kd_jax.errors import UserError
from ensemble_kd_jax.pipeline.stage import METRICS_NAME, Stage, sort_topologically
from ensemble_kd_jax.recipes.experiment import Experiment
from ensemble_kd_jax.report.comparison import (
    describe_data,
    describe_final_model,
    describe_metric_gains,
    format_p_value,
    get_held_out_splits,
    get_seed_group,
    get_study_columns,
)
from ensemble_kd_jax.report.robustness import format_robustness_row
from ensemble_kd_jax.runtime.progress import format_duration
from ensemble_kd_jax.stages.evaluation import EvaluateStage
from ensemble_kd_jax.stages.training import ModelStage

Curve = Sequence[tuple[float, float]]
_SAMPLE_COUNT = 12
_MAX_CURVE_POINTS = 300
_MAX_MARKED_POINTS = 24  # A longer curve is drawn without markers.
_PLOT_STYLE = {"svg.fonttype": "none", "svg.hashsalt": "ekd", "axes.spines.top": False, "axes.spines.right": False}


def render_page(report: dict[str, Any], experiment: Experiment, work_directory: Path) -> str:
    """Return the page for `report`, with learning curves and translations from the stages of `experiment`."""
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
    )
    environment.filters |= {
        "format_duration": format_duration,
        "format_p_value": format_p_value,
        "get_columns": get_study_columns,
        "plot_study": _plot_study,
    }
    baseline_names = [baseline["systems"][0] for baseline in report["verdict"]["rivals"]]
    evaluations = [experiment.get_evaluation(name) for name in (report["final"], report["student"], *baseline_names)]
    return environment.get_template("page.html").render(
        **report,
        splits=get_held_out_splits(report),
        final_description=describe_final_model(report),
        metric_gains=describe_metric_gains(report),
        robustness_row=format_robustness_row(report),
        notes=list(describe_data(report)),
        plots=list(_plot_learning_curves(sort_topologically(experiment.target_stages), work_directory)),
        samples=_sample_translations(evaluations, work_directory),
        config_keys=list(describe_keys(experiment.config)),
        languages=experiment.config.data.languages,
    )


def _plot_study(study: dict[str, Any]) -> str:
    curves = {
        column: [[(float(label), row[column]["bleu"]) for label, row in study["rows"].items() if column in row]]
        for column in get_study_columns(study)
    }
    return plot_lines(curves, study["heading"], "validation BLEU")


def _read_metrics(stage: Stage, work_directory: Path) -> list[dict[str, Any]]:
    path = stage.get_directory(work_directory) / METRICS_NAME
    if not path.exists():
        return []
    try:
        records = list(map(json.loads, path.read_bytes().splitlines()))
        return [record for record in records if record["event"] in ("train", "valid")]
    except (ValueError, TypeError, KeyError) as error:
        raise UserError(
            f"Stage {stage.key} is corrupt: {METRICS_NAME} has a truncated or invalid record. "
            f"Delete {path} and run the same command; the report then omits that stage's learning curves."
        ) from error


def _plot_learning_curves(stages: Sequence[Stage], work_directory: Path) -> Iterator[str]:
    """Yield plots of validation BLEU and of training loss. Models that differ only in their seed share a line style."""
    groups = [
        get_seed_group(stage.role, stage.generation_order) if isinstance(stage, ModelStage) else None
        for stage in stages
    ]
    logs = [
        (group if group and groups.count(group) > 1 else stage.name, _read_metrics(stage, work_directory))
        for stage, group in zip(stages, groups, strict=True)
    ]
    for event, metric, y_label in (("valid", "bleu", "validation BLEU"), ("train", "loss", "training loss")):
        curves: dict[str, list[Curve]] = {}
        for label, records in logs:
            points = [
                (record["step"], record[metric]) for record in records if record["event"] == event and metric in record
            ]
            if points:
                stride = 1 + len(points) // _MAX_CURVE_POINTS
                curves.setdefault(label, []).append(points[::stride])
        if curves:
            yield plot_lines(curves, "training steps", y_label)


def _sample_translations(evaluations: Sequence[EvaluateStage], work_directory: Path) -> list[dict[str, str]]:
    """Return evenly spaced lines of the last split, each with its reference and the translations of `evaluations`."""
    split = evaluations[0].splits[-1]
    columns = {
        "source": list(split.read_lines(work_directory, "source")),
        "reference": list(split.read_lines(work_directory, "target")),
        **{evaluation.system.name: evaluation.read_output(work_directory, split) for evaluation in evaluations},
    }
    rows = list(zip(*columns.values(), strict=True))
    stride = max(1, len(rows) // _SAMPLE_COUNT)
    return [dict(zip(columns, row, strict=True)) for row in rows[::stride][:_SAMPLE_COUNT]]


def plot_lines(curves: Mapping[str, Sequence[Curve]], x_label: str, y_label: str) -> str:
    """Return an SVG element that plots `curves`. The curves of one key share a line style and a legend entry."""
    with matplotlib.rc_context(_PLOT_STYLE):  # type: ignore[arg-type]
        figure = Figure(figsize=(5, 3.2))
        axes = figure.add_subplot()
        styles = itertools.product(["-", "--", ":"], [f"C{index}" for index in range(10)])
        for (label, group), (linestyle, color) in zip(curves.items(), itertools.cycle(styles)):
            for index, curve in enumerate(group):
                axes.plot(
                    *zip(*curve, strict=True),
                    color=color,
                    linestyle=linestyle,
                    linewidth=1.3,
                    marker="o" if len(curve) <= _MAX_MARKED_POINTS else "",
                    markersize=3,
                    label=label if index == 0 else None,
                )
        axes.set(xlabel=x_label, ylabel=y_label)
        axes.grid(alpha=0.25)
        axes.legend(frameon=False, fontsize=9, ncols=3, loc="upper center", bbox_to_anchor=(0.45, -0.18))
        buffer = io.StringIO()
        empty_metadata = dict.fromkeys(["Creator", "Date", "Format", "Type"])
        figure.savefig(buffer, format="svg", bbox_inches="tight", transparent=True, metadata=empty_metadata)
    document = buffer.getvalue()
    return document[document.index("<svg") :]
