"""Identifies and fetches a pretrained model's files, without transformers."""

import fnmatch
import importlib.util
import json
import re
import textwrap
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from ensemble_kd_jax.errors import UserError
from ensemble_kd_jax.storage import gcs
from ensemble_kd_jax.storage.files import compute_digest, compute_file_digest

REQUIRED_MODULES = ("torch", "transformers")
# No pattern matches Python code, or the optimizer state in a training checkpoint.
_CONFIG_PATTERNS = (
    "*config.json", "*token*.json", "*vocab*", "merges.txt", "*.model", "*.spm", "*.tiktoken", "chat_template.*"
)  # fmt: skip
_WEIGHT_PATTERNS = ("model*.safetensors*", "pytorch_model*.bin*")  # In order of preference.


@dataclass(frozen=True)
class ModelFiles:
    """A model directory with the `digest` of its files, or a hub model at the commit `revision`."""

    location: str = field(metadata={"operational": True})
    hub_name: str = ""
    revision: str = ""
    digest: str = ""

    @property
    def name(self) -> str:
        return self.hub_name or self.location

    @property
    def pinned_name(self) -> str:
        return f"{self.hub_name}@{self.revision}" if self.hub_name else self.location

    def fetch_directory(self) -> Path:
        """Return the local directory, with the config and the tokenizer. `fetch_weights` adds the weights."""
        return self._download_files(*_CONFIG_PATTERNS) if self.hub_name else gcs.fetch_path(self.location)

    def has_local_weights(self) -> bool:
        return bool(_select_weight_files(self.fetch_directory().iterdir()))

    def fetch_weights(self) -> None:
        for pattern in _WEIGHT_PATTERNS if self.hub_name else ():
            if any(self._download_files(pattern).glob(pattern)):
                return

    def _download_files(self, *patterns: str) -> Path:
        import huggingface_hub

        try:
            directory = huggingface_hub.snapshot_download(
                self.hub_name, revision=self.revision, allow_patterns=list(patterns), ignore_patterns="*/*"
            )
        except Exception as error:  # The library propagates any exception of its HTTP client.
            raise UserError(f"cannot be downloaded. {summarize_error(error)}") from error
        return Path(directory)

    def is_encoder_decoder(self) -> bool:
        path = (
            _download_config(self.hub_name, self.revision) if self.hub_name else self.fetch_directory() / "config.json"
        )
        try:
            return bool(json.loads(path.read_bytes()).get("is_encoder_decoder"))
        except (ValueError, AttributeError) as error:
            raise UserError(f"teachers.pretrained: {self.name} has a corrupt config.json: {error}") from error


def require_transformers() -> None:
    if missing := [name for name in REQUIRED_MODULES if not importlib.util.find_spec(name)]:
        raise UserError(
            f"teachers.pretrained needs {' and '.join(missing)}: pip install 'ensemble_kd_jax[transformers]'."
        )


def resolve_model(location: str) -> ModelFiles:
    """Identify the weights at `location`: a directory, or a hub name with an optional @revision."""
    directory = gcs.fetch_path(location)
    if directory.is_dir():
        return ModelFiles(location, digest=_digest_directory(directory))
    match = re.fullmatch(r"(\w[\w.-]*(?:/[\w.-]+)?)(?:@(.+))?", location)
    if not match or directory.exists():
        raise UserError(f"teachers.pretrained: {location} is neither a directory nor the name of a Hugging Face model.")
    hub_name, revision = match.groups()
    if not re.fullmatch(r"[0-9a-f]{40}", revision or ""):
        require_transformers()
        revision = _download_config(hub_name, revision).parent.name  # The cache names a snapshot after its commit.
    return ModelFiles(location, hub_name, revision)


def _download_config(hub_name: str, revision: str | None) -> Path:
    import huggingface_hub

    try:
        return Path(huggingface_hub.hf_hub_download(hub_name, "config.json", revision=revision))
    except Exception as error:  # The library propagates any exception of its HTTP client.
        raise UserError(
            f"teachers.pretrained: {hub_name} is not a directory, and cannot be downloaded. {summarize_error(error)}"
        ) from error


def summarize_error(error: Exception) -> str:
    return textwrap.shorten(str(error), 300)


def _select_weight_files(paths: Iterable[Path]) -> list[Path]:
    paths = list(paths)
    matches = ([path for path in paths if fnmatch.fnmatch(path.name, pattern)] for pattern in _WEIGHT_PATTERNS)
    return next(filter(None, matches), [])


def _digest_directory(directory: Path) -> str:
    paths = sorted(filter(Path.is_file, directory.iterdir()))
    weight_paths = _select_weight_files(paths)
    if not (weight_paths and (directory / "config.json").is_file()):
        raise UserError(
            f"teachers.pretrained: {gcs.format_uri(directory)} lacks config.json or weights in transformers' format. "
            "A model or work directory of this toolkit belongs in teachers.models."
        )
    config_paths = [path for path in paths if any(fnmatch.fnmatch(path.name, pattern) for pattern in _CONFIG_PATTERNS)]
    return compute_digest({path.name: compute_file_digest(path) for path in (*config_paths, *weight_paths)})
