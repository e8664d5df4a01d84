"""Reads users' files and streams as clean lines."""

import bz2
import codecs
import contextlib
import functools
import gzip
import io
import itertools
import lzma
import queue
import re
import reprlib
import shutil
import sys
import tempfile
import threading
import time
import unicodedata
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO, Literal

from ensemble_kd_jax.data import encodings, expansion
from ensemble_kd_jax.errors import UserError

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

MAX_CHARACTERS = 100_000
MAX_LINE_CHARACTERS = 10_000_000  # For any file, so that a line without an end cannot fill the memory.
# A batch of streamed lines ends when no line arrives for PAUSE_SECONDS, or after MAX_BATCH_SECONDS.
PAUSE_SECONDS = 0.02
MAX_BATCH_SECONDS = 2.0
_OPENERS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".xz": lzma.open, ".bz2": bz2.open, ".zst": zstd.open}
COMPRESSION_SUFFIXES = tuple(_OPENERS)
_DOCUMENT_SUFFIXES = (".xlsx", ".xls", ".ods", ".numbers", ".docx", ".rtf", ".zip")
_EXPORT_ADVICE = (
    "Extract or export it as UTF-8 text, with TABs between columns. "
    "data.train, data.valid and data.test also read files that end in .csv, .jsonl, .parquet, .tmx or .zip."
)
_WIDE_CODECS = ("utf-16", "utf-32")
_SURROGATE = re.compile("[\ud800-\udfff]")
# Patterns for the first bytes of formats that are not plain text.
_COMPRESSED_SIGNATURES = {
    ".gz": rb"\x1f\x8b\x08",
    ".xz": rb"\xfd7zXZ\x00",
    ".bz2": rb"BZh[1-9]1AY&SY",
    ".zst": rb"\x28\xb5\x2f\xfd",
}
_BINARY_SIGNATURES = {
    "a Parquet file": rb"PAR1[\x00-\x1f]",
    "an Arrow file": rb"ARROW1\x00|\xff\xff\xff\xff",
    "a zip archive or an Office document": rb"PK\x03\x04",
    "an Office document": rb"\xd0\xcf\x11\xe0|\{\\rtf1",
    "a tar archive": rb"(?s).{257}ustar(?:\x0000|  \x00)",
    "a 7z or RAR archive": rb"7z\xbc\xaf|Rar!\x1a",
    "a PDF file": rb"%PDF-\d",
    "an SQLite database": rb"SQLite format 3\x00",
    "a NumPy array or a pickle": rb"\x93NUMPY|\x80[\x02-\x05]",
}


def open_file(path: Path, mode: Literal["rb", "wb"]) -> BinaryIO:
    """Open a binary stream, compressed if `path` ends in one of COMPRESSION_SUFFIXES, in any letter case."""
    file: BinaryIO = _OPENERS.get(path.suffix.lower(), open)(path, mode)
    return file


def normalize_file_name(name: str) -> str:
    """Lower-case a file name and remove its compression suffix."""
    path = Path(name.lower())
    return path.stem if path.suffix in COMPRESSION_SUFFIXES else path.name


@contextlib.contextmanager
def open_input(path: Path | None) -> Iterator[io.BufferedReader]:
    """Open a user's file or standard input. In the block, corrupt or unbounded compressed data raises UserError."""
    with path.open("rb") if path else open(sys.stdin.fileno(), "rb", closefd=False) as file:
        suffix = path.suffix.lower() if path else ""
        if suffix not in _OPENERS:
            yield file
            return
        is_misnamed = not re.match(_COMPRESSED_SIGNATURES[suffix], file.peek(16))
        try:
            with _OPENERS[suffix](file, "rb") as stream:
                # A named pipe has no position.
                yield expansion.limit_expansion(path, stream, file.tell) if file.seekable() else stream
        except (OSError, EOFError, zlib.error, lzma.LZMAError, zstd.ZstdError) as error:
            if getattr(error, "errno", None):  # The gzip and bz2 modules raise OSError without errno.
                raise
            if is_misnamed:
                raise UserError(f"{path} is not compressed in the {suffix} format. Correct its suffix.") from error
            raise UserError(f"{path} is truncated or corrupt ({error}). Copy or download it again.") from error


@contextlib.contextmanager
def open_seekable_input(path: Path) -> Iterator[BinaryIO]:
    """As `open_input`, for a format that needs random access. Compressed data goes through a temporary file."""
    with open_input(path) as stream:
        if path.suffix.lower() not in _OPENERS:
            _reject_compressed_data(path, stream.peek(16))
            yield stream
            return
        with tempfile.TemporaryFile() as copy:
            shutil.copyfileobj(stream, copy)
            copy.seek(0)
            yield copy


