"""Mask-Predict's search: a few likely lengths for each source, each filled in and revised in a number of passes."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ensemble_kd_jax.config.decoding import DecodeConfig
from ensemble_kd_jax.data.batching import Batch
from ensemble_kd_jax.data.corpus import Corpus
from ensemble_kd_jax.data.vocabulary import EOS_ID, MASK_ID
from ensemble_kd_jax.decode.candidates import BLOCK_SIZE, NEG_INF, predict_distribution, split_blocks
from ensemble_kd_jax.decode.hypothesis import Hypothesis, NBestLists, Source
from ensemble_kd_jax.decode.scoring import map_batches
from ensemble_kd_jax.models.ensemble import Ensemble, StackedModels
from ensemble_kd_jax.nn.context import ForwardContext
from ensemble_kd_jax.nn.mask_predict import LENGTH_OFFSETS, MaskPredictTransformer, compute_ranks, create_slot_mask
from ensemble_kd_jax.runtime.backend import Backend, replicate_lazily
from ensemble_kd_jax.runtime.compilation import JitFunction
from ensemble_kd_jax.runtime.tuning import ComputeConfig

PLACEHOLDER_ID = EOS_ID + 1  # Any ordinary subword would do: the first pass masks all slots.
CHUNK_COUNT = 8  # Only masked slots are projected onto the vocabulary, this fraction (1 / n) of a batch at a time.


class MaskPredictSearch:
    def __init__(
        self, ensemble: Ensemble, decode_config: DecodeConfig, compute: ComputeConfig, backend: Backend, nbest_size: int
    ) -> None:
        self._config = decode_config
        self._compute = compute
        self._backend = backend
        self._nbest_size = nbest_size
        self._vocabulary = ensemble.vocabularies.target
        groups = ensemble.stack_members(compute.precision)
        self._get_arguments = replicate_lazily((groups, self._vocabulary.is_banned, self._vocabulary.is_blank))

    def __call__(self, sources: list[Source], on_progress: Callable[[int], None]) -> NBestLists:
        """Search distinct `sources`. `on_progress` is called with about the number that are done."""

        def fill_batch(device: Any, batch: Batch) -> tuple[Array, Array]:
            return fill_slots(self._compute, self._config.passes, *self._get_arguments(device), batch)

        def report_progress() -> None:
            on_progress(done_count * len(sources) // len(candidates))

        on_progress(0)
        candidates = self._predict_lengths(sources, lambda: on_progress(0))
        corpus = Corpus.from_sentences(
            [source for source, _ in candidates], [[PLACEHOLDER_ID] * length for _, length in candidates]
        )
        nbest_lists: NBestLists = {source: [] for source in sources}
        done_count = 0
        parts = map_batches(fill_batch, corpus, "nat", self._backend, on_poll=report_progress)
        for pairs, starts, (tokens, scores) in parts:
            texts = self._vocabulary.decode([ids[:-1].tolist() for ids in np.split(tokens[:, 0], starts[1:])])
            for pair, text, total in zip(pairs, texts, np.add.reduceat(scores[:, 0], starts).tolist(), strict=True):
                source, length = candidates[pair]
                if np.isfinite(total):
                    nbest_lists[source].append(Hypothesis(text.strip(), total, length))
            done_count += len(pairs)
        return {
            source: sorted(hypotheses, key=lambda x: (-x.compute_score(1), x.length))[: self._nbest_size]
            for source, hypotheses in nbest_lists.items()
        }

    def _predict_lengths(self, sources: list[Source], on_poll: Callable[[], None]) -> list[tuple[Source, int]]:
        """Pair each source with each of its most likely lengths, from 1 to its limit."""

        def predict_batch(device: Any, batch: Batch) -> Array:
            return _predict_length_offsets(self._compute, self._get_arguments(device)[0], batch)

        candidates = []
        corpus = Corpus.from_sentences(sources, [()] * len(sources))
        for pairs, _, all_probabilities in map_batches(predict_batch, corpus, "nat", self._backend, on_poll=on_poll):
            for pair, probabilities in zip(pairs, all_probabilities, strict=True):
                source = sources[pair]
                max_length = self._config.get_max_output_length(len(source))
                lengths = len(source) + LENGTH_OFFSETS[np.argsort(-probabilities, kind="stable")]
                allowed = lengths[(lengths > 0) & (lengths <= max_length)][: self._config.beam].tolist()
                candidates += [(source, length) for length in allowed or [max_length]]
        return candidates


def _encode_batch(network: MaskPredictTransformer, batch: Batch, compute: ComputeConfig) -> Array:
    return network.encode(batch.source, batch.source_positions, batch.source_segments, ForwardContext(compute)).hidden


@functools.partial(JitFunction, static_argnums=0)
def _predict_length_offsets(compute: ComputeConfig, groups: tuple[StackedModels, ...], batch: Batch) -> Array:
    def predict_with_member(network: MaskPredictTransformer, mixture_weight: Array) -> Array:
        logits = network.compute_length_logits(_encode_batch(network, batch, compute), batch, compute)
        return jax.nn.softmax(logits) * mixture_weight

    return jnp.concatenate([group.map_members(predict_with_member, group.mixture_weights) for group in groups]).sum(0)


@functools.partial(JitFunction, static_argnums=0)
def fill_slots(
    compute: ComputeConfig,
    pass_count: int,
    groups: tuple[StackedModels, ...],
    is_banned: Array,
    is_blank: Array,
    batch: Batch,
) -> tuple[Array, Array]:
    """Each slot's subword and its log-probability. Pass t of T masks the 1 - t / T least probable, at least one."""
    slot_mask = create_slot_mask(batch)
    is_slot = batch.labels > EOS_ID
    lengths = slot_mask.sum(-1)
    position_count = batch.labels.size
    chunk_size = position_count // CHUNK_COUNT
    is_last = (batch.target_positions == lengths - 1).ravel()  # It may not be blank, so no translation is empty.

    def project_memory(network: MaskPredictTransformer) -> Any:
        return network.decoder.project_memory(_encode_batch(network, batch, compute), compute)

    memories = [group.map_members(project_memory) for group in groups]

    def run_pass(pass_index: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        tokens, scores = (x.reshape(is_slot.shape) for x in state)
        mask_counts = jnp.maximum(1, lengths * (pass_count - pass_index) // pass_count)
        is_masked = is_slot & (compute_ranks(scores, slot_mask) < mask_counts)
        masked_batch = batch._replace(inputs=jnp.where(is_masked, MASK_ID, tokens))

        def run_decoder(network: MaskPredictTransformer, memory: Any) -> Array:
            return lax.collapse(network.decode(masked_batch, memory, ForwardContext(compute)).hidden, 0, 2)

        hidden = [group.map_members(run_decoder, memory) for group, memory in zip(groups, memories, strict=True)]
        chunks = jnp.flatnonzero(is_masked, size=position_count, fill_value=position_count).reshape(CHUNK_COUNT, -1)

        def predict_chunk(chunk_index: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
            indices = chunks[chunk_index]
            clamped = jnp.minimum(indices, position_count - 1)
            distribution = predict_distribution(groups, [states[:, clamped] for states in hidden], compute)
            is_excluded = is_banned | (is_blank & is_last[clamped, None])
            best_tokens, values = _find_argmax(jnp.where(is_excluded, NEG_INF, distribution.values))
            best_scores = distribution.to_logits(values) - distribution.log_normalizers
            return state[0].at[indices].set(best_tokens, mode="drop"), state[1].at[indices].set(
                best_scores, mode="drop"
            )

        revised: tuple[Array, Array] = lax.fori_loop(0, -(-is_masked.sum() // chunk_size), predict_chunk, state)
        return revised

    initial = batch.labels.ravel(), jnp.zeros(position_count)
    result: tuple[Array, Array] = lax.fori_loop(0, pass_count, run_pass, initial)
    return result


def _find_argmax(values: Array) -> tuple[Array, Array]:
    """Return each row's argmax and maximum. It works in blocks, since a CPU's argmax is far slower than its max."""
    blocks = split_blocks(values)
    block_indices = blocks.max(-1).argmax(-1)
    best_blocks = blocks[jnp.arange(len(values)), block_indices]
    return block_indices * BLOCK_SIZE + best_blocks.argmax(-1), best_blocks.max(-1)
