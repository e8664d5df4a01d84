"""The final model, the overlap counts and corrupt stages, in a work directory whose results are written directly."""

import json
import re
import shutil
from pathlib import Path

import pytest
from helpers import parse_changes
from rich.console import Console

import ensemble_kd_jax as ekd
from ensemble_kd_jax.cli.main import main
from ensemble_kd_jax.config import loading
from ensemble_kd_jax.config.fields import DEFAULTS_VERSION
from ensemble_kd_jax.data import text
from ensemble_kd_jax.pipeline import integrity, runner
from ensemble_kd_jax.pipeline.stage import sort_topologically
from ensemble_kd_jax.recipes.experiment import Experiment
from ensemble_kd_jax.report import html, summary, terminal
from ensemble_kd_jax.stages.cleaning import CleanStage
from ensemble_kd_jax.stages.data import ReadTextStage
from ensemble_kd_jax.stages.evaluation import EvaluateStage, OverlapStage, count_overlaps
from ensemble_kd_jax.stages.robustness import RobustnessStage
from ensemble_kd_jax.stages.training import ModelStage
from ensemble_kd_jax.storage.files import write_record

(STORED_MODEL,) = Path(__file__).parents[1].glob("formats/1/work/stages/teacher-l2r-1-*/model")
ROBUSTNESS_SCORES = {
    "spans": {"numbers": [99, 100], "urls": [96, 100]},
    "plain_bleu": 31.1,
    "capitals_bleu": 29.2,
    "typos_bleu": 27.3,
}
SOURCES = {
    "train": ["A dog runs.", "A cat sits.", "A bird sings."],
    "valid": ["A fish swims.", "A cow eats."],
    "test": ["a  dog runs.", "A horse jumps."],
}


@pytest.fixture
def overrides(tmp_path):
    for split, lines in SOURCES.items():
        for language in ("en", "de"):
            (tmp_path / f"{split}.{language}").write_bytes(text.encode_lines(f"{line} {language}" for line in lines))
    # A work directory with stages and no plan would get version 1, and so other stage keys.
    return {
        "data.dir": tmp_path,
        "data.source": "en",
        "data.target": "de",
        "data.clean": False,
        "defaults_version": DEFAULTS_VERSION,
    }


@pytest.fixture
def work_directory(tmp_path, monkeypatch):
    monkeypatch.setattr(html, "plot_lines", lambda *_: "")
    # `write_results` writes only the files that the report reads, which verification would reject.
    monkeypatch.setattr(integrity, "verify_stages", lambda *_: None)
    return tmp_path / "work"


def plan_run(overrides, custom_recipe=None, **changes):
    return Experiment.from_config(loading.load_config("tiny", overrides | parse_changes(changes)), custom_recipe)


def write_results(experiment, work_directory, validation_bleu):
    """Run the text and overlap stages, and write the others without checksums. Test BLEU reverses the ranking."""
    for stage in sort_topologically(experiment.target_stages):
        if isinstance(stage, ReadTextStage | CleanStage | OverlapStage):
            runner.run_stage(stage, work_directory)
            continue
        stage.get_directory(work_directory).mkdir(parents=True, exist_ok=True)
        results = dict.fromkeys(("seconds", "pairs", "dropped_long"), 1)
        comparison = dict.fromkeys(("interval", "p_value", "left_bleu", "right_bleu"), 0.5)
        results["systems"] = {system.name: comparison for system in experiment.outcome.all_systems}
        if isinstance(stage, ModelStage):
            shutil.copytree(STORED_MODEL, stage.get_model_directory(work_directory), dirs_exist_ok=True)
        if isinstance(stage, EvaluateStage):
            bleu = validation_bleu.get(stage.system.name, 10)
            for split, score in zip(stage.splits, (bleu, 100 - bleu), strict=True):
                results[split.name] = {"bleu": score, "chrf": score, "signature": ""}
                stage.get_output_path(work_directory, split).write_text("Eins.\nZwei.\n")
        if isinstance(stage, RobustnessStage):
            results |= {split.name: ROBUSTNESS_SCORES for split in stage.splits}
        write_record(
            stage.get_directory(work_directory) / "stage.json", {"recipe": stage.specification, "facts": results}
        )


