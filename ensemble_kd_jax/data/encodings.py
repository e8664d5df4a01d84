"""Resolves the encoding of one file from the value of `data.encoding` or `--encoding`."""

import codecs
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from ensemble_kd_jax.errors import UserError
from ensemble_kd_jax.storage import gcs

STANDARD_INPUT = "stdin"
# A short line in a multi-byte encoding can be valid UTF-8 by chance; this many non-ASCII lines in sequence are not.
UTF8_EVIDENCE_LINE_COUNT = 20
_UNDECODED = re.compile("[\udc80-\udcff]")


class FileEncoding(NamedTuple):
    name: str
    is_exclusive: bool  # An item has this file's full path, so it cannot have been meant for another file.

    @property
    def codec(self) -> str:
        return codecs.lookup(self.name).name

    @property
    def needs_utf8_check(self) -> bool:
        return not self.is_exclusive and not self.codec.startswith("utf-8")


def parse_encodings(specification: str) -> tuple[str, dict[str, str]]:
    """Parse comma-separated `ENCODING` and `FILE=ENCODING` items into the default and the encodings by file name."""
    encodings: dict[str, str] = {}
    pending = ""  # The start of a file name that has a comma.
    for item in specification.split(","):
        file_name, _, encoding = (part.strip() for part in (pending + item).rpartition("="))
        if not _is_text_encoding(encoding):
            pending += f"{item},"
            continue
        pending = ""
        if encodings.setdefault(file_name, encoding) != encoding:
            raise UserError(
                f"The encoding option {specification!r} has two encodings for {file_name or 'all files'}. "
                "Give one encoding per file, as FILE=ENCODING."
            )
    if pending:
        raise UserError(f"{pending[:-1].split('=')[-1].split(',')[0]!r} is not a known text encoding.")
    return encodings.pop("", "utf-8"), encodings


def _is_text_encoding(name: str) -> bool:
    try:
        " ".encode(name)
    except (LookupError, ValueError):
        return False
    return True


def resolve_encoding(path: Path | None, specification: str) -> FileEncoding:
    """Return the encoding of `path`, or of standard input. `FILE` is a path, or the last components of one."""
    default, encodings = parse_encodings(specification)
    if path is None:
        return FileEncoding(encodings.get(STANDARD_INPUT, default), STANDARD_INPUT in encodings)
    for file_name, encoding in encodings.items():
        if file_name == gcs.format_uri(path) or Path(file_name).expanduser().resolve() == path.resolve():
            return FileEncoding(encoding, is_exclusive=True)
    for file_name in sorted(encodings, key=len, reverse=True):
        parts = Path(file_name).parts
        if path.absolute().parts[-len(parts) :] == parts:
            return FileEncoding(encodings[file_name], is_exclusive=False)
    return FileEncoding(default, is_exclusive=False)


def has_undecodable_bytes(line: str) -> bool:
    """Whether the `surrogateescape` error handler has left invalid bytes in `line`."""
    return not line.isascii() and _UNDECODED.search(line) is not None


def format_decoding_error(path: Path | None, line_number: int, encoding: str, name: object = None) -> str:
    """Return the message for undecodable bytes in `path`. `name` replaces the path as the location of the line."""
    file_name = gcs.format_uri(path) if path else STANDARD_INPUT
    return (
        f"{name or path or 'standard input'}, line {line_number}: not {encoding} text. Save the file as UTF-8, or add "
        f"{file_name}=ENCODING to the encoding option (--encoding, or --config.data.encoding for a run), "
        "with the file's encoding, such as cp1252, gbk or utf-16. Commas separate the items for several files."
    )


def reject_utf8(lines: Iterable[str], path: Path | None, encoding: FileEncoding) -> Iterator[str]:
    """Yield `lines`, which were decoded with `encoding`, and raise UserError if their bytes are UTF-8 text."""
    remaining = iter(lines)
    utf8_line_count = 0
    for line in remaining:
        if not line.isascii():
            try:
                utf8_line = line.encode(encoding.name, "surrogateescape").decode()
            except UnicodeError:
                utf8_line = None
            if utf8_line is None or "\0" in utf8_line:
                yield line
                yield from remaining
                return
            # Seven-bit encodings such as ISO-2022-JP are always valid UTF-8.
            if not utf8_line.isascii() or encoding.codec.startswith("utf-16"):
                utf8_line_count += 1
            if utf8_line_count == UTF8_EVIDENCE_LINE_COUNT or (utf8_line_count and has_undecodable_bytes(line)):
                break
        yield line
    if utf8_line_count:
        file_name = gcs.format_uri(path) if path else STANDARD_INPUT
        raise UserError(
            f"{file_name} is valid UTF-8, which {encoding.name} would corrupt. In the encoding option (--encoding, "
            f"or --config.data.encoding for a run), name each {encoding.name} file, as FILE={encoding.name} with its "
            f"full path, or add {file_name}=utf-8. Commas separate the items."
        )
