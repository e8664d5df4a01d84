"""Detects, from the text alone, translations that do not follow their sources line by line."""

import itertools
from collections.abc import Iterable, Sequence

WINDOW_SIZE = 500
SAMPLE_SIZE = 100  # The rows at the start of a window that are compared.
MIN_SAMPLE_SIZE = 20
ROW_SHIFTS = (-3, -2, -1, 1, 2, 3, MIN_SAMPLE_SIZE // 2)
MAX_SHIFTED_WINDOWS = 3


def find_misalignment(rows: Iterable[tuple[str, str, str]]) -> str | None:
    """Return why (source, reference, translation) `rows` are misaligned, or None if they are aligned.

    A translation should be more similar to its reference than to neighboring ones. Crawled corpora have spans of wrong
    references, so a tenth of the windows may fail, unless consecutive ones match shifted references much better.
    """
    window_count = 0
    shifted_count = 0
    failures = []
    for window in itertools.batched(rows, WINDOW_SIZE):
        unique_rows = list({row[0]: row for row in window[:SAMPLE_SIZE]}.values())
        if len(unique_rows) < MIN_SAMPLE_SIZE:
            continue
        window_count += 1
        sample = [row for row in unique_rows if row[2]]
        references = [_extract_trigrams(reference) for _, reference, _ in sample]
        translations = [_extract_trigrams(translation) for _, _, translation in sample]
        aligned_similarity = _compute_similarity(translations, references)
        shifted_similarity = max(
            _compute_similarity(translations, references[shift:] + references[:shift]) for shift in ROW_SHIFTS
        )
        copy_count = sum(1 for source, reference, translation in sample if source == translation != reference)
        location = f"from {unique_rows[0][0]!r} on"
        if 2 * len(sample) < len(unique_rows):
            failures.append(f"{location}, its lines are mostly blank.")
        elif 2 * copy_count > len(sample):
            failures.append(f"{location}, it repeats the sources.")
        elif aligned_similarity <= 1.1 * shifted_similarity:
            failures.append(f"{location}, its lines are no closer to their references than to others.")
        shifted_count = shifted_count + 1 if shifted_similarity > 2 * aligned_similarity else 0
        if shifted_count == MAX_SHIFTED_WINDOWS:
            return failures[-MAX_SHIFTED_WINDOWS]
    return failures[0] if 10 * len(failures) > window_count else None


def _extract_trigrams(line: str) -> set[str]:
    return {line[start : start + 3] for start in range(max(1, len(line) - 2))}


def _compute_similarity(translations: Sequence[set[str]], references: Sequence[set[str]]) -> float:
    """Sum half the Dice coefficient over pairs of trigram sets."""
    pairs = zip(translations, references, strict=True)
    return sum(len(first & second) / (len(first) + len(second)) for first, second in pairs)
