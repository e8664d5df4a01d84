"""Corpus BLEU and chrF, as sacreBLEU computes them: cased and detokenized."""

import itertools
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int
from sacrebleu.metrics.bleu import BLEU
from sacrebleu.tokenizers.tokenizer_none import NoneTokenizer
from sacrebleu.tokenizers.tokenizer_re import TokenizerRegexp

from ensemble_kd_jax.data.languages import UNSPACED_RANGES, get_primary_code
from ensemble_kd_jax.errors import UserError
from ensemble_kd_jax.evaluation.bootstrap import BootstrapResult, run_paired_bootstrap
from ensemble_kd_jax.evaluation.chrf import compute_chrf, compute_pairwise_statistics

# Each system's hypothesis, then the references. An empty reference is absent if the row has another.
Row = Sequence[str]
_Statistics = Int[np.ndarray, "rows systems counts"]
CHUNK_ROWS = 100
_SHORT_CODES = {"zho": "zh", "chi": "zh", "cmn": "zh", "yue": "zh", "jpn": "ja", "jp": "ja", "kor": "ko"}
_SHORT_CODES |= {"chinese": "zh", "cn": "zh", "japanese": "ja", "korean": "ko"}
# Thai, Lao, Khmer, Burmese, Shan, Tibetan and Dzongkha have no spaces between words, and no sacreBLEU tokenizer.
_CHARACTER_LEVEL_LANGUAGES = {
    "th", "tha", "lo", "lao", "km", "khm", "my", "mya", "bur", "shn", "bo", "bod", "tib", "dz", "dzo",
}  # fmt: skip
_UNSPACED = re.compile(f"[{UNSPACED_RANGES}]")
_HYPHEN = re.compile(r"(\S)-(\S)")


def create_bleu_metric(
    language: str, references: Sequence[Sequence[str]] | None = None, *, sentence_level: bool = False
) -> BLEU:
    """Create a BLEU metric with sacreBLEU's tokenizer for `language`, a code such as zh, zh-CN or zho_Hans."""
    code = get_primary_code(language)
    code = _SHORT_CODES.get(code, code)
    tokenizer = "char" if code in _CHARACTER_LEVEL_LANGUAGES else None
    try:
        return BLEU(
            trg_lang=code, tokenize=tokenizer, force=True, references=references, effective_order=sentence_level
        )
    except RuntimeError as error:
        raise UserError(f"BLEU for {language} needs its tokenizer: pip install 'sacrebleu[{code}]'") from error


def validate_tokenizer(references: Sequence[str], language: str) -> None:
    """Reject text without spaces if the tokenizer of `language` splits at spaces: its BLEU would be near zero."""
    sample = "".join(references[:1000])
    if create_bleu_metric(language).tokenizer_signature == "13a" and 2 * len(_UNSPACED.findall(sample)) > len(sample):
        raise UserError(
            f"The references are in a script without spaces, so BLEU needs their language code and not {language!r}: "
            "zh or ja, th, lo, km, my, shn, bo or dz."
        )


def _extract_bleu_statistics(metric: BLEU, rows: Sequence[Row], system_count: int) -> _Statistics:
    references: list[Any] = [row[system_count:] for row in rows]
    references = [[line or None for line in lines] if any(lines) else lines for lines in references]
    previous_count = getattr(metric, "num_refs", None)
    metric._ref_cache = metric._cache_references(list(zip(*references, strict=True)))
    if previous_count not in (None, metric.num_refs):
        metric.num_refs = -1  # In the signature, a variable number of references.
    statistics = [
        metric._extract_corpus_statistics([row[index] for row in rows], None) for index in range(system_count)
    ]
    # Each tokenizer class would otherwise cache 65,536 lines.
    tokenizer_classes: set[Any] = {type(metric.tokenizer), TokenizerRegexp} - {NoneTokenizer}
    for tokenizer_class in tokenizer_classes:
        tokenizer_class.__call__.cache_clear()
    return np.stack(statistics, axis=1)


def _extract_chrf_statistics(rows: Sequence[Row], system_count: int) -> _Statistics:
    """Return the statistics of each hypothesis against its first reference with the highest chrF."""
    statistics = compute_pairwise_statistics(rows, slice(system_count), slice(system_count, None))
    is_present = np.array([list(map(bool, row[system_count:])) for row in rows])
    best_indices = np.where(is_present[:, None], compute_chrf(statistics), -1).argmax(-1)
    return np.take_along_axis(statistics, best_indices[..., None, None], axis=2)[:, :, 0]


def _validate_references(rows: Sequence[Row], system_count: int, language: str) -> None:
    validate_tokenizer([get_first_reference(row[system_count:]) for row in rows[:1000]], language)