@pytest.mark.parametrize(
    ("changes", "validation_bleu", "expected"),
    [
        ({}, {"swel": 49.6, "control": 54.8}, "control"),
        ({}, {"swel": 50, "control": 50, "sel-1": 50}, "swel"),
        ({}, {"swel": 50, "sel-2": 51, "ensemble-sel": 60, "teacher-r2l-1": 60}, "sel-2"),
        ({}, {"swel": 50, "teacher-l2r-3": 51}, "teacher-l2r-3"),
        ({"student__decoder_layers": 1}, {"swel": 50, "teacher-l2r-3": 51}, "swel"),
        ({"recipe": "baseline"}, {"teacher-l2r-2": 11, "ensemble-l2r": 12}, "teacher-l2r-2"),
    ],
)
def test_final_model_is_the_best_that_can_replace_the_student(overrides, changes, validation_bleu, expected):
    experiment = plan_run(overrides, **changes)
    systems = experiment.outcome.all_systems
    scores = {system.name: 10 for system in systems} | validation_bleu
    assert summary.select_final_model(experiment.final, systems, scores).name == expected


def test_report_and_work_directory_follow_the_final_model(overrides, work_directory, capfd):
    write_results(plan_run(overrides), work_directory, {"swel": 49.6, "control": 54.8})
    report = ekd.run("tiny", work_directory, overrides)
    assert (report.final, report.data["student"]) == ("control", "swel")
    assert "swel is 5.2 BLEU above the control" in report.data["verdict"]["headline"]
    for output in (" ".join(repr(report).split()), report.page):
        assert "The final model is control, not swel" in output and "(54.80 against 49.60)" in output
    shutil.rmtree(report.folder("swel"))
    assert ekd.load(work_directory)
    assert "not finished" not in capfd.readouterr().err

    del report.data["student"]  # As in a report from before roles were recorded.
    for system in report.data["systems"].values():
        del system["role"], system["order"]
    assert terminal.render_table(report.data).renderables[-1].plain.startswith("BLEU signature")


def test_the_headline_names_a_control_that_stopped_early(overrides, work_directory):
    experiment = plan_run(overrides, recipe="wel")
    write_results(experiment, work_directory, {})
    for name, steps in {"wel": 8000, "control": 5500, "teacher-l2r-1": 1000}.items():
        path = experiment.get_evaluation(name).system.get_directory(work_directory) / "stage.json"
        record = json.loads(path.read_text())
        record["facts"]["steps"] = steps
        write_record(path, record)
    headline = summary.build_report(experiment, work_directory)["verdict"]["headline"]
    assert re.findall(r"\S+ stopped early[^.]*", headline) == ["control stopped early, at step 5,500 of 8,000"]


def test_a_run_is_served_with_its_decode_keys_unless_they_are_overridden(overrides, work_directory, monkeypatch):
    overrides |= {"decode.length_penalty": 0.6, "decode.beam": 5}
    write_results(plan_run(overrides), work_directory, {})
    report = ekd.run("tiny", work_directory, overrides)
    searches = []

    def record_search(model, chunks, nbest_size, decode_config, **options):
        searches.append((decode_config.length_penalty, decode_config.beam))
        return []

    monkeypatch.setattr(ekd.Model, "_translate_chunks", record_search)
    report.model("control").translate([])
    ekd.load(work_directory).translate([], beam=2)
    arguments = ["translate", f"--model={work_directory}", f"--input={overrides['data.dir']}/test.en"]
    assert main(arguments) == main([*arguments, "--length-penalty=1"]) == 0
    ekd.load(report.folder()).translate([])
    assert searches == [(0.6, 5), (0.6, 2), (0.6, 5), (1, 5), (1, 4)]


def test_conclusion_depends_on_roles_and_not_on_names(overrides, work_directory):
    def build_recipe(school):
        plain = school.student("plain", school.corpus, role="control")
        return ekd.Outcome([plain, school.student("scratch", school.corpus)], school.student("mine", school.corpus))

    experiment = plan_run(overrides, build_recipe)
    write_results(experiment, work_directory, {})
    baselines = summary.build_report(experiment, work_directory)["verdict"]["rivals"]
    assert [(baseline["label"], baseline["systems"]) for baseline in baselines] == [("the control", ["plain"])]


def test_latest_run_is_unfinished_only_while_it_has_stages_left(overrides, work_directory, capfd):
    first = plan_run(overrides)
    second = plan_run(overrides, recipe="wel")
    write_results(first, work_directory, {})
    ekd.run("tiny", work_directory, overrides)
    second.write_plan(work_directory)
    ekd.load(work_directory)
    assert "is not finished" in capfd.readouterr().err
    write_results(second, work_directory, {})
    ekd.load(work_directory)
    assert "is not finished" not in capfd.readouterr().err


