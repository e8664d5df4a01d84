"""Cleaning as a run and `ekd inspect` use it."""

import csv
import json
import random
import subprocess
import sys

import pytest

from ensemble_kd_jax import UserError, inspect_data
from ensemble_kd_jax.config import loading
from ensemble_kd_jax.data import synthetic, text
from ensemble_kd_jax.pipeline import runner
from ensemble_kd_jax.pipeline.stage import sort_topologically
from ensemble_kd_jax.recipes.experiment import Experiment
from ensemble_kd_jax.report.cleaning import collect_cleaning_records, describe_cleaning

RNG = random.Random(0)
PAIRS = list(dict(synthetic.generate_pair(RNG) for _ in range(60)).items())
TRAIN, VALID, TEST = PAIRS[:40], PAIRS[40:45], PAIRS[45:50]
NOISE = [
    ("copy", "A dog runs.", "A dog runs."),
    ("junk", '=HYPERLINK("x"), a cat', "<b>\x1b[31mEine Katze</b>"),
    ("leak", VALID[0][0].upper(), VALID[0][1]),
    ("leak", TEST[0][0].replace(" ", "  "), TEST[0][1]),
]
NOISY_TRAIN = [*TRAIN[:10], *(row[1:] for row in NOISE), *TRAIN[10:]]


def write_corpus(directory, train=NOISY_TRAIN, valid=VALID, test=TEST):
    """Write the splits, and return the settings that read them."""
    directory.mkdir(exist_ok=True)
    for split, pairs in {"train": train, "valid": valid, "test": test}.items():
        for side, language in enumerate(("en", "de")) if pairs else ():
            (directory / f"{split}.{language}").write_bytes(text.encode_lines(pair[side] for pair in pairs))
    return {"data.dir": str(directory), "data.source": "en", "data.target": "de"}


def plan_run(settings, **options):
    return Experiment.from_config(loading.load_config("tiny", settings, **options))


def run_stage(stage, work_directory):
    runner.run_stages([stage], work_directory, parallel=1)
    return stage


def test_dropped_pairs_are_counted_and_listed_as_text(tmp_path):
    stage = run_stage(plan_run(write_corpus(tmp_path / "data")).inputs.text.train, tmp_path)
    assert list(stage.read_pairs(tmp_path)) == TRAIN
    records = collect_cleaning_records([stage], tmp_path)
    with (tmp_path / records["train"]["file"]).open(encoding="utf-8-sig", newline="") as file:
        header, *rows = csv.reader(file)
    assert header == ["pair", "reason", "source", "target"]
    expected = [[str(number), *row] for number, row in enumerate(NOISE, 11)]
    expected[1][2] = "'" + expected[1][2]
    assert rows == expected
    (description,) = describe_cleaning({"cleaning": records})
    assert "4 of 44 training pairs: 1 copies of the source, 1 junk, 2 leaks" in description


@pytest.mark.parametrize(("changes", "options"), [({"data.clean": False}, {}), ({}, {"defaults_version": 1})])
def test_every_pair_is_kept_on_request_and_with_the_previous_defaults(tmp_path, changes, options):
    stage = run_stage(plan_run(write_corpus(tmp_path / "data") | changes, **options).inputs.text.train, tmp_path)
    assert list(stage.read_pairs(tmp_path)) == NOISY_TRAIN


def test_skip_and_limit_count_the_pairs_before_cleaning(tmp_path):
    settings = write_corpus(tmp_path / "data") | {"data.skip": 12, "data.limit": 5}
    assert list(run_stage(plan_run(settings).inputs.text.train, tmp_path).read_pairs(tmp_path)) == TRAIN[10:13]


def test_another_test_set_trains_no_model_again(tmp_path):
    first = plan_run(write_corpus(tmp_path / "first"))
    second = plan_run(write_corpus(tmp_path / "second", test=TRAIN[:5]))
    assert first.final.key == second.final.key
    assert first.comparison.key != second.comparison.key


