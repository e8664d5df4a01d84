"""The conclusion, the page, the TensorBoard curves and the dry run."""

import json
import re
import shutil
import struct
import subprocess
import sys
from html.parser import HTMLParser

import pytest
import sacrebleu
from helpers import ONE_TEACHER, build_run_arguments, build_stages, find_stage_directory, read_report
from tensorboardX.proto.event_pb2 import Event

from ensemble_kd_jax.dry_run import cost_model, sampling
from ensemble_kd_jax.evaluation.metrics import compute_half_bleu
from ensemble_kd_jax.report import html
from ensemble_kd_jax.report.comparison import build_conclusion
from ensemble_kd_jax.stages.training import TrainStage
from ensemble_kd_jax.storage.files import get_directory_size
from ensemble_kd_jax.train.metrics import MetricsWriter


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags = set()
        self.texts = []
        self.links = []
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name.endswith(("href", "src"))]

    def handle_data(self, data):
        self.texts.append(data)


def test_significance_is_what_the_sacrebleu_command_gives(finished_work_directory, corpus_directory):
    systems = read_report(finished_work_directory)["systems"]
    names = ["swel", *(name for name in systems if name != "swel")]
    files = [find_stage_directory(finished_work_directory, f"evaluate-{name}") / "test.txt" for name in names]
    command = [
        sys.executable,
        "-m",
        "sacrebleu",
        corpus_directory / "test.de",
        "--paired-bs",
        "-f",
        "json",
        "-i",
        *files,
    ]
    expected = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    actual = [[systems[name]["test"][key] for key in ("bleu", "interval", "p_value")] for name in names]
    expected = [[record["BLEU"][key] for key in ("score", "ci", "p_value")] for record in expected]
    for row, expected_row in zip(actual, expected, strict=True):
        if row[2] == 1:  # The student's own statistics, to which sacreBLEU gives its smallest p-value.
            assert row[:2] == actual[0][:2]
            expected_row[2] = 1
        assert row == pytest.approx(expected_row, abs=1e-4)  # sacreBLEU resamples in float32.


def test_halves_are_split_by_each_lines_length():
    (actual,) = compute_half_bleu([["a b c d e f g h x y z"]], ["a b c d e f g h i j k l"], "en")
    expected = [
        sacrebleu.corpus_bleu([hypothesis], [[reference]]).score
        for hypothesis, reference in (("a b c d e", "a b c d e f"), ("f g h x y z", "g h i j k l"))
    ]
    assert [actual["left_bleu"], actual["right_bleu"]] == expected
    (actual,) = compute_half_bleu([["一二三四五六七八九十"]], ["一二三四五甲乙丙丁戊"], "zh")
    assert actual == pytest.approx({"left_bleu": 100, "right_bleu": 0})


def build_test_conclusion(scores, valid_scores=(), degenerate=(), **test):
    roles = {"teacher": "teacher", "sel": "sel_student", "control": "control", "swel": "student"}
    systems = {
        name: {
            "role": roles[name.partition("-")[0]],
            "order": "l2r",
            "valid": {"bleu": dict(valid_scores).get(name, score[0])},
            "test": {"bleu": score[0], "p_value": score[1]},
        }
        for name, score in scores.items()
        if score
    }
    data = {"train": {}, "valid": {}, "test": {"pairs": 1000} | test}
    report = {"recipe": "swel", "student": "swel", "systems": systems, "data": data, "degenerate": dict(degenerate)}
    return build_conclusion(report)


@pytest.mark.parametrize(
    ("control", "headline"),
    [
        ((38.5, 0.01), "Distillation improved BLEU: swel is 1.5 BLEU above the control."),
        ((41, 0.01), "Distillation lowered BLEU: swel is 1.0 BLEU below the control."),
        ((39.5, 0.2), "No significant difference"),
        ((40, 0.001), "No significant difference"),
        ((39.96, 0.001), "No significant difference: swel is 0.0 BLEU above the control"),
        (None, "Inconclusive: the run has no baseline"),
    ],
)
def test_the_headline_depends_on_the_control(control, headline):
    scores = {"teacher-l2r-1": (37, 0.01), "teacher-l2r-2": (41, 0.02), "control": control, "swel": (40, None)}
    actual = build_test_conclusion(scores)
    assert actual["headline"].startswith(headline) and actual["seeds"] == {"teacher-l2r": [37, 41]}
    assert [actual["rivals"][0][key] for key in ("gain", "p_value", "clear")] == [1, 0.02, False]


def test_the_baseline_is_the_better_control_on_the_validation_set():
    scores = {"control": (42, 0.01), "control-extended": (38, 0.01), "swel": (40, None)}
    assert build_test_conclusion(scores)["headline"].endswith("2.0 BLEU below control.")
    assert build_test_conclusion(scores, {"control": 30})["headline"].endswith("2.0 BLEU above control-extended.")


