"""A field can be renamed without changing stage keys or stored records if it declares `serialized_name`."""

from dataclasses import dataclass, field, make_dataclass
from typing import Any

import pytest

from ensemble_kd_jax.config import loading
from ensemble_kd_jax.config.fields import define_field, define_optional_field, get_hashed_values
from ensemble_kd_jax.pipeline.stage import Stage

FIELD_FACTORIES = {
    "setting": lambda **options: define_field(1, "A count", minimum=0, **options),
    "optional_setting": lambda **options: define_field(1, "A count", optional=True, **options),
    "optional": lambda **options: define_optional_field(1, **options),
    "field": lambda **options: field(default=1, metadata=options),
}


@dataclass(frozen=True)
class ExampleStage(Stage):
    kind = "example"
    config: Any = None

    def run(self, work_directory):
        raise NotImplementedError


def make_stage_with_field(name, declaration):
    stage_class = make_dataclass("Example", [(name, int, declaration)], bases=(ExampleStage,), frozen=True)
    return stage_class("example", **{name: 2})


def make_stage_with_nested_field(name, declaration):
    config_class = make_dataclass("ExampleConfig", [(name, int, declaration)], frozen=True)
    return ExampleStage("example", config_class(**{name: 2}))


@pytest.mark.parametrize("make_stage", [make_stage_with_field, make_stage_with_nested_field])
@pytest.mark.parametrize("make_field", FIELD_FACTORIES.values(), ids=FIELD_FACTORIES)
def test_rename_keeps_key_only_with_serialized_name(make_stage, make_field):
    original = make_stage("old_name", make_field())
    renamed = make_stage("new_name", make_field(serialized_name="old_name"))
    assert renamed.key == original.key
    assert renamed.specification == original.specification
    assert make_stage("new_name", make_field()).key != original.key


def test_renamed_fields_are_still_omitted_if_operational_or_optional_at_default():
    @dataclass(frozen=True)
    class ExampleConfig:
        worker_count: int = define_field(1, "Worker processes", operational=True, serialized_name="workers")
        pass_count: int = define_optional_field(1, serialized_name="passes")

    assert get_hashed_values(ExampleConfig(worker_count=2)) == {}
    assert get_hashed_values(ExampleConfig(pass_count=2)) == {"passes": 2}


def test_config_key_is_the_python_name():
    @dataclass(frozen=True)
    class ExampleConfig:
        beam_size: int = define_field(4, "Beam width", minimum=1, serialized_name="beam")

    assert get_hashed_values(loading.build_config(ExampleConfig, {"beam_size": "5"})) == {"beam": 5}


def test_duplicate_serialized_name_raises():
    @dataclass(frozen=True)
    class ExampleConfig:
        size: int = 1
        row_count: int = field(default=2, metadata={"serialized_name": "size"})

    with pytest.raises(TypeError, match="ExampleConfig has two fields with the serialized name 'size'"):
        get_hashed_values(ExampleConfig())
