"""The history of a work directory's runs, and the external metric in a run. Training and decoding are replaced."""

import shlex
import shutil
import sys

import pytest
from helpers import TESTS_DIRECTORY, build_run_arguments, read_report, write_shared_config

from ensemble_kd_jax import Outcome, run
from ensemble_kd_jax.data import text
from ensemble_kd_jax.evaluation.metrics import compute_scores
from ensemble_kd_jax.report import history, html
from ensemble_kd_jax.stages.evaluation import EvaluateStage
from ensemble_kd_jax.stages.training import TrainStage

(STORED_MODEL,) = TESTS_DIRECTORY.glob("formats/1/work/stages/teacher-l2r-1-*/model")
WORD_COUNT_SCRIPT = "import sys\nfor line in open(sys.argv[2], encoding='utf-8'): print(len(line.split()))\n"


@pytest.fixture
def executed_stages(monkeypatch):
    """The names of the training and evaluation stages that ran. The control omits each reference's first word."""
    names = []

    def copy_model(stage, work_directory):
        names.append(stage.name)
        shutil.copytree(STORED_MODEL, stage.get_model_directory(work_directory))
        return {}

    def copy_references(stage, work_directory):
        names.append(stage.name)
        results = {}
        for split in stage.splits:
            references = list(split.read_lines(work_directory, "target"))
            lines = [line.partition(" ")[2] if stage.system.role == "control" else line for line in references]
            stage.get_output_path(work_directory, split).write_bytes(text.encode_lines(lines))
            results[split.name] = compute_scores(lines, [references], "de")
        return results

    monkeypatch.setattr(TrainStage, "run", copy_model)
    monkeypatch.setattr(EvaluateStage, "run", copy_references)
    monkeypatch.setattr(html, "plot_lines", lambda *_: "")
    return names


@pytest.fixture
def run_recipe(ekd, corpus_directory, executed_stages):
    def run_command(location, fails=False, **changes):
        changes = {"recipe": "wel", "teachers__l2r": 1, "data__limit": 100} | changes
        return ekd(*build_run_arguments(corpus_directory, location, **changes), fails=fails)

    return run_command


def read_history_rows(ekd, location):
    return [line.split() for line in ekd("status", "--workdir", location).split("\n\n")[1].splitlines()[1:-1]]


def test_each_run_is_kept_once_including_one_of_an_earlier_release(ekd, run_recipe, tmp_path):
    run_recipe(tmp_path, seed=1)
    first_page = (tmp_path / "report.html").read_bytes()
    shutil.rmtree(tmp_path / "reports")
    ((first_id, *_),) = read_history_rows(ekd, tmp_path)
    run_recipe(tmp_path, seed=2)
    run_recipe(tmp_path, seed=2, train__micro_tokens=64)
    first_row, second_row = read_history_rows(ekd, tmp_path)
    assert first_row[3:] == ["wel", "wel", "100.00", "100.00", "100.00", "seed=1"]
    assert second_row[-1] == "seed=2" and second_row[0].endswith("*")
    assert first_id == f"{first_row[0]}*"
    assert (tmp_path / f"reports/{first_row[0]}.html").read_bytes() == first_page

    (tmp_path / f"reports/{first_row[0]}.json").write_text('{"format": 1, "recipe": 1}')
    assert len(read_history_rows(ekd, tmp_path)) == 1
    # The plan of an interrupted later run must not be taken for that of report.json.
    shutil.rmtree(tmp_path / "reports")
    run_recipe(tmp_path, seed=3, metric__command="no-such-metric", fails=True)
    assert read_history_rows(ekd, tmp_path)[0][0] == second_row[0]
    shutil.rmtree(tmp_path / "reports")
    assert read_history_rows(ekd, tmp_path)[0][-2:] == ["(not", "stored)"]


