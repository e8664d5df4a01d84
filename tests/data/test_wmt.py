"""What the WMT presets require before any work. No test downloads anything."""

import importlib
import sys
import types

import pytest

from ensemble_kd_jax.data.wmt import require_preparable_dataset
from ensemble_kd_jax.errors import UserError


@pytest.fixture(autouse=True)
def empty_tfds_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path / "tfds"))
    monkeypatch.setattr("socket.getaddrinfo", lambda *_, **__: pytest.fail("A host name was looked up."))


@pytest.mark.parametrize("flag", ["--dry-run", "--config.seed=1", "--config.slurm.partition=gpu"])
@pytest.mark.parametrize(
    ("preset", "expected"),
    [
        ("wmt16_en_ro", "train.ro and train.en: Europarl v8 and SETimes v2"),
        ("wmt17_zh_en", "valid.zh and valid.en: newsdev2017"),
        ("wmt17_zh_en_big", "test.zh and test.en: newstest2017"),
    ],
)
def test_a_preset_that_cannot_download_lists_its_files(ekd, tmp_path, preset, expected, flag):
    assert expected in ekd("run", f"--config={preset}", "--workdir", tmp_path / "work", flag, fails=True)
    assert not any(tmp_path.glob("work/stages/*"))


@pytest.mark.parametrize("error_class", ["ImportError", "AttributeError"])
def test_wmt14_requires_a_working_tensorflow_before_it_downloads(ekd, tmp_path, monkeypatch, error_class):
    (tmp_path / "tensorflow.py").write_text(f"raise {error_class}")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "tensorflow", raising=False)
    message = ekd("run", "--config=wmt14_en_de", "--workdir", tmp_path / "work", fails=True)
    assert "pip install '.[tfds]' tensorflow" in message


@pytest.mark.parametrize("dataset", ["wmt16_translate/ro-en", "wmt16_translate/ro-en:1.0.0"])
def test_a_prepared_dataset_is_accepted(dataset, tmp_path):
    (directory := tmp_path / "prepared/wmt16_translate/ro-en/1.0.0").mkdir(parents=True)
    with pytest.raises(UserError, match="SETimes"):
        require_preparable_dataset(dataset, str(tmp_path / "prepared"))
    (directory / "dataset_info.json").touch()
    require_preparable_dataset(dataset, str(tmp_path / "prepared"))


@pytest.mark.parametrize("year", range(14, 20))
def test_the_rejected_datasets_are_those_with_a_removed_url(year, monkeypatch):
    """The oracle is the table of URLs in tensorflow-datasets."""
    wmt = pytest.importorskip("tensorflow_datasets.translate.wmt")
    builder_class = getattr(importlib.import_module(f"tensorflow_datasets.translate.wmt{year}"), f"Wmt{year}Translate")
    parts = [wmt.DATASET_MAP[name] for names in builder_class._subsets.fget(None).values() for name in names]
    monkeypatch.setitem(sys.modules, "tensorflow", types.ModuleType("tensorflow"))
    for config in builder_class.BUILDER_CONFIGS:
        source, target = config.language_pair
        urls = [
            url for part in parts if part.target == target and source in part.sources for url in part.get_url(source)
        ]
        if any(url.startswith(("ftp:", "http://opus.nlpl.eu/download.php")) for url in urls):
            with pytest.raises(UserError, match="cannot download"):
                require_preparable_dataset(f"wmt{year}_translate/{config.name}", "")
        else:
            require_preparable_dataset(f"wmt{year}_translate/{config.name}", "")
