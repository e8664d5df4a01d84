"""Formats the result of `ekd inspect`."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import regex

from ensemble_kd_jax.data.reasons import REASON_LABELS

MAX_EXAMPLE_LENGTH = 110
_CONTROL_CHARACTER = regex.compile(r"[\p{Cc}\p{Zl}\p{Zp}\p{Bidi_Control}]")  # A terminal would interpret them.


def format_inspection(data: Mapping[str, Any]) -> str:
    train = data["train"]
    lines = [*_describe_split("train", train, data["languages"])]
    treatment = "dropped" if train["deduplicate"] else "kept, unless data.deduplicate=True"
    lines.append(f"  {train['empty']:,} with an empty side (dropped); {train['duplicates']:,} duplicates ({treatment})")
    if not train["is_complete"]:
        lines.append(f"  The corpus is larger: all counts are for its first {train['pairs']:,} pairs.")
    for split in data["held_out"]:
        lines += _describe_split(split["name"], split, data["languages"])
        lines.append(f"  {split['leaks']:,} training pairs have one of its sources")
    lines += [f"{name}: a run holds out a sample of the training pairs" for name in data["sampled_splits"]]
    lines += ["", *_describe_cleaning(data["cleaning"], train["pairs"], data["languages"])]
    return "\n".join(_CONTROL_CHARACTER.sub(lambda match: ascii(match[0])[1:-1], line) for line in lines)


def _describe_split(name: str, split: Mapping[str, Any], languages: Sequence[str]) -> Iterator[str]:
    yield f"{name}: {split['pairs']:,} pairs in {', '.join(split['files'])}"
    for language, side in zip(languages, (split["source"], split["target"]), strict=True):
        scripts = ", ".join(f"{script} {fraction:.0%}" for script, fraction in side["scripts"].items())
        lengths = "median {median:,}, 95th percentile {p95:,}, maximum {max:,}".format_map(side["characters"])
        yield f"  {language}: {scripts or 'no letters'}; common words: {' '.join(side['common_words'])}"
        yield f"  {' ' * len(language)}  characters: {lengths}"


def _describe_cleaning(cleaning: Mapping[str, Any], train_count: int, languages: Sequence[str]) -> Iterator[str]:
    pair_count = cleaning["pairs"]
    dropped_count = sum(cleaning["dropped"].values())
    subject = "Cleaning" if cleaning["enabled"] else "Cleaning is off. With data.clean=True it"
    scope = f"a random sample of {pair_count:,}" if pair_count < train_count else f"{pair_count:,}"
    yield f"{subject} would drop {dropped_count:,} of {scope} pairs ({dropped_count / pair_count:.1%})."
    yield from cleaning["notes"]
    for reason, count in cleaning["dropped"].items():
        if count:
            yield from ("", f"{count:,} {REASON_LABELS[reason]} ({count / pair_count:.1%}), such as:")
        for pair in cleaning["examples"][reason]:
            for marker, language, line in zip("- ", languages, pair, strict=True):
                ellipsis = "…" if len(line) > MAX_EXAMPLE_LENGTH else ""
                yield f"  {marker} {language}: {line[:MAX_EXAMPLE_LENGTH]}{ellipsis}"
