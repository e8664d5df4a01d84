"""A loss that the user writes, and how a stage knows whether it has changed."""

import collections
import copyreg
import dataclasses
import dis
import functools
import importlib
import inspect
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ensemble_kd_jax.errors import UserError
from ensemble_kd_jax.storage.files import compute_digest

# Stored digests identify a library's function or class by its bare name. A name keeps that form for the first of these
# modules that defines it, so that those digests stay valid; any other object of that name is qualified by its module.
_BARE_NAME_MODULES = (
    *("jax.nn", "jax.numpy", "optax", "optax.losses", "jax.scipy.special", "jax.lax", "jax"),
    *("ensemble_kd_jax", "builtins", "functools", "math", "operator", "itertools"),
)
_DEFAULT_DTYPES = ("bool", "int32", "int64", "float32", "float64")
_CONSTRUCTORS = ("__new__", "__init__", "__post_init__")


class Prediction(NamedTuple):
    """What a loss of your own is given, as JAX arrays. It returns a value for each token; padding is then left out."""

    logits: Any  # [tokens, vocabulary], the student's.
    labels: Any  # [tokens]
    teachers: Any  # [tokens, vocabulary]: the teachers' mean probabilities, or None for a student without a teacher.


@dataclass(frozen=True)
class CustomLoss:
    digest: str
    function: Callable[[Prediction], Any] = field(compare=False, metadata={"operational": True})

    @classmethod
    def from_function(cls, function: Callable[[Prediction], Any]) -> "CustomLoss":
        return cls(compute_digest(_describe_value(function, ())), function)


def _describe_value(value: Any, ancestors: tuple[Any, ...]) -> Any:
    """All that determines the behavior of `value`, as JSON. Only what a library defines is known by its name alone."""
    if isinstance(value, bool | int | float | str | None | np.dtype):
        return repr(value)
    if type(value) in (bytes, complex):
        return repr(value)
    for depth, ancestor in enumerate(ancestors):
        if ancestor is value:
            return getattr(value, "__name__", f"<ancestor {depth}>")
    if name := _get_library_name(value):
        return name
    if _is_transparent_wrapper(value):
        return _describe_value(value.__wrapped__, ancestors)
    if hasattr(value, "__array__") and not inspect.isclass(value):
        return _describe_array(value)
    ancestors = (*ancestors, value)
    if isinstance(value, set | frozenset):
        return {"set": sorted((_describe_value(item, ancestors) for item in value), key=repr)}
    parts, extra_parts = _get_parts(value, ancestors)
    description = [_describe_value(part, ancestors) for part in parts]
    return [*description, {"extra": _describe_value(extra_parts, ancestors)}] if extra_parts else description


def _get_parts(value: Any, ancestors: tuple[Any, ...]) -> tuple[list[Any], dict[str, Any]]:
    """The values that `value` consists of, and those that only some values of its kind have."""
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords], _find_user_members(type(value))
    if isinstance(value, dict):
        factory = {"default": value.default_factory} if isinstance(value, collections.defaultdict) else {}
        return list(value.items()), _find_user_members(type(value)) | factory
    if isinstance(value, list | tuple):
        return list(value), _find_user_members(type(value))
    if inspect.ismethod(value):
        return [], {"method": value.__func__, "self": value.__self__}
    if inspect.isfunction(value):
        return _get_function_parts(value)
    if inspect.ismodule(value):
        return _list_public_items(vars(value)), {}
    if inspect.isclass(value):
        items = _list_public_items(vars(value))
        return items, {name: x for name, x in _find_user_members(value).items() if name not in dict(items)}
    if dataclasses.is_dataclass(value):
        fields = {item.name: getattr(value, item.name) for item in dataclasses.fields(value)}
        items = _list_public_items(_find_methods(type(value)) | getattr(value, "__dict__", fields))
        known_names = {*dict(items), *_CONSTRUCTORS}  # The fields have the result of the constructors.
        extra_parts = {name: x for name, x in _find_user_members(type(value)).items() if name not in known_names}
        return items, extra_parts | ({"type": type(value)} if _is_installed(type(value)) else {})
    if isinstance(value, property):
        return [], {"getter": value.fget}
    if isinstance(value, functools.cached_property):
        return [], {"getter": value.func}
    return [], {"object": _reduce_object(value, ancestors)}


def _get_function_parts(function: Any) -> tuple[list[Any], dict[str, Any]]:
    code = function.__code__
    closure = dict(zip(code.co_freevars, (cell.cell_contents for cell in function.__closure__ or ()), strict=True))
    defaults = [function.__defaults__, function.__kwdefaults__]
    if _is_installed(function):  # The result of a library's factory or transformation, such as `jax.vmap`.
        identity = _list_instructions(code) if code.co_name == "<lambda>" else code.co_qualname
        return [closure, *defaults], {"library_function": [function.__globals__["__name__"], identity]}
    variables = {name: function.__globals__[name] for name in _find_global_names(code) if name in function.__globals__}
    copied = getattr(getattr(function, "__wrapped__", None), "__dict__", {})  # By `functools.wraps`.
    attributes = {name: x for name, x in _list_public_items(vars(function)) if copied.get(name) is not x}
    return [_list_instructions(code), variables | closure, *defaults], attributes


