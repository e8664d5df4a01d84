"""The check of a weights file that has no checksum. It does not import JAX."""

from pathlib import Path

import safetensors

from ensemble_kd_jax.storage.files import CorruptFileError


def verify_weights(path: Path) -> None:
    """Reject a file that does not parse, or has a zeroed region.

    Normalization scales start at 1 and occur throughout the file, so only they are read.
    """
    try:
        with safetensors.safe_open(path, "numpy") as file:
            names = file.keys()
            zeroed_names = [name for name in names if name.endswith(".scale") and not file.get_tensor(name).any()]
    except safetensors.SafetensorError as error:
        raise CorruptFileError(path, f"is corrupt: {error}") from error
    if zeroed_names:
        raise CorruptFileError(path, f"is corrupt: {zeroed_names[0]} is all zeros")
