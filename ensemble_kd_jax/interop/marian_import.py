"""Reads a Hugging Face Marian model, such as OPUS-MT's, without PyTorch.

Embedding rows are reordered to padding, UNK, BOS and EOS, followed by the others in their original order. Marian starts
its decoder with the padding token, so that row occurs twice, and a bias keeps the duplicate out of the softmax.
`mask_output_bias` removes both rows from the softmax when the model runs.
"""

import dataclasses
import json
from typing import Any

import numpy as np

from ensemble_kd_jax.config.architecture import Architecture
from ensemble_kd_jax.data.vocabulary import EOS_ID, MarianVocabulary, VocabularyPair
from ensemble_kd_jax.errors import UserError
from ensemble_kd_jax.interop import marian, torch_files
from ensemble_kd_jax.interop.hub import fetch_hub_file
from ensemble_kd_jax.models.model import TranslationModel, create_network_config, load_weights
from ensemble_kd_jax.nn.ops import Weights

MASKED_LOGIT_BIAS = -40.0
MAX_LENGTH = 200  # OPUS-MT's models were trained on sentences, so a longer line is translated better in segments.
LENGTH_RATIO = 1.3  # It only sizes the buffers of the first decoding attempt.


def read_model(name: str, source: str | None, target: str | None, code: str | None = None) -> TranslationModel:
    """Read and convert a Marian model.

    Args:
        name: The model's directory, URI or name on the hub.
        source: The source language. None takes it from `tokenizer_config.json`.
        target: The target language. None takes it from `tokenizer_config.json`.
        code: The language code, such as "deu", that selects a multilingual model's target. It defaults to `target`.
    """
    hf_config = _read_json(name, "config.json")
    if (model_type := hf_config.get("model_type")) != "marian":
        raise UserError(f"{name} is a model of type {model_type!r}. Only marian models can be imported.")
    tokenizer_config = _read_json(name, "tokenizer_config.json")
    source = source or tokenizer_config.get("source_lang")
    target = target or tokenizer_config.get("target_lang")
    if not (source and target):
        raise UserError(f"{name} does not state its languages. Specify their codes as source and target.")
    has_separate_vocabularies = bool(tokenizer_config.get("separate_vocabs"))
    try:
        model = _convert_model(name, hf_config, (source, target), has_separate_vocabularies=has_separate_vocabularies)
    except (LookupError, TypeError, ValueError) as error:
        raise UserError(f"{name} is not a complete Marian model: {type(error).__name__} {error}") from error
    for key, shape in model.network_config.get_param_shapes().items():
        if model.weights[key].shape != shape:
            raise UserError(f"The weights of {name} do not have the shapes that its config.json states ({key}).")
    return _select_language_code(model, code)


def _select_language_code(model: TranslationModel, code: str | None) -> TranslationModel:
    """Set the code that prefixes each source. Without one, a multilingual model generates an arbitrary language."""
    source = model.vocabularies.source
    assert isinstance(source, MarianVocabulary)
    if code is None and len(source.language_codes) < 2:
        return model
    code = (code or model.languages[1]).strip("<>")
    if code not in source.language_codes:
        choices = ", ".join(sorted(source.language_codes))
        advice = f"Specify one of these as the code: {choices}" if choices else "Omit the code"
        raise UserError(f"{model.name} has no target with the code {code!r}. {advice}.")
    vocabularies = VocabularyPair(dataclasses.replace(source, code=code), model.vocabularies.target)
    return dataclasses.replace(model, vocabularies=vocabularies)


