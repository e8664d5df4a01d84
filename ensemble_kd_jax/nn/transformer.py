"""The Transformer: its block, the stack that all networks share, and the encoder-decoder."""

import functools
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jaxtyping import Float, Int

from ensemble_kd_jax.config.architecture import Architecture
from ensemble_kd_jax.data.batching import Batch
from ensemble_kd_jax.nn.attention import CrossAttention, SelfAttention, create_segment_mask, create_self_mask
from ensemble_kd_jax.nn.configs import TransformerConfig
from ensemble_kd_jax.nn.context import ForwardContext
from ensemble_kd_jax.nn.layers import EPSILON, Embedding, FeedForward, Hidden, LayerNorm, Rng
from ensemble_kd_jax.runtime.kernels import KVCache, Mask
from ensemble_kd_jax.runtime.tuning import ComputeConfig


class Memory(NamedTuple):
    """Each decoder layer's keys and values of the source, and their mask."""

    layers: list[KVCache]
    mask: Mask


class DecoderCache(NamedTuple):
    """Each layer's earlier keys and values, and the entries at which this call's tokens are written."""

    layers: list[KVCache]
    entries: Int[Array, "rows length"]


class Residual(LayerNorm):
    """The normalization, dropout and skip connection around a sublayer."""

    def __init__(self, architecture: Architecture, epsilon: float) -> None:
        super().__init__(architecture.width, epsilon)
        self.is_pre_norm = architecture.norm == "pre"

    def prepare_input(self, x: Hidden) -> Hidden:
        return self(x) if self.is_pre_norm else x

    def add_output(self, x: Hidden, output: Hidden, context: ForwardContext) -> Hidden:
        x = x + context.apply_dropout(output)
        return x if self.is_pre_norm else self(x)


class TransformerBlock(nnx.Module):
    def __init__(self, architecture: Architecture, rng: Rng, epsilon: float, *, has_cross_attention: bool) -> None:
        self.self_attention = SelfAttention(architecture, rng)
        self.self_norm = Residual(architecture, epsilon)
        if has_cross_attention:
            self.cross_attention = CrossAttention(architecture, rng)
            self.cross_norm = Residual(architecture, epsilon)
        self.feedforward = FeedForward(architecture, rng)
        self.feedforward_norm = Residual(architecture, epsilon)
        self.stream_count = 3 if has_cross_attention else 2  # One for the dropout of each sublayer.

    def __call__(
        self,
        x: Hidden,
        mask: Mask,
        context: ForwardContext,
        *,
        memory: tuple[KVCache, Mask] | None = None,
        cache: tuple[KVCache, Int[Array, "rows length"]] | None = None,
    ) -> tuple[Hidden, KVCache]:
        """Return the hidden states, and self-attention's keys and values."""
        compute = context.compute
        output, key_values = self.self_attention(self.self_norm.prepare_input(x), mask, compute, *cache or ())
        x = self.self_norm.add_output(x, output, context)
        if memory:
            context = context.skip_streams(1)
            output = self.cross_attention(self.cross_norm.prepare_input(x), *memory, compute)
            x = self.cross_norm.add_output(x, output, context)
        output = self.feedforward(self.feedforward_norm.prepare_input(x), compute)
        return self.feedforward_norm.add_output(x, output, context.skip_streams(1)), key_values


class StackOutput(NamedTuple):
    layer_states: list[Hidden]  # The last is after the final normalization, if there is one.
    key_values: list[KVCache]

    @property
    def hidden(self) -> Hidden:
        return self.layer_states[-1]


