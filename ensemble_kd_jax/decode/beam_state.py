"""The state of a beam search: its queue of sources, the slots that search them, and their caches."""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Bool, Float, Int

from ensemble_kd_jax.data.batching import expand_runs
from ensemble_kd_jax.data.vocabulary import BOS_ID, EOS_ID, PAD_ID
from ensemble_kd_jax.decode.candidates import NEG_INF
from ensemble_kd_jax.models.ensemble import StackedModels
from ensemble_kd_jax.nn.context import ForwardContext
from ensemble_kd_jax.runtime.kernels import KVCache
from ensemble_kd_jax.runtime.tuning import ComputeConfig

if TYPE_CHECKING:
    from ensemble_kd_jax.nn.transformer import Transformer

Encoded = Float[Array, "members positions model_dim"]
GroupCaches = list[list[KVCache]]  # By group and layer, with leading axes of members and slots.


@dataclass(frozen=True)
class SearchShape:
    """All that a search is compiled for, besides its models."""

    beam_size: int
    slot_count: int  # Sentences in one step.
    admission_size: int  # Sentences that enter at once, when as many slots are free.
    queue_size: int  # Sentences in one call.
    source_length: int  # The maximum, with the EOS token.
    cache_size: int  # Entries that the beams of one slot share.
    target_length: int  # The maximum, with the EOS token.
    compute: ComputeConfig

    @property
    def encoder_rows(self) -> int:
        """Rows in one pass of the encoder: many more than an admission, to repay reading its weights."""
        max_rows = min(self.slot_count, 10 * self.admission_size)
        return next(rows for rows in range(max_rows, 0, -1) if self.queue_size % rows == 0)


class SourceBatch(NamedTuple):
    """The queue of one call of the search. Sentences share rows, so that the encoder sees little padding."""

    tokens: Int[Array, "queue source_length"]
    positions: Int[Array, "queue source_length"]  # In each token's sentence; 0 for padding.
    starts: Int[Array, " queue"]  # Of each sentence in the flattened rows.
    lengths: Int[Array, " queue"]  # With the EOS token.
    max_output_lengths: Int[Array, " queue"]  # Without the EOS token.
    sentence_count: Int[Array, ""]

    @classmethod
    def from_sources(
        cls, sources: Sequence[Sequence[int]], max_output_lengths: Sequence[int], shape: SearchShape
    ) -> "SourceBatch":
        """`sources` are sorted longest first. Each row takes the longest that remains, and then the shortest ones."""
        row_length = shape.source_length
        lengths = [len(source) + 1 for source in sources]
        starts = [0] * len(sources)
        longest = 0
        shortest = len(sources) - 1
        while longest <= shortest:
            starts[longest] = longest * row_length
            filled = lengths[longest]
            while longest < shortest and filled + lengths[shortest] <= row_length:
                starts[shortest] = longest * row_length + filled
                filled += lengths[shortest]
                shortest -= 1
            longest += 1
        sentences, positions = expand_runs(np.array(lengths))
        tokens = np.fromiter(itertools.chain.from_iterable((*source, EOS_ID) for source in sources), np.int32)
        rows = np.full((2, shape.queue_size * row_length), PAD_ID, np.int32)
        rows[:, np.array(starts)[sentences] + positions] = tokens, positions
        columns = np.zeros((3, shape.queue_size), np.int32)
        columns[:, : len(sources)] = starts, lengths, max_output_lengths
        arrays: list[Any] = [*rows.reshape(2, -1, row_length), *columns, np.int32(len(sources))]
        return cls(*arrays)


