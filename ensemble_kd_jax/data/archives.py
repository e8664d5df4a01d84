"""Reads sentence pairs from a zip archive of two line-aligned files, such as a Moses download from OPUS."""

import contextlib
import io
import re
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import cast

from ensemble_kd_jax.data import encodings, expansion, text
from ensemble_kd_jax.data.columns import Columns, select_named_columns
from ensemble_kd_jax.data.languages import parse_language
from ensemble_kd_jax.errors import UserError

_IGNORED_MEMBER = re.compile(
    r"(?:^|/)(?:__MACOSX/|\.[^./]|(?:readme|licen[cs]e|citation)(?:\.[^/]*)?$)|/$|\.(?:ids|xml|scores)$", re.IGNORECASE
)
_ENCRYPTED_FLAG = 1


def find_members(path: Path, languages: tuple[str, str], encoding: str, selection: str | None) -> Columns:
    with _open_archive(path) as archive:
        return _select_members(path, archive, languages, selection)[0]


def read_zip(
    path: Path, languages: tuple[str, str], encoding: str = "utf-8", selection: str | None = ""
) -> Iterator[tuple[str, ...]]:
    """Yield the line pairs of the two members whose names end in `languages`. Nothing is extracted."""
    with _open_archive(path) as archive:
        _, members = _select_members(path, archive, languages, selection)
        file_encoding = encodings.resolve_encoding(path, encoding)
        names = [f"{path} ({member.filename})" for member in members]

        def read_member(index: int) -> Iterator[str]:
            with archive.open(members[index]) as member_file:
                stream = cast(io.BufferedReader, member_file)  # It has `peek`, which its annotation lacks.
                yield from map(text.clean_line, text.decode_lines(stream, path, file_encoding, name=names[index]))

        yield from text.align_lines(names, read_member)


@contextlib.contextmanager
def _open_archive(path: Path) -> Iterator[zipfile.ZipFile]:
    with text.open_seekable_input(path) as stream:
        try:
            with zipfile.ZipFile(stream) as archive:
                yield archive
        except (zipfile.BadZipFile, zlib.error, EOFError, OSError, ValueError, NotImplementedError) as error:
            raise UserError(
                f"{path} is truncated, corrupt or not a zip archive ({error}). Copy or download it again."
            ) from error


def _select_members(
    path: Path, archive: zipfile.ZipFile, languages: tuple[str, str], selection: str | None
) -> tuple[Columns, list[zipfile.ZipInfo]]:
    """Select the source and the target member, and check that both can be read in bounded time and memory."""
    members = [member for member in archive.infolist() if not _IGNORED_MEMBER.search(member.filename)]
    names = [member.filename for member in members]
    if len(members) == 1:
        raise UserError(f"{path} has the one file {names[0]!r}, not a file for each language. Extract it first.")
    labels = [_get_label(name, languages) for name in names]
    columns = select_named_columns(str(path), "member", names, languages, selection, labels=labels)
    selected_members = [members[index] for index in columns.indices]
    archive_size = path.stat().st_size
    for member in selected_members:
        name = f"{path} ({member.filename})"
        # zipfile stops at a member's declared size, but bounds its memory only for these two methods.
        if member.flag_bits & _ENCRYPTED_FLAG or member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise UserError(f"{name} is encrypted, or compressed with another method than Deflate. Extract it first.")
        expansion.require_bounded_size(name, member.file_size, min(member.compress_size, archive_size))
    return columns, selected_members


def _get_label(name: str, languages: tuple[str, str]) -> str:
    """Return the part of a member's name that may be its language, as in `Books.de-en.de` and `corpus_de.txt`."""
    label = PurePosixPath(name.lower()).name.removesuffix(".txt").rpartition(".")[2]
    is_language = label in map(str.lower, languages) or parse_language(label, languages)
    return label if is_language else re.split(r"[-_ ]", label)[-1]