class TransformerStack(nnx.Module):
    """An encoder, a decoder or a language model. The caller's mask makes it causal or not."""

    def __init__(
        self,
        architecture: Architecture,
        layer_count: int,
        rng: Rng,
        *,
        has_cross_attention: bool = False,
        epsilon: float = EPSILON,
    ) -> None:
        blocks = [
            TransformerBlock(architecture, rng, epsilon, has_cross_attention=has_cross_attention)
            for _ in range(layer_count)
        ]
        self.layers = nnx.List(blocks)
        self.norm = LayerNorm(architecture.width, epsilon) if architecture.norm == "pre" else None
        self.stream_count = 1 + sum(block.stream_count for block in blocks)

    def project_memory(self, encoded: Hidden, compute: ComputeConfig) -> list[KVCache]:
        return [block.cross_attention.project_memory(encoded, compute) for block in self.layers]

    def __call__(
        self,
        embedded: Hidden,
        mask: Mask,
        context: ForwardContext,
        memory: Memory | None = None,
        cache: DecoderCache | None = None,
    ) -> StackOutput:
        x = context.apply_dropout(embedded).astype(context.compute.activation_dtype)
        context = context.skip_streams(1)
        output = StackOutput([], [])
        for index, block in enumerate(self.layers):
            apply_block: Any = functools.partial(
                block,
                mask=mask,
                context=context,
                memory=(memory.layers[index], memory.mask) if memory else None,
                cache=(cache.layers[index], cache.entries) if cache else None,
            )
            x, key_values = (jax.checkpoint(apply_block) if context.compute.rematerialize else apply_block)(x)
            output.layer_states.append(x)
            output.key_values.append(key_values)
            context = context.skip_streams(block.stream_count)
        if self.norm:
            output.layer_states[-1] = self.norm(x)
        return output


class HiddenStates(NamedTuple):
    """The output of each layer."""

    encoder: list[Hidden]
    decoder: list[Hidden]


class Transformer(nnx.Module):
    """It returns hidden states, so that a loss or a search can project onto the vocabulary in its own way."""

    is_causal: ClassVar[bool] = True

    def __init__(self, config: TransformerConfig, rng: Rng) -> None:
        architecture = config.architecture
        source_size = config.source_vocabulary_size
        self.embedding = Embedding(config.target_vocabulary_size, architecture.width, rng)
        self.source_embedding = Embedding(source_size, architecture.width, rng) if source_size else None
        self.encoder = TransformerStack(architecture, architecture.encoder_layers, rng)
        self.decoder = TransformerStack(architecture, architecture.decoder_layers, rng, has_cross_attention=True)
        has_bias = architecture.style == "marian"
        self.output_bias = nnx.Param(np.zeros(config.target_vocabulary_size, np.float32)) if has_bias else None

    @property
    def projection(self) -> Float[Array, "vocabulary model_dim"]:
        """The output layer, which is the target embedding."""
        return self.embedding.table[...]

    def __call__(self, batch: Batch, context: ForwardContext) -> HiddenStates:
        """Run packed rows, in which a sentence attends only to itself and to its own source."""
        source_length = batch.source.shape[1]
        batch = _pad_source(batch, -source_length % context.compute.kernels.key_alignment)
        encoded = self.encode(batch.source, batch.source_positions, batch.source_segments, context)
        memory = self.decoder.project_memory(encoded.hidden, context.compute)
        decoded = self.decode(batch, memory, context.skip_streams(self.encoder.stream_count))
        return HiddenStates([states[:, :source_length] for states in encoded.layer_states], decoded.layer_states)

    def encode(
        self,
        tokens: Int[Array, "rows length"],
        positions: Int[Array, "rows length"],
        segments: Int[Array, "rows length"],
        context: ForwardContext,
    ) -> StackOutput:
        embedded = (self.source_embedding or self.embedding)(tokens, positions, tokens.shape[1])
        return self.encoder(embedded, create_self_mask(segments, causal=False), context)

    def decode(self, batch: Batch, memory: list[KVCache], context: ForwardContext) -> StackOutput:
        segments = batch.target_segments
        embedded = self.embedding(batch.inputs, batch.target_positions, segments.shape[1])
        source_mask = create_segment_mask(segments, batch.source_segments)
        self_mask = create_self_mask(segments, causal=self.is_causal)
        return self.decoder(embedded, self_mask, context, Memory(memory, source_mask))


def _pad_source(batch: Batch, padding: int) -> Batch:
    def pad_columns(x: Array) -> Array:
        return jnp.pad(x, ((0, 0), (0, padding)))

    return batch._replace(
        source=pad_columns(batch.source),
        source_segments=pad_columns(batch.source_segments),
        source_positions=pad_columns(batch.source_positions),
    )
