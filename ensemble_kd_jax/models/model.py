"""A translation model, and the self-contained directory that it is saved as."""

import dataclasses
import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, get_args

import numpy as np
import safetensors
import safetensors.numpy

from ensemble_kd_jax.config.architecture import Architecture, Order
from ensemble_kd_jax.data.vocabulary import BOS_ID, PAD_ID, MarianVocabulary, VocabularyPair
from ensemble_kd_jax.models.weight_files import verify_weights
from ensemble_kd_jax.nn.configs import MaskPredictConfig, TransformerConfig
from ensemble_kd_jax.nn.ops import Weights
from ensemble_kd_jax.storage import gcs
from ensemble_kd_jax.storage.files import (
    CorruptFileError,
    compute_checksums,
    read_record,
    report_malformed,
    verify_checksums,
    verify_sizes,
    write_bytes,
    write_record,
)

MODEL_RECORD = "model.json"
_WEIGHTS_FILE = "weights.safetensors"
_MASKED_LOGIT_BIAS = -1e4  # Its exponential is exactly 0, and it is finite, so that 0 times a logit is 0.
_REPAIR_ADVICE = "Copy or import the model again. If it is in a work directory, ekd run says how to rebuild it."


@dataclass(frozen=True, eq=False)
class TranslationModel:
    name: str
    network_config: TransformerConfig
    vocabularies: VocabularyPair
    order: Order
    languages: tuple[str, str]
    max_length: int  # The longest source that it was trained on, EOS token included.
    length_ratio: float  # Target subwords for each source subword in its training data.
    weights: Weights = field(repr=False)

    @property
    def architecture(self) -> Architecture:
        return self.network_config.architecture

    def get_embedding(self, side: str) -> np.ndarray:
        """The embedding table of the "source" or the "target"."""
        is_separate = side == "source" and self.network_config.source_vocabulary_size
        table: np.ndarray = self.weights["source_embedding.table" if is_separate else "embedding.table"]
        return table

    def replace_weights(self, weights: Weights) -> "TranslationModel":
        """A copy with `weights`, without those that only training needed."""
        return dataclasses.replace(
            self, weights={name: weights[name] for name in self.network_config.get_param_shapes()}
        )

    def save(self, directory: Path) -> None:
        directory.mkdir(parents=True, exist_ok=True)
        save_weights(directory / _WEIGHTS_FILE, self.weights)
        file_names = [_WEIGHTS_FILE, *self.vocabularies.save(directory)]
        record = {
            "network": self.network_config.to_dict(),
            "order": self.order,
            "languages": self.languages,
            "max_length": self.max_length,
            "length_ratio": self.length_ratio,
            "sizes": {name: (directory / name).stat().st_size for name in file_names},
            "checksums": compute_checksums(directory, [directory / name for name in file_names]),
        }
        write_record(directory / MODEL_RECORD, record)

    @classmethod
    def load(cls, directory: Path) -> "TranslationModel":
        """Raise `CorruptFileError` for a file that is missing or differs from what was saved."""
        try:
            return gcs.read_verified(lambda: cls._read_files(directory))
        except CorruptFileError as error:
            raise CorruptFileError(error.path, error.reason, _REPAIR_ADVICE) from error

    @classmethod
    def _read_files(cls, directory: Path) -> "TranslationModel":
        if not (record_path := directory / MODEL_RECORD).is_file():
            raise CorruptFileError(record_path, "is missing")
        record = read_record(record_path)
        with report_malformed(record_path), ThreadPoolExecutor(1) as pool:
            checksums = record.get("checksums") or {name: {"bytes": size} for name, size in record["sizes"].items()}
            verify_sizes(directory, checksums)
            verification = pool.submit(verify_checksums, directory, checksums)
            try:
                vocabularies = VocabularyPair.load(directory)
                weights = load_weights(directory / _WEIGHTS_FILE)
            finally:
                verification.result()
            source_language, target_language = record["languages"]
            model = cls(
                name=str(directory),
                network_config=_read_network_config(record, vocabularies),
                vocabularies=vocabularies,
                order=record["order"],
                languages=(source_language, target_language),
                max_length=int(record["max_length"]),
                length_ratio=float(record["length_ratio"]),
                weights=weights,
            )
        if "checksums" not in record:
            verify_weights(directory / _WEIGHTS_FILE)
        return model


