"""Hugging Face's Marian format, against transformers: its recorded outputs in marian/, and live in the long tests."""

import dataclasses
import functools
import json
import pickle
import shutil
import subprocess
from pathlib import Path

import ctranslate2
import huggingface_hub
import jax
import numpy as np
import pytest
import reference
from helpers import (
    HOT_START_SETTINGS,
    SMALL,
    TESTS_DIRECTORY,
    build_run_arguments,
    build_stages,
    load_system_weights,
    pack_whole_corpus,
    read_report,
    write_cipher_corpus,
)
from safetensors.numpy import load_file
from scipy.special import log_softmax

import ensemble_kd_jax as ekd
from ensemble_kd_jax.cli.main import main
from ensemble_kd_jax.config.data import VocabularyConfig
from ensemble_kd_jax.data import text
from ensemble_kd_jax.data.corpus import Corpus
from ensemble_kd_jax.data.vocabulary import BOS_ID, EOS_ID, UNK_ID, MarianVocabulary, Vocabulary, VocabularyPair
from ensemble_kd_jax.decode import segmentation
from ensemble_kd_jax.interop import marian_import, torch_files
from ensemble_kd_jax.models.ensemble import Ensemble
from ensemble_kd_jax.models.loading import load_ensemble
from ensemble_kd_jax.nn.context import ForwardContext
from ensemble_kd_jax.nn.ops import compute_logits
from ensemble_kd_jax.objectives.translation import LossInputs, create_objective
from ensemble_kd_jax.runtime.backend import get_backend

MODELS_DIRECTORY = TESTS_DIRECTORY / "marian"
JOINT_DIRECTORY = MODELS_DIRECTORY / "joint"
FORMAT_1_DIRECTORY = TESTS_DIRECTORY / "formats/1/imported"
MARIAN_ARCHITECTURE = dataclasses.replace(SMALL, norm="post", style="marian")


def read_json(path):
    return json.loads(path.read_text())


def load_model(directory):
    (model,) = load_ensemble([directory]).members
    return model


def encode_pair(model, source, target):
    return model.vocabularies.source.encode([source])[0], model.vocabularies.target.encode([target])[0]


@functools.partial(jax.jit, static_argnums=0)
def compute_row_logits(network_config, weights, batch):
    compute = get_backend().get_compute_config("float32")
    hidden = network_config.bind_params(weights)(batch, ForwardContext(compute)).decoder[-1]
    return compute_logits(hidden[0], weights["embedding.table"], weights["output_bias"], compute)


def assert_matches_transformers(model_directory, hf_directory, expected_directory):
    """Compare the logits, to 1e-4, and the greedy translations with those that marian/oracle.py recorded."""
    model = load_model(model_directory)
    expected = read_json(expected_directory / "expected.json")
    expected_logits = load_file(expected_directory / "expected.safetensors")
    hf_ids = read_json(next(filter(Path.exists, (hf_directory / "target_vocab.json", hf_directory / "vocab.json"))))
    special_pieces = {UNK_ID: "<unk>", BOS_ID: "<pad>", EOS_ID: "</s>"}
    pieces = [special_pieces.get(token, piece) for token, piece in enumerate(model.vocabularies.target.pieces)]
    columns = [hf_ids[piece] for piece in pieces[1:]]  # Id 0 is padding, which has no counterpart.
    for index, pair in enumerate(expected["pairs"][:5]):
        source, target = encode_pair(model, *pair)
        batch = pack_whole_corpus(Corpus.from_sentences([source], [target]), 64)
        logits = np.asarray(compute_row_logits(model.network_config, model.weights, batch))
        errors = logits[batch.target_segments[0] > 0, 1:] - expected_logits[f"logits {index}"][:, columns]
        assert np.abs(errors).max() < 1e-4
    limits = {"length_ratio": 0, "length_extra": expected["steps"]} if expected["steps"] else {}
    sources = [source for source, _ in expected["pairs"]]
    translations = ekd.load(model_directory).translate(sources, beam=1, precision="float32", **limits)
    assert np.mean([actual == line for actual, line in zip(translations, expected["greedy"], strict=True)]) >= 0.99


