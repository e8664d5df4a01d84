"""Reading BERT and GPT-2, and aligning their hidden states with a translation model's subwords."""

import json
import shutil

import numpy as np
import pytest
import safetensors.numpy
from helpers import TESTS_DIRECTORY

from ensemble_kd_jax.errors import UserError
from ensemble_kd_jax.interop.language_models import load_language_model
from ensemble_kd_jax.models.language_model import StateExtractor
from ensemble_kd_jax.runtime.backend import get_backend


@pytest.fixture(params=["bert", "gpt2"])
def model_directory(request):
    """A model that language_models/make.py created."""
    return TESTS_DIRECTORY / "language_models" / request.param


def test_hidden_states_match_transformers(model_directory, backend):
    model = load_language_model(model_directory)
    expected = safetensors.numpy.load_file(model_directory / "expected.safetensors")
    (tokens,) = model.tokenize(["The dog sees a cat."])
    assert tokens.ids == expected["ids"].tolist()
    extractor = StateExtractor(model, "float32", backend)
    _, states, long_states = extractor.compute_states([tokens.ids[:3], tokens.ids, tokens.ids * 9])
    np.testing.assert_allclose(states, expected["states"], atol=1e-4)
    assert len(long_states) == 9 * len(states) > model.network_config.max_length


def test_other_model_types_are_rejected(model_directory, tmp_path):
    config_path = shutil.copytree(model_directory, tmp_path / "other") / "config.json"
    config = config_path.read_text()
    config_path.write_text(config.replace(f'"model_type": "{model_directory.name}"', '"model_type": "roberta"'))
    with pytest.raises(UserError, match="'roberta'"):
        load_language_model(config_path.parent)


@pytest.mark.parametrize("line", ["The dog sees a cat.", "Größe 你好 ▁ [MASK] x"])
def test_subword_averages_the_states_of_overlapping_tokens(model_directory, vocabularies, monkeypatch, line):
    model = load_language_model(model_directory)
    vocabulary = vocabularies.source
    # With one-hot states, an aligned state holds the weight of each language model token.
    monkeypatch.setattr(StateExtractor, "compute_states", lambda _, sentences: [np.eye(len(ids)) for ids in sentences])
    (ids,) = vocabulary.encode([line])
    (tokens,) = model.tokenize([line])
    (weights,) = StateExtractor(model, "float32", get_backend()).compute_aligned_states([ids], vocabulary)
    text, spans = vocabulary.compute_spans(ids)
    assert text == line
    assert len(weights) == len(ids) + 2
    assert weights[0, 0] == weights[-1, -1] == 1
    np.testing.assert_allclose(weights.sum(1), 1, 1e-6)
    for token, (start, end), row in zip(ids, spans, weights[1:], strict=False):
        assert vocabulary.is_byte[token] or line[start:end].strip() == vocabulary.decode([[token]])[0].strip()
        overlapping = [index for index, span in enumerate(tokens.spans, 1) if max(span[0], start) < min(span[1], end)]
        assert not overlapping or np.flatnonzero(row).tolist() == overlapping


def test_xlm_roberta_is_bert_with_other_special_tokens_and_an_offset_of_positions(tmp_path):
    bert_directory = TESTS_DIRECTORY / "language_models" / "bert"
    hf_config = json.loads((bert_directory / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(hf_config | {"model_type": "xlm-roberta", "pad_token_id": 1}))
    tokenizer = (bert_directory / "tokenizer.json").read_bytes()
    (tmp_path / "tokenizer.json").write_bytes(tokenizer.replace(b"[CLS]", b"<s>").replace(b"[SEP]", b"</s>"))
    weights = {
        name.replace("bert.", "roberta."): np.pad(weight, ((2, 0), (0, 0))) if "position_emb" in name else weight
        for name, weight in safetensors.numpy.load_file(bert_directory / "model.safetensors").items()
    }
    safetensors.numpy.save_file(weights, tmp_path / "model.safetensors")
    model, expected = map(load_language_model, (tmp_path, bert_directory))
    np.testing.assert_equal(model.weights, expected.weights)
    assert model.tokenize(["The dog"]) == expected.tokenize(["The dog"])