def clean_line(line: str) -> str:
    return unicodedata.normalize("NFC", line.lstrip("\ufeff").strip())


def read_lines(path: Path | None, encoding: str = "utf-8", *, bounded: bool = False) -> Iterator[str]:
    """Yield the clean lines of a file, or of standard input. If `bounded`, reject a line over MAX_CHARACTERS."""
    return map(clean_line, read_raw_lines(path, encoding, MAX_CHARACTERS if bounded else MAX_LINE_CHARACTERS))


def read_raw_lines(
    path: Path | None, encoding: str, max_length: int = MAX_LINE_CHARACTERS, *, keep_undecodable: bool = False
) -> Iterator[str]:
    """Yield the decoded lines as they are, for a reader that cleans their parts itself.

    `encoding` is the value of the encoding option. With `keep_undecodable`, invalid bytes become lone surrogates.
    """
    file_encoding = encodings.resolve_encoding(path, encoding)
    with open_input(path) as stream:
        yield from decode_lines(stream, path, file_encoding, max_length, keep_undecodable=keep_undecodable)


def decode_lines(
    stream: io.BufferedReader,
    path: Path | None,
    encoding: encodings.FileEncoding,
    max_length: int = MAX_LINE_CHARACTERS,
    *,
    keep_undecodable: bool = False,
    name: str = "",
) -> Iterator[str]:
    """As `read_raw_lines`, for a `stream` from `path`. `name` identifies an archive's member in messages."""
    name = name or str(path or "standard input")
    head = stream.peek(512)
    reject_binary_formats(name, head, "plain text")
    if path and path.suffix.lower() in _DOCUMENT_SUFFIXES and name == str(path):
        raise UserError(f"{name} is a {path.suffix} file, not plain text. {_EXPORT_ADVICE}")
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) and not encoding.codec.startswith(_WIDE_CODECS):
        raise UserError(encodings.format_decoding_error(path, 1, encoding.name, name))
    line_number = 0
    try:
        with io.TextIOWrapper(stream, encoding.name, errors="surrogateescape", newline="\n") as file:
            # A bounded read rejects an endless line quickly. The 3 allows for a byte-order mark and CRLF.
            lines = _reject_cr_line_ends(iter(functools.partial(file.readline, max_length + 3), ""), name)
            if encoding.needs_utf8_check:
                lines = encodings.reject_utf8(lines, path, encoding)
            for line_number, line in enumerate(lines, 1):
                # UTF-16 without a byte-order mark can be valid UTF-8, with a NUL as every second byte.
                is_utf16 = line_number == 1 and line.count("\0") * 2 + 1 >= len(line) > 3
                if is_utf16 or (not keep_undecodable and encodings.has_undecodable_bytes(line)):
                    raise UserError(encodings.format_decoding_error(path, line_number, encoding.name, name))
                if len(line) > max_length and len(line.lstrip("\ufeff").rstrip("\r\n")) > max_length:
                    raise UserError(format_length_error(name, line_number, max_length))
                yield line
    except UnicodeError as error:
        raise UserError(encodings.format_decoding_error(path, line_number + 1, encoding.name, name)) from error


def reject_binary_formats(name: object, head: bytes, expected_format: str) -> None:
    """Raise UserError if the first bytes, `head`, of the file `name` are those of a binary format."""
    _reject_compressed_data(name, head)
    for description, signature in _BINARY_SIGNATURES.items():
        if re.match(signature, head):
            raise UserError(f"{name} is {description}, not {expected_format}. {_EXPORT_ADVICE}")


def _reject_compressed_data(name: object, head: bytes) -> None:
    for suffix, signature in _COMPRESSED_SIGNATURES.items():
        if re.match(signature, head):
            raise UserError(f"{name} holds {suffix}-compressed data. Decompress it, or add {suffix} to the file name.")


def _reject_cr_line_ends(lines: Iterator[str], name: object) -> Iterator[str]:
    """Yield `lines`, unless the first has a CR inside and no other has text."""
    first_lines = list(itertools.islice(lines, 1))
    if first_lines and "\r" in first_lines[0].strip() and "\0" not in first_lines[0]:
        for line in lines if first_lines[0].endswith("\n") else ():
            first_lines.append(line)
            if line.strip():
                break
        else:
            raise UserError(f"{name} ends its lines with CR alone. Save it with LF or CRLF line ends.")
    yield from first_lines
    yield from lines