@pytest.fixture(scope="module")
def imported_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("imported")
    ekd.import_model(JOINT_DIRECTORY, directory)
    return directory


@pytest.mark.parametrize("name", ["joint", "separate"])
def test_import_matches_transformers(name, tmp_path):
    ekd.import_model(MODELS_DIRECTORY / name, tmp_path)
    assert_matches_transformers(tmp_path, MODELS_DIRECTORY / name, MODELS_DIRECTORY / name)


def test_import_stored_in_format_1_matches_transformers():
    assert_matches_transformers(FORMAT_1_DIRECTORY, JOINT_DIRECTORY, JOINT_DIRECTORY)


def test_scores_mask_the_padding_row_of_transformers_logits_as_ctranslate2_does(imported_directory, tmp_path):
    model = load_model(imported_directory)
    source, target = read_json(JOINT_DIRECTORY / "expected.json")["pairs"][0]
    source_ids, target_ids = encode_pair(model, source, target)
    source_pieces = [model.vocabularies.source.pieces[token] for token in source_ids]
    target_pieces = [model.vocabularies.target.pieces[token] for token in target_ids]
    hf_ids = read_json(JOINT_DIRECTORY / "vocab.json")
    labels = [hf_ids[piece] for piece in (*target_pieces, "</s>")]
    logits = load_file(JOINT_DIRECTORY / "expected.safetensors")["logits 0"]
    logits[:, hf_ids["<pad>"]] = -np.inf
    expected = log_softmax(logits, -1)[range(len(labels)), labels].sum()
    for directory in (imported_directory, FORMAT_1_DIRECTORY):
        assert ekd.load(directory).score([source], [target], precision="float32") == pytest.approx([expected], abs=1e-3)
    ekd.load(imported_directory).export(tmp_path, "ctranslate2")
    (result,) = ctranslate2.Translator(str(tmp_path)).score_batch([source_pieces], [target_pieces])
    assert sum(result.log_probs) == pytest.approx(expected, abs=1e-3)


def test_beam_search_scores_match_ctranslate2(imported_directory, tmp_path):
    vocabulary = load_model(imported_directory).vocabularies.source
    ekd.load(imported_directory).export(tmp_path, "ctranslate2")
    (source,) = vocabulary.encode(["The dog sees a cat."])
    source_pieces = [vocabulary.pieces[token] for token in source]
    options = {"beam": 1, "precision": "float32", "length_ratio": 0, "length_extra": 6, "length_penalty": 0}
    ((actual,),) = ekd.load(imported_directory).nbest(["The dog sees a cat."], 1, **options)
    engine = ctranslate2.Translator(str(tmp_path))
    (result,) = engine.translate_batch([source_pieces], beam_size=1, max_decoding_length=6, disable_unk=True)
    (expected,) = engine.score_batch([source_pieces], result.hypotheses)
    assert actual.score == pytest.approx(sum(expected.log_probs), abs=1e-3)


def test_label_smoothing_and_wel_targets_exclude_the_padding_row():
    """The expected losses come from transformers' logits without their padding column."""
    model = load_model(FORMAT_1_DIRECTORY)
    source, target = encode_pair(model, *read_json(JOINT_DIRECTORY / "expected.json")["pairs"][0])
    hf_ids = read_json(JOINT_DIRECTORY / "vocab.json")
    labels = [*(hf_ids[model.vocabularies.target.pieces[token]] for token in target), hf_ids["</s>"]]
    logits = np.delete(load_file(JOINT_DIRECTORY / "expected.safetensors")["logits 0"], hf_ids["<pad>"], 1)
    log_probabilities = log_softmax(logits, -1)
    is_label = np.delete(np.eye(len(hf_ids), dtype=bool)[labels], hf_ids["<pad>"], 1)
    smoothed = np.where(is_label, 0.9, 0.1 / (logits.shape[1] - 1))
    batch = pack_whole_corpus(Corpus.from_sentences([source], [target]))
    objective = create_objective(model.network_config, get_backend().get_compute_config("float32"))
    for teachers, teacher_weight in (((), 0.0), (Ensemble([model]).stack_members("float32"), 0.75)):
        terms = jax.jit(objective.__call__)(model.weights, LossInputs(0.0, 0.1, teachers, teacher_weight), batch)
        target_probabilities = teacher_weight * np.exp(log_probabilities) + (1 - teacher_weight) * smoothed
        assert terms["loss"][0] == pytest.approx(-(target_probabilities * log_probabilities).sum(), abs=1e-3)


