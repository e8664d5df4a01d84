"""`ekd run` from end to end: what it trains, reports and reuses."""

import json
import shutil

import pytest
import sacrebleu
from helpers import (
    ONE_TEACHER,
    QUICK_SETTINGS,
    assert_merged_corpus_equals,
    build_run_arguments,
    build_stages,
    count_normalized_pairs,
    find_stage_directory,
    read_report,
)

from ensemble_kd_jax.cli.main import main
from ensemble_kd_jax.config import loading
from ensemble_kd_jax.data import synthetic, text


def read_manifest_times(work_directory):
    return {path.parent.name: path.stat().st_mtime_ns for path in work_directory.glob("stages/*/stage.json")}


def test_the_stage_graph_matches_the_paper(corpus_directory):
    graph = build_stages(corpus_directory)
    groups = [[f"teacher-{order}-{number}" for number in (1, 2, 3)] + [f"ensemble-{order}"] for order in ("l2r", "r2l")]
    assert [stage.system.name for stage in graph["sel-data"].translations] == groups[0] + groups[1]
    teacher = graph["teacher-r2l-1"]
    swel = graph["swel"]
    control = graph["control"]
    assert [member.name for member in swel.teacher.members] == ["sel-1", "sel-2", "sel-3"]
    assert (teacher.order, swel.order, swel.teacher_weight) == ("r2l", "l2r", 0.5)
    for student in (swel, *swel.teacher.members):
        assert (student.corpus.name, student.train_config.dropout) == ("sel-data", teacher.train_config.dropout / 2)
        assert student.train_config.steps == control.train_config.steps == 2 * teacher.train_config.steps
    assert (control.corpus.name, control.teacher) == ("corpus", None)
    assert len({stage.seed for stage in graph.values() if stage.kind == "train"}) == 11
    wel = build_stages(corpus_directory, recipe="wel")["wel"]
    assert (wel.teacher.name, wel.teacher_weight, wel.corpus.name) == ("ensemble-l2r", 0.75, "corpus")
    assert build_stages(corpus_directory, distil__swel_data="original")["swel"].corpus.name == "corpus"


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"recipe": "baseline"}, set()),
        ({"recipe": "sel"}, set()),
        ({"recipe": "wel"}, {"wel"}),
        ({"parallel": 1, "train__micro_tokens": 64, "train__checkpoint_seconds": 1, "decode__shard_lines": 5}, set()),
        ({"distil__swel_teacher_weight": 0.6}, {"swel"}),
        ({"decode__passes": 4}, set()),
        ({"decode__beam": 5}, {"sel-1", "sel-2", "sel-3", "swel"}),
        ({"teachers__r2l": 4}, {"teacher-r2l-4", "sel-1", "sel-2", "sel-3", "swel"}),
        ({"student__decoder_layers": 1}, {"sel-1", "sel-2", "sel-3", "swel", "control"}),
    ],
)
def test_a_change_retrains_only_what_depends_on_it(corpus_directory, changes, expected):
    default_keys = {stage.key for stage in build_stages(corpus_directory).values()}
    after = build_stages(corpus_directory, **changes).values()
    assert {stage.name for stage in after if stage.kind == "train" and stage.key not in default_keys} == expected


def test_reported_scores_match_the_stored_models(finished_work_directory, corpus_directory, ekd):
    report = json.loads((finished_work_directory / "report.json").read_text())
    assert list(report["systems"]) == [
        *("teacher-l2r-1", "teacher-l2r-2", "ensemble-l2r", "teacher-r2l-1", "control"),
        *("sel-1", "sel-2", "ensemble-sel", "swel"),
    ]
    references = list(text.read_lines(corpus_directory / "test.de"))
    for name in ("ensemble-l2r", "teacher-r2l-1", report["final"]):
        system = report["systems"][name]
        model = finished_work_directory if name == report["final"] else finished_work_directory / system["model"]
        lines = ekd("translate", "--model", model, "--input", corpus_directory / "test.en")
        assert system["test"]["bleu"] == sacrebleu.corpus_bleu(lines.split("\n")[:-1], [references]).score
        assert system["seconds"] > 0 and system["valid"]["chrf"] > 30
    assert 0.8 < report["systems"]["swel"]["target_tokens"] / (300 * 512) <= 1
    assert "teacher-r2l-1" in (finished_work_directory / "report.html").read_text(encoding="utf-8")
    losses = [
        json.loads(line)
        for line in (find_stage_directory(finished_work_directory, "swel") / "metrics.jsonl").read_text().splitlines()
    ]
    assert losses[-1]["loss"] < losses[0]["loss"] - 2
    assert not list(finished_work_directory.glob("stages/*/partial"))


def test_sel_data_is_the_reference_and_each_output_once(finished_work_directory):
    sources = list(text.read_stored_lines(find_stage_directory(finished_work_directory, "corpus") / "source.txt"))
    target_paths = [
        find_stage_directory(finished_work_directory, "corpus") / "target.txt",
        *finished_work_directory.glob("stages/decode-*/translations.txt"),
    ]
    expected = count_normalized_pairs(
        pair for path in target_paths for pair in zip(sources, text.read_stored_lines(path), strict=True)
    )
    assert len(target_paths) == 5
    assert_merged_corpus_equals(finished_work_directory, expected.elements())


