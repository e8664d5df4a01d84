"""Renders the page of `ekd compare`: the scores, and the lines in which each system differs most from the baseline."""

import difflib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
import regex
from jaxtyping import Float

from ensemble_kd_jax.data.languages import UNSPACED_RANGES
from ensemble_kd_jax.report.score_table import build_comparison_rows, describe_comparison

MAX_LINES = 25  # Per system, for each of the gains and the losses.
# A word, or else one grapheme cluster, as in scripts without spaces.
_TOKEN = regex.compile(rf"(?:(?![{UNSPACED_RANGES}])\w)+|\X")
_Spans = list[tuple[str, bool]]  # Consecutive parts of a line, and whether the other line lacks each.


def render_differences(
    comparison: dict[str, Any],
    context: Mapping[str, Sequence[str]],
    outputs: Sequence[Sequence[str]],
    line_scores: Float[np.ndarray, "rows systems"],
) -> str:
    """Return the page.

    Args:
        comparison: The result of `compare_systems`.
        context: The source and the references, by label.
        outputs: The lines of the baseline, and then of each system.
        line_scores: The scores that rank the lines: the external metric's, or else sentence chrF.
    """
    sections = []
    for column, system in enumerate(comparison["systems"], 1):
        gains = line_scores[:, column] - line_scores[:, 0]
        for direction, differences in (("better", gains), ("worse", -gains)):
            count = np.count_nonzero(differences > 0)
            lines = [
                {
                    "number": index + 1,
                    "gain": gains[index],
                    "context": {label: context_lines[index] for label, context_lines in context.items()},
                    "outputs": _mark_differences(outputs[0][index], outputs[column][index]),
                }
                for index in np.argsort(-differences, kind="stable")[: min(count, MAX_LINES)]
            ]
            sections.append({"name": system["name"], "direction": direction, "count": count, "lines": lines})
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent), autoescape=True, undefined=jinja2.StrictUndefined
    )
    return environment.get_template("differences.html").render(
        rows=build_comparison_rows(comparison),
        notes=describe_comparison(comparison),
        sections=sections,
        has_external_metric="metric" in comparison["baseline"],
    )


def _mark_differences(baseline_line: str, system_line: str) -> dict[str, _Spans]:
    baseline_tokens = _TOKEN.findall(baseline_line)
    system_tokens = _TOKEN.findall(system_line)
    spans: dict[str, _Spans] = {"baseline": [], "system": []}
    for tag, *bounds in difflib.SequenceMatcher(None, baseline_tokens, system_tokens).get_opcodes():
        spans["baseline"].append(("".join(baseline_tokens[slice(*bounds[:2])]), tag != "equal"))
        spans["system"].append(("".join(system_tokens[slice(*bounds[2:])]), tag != "equal"))
    return spans
