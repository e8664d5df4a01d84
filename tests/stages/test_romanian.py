"""Romanian training text takes the validation set's form of ș and ț."""

import gzip
import unicodedata

import pytest

from ensemble_kd_jax.config import loading
from ensemble_kd_jax.dry_run.sampling import SampledRun
from ensemble_kd_jax.pipeline import runner
from ensemble_kd_jax.pipeline.stage import sort_topologically
from ensemble_kd_jax.recipes.experiment import Experiment
from ensemble_kd_jax.recipes.inputs import build_splits

COMMAS = "Știu că Țara și munții sunt frumoși."
CEDILLAS = "Ştiu că Ţara şi munţii sunt frumoşi."
TURKISH = "Şu dağlar çok hoş."


def write_corpus(directory, train_lines, valid_lines, language="ro"):
    for split, lines in (("train", train_lines), ("valid", valid_lines)):
        (directory / f"{split}.{language}").write_text("".join(f"{line}\n" for line in lines))
        (directory / f"{split}.tr").write_text(f"{TURKISH}\n" * len(lines))


def read_training_pairs(directory, source="tr", target="ro", defaults_version=2):
    overrides = {"data.dir": directory, "data.source": source, "data.target": target, "data.clean": False}
    train = build_splits(loading.load_config("wmt16_en_ro", overrides, defaults_version).data).train
    runner.run_stages([train], directory / "work", parallel=1)
    return list(train.read_pairs(directory / "work"))


@pytest.mark.parametrize("valid_line", [COMMAS, CEDILLAS])
@pytest.mark.parametrize("language", ["ro", "ron_Latn"])
def test_only_the_romanian_side_is_respelled(tmp_path, valid_line, language):
    write_corpus(tmp_path, [COMMAS, CEDILLAS, unicodedata.normalize("NFD", CEDILLAS)], [valid_line], language)
    assert read_training_pairs(tmp_path, "tr", language) == [(TURKISH, valid_line)] * 3
    assert read_training_pairs(tmp_path, language, "tr") == [(valid_line, TURKISH)] * 3


def test_a_validation_set_without_the_letters_changes_nothing(tmp_path):
    write_corpus(tmp_path, [COMMAS, CEDILLAS], ["Da."])
    assert read_training_pairs(tmp_path) == [(TURKISH, COMMAS), (TURKISH, CEDILLAS)]


def test_newstest2016_is_restored_from_europarls_spelling(tmp_path, shared_data_directory):
    valid_lines, test_lines = (
        gzip.decompress((shared_data_directory / f"wmt16-en-ro/{split}.ro.gz").read_bytes()).decode().splitlines()
        for split in ("valid", "test")
    )
    write_corpus(tmp_path, [line.replace("ș", "ş").replace("ț", "ţ") for line in test_lines], valid_lines)
    assert [target for _, target in read_training_pairs(tmp_path)] == [line.strip() for line in test_lines]


def test_the_previous_defaults_respell_neither_a_child_nor_its_parent(tmp_path):
    write_corpus(tmp_path, [CEDILLAS], [COMMAS])
    for split in ("train", "valid"):
        (tmp_path / f"{split}.en").write_text("The mountains are beautiful.\n")
    overrides = {"data.dir": tmp_path, "data.source": "tr", "data.target": "ro", "parent.source": "en"}
    for defaults_version, expected_count in ((1, 0), (2, 2)):
        experiment = Experiment.from_config(loading.load_config("tiny", overrides, defaults_version))
        kinds = [stage.kind for stage in sort_topologically(experiment.target_stages)]
        assert kinds.count("respelled") == expected_count


def test_a_dry_run_subsamples_the_respelled_text_once(tmp_path, monkeypatch):
    monkeypatch.setattr("ensemble_kd_jax.dry_run.sampling.SAMPLE_PAIR_COUNT", 10)
    write_corpus(tmp_path, [CEDILLAS] * 40, [COMMAS])
    train = build_splits(loading.load_config("wmt16_en_ro", {"data.dir": tmp_path, "data.source": "tr"}).data).train
    stages = sort_topologically([train])
    sample = SampledRun(stages, tmp_path / "sample", tmp_path / "work")
    for stage in stages:
        sample.run_stage(stage)
    assert sample.estimate_characters(train, "target") == 40 * len(COMMAS)