def test_exporting_an_import_reproduces_the_original(imported_directory, tmp_path):
    ekd.load(imported_directory).export(tmp_path, "huggingface")
    np.testing.assert_equal(load_file(tmp_path / "model.safetensors"), load_file(JOINT_DIRECTORY / "model.safetensors"))
    assert [*read_json(tmp_path / "vocab.json").items()] == [*read_json(JOINT_DIRECTORY / "vocab.json").items()]


@pytest.mark.parametrize("is_joint", [True, False])
def test_importing_an_export_preserves_its_probabilities(make_model, vocabularies, pairs, tmp_path, is_joint):
    if not is_joint:
        sources, targets = zip(*pairs, strict=True)
        source_vocabulary = Vocabulary.from_lines(sources, VocabularyConfig(size=350))
        vocabularies = VocabularyPair(source_vocabulary, Vocabulary.from_lines(targets, VocabularyConfig(size=341)))
    model = make_model(0, MARIAN_ARCHITECTURE, vocabularies=vocabularies)
    model.weights["output_bias"][0] = -40  # A trained model gives the padding token a negligible probability.
    ekd.Model(Ensemble([model])).export(tmp_path, "huggingface")
    restored = marian_import.read_model(str(tmp_path), None, None)
    for source, target in [*pairs[:2], ("你 </s>", "½ <pad>")]:
        expected = reference.score_pair(Ensemble([model]), *encode_pair(model, source, target))
        actual = reference.score_pair(Ensemble([restored]), *encode_pair(restored, source, target))
        assert actual == pytest.approx(expected, abs=1e-3)
        assert restored.vocabularies.target.decode(restored.vocabularies.target.encode([target])) == [target]


@pytest.mark.parametrize(("weights_name", "tolerance"), [("archive.bin", 0), ("stream.bin", 2e-3)])
def test_both_pytorch_formats_are_read_from_the_hub(weights_name, tolerance, imported_directory, monkeypatch):
    def download_file(repository, file_name):
        assert repository == "someone/opus"
        if file_name == "model.safetensors":
            raise huggingface_hub.errors.EntryNotFoundError(file_name)
        return JOINT_DIRECTORY / (weights_name if file_name == "pytorch_model.bin" else file_name)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download_file)
    model = marian_import.read_model("someone/opus", "eng", None)
    assert model.languages == ("eng", "de")
    for key, expected in load_model(imported_directory).weights.items():
        np.testing.assert_allclose(model.weights[key], expected, atol=tolerance)


def test_weights_that_are_truncated_or_contain_code_are_rejected(tmp_path):
    truncated = (JOINT_DIRECTORY / "stream.bin").read_bytes()[:-9]
    for content in (truncated, pickle.dumps(print), b"version https://git-lfs"):
        (tmp_path / "weights.bin").write_bytes(content)
        with pytest.raises(ekd.UserError, match="cannot be read"):
            torch_files.load_state_dict(tmp_path / "weights.bin")


