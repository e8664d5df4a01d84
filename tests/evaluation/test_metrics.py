"""`ekd evaluate`."""

import csv
import json
import math
import re
import weakref

import pytest
from sacrebleu.metrics import BLEU, CHRF

from ensemble_kd_jax import corpus_scores
from ensemble_kd_jax.data import text
from ensemble_kd_jax.errors import UserError
from ensemble_kd_jax.evaluation.metrics import CHUNK_ROWS, compute_scores, score_rows


@pytest.mark.parametrize("pair", ["en-de", "en-zh"])
@pytest.mark.parametrize(
    ("system", "references"), [("B", "A"), ("B", "B"), ("B", "all"), ("W", "A"), ("W", "B"), ("W", "all")]
)
def test_the_published_wmt22_scores(ekd, shared_data_directory, pair, system, references):
    directory = shared_data_directory / "wmt22-systems"
    language = pair[-2:]
    with (directory / "published-scores.tsv").open() as file:
        rows = csv.DictReader(file, delimiter="\t")
        published = {(row["pair"], row["system"], row["metric"]): float(row["score"]) for row in rows}
    # chrF breaks ties between references by their order, and the published scores have B first.
    flags = [f"--references={directory / pair}/ref-{name}.{language}.gz" for name in references.replace("all", "BA")]
    flags += [f"--hypotheses={directory / pair}/hyp-Online-{system}.{language}.gz", f"--language={language}"]
    scores = json.loads(ekd("evaluate", *flags, "--json"))
    for metric in ("bleu", "chrf"):
        assert scores[metric] == pytest.approx(published[pair, f"Online-{system}", f"{metric}-{references}"], abs=1e-9)


@pytest.mark.parametrize(
    ("language", "tokenizer"), [("de", "13a"), ("zh", "zh"), ("ZH-cn", "zh"), ("zho_Hans", "zh"), ("ja", "ja-mecab")]
)
def test_the_language_selects_the_tokenizer(language, tokenizer):
    if language == "ja":
        pytest.importorskip("MeCab")
    assert f"tok:{tokenizer}" in compute_scores(["a"], [["a"]], language)["signature"]


@pytest.mark.parametrize("language", ["th", "tha_Thai"])
def test_thai_is_scored_by_character(language):
    output = "วันนี้อากาศดี"
    reference = "วันนี้อากาศดีมาก"
    # Every n-gram is right, which leaves the brevity penalty.
    expected = 100 * math.exp(1 - len(reference) / len(output))
    assert compute_scores([output], [[reference]], language)["bleu"] == pytest.approx(expected)


@pytest.mark.parametrize("line", ["你好，世界", "วันนี้อากาศดี"])
def test_unspaced_text_under_another_languages_code_is_rejected(line):
    with pytest.raises(UserError, match="zh or ja, th"):
        compute_scores([line], [[line]], "en-zh")


def test_compound_split_bleu_and_unequal_files(ekd, tmp_path):
    (tmp_path / "out").write_text("Das ist ein US - Bürger.\n", encoding="utf-8")
    (tmp_path / "ref").write_text("Das ist ein US-Bürger.\n", encoding="utf-8")
    command = ["evaluate", "--hypotheses", tmp_path / "out", "--references", tmp_path / "ref", "--language", "de"]
    scores = json.loads(ekd(*command, "--compound-split", "--json"))
    assert scores["bleu"] < 50 and scores["compound_split_bleu"] == pytest.approx(100)
    (tmp_path / "out").write_text("a\nb\n")
    assert "has 2 lines" in ekd(*command, fails=True)


@pytest.mark.parametrize("absent_indices", [(), (0, 7), range(CHUNK_ROWS)])
def test_chunked_scores_with_absent_references_equal_sacrebleus(ekd, pairs, tmp_path, absent_indices):
    first = [target.replace(" ", "-", 1) for _, target in pairs[: CHUNK_ROWS + 20]]
    second = [None if index in absent_indices else f"Ja, {line}" for index, line in enumerate(first)]
    hypotheses = [" ".join(line.split()[:2]) for line in first]
    bleu = BLEU()
    expected = {
        "bleu": bleu.corpus_score(hypotheses, [second, first]).score,
        "chrf": CHRF().corpus_score(hypotheses, [second, first]).score,
        "signature": str(bleu.get_signature()),
    }
    assert corpus_scores(hypotheses, second, first, language="de") == expected

    def split_compounds(lines):
        return [line and re.sub(r"(\S)-(\S)", r"\1 - \2", bleu.tokenizer(line)) for line in lines]

    split_references = [split_compounds(second), split_compounds(first)]
    split_score = BLEU(tokenize="none").corpus_score(split_compounds(hypotheses), split_references).score
    arguments = []
    for index, (flag, lines) in enumerate([("hypotheses", hypotheses), ("references", second), ("references", first)]):
        (tmp_path / str(index)).write_bytes(text.encode_lines(line or "" for line in lines))
        arguments.append(f"--{flag}={tmp_path / str(index)}")
    output = ekd("evaluate", *arguments, "--language=de", "--compound-split", "--json")
    assert json.loads(output) == expected | {"compound_split_bleu": split_score}


def test_scoring_retains_a_bounded_number_of_lines():
    class Line(str):
        """Unlike `str`, it supports weak references."""

    retained_lines = weakref.WeakSet()

    def generate_rows():
        for index in range(2500):
            retained_lines.add(line := Line(f"w{index}"))
            assert len(retained_lines) < 1500
            yield line, line

    assert score_rows(generate_rows(), "de", compound_split=True)["chrf"] == pytest.approx(100)
