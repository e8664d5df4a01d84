"""Formats the result of `ekd compare`, and plain tables. It avoids `rich`, whose import would slow that command."""

from collections.abc import Sequence
from typing import Any

from ensemble_kd_jax.evaluation.bootstrap import MIN_SENTENCE_COUNT, RESAMPLE_COUNT, SIGNIFICANCE_LEVEL, get_key_prefix

# By key in a system's record: the heading and the decimal places.
_METRICS = {"bleu": ("BLEU", 2), "chrf": ("chrF", 2), "metric": ("metric", 4)}


def format_comparison(comparison: dict[str, Any]) -> str:
    return "\n".join([format_table(build_comparison_rows(comparison)), *describe_comparison(comparison)])


def build_comparison_rows(comparison: dict[str, Any]) -> list[list[str]]:
    """Return the cells of a table with a heading row, a row for the baseline and one for each system."""
    baseline = comparison["baseline"]
    systems = comparison["systems"]
    rows = [["system"], [f"{baseline['name']} (baseline)"], *([system["name"]] for system in systems)]
    for key, (heading, digits) in _METRICS.items():
        if key not in baseline:
            continue
        prefix = get_key_prefix(key)
        rows[0] += [heading, "gain", "p"]
        for row, system in zip(rows[1:], [baseline, *systems], strict=True):
            row.append(f"{system[key]:.{digits}f} ± {system[f'{prefix}interval']:.{digits}f}")
            if (p_value := system[f"{prefix}p_value"]) is None:
                row += ["", ""]
                continue
            is_significant = p_value < SIGNIFICANCE_LEVEL and comparison["lines"] >= MIN_SENTENCE_COUNT
            row += [f"{system[key] - baseline[key]:+.{digits}f}", f"{p_value:.3f}{'*' if is_significant else ''}"]
    return rows


def describe_comparison(comparison: dict[str, Any]) -> list[str]:
    """Return the notes below the table."""
    line_count = comparison["lines"]
    significance = f"* p < {SIGNIFICANCE_LEVEL}"
    if line_count < MIN_SENTENCE_COUNT:
        significance = f"inconclusive, since a significance test needs {MIN_SENTENCE_COUNT} lines"
    return [
        f"± 95% interval. Paired bootstrap of {RESAMPLE_COUNT:,} resamples of {line_count:,} lines; {significance}.",
        f"BLEU signature: {comparison['signature']}",
    ]


def format_table(rows: Sequence[Sequence[str]]) -> str:
    """Align `rows` in columns, without wrapping or truncating a cell."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
