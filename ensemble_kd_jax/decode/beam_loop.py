"""Beam search over a queue of sentences, as one compiled loop.

A fixed number of slots each search one sentence, and a slot whose sentence is done takes the next from the queue.
A slot's beams share one pool of cache entries. A mask says which entries are each beam's ancestors, so the cache
is never reordered, and an entry that no beam descends from is free again. The cache can therefore be little longer
than one translation; a sentence that fills it is reported, to be searched again with a larger one.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float, Int

from ensemble_kd_jax.data.vocabulary import PAD_ID
from ensemble_kd_jax.decode.beam_state import (
    BeamState,
    GroupCaches,
    SearchShape,
    SourceBatch,
    allocate_cache_entries,
    create_caches,
    encode_sources,
    fill_free_slots,
)
from ensemble_kd_jax.decode.candidates import (
    NEG_INF,
    Distribution,
    TokenConstraints,
    predict_distribution,
    rank_finished_hypotheses,
    select_top_candidates,
)
from ensemble_kd_jax.models.ensemble import StackedModels
from ensemble_kd_jax.nn.context import ForwardContext
from ensemble_kd_jax.runtime.kernels import KVCache


class SearchResults(NamedTuple):
    """Each sentence's finished hypotheses in the order that they ended, padded, and without EOS tokens."""

    tokens: Int[Array, "queue beam target_length"]
    log_probabilities: Float[Array, "queue beam"]
    has_overflowed: Bool[Array, " queue"]  # It ran out of cache entries.
    has_nonfinite_scores: Bool[Array, " queue"]


class _LoopState(NamedTuple):
    next_sentence: Int[Array, ""]
    beams: BeamState
    memories: GroupCaches  # Of cross-attention.
    caches: GroupCaches  # Of self-attention.
    results: SearchResults


def run_search(
    shape: SearchShape, groups: tuple[StackedModels, ...], constraints: TokenConstraints, sources: SourceBatch
) -> SearchResults:
    """Search every sentence of `sources` with the ensemble of `groups`."""

    def has_queued_sentences(state: _LoopState) -> Array:
        return state.next_sentence < sources.sentence_count

    def can_admit(state: _LoopState) -> Array:
        return has_queued_sentences(state) & ((~state.beams.is_active).sum() >= shape.admission_size)

    def admit_sentences(state: _LoopState) -> _LoopState:
        beams, memories = fill_free_slots(
            shape,
            groups,
            sources,
            encoded=encoded,
            first_sentence=state.next_sentence,
            beams=state.beams,
            memories=state.memories,
        )
        return state._replace(next_sentence=state.next_sentence + shape.admission_size, beams=beams, memories=memories)

    def run_iteration(state: _LoopState) -> _LoopState:
        return _run_step(shape, groups, constraints, sources, lax.while_loop(can_admit, admit_sentences, state))

    encoded = [encode_sources(shape, group, sources) for group in groups]
    hypotheses = shape.queue_size, shape.beam_size
    flags = jnp.zeros(shape.queue_size, bool)
    state = _LoopState(
        next_sentence=jnp.int32(0),
        beams=BeamState.from_sentences(
            shape, jnp.zeros(shape.slot_count, jnp.int32), jnp.zeros(shape.slot_count, bool)
        ),
        memories=create_caches(shape, groups, shape.source_length),
        caches=create_caches(shape, groups, shape.cache_size),
        results=SearchResults(
            jnp.full((*hypotheses, shape.target_length), PAD_ID), jnp.full(hypotheses, NEG_INF), flags, flags
        ),
    )
    state = lax.while_loop(
        lambda state: has_queued_sentences(state) | state.beams.is_active.any(), run_iteration, state
    )
    return state.results


