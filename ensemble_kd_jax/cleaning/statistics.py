"""Summarizes the lengths, scripts and words of one side of a corpus."""

import unicodedata
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import regex

from ensemble_kd_jax.data.languages import UNSPACED_RANGES

MAX_LINE_COUNT = 5_000  # Whose characters and words are counted.
MIN_SCRIPT_FRACTION = 0.01
COMMON_WORD_COUNT = 8
_WORD = regex.compile(rf"[{UNSPACED_RANGES}]\p{{M}}*|\p{{L}}[\p{{L}}\p{{M}}]*")


def summarize_lines(lines: Sequence[str]) -> dict[str, Any]:
    """Return the length percentiles of `lines` in characters, the fraction of each script, and the common words."""
    lengths = np.percentile([len(line) for line in lines], [50, 95, 100], method="nearest")
    text = " ".join(lines[:MAX_LINE_COUNT])
    scripts: Counter[str] = Counter()
    for character, count in Counter(text).items():
        if character.isalpha():
            scripts[unicodedata.name(character, "other").split()[0].title().replace("Cjk", "Han")] += count
    fractions = {script: count / scripts.total() for script, count in scripts.most_common()}
    return {
        "characters": dict(zip(("median", "p95", "max"), map(int, lengths), strict=True)),
        "scripts": {script: fraction for script, fraction in fractions.items() if fraction >= MIN_SCRIPT_FRACTION},
        "common_words": [word for word, _ in Counter(_WORD.findall(text.lower())).most_common(COMMON_WORD_COUNT)],
    }
