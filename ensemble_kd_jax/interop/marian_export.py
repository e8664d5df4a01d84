"""Exports a model in Hugging Face's Marian format.

As in OPUS-MT, EOS has id 0 and UNK id 1, and the last id is both padding and the decoder's start token. That id gets
the model's BOS embedding. The model's padding embedding, which is never predicted, is omitted.
"""

import json
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from ensemble_kd_jax.data.vocabulary import BOS_ID, EOS_ID, UNK_ID, Vocabulary
from ensemble_kd_jax.errors import UserError
from ensemble_kd_jax.interop import marian
from ensemble_kd_jax.interop.model_card import write_model_card
from ensemble_kd_jax.models.model import TranslationModel
from ensemble_kd_jax.nn.ops import Weights

MAX_POSITIONS = 1024


def export_model(model: TranslationModel, directory: Path) -> None:
    """Write the weights, configs, vocabularies and a model card into `directory`."""
    if model.architecture.norm != "post":
        raise UserError(
            f"{model.name} is pre-norm, which Hugging Face's Marian does not support. Train it with "
            "model.style=marian, or a student with student.style=marian; or export it for ctranslate2."
        )
    source = model.vocabularies.source
    target = model.vocabularies.target
    hf_pad_id = min(len(source), len(target)) - 2  # The format has one padding id for both sides.
    source_ids = _list_exported_ids(source, hf_pad_id)
    target_ids = _list_exported_ids(target, hf_pad_id)
    tensors = _convert_weights(model, source_ids, target_ids)
    (directory / "model.safetensors").write_bytes(safetensors.numpy.save(tensors, {"format": "pt"}))

    special_ids = {
        "eos_token_id": 0,
        "forced_eos_token_id": 0,
        "pad_token_id": hf_pad_id,
        "decoder_start_token_id": hf_pad_id,
    }
    generation_config: dict[str, Any] = {
        **special_ids,
        "bad_words_ids": [[hf_id] for hf_id in np.flatnonzero(target.is_banned[target_ids]).tolist() if hf_id != 0],
        "num_beams": 4,
        "early_stopping": True,
        "max_length": MAX_POSITIONS // 2,
    }
    if model.network_config.masked_tokens:
        # transformers bans the padding token after the softmax, so its probability must be redistributed.
        generation_config["renormalize_logits"] = True
    records: dict[str, Any] = {
        "config.json": _build_model_config(model) | special_ids,
        "generation_config.json": generation_config,
        "tokenizer_config.json": {
            "source_lang": model.languages[0],
            "target_lang": model.languages[1],
            "tokenizer_class": "MarianTokenizer",
            "separate_vocabs": not _has_shared_embedding(model),
            "model_max_length": MAX_POSITIONS,
            "split_special_tokens": True,  # A literal </s>, <unk> or <pad> is tokenized as ordinary text.
        },
        "vocab.json": _build_hf_vocabulary(source, source_ids),
    }
    if not _has_shared_embedding(model):
        records["target_vocab.json"] = _build_hf_vocabulary(target, target_ids)
    for file_name, record in records.items():
        (directory / file_name).write_text(json.dumps(record, indent=2) + "\n")
    (directory / "source.spm").write_bytes(source.proto)
    (directory / "target.spm").write_bytes(target.proto)
    write_model_card(model, directory, "transformers")


def _has_shared_embedding(model: TranslationModel) -> bool:
    return not model.network_config.source_vocabulary_size


def _list_exported_ids(vocabulary: Vocabulary, hf_pad_id: int) -> list[int]:
    """Return the id in `vocabulary` of each Hugging Face id."""
    ids = [EOS_ID, UNK_ID, *range(EOS_ID + 1, len(vocabulary))]
    ids.insert(hf_pad_id, BOS_ID)
    return ids


def _convert_weights(model: TranslationModel, source_ids: list[int], target_ids: list[int]) -> Weights:
    tensors: Weights = {}
    for name, hf_names in marian.iterate_parameter_names(model.architecture):
        tensors.update(zip(hf_names, np.split(model.weights[name].T, len(hf_names)), strict=True))
    bias = model.weights.get("output_bias", np.zeros(len(model.vocabularies.target), np.float32))
    tensors["final_logits_bias"] = bias[None, target_ids]
    if _has_shared_embedding(model):
        tensors["model.shared.weight"] = model.get_embedding("target")[target_ids]
    else:
        tensors["model.decoder.embed_tokens.weight"] = model.get_embedding("target")[target_ids]
        tensors["model.encoder.embed_tokens.weight"] = model.get_embedding("source")[source_ids]
    return {name: np.ascontiguousarray(tensor) for name, tensor in tensors.items()}


def _build_hf_vocabulary(vocabulary: Vocabulary, ids: list[int]) -> dict[str, int]:
    special_pieces = {EOS_ID: marian.EOS_TOKEN, UNK_ID: marian.UNK_TOKEN, BOS_ID: marian.PAD_TOKEN}
    return {special_pieces.get(token, vocabulary.pieces[token]): hf_id for hf_id, token in enumerate(ids)}


def _build_model_config(model: TranslationModel) -> dict[str, Any]:
    architecture = model.architecture
    return {
        "architectures": ["MarianMTModel"],
        "model_type": "marian",
        "is_encoder_decoder": True,
        "d_model": architecture.width,
        "encoder_layers": architecture.encoder_layers,
        "decoder_layers": architecture.decoder_layers,
        "encoder_ffn_dim": architecture.feedforward,
        "encoder_attention_heads": architecture.heads,
        "decoder_ffn_dim": architecture.feedforward,
        "decoder_attention_heads": architecture.heads,
        "activation_function": marian.HF_ACTIVATIONS[architecture.activation],
        "scale_embedding": True,
        "max_position_embeddings": MAX_POSITIONS,
        "vocab_size": len(model.vocabularies.source) - 1,
        "decoder_vocab_size": len(model.vocabularies.target) - 1,
        "share_encoder_decoder_embeddings": _has_shared_embedding(model),
    }
