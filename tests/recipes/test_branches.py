"""The cheap and best recipes, and the initial weights of their models."""

import dataclasses
from collections import Counter

import numpy as np
import pytest
from helpers import (
    SMALL,
    TESTS_DIRECTORY,
    assert_merged_corpus_equals,
    assert_trees_close,
    build_run_arguments,
    build_stages,
    find_stage_directory,
    load_system_weights,
    read_report,
)

from ensemble_kd_jax.config.data import VocabularyConfig
from ensemble_kd_jax.data import text
from ensemble_kd_jax.data.vocabulary import Vocabulary, VocabularyPair
from ensemble_kd_jax.errors import UserError
from ensemble_kd_jax.models.model import copy_initial_params, create_network_config
from ensemble_kd_jax.recipes.overrides import plan_experiment


def test_the_cheap_recipe_fine_tunes_every_model_from_one_teacher(corpus_directory):
    stages = build_stages(corpus_directory, recipe="cheap")
    trained = {name: stage for name, stage in stages.items() if stage.kind in ("train", "fine-tune")}
    teacher = trained.pop("teacher-l2r-1")
    control = trained.pop("control")
    assert teacher.key == build_stages(corpus_directory)["teacher-l2r-1"].key
    assert {
        name: (stage.start.key, stage.train_config.steps / teacher.train_config.steps)
        for name, stage in trained.items()
    } == {
        "branch-r2l": (teacher.key, 0.5),
        "branch-backward": (teacher.key, 0.5),
        "cheap": (teacher.key, 2),
    }
    assert (control.start.key, control.train_config.steps) == (teacher.key, trained["cheap"].train_config.steps)


@pytest.mark.parametrize(
    ("pair_count", "overrides", "expected_dropout"),
    [
        (19_999, {"recipe": "cheap"}, 0.2),
        (20_000, {"recipe": "cheap"}, 0.1),
        (20_000, {"recipe": "best", "data.limit": 50}, 0.2),
        (50, {"recipe": "cheap", "distil.dropout_factor": 0.25}, 0.05),
        (50, {"recipe": "cheap", "defaults_version": 5}, 0.1),
        (50, {"recipe": "swel"}, 0.1),
    ],
)
def test_the_dropout_of_cheap_and_best_follows_the_corpus_size(tmp_path, pair_count, overrides, expected_dropout):
    for language in ("en", "de"):
        (tmp_path / f"train.{language}").write_text("".join(f"{language} {index}\n" for index in range(pair_count)))
    experiment = plan_experiment("tiny", {"data.dir": tmp_path, "data.source": "en", "data.target": "de"} | overrides)
    assert experiment.final.train_config.dropout == expected_dropout


def test_a_cheap_r2l_student_learns_from_the_teacher_that_it_starts_from(corpus_directory):
    stages = build_stages(corpus_directory, recipe="cheap", distil__order="r2l")
    assert stages["cheap"].start.key in [stage.system.key for stage in stages["cheap"].corpus.translations]
    assert "branch-r2l" not in stages


def test_the_cheap_student_learns_from_all_three_teachers(ekd, corpus_directory, work_directory):
    overrides = {"distil__steps_factor": 0.01, "control": False}
    ekd(*build_run_arguments(corpus_directory, work_directory, recipe="cheap", **overrides))
    sources, references = (list(text.read_lines(corpus_directory / f"train.{language}")) for language in ("en", "de"))
    l2r_lines, r2l_lines, backward_lines = (
        list(text.read_stored_lines(find_stage_directory(work_directory, f"decode-{name}") / "translations.txt"))
        for name in ("teacher-l2r-1", "branch-r2l", "branch-backward")
    )
    expected = Counter(zip(sources * 3 + backward_lines, references + l2r_lines + r2l_lines + references, strict=True))
    assert_merged_corpus_equals(work_directory, expected.elements())
    assert sum(map(str.__eq__, r2l_lines, references)) > 30 and sum(map(str.__eq__, backward_lines, sources)) > 30
    assert read_report(work_directory)["student"] == "cheap"
    tables = (
        load_system_weights(work_directory, name)["embedding.table"].ravel() for name in ("cheap", "teacher-l2r-1")
    )
    assert np.corrcoef(*tables)[0, 1] > 0.9


def test_the_best_student_continues_the_cheap_student_by_wel_from_that_student_and_its_control(corpus_directory):
    cheap_stages = build_stages(corpus_directory, recipe="cheap")
    first_student, control = cheap_stages["cheap"], cheap_stages["control"]
    stages = build_stages(corpus_directory, recipe="best", distil__wel_teacher_weight=0.6)
    student, extended_control = stages["best"], stages["control-extended"]
    assert (student.start.key, student.corpus.key) == (first_student.key, first_student.corpus.key)
    assert [member.key for member in student.teacher.members] == [first_student.key, control.key]
    assert student.teacher_weight == 0.6
    assert (extended_control.start.key, extended_control.corpus.key) == (control.key, control.corpus.key)
    assert (extended_control.role, extended_control.teacher) == ("control", None)
    for stage in (student, extended_control):
        assert stage.train_config == dataclasses.replace(stage.start.train_config, steps=4000, learning_rate=5e-3)


def test_best_without_a_control_has_the_same_student_and_no_baseline(corpus_directory):
    stages = build_stages(corpus_directory, recipe="best", control=False)
    assert stages["best"].key == build_stages(corpus_directory, recipe="best")["best"].key
    assert "control" not in {stage.system.role for stage in stages.values() if stage.kind == "evaluate"}
    assert "control-extended" not in stages


