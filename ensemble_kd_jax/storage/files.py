"""Atomic writes, versioned JSON records, content digests and file checksums."""

import functools
import hashlib
import json
import os
import stat
import time
import uuid
import zlib
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from ensemble_kd_jax.errors import UserError

FORMAT_VERSION = 1
_CHECKSUM_BLOCK_BYTES = 1 << 20
_TIMESTAMP_RESOLUTION_SECONDS = 2  # That of the coarsest file systems.

Checksums = Mapping[str, Mapping[str, Any]]  # By relative path: the file's "bytes" and, if known, its "crc32".


class CorruptFileError(UserError):
    """A stored file is missing or differs from what was written. `advice` says how to replace it."""

    def __init__(self, path: Path | str, reason: str, advice: str = "") -> None:
        super().__init__(path, reason, advice)
        self.path = path
        self.reason = reason
        self.advice = advice

    def __str__(self) -> str:
        return f"{self.path} {self.reason}. {self.advice}".rstrip()


class _MissingKeyError(CorruptFileError, KeyError):
    pass


class _Record(dict[str, Any]):
    """A stored JSON object, in which the lookup of a missing key names the file."""

    path: Path | str = "The record"
    advice = ""

    def __missing__(self, key: str) -> Any:
        raise _MissingKeyError(self.path, f"lacks the key {key!r}", self.advice)


def get_cache_directory() -> Path:
    """Return the directory of downloads and compiled programs, which is safe to delete."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "ensemble_kd_jax"


def sync_file(path: Path) -> None:
    """Flush a file's content to disk, so that a record written later cannot outlive it."""
    with path.open("rb+") as file:
        os.fsync(file.fileno())


def refresh_directory(directory: Path) -> None:
    """Invalidate a network file system's cache of a directory that another host writes, by listing it."""
    with suppress(OSError):
        list(directory.parent.iterdir())
        list(directory.iterdir())


@contextmanager
def write_atomically(path: Path, temporary_directory: Path | None = None, *, private: bool = False) -> Iterator[Path]:
    """Yield a temporary path that becomes `path` if, and only if, the block ends without error.

    A file that is replaced keeps its mode and group, and until then only the owner can read the new content.

    Args:
        path: The file to create or replace.
        temporary_directory: Holds the temporary file. It becomes private unless everyone can read the replaced file.
        private: Only the owner may read `path`.
    """
    temporary = (temporary_directory or path.parent) / f".{uuid.uuid4().hex[:12]}.tmp"
    replaced = path.stat() if path.is_file() and not private else None
    if replaced and temporary_directory and replaced.st_mode & 0o044 != 0o044:
        with suppress(PermissionError):  # Some file systems have no modes.
            temporary_directory.chmod(0o700)
    try:
        if replaced or private:
            temporary.touch(0o600, exist_ok=False)
        yield temporary
        sync_file(temporary)
        if replaced:
            copy_permissions(replaced, temporary)
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def copy_permissions(original: os.stat_result, path: Path) -> None:
    """Give `path` the mode and group of `original`. If that group cannot be set, no group has access."""
    mode = stat.S_IMODE(original.st_mode)
    try:
        if path.stat().st_gid != original.st_gid:
            os.chown(path, -1, original.st_gid)
    except OSError:
        mode &= ~stat.S_IRWXG
    with suppress(PermissionError):  # Some file systems have no modes.
        path.chmod(mode)


def remove_temporary_files(directory: Path) -> None:
    """Remove the temporary files of writes that were killed."""
    for path in list(directory.rglob(f".{'[0-9a-f]' * 12}.tmp")):
        path.unlink()


def write_bytes(path: Path, content: bytes, *, private: bool = False) -> None:
    with write_atomically(path, private=private) as temporary:
        temporary.write_bytes(content)


def write_record(path: Path, record: Mapping[str, Any], indent: int | None = 2, *, private: bool = False) -> None:
    """Write a JSON object, stamped with the format version."""
    write_bytes(path, json.dumps({"format": FORMAT_VERSION, **record}, indent=indent).encode() + b"\n", private=private)


