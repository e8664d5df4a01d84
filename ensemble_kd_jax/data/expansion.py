"""Rejects compressed input that expands far more than any text does, before it fills the memory or the disk."""

import io
import zlib
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO

from ensemble_kd_jax.errors import UserError

UNCHECKED_BYTES = 64 << 20  # Output of this size is accepted at any ratio.
MAX_RATIO = 100  # Text compresses 3 to 10 times, and TMX up to about 30 times.
# xz and zstd also remove repetitions that are megabytes apart, as in a corpus that is concatenated with itself.
MAX_LONG_RANGE_RATIO = 5000
_MAX_BLOCK_RATIO = 30
_BLOCK_SIZE = 1 << 16
_READ_AHEAD_BYTES = 1 << 18  # A decompressor may have read this much more than it has decoded.


def require_bounded_size(name: object, size: int, compressed_size: int, max_ratio: int = MAX_RATIO) -> None:
    """Raise UserError if `size` exceeds both UNCHECKED_BYTES and `max_ratio` times `compressed_size`."""
    if size > max(UNCHECKED_BYTES, max_ratio * compressed_size):
        raise _create_error(name, max_ratio)


def _create_error(name: object, max_ratio: int) -> UserError:
    return UserError(
        f"{name} expands to over {UNCHECKED_BYTES >> 20} MB and over {max_ratio:,} times its size, which text does "
        "not: it may be a decompression bomb. If you trust it, convert it to an uncompressed text file."
    )


def limit_expansion(name: object, stream: BinaryIO, get_compressed_size: Callable[[], int]) -> io.BufferedReader:
    """Wrap a decompressing `stream`, which has consumed `get_compressed_size()` bytes at any time."""
    return io.BufferedReader(_BlockReader(_read_blocks(name, stream, get_compressed_size)), _BLOCK_SIZE)


def _read_blocks(name: object, stream: BinaryIO, get_compressed_size: Callable[[], int]) -> Iterator[bytes]:
    """Yield the blocks of `stream`. Repetitive ones are withheld until they end, so a bomb's are never parsed."""
    size = 0
    pending_blocks = []
    while block := stream.read(_BLOCK_SIZE):
        size += len(block)
        pending_blocks.append(block)
        compressed_size = get_compressed_size()
        require_bounded_size(name, size, compressed_size, MAX_LONG_RANGE_RATIO)
        is_plausible = size <= MAX_RATIO * (compressed_size - _READ_AHEAD_BYTES)
        if is_plausible or len(block) <= _MAX_BLOCK_RATIO * len(zlib.compress(block, 1)):
            yield from pending_blocks
            pending_blocks.clear()
        elif len(pending_blocks) * _BLOCK_SIZE > UNCHECKED_BYTES:
            raise _create_error(name, MAX_RATIO)
    yield from pending_blocks


class _BlockReader(io.RawIOBase):
    def __init__(self, blocks: Iterator[bytes]) -> None:
        self._blocks = blocks
        self._block = io.BytesIO()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if byte_count := self._block.readinto(buffer):
            return byte_count
        self._block = io.BytesIO(next(self._blocks, b""))
        return self._block.readinto(buffer)