@pytest.mark.parametrize(("truncated_count", "expected"), [(40, "Distillation improved"), (41, "Inconclusive")])
def test_a_student_without_most_of_its_teachers_lines_is_inconclusive(truncated_count, expected):
    degenerate = {"first": {"lines": 100, "repetitive": 60}, "second": {"lines": 100, "truncated": truncated_count}}
    actual = build_test_conclusion({"control": (38, 0.001), "swel": (40, None)}, degenerate=degenerate)
    assert actual["headline"].startswith(expected)


def test_a_student_below_the_sel_students_is_a_mixed_result():
    scores = {"teacher-l2r-1": (37, 0.01), "sel-1": (41, 0.01), "sel-2": (42, 0.01), "control": (38, 0.01)}
    expected = "Mixed result: swel is 2.0 BLEU above the control, but 1.5 below the mean SEL student."
    assert build_test_conclusion(scores | {"swel": (40, None)})["headline"] == expected
    assert build_test_conclusion(scores | {"swel": (41.5, None)})["headline"].startswith("Distillation improved BLEU")


def test_a_single_sel_student_is_named_in_the_headline():
    actual = build_test_conclusion({"sel-1": (41, 0.01), "control": (38, 0.01), "swel": (40, None)})
    assert actual["headline"].endswith("but 1.0 below sel-1.")


@pytest.mark.parametrize(
    ("recipe", "expected_labels"),
    [
        ("swel", {"teacher-l2r", "teacher-r2l", "sel", "control", "swel"}),
        ("best", {"teacher-l2r-1", "branch-r2l", "branch-backward", "cheap", "control", "control-extended", "best"}),
    ],
)
def test_a_learning_curve_has_its_models_name_unless_several_seeds_share_it(
    corpus_directory, tmp_path, monkeypatch, recipe, expected_labels
):
    stages = [
        stage for stage in build_stages(corpus_directory, recipe=recipe).values() if isinstance(stage, TrainStage)
    ]
    monkeypatch.setattr(html, "_read_metrics", lambda *_: [{"event": "valid", "step": 1, "bleu": 1}])
    monkeypatch.setattr(html, "plot_lines", lambda curves, *_: set(curves))
    assert list(html._plot_learning_curves(stages, tmp_path)) == [expected_labels]


def test_the_headline_warns_of_a_small_or_overlapping_test_set():
    scores = {"control": (38, 0.001), "swel": (40, None)}
    actual = build_test_conclusion(scores, pairs=2)
    assert actual["headline"].startswith("Inconclusive") and not actual["rivals"][0]["clear"]
    assert build_test_conclusion(scores, seen_in_train=50)["headline"].endswith("above the control.")
    assert (
        "400 of the 1,000 test sentences"
        in build_test_conclusion(scores, seen_in_train=3, seen_in_extra_targets=400)["headline"]
    )


def update_results(stage_directory, **results):
    """Merge `results` into a finished stage's manifest, and return all of its results."""
    record = json.loads((stage_directory / "stage.json").read_text())
    record["facts"] |= results
    (stage_directory / "stage.json").write_text(json.dumps(record))
    return record["facts"]


def test_a_format_1_joint_search_is_charged_to_its_members_with_or_without_the_ensemble(
    ekd, work_directory, corpus_directory
):
    ensemble, member, other_member, unrelated = (
        find_stage_directory(work_directory, f"decode-{name}")
        for name in ("ensemble-l2r", "teacher-l2r-1", "teacher-l2r-2", "teacher-r2l-1")
    )
    # The ensemble's stage ran the search. Each member's stage copied its output and recorded its part of the time.
    fingerprint = update_results(ensemble, seconds=100)["translator"]
    for stage_directory in (member, other_member):
        update_results(stage_directory, seconds=1, translator=fingerprint, shared_seconds=25)
    update_results(unrelated, seconds=7)
    ekd(*build_run_arguments(corpus_directory, work_directory))
    before = read_report(work_directory)["time"]["stages"]
    assert [before[path.name] for path in (ensemble, member, other_member, unrelated)] == [50, 26, 26, 7]
    changes = {"teachers__l2r": 1, "teachers__r2l": 0, "distil__steps_factor": 0.01, "control": False}
    ekd(*build_run_arguments(corpus_directory, work_directory, recipe="sel", **changes))
    assert read_report(work_directory)["systems"]["sel-1"]["cost"]["decoding"] == before[member.name]