def read_record(path: Path, advice: str = "") -> dict[str, Any]:
    """Read what `write_record` wrote, and reject a format that this release does not know.

    A malformed record raises `CorruptFileError` with `advice`, as does the lookup of a missing key at any depth.
    """

    def create_record(items: dict[str, Any]) -> _Record:
        record = _Record(items)
        record.path = path
        record.advice = advice
        return record

    with report_malformed(path, advice):
        record: dict[str, Any] = json.loads(path.read_bytes(), object_hook=create_record)
        if not isinstance(record, dict) or not isinstance(version := record.pop("format", None), int):
            raise ValueError("expected a JSON object with a format number")
    if version != FORMAT_VERSION:
        raise UserError(f"{path} has format {version}; this release reads format {FORMAT_VERSION}. Upgrade it.")
    return record


@contextmanager
def report_malformed(path: Path, advice: str = "") -> Iterator[None]:
    """For a block that parses `path`: a value of the wrong type or syntax raises `CorruptFileError`."""
    try:
        yield
    except (AttributeError, EOFError, TypeError, ValueError) as error:
        raise CorruptFileError(path, f"is corrupt, or was not written by ekd ({error})", advice) from error


def list_files(directory: Path) -> list[Path]:
    """List the files under `directory`, except hidden ones: locks and unfinished writes."""
    return sorted(path for path in directory.rglob("[!.]*") if path.is_file())


def compute_checksums(directory: Path, paths: Iterable[Path]) -> Checksums:
    """Compute the sizes and checksums of `paths`, which are under `directory`."""

    def describe_file(path: Path) -> tuple[str, dict[str, Any]]:
        return path.relative_to(directory).as_posix(), {"bytes": path.stat().st_size, "crc32": _get_crc32(path)}

    with ThreadPoolExecutor() as pool:
        return dict(pool.map(describe_file, paths))


def verify_sizes(directory: Path, checksums: Checksums) -> None:
    """Raise `CorruptFileError` for a file of `checksums` that is missing or has another size. No file is read."""
    for name, expected in checksums.items():
        if not (path := directory / name).is_file():
            raise CorruptFileError(path, "is missing")
        if (byte_count := path.stat().st_size) != expected["bytes"]:
            raise CorruptFileError(
                path, f"has {byte_count:,} bytes, not {expected['bytes']:,}: it was truncated or replaced"
            )


def verify_checksums(directory: Path, checksums: Checksums) -> None:
    """Raise `CorruptFileError` for a file that differs from its entry in `checksums`."""
    verify_sizes(directory, checksums)
    paths = [directory / name for name, expected in checksums.items() if "crc32" in expected]
    for name, actual in compute_checksums(directory, paths).items():
        if actual["crc32"] != (expected := checksums[name]["crc32"]):
            raise CorruptFileError(directory / name, f"is corrupt: its CRC-32 is {actual['crc32']}, not {expected}")


def _get_crc32(path: Path) -> str:
    """A process reads an unchanged file once. A recent file may change again without a new timestamp."""
    status = path.stat()
    if time.time() - status.st_ctime < _TIMESTAMP_RESOLUTION_SECONDS:
        return _compute_crc32.__wrapped__(path)
    return _compute_crc32(path, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


@functools.lru_cache(4096)
def _compute_crc32(path: Path, *_cache_key: int) -> str:
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(_CHECKSUM_BLOCK_BYTES):
            checksum = zlib.crc32(block, checksum)
    return f"{checksum:08x}"


def get_directory_size(directory: Path) -> int:
    """Return the total size in bytes of the files under `directory`."""
    return sum(path.stat().st_size for path in directory.rglob("*") if path.is_file())


def compute_digest(value: Any) -> str:
    """Return the SHA-256 digest of a JSON-serializable value, independent of the order of its keys."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def compute_file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
