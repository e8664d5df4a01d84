"""Locates each split: in named files, in a directory, in the Multi30k download or in tensorflow-datasets."""

import itertools
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from ensemble_kd_jax.config.data import DataConfig
from ensemble_kd_jax.config.fields import split_comma_list
from ensemble_kd_jax.data.corpus_lists import fetch_named_corpora
from ensemble_kd_jax.data.formats import READERS
from ensemble_kd_jax.data.languages import is_same_language, parse_language
from ensemble_kd_jax.data.text import flatten_line, normalize_file_name
from ensemble_kd_jax.errors import UserError
from ensemble_kd_jax.storage import gcs
from ensemble_kd_jax.storage.files import get_cache_directory

SPLITS = ("train", "valid", "test")
_SPLIT_WORDS = {"train": "train(?:ing)?", "valid": "valid|validation|val|dev", "test": "(?:news|dev)?test(?:ing)?"}
_TABLE_SUFFIXES = {"tsv", "csv", "jsonl", "parquet", "tmx", "xlsx"}
_NON_DATA_SUFFIXES = (".py", ".sh", ".ipynb", ".md", ".log", ".bak", "~")
_TFDS_BATCH_SIZE = 10_000
MULTI30K_URL = (
    "https://raw.githubusercontent.com/multi30k/dataset/a3d2e0d26b56f3846f66a952536ffed4e401d05a/data/task1/raw"
)
MULTI30K_NAMES = {"train": "train", "valid": "val", "test": "test_2016_flickr"}
MULTI30K_SHA256 = {
    "train.cs.gz": "a65adb8b32e3bc664f21ecba7a6e7f6950fd1f405e135f7c312faabdb6255077",
    "train.de.gz": "726e39b2fa9eb9ffb6dc763fb35a179f80fae06ffc5d28b6ace5faa883de28a6",
    "train.en.gz": "d79cfa999dd4c51d2cb42499b6796d5a882c3a8a961923c25a898c90f8bbd56f",
    "train.fr.gz": "622e75069e9f4c577425c4f277116ce66e63a2401c0a2312d90073cb12379a3c",
    "valid.cs.gz": "b63226e05c4bd5dd6a42897d74b86a1b9d2c31498252c572b1ea7f7996927fcc",
    "valid.de.gz": "f0cba2f995189cf5770f29a8a9a537a3ad3f51657ad873405082ff6863a5e75a",
    "valid.en.gz": "14f7d25ddd868909a9213e361768460edcacdd6ab9d1e77b92560dc10c10dc28",
    "valid.fr.gz": "ca3106f1a72390591d25f6c45cb4cd39dec4cd3f123e099748a3ce5256c160e9",
    "test.cs.gz": "200a4a74cc9560f051924abb9803be008d1908d77f747e9141aeb86dfd2797f1",
    "test.de.gz": "9204244e408ccb38d2a55cfcd344df15005fc42a07a6e55ca6c52b6ababb8cc8",
    "test.en.gz": "611d361c6334bc7246101d48097c13cf5c4413c5befc793cc629934359d532d9",
    "test.fr.gz": "6d326e188d259fb1d04ac19eae3af956559b3a0b93d7635e56c90987c40c8b90",
}


def locate_splits(
    data: DataConfig, section: str = "data", splits: tuple[str, ...] = SPLITS
) -> dict[str, tuple[Path, ...]]:
    """Return one file with both languages, or a source and a target file, for each of `splits` that has files.

    A split's further corpora have the keys `train-2`, `test-2` and so on. `section` is the config section in messages.
    """
    _require_languages(data)
    suffixes = (f".{data.source}", f".{data.target}", *READERS)
    expected_names = {f"{split}{suffix}".lower() for split in splits for suffix in suffixes}
    file_names: set[str] = set()  # Includes the objects of a bucket that are not downloaded.

    def is_expected(name: str) -> bool:
        file_names.add(name)
        return normalize_file_name(name) in expected_names

    directory = gcs.fetch_path(data.dir, is_expected) if data.dir else None
    if directory is None and data.download and not _has_named_files(data, "train"):
        directory = download_multi30k(data)
    if directory and not directory.is_dir():
        raise UserError(f"{section}.dir is {gcs.format_uri(directory)}, which is not a directory.")
    paths: dict[str, tuple[Path, ...]] = {}
    for split in splits:
        paths |= _fetch_named_files(data, split) or {split: _find_split_files(directory, split, data)}
    for split in splits[: 1 if data.hold_out and section == "data" else 2]:
        if not paths[split]:
            raise UserError(_format_missing_split_error(directory, split, data, section))
    if directory:
        file_names.update(path.name for path in directory.iterdir())
        for split in splits:
            if not _has_named_files(data, split):
                _reject_unread_files(directory, file_names, split, paths=paths[split], data=data, section=section)
    return {split: split_paths for split, split_paths in paths.items() if split_paths}


