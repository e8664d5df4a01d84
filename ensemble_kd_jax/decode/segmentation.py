"""Splits a line into sources that fit a model, and joins their translations."""

import enum
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import regex

from ensemble_kd_jax.data.normalization import NO_BREAK_SPACE, normalize_text
from ensemble_kd_jax.data.sentences import split_sentences
from ensemble_kd_jax.data.vocabulary import Vocabulary
from ensemble_kd_jax.decode.hypothesis import Source


class _Break(enum.IntEnum):
    """The kinds of offset at which a sentence can be split, best first."""

    SENTENCE_PUNCTUATION = enum.auto()
    CLAUSE_PUNCTUATION = enum.auto()
    SPACE = enum.auto()
    UNSPACED_SCRIPT = enum.auto()
    OTHER_PUNCTUATION = enum.auto()
    NO_BREAK_SPACE = enum.auto()
    INSIDE_WORD = enum.auto()
    INSIDE_PROTECTED_SPAN = enum.auto()
    INSIDE_GRAPHEME = enum.auto()


_CLOSERS = r"[\p{Quotation_Mark}\p{Pe}]{0,3}"
_UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Line_Break=Complex_Context}]"
# A break is at the end of a match. The period after a short word is probably an abbreviation's.
_BREAK_PATTERNS = {
    _Break.SENTENCE_PUNCTUATION: rf"(?:[\p{{Ll}}\p{{Lo}}]{{3}}\.|(?!\.)[\p{{STerm}}…]){_CLOSERS} |[。！？]{_CLOSERS}",
    _Break.CLAUSE_PUNCTUATION: rf"\p{{Terminal_Punctuation}}(?<!\.){_CLOSERS} |[，；：、]",
    _Break.SPACE: " ",
    _Break.UNSPACED_SCRIPT: rf"{_UNSPACED}(?=\w)",
    _Break.OTHER_PUNCTUATION: r"\p{P}(?=\w)",
    _Break.NO_BREAK_SPACE: NO_BREAK_SPACE,
}
_PROTECTED_SPAN = regex.compile(
    r"""
    (?:(?<![a-z])[a-z]+://|www\.) [^\s，。；！？、]+                  # A URL.
    | (?<![-+.@\w]) [-+.@a-z0-9_]+ [.@] [a-z0-9] [!-~]*           # An e-mail address or a host name.
    | \d+ (?:[-.,:/'’，：．]\d+ | \s\d{3}(?!\d))* %?               # A number.
    | \S [\u180e\u202f] \w+                                       # A Mongolian suffix.
    """,
    regex.VERBOSE | regex.IGNORECASE,
)
_GRAPHEME = regex.compile(r"\p{Regional_Indicator}{2}|\X")  # \X alone is quadratic in a run of flags.
_UNSPACED_END = regex.compile(rf"[\u3000-\u30ff\u3400-\u9fff\uff00-\uffef](?:{_CLOSERS}|…{{1,4}}{_CLOSERS})$")


def split_line(line: str, vocabulary: Vocabulary, language: str, max_length: int) -> list[Source]:
    """Encode the parts that `split_text` makes of `line`, each with at most `max_length` subwords."""
    line = normalize_text(line, keep_no_break_spaces=True)
    _, text = vocabulary.split_language_code(line)
    code = line.removesuffix(text)  # Marian's target language code, such as >>de<<, which each part repeats.

    @functools.cache
    def encode_part(part: str) -> Source:
        return tuple(vocabulary.encode([f"{code} {part}"])[0])

    parts = split_text(text, language, lambda part: len(encode_part(part)) <= max_length)
    return list(filter(None, map(encode_part, parts)))


def split_text(text: str, language: str, is_short_enough: Callable[[str], bool]) -> list[str]:
    """Split normalized `text` into sentences, and each of those in two until all parts are short enough."""

    def split_range(start: int, end: int, breaks: np.ndarray | None = None) -> Iterator[str]:
        if is_short_enough(text[start:end]) or end - start == 1:
            yield text[start:end]
            return
        breaks = _classify_breaks(text[start:end]) if breaks is None else breaks
        offset = _select_break(breaks)
        yield from split_range(start, start + offset, breaks[: offset + 1])
        yield from split_range(start + offset, end, breaks[offset:])

    offsets = itertools.accumulate(map(len, split_sentences(text.replace(NO_BREAK_SPACE, " "), language)), initial=0)
    return [part for start, end in itertools.pairwise(offsets) for part in split_range(start, end)]


def _classify_breaks(text: str) -> np.ndarray:
    """The _Break of each offset from 0 to len(text)."""
    breaks = np.full(len(text) + 1, _Break.INSIDE_WORD)
    for kind, pattern in reversed(_BREAK_PATTERNS.items()):
        breaks[[match.end() for match in regex.finditer(pattern, text)]] = kind
    for match in _PROTECTED_SPAN.finditer(text):
        breaks[match.start() + 1 : match.end()] = _Break.INSIDE_PROTECTED_SPAN
    is_inside_grapheme = np.ones(len(breaks), bool)
    is_inside_grapheme[[match.end() for match in _GRAPHEME.finditer(text)]] = False
    return np.where(is_inside_grapheme, _Break.INSIDE_GRAPHEME, breaks)


def _select_break(breaks: np.ndarray) -> int:
    """The interior offset of the best kind, and of those the closest to the middle."""
    length = len(breaks) - 1
    distances = np.abs(np.arange(1, length) - length / 2)
    inner_breaks = breaks[1:-1]
    # Outside the middle half, any break between words ranks below those inside it.
    demoted_breaks = np.maximum(inner_breaks, _Break.UNSPACED_SCRIPT)
    ranks = np.where(distances > length / 4, demoted_breaks, inner_breaks)
    return int(np.argmin(ranks * length + distances)) + 1


def join_parts(parts: Sequence[str]) -> str:
    """Join with spaces, except after Chinese or Japanese text."""
    return "".join(part if _UNSPACED_END.search(part) else part + " " for part in parts).removesuffix(" ")
