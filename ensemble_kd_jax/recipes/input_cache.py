"""Shares file digests and loaded models among the plans of one command."""

import functools
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

_cache: ContextVar[dict[Hashable, Any]] = ContextVar("input_cache")


@contextmanager
def cache_inputs() -> Iterator[None]:
    """Enable `cache_per_command` within the block, during which the input files are assumed not to change."""
    token = _cache.set(_cache.get({}))
    try:
        yield
    finally:
        _cache.reset(token)


def cache_per_command[*Arguments, Result](function: Callable[[*Arguments], Result]) -> Callable[[*Arguments], Result]:
    """Memoize `function` by its positional arguments, until the outermost `cache_inputs` block ends.

    Unlike `functools.cache`, this lets a later run in the same process see a changed file.
    """

    @functools.wraps(function)
    def get_result(*arguments: *Arguments) -> Result:
        cache = _cache.get({})
        key = (function, arguments)
        if key not in cache:
            cache[key] = function(*arguments)
        result: Result = cache[key]
        return result

    return get_result
