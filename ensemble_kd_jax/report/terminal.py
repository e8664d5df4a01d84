"""Renders the report for a terminal."""

from collections.abc import Iterator
from typing import Any

from rich import box
from rich.console import Group
from rich.markup import escape
from rich.table import Table
from rich.text import Text

from ensemble_kd_jax.report.comparison import (
    describe_data,
    describe_final_model,
    describe_gains,
    describe_metric_gains,
    get_held_out_splits,
    get_study_columns,
)
from ensemble_kd_jax.report.robustness import format_robustness_row
from ensemble_kd_jax.runtime.progress import format_duration


def render_table(report: dict[str, Any]) -> Group:
    """Render the content of report.json: the systems' scores, the studies, the headline and the notes."""
    splits = get_held_out_splits(report)
    score_headings = [f"{split} {metric}" for split in splits for metric in ("BLEU", "chrF")]
    last_split = report["verdict"]["split"]
    if "metric" in report:
        score_headings.append(escape(f"{last_split} {report['metric']['name']}"))
    table = _create_table("system", *score_headings, "training")
    for name, system in report["systems"].items():
        scores = [f"{system[split][metric]:.1f}" for split in splits for metric in ("bleu", "chrf")]
        if "metric" in report:
            scores.append(f"{system[last_split]['metric']:.4f}")
        style = "bold" if name == report["final"] else None
        table.add_row(Text(name), *scores, format_duration(system["seconds"]), style=style)
    studies = [renderable for study in report["studies"] for renderable in _render_study(study)]
    test_tables = [_render_test_sets(report)] if "test_sets" in report else []
    if robustness_row := format_robustness_row(report):
        test_tables.append(_create_table(*robustness_row))
        test_tables[-1].add_row(*robustness_row.values())
    return Group(
        table, *test_tables, *studies, Text(report["verdict"]["headline"], "bold"), *map(Text, _list_notes(report))
    )


def _list_notes(report: dict[str, Any]) -> Iterator[str]:
    conclusion = report["verdict"]
    if conclusion["rivals"]:
        yield describe_gains(report, conclusion["rivals"], "BLEU", 1)
    if metric_gains := describe_metric_gains(report):
        yield metric_gains
    for test_set in report.get("test_sets", [])[1:]:
        yield f"On {test_set['name']}: {test_set['verdict']['headline']}"
    yield describe_final_model(report)
    yield from describe_data(report)
    yield f"BLEU signature: {report['systems'][report['final']][conclusion['split']]['signature']}"


def _create_table(label_heading: str, *value_headings: str) -> Table:
    table = Table(label_heading, box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for heading in value_headings:
        table.add_column(heading, justify="right")
    return table


def _render_test_sets(report: dict[str, Any]) -> Table:
    """Render a row for each test set, with the student's scores."""
    student = report["student"]
    metric_headings = [escape(report["metric"]["name"])] if "metric" in report else []
    table = _create_table("test set", "pairs", "in train", f"{student} BLEU", "chrF", *metric_headings)
    table.columns[0].overflow = "fold"
    formats = {"bleu": ".1f", "chrf": ".1f"} | ({"metric": ".4f"} if metric_headings else {})
    for test_set in report["test_sets"]:
        scores = (format(test_set["systems"][student][key], spec) for key, spec in formats.items())
        table.add_row(Text(test_set["name"]), f"{test_set['pairs']:,}", f"{test_set['seen_in_train']:,}", *scores)
    return table


def _render_study(study: dict[str, Any]) -> list[Table | Text]:
    columns = get_study_columns(study)
    table = _create_table(study["heading"], *columns)
    for label, row in study["rows"].items():
        table.add_row(label, *(f"{row[column]['bleu']:.1f}" if column in row else "" for column in columns))
    return [Text(f"{study['title']} (validation BLEU) {study.get('verdict', '')}".strip()), table]
