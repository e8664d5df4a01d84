"""External teachers, monolingual text for teachers, and the validation of their output."""

import gzip
import random
import shutil
from collections import Counter

import pytest
import sacrebleu
from helpers import (
    assert_merged_corpus_equals,
    build_run_arguments,
    build_stages,
    find_stage_directory,
    read_merged_corpus,
    read_report,
)

from ensemble_kd_jax.config.data import VocabularyConfig
from ensemble_kd_jax.data import text
from ensemble_kd_jax.data.vocabulary import Vocabulary, VocabularyPair
from ensemble_kd_jax.errors import UserError
from ensemble_kd_jax.evaluation.degeneracy import DefectClassifier
from ensemble_kd_jax.evaluation.misalignment import find_misalignment
from ensemble_kd_jax.models.loading import save_ensemble
from ensemble_kd_jax.pipeline import runner
from ensemble_kd_jax.stages.decoding import TranslateCorpusStage
from ensemble_kd_jax.stages.training import FineTuneStage, TrainStage

SHORT_SEL_RUN = {"recipe": "sel", "teachers__l2r": 0, "teachers__r2l": 0, "control": False, "train__steps": 2}
# Reuses the first teacher of the finished run.
FINISHED_TEACHER = SHORT_SEL_RUN | {"teachers__l2r": 1, "train__steps": 300, "distil__steps_factor": 0.01}


@pytest.fixture
def rows(corpus_directory):
    return list(text.read_parallel([corpus_directory / "train.en", corpus_directory / "train.de"]))


def test_a_compressed_teacher_file_is_aligned_with_the_retained_pairs(ekd, corpus_directory, rows, tmp_path):
    data_directory = shutil.copytree(corpus_directory, tmp_path / "data")
    raw_rows = [("", "Leer."), rows[0], ("The dog. " * 200, "Lang."), *rows]
    for language, lines in zip(("en", "de"), zip(*raw_rows, strict=True), strict=True):
        (data_directory / f"train.{language}").write_bytes(text.encode_lines(lines))
    lines = [f"{reference[:-1]}!" for _, reference in raw_rows[:-1]] + [""]
    path = tmp_path / "system.TXT.gz"
    path.write_bytes(gzip.compress("".join(f" {line}\r\n" for line in [*lines, ""]).encode("utf-8-sig")))
    ekd(
        *build_run_arguments(
            data_directory, tmp_path / "work", **SHORT_SEL_RUN, teachers__files=path, data__deduplicate=True
        )
    )
    teacher_rows = [(source, f"{reference[:-1]}!") for source, reference in rows[:-1]]
    assert read_merged_corpus(tmp_path / "work") == Counter(rows + teacher_rows)
    report = read_report(tmp_path / "work")
    assert report["outputs"] == {"file-1": {"lines": 600, "empty": 1, "cut": 0, "looping": 0}}
    assert report["data"]["train"] == {"pairs": 600, "dropped_empty": 1, "dropped_long": 0, "dropped_duplicates": 1}
    assert sum(report["cleaning"]["train"]["dropped"].values()) == 1


@pytest.mark.parametrize(
    ("build_lines", "message"),
    [
        (lambda _, targets: targets[1:], "has 599 lines, but must have one for each of the 600"),
        (lambda _, targets: [*targets, "Mehr."], "has 601 lines"),
        (lambda _, targets: targets[:300] + targets[301:] + targets[:1], "no closer to their references"),
        (lambda _, targets: random.Random(0).sample(targets, len(targets)), "no closer to their references"),
        (lambda sources, _: sources, "repeats the sources"),
        (lambda _, targets: targets[:500] + ("",) * 100, "mostly blank"),
        (lambda _, targets: [" ".join([line] * 4) for line in targets], "system) is degenerate in 600 of 600"),
        (lambda _, targets: [f"Gern! Hier ist der Satz: {line}" for line in targets], "in 600 it contains boilerplate"),
    ],
)
def test_a_misaligned_file_is_rejected_before_training(ekd, corpus_directory, rows, tmp_path, build_lines, message):
    path = tmp_path / "system"
    path.write_bytes(text.encode_lines(build_lines(*zip(*rows, strict=True))))
    assert message in ekd(*build_run_arguments(corpus_directory, tmp_path / "work", teachers__files=path), fails=True)
    assert not list(tmp_path.glob("work/stages/teacher*"))


