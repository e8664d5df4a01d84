"""The reasons for which cleaning drops a training pair."""

from collections.abc import Mapping

# A pair that has several reasons is counted under the first.
REASON_LABELS = {
    "copy": "copies of the source",
    "junk": "junk",
    "wrong_language": "in a wrong language",
    "misaligned": "misaligned",
    "misordered": "with misordered words",
    "truncated": "with missing or extra text",
    "leak": "leaks of a validation or test source",
}


def format_reason_counts(counts: Mapping[str, int]) -> str:
    """List the non-zero `counts`, which are by key of REASON_LABELS."""
    return ", ".join(f"{count:,} {REASON_LABELS[reason]}" for reason, count in counts.items() if count)
