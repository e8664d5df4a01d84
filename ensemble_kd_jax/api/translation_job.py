"""The input and the output of `ekd translate`. Both are validated before JAX is imported."""

import contextlib
import itertools
import os
import stat
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from ensemble_kd_jax.data import text
from ensemble_kd_jax.errors import UserError
from ensemble_kd_jax.storage.files import write_atomically


@dataclass(frozen=True)
class TranslationJob:
    chunks: Iterator[Sequence[str]]
    line_count: int | None  # None for an input that can be read only once.
    output_path: Path | None  # None for standard output.
    shard_directory: Path | None  # Holds finished chunks if the output is a regular file, so that the job can resume.

    @classmethod
    def from_paths(
        cls, input_path: Path | None, output_path: Path | None, encoding: str, chunk_size: int
    ) -> "TranslationJob":
        """Validate the paths, where None means the standard stream. A pipe is read from now on, as the model loads."""
        line_count = None
        if input_path and _is_regular_file(input_path):  # A first pass rejects invalid input before any work is done.
            line_count = sum(1 for _ in text.read_lines(input_path, encoding, bounded=True))
        if output_path and (output_path.is_dir() or not output_path.parent.is_dir()):
            raise UserError(f"Cannot write {output_path}: it must be a file in a directory that exists.")
        input_status = input_path.stat() if input_path else os.fstat(sys.stdin.fileno())
        is_file = line_count is not None or (input_path is None and stat.S_ISREG(input_status.st_mode))
        if is_file and output_path and output_path.exists() and os.path.samestat(output_path.stat(), input_status):
            raise UserError(f"{output_path} is both the input and the output; the source text would be lost.")
        shard_directory = None
        if output_path and _is_regular_file(output_path):
            shard_directory = Path(f"{output_path.resolve()}.partial")
        lines = text.read_lines(input_path, encoding, bounded=True)
        if is_file or shard_directory:
            return cls(itertools.batched(lines, chunk_size), line_count, output_path, shard_directory)
        # The writer of a terminal or a pipe may wait for a translation before it sends more lines.
        return cls(text.batch_streamed_lines(lines, chunk_size), line_count, output_path, shard_directory)

    @contextlib.contextmanager
    def open_output(self) -> Iterator[IO[bytes]]:
        """Yield the output stream. A regular file is replaced only if the block ends without error."""
        if self.output_path is None:
            yield sys.stdout.buffer
        elif self.shard_directory is None:
            with self.output_path.open("ab") as stream:
                yield stream
        else:
            self.shard_directory.mkdir(exist_ok=True)
            with write_atomically(self.output_path.resolve(), self.shard_directory) as temporary_path:
                # open_file selects the compression by suffix, so the file has that suffix until it is open.
                is_compressed = self.output_path.suffix.lower() in text.COMPRESSION_SUFFIXES
                initial_path = temporary_path.with_suffix(self.output_path.suffix) if is_compressed else temporary_path
                with text.open_file(initial_path, "wb") as file:
                    if is_compressed:
                        initial_path.replace(temporary_path)
                    yield file


def _is_regular_file(path: Path) -> bool:
    """Whether `path` is, or will be, a regular file and not a pipe or a name like /dev/stdout."""
    return str(path.parent) not in ("/dev", "/dev/fd", "/proc/self/fd") and (path.is_file() or not path.exists())
