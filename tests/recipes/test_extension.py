"""The plan of `train.extra_steps`. tests/test_formats.py extends a stored run."""

import pytest
from helpers import HOT_START_SETTINGS, build_stages, write_cipher_corpus

from ensemble_kd_jax.stages.training import ExtensionStage, TrainStage


def get_training_keys(stages):
    return {stage.key for stage in stages.values() if isinstance(stage, TrainStage)}


@pytest.mark.parametrize(
    ("changes", "expected_names"),
    [
        ({"recipe": "swel"}, {"swel", "control"}),
        ({"recipe": "cheap"}, {"cheap", "control"}),
        ({"recipe": "best"}, {"best", "control-extended"}),
        ({"recipe": "sel", "control": False}, {"sel-1"}),
        ({"recipe": "baseline", "teachers__r2l": 0, "teachers__l2r": 2}, {"teacher-l2r-1", "teacher-l2r-2"}),
    ],
)
def test_the_last_models_continue_equally_and_nothing_is_trained_again(corpus_directory, changes, expected_names):
    original_stages = build_stages(corpus_directory, **changes)
    stages = build_stages(corpus_directory, train__extra_steps=70, **changes)
    extensions = [stages[name] for name in stages.keys() - original_stages if isinstance(stages[name], ExtensionStage)]
    assert {stage.start.name for stage in extensions} == expected_names
    assert get_training_keys(stages) == get_training_keys(original_stages) | {stage.key for stage in extensions}
    for stage in extensions:
        original = original_stages[stage.start.name]
        assert (stage.start.key, stage.train_config.steps) == (original.key, 70)
        assert (stage.corpus, stage.teacher) == (original.corpus, original.teacher)
        assert stage.seed != original.seed
        expected_roles = {"control": ("control", "control"), "sel_student": ("sel_student", "student")}
        roles = stages[f"evaluate-{original.name}"].system.role, stage.role
        assert roles == expected_roles.get(original.role, ("other", original.role))


def test_an_ensemble_of_extended_models_is_built_again(corpus_directory):
    ensemble = build_stages(corpus_directory, recipe="baseline", train__extra_steps=70)["ensemble-l2r-extended"]
    assert [member.name for member in ensemble.members] == [f"teacher-l2r-{number}-extended" for number in (1, 2, 3)]


def test_a_study_extends_the_students_that_teach_too(corpus_directory):
    assert "sel-1-extended" in build_stages(corpus_directory, recipe="methods", train__extra_steps=70)


def test_a_study_does_not_extend_a_teacher_that_no_student_uses(corpus_directory):
    stages = build_stages(corpus_directory, recipe="teacher_count", teachers__l2r=2, train__extra_steps=70)
    assert "teacher-r2l-3" in stages and "teacher-r2l-3-extended" not in stages


@pytest.mark.parametrize(
    ("freeze_steps", "expected"), [(None, (("decoder",), None)), (10, ((), None)), (410, (("decoder",), 10))]
)
def test_an_extended_child_keeps_what_is_still_frozen(corpus_directory, tmp_path, freeze_steps, expected):
    changes = HOT_START_SETTINGS | {
        "train__steps": 4000,
        "child__freeze": "decoder",
        "child__freeze_steps": freeze_steps,
    }
    stages = build_stages(write_cipher_corpus(corpus_directory, tmp_path), train__extra_steps=70, **changes)
    extensions = {stage.role: stage for stage in stages.values() if isinstance(stage, ExtensionStage)}
    assert extensions.keys() == {"student", "scratch"}
    assert (extensions["student"].frozen_parts, extensions["student"].frozen_steps) == expected
