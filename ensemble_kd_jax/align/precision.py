"""Compiles the alignment's functions with the same arithmetic on every platform."""

from collections.abc import Callable
from typing import Any

import jax

from ensemble_kd_jax.runtime.compilation import JitFunction


def jit_in_float32[T](function: Callable[..., T], **options: Any) -> JitFunction[T]:
    """Compile `function` with full-precision matrix multiplications.

    By default, a TPU rounds float32 operands to bfloat16 and a GPU to TF32, which reorders close neighbors.
    """
    return JitFunction(jax.default_matmul_precision("highest")(function), **options)
