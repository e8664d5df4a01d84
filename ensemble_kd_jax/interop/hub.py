"""Locates the files of a Hugging Face model, locally or on the hub."""

from pathlib import Path

from ensemble_kd_jax.errors import UserError
from ensemble_kd_jax.storage import gcs


def fetch_hub_file(model: str, *file_names: str) -> Path:
    """Return the local path of the first of `file_names` that `model` has. It is a directory, a URI or a hub name."""
    directory = gcs.fetch_path(model, file_names.__contains__)
    is_directory = directory.is_dir() or gcs.get_object_location(directory)
    for file_name in file_names:
        path = directory / file_name if is_directory else _download_file(model, file_name)
        if path and path.is_file():
            return path
    raise UserError(f"{model} has no {' or '.join(file_names)}.")


def _download_file(model: str, file_name: str) -> Path | None:
    """Return None if the hub has the model but not the file."""
    import huggingface_hub

    try:
        return Path(huggingface_hub.hf_hub_download(model, file_name))
    except Exception as error:  # The library propagates any exception of its HTTP client.
        errors = huggingface_hub.errors
        if isinstance(error, errors.EntryNotFoundError) and not isinstance(error, errors.LocalEntryNotFoundError):
            return None
        cause = str(error).strip().partition("\n")[0]
        raise UserError(f"{model!r} is not a directory, and downloading its {file_name} failed. {cause}") from error
