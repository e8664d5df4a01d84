"""Reading tensorflow-datasets' translation datasets, from a small one written here."""

import json

import pytest
from helpers import QUICK_SETTINGS, find_stage_directory, read_report

from ensemble_kd_jax.config import loading
from ensemble_kd_jax.data import text

tfds = pytest.importorskip("tensorflow_datasets")
translate = pytest.importorskip("tensorflow_datasets.translate")
ArrayRecordWriter = pytest.importorskip("array_record.python.array_record_module").ArrayRecordWriter


@pytest.fixture(scope="module")
def tfds_directory(tmp_path_factory, pairs):
    root = tmp_path_factory.mktemp("tfds")
    (dataset_directory := root / "wmt14_translate" / "de-en" / "1.0.0").mkdir(parents=True)
    features = tfds.features.Translation(languages=("de", "en"))
    splits = {"train": [(" Two\nlines. ", "Zwei."), *pairs[:60]], "validation": pairs[60:63], "test": pairs[63:65]}
    for split, rows in splits.items():
        path = dataset_directory / f"wmt14_translate-{split}.array_record-00000-of-00001"
        writer = ArrayRecordWriter(str(path), "group_size:1")
        for english, german in rows:
            writer.write(features.serialize_example({"en": english, "de": german}))
        writer.close()
    features.save_config(dataset_directory)
    split_records = [{"name": split, "shardLengths": [len(rows)], "numBytes": 1} for split, rows in splits.items()]
    record = {"name": "wmt14_translate", "configName": "de-en", "version": "1.0.0", "fileFormat": "array_record"}
    (dataset_directory / "dataset_info.json").write_text(json.dumps(record | {"splits": split_records}))
    return root


def build_arguments(tfds_directory, work_directory, **data_overrides):
    overrides = {key: value for key, value in QUICK_SETTINGS.items() if not key.startswith(("distil.", "decode."))}
    overrides |= {"recipe": "baseline", "teachers.l2r": 1, "teachers.r2l": 0, "train.steps": 2, "model.norm": "pre"}
    overrides |= {"data.tfds_dir": tfds_directory} | {f"data.{key}": value for key, value in data_overrides.items()}
    flags = [f"--config.{key}={value}" for key, value in overrides.items()]
    return ["run", "--config=wmt14_en_de", f"--workdir={work_directory}", *flags]


def test_a_preset_reads_its_dataset(ekd, tfds_directory, pairs, tmp_path):
    ekd(*build_arguments(tfds_directory, tmp_path))
    train_sources = text.read_stored_lines(find_stage_directory(tmp_path, "train") / "source.txt")
    assert list(train_sources) == ["Two lines.", *(source for source, _ in pairs[:60])]
    test_targets = text.read_stored_lines(find_stage_directory(tmp_path, "test") / "target.txt")
    assert list(test_targets) == [target for _, target in pairs[63:65]]
    assert read_report(tmp_path)["data"]["valid"]["pairs"] == 3


@pytest.mark.parametrize(
    ("data_overrides", "message"),
    [
        ({"target": "fr"}, "It has de, en"),
        ({"tfds_splits": "dev,test"}, "'dev'"),
        ({"tfds_splits": "train,a,b,c"}, "1 to 3 splits"),
    ],
)
def test_invalid_values_are_rejected(ekd, tfds_directory, tmp_path, data_overrides, message):
    assert message in ekd(*build_arguments(tfds_directory, tmp_path, **data_overrides), fails=True)


@pytest.mark.parametrize(
    ("preset", "valid", "test"),
    [
        ("wmt14_en_de", "newstest2013", "newstest2014"),
        ("wmt16_en_ro", "newsdev2016", "newstest2016"),
        ("wmt17_zh_en_big", "newsdev2017", "newstest2017"),
    ],
)
def test_the_presets_name_the_papers_test_sets(preset, valid, test, tmp_path):
    data = loading.load_config(preset).data
    builder = tfds.builder(data.tfds, data_dir=tmp_path, file_format="array_record")
    assert set(builder.info.features) == {data.source, data.target}
    assert [builder.subsets[split] for split in data.tfds_splits.split(",")[1:]] == [[valid], [test]]
