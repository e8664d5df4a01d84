"""The hot-start recipe, end to end. The child's language is the parent's source language in another alphabet."""

import json
import shutil
import string

import numpy as np
import pytest
from helpers import (
    CIPHER,
    HOT_START_SETTINGS,
    build_run_arguments,
    build_stages,
    find_stage_directory,
    read_report,
    write_cipher_corpus,
)

from ensemble_kd_jax.cli.main import main
from ensemble_kd_jax.data import text
from ensemble_kd_jax.models.loading import load_ensemble


@pytest.fixture(scope="module")
def data_directory(corpus_directory, tmp_path_factory):
    return write_cipher_corpus(corpus_directory, tmp_path_factory.mktemp("transfer"))


@pytest.fixture(scope="module")
def baselines_directory(data_directory):
    """The work directory of a finished hot-start run with its baselines."""
    directory = data_directory.parent / "work"
    assert (
        main(build_run_arguments(data_directory, directory, **HOT_START_SETTINGS, transfer__compare="baselines")) == 0
    )
    return directory


@pytest.fixture
def work_directory(baselines_directory, tmp_path):
    return shutil.copytree(baselines_directory, tmp_path / "work")


@pytest.fixture
def run_recipe(ekd, data_directory, work_directory):
    """A function that runs with overrides in `work_directory`, and returns the report's systems."""

    def run_with_overrides(**overrides):
        comparison = {} if "recipe" in overrides else {"transfer__compare": "none"}
        ekd(*build_run_arguments(data_directory, work_directory, **HOT_START_SETTINGS | comparison | overrides))
        return read_report(work_directory)["systems"]

    return run_with_overrides


def load_model(work_directory, name):
    (model,) = load_ensemble([find_stage_directory(work_directory, name)]).members
    return model


def load_weights(work_directory, name):
    return load_model(work_directory, name).weights


def read_manifest(work_directory, name):
    return json.loads((find_stage_directory(work_directory, name) / "stage.json").read_text())


def test_six_systems_are_compared_and_the_hot_start_improves_chrf(ekd, baselines_directory, data_directory):
    report = read_report(baselines_directory)
    assert list(report["systems"]) == ["scratch", "multilingual", "cold-start", "token-match", "mapped", "hot-start"]
    assert (report["student"], report["data"]["train"]["pairs"]) == ("hot-start", 100)
    parent_targets = set(text.read_lines(data_directory / "train.de"))
    assert report["data"]["test"]["seen_by_parent"] == sum(
        line in parent_targets for line in text.read_lines(data_directory / "test.de")
    )
    chrf = {name: system["valid"]["chrf"] + system["test"]["chrf"] for name, system in report["systems"].items()}
    assert chrf["hot-start"] > max(chrf["cold-start"], chrf["scratch"]) + 10
    assert (
        len(ekd("translate", "--model", baselines_directory, "--input", data_directory / "test.xx").splitlines()) == 8
    )


@pytest.mark.parametrize("name", ["cold", "token", "mapped", "hot"])
def test_embedding_transfer_changes_only_the_source_embedding_and_keeps_the_special_rows(baselines_directory, name):
    parent = load_weights(baselines_directory, "parent")
    start = load_weights(baselines_directory, f"start-{name}")
    parent_embedding = parent.pop("source_embedding.table")
    child_embedding = start.pop("source_embedding.table")
    np.testing.assert_equal(start, parent)
    np.testing.assert_equal(child_embedding[:4], parent_embedding[:4])
    assert np.linalg.norm(child_embedding[260:], axis=1).mean() == pytest.approx(
        np.linalg.norm(parent_embedding[260:], axis=1).mean(), 0.3
    )


@pytest.mark.parametrize(("steps", "is_frozen_throughout"), [(None, True), (5, False)])
def test_frozen_parts_are_constant_until_freeze_steps(run_recipe, work_directory, steps, is_frozen_throughout):
    run_recipe(child__freeze="target_embedding, decoder_self_attention", child__freeze_steps=steps)
    start = load_weights(work_directory, "start-hot")
    end = load_weights(work_directory, "hot-start")
    unchanged = {name for name in end if np.allclose(start[name], end[name], atol=1e-6)}
    frozen = {name for name in end if name.startswith(("embedding.", "decoder.layers.0.self_"))}
    assert unchanged - {name for name in end if name.endswith("bias")} - frozen == set()
    assert (frozen <= unchanged) == is_frozen_throughout


def test_each_kind_of_language_model_teaches_each_stack_and_leaves_a_plain_model(run_recipe, work_directory):
    systems = run_recipe(transfer__compare="language_models", lm__layer=1)
    assert list(systems) == ["no-lm", "bert-encoder", "gpt-encoder", "bert-decoder", "gpt-decoder"]
    assert read_report(work_directory)["student"] == "bert-encoder"
    for name in list(systems)[1:]:
        assert load_weights(work_directory, name).keys() == load_weights(work_directory, "no-lm").keys()
        first_record = json.loads(
            (find_stage_directory(work_directory, name) / "metrics.jsonl").read_text().splitlines()[0]
        )
        # The states are standardized, and the linear map is initialized to zero.
        assert first_record["mse"] == pytest.approx(1, abs=0.15)


def test_the_comparison_of_embeddings_reports_its_systems(run_recipe):
    assert list(run_recipe(transfer__compare="embeddings")) == [
        "cold-start",
        "unmapped",
        "target-mapped",
        "mapped",
        "hot-start",
    ]