@pytest.mark.parametrize(
    ("file_name", "content", "message"),
    [
        ("config.json", '{"model_type": "t5"}', "type 't5'"),
        ("config.json", '{"model_type": "marian"}', "not a complete Marian model"),
        ("tokenizer_config.json", "{}", "state its languages"),
        ("vocab.json", "{", "is corrupt"),
        ("source.spm", "x", "not a SentencePiece model"),
    ],
)
def test_corrupt_directory_is_rejected_without_output(file_name, content, message, tmp_path):
    hf_directory = shutil.copytree(JOINT_DIRECTORY, tmp_path / "hf")
    (hf_directory / file_name).write_text(content)
    with pytest.raises(ekd.UserError, match=message):
        ekd.import_model(hf_directory, tmp_path / "imported")
    assert not (tmp_path / "imported").exists()


def test_multilingual_model_gets_a_language_code_before_each_segment(tmp_path):
    hf_directory = shutil.copytree(JOINT_DIRECTORY, tmp_path / "hf")
    vocabulary_path = hf_directory / "vocab.json"
    vocabulary_path.write_text(vocabulary_path.read_text().replace(">>de<<", ">>deu<<").replace("\\u4f60", ">>nld<<"))
    with pytest.raises(ekd.UserError, match="as the code: deu, nld"):
        ekd.import_model(hf_directory, tmp_path / "imported")
    ekd.import_model(hf_directory, tmp_path / "imported", code="deu")
    source = load_model(tmp_path / "imported").vocabularies.source
    assert source.encode([""]) == [[]]
    assert source.pieces[source.encode(["A cat."])[0][0]] == ">>deu<<"
    for prefix, code in (("", ">>deu<<"), (">>nld<< ", ">>nld<<")):
        segments = segmentation.split_line(f"{prefix}A cat. The dog.", source, "en", 30)
        assert list(map(list, segments)) == source.encode([f"{code} A cat.", f"{code} The dog."])


def test_hot_start_from_a_marian_vocabulary_uses_a_low_learning_rate(
    finished_work_directory, corpus_directory, tmp_path
):
    parent = load_model(finished_work_directory)
    vocabulary = MarianVocabulary(parent.vocabularies.source.proto, tuple(parent.vocabularies.source.pieces))
    dataclasses.replace(parent, vocabularies=VocabularyPair(vocabulary, vocabulary)).save(tmp_path / "parent")
    data_directory = write_cipher_corpus(corpus_directory, tmp_path)
    overrides = HOT_START_SETTINGS | {
        "parent__model": tmp_path / "parent",
        "parent__dir": data_directory,
        "transfer__compare": "none",
        "child__steps_factor": 0.01,
    }
    assert main(build_run_arguments(data_directory, tmp_path / "work", **overrides)) == 0
    child = load_model(tmp_path / "work")
    assert 0 < np.abs(child.get_embedding("target") - parent.get_embedding("target")).max() < 3e-4
    assert child.vocabularies.target == vocabulary != child.vocabularies.source
    stages = build_stages(data_directory, **overrides | {"transfer__compare": "scratch", "train__optimizer": "muon"})
    assert [stages[name].train_config.optimizer for name in ("hot-start", "scratch")] == ["adam", "muon"]


def test_export_of_a_pre_norm_model_is_rejected_with_the_style_to_train(make_model, tmp_path):
    with pytest.raises(ekd.UserError, match=r"model\.style=marian"):
        ekd.Model(Ensemble([make_model()])).export(tmp_path / "out", "huggingface")
    assert not list(tmp_path.iterdir())


@pytest.mark.long
def test_import_teaches_a_marian_student_by_wel(imported_directory, corpus_directory, tmp_path):
    overrides = {"recipe": "wel", "teachers__models": imported_directory, "teachers__l2r": 0, "control": False}
    overrides |= {"model__style": "marian", "model__width": 8, "model__activation": "swish", "train__steps": 5}
    overrides |= {"model__encoder_layers": 2, "model__decoder_layers": 2}
    assert main(build_run_arguments(corpus_directory, tmp_path, **overrides)) == 0
    assert list(read_report(tmp_path)["systems"]) == ["outside-1", "wel"]
    assert load_model(tmp_path).vocabularies == load_model(imported_directory).vocabularies
    weights = load_system_weights(tmp_path, "wel")
    assert not weights["embedding.table"][BOS_ID].any()
    assert not weights["output_bias"].any()