def _run_step(
    shape: SearchShape,
    groups: tuple[StackedModels, ...],
    constraints: TokenConstraints,
    sources: SourceBatch,
    state: _LoopState,
) -> _LoopState:
    """Extend every beam by one subword."""
    beams = state.beams
    results = state.results
    entries, has_entries = allocate_cache_entries(beams)
    beams = beams._replace(ancestors=beams.ancestors | (entries[..., None] == jnp.arange(shape.cache_size)))
    distribution, caches = _run_decoder(shape, groups, sources, state._replace(beams=beams), entries)

    # A translation may begin with one blank subword but not two, and ends only after some text.
    needs_text = ~beams.has_text & (beams.position > 0)[:, None]
    best = select_top_candidates(distribution, beams.scores, needs_text, constraints)
    is_at_limit = beams.position >= sources.max_output_lengths[beams.sentence]
    is_ending, eos_ranks = rank_finished_hypotheses(
        jnp.where(beams.has_text & beams.is_active[:, None], best.eos_scores, NEG_INF),
        jnp.where(is_at_limit[:, None], NEG_INF, best.scores),
    )
    is_finite = jnp.isfinite(best.eos_scores).all(-1)

    # mode="drop" discards out-of-bounds indices: inactive slots, and finished hypotheses beyond the first beam_size.
    rows = jnp.where(beams.is_active, beams.sentence, shape.queue_size)
    indices = rows[:, None], jnp.where(is_ending, beams.finished_count[:, None] + eos_ranks, shape.beam_size)
    results = SearchResults(
        results.tokens.at[indices].set(beams.tokens, mode="drop"),
        results.log_probabilities.at[indices].set(best.eos_scores, mode="drop"),
        results.has_overflowed.at[rows].set(~has_entries, mode="drop"),
        results.has_nonfinite_scores.at[rows].set(~is_finite, mode="drop"),
    )

    finished_count = beams.finished_count + is_ending.sum(-1)
    is_active = beams.is_active & (finished_count < shape.beam_size) & has_entries & ~is_at_limit & is_finite
    is_current = jnp.arange(shape.target_length) == beams.position[:, None, None]
    beams = BeamState(
        sentence=beams.sentence,
        position=jnp.where(is_active, beams.position + 1, 0),
        is_active=is_active,
        finished_count=finished_count,
        scores=best.scores,
        last_tokens=best.tokens,
        has_text=_gather_beams(beams.has_text, best.parents) | ~constraints.is_blank.ravel()[best.tokens],
        tokens=jnp.where(is_current, best.tokens[..., None], _gather_beams(beams.tokens, best.parents)),
        ancestors=_gather_beams(beams.ancestors, best.parents),
    )
    return state._replace(beams=beams, caches=caches, results=results)


def _gather_beams(x: Array, parents: Int[Array, "slots beam"]) -> Array:
    return jnp.take_along_axis(x, parents.reshape(parents.shape + (1,) * (x.ndim - 2)), 1, mode="promise_in_bounds")


def _run_decoder(
    shape: SearchShape,
    groups: tuple[StackedModels, ...],
    sources: SourceBatch,
    state: _LoopState,
    entries: Int[Array, "slots beam"],
) -> tuple[Distribution, GroupCaches]:
    """Return the ensemble's distribution, and the caches with this step's keys and values at `entries`."""
    from ensemble_kd_jax.nn.transformer import DecoderCache, Memory, Transformer  # Only tracing needs Flax.

    beams = state.beams
    source_mask = jnp.arange(shape.source_length) < sources.lengths[beams.sentence][:, None, None]

    def run_member(network: Transformer, memory: list[KVCache], cache: list[KVCache]) -> tuple[Array, list[KVCache]]:
        embedded = network.embedding(beams.last_tokens, beams.position[:, None], shape.target_length)
        context = ForwardContext(shape.compute)
        output = network.decoder(
            embedded, beams.ancestors, context, Memory(memory, source_mask), DecoderCache(cache, entries)
        )
        return lax.collapse(output.hidden, 0, 2), output.key_values

    inputs = zip(groups, state.memories, state.caches, strict=True)
    hidden, caches = zip(
        *(group.map_members(run_member, memory, cache) for group, memory, cache in inputs), strict=True
    )
    return predict_distribution(groups, hidden, shape.compute), list(caches)
