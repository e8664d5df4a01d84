"""The host side of beam search: it chooses the compiled shapes, and turns their results into n-best lists."""

import dataclasses
import itertools
import math
import sys
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ensemble_kd_jax.config.decoding import DecodeConfig
from ensemble_kd_jax.data.vocabulary import PAD_ID
from ensemble_kd_jax.decode.beam_loop import SearchResults, run_search
from ensemble_kd_jax.decode.beam_state import SearchShape, SourceBatch
from ensemble_kd_jax.decode.candidates import NEG_INF, TokenConstraints
from ensemble_kd_jax.decode.hypothesis import Hypothesis, NBestLists, Source
from ensemble_kd_jax.errors import is_out_of_memory
from ensemble_kd_jax.models.ensemble import Ensemble
from ensemble_kd_jax.runtime.backend import Backend, iterate_results, replicate_lazily
from ensemble_kd_jax.runtime.compilation import ExportedFunction, JitFunction
from ensemble_kd_jax.runtime.tuning import ComputeConfig

SMALL_INPUT_SIZE = 32  # So few sentences take a small search, which most inputs share and is usually compiled already.
_exported_search = ExportedFunction(SearchResults, run_search)
_jitted_search = JitFunction(run_search, static_argnums=0)


class BeamSearch:
    def __init__(
        self, ensemble: Ensemble, decode_config: DecodeConfig, compute: ComputeConfig, backend: Backend, nbest_size: int
    ) -> None:
        self._ensemble = ensemble
        self._config = decode_config
        self._backend = backend
        self._nbest_size = nbest_size
        self._initial_doublings = 0  # Of the cache size.
        self._adapts_cache_size = compute.tuning.adapts_cache_size
        self._planner = SearchPlanner(ensemble, decode_config, compute, backend)
        self._search = _exported_search if compute.tuning.exports_searches else _jitted_search
        constraints = TokenConstraints.from_masks(
            ensemble.vocabularies.target.is_banned, ensemble.vocabularies.target.is_blank
        )
        self._get_arguments = replicate_lazily((ensemble.stack_members(compute.precision), constraints))

    def __call__(self, sources: list[Source], on_progress: Callable[[int], None]) -> NBestLists:
        """Search distinct `sources`. `on_progress` is called with the number that are done."""
        nbest_lists: NBestLists = {}
        # Each attempt doubles the cache, for the sentences that overflowed the previous one's.
        for attempt, doublings in enumerate(itertools.count(self._initial_doublings)):
            if not (remaining := [source for source in sources if source not in nbest_lists]):
                break
            if self._adapts_cache_size and len(remaining) > max(SMALL_INPUT_SIZE, len(sources) / 2):
                self._initial_doublings = doublings
            on_progress(len(nbest_lists))
            for part in self._run_queues(remaining, doublings, attempt, lambda: on_progress(len(nbest_lists))):
                nbest_lists.update(part)
        return nbest_lists

    def _run_queues(
        self, sources: list[Source], cache_doublings: int, attempt: int, on_poll: Callable[[], None]
    ) -> Iterator[NBestLists]:
        """Yield the result of each queue. If one does not fit its device, the rest get half as many slots."""
        queues = deque(self._planner.plan_queues(sources, cache_doublings, is_retry=attempt > 0))
        try:
            for part in iterate_results([self._backend.submit(self._search_queue, *x) for x in queues], on_poll):
                queues.popleft()
                yield part
        except Exception as error:
            if not is_out_of_memory(error) or (slot_count := queues[0][0].slot_count) == 1:
                raise
            self._planner = dataclasses.replace(self._planner, max_slots=slot_count // 2)
        if remaining := [source for _, queue in queues for source in queue]:
            yield from self._run_queues(remaining, cache_doublings, attempt, on_poll)

    def _search_queue(self, device: Any, shape: SearchShape, sources: list[Source]) -> NBestLists:
        """A sentence that overflowed its cache is left out, and one with non-finite scores has no hypotheses."""
        batch = SourceBatch.from_sources(
            sources, [self._config.get_max_output_length(len(source)) for source in sources], shape
        )
        results = self._search(shape, *self._get_arguments(device), jax.device_put(batch, device))
        tokens, sums, has_overflowed, has_nonfinite_scores = (x[: len(sources)] for x in jax.device_get(results))
        lengths = (tokens != PAD_ID).sum(-1)
        scores = sums / (lengths + 1.0) ** self._config.length_penalty
        ranking = np.argsort(-scores, kind="stable")[:, : self._nbest_size]
        is_kept = (np.take_along_axis(sums, ranking, -1) > NEG_INF / 2) & ~has_nonfinite_scores[:, None]
        sentences = np.nonzero(is_kept)[0]
        kept = sentences, ranking[is_kept]
        direction = -1 if self._ensemble.order == "r2l" else 1
        lengths = lengths[kept].tolist()
        outputs = [row[:length].tolist()[::direction] for row, length in zip(tokens[kept], lengths, strict=True)]
        texts = self._ensemble.vocabularies.target.decode(outputs)
        nbest_lists: list[list[Hypothesis]] = [[] for _ in sources]
        for index, text, total, length in zip(sentences.tolist(), texts, sums[kept].tolist(), lengths, strict=True):
            nbest_lists[index].append(Hypothesis(text.strip(), total, length + 1))
        return dict(itertools.compress(zip(sources, nbest_lists, strict=True), ~has_overflowed))


@dataclass(frozen=True)
class SearchPlanner:
    ensemble: Ensemble
    decode_config: DecodeConfig
    compute: ComputeConfig
    backend: Backend
    max_slots: int = sys.maxsize

    def plan_queues(
        self, sources: Sequence[Source], cache_doublings: int, *, is_retry: bool = False
    ) -> Iterator[tuple[SearchShape, list[Source]]]:
        """Queue sentences of similar length together, longest first, so that slots and devices finish together."""
        device_count = len(self.backend.worker_devices)
        for source_length, bucket in _bucket_by_length(sources, self.compute.tuning.bucket_cost):
            if is_retry or len(bucket) <= SMALL_INPUT_SIZE:  # A coarse length, which seldom needs another compilation.
                source_length = max(32 if is_retry else 64, 1 << (source_length - 1).bit_length())
            shape = self.choose_shape(source_length, len(bucket), cache_doublings)
            balanced_count = device_count * math.ceil(len(bucket) / shape.queue_size / device_count)
            queue_count = min(balanced_count, math.ceil(len(bucket) / max(1, shape.slot_count // 2)))
            yield from ((shape, bucket[start::queue_count]) for start in range(queue_count))

    def choose_shape(self, source_length: int, sentence_count: int, cache_doublings: int) -> SearchShape:
        beam_size = self.decode_config.beam
        target_length = self.decode_config.get_max_output_length(source_length - 1) + 1
        # Entries for one rather long translation, and for the last few subwords of each beam.
        cache_size = 8 * math.ceil((1.4 * self.ensemble.length_ratio * source_length + 6 * beam_size) / 8)
        cache_size *= 2**cache_doublings
        if 1.5 * cache_size >= beam_size * target_length:  # A cache that cannot overflow is then worth its size.
            cache_size = beam_size * target_length
            cache_size += -cache_size % self.compute.kernels.key_alignment
        slot_count = self._choose_slot_count(source_length + cache_size, sentence_count)
        return SearchShape(
            beam_size=beam_size,
            slot_count=slot_count,
            admission_size=max(1, slot_count // self.compute.tuning.admission_divisor),
            queue_size=slot_count * self._choose_queue_depth(source_length, slot_count, sentence_count),
            source_length=source_length,
            cache_size=cache_size,
            target_length=target_length,
            compute=self.compute,
        )

    @property
    def _itemsize(self) -> int:
        return jnp.dtype(self.compute.activation_dtype).itemsize

    def _choose_slot_count(self, entry_count: int, sentence_count: int) -> int:
        tuning = self.compute.tuning
        beam_size = self.decode_config.beam
        architectures = [member.architecture for member in self.ensemble.members]
        model_dim = max(architecture.width for architecture in architectures)
        slot_count = min(
            tuning.search_rows.get_size(model_dim) // beam_size, tuning.max_search_slots.get_size(model_dim)
        )
        slot_count = min(self.max_slots, max(2, slot_count))
        slot_count = min(
            [slot_count, *(slots for limit, slots in tuning.small_search_slots if sentence_count <= limit)]
        )
        cache_values = sum(2 * entry_count * x.decoder_layers * x.width for x in architectures)
        logit_values = 4 * beam_size * len(architectures) * len(self.ensemble.vocabularies.target)
        slot_count = min(slot_count, self.backend.working_bytes // (self._itemsize * (cache_values + logit_values)))
        return max(
            1, slot_count - slot_count % tuning.slot_alignment if slot_count > tuning.slot_alignment else slot_count
        )

    def _choose_queue_depth(self, source_length: int, slot_count: int, sentence_count: int) -> int:
        """Queued sentences per slot. Slots are idle only while a queue drains, so more if their encoder states fit."""
        if sentence_count <= SMALL_INPUT_SIZE:
            return math.ceil(SMALL_INPUT_SIZE / slot_count)
        model_dims = sum(member.architecture.width for member in self.ensemble.members)
        bytes_per_depth = self._itemsize * slot_count * source_length * model_dims
        return min(self.compute.tuning.max_queue_depth, max(8, self.backend.working_bytes // 16 // bytes_per_depth))


def _bucket_by_length(sources: Sequence[Source], bucket_cost: float) -> Iterator[tuple[int, list[Source]]]:
    """Group `sources` by padded length, longest first, at the least cost in positions plus `bucket_cost` a bucket."""

    def get_cost(length: int, sentence_count: int) -> float:
        if sentence_count > SMALL_INPUT_SIZE:
            return bucket_cost + length * sentence_count
        return bucket_cost / 10 + 6 * max(64, length) * sentence_count

    ordered = sorted(sources, key=len)
    counts = Counter(_round_up_length(len(source) + 1) for source in ordered)
    # For the sentences up to each length: the least cost, their count, and the buckets as (length, start, end).
    best: list[tuple[float, int, list[tuple[int, int, int]]]] = [(0, 0, [])]
    for length, end in zip(counts, itertools.accumulate(counts.values()), strict=True):
        options = [
            (cost + get_cost(length, end - start), end, [(length, start, end), *buckets])
            for cost, start, buckets in best
        ]
        best.append(min(options))
    return ((length, ordered[start:end][::-1]) for length, start, end in best[-1][2])


def _round_up_length(length: int) -> int:
    """The first of 16, 24, 32, 48, 64 and so on that is at least `length`."""
    power = max(16, 1 << (length - 1).bit_length())
    return power * 3 // 4 if 16 < length <= power * 3 // 4 else power
