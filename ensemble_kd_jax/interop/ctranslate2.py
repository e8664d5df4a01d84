"""Exports a model in CTranslate2's format, and runs the export."""

import dataclasses
import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ensemble_kd_jax.config.decoding import DecodeConfig, Precision
from ensemble_kd_jax.data.vocabulary import BOS_ID, EOS_ID, UNK_ID
from ensemble_kd_jax.errors import UserError
from ensemble_kd_jax.interop.model_card import write_model_card
from ensemble_kd_jax.models.model import TranslationModel, mask_output_bias
from ensemble_kd_jax.nn.layers import EPSILON, compute_sinusoids
from ensemble_kd_jax.nn.ops import Weights
from ensemble_kd_jax.runtime.cpu.cores import count_cores

MAX_POSITIONS = 2048  # The longest input or output of an exported model.
MAX_BOS_BIAS = -100
WEIGHTS_FILE = "model.bin"
BATCH_ROWS = 128  # Beams in a batch of `ExportedEngine`.


def export_model(model: TranslationModel, directory: Path, quantization: str | None = None) -> None:
    """Write the model, its vocabularies, `source.spm`, `target.spm` and a model card into `directory`."""
    spec = _build_spec(model)
    spec.optimize(quantization)
    spec.save(str(directory))
    model.vocabularies.save(directory)
    write_model_card(model, directory, "ctranslate2")


class ExportedEngine:
    """CTranslate2 on all CPU cores, with the export of `model` in `directory`."""

    def __init__(self, model: TranslationModel, directory: Path, decode_config: DecodeConfig) -> None:
        from ctranslate2 import Translator

        self._translator = Translator(str(directory), inter_threads=count_cores(), intra_threads=1)
        self._source_pieces = model.vocabularies.source.pieces
        self._target_ids = {piece: token for token, piece in enumerate(model.vocabularies.target.pieces)}
        self._config = decode_config
        self.precision: Precision = "int8" if self._translator.compute_type.startswith("int8") else "float32"

    def translate_tokens(self, sources: Sequence[tuple[int, ...]]) -> list[list[int]]:
        """Return the best output for each source. A batch has the length limit of its longest source."""
        config = self._config
        jobs: dict[tuple[int, ...], Any] = {}
        for batch in itertools.batched(sorted(sources, key=len, reverse=True), max(1, BATCH_ROWS // config.beam)):
            results = self._translator.translate_batch(
                [[self._source_pieces[token] for token in source] for source in batch],
                asynchronous=True,
                beam_size=config.beam,
                length_penalty=config.length_penalty,
                disable_unk=True,
                max_decoding_length=min(MAX_POSITIONS, config.get_max_output_length(len(batch[0]))),
            )
            jobs.update(zip(batch, results, strict=True))
        return [[self._target_ids[piece] for piece in jobs[source].result().hypotheses[0]] for source in sources]


def _build_spec(model: TranslationModel) -> Any:
    try:
        from ctranslate2 import specs
    except ImportError as error:
        raise UserError("The ctranslate2 format requires its library: pip install ctranslate2") from error

    # Quantization overwrites the spec's arrays.
    model = dataclasses.replace(model, weights={name: weight.copy() for name, weight in model.weights.items()})
    weights = model.weights
    architecture = model.architecture
    spec = specs.TransformerSpec.from_config(
        (architecture.encoder_layers, architecture.decoder_layers),
        architecture.heads,
        pre_norm=architecture.norm == "pre",
        activation=specs.Activation[architecture.activation.upper().replace("_TANH", "Tanh")],
    )
    for stack_name, stack in (("encoder", spec.encoder), ("decoder", spec.decoder)):
        stack.scale_embeddings = True
        stack.position_encodings.encodings = compute_sinusoids(MAX_POSITIONS, architecture.width)
        if architecture.norm == "pre":
            _set_norm(stack.layer_norm, weights, f"{stack_name}.norm")
        for index, layer in enumerate(stack.layer):
            _set_layer(layer, weights, f"{stack_name}.layers.{index}")

    spec.encoder.embeddings[0].weight = model.get_embedding("source")
    spec.decoder.embeddings.weight = spec.decoder.projection.weight = model.get_embedding("target")
    if "output_bias" in weights:
        # Marian's BOS embedding is never trained, so only the bias prevents that token from being generated.
        bias = mask_output_bias(model.network_config, weights)["output_bias"]
        spec.decoder.projection.bias = np.where(np.arange(len(bias)) == BOS_ID, np.minimum(bias, MAX_BOS_BIAS), bias)

    target_pieces = model.vocabularies.target.pieces
    spec.register_source_vocabulary(model.vocabularies.source.pieces)
    spec.register_target_vocabulary(target_pieces)
    spec.config.unk_token = target_pieces[UNK_ID]
    spec.config.bos_token = spec.config.decoder_start_token = target_pieces[BOS_ID]
    spec.config.eos_token = target_pieces[EOS_ID]
    spec.config.add_source_eos = True
    spec.config.layer_norm_epsilon = EPSILON
    spec.validate()
    return spec


def _set_layer(layer: Any, weights: Weights, prefix: str) -> None:
    """Copy the weights whose names start with `prefix` into the spec of an encoder or decoder layer."""
    linears = {
        "self_attention.query_key_value": layer.self_attention.linear[0],
        "self_attention.output": layer.self_attention.linear[1],
        "feedforward.up": layer.ffn.linear_0,
        "feedforward.down": layer.ffn.linear_1,
    }
    _set_norm(layer.self_attention.layer_norm, weights, f"{prefix}.self_norm")
    _set_norm(layer.ffn.layer_norm, weights, f"{prefix}.feedforward_norm")
    if prefix.startswith("decoder"):
        names = ("cross_attention.query", "cross_attention.key_value", "cross_attention.output")
        linears.update(zip(names, layer.attention.linear, strict=True))
        _set_norm(layer.attention.layer_norm, weights, f"{prefix}.cross_norm")
    for name, linear in linears.items():
        linear.weight = np.ascontiguousarray(weights[f"{prefix}.{name}.kernel"].T)
        linear.bias = weights[f"{prefix}.{name}.bias"]


def _set_norm(layer_norm: Any, weights: Weights, prefix: str) -> None:
    layer_norm.gamma = weights[f"{prefix}.scale"]
    layer_norm.beta = weights[f"{prefix}.bias"]
