"""Reads the arrays of a pytorch_model.bin without PyTorch, and without running any code that the file names."""

import collections
import pickle
import zipfile
from pathlib import Path
from typing import IO, Any

import ml_dtypes
import numpy as np

from ensemble_kd_jax.errors import UserError

_STORAGE_DTYPES = {"Float": "<f4", "Half": "<f2", "Double": "<f8", "Long": "<i8", "BFloat16": ml_dtypes.bfloat16}


def _rebuild_tensor(
    storage: np.ndarray, offset: int, shape: tuple[int, ...], strides: tuple[int, ...], *_: Any
) -> np.ndarray:
    """The counterpart of torch._utils._rebuild_tensor_v2, whose `offset` and `strides` count elements."""
    buffer = storage.view(np.uint8)
    byte_strides = [stride * storage.itemsize for stride in strides]
    return np.ndarray(shape, storage.dtype, buffer=buffer, offset=offset * storage.itemsize, strides=byte_strides)


_ALLOWED_GLOBALS = {
    "collections.OrderedDict": collections.OrderedDict,
    "torch._utils._rebuild_tensor_v2": _rebuild_tensor,
    **{f"torch.{name}Storage": np.dtype(dtype) for name, dtype in _STORAGE_DTYPES.items()},
}


class _Unpickler(pickle.Unpickler):
    """Tensors become views of `storages`, which are empty until their bytes are read."""

    def __init__(self, file: IO[bytes], storages: dict[str, np.ndarray]) -> None:
        super().__init__(file)
        self._storages = storages

    def find_class(self, module: str, name: str) -> Any:
        if f"{module}.{name}" not in _ALLOWED_GLOBALS:
            raise pickle.UnpicklingError(f"it contains a {module}.{name}, and only plain tensors are read")
        return _ALLOWED_GLOBALS[f"{module}.{name}"]

    def persistent_load(self, identifier: Any) -> np.ndarray:
        _, dtype, key, _, size, *_ = identifier
        return self._storages.setdefault(key, np.zeros(size, dtype))


def load_state_dict(path: Path) -> dict[str, np.ndarray]:
    """Read a file that torch.save wrote, in its ZIP format or its legacy format."""
    try:
        return dict(_read_archive(path) if zipfile.is_zipfile(path) else _read_legacy_stream(path))
    except (pickle.UnpicklingError, zipfile.BadZipFile, EOFError, LookupError, TypeError, ValueError) as error:
        raise UserError(f"{path} cannot be read as PyTorch weights: {error}") from error


def _read_archive(path: Path) -> Any:
    storages: dict[str, np.ndarray] = {}
    with zipfile.ZipFile(path) as archive:
        root = archive.namelist()[0].partition("/")[0]
        tensors = _Unpickler(archive.open(f"{root}/data.pkl"), storages).load()
        for key, storage in storages.items():
            _read_storage(storage, archive.open(f"{root}/data/{key}"))
    return tensors


def _read_legacy_stream(path: Path) -> Any:
    """Read PyTorch's format before 1.6: three headers, the tensors, the storages' keys, and then each storage."""
    storages: dict[str, np.ndarray] = {}
    with path.open("rb") as file:
        *_, tensors, keys = [_Unpickler(file, storages).load() for _ in range(5)]
        for key in keys:
            file.read(8)  # The storage's element count.
            _read_storage(storages[key], file)
    return tensors


def _read_storage(storage: np.ndarray, file: IO[bytes]) -> None:
    content = file.read(storage.nbytes)
    if len(content) < storage.nbytes:
        raise EOFError("it is truncated")
    storage[:] = np.frombuffer(content, storage.dtype)