def test_degenerate_lines_of_an_n_best_file_are_dropped_and_counted(corpus_directory, rows, tmp_path):
    lines = [f"{reference[:-1]}!" for _, reference in rows]
    lines[:150] = [f"Sure! Here is the translation: {line}" for line in lines[:150]]
    lines[150:154] = ["", rows[151][0], "der " * 9, "Ja"]
    path = tmp_path / "system"
    path.write_bytes(text.encode_lines(f"{index} ||| {line} ||| F0= -1.2 ||| -0.3" for index, line in enumerate(lines)))
    sel_corpus = build_stages(corpus_directory, **SHORT_SEL_RUN, teachers__files=path, vocabulary__size=400)["sel-data"]
    runner.run_stages([sel_corpus], tmp_path, parallel=1)
    results = sel_corpus.read_results(tmp_path)
    expected = {"empty": 1, "repetitive": 1, "copied": 1, "boilerplate": 150, "truncated": 1, "overlong": 0}
    assert results["degenerate"] == {"file-1": {"lines": 600, **expected}}
    assert (results["dropped_degenerate"], results["pairs"]) == (154, 1200 - 154)


@pytest.mark.parametrize(
    ("name", "steps", "loop_fraction"),
    [
        ("decode-extra-teacher-l2r-1", 300, 0.25),
        ("decode-branch-backward-extra", 300, 0.25),
        ("decode-branch-r2l", 300, 0.75),
        ("decode-teacher-l2r-1", 4, 1),
    ],
)
def test_every_trained_teacher_is_filtered(corpus_directory, rows, tmp_path, monkeypatch, name, steps, loop_fraction):
    loop_count = round(loop_fraction * len(rows))

    def write_translations(stage, work_directory):
        lines = [row[0] if "backward" in stage.name else row[1] for row in rows]
        if stage.name == name:
            lines[:loop_count] = ["und und und und und"] * loop_count
        stage.get_output_path(work_directory).write_bytes(text.encode_lines(lines))
        return {"lines": len(lines)}

    monkeypatch.setattr(TranslateCorpusStage, "run", write_translations)
    for stage_class in (TrainStage, FineTuneStage):
        monkeypatch.setattr(stage_class, "run", lambda stage, work_directory: {})
    changes = {"teachers__monolingual": corpus_directory / "train.en", "train__steps": steps, "vocabulary__size": 400}
    sel_corpus = build_stages(corpus_directory, recipe="cheap", **changes)["sel-data"]
    if loop_fraction == 0.75:
        with pytest.raises(UserError, match=f"stage {name}-.* is degenerate in 450 of 600"):
            runner.run_stages([sel_corpus], tmp_path, parallel=1)
        return
    runner.run_stages([sel_corpus], tmp_path, parallel=1)
    results = sel_corpus.read_results(tmp_path)
    assert results["degenerate"][name.removeprefix("decode-")]["repetitive"] == loop_count
    assert results["dropped_degenerate"] == loop_count
    assert results["pairs"] == len(rows) * (1 + len(results["degenerate"])) - loop_count


@pytest.mark.parametrize("language", ["de", "zh"])
def test_real_systems_pass_the_check_and_fail_it_when_shifted(shared_data_directory, language):
    names = "test.en.gz", f"ref-A.{language}.gz", f"hyp-Online-B.{language}.gz"
    directory = shared_data_directory / "wmt22-systems" / f"en-{language}"
    sources, references, lines = (list(text.read_lines(directory / name)) for name in names)
    assert find_misalignment(zip(sources, references, lines, strict=True)) is None
    shifted = list(zip(sources, references, lines[1:], strict=False))
    assert find_misalignment(list(zip(sources, references, lines, strict=True)) * 15 + shifted)


def test_a_teacher_with_another_vocabulary_translates_monolingual_text_too(
    ekd, make_model, pairs, corpus_directory, rows, tmp_path, monkeypatch
):
    vocabulary = Vocabulary.from_lines((line for pair in pairs for line in pair), VocabularyConfig(size=330))
    members = [make_model(seed, vocabularies=VocabularyPair(vocabulary, vocabulary)) for seed in (0, 1)]
    save_ensemble(tmp_path / "model", members)
    extra_lines = [
        next(text.read_lines(corpus_directory / "test.en")).upper(),
        "",
        "A new dog.",
        "The dog sees it. " * 80,
    ]
    (tmp_path / "extra").write_bytes(text.encode_lines(extra_lines))
    work_directory = tmp_path / "work"
    changes = SHORT_SEL_RUN | {"teachers__models": tmp_path / "model", "teachers__monolingual": tmp_path / "extra"}
    arguments = build_run_arguments(
        corpus_directory, work_directory, **changes, data__limit=20, decode__length_ratio=0.5
    )
    assert "The output of outside-1" in ekd(*arguments, fails=True)  # Its weights are random.
    monkeypatch.setattr(DefectClassifier, "classify_rows", lambda classifier, rows: [None] * len(rows))
    ekd(*arguments, "--config.distil.reference=False")
    merged_corpus = read_merged_corpus(work_directory)
    expected_sources = [source for source, _ in rows[:20]] + ["A new dog."]
    assert Counter(source for source, _ in merged_corpus.elements()) == Counter(expected_sources)
    assert not merged_corpus.keys() & set(rows)
    report = read_report(work_directory)
    assert list(report["systems"]) == ["outside-1", "sel-1"] and report["data"]["test"]["seen_in_extra_text"] == 0
    reversed_languages = ("--config.data.source=de", "--config.data.target=en")
    assert "translates en-de, not de-en" in ekd(*arguments, *reversed_languages, fails=True)
    (tmp_path / "extra").write_bytes(b" \n\n")
    assert "no text in" in ekd(*arguments, fails=True)
    (tmp_path / "extra").write_bytes((corpus_directory / "valid.en").read_bytes())
    assert "except validation or test sentences" in ekd(*arguments, fails=True)