@pytest.mark.parametrize("warm_start", [False, True])
def test_best_of_version_4_fine_tunes_the_sel_student_with_back_translations(corpus_directory, warm_start):
    overrides = {"defaults_version": 4, "distil__warm_start": warm_start, "student__decoder_layers": 2}
    sel_student = build_stages(corpus_directory, **overrides)["sel-1"]
    student = build_stages(corpus_directory, recipe="best", **overrides)["best"]
    assert (student.start.key, student.architecture) == (sel_student.key, sel_student.architecture)
    assert student.train_config == dataclasses.replace(sel_student.train_config, steps=4000, learning_rate=5e-3)
    assert [stage.key for stage in student.corpus.translations] == [
        stage.key for stage in sel_student.corpus.translations
    ]
    control = build_stages(corpus_directory, recipe="best", **overrides)["control"]
    assert control.train_config.steps == sel_student.train_config.steps + student.train_config.steps
    backward = build_stages(corpus_directory, recipe="cheap", defaults_version=4)["decode-branch-backward"]
    assert [stage.key for stage in student.corpus.backward] == 3 * [backward.key]


@pytest.mark.parametrize("recipe", ["cheap", "best"])
def test_a_narrow_student_and_its_control_start_from_scratch_with_their_own_hyperparameters(corpus_directory, recipe):
    values = {"dropout": 0.15, "learning_rate": 0.02, "warmup": 7, "batch_tokens": 300}
    overrides = {f"student__{key}": value for key, value in values.items()}
    stages = build_stages(corpus_directory, recipe=recipe, student__width=64, distil__control_dropout="", **overrides)
    for stage in (stages["control"], stages["cheap"]):
        assert (stage.kind, stage.architecture.width) == ("train", 64)
        assert {key: getattr(stage.train_config, key) for key in values} == values
    assert stages["teacher-l2r-1"].key == build_stages(corpus_directory)["teacher-l2r-1"].key


@pytest.mark.parametrize("recipe", ["cheap", "best"])
def test_a_warm_start_from_an_external_teacher_is_rejected_if_the_recipe_trains_its_own(recipe):
    stored_run = TESTS_DIRECTORY / "formats" / "1"
    (model_directory,) = stored_run.glob("work/stages/teacher-l2r-1-*/model")
    overrides = {"recipe": recipe, "data.dir": stored_run / "data", "teachers.models": model_directory}
    with pytest.raises(UserError, match="has no effect"):
        plan_experiment("multi30k", overrides | {"teachers.l2r": 0, "distil.warm_start": True})


def test_a_student_starts_from_an_external_teacher_in_its_vocabulary(tmp_path):
    stored_run = TESTS_DIRECTORY / "formats" / "1"
    (model_directory,) = stored_run.glob("work/stages/teacher-l2r-1-*/model")
    overrides = {"teachers__models": model_directory, "teachers__l2r": 0, "teachers__r2l": 0}
    stages = build_stages(stored_run / "data", recipe="sel", distil__warm_start=True, **overrides)
    teacher = stages["outside-1"]
    teacher.run(tmp_path)
    (expected,) = teacher.ensemble.members
    for stage in (stages["sel-1"], stages["control"]):
        assert (stage.start.key, stage.original.vocabulary.key) == (teacher.key, teacher.key)
        assert stage.architecture == expected.network_config.architecture
        assert_trees_close(stage._init_params(expected, tmp_path), expected.weights, 0)
    with pytest.raises(UserError, match="a single R2L model"):
        build_stages(stored_run / "data", recipe="sel", distil__warm_start=True, distil__order="r2l", **overrides)


@pytest.mark.parametrize(("layers", "layer_indices"), [(1, [0]), (2, [0, 3]), (3, [0, 2, 3]), (4, [0, 1, 2, 3])])
def test_a_shallower_student_takes_evenly_spaced_layers(make_model, layers, layer_indices):
    start = make_model(architecture=dataclasses.replace(SMALL, decoder_layers=4))
    architecture = dataclasses.replace(SMALL, decoder_layers=layers)
    params = copy_initial_params(start, architecture, backward=False)
    assert {name: weight.shape for name, weight in params.items()} == create_network_config(
        architecture, start.vocabularies, "l2r"
    ).get_param_shapes()
    for name, weight in params.items():
        parts = name.split(".")
        if parts[:2] == ["decoder", "layers"]:
            parts[2] = str(layer_indices[int(parts[2])])
        assert weight is start.weights[".".join(parts)]


@pytest.mark.parametrize("style", ["plain", "marian"])
def test_a_backward_model_keeps_each_languages_embedding(make_model, pairs, style):
    vocabularies = [
        Vocabulary.from_lines(lines, VocabularyConfig(size=size))
        for lines, size in zip(zip(*pairs, strict=True), (330, 350), strict=True)
    ]
    architecture = dataclasses.replace(SMALL, norm="post", style=style)
    start = make_model(architecture=architecture, vocabularies=VocabularyPair(*vocabularies))
    params = copy_initial_params(start, architecture, backward=True)
    shapes = create_network_config(architecture, VocabularyPair(*vocabularies[::-1]), "l2r").get_param_shapes()
    assert shapes.keys() - params.keys() <= {"output_bias"} and all(
        params[name].shape == shapes[name] for name in params
    )
    assert params["embedding.table"] is start.get_embedding("source")


def test_best_of_version_4_keeps_an_external_teachers_architecture(corpus_directory, make_model, tmp_path):
    make_model(order="r2l").save(tmp_path)
    overrides = {"defaults_version": 4, "teachers__models": tmp_path, "teachers__r2l": 0, "distil__order": "r2l"}
    student = build_stages(corpus_directory, recipe="best", distil__warm_start=True, **overrides)["best"]
    assert student.architecture == student.start.architecture == SMALL
    assert build_stages(corpus_directory, recipe="cheap", **overrides)["cheap"].start.name == "teacher-r2l-1"