def test_a_validation_set_that_is_the_training_set_drops_nothing(tmp_path):
    stage = run_stage(plan_run(write_corpus(tmp_path / "data", train=TRAIN, valid=TRAIN)).inputs.text.train, tmp_path)
    assert list(stage.read_pairs(tmp_path)) == TRAIN
    assert "leaks" in stage.read_results(tmp_path)["notes"][0]


def test_dropping_every_pair_is_an_error(tmp_path):
    experiment = plan_run(write_corpus(tmp_path / "data", train=[row[1:] for row in NOISE]))
    with pytest.raises(UserError, match=r"dropped 4 of 4 pairs.*data\.clean=False"):
        run_stage(experiment.inputs.text.train, tmp_path)


def test_a_teacher_file_stays_aligned(tmp_path):
    (tmp_path / "teacher.de").write_bytes(text.encode_lines(target.lower() for _, target in NOISY_TRAIN))
    changes = {"recipe": "sel", "teachers.files": str(tmp_path / "teacher.de"), "vocabulary.size": 400}
    stages = sort_topologically(plan_run(write_corpus(tmp_path / "data") | changes).target_stages)
    stage = run_stage(next(stage for stage in stages if stage.name == "file-1"), tmp_path)
    assert list(text.read_stored_lines(stage.get_output_path(tmp_path))) == [target.lower() for _, target in TRAIN]


def test_a_parent_is_cleaned_against_its_own_validation_set(tmp_path):
    write_corpus(tmp_path / "parent")
    settings = write_corpus(tmp_path / "child", train=TRAIN)
    for path in (tmp_path / "child").glob("*.en"):
        path.rename(path.with_suffix(".xx"))
    settings |= {"recipe": "hot_start", "data.source": "xx", "parent.source": "en", "parent.dir": tmp_path / "parent"}
    stages = {stage.name: stage for stage in sort_topologically(plan_run(settings).target_stages)}
    stage = run_stage(stages["parent-corpus"].train, tmp_path)
    assert list(stage.read_pairs(tmp_path)) == [*TRAIN[:10], NOISE[-1][1:], *TRAIN[10:]]
    assert list(collect_cleaning_records([stage], tmp_path)) == ["parent"]


def test_inspection_agrees_with_a_run(tmp_path):
    settings = write_corpus(tmp_path / "data", train=[*NOISY_TRAIN, TRAIN[0], ("", "Ja.")])
    data = inspect_data("tiny", settings).data
    stage = run_stage(plan_run(settings).inputs.text.train, tmp_path)
    assert data["cleaning"]["dropped"] == stage.read_results(tmp_path)["dropped"]
    assert [data["train"][key] for key in ("pairs", "duplicates", "empty")] == [45, 1, 1]
    assert data["train"]["source"]["scripts"] == {"Latin": 1}
    assert data["train"]["source"]["characters"]["max"] == max(len(source) for source, _ in NOISY_TRAIN)
    assert [(split["name"], split["leaks"]) for split in data["held_out"]] == [("valid", 1), ("test", 1)]


def test_inspection_says_that_it_read_part_of_a_large_corpus(tmp_path, monkeypatch):
    monkeypatch.setattr("ensemble_kd_jax.api.inspection.MAX_ROW_COUNT", 20)
    output = repr(inspect_data("tiny", write_corpus(tmp_path / "data", valid=None, test=None)))
    assert "its first 20 pairs" in output
    assert "valid: a run holds out a sample" in output


def test_inspect_command_escapes_control_characters_and_imports_no_jax(tmp_path, ekd):
    flags = ["--config=tiny", *(f"--config.{key}={value}" for key, value in write_corpus(tmp_path / "data").items())]
    program = "import sys; from ensemble_kd_jax.cli.main import main; sys.exit(main() or 'jax' in sys.modules)"
    output = subprocess.check_output([sys.executable, "-c", program, "inspect", *flags], encoding="utf-8")
    assert "would drop 4 of 44 pairs" in output
    assert r"de: <b>\x1b[31mEine Katze</b>" in output
    assert json.loads(ekd("inspect", *flags, "--json"))["train"]["pairs"] == 44
    assert "data.skip=99" in ekd("inspect", *flags, "--config.data.skip=99", fails=True)
