"""Reads a teacher's translations from plain text, an n-best list or fairseq's output."""

import contextlib
import itertools
import re
import sqlite3
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from ensemble_kd_jax.data import markup, text
from ensemble_kd_jax.errors import UserError


class _RowFormat(NamedTuple):
    """`pattern` captures a row's sentence `id` and `text`. With `has_other_rows`, rows that do not match are logs."""

    description: str
    pattern: re.Pattern[str]
    first_id: int
    has_other_rows: bool = False


_ID = r"(?P<id>[0-9]{1,12})"
_SCORE_AND_TEXT = r"\t-?(\d+(\.\d+)?(e[-+]?\d+)?|inf|nan)(\t(?P<text>.*))?$"
_ROW_FORMATS = (
    _RowFormat("ID ||| text ||| features ||| score", re.compile(_ID + r"\s*\|\|\|(?P<text>.*?)(\|\|\||$)"), 0),
    _RowFormat("line number, score and text, separated by TABs", re.compile(_ID + _SCORE_AND_TEXT), 1),
    _RowFormat("fairseq's H- and D- rows", re.compile("[HD]-" + _ID + _SCORE_AND_TEXT), 0, has_other_rows=True),
)


def read_translations(path: Path, encoding: str) -> Iterator[str]:
    """Yield one translation per source sentence, in source order. A sentence without a row yields an empty string."""
    lines = text.read_lines(path, encoding, bounded=True)
    sample = list(itertools.islice(lines, markup.SAMPLE_LINES))
    lines = itertools.chain(sample, lines)
    if row_format := _detect_row_format([line for line in sample if line]):
        lines = _select_best_rows(_parse_rows(lines, row_format, path), path)
    sample = list(itertools.islice(lines, markup.SAMPLE_LINES))
    markup.require_plain_text(sample, f"The text of {path}" if row_format else path)
    yield from itertools.chain(sample, lines)


def _detect_row_format(sample: list[str]) -> _RowFormat | None:
    for row_format in _ROW_FORMATS:
        min_fraction = 0.05 if row_format.has_other_rows else 0.5
        if sum(1 for line in sample if row_format.pattern.match(line)) > min_fraction * len(sample):
            return row_format
    return None


def _parse_rows(lines: Iterable[str], row_format: _RowFormat, path: Path) -> Iterator[tuple[int, bool, str]]:
    """Yield each row's zero-based sentence index, whether it is fairseq's detokenized row, and its text."""
    for number, line in enumerate(lines, 1):
        match = row_format.pattern.match(line)
        if match and int(match["id"]) >= row_format.first_id:
            yield int(match["id"]) - row_format.first_id, line.startswith("D"), text.clean_line(match["text"] or "")
        elif line and not row_format.has_other_rows:
            raise UserError(
                f"{path}, line {number}: {line[:80]!r} is not a row of this n-best list. "
                f"Expected {row_format.description}, with sentences numbered from {row_format.first_id}."
            )


def _select_best_rows(rows: Iterable[tuple[int, bool, str]], path: Path) -> Iterator[str]:
    """Yield each sentence's first row, or its first detokenized row if it has one, ordered by sentence index."""
    # An empty name opens a temporary database on disk, so that memory does not grow with the file.
    with contextlib.closing(sqlite3.connect("", check_same_thread=False)) as database:
        database.execute("CREATE TABLE best (id INTEGER PRIMARY KEY, is_detokenized, text)")
        database.executemany(
            "INSERT INTO best VALUES (?, ?, ?) ON CONFLICT (id) DO UPDATE SET is_detokenized = 1, text = excluded.text "
            "WHERE excluded.is_detokenized > is_detokenized",
            rows,
        )
        row_count, max_index = database.execute("SELECT count(*), max(id) FROM best").fetchone()
        if max_index >= 2 * row_count:
            raise UserError(
                f"{path} has rows for only {row_count:,} of the first {max_index + 1:,} sentences. "
                "Its IDs must be the indices of the training sources."
            )
        next_index = 0
        for index, translation in database.execute("SELECT id, text FROM best ORDER BY id"):
            yield from itertools.repeat("", index - next_index)
            yield translation
            next_index = index + 1
