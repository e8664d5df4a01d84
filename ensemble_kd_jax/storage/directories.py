"""Atomic creation of a new directory."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from ensemble_kd_jax.errors import UserError
from ensemble_kd_jax.storage import gcs
from ensemble_kd_jax.storage.files import copy_permissions


def require_new_directory(name: str | os.PathLike[str]) -> Path:
    """Return the resolved local path of `name`, which must not exist or be an empty directory."""
    directory = gcs.require_local_path(name)
    if directory.exists() and (not directory.is_dir() or any(directory.iterdir())):
        raise UserError(f"{directory} exists already. Name a new or empty directory.")
    return directory.resolve()


@contextlib.contextmanager
def create_directory_atomically(name: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a temporary directory that is renamed to `name` if, and only if, the block ends without error."""
    directory = require_new_directory(name)
    directory.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=directory.parent) as private_directory:
        temporary_directory = Path(private_directory, "model")  # Unlike its parent, it has the default mode.
        temporary_directory.mkdir()
        yield temporary_directory
        if directory.exists():
            copy_permissions(directory.stat(), temporary_directory)
        temporary_directory.replace(directory)