def test_trained_teachers_join_an_import_in_its_ensemble(imported_directory, corpus_directory):
    overrides = {"teachers__models": imported_directory, "teachers__start": imported_directory, "teachers__l2r": 2}
    stages = build_stages(corpus_directory, recipe="wel", **overrides)
    assert [member.name for member in stages["wel"].teacher.members] == ["teacher-l2r-1", "teacher-l2r-2", "outside-1"]
    assert stages["teacher-l2r-1"].start == stages["corpus"].vocabulary == stages["start"]


@pytest.mark.parametrize(
    "changes",
    [{"teachers__start": "{model}", "teachers__l2r": 1}, {"teachers__models": "{model}", "teachers__l2r": 0}],
)
def test_a_warm_start_from_an_import_uses_adam_whatever_the_preset(imported_directory, corpus_directory, changes):
    changes = {key: str(value).format(model=imported_directory) for key, value in changes.items()}
    for has_warm_start, expected in ((True, ("adam", 1e-4)), (False, ("muon", 0.01))):
        stages = build_stages(corpus_directory, recipe="wel", distil__warm_start=has_warm_start, **changes)
        for name in ("wel", "control"):
            assert (stages[name].train_config.optimizer, stages[name].train_config.learning_rate) == expected


def test_teachers_with_different_vocabularies_are_rejected_when_planning(
    imported_directory, make_model, corpus_directory, tmp_path
):
    make_model().save(tmp_path / "other")
    with pytest.raises(ekd.UserError, match="different vocabularies"):
        build_stages(corpus_directory, recipe="wel", teachers__models=f"{imported_directory},{tmp_path / 'other'}")


@pytest.fixture
def run_oracle(transformers_python):
    return lambda *arguments: subprocess.run(
        [transformers_python, MODELS_DIRECTORY / "oracle.py", *arguments], check=True
    )


@pytest.mark.long
def test_import_of_opus_size_matches_transformers(run_oracle, shared_data_directory, tmp_path):
    data_directory = shared_data_directory / "tatoeba-en-de"
    hf_directory = tmp_path / "hf"
    hf_directory.mkdir()
    for side, language in (("source", "en"), ("target", "de")):
        lines = text.read_lines(data_directory / f"train.{language}.gz")
        (hf_directory / f"{side}.txt").write_bytes(text.encode_lines(lines))
    run_oracle("build", hf_directory)
    pairs = list(text.read_parallel([data_directory / "valid.en.gz", data_directory / "valid.de.gz"]))
    (tmp_path / "pairs.json").write_text(json.dumps({"pairs": pairs[:200], "steps": 10}))
    run_oracle("run", tmp_path, hf_directory)
    ekd.import_model(hf_directory, tmp_path / "imported")
    assert_matches_transformers(tmp_path / "imported", hf_directory, tmp_path)


@pytest.mark.long
@pytest.mark.parametrize("is_joint", [True, False])
def test_trained_export_matches_transformers(run_oracle, corpus_directory, tmp_path, is_joint):
    overrides = {"recipe": "baseline", "teachers__l2r": 1, "teachers__r2l": 0, "train__steps": 1000}
    overrides |= {"model__style": "marian", "vocabulary__joint": is_joint, "train__validate_every": 1000}
    assert main(build_run_arguments(corpus_directory, tmp_path / "work", **overrides)) == 0
    ekd.load(tmp_path / "work").export(tmp_path / "hf", "huggingface")
    pairs = list(text.read_parallel([corpus_directory / "train.en", corpus_directory / "train.de"]))
    (tmp_path / "pairs.json").write_text(json.dumps({"pairs": pairs}))
    run_oracle("run", tmp_path, tmp_path / "hf")
    assert_matches_transformers(tmp_path / "work", tmp_path / "hf", tmp_path)