def test_the_comparison_of_vocabularies_shares_the_parent(data_directory):
    changes = {key: HOT_START_SETTINGS[key] for key in ("recipe", "data__source", "parent__source")} | {
        "child__source_size": 700
    }
    default_start = build_stages(data_directory, **changes)["hot-start"].start
    planned_stages = build_stages(data_directory, **changes, transfer__compare="vocabulary")
    starts = [planned_stages[name].start for name in ("subwords-350", "subwords-1400", "hot-start")]
    assert len({start.vocabulary.key for start in starts}) == 3
    assert {start.parent.key for start in starts} == {default_start.parent.key}


def test_an_external_parent_vectors_and_dictionary_are_used(
    run_recipe, work_directory, baselines_directory, data_directory, tmp_path
):
    parent_directory = find_stage_directory(baselines_directory, "parent")
    parent = load_model(baselines_directory, "parent")
    pieces = parent.vocabularies.source.pieces
    known = {
        word
        for line in text.read_lines(data_directory / "train.en")
        for word in line.strip(".").split()
        if word.islower()
    }
    words = [word for word in sorted(known) if f"▁{word}" in pieces]
    projected = parent.get_embedding("source") @ np.random.default_rng(0).standard_normal((32, 50))
    rows = (f"{word.translate(CIPHER)} {' '.join(map(str, projected[pieces.index(f'▁{word}')]))}" for word in words)
    (tmp_path / "xx.vec").write_bytes(text.encode_lines(rows))
    (tmp_path / "xx-en").write_bytes(text.encode_lines(f"{word.translate(CIPHER)}\t{word}" for word in words))
    files = {"transfer__vectors": tmp_path / "xx.vec", "transfer__dictionary": tmp_path / "xx-en"}
    run_recipe(parent__model=parent_directory, transfer__rows="neighbour", **files)
    start = load_model(work_directory, "start-hot")
    child_embedding = dict(zip(start.vocabularies.source.pieces, start.get_embedding("source"), strict=True))
    table = parent.get_embedding("source")
    matches = [
        np.array_equal(child_embedding.get(f"▁{word.translate(CIPHER)}"), table[pieces.index(f"▁{word}")])
        for word in words
    ]
    assert np.mean(matches) > 0.7


@pytest.mark.long
def test_every_model_of_swel_can_be_hot_started(run_recipe, work_directory, data_directory):
    # The same hint loss as in the comparison of language models, whose compiled training step is then reused.
    overrides = {"recipe": "swel", "teachers__l2r": 1, "distil__sel_students": 1, "lm__weight": 0.5, "lm__layer": 1}
    systems = run_recipe(**overrides, control=False)
    assert list(systems) == ["teacher-l2r-1", "teacher-r2l-1", "sel-1", "swel"]
    for name in systems:
        specification = read_manifest(work_directory, name)["recipe"]
        assert specification["start"] == find_stage_directory(work_directory, "start-hot").name
        assert specification["hints"]
    stages = build_stages(data_directory, **HOT_START_SETTINGS | overrides)
    assert stages["control"].start.name == "start-hot" and stages["control"].hints


@pytest.mark.long
def test_a_childs_backward_teacher_generates_its_language_with_the_parents_train_config(
    run_recipe, work_directory, data_directory, tmp_path
):
    target_path = tmp_path / "extra.de"
    target_path.write_bytes(text.encode_lines(list(text.read_lines(data_directory / "train.de"))[-8:]))
    run_recipe(recipe="sel", teachers__l2r=1, teachers__r2l=0, control=False, teachers__target_monolingual=target_path)
    assert load_model(work_directory, "branch-backward").languages == ("de", "xx")
    assert read_manifest(work_directory, "branch-backward")["facts"]["steps"] == 150
    output_path = find_stage_directory(work_directory, "decode-extra-branch-backward") / "translations.txt"
    sources = list(text.read_stored_lines(output_path))
    assert len(sources) == 8 and not set("".join(sources)) & set(string.ascii_letters)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"parent__source": ""}, "needs a parent"),
        ({"parent__dir": "nowhere"}, "parent.dir is nowhere"),
        ({"parent__source": "xx"}, "the parent's text too"),
        ({"recipe": "swel", "parent__source": ""}, "needs a parent"),
        ({"lm__model": "some/name"}, "lm.weight=0.5"),
        ({"recipe": "sel", "child__freeze": "decoder"}, "Set teachers.r2l=0"),
        ({"child__freeze": "encoders"}, "The parts are"),
        ({"transfer__monolingual": "missing.txt"}, "transfer.monolingual needs missing.txt"),
        ({"lm__weight": 0.5, "lm__layer": 2}, "the encoder has 1 layers"),
        ({"lm__weight": 0.5, "lm__model": "."}, "config.json"),
        ({"recipe": "sel", "student__decoder_layers": 2}, "its parent's architecture"),
        ({"recipe": "best"}, "cannot start from a parent"),
        ({"data__skip": 600}, "only 600 training pairs"),
    ],
)
def test_invalid_configs_are_rejected_before_any_training(ekd, data_directory, tmp_path, changes, message):
    assert message in ekd(*build_run_arguments(data_directory, tmp_path, **HOT_START_SETTINGS | changes), fails=True)
    assert not list(tmp_path.glob("stages/*/metrics.jsonl"))