def _format_missing_split_error(directory: Path | None, split: str, data: DataConfig, section: str) -> str:
    location = f" in {gcs.format_uri(directory)}" if directory else ""
    message = (
        f"No {split} data{location}. Put {split}.{data.source} and {split}.{data.target}, or {split}.tsv "
        f"(or .csv, .jsonl, .parquet, .tmx or .zip), "
        f"in the directory {section}.dir (plain or compressed)"
    )
    if section == "data":
        message += f", or name the files with data.{split}_source and data.{split}_target, or data.{split} for a table"
        if split == "valid":
            message += ", or set data.hold_out=1000 to sample it from the training pairs"
    similar_names = sorted(path.name for path in directory.glob(f"{split}*")) if directory else []
    return f"{message}. The directory has {', '.join(similar_names[:4])}." if similar_names else f"{message}."


def _reject_unread_files(
    directory: Path, names: Iterable[str], split: str, paths: tuple[Path, ...], data: DataConfig, section: str
) -> None:
    """Raise UserError if `names` has a file that looks like data of `split` and is not one of its `paths`."""
    other_names = sorted(set(names) - {path.name for path in paths})
    if unread_names := [name for name in other_names if _is_split_file(name, split, data, has_files=bool(paths))]:
        alternative = f", or name the files with data.{split} or data.{split}_source and data.{split}_target"
        raise UserError(
            f"{section}.dir ({gcs.format_uri(directory)}) has {', '.join(unread_names[:4])}, which would not be "
            f"read as {split} data. A split is either {split}.{data.source} and {split}.{data.target}, or one file, "
            f"{split}.tsv (or .csv, .jsonl, .parquet, .tmx or .zip). "
            f"Rename, merge or move the other files{alternative if section == 'data' else ''}."
        )


def _is_split_file(name: str, split: str, data: DataConfig, *, has_files: bool) -> bool:
    """Whether `name` looks like `split` in the languages of `data`.

    If the split `has_files`, only another form or part of it counts, and no derived file such as `train.bpe.en`.
    """
    normalized_name = normalize_file_name(name)
    if name.startswith((".", "~")) or normalized_name.endswith(_NON_DATA_SUFFIXES):
        return False
    split_word = f"{split}(?:ing|ation)?" if has_files else _SPLIT_WORDS[split]
    remainder, match_count = re.subn(rf"(?<![a-z])(?:{split_word})(?:set)?(?![a-z])", "", normalized_name)
    if not match_count:
        return False
    words = set(re.findall(r"[^\W\d_]+", remainder)) - {"txt", "part", "copy"}
    run_words = set(re.findall(r"[^\W\d_]+", f"{data.source} {data.target}".lower()))
    run_languages = [parse_language(data.source), parse_language(data.target)]
    languages = {word: parse_language(word) for word in words - run_words - {"src", "tgt"}}
    other_words = {
        word
        for word, language in languages.items()
        if word not in _TABLE_SUFFIXES and not any(is_same_language(language, other) for other in run_languages)
    }
    if not has_files:
        return not any(languages[word] for word in other_words)
    # `train.zh` is another language's file in a run on zh-TW.
    is_variant = len(run_words) > 2 and not remainder.endswith((".txt", *_TABLE_SUFFIXES))
    return bool(words) and not other_words and not is_variant


def locate_tfds_splits(data: DataConfig) -> dict[str, tuple[Path, ...] | str] | None:
    """Return each split's named files or else its name in `data.tfds`, or None if that dataset is not to be read."""
    if not data.tfds or data.dir or _has_named_files(data, "train"):
        return None
    _require_languages(data)
    names = split_comma_list(data.tfds_splits)
    min_count = 1 if data.hold_out or _has_named_files(data, "valid") else 2
    if not min_count <= len(names) <= len(SPLITS):
        raise UserError(f"data.tfds_splits must name {min_count} to {len(SPLITS)} splits, not {data.tfds_splits!r}.")
    origins: dict[str, tuple[Path, ...] | str] = {}
    for split, name in itertools.zip_longest(SPLITS, names):
        origins |= {split: name, **_fetch_named_files(data, split)}
    return {split: origin for split, origin in origins.items() if origin}


