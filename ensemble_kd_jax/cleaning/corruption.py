"""Corrupts pairs on purpose, to give the detectors examples of each kind of noise."""

import random
import re
import string
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ensemble_kd_jax.cleaning.tokens import Pair
from ensemble_kd_jax.data.languages import UNSPACED_RANGES

MIN_UNIT_COUNT = 4  # A line with fewer words or characters is not truncated, shuffled or spliced.
_UNSPACED = re.compile(f"[{UNSPACED_RANGES}]")


class _Context(NamedTuple):
    """What a line may be corrupted with."""

    other_side: str
    unrelated_lines: Sequence[str]  # In the line's language.
    rng: random.Random


class Corruption(NamedTuple):
    reason: str  # Under which the pairs that resemble its examples are dropped.
    side: int
    corrupt_line: Callable[[str, _Context], str | None]
    feature_groups: tuple[str, ...]  # The fields of `Features` that its detector reads.

    def corrupt_pair(self, pair: Pair, unrelated_pairs: Sequence[Pair], rng: random.Random) -> Pair | None:
        """Return the corrupted pair, or None if `pair` is unsuitable."""
        context = _Context(pair[1 - self.side], [other[self.side] for other in unrelated_pairs], rng)
        line = self.corrupt_line(pair[self.side], context)
        if line is None or line == pair[self.side]:
            return None
        return (pair[0], line) if self.side else (line, pair[1])


def _split_line(line: str) -> tuple[list[str], str]:
    """Return the words of `line`, or its characters if its script has no spaces, and their separator."""
    return (list(line), "") if _UNSPACED.search(line) else (line.split(), " ")


def _splice_lines(first: str, second: str) -> str | None:
    """Join the first half of `first` and the second half of `second`."""
    first_units, first_separator = _split_line(first)
    second_units, second_separator = _split_line(second)
    if min(len(first_units), len(second_units)) < MIN_UNIT_COUNT:
        return None
    head = first_separator.join(first_units[: len(first_units) // 2])
    return f"{head} {second_separator.join(second_units[len(second_units) // 2 :])}"


def _copy_second_half(line: str, context: _Context) -> str | None:
    return _splice_lines(line, context.other_side)


def _replace_second_half(line: str, context: _Context) -> str | None:
    return _splice_lines(line, context.unrelated_lines[0])


def _replace_line(line: str, context: _Context) -> str:
    if context.rng.random() < 0.5:  # Sentence aligners match lengths.
        return min(context.unrelated_lines, key=lambda other: abs(len(other) - len(line)))
    return context.unrelated_lines[0]


def _truncate_line(line: str, context: _Context) -> str | None:
    units, separator = _split_line(line)
    if len(units) < MIN_UNIT_COUNT:
        return None
    fraction = context.rng.uniform(0.2, 0.7)
    if context.rng.random() < 0.5:  # A limit in characters cuts inside a word.
        return line[: round(len(line) * fraction)].rstrip()
    return separator.join(units[: round(len(units) * fraction)])


def _omit_last_words(line: str, context: _Context) -> str | None:
    """Truncate `line`, but keep its final punctuation."""
    prefix = _truncate_line(line, context)
    return prefix + line[-1] if prefix and not line[-1].isalnum() else None


def _omit_first_words(line: str, context: _Context) -> str | None:
    units, separator = _split_line(line)
    start = round(len(units) * context.rng.uniform(0.3, 0.7))
    return separator.join(units[start:]) if len(units) >= MIN_UNIT_COUNT else None


def _append_line(line: str, context: _Context) -> str:
    return f"{line} {context.unrelated_lines[0]}"


def _prepend_line(line: str, context: _Context) -> str:
    return f"{context.unrelated_lines[0]} {line}"


def _shuffle_line(line: str, context: _Context) -> str | None:
    end = len(line) if line[-1].isalnum() else -1  # Moving the final punctuation would make the example too easy.
    units, separator = _split_line(line[:end])
    return separator.join(context.rng.sample(units, len(units))) + line[end:] if len(units) >= MIN_UNIT_COUNT else None


def _randomize_line(line: str, context: _Context) -> str:
    """Return unknown words, like those of a language that is too rare in the corpus to form a cluster."""
    return "".join(context.rng.choices(string.ascii_lowercase + " " * 6, k=len(line)))


_COVERAGE_FEATURES = ("lexical", "length", "boundary")
# The easiest to detect come first, since noise that resembles several counts toward the first.
CORRUPTIONS = (
    Corruption("misaligned", 1, _replace_line, ("lexical", "length")),
    Corruption("misordered", 0, _shuffle_line, ("source_order",)),
    Corruption("misordered", 1, _shuffle_line, ("target_order",)),
    *(Corruption("wrong_language", side, _randomize_line, ("lexical",)) for side in (0, 1)),
    Corruption("copy", 1, _copy_second_half, ("lexical",)),
    *(
        Corruption("truncated", side, corrupt_line, _COVERAGE_FEATURES)
        for corrupt_line in (_truncate_line, _append_line, _prepend_line, _omit_first_words, _omit_last_words)
        for side in (0, 1)
    ),
    Corruption("misaligned", 1, _replace_second_half, _COVERAGE_FEATURES),
)
