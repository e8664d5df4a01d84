"""Vectorized chrF, and minimum Bayes risk selection, against sacreBLEU's sentence chrF."""

import random
from collections import Counter

import pytest
from helpers import build_stages
from sacrebleu.metrics import CHRF

from ensemble_kd_jax.data import text
from ensemble_kd_jax.data.corpus import Corpus
from ensemble_kd_jax.errors import UserError
from ensemble_kd_jax.evaluation.chrf import compute_chrf, compute_pairwise_statistics
from ensemble_kd_jax.evaluation.mbr import select_mbr
from ensemble_kd_jax.pipeline import runner
from ensemble_kd_jax.stages.decoding import TranslateCorpusStage

MBR_RUN = {"recipe": "sel", "teachers__l2r": 0, "teachers__r2l": 0, "distil__outputs": "mbr", "vocabulary__size": 400}


def select_with_sacrebleu(candidates):
    candidates = list(filter(None, candidates))
    utilities = [sum(CHRF().sentence_score(line, [other]).score for other in candidates) for line in candidates]
    return candidates[utilities.index(max(utilities))]


def test_statistics_and_scores_equal_sacrebleus():
    rng = random.Random(0)
    rows = [["".join(rng.choices("aab \t\u3000ß語𠀀\0", k=rng.randrange(14))) for _ in range(4)] for _ in range(100)]
    rows[3] = rows[-1] = ["", " ", "", ""]
    statistics = compute_pairwise_statistics(rows, slice(3), slice(2, None))
    metric = CHRF()
    for row, row_statistics in zip(rows, statistics, strict=True):
        for hypothesis, hypothesis_statistics in zip(row[:3], row_statistics, strict=True):
            for reference, actual in zip(row[2:], hypothesis_statistics, strict=True):
                assert [actual.tolist()] == metric._extract_corpus_statistics([hypothesis], [[reference]])
                assert compute_chrf(actual) == pytest.approx(metric.sentence_score(hypothesis, [reference]).score)


def test_duplicates_count_and_empty_candidates_do_not():
    rows = [("ein Hund läuft", "eine Katze", "eine Katze", "ein Hund"), ("", "", "", "ja"), ("",) * 4, tuple("abcd")]
    assert select_mbr(rows) == ["eine Katze", "ja", "", "a"]


@pytest.mark.parametrize("model_count", [1, 2])
def test_the_sel_corpus_has_the_consensus_of_models_and_files(corpus_directory, tmp_path, monkeypatch, model_count):
    pairs = list(text.read_parallel([corpus_directory / "train.en", corpus_directory / "train.de"]))
    references = dict(pairs)
    words = sorted({word for _, target in pairs for word in target.split()})

    def translate_source(source, teacher_name):
        rng = random.Random(source + teacher_name)
        target_words = references[source].split()
        target_words[rng.randrange(len(target_words))] = rng.choice(words)
        return "" if teacher_name == "file-1" and rng.random() < 0.1 else " ".join(target_words)

    def write_translations(stage, work_directory):
        lines = [translate_source(source, stage.name) for source in stage.corpus.read_lines(work_directory, "source")]
        stage.get_output_path(work_directory).write_bytes(text.encode_lines(lines))
        return {"lines": len(lines)}

    monkeypatch.setattr(TranslateCorpusStage, "run", write_translations)
    monkeypatch.setattr(TranslateCorpusStage, "inputs", property(lambda stage: [stage.corpus]))
    for name in ("file-1", "file-2"):
        (tmp_path / name).write_bytes(text.encode_lines(translate_source(source, name) for source, _ in pairs[:600]))
    (tmp_path / "monolingual").write_bytes(text.encode_lines(source for source, _ in pairs[:60]))
    changes = {
        "teachers__l2r": model_count,
        "teachers__files": f"{tmp_path}/file-1,{tmp_path}/file-2",
        "teachers__monolingual": tmp_path / "monolingual",
    }
    stage = build_stages(corpus_directory, **MBR_RUN | changes)["sel-data"]
    runner.run_stages([stage], tmp_path, parallel=1)

    expected = Counter(pairs)
    for teachers in (stage.translations, stage.extra):
        for row in zip(*(teacher.classify_rows(tmp_path, 1.1) for teacher in teachers), strict=True):
            candidates = [translation for (_, _, translation), defect in row if not defect]
            if candidates:
                expected[row[0][0][0], select_with_sacrebleu(candidates)] += 1
    corpus = Corpus.load(stage.get_directory(tmp_path))
    vocabulary = stage.corpus.vocabulary.load_vocabularies(tmp_path).source
    actual = Counter()
    for source, target, source_length, target_length, weight in corpus.pairs.tolist():
        tokens = [corpus.tokens[source:][:source_length].tolist(), corpus.tokens[target:][:target_length].tolist()]
        actual[tuple(vocabulary.decode(tokens))] += weight
    assert actual == expected


def test_two_translations_are_rejected(corpus_directory):
    with pytest.raises(UserError, match=r"at least 3 .* has 2 \(teacher-l2r-1, teacher-r2l-1\)"):
        build_stages(corpus_directory, **MBR_RUN | {"teachers__l2r": 1, "teachers__r2l": 1})