def read_translations(work_directory, name):
    return list(text.read_stored_lines(find_stage_directory(work_directory, f"decode-{name}") / "translations.txt"))


def test_a_backward_teacher_generates_sources_for_target_text(ekd, work_directory, corpus_directory, rows, tmp_path):
    source_path = tmp_path / "extra.en"
    source_path.write_bytes(text.encode_lines(source for source, _ in rows[:8]))
    expected_sources, targets = zip(*rows[8:16], strict=True)
    target_path = tmp_path / "extra.de"
    target_path.write_bytes(text.encode_lines(targets) + (corpus_directory / "test.de").read_bytes())
    changes = FINISHED_TEACHER | {"teachers__monolingual": source_path, "teachers__target_monolingual": target_path}
    ekd(*build_run_arguments(corpus_directory, work_directory, **changes))
    extra_translations = read_translations(work_directory, "extra-teacher-l2r-1")
    extra_pairs = list(zip(text.read_lines(source_path), extra_translations, strict=True))
    assert_merged_corpus_equals(work_directory, [pair[::-1] for pair in rows + extra_pairs], "backward-data")
    back_translations = read_translations(work_directory, "extra-branch-backward-extra")
    backward_pairs = list(zip(back_translations, targets, strict=True))
    teacher_pairs = zip((source for source, _ in rows), read_translations(work_directory, "teacher-l2r-1"), strict=True)
    assert_merged_corpus_equals(work_directory, [*rows, *extra_pairs, *teacher_pairs, *backward_pairs])
    assert sacrebleu.corpus_bleu(back_translations, [expected_sources]).score > 30
    assert read_report(work_directory)["data"]["test"]["seen_in_extra_targets"] == 0


def test_recipes_reuse_one_backward_teacher_and_baseline_methods_ignore_monolingual_text(corpus_directory):
    changes = {
        "teachers__target_monolingual": corpus_directory / "test.de",
        "teachers__monolingual": corpus_directory / "test.en",
    }
    cheap_stages = build_stages(corpus_directory, recipe="cheap", **changes)
    backward_keys = [stage.system.key for stage in cheap_stages["cheap"].corpus.backward]
    assert backward_keys == 2 * [cheap_stages["branch-backward-extra"].key]
    assert "teacher-l2r-2" not in cheap_stages
    default_stages = build_stages(corpus_directory, recipe="methods")
    changed_stages = build_stages(corpus_directory, recipe="methods", **changes)
    names = ("distilled", "diversified", "wel", "sel-1")
    assert {name for name in names if default_stages[name].key != changed_stages[name].key} == {"sel-1"}


def test_the_closest_hypothesis_of_each_n_best_list_is_selected(ekd, work_directory, corpus_directory, rows):
    ekd(*build_run_arguments(corpus_directory, work_directory, **FINISHED_TEACHER, distil__closest=True))
    model_directory = find_stage_directory(work_directory, "teacher-l2r-1")
    input_path = corpus_directory / "train.en"
    output = ekd("translate", "--model", model_directory, "--input", input_path, "--nbest=4", "--shard-lines=150")
    nbest_lists = [[] for _ in rows]
    for line in output.splitlines():
        columns = line.split("\t")
        nbest_lists[int(columns[0]) - 1].append(columns[2])
    expected = [
        max(hypotheses, key=lambda hypothesis: sacrebleu.sentence_bleu(hypothesis, [reference]).score)
        for hypotheses, (_, reference) in zip(nbest_lists, rows, strict=True)
    ]
    assert read_translations(work_directory, "teacher-l2r-1") == expected
    assert expected != [hypotheses[0] for hypotheses in nbest_lists]
