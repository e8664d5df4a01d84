"""Finds phrases that a teacher repeats across lines although their sources and references do not contain them."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence

from ensemble_kd_jax.data.languages import UNSPACED_RANGES

MIN_LINE_COUNT = 3
MIN_LINE_FRACTION = 0.002
AFFIX_LENGTH = 20
_CLAUSE_DELIMITER = re.compile(r"""[.,!?:;](?:\s|$)|\s[-–—|]\s|[:()\[\]<>*`"„“”«»。，！？：；（）【】「」،؟।]""")
# In a script without spaces, each character is a token.
_TOKEN = re.compile(rf"[{UNSPACED_RANGES}]|[^\W\d{UNSPACED_RANGES}]+")

Row = tuple[str, str, str]  # A source, its reference or an empty string, and its translation.


def split_tokens(line: str) -> list[str]:
    """The case-folded words of `line`, without digits and punctuation."""
    return _TOKEN.findall(line.casefold())


def find_shared_tokens(tokens: list[str], line: str) -> list[str]:
    """The `tokens` that occur in `line`. A long one may be part of a word, which accepts inflections and compounds."""
    line = line.casefold()
    candidates = [token for token in tokens if token in line]
    if all(len(token) > 3 for token in candidates):
        return candidates
    line_tokens = split_tokens(line)
    return [token for token in candidates if len(token) > 3 or token in line_tokens]


def extract_phrases(line: str) -> set[str]:
    """The clauses of `line` and, for text that no punctuation delimits, its first and last AFFIX_LENGTH characters."""
    clauses = [clause.strip() for clause in _CLAUSE_DELIMITER.split(line)]
    affixes = (line[:AFFIX_LENGTH], line[-AFFIX_LENGTH:]) if len(line) > AFFIX_LENGTH else ()
    return {phrase for phrase in (*clauses, *affixes) if len(phrase) > 1}


def find_boilerplate(sample: Sequence[Row], length_ratio: float) -> set[str]:
    """The phrases that recur in the translations of `sample`, and that neither sources nor references account for.

    `length_ratio` is the number of target characters per source character.
    """
    rows = list({row[0]: row for row in sample if row[2]}.values())
    indices_by_phrase = defaultdict(list)
    for index, (_, _, translation) in enumerate(rows):
        for phrase in extract_phrases(translation):
            indices_by_phrase[phrase].append(index)
    min_line_count = max(MIN_LINE_COUNT, MIN_LINE_FRACTION * len(rows))
    candidates = {
        phrase: indices
        for phrase, indices in indices_by_phrase.items()
        if len(indices) >= min_line_count and not _is_in_references(phrase, [rows[index][1] for index in indices])
    }
    candidates |= _find_unknown_first_words(rows)
    if not candidates:
        return set()
    source_tokens = [set(split_tokens(source)) for source, _, _ in rows]
    corpus_counts = Counter(token for tokens in source_tokens for token in tokens)

    def measure_source_support(indices: list[int]) -> int:
        """The total length of the source tokens that are characteristic of the rows at `indices`."""
        counts = Counter(token for index in indices for token in source_tokens[index])
        return sum(
            len(token)
            for token, count in counts.items()
            if _is_characteristic(count, len(indices), corpus_counts[token], len(rows))
        )

    return {
        phrase
        for phrase, indices in candidates.items()
        if length_ratio * measure_source_support(indices) < 0.3 * sum(map(len, split_tokens(phrase)))
    }


def _find_unknown_first_words(rows: Sequence[Row]) -> dict[str, list[int]]:
    """The row indices of each word that starts over 2% of the translations and occurs in no reference."""
    references = "\n".join(reference for _, reference, _ in rows).strip().casefold()
    indices_by_word = defaultdict(list)
    for index, (_, _, translation) in enumerate(rows if references else ()):
        indices_by_word[translation.partition(" ")[0]].append(index)
    return {
        word: indices
        for word, indices in indices_by_word.items()
        if len(indices) > max(MIN_LINE_COUNT, 0.02 * len(rows))
        and not any(token in references for token in split_tokens(word))
    }


def _is_in_references(phrase: str, references: list[str]) -> bool:
    """Whether `references` contain, on average, at least 40% of `phrase`, measured in characters of its tokens."""
    tokens = split_tokens(phrase)
    length = sum(len(token) for reference in references for token in find_shared_tokens(tokens, reference))
    return length >= 0.4 * len(references) * sum(map(len, tokens))


def _is_characteristic(count: int, row_count: int, corpus_count: int, corpus_row_count: int) -> bool:
    """Whether a token is in many of `row_count` sources, at three times its rate elsewhere in the corpus.

    If those sources are much of the corpus, it suffices that nearly all of them contain the token.
    """
    if 3 * row_count > corpus_row_count and count >= 0.98 * row_count:
        return True
    rate_elsewhere = (corpus_count - count + 1) / (corpus_row_count - row_count + 1)
    return count >= 2 and count / row_count >= max(0.3, 3 * rate_elsewhere)