def format_length_error(name: object, line_number: int, max_length: int = MAX_CHARACTERS) -> str:
    return f"{name}, line {line_number}: longer than the limit of {max_length:,} characters."


def read_parallel(paths: Sequence[Path], encoding: str = "utf-8") -> Iterator[tuple[str, ...]]:
    """Yield the rows of line-aligned files, and reject unequal line counts. Trailing blank lines do not count."""
    return align_lines(paths, lambda index: read_lines(paths[index], encoding))


def align_lines(names: Sequence[object], read_file: Callable[[int], Iterator[str]]) -> Iterator[tuple[str, ...]]:
    """As `read_parallel`, for the files `names`, whose lines `read_file` returns by index."""

    def read_rows() -> Iterator[tuple[str, ...]]:
        for row in itertools.zip_longest(*map(read_file, range(len(names)))):
            if None in row and any(row):
                counts = [f"{name} has {_count_lines(read_file(index)):,} lines" for index, name in enumerate(names)]
                raise UserError(f"These files must align line by line, but {' and '.join(counts)}.")
            yield row

    return drop_trailing_blank_rows(read_rows())


def _count_lines(lines: Iterable[str]) -> int:
    """Count the lines up to the last non-empty one."""
    return max((line_number for line_number, line in enumerate(lines, 1) if line), default=0)


def drop_trailing_blank_rows(rows: Iterable[tuple[str, ...]]) -> Iterator[tuple[str, ...]]:
    blank_count = 0
    for row in rows:
        if any(row):
            if blank_count:
                yield from itertools.repeat(("",) * len(row), blank_count)
                blank_count = 0
            yield row
        else:
            blank_count += 1


def validate_lines(lines: str | Iterable[str], name: str) -> list[str]:
    """Validate and clean a caller's strings, which `name` identifies in messages. A line break becomes a space."""
    strings = [lines] if isinstance(lines, str) else list(lines)
    for line_number, line in enumerate(strings, 1):
        if not isinstance(line, str) or has_surrogates(line):
            raise UserError(f"{name}, line {line_number}: {reprlib.repr(line)} is not a string of valid text.")
        if len(line) > MAX_CHARACTERS:
            raise UserError(format_length_error(name, line_number))
    return list(map(flatten_line, strings))


def has_surrogates(line: str) -> bool:
    return not line.isascii() and _SURROGATE.search(line) is not None


def flatten_line(sentence: str) -> str:
    return clean_line(sentence.replace("\r\n", " ").replace("\n", " "))


def validate_rows(columns: Mapping[str, Iterable[str]]) -> list[tuple[str, ...]]:
    """Apply `validate_lines` to each named column, require equal lengths, and return the rows."""
    clean_columns = {name: validate_lines(lines, f"The {name}") for name, lines in columns.items()}
    if len(set(map(len, clean_columns.values()))) > 1:
        counts = " and ".join(f"{len(lines):,} in the {name}" for name, lines in clean_columns.items())
        raise UserError(f"The strings must pair up, but there are {counts}.")
    return list(zip(*clean_columns.values(), strict=True))


def read_stored_lines(path: Path) -> Iterator[str]:
    """Yield the lines of a file from `encode_lines`, without cleaning them."""
    with path.open(encoding="utf-8", newline="\n") as file:
        yield from (line[:-1] for line in file)


def encode_lines(lines: Iterable[str]) -> bytes:
    return "".join(line + "\n" for line in lines).encode()


def batch_streamed_lines(lines: Iterable[str], max_size: int) -> Iterator[list[str]]:
    """Start reading `lines` in a thread, and iterate over batches of up to `max_size` that end where input pauses.

    Input without pauses gives the same batches as a file. An error is raised after the lines that precede it.
    """
    items: queue.Queue[str | Exception | None] = queue.Queue(max_size + 1)  # None marks the end of the input.

    def enqueue_lines() -> None:
        try:
            for line in lines:
                items.put(line)
            items.put(None)
        except Exception as error:
            items.put(error)

    def generate_batches() -> Iterator[list[str]]:
        item = items.get()
        while isinstance(item, str):
            batch = [item]
            deadline = time.monotonic() + MAX_BATCH_SECONDS
            with contextlib.suppress(queue.Empty):
                while len(batch) < max_size and time.monotonic() < deadline:
                    item = items.get(timeout=PAUSE_SECONDS)
                    if not isinstance(item, str):
                        break
                    batch.append(item)
            yield batch
            if isinstance(item, str):
                item = items.get()
        if item is not None:
            raise item

    threading.Thread(target=enqueue_lines, daemon=True).start()
    return generate_batches()