def test_a_run_names_the_flags_that_repeat_its_translations(ekd, work_directory, corpus_directory, tmp_path):
    assert "ekd translate" not in ekd(*build_run_arguments(corpus_directory, work_directory))
    output = ekd(
        *build_run_arguments(
            corpus_directory, work_directory, **ONE_TEACHER, decode__length_ratio=0, decode__length_extra=3
        )
    )
    flags = output.splitlines()[-1].partition("ekd translate")[2].split()
    actual = ekd("translate", "--model", work_directory, "--input", corpus_directory / "test.en", *flags)
    assert actual == (find_stage_directory(work_directory, "evaluate-teacher-l2r-1") / "test.txt").read_text(
        encoding="utf-8"
    )
    assert max(len(line.split()) for line in actual.splitlines()) <= 3


def test_costs_include_a_systems_dependencies(finished_work_directory):
    report = read_report(finished_work_directory)
    training_seconds = {name: system["seconds"] for name, system in report["systems"].items() if "ensemble" not in name}
    assert report["systems"]["swel"]["cost"]["training"] == pytest.approx(
        sum(training_seconds.values()) - training_seconds["control"]
    )
    assert report["systems"]["control"]["cost"]["decoding"] == 0 < report["systems"]["sel-1"]["cost"]["decoding"]
    assert report["time"]["device_hours"] == pytest.approx(sum(report["time"]["stages"].values()) / 3600)


def test_the_page_is_self_contained_and_escapes_markup(ekd, work_directory, corpus_directory, tmp_path):
    data = shutil.copytree(corpus_directory, tmp_path / "<i>{{ 1 }}")
    lines = {"en": "<script>alert(1)</script> &amp; <unk>", "de": '"><img src=x> [bold] {{ 7 * 7 }}'}
    for language, line in lines.items():
        with (data / f"test.{language}").open("a") as file:  # A file of nothing but markup would be rejected.
            file.write(line)
    ekd(*build_run_arguments(data, work_directory))
    page = Page(work_directory / "report.html")
    assert {*lines.values(), str(data), read_report(work_directory)["verdict"]["headline"]} <= set(page.texts)
    labels = [text.partition(",")[0] for text in page.texts if "significant, " in text]
    assert labels == [
        "significant" if baseline["clear"] else "not significant"
        for baseline in read_report(work_directory)["verdict"]["rivals"]
    ]
    assert "svg" in page.tags and not page.tags & {"script", "img", "i", "link"}
    assert all(link.startswith("#") for link in page.links)


def test_tensorboard_has_the_lines_that_a_resumed_run_kept(tmp_path):
    first = MetricsWriter(tmp_path / "metrics.jsonl", 0)
    with first:
        first.write_record({"event": "train", "step": 1, "loss": 4.0, "seconds": 1})
        checkpoint_size = first.size
        first.write_record({"event": "train", "step": 2, "loss": 9.0, "seconds": 2})
    second = MetricsWriter(tmp_path / "metrics.jsonl", checkpoint_size)
    with second:
        second.write_record({"event": "valid", "step": 2, "bleu": 3.0, "seconds": 2})
        second.write_record({"event": "average", "steps": [1, 2], "bleu": 3.5, "seconds": 3})
    (path,) = tmp_path.glob("*tfevents*")
    content = path.read_bytes()
    actual = []
    while content:
        (size,) = struct.unpack("<Q", content[:8])
        event = Event.FromString(content[12:][:size])
        content = content[16 + size :]
        actual += [(event.step, value.tag, value.simple_value) for value in event.summary.value]
    assert actual == [(1, "train/loss", 4), (2, "valid/bleu", 3)]


def test_a_dry_run_estimates_unfinished_stages_and_writes_nothing(ekd, work_directory, corpus_directory, monkeypatch):
    monkeypatch.setattr(cost_model, "time_training", lambda *_: cost_model.StepTiming(0, 2, 2))
    monkeypatch.setattr(sampling, "SAMPLE_PAIR_COUNT", 300)
    before = sorted(work_directory.rglob("*"))
    assert "will take" not in ekd(*build_run_arguments(corpus_directory, work_directory), "--dry-run")
    output = ekd(
        *build_run_arguments(corpus_directory, work_directory, recipe="wel", distil__steps_factor=60, control=False),
        "--dry-run",
    )
    assert re.findall(r"^(\S+)-\w+ +to do", output, re.M) == ["wel", "evaluate-wel", "compare"]
    assert re.search(r"^wel-\w+ +to do +~10:0", output, re.M) and "will take about 10:0" in output
    assert sorted(work_directory.rglob("*")) == before


def test_a_dry_run_estimates_disk_usage(ekd, finished_work_directory, corpus_directory, tmp_path, monkeypatch):
    monkeypatch.setattr(cost_model, "PROBE_SECONDS", 0.01)
    output = ekd(*build_run_arguments(corpus_directory, tmp_path / "new"), "--dry-run")
    megabytes = float(re.search(r"and ([\d.]+) MB of disk", output)[1])
    assert megabytes * 1e6 == pytest.approx(get_directory_size(finished_work_directory / "stages"), rel=0.15)
    assert "?" not in output and not (tmp_path / "new").exists()
