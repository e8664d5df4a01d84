"""Presets, config files and overrides."""

import dataclasses

import pytest
from helpers import REPOSITORY, build_run_arguments

from ensemble_kd_jax.config import loading
from ensemble_kd_jax.config.architecture import SIZES
from ensemble_kd_jax.config.schema import Config
from ensemble_kd_jax.errors import UserError


def get_student_architecture(config):
    return config.student.apply_to(config.teacher_architecture)


@pytest.mark.parametrize("name", sorted(set(loading.list_presets()) - {"demo"}))
def test_preset_has_the_expected_architecture(name):
    sizes = dict.fromkeys(["base", "mn_zh", "wmt16_en_ro", "wmt17_zh_en"], "base")
    size = (sizes | dict.fromkeys(["big", "wmt14_en_de", "wmt17_zh_en_big"], "big")).get(name, "tiny")
    assert get_student_architecture(loading.load_config(name)) == dataclasses.replace(
        SIZES[size], norm="post" if "wmt" in name else "pre"
    )


def test_values_are_derived_after_overrides():
    config = loading.load_config("tiny", {"model.size": "big", "model.norm": "post", "student.decoder_layers": "1"})
    assert get_student_architecture(config) == dataclasses.replace(SIZES["big"], norm="post", decoder_layers=1)
    config = loading.load_config("big", {"model.norm": "post", "student.size": "tiny", "control": "False"})
    assert get_student_architecture(config) == dataclasses.replace(SIZES["tiny"], norm="post") and not config.control
    assert loading.load_config("multi30k_transfer", {"parent.limit": ""}).parent.limit is None


def test_a_config_file_may_start_from_a_preset_or_name_a_few_keys(tmp_path):
    path = tmp_path / "mine.py"
    path.write_text("def get_config():\n    return {'train': {'steps': 7}}\n")
    assert loading.load_config(str(path)).train.steps == 7
    path.write_text(
        "from ensemble_kd_jax.config.loading import preset\n"
        "def get_config():\n    config = preset('base')\n    config.train.stepz = 7\n    return config\n"
    )
    with pytest.raises(UserError, match=r"nearest is 'train\.steps'"):
        loading.load_config(str(path))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"train__step": 5}, "nearest is 'train.steps'"),
        ({"beam": 5}, "nearest is 'decode.beam'"),
        ({"train__steps": "2.5"}, "train.steps must be an integer"),
        ({"train__steps": 0}, "train.steps must be at least 1"),
        ({"train__dropout": 1}, "must be below 1"),
        ({"train__clip": "nan"}, "must be a number"),
        ({"control": "maybe"}, "true or false"),
        ({"recipe": "swell"}, "'swel'"),
        ({"student__heads": 5}, "multiple of its heads"),
        ({"teachers__l2r": 0, "teachers__r2l": 0}, "at least one teacher"),
        ({"teachers__l2r": 0, "recipe": "wel"}, "teachers.l2r must be at least 1"),
        ({"teachers__r2l": 0, "recipe": "complementarity"}, "teachers.r2l or teachers.nat"),
        ({"recipe": "alpha", "distil__alphas": "0.5,2"}, "from 0 to 1"),
        ({"recipe": "wel", "teachers__files": __file__}, "has no effect in this run of recipe=wel"),
        ({"recipe": "baseline", "teachers__monolingual": __file__}, "has no effect in this run of recipe=baseline"),
        ({"recipe": "wel", "teachers__target_monolingual": __file__}, "would be used with recipe=sel"),
        ({"teachers__l2r": 0, "teachers__target_monolingual": __file__}, "backward teacher, teachers.l2r must be"),
        ({"recipe": "teacher_mixes", "teachers__target_monolingual": __file__}, "chooses each student's teachers"),
        ({"teachers__files": "nowhere"}, "not a file"),
        ({"distil__warm_start": True, "student__width": 16}, "its teacher's architecture"),
        ({"distil__warm_start": True, "student__decoder_layers": 2}, "its teacher's architecture"),
        ({"distil__warm_start": True, "student__heads": 4}, "student.heads=4, and the teacher has 2"),
        ({"recipe": "cheap", "teachers__l2r": 4}, "teachers.l2r=4 has no effect"),
        ({"transfer__monolingual": __file__}, "It requires a parent"),
        ({"data__dir": "nowhere"}, "data.dir is nowhere"),
        ({"data__target": ""}, "Name the languages"),
        ({"data__target": "fr"}, "no train.fr"),
    ],
)
def test_invalid_configs_are_rejected_before_any_work(ekd, corpus_directory, tmp_path, changes, message):
    assert message in ekd(*build_run_arguments(corpus_directory, tmp_path / "work", **changes), fails=True)
    assert not (tmp_path / "work").exists()


def test_the_manual_lists_every_key_as_it_is_declared():
    manual = (REPOSITORY / "docs" / "configuration.md").read_text(encoding="utf-8")
    model_keys = [key.name for key in loading.describe_keys(Config()) if key.name.startswith("model.")]
    for key in loading.describe_keys(Config()):
        if key.name.replace("student.", "model.") not in model_keys or key.name.startswith("model."):
            assert any(f"| `{key.name}` |" in line and key.description in line for line in manual.splitlines()), (
                key.name
            )