def _read_network_config(record: dict[str, Any], vocabularies: VocabularyPair) -> TransformerConfig:
    if record["order"] not in get_args(Order):
        raise ValueError(f"order={record['order']!r}")
    stored_architecture = record["network"]["architecture"]
    required_keys = [item.name for item in dataclasses.fields(Architecture) if not item.metadata.get("optional")]
    if missing_keys := [key for key in required_keys if stored_architecture.get(key) is None]:
        raise ValueError(f"the architecture has no value for {missing_keys[0]!r}")
    config = _get_config_type(record["order"]).from_dict(record["network"])
    return dataclasses.replace(config, masked_tokens=_get_masked_tokens(config.architecture, vocabularies))


def create_network_config(
    architecture: Architecture, vocabularies: VocabularyPair, order: Order = "l2r"
) -> TransformerConfig:
    source_size = None if vocabularies.is_joint else len(vocabularies.source)
    masked_tokens = _get_masked_tokens(architecture, vocabularies)
    return _get_config_type(order)(architecture, len(vocabularies.target), source_size, masked_tokens=masked_tokens)


def _get_masked_tokens(architecture: Architecture, vocabularies: VocabularyPair) -> tuple[int, ...]:
    """Marian's softmax has no padding or BOS row, so an imported model never learned to give them a low logit."""
    is_imported = architecture.style == "marian" and isinstance(vocabularies.target, MarianVocabulary)
    return (PAD_ID, BOS_ID) if is_imported else ()


def mask_output_bias(network_config: TransformerConfig, weights: Weights) -> Weights:
    """`weights` with an output bias that removes `network_config.masked_tokens` from the softmax.

    Stored weights never have this mask, since fingerprints and exports are computed from them.
    """
    if not network_config.masked_tokens:
        return weights
    mask = np.zeros(network_config.target_vocabulary_size, np.float32)
    mask[list(network_config.masked_tokens)] = _MASKED_LOGIT_BIAS
    return weights | {"output_bias": weights["output_bias"] + mask}


def _get_config_type(order: Order) -> type[TransformerConfig]:
    return MaskPredictConfig if order == "nat" else TransformerConfig


def copy_initial_params(start: TranslationModel, architecture: Architecture, *, backward: bool) -> Weights:
    """The weights of `start` for a model of `architecture` that is initialized from it.

    A shallower stack takes evenly spaced layers, beginning with the first. A `backward` model translates in the
    opposite direction, so separate embedding tables are swapped.
    """
    weights = {name: weight for name, weight in start.weights.items() if ".layers." not in name}
    for stack in ("encoder", "decoder"):
        old_count, new_count = (getattr(x, f"{stack}_layers") for x in (start.architecture, architecture))
        old_indices = np.linspace(0, old_count - 1, new_count).round().astype(int).tolist()
        new_indices = {old: new for new, old in enumerate(old_indices)}
        for name, weight in start.weights.items():
            if (match := re.fullmatch(rf"{stack}\.layers\.(\d+)\.(.+)", name)) and int(match[1]) in new_indices:
                weights[f"{stack}.layers.{new_indices[int(match[1])]}.{match[2]}"] = weight
    if backward and start.network_config.source_vocabulary_size:
        weights["embedding.table"] = start.get_embedding("source")
        weights["source_embedding.table"] = start.get_embedding("target")
        weights.pop("output_bias", None)
    return weights


def save_weights(path: Path, weights: Weights) -> None:
    write_bytes(path, safetensors.numpy.save({name: np.ascontiguousarray(x) for name, x in weights.items()}))


def load_weights(path: Path) -> Weights:
    try:
        return safetensors.numpy.load_file(path)
    except safetensors.SafetensorError as error:
        raise CorruptFileError(path, f"is corrupt: {error}") from error
