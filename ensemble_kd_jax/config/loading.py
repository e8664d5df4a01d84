"""Loads a preset or a config file, applies overrides, and validates the result as a `Config`."""

import contextvars
import dataclasses
import difflib
import math
import operator
import runpy
import types
import typing
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Literal, NamedTuple

from ml_collections import ConfigDict

from ensemble_kd_jax.config.fields import DEFAULTS_VERSION, get_default
from ensemble_kd_jax.config.schema import Config
from ensemble_kd_jax.errors import UserError

_PACKAGE_DIRECTORY = Path(__file__).parent.parent
# The wheel holds the presets inside the package; a checkout holds them beside it.
_PRESET_DIRECTORY = _PACKAGE_DIRECTORY / "configs"
if not _PRESET_DIRECTORY.is_dir():
    _PRESET_DIRECTORY = _PACKAGE_DIRECTORY.parent / "configs"
_BOUNDS = {
    "minimum": (operator.ge, "at least"),
    "maximum": (operator.le, "at most"),
    "above": (operator.gt, "above"),
    "below": (operator.lt, "below"),
}
_TYPE_DESCRIPTIONS = {bool: "true or false", int: "an integer", float: "a number", str: "a string"}
# A config file's `get_config()` has no parameters, so this passes the version to the presets that it calls.
_defaults_version = contextvars.ContextVar("defaults_version", default=DEFAULTS_VERSION)


def get_default_config() -> ConfigDict:
    """Return every key with its default, for a config file to change."""
    config = build_config(Config, _get_default_values(_defaults_version.get()))
    return ConfigDict(dataclasses.asdict(config), type_safe=False)


def _get_default_values(defaults_version: int) -> dict[str, Any]:
    values = {key: get_default(field, defaults_version) for key, field in iterate_fields(Config)}
    return values | {"defaults_version": defaults_version}


def list_presets() -> list[str]:
    return sorted(path.stem for path in _PRESET_DIRECTORY.glob("[a-z]*.py"))


def preset(name: str) -> ConfigDict:
    """Return the result of `get_config()` in the preset called `name`, or in the Python file at that path."""
    path = _PRESET_DIRECTORY / f"{name}.py" if name in list_presets() else Path(name).expanduser()
    if not path.is_file():
        raise UserError(f"{name!r} is neither a file nor a preset. The presets are {', '.join(list_presets())}.")
    try:
        return ConfigDict(runpy.run_path(str(path))["get_config"](), type_safe=False)
    except Exception as error:
        raise UserError(
            f"{path} must be UTF-8 Python with a working get_config(). {type(error).__name__}: {error}"
        ) from error


def load_config(
    name: str, overrides: Mapping[str, Any] | None = None, defaults_version: int = DEFAULTS_VERSION
) -> Config:
    """Load the preset or config file `name`. `overrides` maps dotted keys to values or to their string forms."""
    return build_config(Config, read_values(name, overrides, defaults_version) | dict(overrides or {}))


def read_values(name: str, overrides: Mapping[str, Any] | None, defaults_version: int) -> dict[str, Any]:
    """Return the unchecked values of a preset or config file by dotted key, without `overrides`.

    The defaults are those of `defaults_version`, unless `overrides` or else the file sets that key.
    """

    def read_file(version: int) -> dict[str, Any]:
        token = _defaults_version.set(version)
        try:
            return _get_default_values(version) | dict(_flatten_mapping(preset(name).to_dict()))
        finally:
            _defaults_version.reset(token)

    values = read_file(defaults_version)
    requested = (values | dict(overrides or {}))["defaults_version"]
    version = build_config(Config, {"defaults_version": requested}).defaults_version
    return values if version == defaults_version else read_file(version)


def _flatten_mapping(tree: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in tree.items():
        if isinstance(value, Mapping):
            yield from _flatten_mapping(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def iterate_fields(config_class: Any, prefix: str = "") -> Iterator[tuple[str, dataclasses.Field]]:
    """Yield the dotted keys of `config_class` and of its sections, with their declarations."""
    for field in dataclasses.fields(config_class):
        if dataclasses.is_dataclass(field.type):
            yield from iterate_fields(field.type, f"{prefix}{field.name}.")
        else:
            yield prefix + field.name, field


class KeyDescription(NamedTuple):
    """A config key and its value, for display."""

    name: str
    value_text: str  # The value as a string, which is empty for None.
    is_changed: bool  # Whether the value differs from the default.
    description: str
    choices: list[str]


def describe_keys(config: Config) -> Iterator[KeyDescription]:
    """Yield a description of every key of `config`, in declaration order."""
    for name, field in iterate_fields(Config):
        value = get_value(config, name)
        yield KeyDescription(
            name=name,
            value_text=""
            if value is None
            else str(value).encode(errors="replace").decode(),  # A path may not be UTF-8.
            is_changed=value != get_value(Config(), name),
            description=field.metadata["description"],
            choices=[choice for choice in get_choices(field) if choice],
        )


def get_choices(field: dataclasses.Field) -> list[str]:
    """Return the values of a `Literal` field, or an empty list for any other type."""
    literals = [hint for hint in (field.type, *typing.get_args(field.type)) if typing.get_origin(hint) is Literal]
    return [choice for literal in literals for choice in typing.get_args(literal)]


def build_config[T](config_class: type[T], values: Mapping[str, Any]) -> T:
    """Return an instance of `config_class` with `values`, by dotted key, validated against their declarations."""
    fields = dict(iterate_fields(config_class))
    config = config_class()
    for key, value in values.items():
        if key not in fields:
            suffix_matches = [name for name in fields if name.endswith(f".{key}")]
            (nearest,) = difflib.get_close_matches(key, suffix_matches or fields, n=1, cutoff=0)
            raise UserError(f"There is no config key {key!r}. The nearest is {nearest!r}.")
        config = replace_value(config, key, parse_value(key, fields[key], value))
    return config


def get_value(config: Any, key: str) -> Any:
    """Return the value of the dotted `key`."""
    return operator.attrgetter(key)(config)


def replace_value(config: Any, key: str, value: Any) -> Any:
    """Return a copy of `config` with the dotted `key` set to `value`, which is not checked."""
    name, _, inner_key = key.partition(".")
    inner_value = replace_value(getattr(config, name), inner_key, value) if inner_key else value
    return dataclasses.replace(config, **{name: inner_value})


def parse_value(key: str, field: dataclasses.Field, raw_value: Any) -> Any:
    """Convert `raw_value`, a value or its string form, to the type of `field`, and check its bounds."""
    value_type: Any = field.type
    if types.NoneType in typing.get_args(value_type):
        if raw_value in (None, "", "None"):
            return None
        value_type = typing.get_args(value_type)[0]
    if typing.get_origin(value_type) is Literal:
        choices = typing.get_args(value_type)
        if raw_value not in choices:
            raise UserError(f"{key} must be one of {', '.join(map(repr, choices))}, not {raw_value!r}.")
        return raw_value
    try:
        # Parsing the string form treats config files and flags alike, and rejects 2.5 or True as an integer.
        string = str(raw_value)
        value = {"true": True, "false": False}[string.lower()] if value_type is bool else value_type(string)
        if raw_value is None or (value_type is float and not math.isfinite(value)):
            raise ValueError
    except (KeyError, ValueError):
        raise UserError(f"{key} must be {_TYPE_DESCRIPTIONS[value_type]}, not {raw_value!r}.") from None
    for name, bound in field.metadata["bounds"].items():
        compare, relation = _BOUNDS[name]
        if not compare(value, bound):
            raise UserError(f"{key} must be {relation} {bound}, not {raw_value}.")
    return value