def _reduce_object(value: Any, ancestors: tuple[Any, ...]) -> Any:
    """The type and the state of `value`, by the protocol that `copy` uses."""
    error = UserError(f"A loss must be a function, and read only values whose state can be copied; not {value!r}.")
    # A library's sentinel has no state to compare, but a user's may select between behaviors.
    if type(value) is object and not any(inspect.isfunction(x) and _is_installed(x) for x in ancestors):
        raise error
    try:
        reducer = copyreg.dispatch_table.get(type(value))
        reduced = reducer(value) if reducer else value.__reduce_ex__(4)
    except Exception as cause:
        raise error from cause
    if isinstance(reduced, str):
        return [type(value), reduced]
    return [type(value), *reduced[:3], *(list(items or ()) for items in reduced[3:5])]


def _describe_array(array: Any) -> Any:
    if str(getattr(array, "dtype", "")).startswith("key<"):
        import jax

        return {str(array.dtype): jax.random.key_data(array).tolist()}
    array = np.asarray(array)
    if array.dtype.name in _DEFAULT_DTYPES:
        return array.tolist()
    return {array.dtype.name: _describe_value(array.tolist(), ())}


def _is_transparent_wrapper(value: Any) -> bool:
    """Whether `value` computes what its `__wrapped__` does, as a jitted or a cached function does."""
    if not hasattr(value, "__wrapped__") or inspect.isfunction(value) or inspect.ismethod(value):
        return False
    is_jitted = hasattr(type(value), "lower") and hasattr(type(value), "trace")
    return is_jitted or hasattr(value, "cache_info") or isinstance(value, staticmethod | classmethod)


def _get_library_name(value: Any) -> str | None:
    """A unique name, if `value` is a module, a class or a global of an installed library."""
    if inspect.ismodule(value):
        return value.__name__ if _is_installed(value) else None
    if inspect.ismethod(value) or type(value) in (list, tuple, dict) or not _is_installed(value):
        return None
    if isinstance(name := getattr(value, "__name__", None), str):
        owners = (module for module in map(importlib.import_module, _BARE_NAME_MODULES) if hasattr(module, name))
        if getattr(next(owners, None), name, None) is value:
            return name
    if inspect.isclass(value):
        return name if issubclass(value, np.generic) else f"{value.__module__}:{value.__qualname__}"
    package = getattr(value, "__module__", None) or type(value).__module__
    for module_name in sorted(key for key in list(sys.modules) if f"{key}.".startswith(f"{package}.")):
        members = getattr(sys.modules[module_name], "__dict__", {})
        if global_names := [key for key, x in members.items() if x is value and key != "_"]:
            return f"{module_name}:{min(global_names)}"
    return None


def _list_public_items(members: Mapping[str, Any]) -> list[tuple[str, Any]]:
    return [(name, x) for name, x in members.items() if name == "__call__" or not name.startswith("__")]


def _find_methods(class_type: type) -> dict[str, Any]:
    members = ((name, x.fget if isinstance(x, property) else x) for name, x in inspect.getmembers(class_type))
    return {name: x for name, x in members if inspect.isfunction(x)}


def _find_user_members(class_type: type) -> dict[str, Any]:
    """The attributes and methods that the user wrote in `class_type` and its bases, and not those generated for it."""

    def is_written(name: str, member: Any) -> bool:
        if inspect.isfunction(function := inspect.unwrap(member)):
            is_generated = function.__code__.co_filename == "<string>" and name.startswith("__") and name != "__call__"
            return not (is_generated or name.startswith("__annotate") or _is_installed(function))
        return not (name.startswith(("__", "_abc_", "_field")) or inspect.isdatadescriptor(member))

    bases = [base for base in reversed(class_type.__mro__) if not _is_installed(base)]
    members = {name: x.fget if isinstance(x, property) else x for base in bases for name, x in vars(base).items()}
    return {name: x for name, x in members.items() if is_written(name, x)}


def _is_installed(value: Any) -> bool:
    # A decorator's wrapper takes on the `__module__` of what it wraps.
    module_name = (
        value.__globals__.get("__name__", "__main__") if inspect.isfunction(value) else getattr(value, "__module__", "")
    )
    module = value if inspect.ismodule(value) else sys.modules.get(module_name or "builtins")
    if not module or module.__name__ in ("__main__", "<run_path>"):
        return False
    is_standard = module.__name__.partition(".")[0] in (*sys.stdlib_module_names, "ensemble_kd_jax")
    return is_standard or bool(
        {"site-packages", "dist-packages"} & set(Path(getattr(module, "__file__", None) or "").parts)
    )


def _list_instructions(code: Any) -> list[Any]:
    """What runs, which the source file may no longer say."""
    instructions = ((instruction.opname, instruction.argval) for instruction in dis.get_instructions(code))
    return [
        (
            name,
            _list_instructions(x)
            if inspect.iscode(x)
            else sorted(map(repr, x))
            if isinstance(x, frozenset)
            else repr(x),
        )
        for name, x in instructions
    ]


def _find_global_names(code: Any) -> list[str]:
    """The globals that some code reads, inner functions included."""
    names = [instruction.argval for instruction in dis.get_instructions(code) if instruction.opname == "LOAD_GLOBAL"]
    return sorted(
        {*names, *(name for inner in filter(inspect.iscode, code.co_consts) for name in _find_global_names(inner))}
    )
