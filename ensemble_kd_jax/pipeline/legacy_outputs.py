"""Structural checks for a finished stage whose manifest has no checksums.

The tables describe what earlier releases stored. They are closed: a new kind of stage always has checksums.
"""

import json
import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from ensemble_kd_jax.data import corpus, packing
from ensemble_kd_jax.data.vocabulary import VocabularyPair
from ensemble_kd_jax.models.weight_files import verify_weights
from ensemble_kd_jax.pipeline.stage import MANIFEST_NAME, RESULTS_KEY, SPECIFICATION_KEY, read_manifest
from ensemble_kd_jax.storage.files import CorruptFileError, read_record, report_malformed, verify_sizes

_BLOCK_BYTES = 1 << 20
_TEXT_FILES = ("source.txt", "target.txt")
_CORPUS_FILES = ("tokens.bin", "pairs.bin", "lanes.json")
_MODEL_KINDS = ("train", "fine-tune", "transplant", "model", "ensemble")
_FILES_BY_KIND = {
    **dict.fromkeys(("text", "dataset", "selection", "distinct", "swapped", "monolingual"), _TEXT_FILES),
    **dict.fromkeys(("vocabulary", "vocabularies", "swapped-vocabularies"), ("source.spm", "target.spm")),
    **dict.fromkeys(("merge", "language-corpus"), _CORPUS_FILES),
    **dict.fromkeys(("translate", "translations"), ("translations.txt",)),
    **dict.fromkeys(("skip-gram", "vectors", "links", "mapping"), ("arrays.npz",)),
    "corpus": (*_TEXT_FILES, *_CORPUS_FILES),
    "pretrained": ("config.json", "model.safetensors", "tokenizer.json"),
    "language-model": ("weights.safetensors",),
    "hints": ("states.bin",),
}


def verify_outputs(directory: Path, manifest: dict[str, Any], *, sizes_only: bool) -> None:
    """Raise `CorruptFileError` for a file that is missing or, unless `sizes_only`, inconsistent with the manifest."""
    specification = manifest[SPECIFICATION_KEY]
    results = manifest[RESULTS_KEY]
    kind = specification["kind"]
    if kind in _MODEL_KINDS:
        _verify_models(directory / "model", sizes_only=sizes_only)
    if kind == "evaluate":
        _verify_evaluation(directory, specification["splits"], sizes_only=sizes_only)
    paths = [_require_file(directory / name) for name in _FILES_BY_KIND.get(kind, ())]
    if sizes_only:
        return
    for path in paths:
        if path.suffix == ".txt":
            _verify_line_count(path, results["pairs" if path.name in _TEXT_FILES else "lines"])
        else:
            with report_malformed(path):
                _parse_file(path, results)


def _verify_evaluation(directory: Path, split_keys: list[str], *, sizes_only: bool) -> None:
    for key in split_keys:
        path = _require_file(directory / f"{key.rpartition('-')[0]}.txt")
        split_directory = directory.parent / key
        if not sizes_only and (split_directory / MANIFEST_NAME).exists():
            _verify_line_count(path, read_manifest(split_directory)[RESULTS_KEY]["pairs"])


def _require_file(path: Path) -> Path:
    if not path.is_file():
        raise CorruptFileError(path, "is missing")
    return path


def _verify_models(directory: Path, *, sizes_only: bool) -> None:
    ensemble_path = directory / "ensemble.json"
    for member in read_record(ensemble_path)["members"] if ensemble_path.exists() else [""]:
        record = read_record(_require_file(directory / member / "model.json"))
        verify_sizes(directory / member, {name: {"bytes": size} for name, size in record["sizes"].items()})
        if not sizes_only:
            VocabularyPair.load(directory / member)
            verify_weights(directory / member / "weights.safetensors")


def _verify_line_count(path: Path, expected_count: int) -> None:
    with path.open("rb") as file:
        line_count = sum(block.count(b"\n") for block in iter(lambda: file.read(_BLOCK_BYTES), b""))
    if line_count != expected_count:
        raise CorruptFileError(path, f"has {line_count:,} complete lines, not {expected_count:,}")


def _parse_file(path: Path, results: dict[str, Any]) -> None:
    match path.name:
        case "source.spm":
            VocabularyPair.load(path.parent)
        case "weights.safetensors" | "model.safetensors":
            verify_weights(path)
        case "config.json" | "tokenizer.json":
            json.loads(path.read_bytes())
        case "arrays.npz":
            _verify_archive(path)
        case "states.bin":
            corpus.map_array(path, np.dtype("<f2")).reshape(-1, len(results["mean"]))
        case "tokens.bin":
            if not corpus.map_array(path, corpus.TOKEN_DTYPE).all():
                raise ValueError("it contains padding tokens")
        case "pairs.bin":
            _verify_pairs(path, results.get("distinct_pairs") or results.get("pairs"))
        case "lanes.json":
            packing.load_buckets(path.parent)


def _verify_archive(path: Path) -> None:
    try:
        with zipfile.ZipFile(path) as archive:
            if name := archive.testzip():
                raise ValueError(f"{name} fails its CRC")
    except (zipfile.BadZipFile, zlib.error) as error:
        raise ValueError(error) from error


def _verify_pairs(path: Path, expected_count: int | None) -> None:
    pairs = corpus.map_array(path, corpus.PAIR_DTYPE)
    if len(pairs) != (expected_count or len(pairs)) or not pairs["weight"].all():
        raise ValueError("it has missing or zeroed pairs")
    tokens_path = path.with_name("tokens.bin")
    token_count = (pairs["target_start"] + pairs["target_length"]).max()
    if token_count * corpus.TOKEN_DTYPE.itemsize > tokens_path.stat().st_size:
        raise CorruptFileError(tokens_path, "is truncated")