def test_a_command_that_trains_other_models_names_them_and_the_cause(
    ekd, executed_stages, corpus_directory, tmp_path, monkeypatch
):
    messages = []
    monkeypatch.setattr(history.logger, "info", messages.append)
    corpus_copy = shutil.copytree(corpus_directory, tmp_path / "corpus")

    def run_and_get_notices(**changes):
        messages.clear()
        executed_stages.clear()
        changes = {"recipe": "baseline", "teachers__l2r": 1, "data__limit": 100} | changes
        ekd(*build_run_arguments(corpus_copy, tmp_path / "work", **changes))
        return [message for message in messages if "previous command" in message]

    assert not run_and_get_notices()
    (notice,) = run_and_get_notices(recipe="wel", control=False, parallel=2)
    assert "has recipe=wel (was baseline), control=False (was True). It trains wel. " in notice
    assert executed_stages == ["wel", "evaluate-wel"]
    assert not run_and_get_notices()  # Its teacher is finished.
    training_file = corpus_copy / "train.de"
    training_file.write_bytes(b"Heute " + training_file.read_bytes())
    (notice,) = run_and_get_notices()
    assert "has other input files or a changed custom recipe. It trains teacher-l2r-1, " in notice


def test_the_notice_names_a_custom_recipe(executed_stages, corpus_directory, tmp_path, monkeypatch):
    messages = []
    monkeypatch.setattr(history.logger, "info", messages.append)

    def train_r2l(school):
        return Outcome([], school.teacher("r2l", 1))

    settings = {"data.dir": str(corpus_directory), "data.limit": 100}
    baseline_settings = settings | {"recipe": "baseline", "teachers.l2r": 1, "teachers.r2l": 0}
    run(write_shared_config(), tmp_path, baseline_settings)
    run(write_shared_config(), tmp_path, settings, recipe=train_r2l)
    run(write_shared_config(), tmp_path, baseline_settings | {"seed": 7})
    first_notice, second_notice = (message for message in messages if "previous command" in message)
    assert "has recipe=train_r2l (was baseline)" in first_notice
    assert "has recipe=baseline (was train_r2l)" in second_notice


@pytest.mark.long
def test_the_history_is_kept_in_a_bucket(ekd, run_recipe, bucket, tmp_path):
    run_recipe("gs://bucket/work", seed=1)
    for blob in list(bucket.list_blobs(prefix="work/reports/")):
        blob.delete()
    run_recipe("gs://bucket/work", seed=2)
    shutil.rmtree(tmp_path / "cache/ensemble_kd_jax/buckets")
    assert [row[8] for row in read_history_rows(ekd, "gs://bucket/work")] == ["seed=1", "seed=2"]
    assert len(list(bucket.list_blobs(prefix="work/reports/"))) == 4


def test_a_metric_is_checked_first_and_added_without_training(
    ekd, run_recipe, executed_stages, corpus_directory, tmp_path
):
    work_directory = tmp_path / "work"
    script = tmp_path / "count words.py"
    metric = {"metric__command": shlex.join([sys.executable, "-S", str(script)]), "metric__name": "[/words]<b>"}
    script.write_text("print('nan\\n' * 3)")
    assert "printed nan" in run_recipe(work_directory, **metric, fails=True)
    assert not executed_stages
    run_recipe(work_directory)
    executed_stages.clear()
    script.write_text(WORD_COUNT_SCRIPT)
    assert "wel, test [/words]<b>: +0.0000 against the teacher (a tie), +1.0000" in run_recipe(work_directory, **metric)
    assert not executed_stages

    systems = read_report(work_directory)["systems"]
    for split in ("valid", "test"):
        word_count = len((corpus_directory / f"{split}.de").read_text(encoding="utf-8").split())
        assert [systems[name][split]["metric"] for name in ("wel", "control")] == [word_count / 8, word_count / 8 - 1]
    assert [systems[name]["test"]["metric_p_value"] for name in systems] == [1, 1 / 1001, None]
    assert "test [/words]&lt;b&gt;</th>" in (work_directory / "report.html").read_text(encoding="utf-8")
    assert "test [/words]<b>" in ekd("status", "--workdir", work_directory)

    script.write_text(WORD_COUNT_SCRIPT.replace("len(line.split())", "7"))
    test_sets = {
        f"data__test_{side}": f"{corpus_directory}/test.{language},{corpus_directory}/valid.{language}"
        for side, language in (("source", "en"), ("target", "de"))
    }
    assert run_recipe(work_directory, **metric, **test_sets).count("7.0000") == 3 + 2  # The systems, and the test sets.
    assert [record["systems"]["wel"]["metric"] for record in read_report(work_directory)["test_sets"]] == [7, 7]
    assert (work_directory / "report.html").read_text(encoding="utf-8").count(" 7.0000</span>") == 3 * 2