def test_a_members_removed_output_is_decoded_again_by_that_member(
    finished_work_directory, corpus_directory, tmp_path, ekd
):
    work_directory = shutil.copytree(finished_work_directory, tmp_path / "work")
    before = [
        (find_stage_directory(work_directory, f"decode-teacher-l2r-{number}") / "translations.txt").read_bytes()
        for number in (1, 2)
    ]
    shutil.rmtree(find_stage_directory(work_directory, "decode-teacher-l2r-2"))
    ekd(*build_run_arguments(corpus_directory, work_directory))
    new_lines = (
        (find_stage_directory(work_directory, "decode-teacher-l2r-2") / "translations.txt").read_bytes().splitlines()
    )
    agreement = [sum(map(bytes.__eq__, new_lines, output.splitlines())) / len(new_lines) for output in before]
    assert agreement[0] < 0.9 and agreement[1] > 0.97


def test_a_second_run_does_no_work_wherever_the_files_have_moved(
    finished_work_directory, corpus_directory, tmp_path, ekd
):
    work_directory = shutil.copytree(finished_work_directory, tmp_path / "работа 1")
    data = shutil.copytree(corpus_directory, tmp_path / "data")
    before = read_manifest_times(work_directory)
    assert "swel" in ekd(*build_run_arguments(data, work_directory))
    assert read_manifest_times(work_directory) == before
    assert (work_directory / "report.json").read_bytes() == (finished_work_directory / "report.json").read_bytes()
    assert f"{len(before)} of {len(before)} stages are done" in ekd("status", "--workdir", work_directory)

    for language, line in (("en", "A dog."), ("de", "Ein Hund.")):
        (data / f"test.{language}").write_text(line)
    ekd(*build_run_arguments(data, work_directory, recipe="wel", distil__steps_factor=0.01, control=False))
    after = read_manifest_times(work_directory)
    assert before.items() <= after.items()
    assert {key.split("-")[0] for key in after.keys() - before.keys()} == {
        "test",
        "overlap",
        "evaluate",
        "compare",
        "wel",
    }


def test_dirty_data_is_dropped_from_training_only_and_counted(corpus_directory, tmp_path, capfd):
    rows = list(text.read_parallel([corpus_directory / "train.en", corpus_directory / "train.de"]))[:40]
    defective_pairs = [("", "Leer."), ("Empty.", ""), ("The dog. " * 60, "Lang.")]
    long_pair = tuple(" ".join(side) for side in zip(*rows[:20], strict=True))
    for split, pairs in {
        "train": [*defective_pairs[:2], long_pair, *rows],
        "valid": [*defective_pairs, rows[0]],
    }.items():
        (tmp_path / f"{split}.tsv").write_text(
            "".join(f"{source}\t{target}\r\n" for source, target in pairs), encoding="utf-8-sig"
        )
    changes = {"vocabulary__joint": False, "vocabulary__size": 9000, "data__max_length": 64, "data__target": "zh"}
    assert main(build_run_arguments(tmp_path, tmp_path / "work", **ONE_TEACHER, **changes, train__steps=2)) == 0
    assert capfd.readouterr().err.count("cannot fill a vocabulary of 9,000") == 1
    report = json.loads((tmp_path / "work" / "report.json").read_text())
    assert report["data"] == {
        "train": {"pairs": 39, "dropped_empty": 2, "dropped_long": 1},
        "valid": {"pairs": 4, "seen_in_train": 0},
    }
    assert report["cleaning"]["train"]["dropped"]["leak"] == 1
    assert "tok:zh" in report["systems"]["teacher-l2r-1"]["valid"]["signature"]


def test_a_misaligned_test_set_is_rejected_before_any_training(corpus_directory, tmp_path, ekd):
    data = shutil.copytree(corpus_directory, tmp_path / "data")
    (data / "test.de").write_text("Eins.\n")
    message = ekd(*build_run_arguments(data, tmp_path / "work"), fails=True)
    assert "test.en has 8 lines" in message and "test.de has 1 lines" in message
    assert not list(tmp_path.glob("work/stages/teacher*"))


def test_an_unrelated_report_is_not_overwritten(corpus_directory, tmp_path, ekd):
    (tmp_path / "report.html").write_text("mine")
    assert "would overwrite" in ekd(*build_run_arguments(corpus_directory, tmp_path), fails=True)


def test_the_demo_prints_its_description_samples_and_next_command(
    corpus_directory, finished_work_directory, tmp_path, ekd, monkeypatch
):
    load_config = loading.load_config
    work_directory = shutil.copytree(finished_work_directory, tmp_path / "demo")
    monkeypatch.setattr(
        loading, "load_config", lambda _, overrides, version: load_config("tiny", QUICK_SETTINGS | overrides)
    )
    monkeypatch.setattr(synthetic, "write_corpus", lambda directory: shutil.copytree(corpus_directory, directory))
    output = ekd("demo", "--workdir", work_directory)
    assert "generated" in output and "test BLEU" in output and "ekd run --config" in output
    assert output.count(f"\n  {read_report(work_directory)['final']:10} ") >= 3 and output.count("  reference ") == 3