def test_dropped_teacher_lines_are_counted_where_the_stage_recorded_them(overrides, work_directory):
    experiment = plan_run(overrides)
    write_results(experiment, work_directory, {})
    assert summary.build_report(experiment, work_directory)["degenerate"] == {}
    counts = {"file-1": {"lines": 1000, "empty": 0, "copied": 3, "boilerplate": 2}, "file-2": {"lines": 9, "empty": 0}}
    manifest = experiment.final.corpus.get_directory(work_directory) / "stage.json"
    write_record(manifest, {"facts": {"seconds": 1, "degenerate": counts}})
    report = ekd.run("tiny", work_directory, overrides)
    for output in (repr(report), report.page):
        assert "Dropped 5 of 1,000 lines of file-1: 3 copied, 2 boilerplate." in output
        assert "file-2" not in output
    assert report.data["outputs"]["file-1"] == {"lines": 1000, "empty": 0, "cut": 0, "looping": 0}


def test_cleaning_is_counted_in_every_form_of_the_report(overrides, work_directory):
    overrides |= {"data.clean": True}
    write_results(plan_run(overrides), work_directory, {})
    report = ekd.run("tiny", work_directory, overrides)
    assert report.data["cleaning"]["train"]["dropped"]["leak"] == 1
    assert report.data["data"]["test"]["seen_in_train"] == 0
    for output in (repr(report), report.page):
        assert "Cleaning dropped 1 of 3 training pairs: 1 leaks" in output


def test_overlap_ignores_spacing_case_and_invisible_characters():
    held_out = {"test": ["A  dog.", "A\u00a0DOG.", "A d\u00adog.", "A dog!", "Straße"], "valid": ["A cat."]}
    assert count_overlaps(held_out, ["A dog.", "STRASSE"]) == {"test": 4, "valid": 0}


def test_stored_exact_overlap_is_recounted(overrides, work_directory):
    experiment = plan_run(overrides)
    write_results(experiment, work_directory, {})
    manifest = experiment.overlaps["seen_in_train"].get_directory(work_directory) / "stage.json"
    manifest.write_text(json.dumps({"format": 1, "facts": {"valid": 0, "test": 0, "seconds": 1}}))
    counts = summary.build_report(experiment, work_directory)["data"]["test"]
    assert counts == {"pairs": 2, "seen_in_train": 1, "seen_in_valid": 0}


@pytest.mark.parametrize(
    ("test_sources", "expected"),
    [
        ("A cow eats. en\nA fish swims. en\n", "The test set is the validation set"),
        ("A COW eats. en\nA hen pecks. en\n", "has 1 of the 2 test sentences"),
    ],
)
def test_headline_reports_validation_sentences_in_the_test_set(overrides, work_directory, test_sources, expected):
    (overrides["data.dir"] / "test.en").write_text(test_sources)
    experiment = plan_run(overrides)
    write_results(experiment, work_directory, {})
    assert expected in summary.build_report(experiment, work_directory)["verdict"]["headline"]


@pytest.mark.parametrize(
    ("stage_name", "file_name", "content"),
    [
        ("evaluate-control", "test.txt", b"Eins.\n"),
        ("evaluate-control", "test.txt", b"Eins.\nZw\xc3"),
        ("control", "metrics.jsonl", b'{"event": "tra'),
    ],
)
def test_truncated_file_names_its_stage(overrides, work_directory, stage_name, file_name, content):
    experiment = plan_run(overrides)
    write_results(experiment, work_directory, {})
    (stage,) = (stage for stage in sort_topologically(experiment.target_stages) if stage.name == stage_name)
    (stage.get_directory(work_directory) / file_name).write_bytes(content)
    with pytest.raises(ekd.UserError, match=f"Stage {stage.key} is corrupt: {file_name}"):
        ekd.run("tiny", work_directory, overrides)


def test_the_terminal_and_the_page_have_the_robustness_row(overrides, work_directory):
    experiment = plan_run(overrides)
    write_results(experiment, work_directory, {})
    report = summary.build_report(experiment, work_directory)
    console = Console(record=True, width=100)
    console.print(terminal.render_table(report))
    assert re.search(r"swel +97.5% of 200 +31.1 +29.2 +27.3", console.export_text())
    page = html.render_page(report, experiment, work_directory)
    assert "<td>97.5% of 200</td><td>31.1</td><td>29.2</td><td>27.3</td>" in page and "96 of 100 URLs" in page