def _convert_model(
    name: str, hf_config: dict[str, Any], languages: tuple[str, str], *, has_separate_vocabularies: bool
) -> TranslationModel:
    architecture = _convert_architecture(name, hf_config)
    hf_weights = _read_weights(name)
    weights = {
        key: np.concatenate([hf_weights[hf_key] for hf_key in hf_keys]).T
        for key, hf_keys in marian.iterate_parameter_names(architecture)
    }
    is_shared = hf_config.get("share_encoder_decoder_embeddings", True)
    table_keys = ["model.shared.weight", "model.encoder.embed_tokens.weight"] if is_shared else []
    table_keys += ["model.decoder.embed_tokens.weight", "lm_head.weight"]
    tables = [hf_weights[key] for key in table_keys if key in hf_weights]
    target_table = tables[0]
    # Some converted models store a stale output layer, which transformers ignores if the embeddings are tied.
    is_tied = hf_config.get("tie_word_embeddings", True) or all(np.array_equal(x, target_table) for x in tables[1:])
    if not is_tied or (is_shared and has_separate_vocabularies):
        raise UserError(
            f"{name} has an output layer or a target vocabulary separate from its embedding, which is not supported."
        )

    start_id = hf_config["decoder_start_token_id"]
    target_ids = _read_json(name, "target_vocab.json" if has_separate_vocabularies else "vocab.json")
    target_pieces, target_rows = _reorder_vocabulary(target_ids, len(target_table), start_id)
    source_table = target_table if is_shared else hf_weights["model.encoder.embed_tokens.weight"]
    source_ids = _read_json(name, "vocab.json")
    source_pieces, source_rows = _reorder_vocabulary(source_ids, len(source_table), start_id if is_shared else None)
    vocabularies = VocabularyPair(
        MarianVocabulary.from_file(fetch_hub_file(name, "source.spm"), source_pieces),
        MarianVocabulary.from_file(fetch_hub_file(name, "target.spm"), target_pieces),
    )

    bias = hf_weights.get("final_logits_bias", np.zeros(len(target_table), np.float32)).ravel()[target_rows]
    duplicate_ids = [token for token in range(EOS_ID) if target_rows[token] in target_rows[token + 1 : EOS_ID + 1]]
    bias[duplicate_ids] += MASKED_LOGIT_BIAS
    # The network always multiplies embeddings by sqrt(width). For a model without that factor, the embeddings are
    # divided by it and the last norm is multiplied by it, which preserves the logits.
    scale = np.float32(1 if hf_config.get("scale_embedding") else architecture.width**0.5)
    for parameter in ("scale", "bias"):
        weights[f"decoder.layers.{architecture.decoder_layers - 1}.feedforward_norm.{parameter}"] *= scale
    weights |= {"embedding.table": target_table[target_rows] / scale, "output_bias": bias}
    if not is_shared:
        weights["source_embedding.table"] = source_table[source_rows] / scale
    return TranslationModel(
        name=name,
        network_config=create_network_config(architecture, vocabularies),
        vocabularies=vocabularies,
        order="l2r",
        languages=languages,
        max_length=min(MAX_LENGTH, hf_config["max_position_embeddings"]),
        length_ratio=LENGTH_RATIO,
        weights=weights,
    )


def _reorder_vocabulary(
    hf_ids: dict[str, int], row_count: int, start_id: int | None
) -> tuple[tuple[str, ...], list[int]]:
    """Return the piece and the Hugging Face embedding row of each id. `start_id` is None for a separate source side."""
    pad_id = hf_ids[marian.PAD_TOKEN]
    bos_id = pad_id if start_id is None else start_id
    special_rows = [pad_id, hf_ids[marian.UNK_TOKEN], bos_id, hf_ids[marian.EOS_TOKEN]]
    other_rows = sorted(set(range(row_count)) - set(special_rows))
    hf_pieces = {row: piece for piece, row in hf_ids.items()}
    # Sides with equal pieces share an embedding, so a separate source side gets a different padding piece.
    pad_piece = "<source blank>" if start_id is None else "<blank>"
    other_pieces = (hf_pieces.get(row, f"<unused {row}>") for row in other_rows)
    return (pad_piece, marian.UNK_TOKEN, marian.PAD_TOKEN, marian.EOS_TOKEN, *other_pieces), special_rows + other_rows


def _convert_architecture(name: str, hf_config: dict[str, Any]) -> Architecture:
    for key in ("ffn_dim", "attention_heads"):
        if hf_config[f"encoder_{key}"] != hf_config[f"decoder_{key}"]:
            raise UserError(f"{name} has different values of encoder_{key} and decoder_{key}, which is not supported.")
    activations = {hf_name: activation for activation, hf_name in marian.HF_ACTIVATIONS.items()}
    return Architecture(
        encoder_layers=hf_config["encoder_layers"],
        decoder_layers=hf_config["decoder_layers"],
        width=hf_config["d_model"],
        feedforward=hf_config["encoder_ffn_dim"],
        heads=hf_config["encoder_attention_heads"],
        norm="post",
        activation=activations[hf_config.get("activation_function", "gelu").replace("silu", "swish")],
        style="marian",
    )


def _read_json(name: str, file_name: str) -> dict[str, Any]:
    path = fetch_hub_file(name, file_name)
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise UserError(f"{path} is corrupt: {error}") from error


def _read_weights(name: str) -> Weights:
    path = fetch_hub_file(name, "model.safetensors", "pytorch_model.bin")
    tensors = torch_files.load_state_dict(path) if path.suffix == ".bin" else load_weights(path)
    return {key: np.asarray(tensor, np.float32) for key, tensor in tensors.items()}