def label_corpora(paths: list[Path]) -> list[str]:
    """Return the names of `paths`, or all their full paths if two names are equal."""
    names = [path.name for path in paths]
    return names if len(set(names)) == len(names) else list(map(gcs.format_uri, paths))


def _require_languages(data: DataConfig) -> None:
    if not (data.source and data.target):
        raise UserError("Name the languages with --config.data.source and --config.data.target, as in en and de.")


def _has_named_files(data: DataConfig, split: str) -> bool:
    return any(split_comma_list(getattr(data, split + suffix)) for suffix in ("", "_source", "_target"))


def _fetch_named_files(data: DataConfig, split: str) -> dict[str, tuple[Path, ...]]:
    """Return the local paths of the corpora that the config names for `split`, under the keys of `locate_splits`."""
    corpora = enumerate(fetch_named_corpora(data, split), 1)
    return {split if number == 1 else f"{split}-{number}": corpus.paths for number, corpus in corpora}


def _find_split_files(directory: Path | None, split: str, data: DataConfig) -> tuple[Path, ...]:
    if directory is None:
        return ()
    source = _find_file(directory, f"{split}.{data.source}")
    target = _find_file(directory, f"{split}.{data.target}")
    if source and target:
        if source == target:
            raise UserError(f"data.source and data.target are both {data.source!r}, so {source} would be both sides.")
        return source, target
    for suffix in READERS:
        if table := _find_file(directory, split + suffix):
            return (table,)
    if source or target:
        raise UserError(f"{source or target} has no {split}.{data.target if source else data.source} beside it.")
    return ()


def _find_file(directory: Path, name: str) -> Path | None:
    """Return the file `name`, in any letter case and with any compression suffix, if it exists."""
    name = name.lower()
    matches = sorted(path for path in directory.iterdir() if normalize_file_name(path.name) == name)
    if len(matches) > 1:
        raise UserError(f"Both {matches[0]} and {matches[1]} could be {name}. Remove one, or name the file.")
    return matches[0] if matches else None


def download_multi30k(data: DataConfig) -> Path:
    """Download the files of both languages unless they are cached, and return their directory."""
    import pooch  # Slow to import, and rarely needed.

    directory = get_cache_directory() / "multi30k"
    for split, remote_split in MULTI30K_NAMES.items():
        for language in (data.source, data.target):
            name = f"{split}.{language}.gz"
            url = f"{data.mirror.rstrip('/') or MULTI30K_URL}/{remote_split}.{language}.gz"
            if name not in MULTI30K_SHA256:
                raise UserError(f"Multi30k has en, de, fr and cs, not {language!r}. Give data.dir for other text.")
            try:
                pooch.retrieve(url, MULTI30K_SHA256[name], name, directory)
            except (OSError, ValueError) as error:
                raise UserError(f"Could not download {url}. Give a local copy as data.dir. ({error})") from error
    return directory


def read_tfds_split(name: str, split: str, languages: tuple[str, str], directory: str) -> Iterator[tuple[str, ...]]:
    """Yield clean pairs in the dataset's order. A line break inside a sentence becomes a space."""
    source = _open_tfds_source(name, split, directory)
    features = source.dataset_info.features
    if not all(language in features and features[language].shape == () for language in languages):
        raise UserError(f"{name} has no sentence pairs in {' and '.join(languages)}. It has {', '.join(features)}.")
    for indices in itertools.batched(range(len(source)), _TFDS_BATCH_SIZE):
        for example in source.__getitems__(indices):
            yield tuple(flatten_line(example[language].decode()) for language in languages)


def _open_tfds_source(name: str, split: str, directory: str) -> Any:
    try:
        import tensorflow_datasets
    except ImportError as error:
        raise UserError("data.tfds needs its library. In the repository, run: pip install '.[tfds]'") from error
    try:
        return tensorflow_datasets.data_source(
            name,
            split=split,
            data_dir=Path(directory).expanduser() if directory else None,
            builder_kwargs={"file_format": "array_record"},  # Only this format can be read without TensorFlow.
        )
    except Exception as error:  # An unknown name, an unknown split and a failed download share no exception class.
        cause = str(error).strip().partition("\n")[0][:300]
        raise UserError(
            f"tensorflow-datasets could not load the split {split!r} of {name}: {cause} "
            "(Preparing a dataset needs TensorFlow and the network. With data.dir, local files are read instead.)"
        ) from error
