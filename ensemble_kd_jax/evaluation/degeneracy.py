"""Classifies a teacher's degenerate translations, judged against their sources and references."""

import re
from collections.abc import Sequence

import numpy as np

from ensemble_kd_jax.evaluation import boilerplate
from ensemble_kd_jax.evaluation.boilerplate import Row, split_tokens

# The keys are stored in stage results. The values complete an error message.
DEFECTS = {
    "empty": "it is empty",
    "repetitive": "it repeats itself",
    "copied": "it repeats the sources",
    "boilerplate": "it contains boilerplate",
    "truncated": "it is far too short",
    "overlong": "it is far too long",
}
MAX_LOOP_PERIOD = 60
MAX_LENGTH_FACTOR = 2.5  # Relative to both the reference and the length that the source predicts.
MAX_LENGTH_FACTOR_WITHOUT_REFERENCE = 3.0
LENGTH_TOLERANCE = 5  # In characters; it exempts very short sentences.
_LOOP = re.compile(rf"(.{{2,{MAX_LOOP_PERIOD}}}?)\1{{3,}}")
_TRIPLE = re.compile(r"([^\W\d].{1,30}?|[\u3040-\u9fff])\W{0,3}\1\W{0,3}\1", re.IGNORECASE)


class DefectClassifier:
    """The classifier for one teacher, whose boilerplate is learned from a `sample` of its rows.

    `length_ratio` is the number of target characters per source character in parallel text.
    """

    def __init__(self, sample: Sequence[Row], length_ratio: float) -> None:
        self.boilerplate = boilerplate.find_boilerplate(sample, length_ratio)
        self._boilerplate_pattern = re.compile("|".join(map(re.escape, self.boilerplate)))
        self._length_ratio = length_ratio
        # In tasks such as error correction, many references equal their sources.
        self._allows_copies = 5 * sum(source == reference for source, reference, _ in sample) > len(sample)

    def classify_rows(self, rows: Sequence[Row]) -> list[str | None]:
        """For each (source, reference, translation), its key in DEFECTS, or None if the translation is acceptable."""
        loop_indices = _find_loop_candidates([row[2] for row in rows])
        return [
            "repetitive" if index in loop_indices and _has_spurious_loop(*row) else self._classify_row(*row)
            for index, row in enumerate(rows)
        ]

    def _classify_row(self, source: str, reference: str, translation: str) -> str | None:
        if not translation:
            return "empty"
        if translation == reference:
            return None
        if source[:-1].lower() in translation.lower() and not self._allows_copies and _is_copy(source, reference):
            return "copied"
        if self.boilerplate and self._has_boilerplate(source, reference, translation):
            return "boilerplate"
        length = len(translation)
        predicted_length = self._length_ratio * len(source)
        reference_length = len(reference) or predicted_length
        may_repeat = length > 1.5 * reference_length or translation.count(translation[: 1 + length // 5]) > 1
        if may_repeat and _is_redundant(source, reference, translation):
            return "repetitive"
        factor = MAX_LENGTH_FACTOR if reference else MAX_LENGTH_FACTOR_WITHOUT_REFERENCE
        if factor * length + LENGTH_TOLERANCE < min(reference_length, predicted_length):
            return "truncated"
        if length > factor * (max(reference_length, predicted_length) + LENGTH_TOLERANCE):
            return "overlong"
        return None

    def _has_boilerplate(self, source: str, reference: str, translation: str) -> bool:
        if not self._boilerplate_pattern.search(translation):
            return False
        phrases = self.boilerplate & {translation.partition(" ")[0], *boilerplate.extract_phrases(translation)}
        return any(phrase not in reference and phrase not in source for phrase in phrases)


def find_looping_lines(sources: Sequence[str], translations: Sequence[str]) -> list[int]:
    """The indices of the `translations` that repeat themselves, unless their `sources` do too."""
    loop_indices = _find_loop_candidates(translations)
    return [
        index
        for index, (source, translation) in enumerate(zip(sources, translations, strict=True))
        if (index in loop_indices and _has_spurious_loop(source, "", translation))
        or _is_redundant(source, "", translation)
    ]


def _is_copy(source: str, reference: str) -> bool:
    """Whether `source` needs translating, unlike a name, number or URL, so that an output containing it is a copy."""
    tokens = split_tokens(source)
    if reference:
        shared_count = len(boilerplate.find_shared_tokens(tokens, reference))
        return len(tokens) >= 2 and 2 * shared_count < len(tokens)
    common_words = [word for word in source.split() if word.rstrip(".,!?").isalpha() and not word[0].isupper()]
    is_unspaced_sentence = len(tokens) >= 6 and 2 * len(tokens) > len(source)
    return is_unspaced_sentence or (len(common_words) >= 2 and len(tokens) >= 3)


def _find_loop_candidates(lines: Sequence[str]) -> set[int]:
    """The indices of a superset of the lines that match _LOOP, which is too slow to apply to every line."""
    code_points = np.frombuffer(" \n".join([*lines, ""]).encode("utf-32-le"), "<u4").astype(np.uint8)
    line_ends = np.cumsum([len(line) + 2 for line in lines])
    indices: set[int] = set()
    for period in range(2, MAX_LOOP_PERIOD + 1):
        # is_run[i]: the `run_length` characters from i on equal those one period later.
        is_run = code_points[period:] == code_points[:-period]
        run_length = 1
        while run_length < 3 * period and (run_length != 16 or is_run.any()):
            shift = min(run_length, 3 * period - run_length)
            is_run = is_run[shift:] & is_run[:-shift]
            run_length += shift
        if is_run.any():
            indices.update(np.searchsorted(line_ends, np.flatnonzero(is_run), "right").tolist())
    return indices


def _measure_loop(line: str) -> int:
    """The length of the longest span of four or more equal units. Short runs of digits or punctuation are ignored."""
    spans = (match[0] for match in _LOOP.finditer(line + " "))
    return max((len(span) for span in spans if len(span) > 24 or split_tokens(span)), default=0)


def _has_spurious_loop(source: str, reference: str, translation: str) -> bool:
    if not (loop_length := _measure_loop(translation)):
        return False
    # Three repetitions in a source may legitimately become four.
    if not _TRIPLE.search(f"{source}\n{reference}"):
        return True
    return loop_length > 4 * max(_measure_loop(source), _measure_loop(reference), 6)


def _measure_redundancy(line: str) -> float:
    """The fraction of the byte n-grams of `line` that are duplicates: about 0.5 for a sentence written twice."""
    data = line.encode()
    size = min(10, max(4, len(data) // 10))
    ngrams = [data[start : start + size] for start in range(len(data) - size + 1)]
    return 1 - len(set(ngrams)) / len(ngrams) if ngrams else 0


def _is_redundant(source: str, reference: str, translation: str) -> bool:
    redundancy = _measure_redundancy(translation)
    if redundancy < 0.38:
        return False
    return redundancy > 0.3 + max(_measure_redundancy(source.casefold()), _measure_redundancy(reference.casefold()))
