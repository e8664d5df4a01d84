"""Rejects a WMT dataset that tensorflow-datasets could not prepare, before it downloads any part of it."""

import importlib
import os
import re
from pathlib import Path

from ensemble_kd_jax.errors import UserError

_DATASET_NAME = re.compile(r"(?P<name>wmt(?P<year>\d\d)_translate/(?P<language>\w+)-en)(?::(?P<version>.+))?")
_SETIMES = "SETimes from opus.nlpl.eu/download.php, which OPUS has removed"
_CWMT = "the CWMT corpora from an FTP server that is reported down since 2019"
# By the language that is paired with English, in every year's dataset.
_UNAVAILABLE_PARTS = {"ro": _SETIMES, "tr": _SETIMES, "zh": _CWMT}
_CORPORA = {  # The training corpora, the validation set and the test set of the presets.
    "wmt16_translate/ro-en": ("Europarl v8 and SETimes v2", "newsdev2016", "newstest2016"),
    "wmt17_translate/zh-en": ("News Commentary v12, UN Parallel Corpus v1.0 and CWMT", "newsdev2017", "newstest2017"),
}


def require_preparable_dataset(dataset: str, tfds_directory: str) -> None:
    """Raise `UserError` if `dataset` is a WMT dataset that is not in `tfds_directory` and could not be put there."""
    match = _DATASET_NAME.fullmatch(dataset)
    if not match:
        return
    directory = Path(tfds_directory or os.environ.get("TFDS_DATA_DIR", "~/tensorflow_datasets")).expanduser()
    if any(directory.glob(f"{match['name']}/{match['version'] or '*'}/dataset_info.json")):
        return
    if part := _UNAVAILABLE_PARTS.get(match["language"]):
        corpora = _CORPORA.get(match["name"], ("the task's parallel corpora", "its development set", "its test set"))
        file_lines = (
            f"  {split}.{match['language']} and {split}.en: {corpus}\n"
            for split, corpus in zip(("train", "valid", "test"), corpora, strict=True)
        )
        raise UserError(
            f"{dataset} is not in {directory}, and tensorflow-datasets cannot download it: it fetches {part}. "
            f"Set data.dir to a directory with these files, as raw text with one sentence per line:\n"
            f"{''.join(file_lines)}They are listed at https://www.statmt.org/wmt{match['year']}/translation-task.html. "
            "Or set data.tfds_dir to a directory where the dataset is already prepared."
        )
    try:
        for library in ("tensorflow_datasets", "tensorflow"):  # The second is otherwise imported after the download.
            importlib.import_module(library)
    except (ImportError, AttributeError) as error:  # TensorFlow 2.22 raises AttributeError with NumPy 2.6.
        raise UserError(
            f"{dataset} is not in {directory}, and preparing it needs {library}, which failed to import ({error}). "
            "In the repository, run: pip install '.[tfds]' tensorflow 'numpy<2.6'. "
            "Or set data.dir to a directory with the train, valid and test files."
        ) from error