def get_first_reference(references: Sequence[str]) -> str:
    return next(filter(None, references), "")


def score_rows(rows: Iterable[Row], language: str, *, compound_split: bool = False) -> dict[str, Any]:
    """`bleu`, `chrf` and `signature` for one or more rows of a hypothesis and its references, in constant memory.

    `compound_split` adds `compound_split_bleu`: BLEU on tokenized text with hyphenated words split, as older
    English-German papers report it.
    """
    rows = iter(rows)
    sample = list(itertools.islice(rows, 1000))
    _validate_references(sample, 1, language)
    metric = create_bleu_metric(language)
    split_metric = BLEU(tokenize="none", force=True)
    totals: dict[str, Any] = defaultdict(int)
    for chunk in itertools.batched(itertools.chain(sample, rows), CHUNK_ROWS):
        if compound_split:
            split_rows = [[_HYPHEN.sub(r"\1 - \2", metric.tokenizer(line)) for line in row] for row in chunk]
            totals["split"] += _extract_bleu_statistics(split_metric, split_rows, 1).sum((0, 1))
        totals["bleu"] += _extract_bleu_statistics(metric, chunk, 1).sum((0, 1))
        totals["chrf"] += _extract_chrf_statistics(chunk, 1).sum((0, 1))
    results = {
        "bleu": metric._compute_score_from_stats(totals["bleu"].tolist()).score,
        "chrf": float(compute_chrf(totals["chrf"])),
        "signature": str(metric.get_signature()),
    }
    if compound_split:
        results["compound_split_bleu"] = split_metric._compute_score_from_stats(totals["split"].tolist()).score
    return results


def compute_scores(hypotheses: Sequence[str], references: Sequence[Sequence[str]], language: str) -> dict[str, Any]:
    """`score_rows` for `hypotheses` and one or more whole reference sets."""
    return score_rows(zip(hypotheses, *references, strict=True), language)


class Comparison(NamedTuple):
    """Several systems' scores on the same lines."""

    results: dict[str, list[BootstrapResult]]  # By metric, "bleu" or "chrf", then by system.
    sentence_chrf: Float[np.ndarray, "rows systems"]
    signature: str


def compare_outputs(outputs: Sequence[Sequence[str]], references: Sequence[Sequence[str]], language: str) -> Comparison:
    """Score each system's `outputs` against whole reference sets, with a paired bootstrap against the first system."""
    rows = list(zip(*outputs, *references, strict=True))
    _validate_references(rows, len(outputs), language)
    metric = create_bleu_metric(language)
    chunks = list(itertools.batched(rows, CHUNK_ROWS))
    bleu_statistics = np.concatenate([_extract_bleu_statistics(metric, chunk, len(outputs)) for chunk in chunks])
    chrf_statistics = np.concatenate([_extract_chrf_statistics(chunk, len(outputs)) for chunk in chunks])

    def compute_bleu(totals: np.ndarray) -> np.ndarray:
        return np.array([metric._compute_score_from_stats(row).score for row in totals.astype(int).tolist()])

    results = {
        "bleu": run_paired_bootstrap(bleu_statistics, compute_bleu),
        "chrf": run_paired_bootstrap(chrf_statistics, compute_chrf),
    }
    return Comparison(results, compute_chrf(chrf_statistics), str(metric.get_signature()))


def compute_half_bleu(
    systems: Sequence[Sequence[str]], references: Sequence[str], language: str
) -> list[dict[str, float]]:
    """Return each system's `left_bleu` and `right_bleu`, on lines that are split at half their word count."""
    metric = create_bleu_metric(language)
    tokenize = str if metric.tokenizer_signature == "13a" else metric.tokenizer

    def extract_halves(lines: Sequence[str], side: str) -> list[str]:
        halves = []
        for line in lines:
            words = tokenize(line).split()
            middle = len(words) // 2
            halves.append(" ".join(words[:middle] if side == "left" else words[middle:]))
        return halves

    metrics = {side: create_bleu_metric(language, [extract_halves(references, side)]) for side in ("left", "right")}
    return [
        {f"{side}_bleu": metrics[side].corpus_score(extract_halves(lines, side), None).score for side in metrics}
        for lines in systems
    ]


def select_closest(nbest_lists: Sequence[Sequence[str]], references: Iterator[str], language: str) -> Iterator[str]:
    """Yield the first line of each n-best list with the highest sentence BLEU against the next reference."""
    metric = create_bleu_metric(language, sentence_level=True)
    for lines, reference in zip(nbest_lists, references, strict=False):
        scores = {line: metric.sentence_score(line, [reference]).score for line in lines}
        yield max(scores, key=scores.__getitem__)