def encode_sources(shape: SearchShape, group: StackedModels, sources: SourceBatch) -> Encoded:
    """The encoder's states for the flattened rows of `sources`. Rows after the last sentence are skipped."""
    row_count = shape.encoder_rows
    position_count = row_count * shape.source_length

    def encode_rows(index: Array, network: "Transformer") -> Array:
        tokens = lax.dynamic_slice_in_dim(sources.tokens, index * row_count, row_count)
        positions = lax.dynamic_slice_in_dim(sources.positions, index * row_count, row_count)
        segments = jnp.arange(shape.source_length) - positions  # Each sentence's first column.
        return lax.collapse(network.encode(tokens, positions, segments, ForwardContext(shape.compute)).hidden, 0, 2)

    def add_rows(index: Array, encoded: Array) -> Array:
        states = group.map_members(functools.partial(encode_rows, index))
        return lax.dynamic_update_slice_in_dim(encoded, states, index * position_count, 1)

    model_dim = group.network_config.architecture.width
    empty = jnp.zeros((len(group), sources.tokens.size, model_dim), shape.compute.activation_dtype)
    encoded: Encoded = lax.fori_loop(0, sources.starts.max() // position_count + 1, add_rows, empty)
    return encoded


class BeamState(NamedTuple):
    """The live hypotheses of the sentence in each slot."""

    sentence: Int[Array, " slots"]  # Its index in the queue.
    position: Int[Array, " slots"]
    is_active: Bool[Array, " slots"]
    finished_count: Int[Array, " slots"]
    scores: Float[Array, "slots beam"]
    last_tokens: Int[Array, "slots beam"]
    has_text: Bool[Array, "slots beam"]  # The hypothesis is more than whitespace.
    tokens: Int[Array, "slots beam target_length"]
    ancestors: Bool[Array, "slots beam cache_size"]  # The cache entries of the hypothesis's own tokens.

    @classmethod
    def from_sentences(cls, shape: SearchShape, sentences: Array, is_active: Array) -> "BeamState":
        """The state before the first step, in which only the first beam is live."""
        beams = len(sentences), shape.beam_size
        return cls(
            sentence=sentences,
            position=jnp.zeros_like(sentences),
            is_active=is_active,
            finished_count=jnp.zeros_like(sentences),
            scores=jnp.broadcast_to(jnp.where(jnp.arange(shape.beam_size) == 0, jnp.float32(0), NEG_INF), beams),
            last_tokens=jnp.full(beams, BOS_ID, jnp.int32),
            has_text=jnp.zeros(beams, bool),
            tokens=jnp.full((*beams, shape.target_length), PAD_ID, jnp.int32),
            ancestors=jnp.zeros((*beams, shape.cache_size), bool),
        )


def create_caches(shape: SearchShape, groups: Sequence[StackedModels], entry_count: int) -> GroupCaches:
    def create_group_caches(group: StackedModels) -> list[KVCache]:
        architecture = group.network_config.architecture
        heads = architecture.heads, architecture.width // architecture.heads
        zeros = jnp.zeros((len(group), shape.slot_count, entry_count, *heads), shape.compute.activation_dtype)
        return [jax.vmap(shape.compute.kernels.arrange_cache)(zeros, zeros)] * architecture.decoder_layers

    return list(map(create_group_caches, groups))


def find_true_indices(mask: Array, count: int) -> Array:
    """The indices of the first `count` true values on the last axis, followed by false ones if there are too few."""
    size = mask.shape[-1]
    return lax.top_k(jnp.where(mask, size, 0) - jnp.arange(size, dtype=jnp.float32), count)[1]


def allocate_cache_entries(beams: BeamState) -> tuple[Int[Array, "slots beam"], Bool[Array, " slots"]]:
    """Return an entry for each beam that no live hypothesis descends from, and whether the slot has that many."""
    beam_size = beams.scores.shape[1]
    is_live = beams.is_active[:, None] & (beams.scores > NEG_INF / 2)
    is_free = ~(beams.ancestors & is_live[..., None]).any(1)
    return find_true_indices(is_free, beam_size), is_free.sum(-1) >= beam_size


def fill_free_slots(
    shape: SearchShape,
    groups: Sequence[StackedModels],
    sources: SourceBatch,
    *,
    encoded: Sequence[Encoded],
    first_sentence: Array,
    beams: BeamState,
    memories: GroupCaches,
) -> tuple[BeamState, GroupCaches]:
    """Start `shape.admission_size` sentences of the queue, from `first_sentence` on, in free slots."""
    sentences = first_sentence + jnp.arange(shape.admission_size)
    free_slots = find_true_indices(~beams.is_active, shape.admission_size)
    # A position after a sentence's end, which attention masks, repeats its first one.
    positions = jnp.arange(shape.source_length)
    indices = sources.starts[sentences][:, None] + jnp.where(
        positions < sources.lengths[sentences][:, None], positions, 0
    )

    def write_memory(network: "Transformer", states: Array, memory: list[KVCache]) -> list[KVCache]:
        projected = network.decoder.project_memory(states[indices], shape.compute)
        return list(
            jax.tree.map(lambda old, new: shape.compute.kernels.write_rows(old, free_slots, new), memory, projected)
        )

    new_beams = BeamState.from_sentences(shape, sentences, sentences < sources.sentence_count)
    return (
        jax.tree.map(lambda old, new: old.at[free_slots].set(new, unique_indices=True), beams, new_beams),
        [group.map_members(write_memory, *arrays) for group, *arrays in zip(groups, encoded, memories, strict=True)],
    )
