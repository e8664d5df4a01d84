"""Reads Hugging Face's BERT, XLM-RoBERTa and GPT-2 models, without PyTorch."""

import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers

from ensemble_kd_jax.config.architecture import Activation, Architecture
from ensemble_kd_jax.errors import UserError
from ensemble_kd_jax.models.language_model import FrozenLanguageModel, Tokens
from ensemble_kd_jax.models.model import load_weights
from ensemble_kd_jax.nn.language_model import LanguageModelConfig
from ensemble_kd_jax.nn.ops import Weights

# From a module's name to those of the Hugging Face modules that are concatenated along its output axis.
type ModuleNames = dict[str, list[str]]

_ACTIVATIONS: dict[str, Activation] = {"relu": "relu", "gelu": "gelu", "gelu_new": "gelu_tanh"}
_BERT_LAYER_MODULES = {
    "self_attention.query_key_value": ["attention.self.query", "attention.self.key", "attention.self.value"],
    "self_attention.output": ["attention.output.dense"],
    "self_norm": ["attention.output.LayerNorm"],
    "feedforward.up": ["intermediate.dense"],
    "feedforward.down": ["output.dense"],
    "feedforward_norm": ["output.LayerNorm"],
}
_GPT2_LAYER_MODULES = {
    "self_attention.query_key_value": ["attn.c_attn"],
    "self_attention.output": ["attn.c_proj"],
    "self_norm": ["ln_1"],
    "feedforward.up": ["mlp.c_fc"],
    "feedforward.down": ["mlp.c_proj"],
    "feedforward_norm": ["ln_2"],
}


def load_language_model(directory: Path) -> FrozenLanguageModel:
    """Load the `config.json`, `tokenizer.json` and `model.safetensors` in `directory`."""
    try:
        hf_config = json.loads((directory / "config.json").read_bytes())
        model_type = hf_config["model_type"]
        tokenizer = tokenizers.Tokenizer.from_file(str(directory / "tokenizer.json"))
    except Exception as error:  # The tokenizers library raises the base class.
        raise UserError(f"{directory} has a corrupt config.json or tokenizer.json: {error}") from error
    if model_type not in _CONVERTERS or hf_config.get("position_embedding_type", "absolute") != "absolute":
        raise UserError(
            f"{directory} is a model of type {model_type!r}. "
            "Only bert, xlm-roberta and gpt2 models with absolute position embeddings are supported."
        )
    hf_weights = {
        re.sub(r"^(bert|roberta|transformer)\.", "", name)
        .replace(".gamma", ".weight")
        .replace(".beta", ".bias"): weight
        for name, weight in load_weights(directory / "model.safetensors").items()
    }
    try:
        network_config, weights = _CONVERTERS[model_type](hf_config, hf_weights)
        token_ids = tokenizer.get_vocab()
        if network_config.causal:
            bos_id = eos_id = hf_config["eos_token_id"]
        else:  # A model of type bert may have XLM-RoBERTa's tokenizer.
            bos_id, eos_id = (
                token_ids[token] for token in (("[CLS]", "[SEP]") if "[CLS]" in token_ids else ("<s>", "</s>"))
            )
    except KeyError as error:
        raise UserError(f"{directory} cannot be read as a {model_type} model, because of {error}.") from error
    tokenizer.no_truncation()
    tokenizer.no_padding()
    tokenizer.encode_special_tokens = True  # A literal "[MASK]" is tokenized as ordinary text.

    def tokenize_texts(texts: list[str]) -> list[Tokens]:
        encodings = tokenizer.encode_batch(texts, add_special_tokens=False)
        return [Tokens([bos_id, *encoding.ids, eos_id], encoding.offsets) for encoding in encodings]

    weights = {name: np.asarray(weight, np.float32) for name, weight in weights.items()}
    return FrozenLanguageModel(network_config, weights, tokenize_texts)


def _convert_bert(hf_config: dict[str, Any], hf_weights: Weights) -> tuple[LanguageModelConfig, Weights]:
    architecture = Architecture(
        encoder_layers=hf_config["num_hidden_layers"],
        decoder_layers=0,
        width=hf_config["hidden_size"],
        feedforward=hf_config["intermediate_size"],
        heads=hf_config["num_attention_heads"],
        norm="post",
        activation=_ACTIVATIONS[hf_config["hidden_act"]],
    )
    # Every token has type 0, so that type's embedding is folded into the position embeddings.
    positions = hf_weights["embeddings.position_embeddings.weight"].astype(np.float32)
    positions = positions + hf_weights["embeddings.token_type_embeddings.weight"][0]
    if hf_config["model_type"] == "xlm-roberta":  # Its positions start after the id of the padding token.
        positions = positions[hf_config["pad_token_id"] + 1 :]
    epsilon = hf_config.get("layer_norm_eps", 1e-12)
    config = LanguageModelConfig(architecture, hf_config["vocab_size"], len(positions), causal=False, epsilon=epsilon)
    tables = {"embedding.table": hf_weights["embeddings.word_embeddings.weight"], "positions.table": positions}
    modules = _expand_layers(_BERT_LAYER_MODULES, "encoder.layer", architecture.encoder_layers)
    modules["embedding_norm"] = ["embeddings.LayerNorm"]
    return config, tables | _convert_modules(modules, hf_weights, np.transpose)


def _convert_gpt2(hf_config: dict[str, Any], hf_weights: Weights) -> tuple[LanguageModelConfig, Weights]:
    architecture = Architecture(
        encoder_layers=hf_config["n_layer"],
        decoder_layers=0,
        width=hf_config["n_embd"],
        feedforward=hf_config.get("n_inner") or 4 * hf_config["n_embd"],
        heads=hf_config["n_head"],
        norm="pre",
        activation=_ACTIVATIONS[hf_config["activation_function"]],
    )
    epsilon = hf_config["layer_norm_epsilon"]
    max_length = hf_config["n_positions"]
    config = LanguageModelConfig(architecture, hf_config["vocab_size"], max_length, causal=True, epsilon=epsilon)
    tables = {"embedding.table": hf_weights["wte.weight"], "positions.table": hf_weights["wpe.weight"]}
    modules = _expand_layers(_GPT2_LAYER_MODULES, "h", architecture.encoder_layers)
    modules["stack.norm"] = ["ln_f"]
    return config, tables | _convert_modules(modules, hf_weights, np.asarray)


def _expand_layers(layer_modules: ModuleNames, hf_prefix: str, layer_count: int) -> ModuleNames:
    return {
        f"stack.layers.{layer}.{name}": [f"{hf_prefix}.{layer}.{hf_name}" for hf_name in hf_names]
        for layer in range(layer_count)
        for name, hf_names in layer_modules.items()
    }


def _convert_modules(
    modules: ModuleNames, hf_weights: Weights, convert_kernel: Callable[[np.ndarray], np.ndarray]
) -> Weights:
    weights = {}
    for name, hf_names in modules.items():
        kernels = [convert_kernel(hf_weights[f"{hf_name}.weight"]) for hf_name in hf_names]
        weights[f"{name}.scale" if name.endswith("norm") else f"{name}.kernel"] = np.concatenate(kernels, -1)
        weights[f"{name}.bias"] = np.concatenate([hf_weights[f"{hf_name}.bias"] for hf_name in hf_names])
    return weights


_CONVERTERS = {"bert": _convert_bert, "xlm-roberta": _convert_bert, "gpt2": _convert_gpt2}
