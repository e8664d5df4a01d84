"""Selects the reader of a file that has both languages, by the file's suffix."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from ensemble_kd_jax.data import archives, json_lines, parquet, tables, text, tmx
from ensemble_kd_jax.data.columns import Columns


class Reader(NamedTuple):
    """Both functions take a path, the two languages, and the values of `data.encoding` and `data.columns`.

    `read_pairs` streams clean pairs, with an empty string for a missing side.
    """

    find_columns: Callable[[Path, tuple[str, str], str, str | None], Columns]
    read_pairs: Callable[[Path, tuple[str, str], str, str | None], Iterator[tuple[str, ...]]]
    is_plain_text: bool = True


_JSON_LINES = Reader(json_lines.find_columns, json_lines.read_json_lines)
# In order of precedence for a split in a directory.
READERS = {
    ".tsv": Reader(tables.find_columns, tables.read_tsv),
    ".csv": Reader(tables.find_csv_columns, tables.read_csv),
    ".jsonl": _JSON_LINES,
    ".parquet": Reader(parquet.find_columns, parquet.read_parquet, is_plain_text=False),
    ".tmx": Reader(tmx.find_columns, tmx.read_tmx, is_plain_text=False),
    ".ndjson": _JSON_LINES,
    ".json": _JSON_LINES,
    ".zip": Reader(archives.find_members, archives.read_zip, is_plain_text=False),
}


def get_reader(path: Path) -> Reader:
    """Return the reader for the suffix of `path` that precedes any compression suffix. The default is TSV."""
    return READERS.get(Path(text.normalize_file_name(path.name)).suffix, READERS[".tsv"])
