"""Declares config keys, and selects the fields that stage keys hash."""

import dataclasses
from collections.abc import Callable, Mapping, Set
from dataclasses import field
from typing import Any

DEFAULTS_VERSION = 6  # A work directory keeps the version that it was created with, so a new default never retrains.
# Whether a key is read, from the whole `Config` and the kinds of the planned stages.
Condition = Callable[[Any, Set[str]], object]


def define_field[T](
    default: T,
    description: str,
    *,
    operational: bool = False,
    optional: bool = False,
    previous_defaults: Mapping[int, Any] | None = None,
    serialized_name: str | None = None,
    is_training_input: bool = False,
    requires: str = "",
    condition: Condition | None = None,
    **bounds: float,
) -> T:
    """Declare a config key. `bounds` are the inclusive `minimum` and `maximum`, and the exclusive `above` and `below`.

    An operational key changes how a result is computed but not the result, so stages do not hash it.
    An optional key is not hashed at its default, so adding it changes no stage key. `previous_defaults` maps a version
    of the defaults to the value that applied up to it; an optional key is then not hashed at the earliest value.
    `serialized_name` replaces the field's name in hashes and stored records, but not in config keys or flags.

    An override that a run does not read is rejected (`recipes.overrides`). Stage keys decide that, except for an
    operational key, which is always read, and a key with a `condition`. Declare one if stages do not hash the key,
    or hash it without always reading it. `requires` completes the sentence "It requires ..." in the rejection.
    `is_training_input` marks the paths of files or models, which are rejected unless a training stage depends on them.
    """
    metadata = {
        "description": description,
        "bounds": bounds,
        "operational": operational,
        "optional": optional,
        "serialized_name": serialized_name,
        "is_training_input": is_training_input,
        "requires": requires,
        "condition": condition,
        "previous_defaults": previous_defaults or {},
    }
    return field(default=default, metadata=metadata)


def define_optional_field[T](default: T, *, serialized_name: str | None = None) -> T:
    """Declare a field that is hashed only if it differs from `default`, so that adding it changes no stage key."""
    return field(default=default, metadata={"optional": True, "serialized_name": serialized_name})


def split_comma_list(value: str) -> list[str]:
    """Return the non-empty items of a comma-separated `value`, stripped of whitespace."""
    return [item.strip() for item in value.split(",") if item.strip()]


def get_serialized_name(declaration: dataclasses.Field) -> str:
    """Return a field's name in hashes and stored records: `metadata["serialized_name"]`, or else its Python name."""
    return declaration.metadata.get("serialized_name") or declaration.name


def get_default(declaration: dataclasses.Field, defaults_version: int) -> Any:
    """Return a field's default under `defaults_version`."""
    previous_defaults = declaration.metadata.get("previous_defaults", {})
    versions = [version for version in previous_defaults if version >= defaults_version]
    return previous_defaults[min(versions)] if versions else declaration.default


def get_hashed_fields(instance: Any) -> list[dataclasses.Field]:
    """Return the fields of a dataclass instance, except operational ones and optional ones at their first default."""
    return [
        declaration
        for declaration in dataclasses.fields(instance)
        if not declaration.metadata.get("operational")
        and not (
            declaration.metadata.get("optional") and getattr(instance, declaration.name) == get_default(declaration, 1)
        )
    ]


def get_hashed_values(instance: Any) -> dict[str, Any]:
    """Return the values of a dataclass instance that determine a result, keyed by serialized name.

    Raises:
        TypeError: Two hashed fields have the same serialized name, which would drop one of them from the hash.
    """
    values: dict[str, Any] = {}
    for declaration in get_hashed_fields(instance):
        name = get_serialized_name(declaration)
        if name in values:
            raise TypeError(f"{type(instance).__name__} has two fields with the serialized name {name!r}.")
        values[name] = getattr(instance, declaration.name)
    return values
