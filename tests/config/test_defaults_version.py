"""A work directory keeps the defaults that it was created with."""

import dataclasses
import shutil

import pytest
from helpers import TESTS_DIRECTORY

from ensemble_kd_jax.config import loading
from ensemble_kd_jax.config.fields import DEFAULTS_VERSION, define_field, get_hashed_values
from ensemble_kd_jax.errors import UserError
from ensemble_kd_jax.recipes.overrides import plan_experiment


@pytest.fixture
def plan_in(corpus_directory):
    def plan_run(work_directory, **overrides):
        experiment = plan_experiment("multi30k", {"data.dir": corpus_directory} | overrides, workdir=work_directory)
        experiment.write_plan(work_directory)
        return experiment.config.defaults_version

    return plan_run


def test_a_new_work_directory_keeps_the_current_version(plan_in, tmp_path):
    assert [plan_in(tmp_path), plan_in(tmp_path, defaults_version=1), plan_in(tmp_path)] == [
        DEFAULTS_VERSION,
        1,
        DEFAULTS_VERSION,
    ]


def test_a_stored_work_directory_keeps_version_1_after_an_override(plan_in, tmp_path):
    work_directory = shutil.copytree(TESTS_DIRECTORY / "formats" / "1" / "work", tmp_path / "work")
    assert [plan_in(work_directory, **overrides) for overrides in ({}, {"defaults_version": 2}, {})] == [1, 2, 1]


def test_a_corrupt_version_record_is_rejected_instead_of_retraining(plan_in, tmp_path):
    plan_in(tmp_path)
    (tmp_path / "defaults.json").write_text("")
    with pytest.raises(UserError, match=r"defaults\.json.*Restore it"):
        plan_in(tmp_path)


def test_a_config_file_sees_the_version_through_its_preset(tmp_path):
    (tmp_path / "config.py").write_text(
        "from ensemble_kd_jax.config.loading import preset\n"
        "def get_config():\n"
        "    return {'seed': 10 * preset('tiny').defaults_version}\n"
    )
    name = str(tmp_path / "config.py")
    assert [loading.load_config(name, defaults_version=version).seed for version in (1, 2)] == [10, 20]
    assert loading.load_config(name, {"defaults_version": "1"}).seed == 10


@pytest.mark.parametrize("name", loading.list_presets())
def test_no_preset_stops_a_linear_decay_early(name):
    train_config = loading.load_config(name, {"data.source": "cs", "data.target": "zh"}).train
    assert bool(train_config.patience) == (train_config.schedule == "inverse_sqrt")


def test_an_optional_key_is_hashed_unless_it_has_its_previous_default():
    @dataclasses.dataclass
    class Section:
        rate: float = define_field(0.1, "", optional=True, previous_defaults={1: 0.0})

    assert [get_hashed_values(Section(rate)) for rate in (0.0, 0.1)] == [{}, {"rate": 0.1}]
