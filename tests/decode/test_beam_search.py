"""Beam search against the NumPy oracle, and the planning of its shapes."""

import contextlib
import copy
import dataclasses
import itertools

import jax
import numpy as np
import pytest
import reference
from helpers import SHALLOW, SHORT_SEARCH, SMALL, create_backend

from ensemble_kd_jax.config.decoding import DecodeConfig
from ensemble_kd_jax.data.vocabulary import PAD_ID
from ensemble_kd_jax.decode.beam_loop import run_search
from ensemble_kd_jax.decode.beam_search import BeamSearch, SearchPlanner
from ensemble_kd_jax.decode.beam_state import SearchShape, SourceBatch
from ensemble_kd_jax.decode.candidates import NEG_INF, TokenConstraints
from ensemble_kd_jax.decode.translator import Translator
from ensemble_kd_jax.models.ensemble import Ensemble
from ensemble_kd_jax.runtime.backend import get_backend
from ensemble_kd_jax.runtime.compilation import JitFunction
from ensemble_kd_jax.runtime.tuning import TUNINGS

on_every_backend = pytest.mark.parametrize("backend", list(TUNINGS), indirect=True)
_oracle_results = {}
search_directly = JitFunction(run_search, static_argnums=0)


@pytest.fixture
def planned_shapes(monkeypatch):
    """The shape and the sentence count of each queue that is planned during the test."""
    plan_queues = SearchPlanner.plan_queues
    shapes = []

    def record_shapes(*arguments, **options):
        for shape, sources in plan_queues(*arguments, **options):
            shapes.append((shape, len(sources)))
            yield shape, sources

    monkeypatch.setattr(SearchPlanner, "plan_queues", record_shapes)
    return shapes


def assert_equals_oracle(translator, lines):
    """Return the number of `lines` with a hypothesis that ended before the length limit."""
    ensemble = translator.ensemble
    config = translator.decode_config
    direction = -1 if ensemble.order == "r2l" else 1
    early_end_count = 0
    for line, hypotheses in zip(lines, translator.generate_nbest(lines), strict=True):
        (source,) = ensemble.vocabularies.source.encode([line])
        max_length = int(config.length_ratio * len(source)) + config.length_extra
        key = ensemble.compute_fingerprint(), line, config.beam, max_length
        if key not in _oracle_results:  # Each code path is compared with the same searches.
            _oracle_results[key] = reference.run_beam_search(ensemble, source, config.beam, max_length)
        expected = list(_oracle_results[key])
        expected.sort(key=lambda pair: -pair[1] / (len(pair[0]) + 1) ** config.length_penalty)
        outputs, log_probabilities = zip(*expected, strict=True)
        texts = ensemble.vocabularies.target.decode([tokens[::direction] for tokens in outputs])
        assert [hypothesis.text for hypothesis in hypotheses] == [text.strip() for text in texts]
        np.testing.assert_allclose([hypothesis.log_probability for hypothesis in hypotheses], log_probabilities, 1e-4)
        early_end_count += any(len(tokens) < max_length for tokens in outputs)
    return early_end_count


@pytest.mark.parametrize("max_slots", [0, 3])
def test_a_search_that_does_not_fit_continues_with_fewer_slots(make_model, monkeypatch, max_slots):
    def echo_sources(_search, _device, shape, sources):
        if shape.slot_count > max_slots and len(sources[0]) < 25:  # The first queue, of longer sources, succeeds.
            raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory while trying to allocate 9 bytes.")
        searched_sources.extend(sources)
        return {source: [source] for source in sources}

    searched_sources = []
    backend = create_backend("gpu")
    compute = backend.get_compute_config("float32")
    compute = dataclasses.replace(compute, tuning=dataclasses.replace(compute.tuning, bucket_cost=0))
    search = BeamSearch(Ensemble([make_model()]), SHORT_SEARCH, compute, backend, 1)
    monkeypatch.setattr(BeamSearch, "_search_queue", echo_sources)
    sources = [(token,) * length for token in range(9, 59) for length in (5, 30)]
    with contextlib.nullcontext() if max_slots else pytest.raises(jax.errors.JaxRuntimeError):
        assert search(sources, lambda _: None) == {source: [source] for source in sources}
        assert sorted(searched_sources) == sorted(sources)


@pytest.mark.parametrize(
    ("backend", "order", "beam_size", "penalty"),
    [
        *((name, "l2r", 4, 1.0) for name in TUNINGS),
        ("cpu", "r2l", 4, 0.6),
        ("gpu", "r2l", 4, 0.6),
        ("cpu", "l2r", 1, 1.0),
        ("gpu", "l2r", 1, 1.0),
    ],
    indirect=["backend"],
)
def test_a_search_with_refilled_slots_equals_the_oracle(
    make_model, source_lines, planned_shapes, backend, order, beam_size, penalty
):
    config = dataclasses.replace(SHORT_SEARCH, beam=beam_size, length_penalty=penalty)
    translator = Translator(Ensemble([make_model(order=order)]), config, backend, beam_size)
    early_end_count = assert_equals_oracle(translator, source_lines[:40])
    assert early_end_count or beam_size == 1
    # The number of a CPU's queues, and so their length, depends on its number of cores.
    assert backend.has_core_workers or any(count > shape.slot_count for shape, count in planned_shapes)


@on_every_backend
def test_an_ensemble_of_mixed_architectures_equals_the_oracle(make_model, source_lines, backend):
    members = [make_model(0, SHALLOW), make_model(1, SHALLOW)]
    members.append(make_model(2, dataclasses.replace(SMALL, width=24, norm="post")))
    assert_equals_oracle(Translator(Ensemble(members, [3, 1, 2]), SHORT_SEARCH, backend, 4), source_lines[:10])


@on_every_backend
def test_sentences_that_overflow_their_cache_are_searched_again(make_model, source_lines, backend, monkeypatch):
    choose_shape = SearchPlanner.choose_shape
    attempts = set()

    def choose_small_cache(self, source_length, sentence_count, attempt):
        attempts.add(attempt)
        shape = choose_shape(self, source_length, sentence_count, attempt)
        return shape if attempt else dataclasses.replace(shape, cache_size=14)

    monkeypatch.setattr(SearchPlanner, "choose_shape", choose_small_cache)
    assert_equals_oracle(Translator(Ensemble([make_model(0, SHALLOW)]), SHORT_SEARCH, backend, 4), source_lines[:12])
    assert attempts == {0, 1}


@pytest.mark.parametrize("overflow_count", [10, 90])
def test_an_accelerator_keeps_the_cache_size_that_most_sentences_needed(make_model, backend, overflow_count):
    """The device is replaced by a rule: the first `overflow_count` sources need a cache of more than 64 entries."""
    cache_sizes = []

    def search_queue(device, shape, sources):
        cache_sizes.append(shape.cache_size)
        return {source: [] for source in sources if source[0] >= overflow_count or shape.cache_size > 64}

    search = BeamSearch(Ensemble([make_model()]), DecodeConfig(), backend.get_compute_config("float32"), backend, 1)
    search._search_queue = search_queue
    sources = [(index,) for index in range(100)]
    assert set(search(sources, lambda _: None)) == set(sources)
    cache_sizes.clear()
    assert set(search(sources, lambda _: None)) == set(sources)
    assert (min(cache_sizes) > 64) == (overflow_count == 90 and not backend.has_core_workers)


@pytest.mark.parametrize(
    ("backend", "precision", "member_count", "tolerance"),
    [
        *((name, "float32", 1, 1e-4) for name in TUNINGS),
        ("gpu", "bfloat16", 1, 0.02),
        ("tpu", "bfloat16", 2, 0.02),
    ],
    indirect=["backend"],
)
def test_an_exhaustive_beam_finds_every_target_with_its_forced_score(
    make_model, backend, precision, member_count, tolerance
):
    ensemble = Ensemble([make_model(seed) for seed in range(member_count)])
    source = [300, 301]
    allowed_ids = [70, 200, 399]
    constraints = TokenConstraints.from_masks(~np.isin(np.arange(400), allowed_ids), np.zeros(400, bool))
    shape = SearchShape(
        beam_size=40,
        slot_count=1,
        admission_size=1,
        queue_size=1,
        source_length=8,
        cache_size=160,
        target_length=4,
        compute=backend.get_compute_config(precision),
    )
    sources = SourceBatch.from_sources([source], [3], shape)
    results = search_directly(shape, ensemble.stack_members(precision), constraints, sources)
    scores = {
        tuple(token for token in tokens if token != PAD_ID): total
        for tokens, total in zip(results.tokens[0].tolist(), results.log_probabilities[0].tolist(), strict=True)
        if total > NEG_INF / 2
    }
    targets = [target for length in (1, 2, 3) for target in itertools.product(allowed_ids, repeat=length)]
    assert scores == pytest.approx(
        {target: reference.score_pair(ensemble, source, target) for target in targets}, tolerance
    )


def test_an_ensemble_of_copies_translates_like_the_single_model(make_model, source_lines):
    single, copies = (
        Translator(Ensemble([make_model()] * count), SHORT_SEARCH, get_backend()).translate(source_lines[:8])
        for count in (1, 2)
    )
    assert single == copies


@pytest.mark.parametrize("subword", ["</s>", "▁", "<0x20>", "<0x0A>", "<0x0D>", "<pad>"])
def test_a_dominant_subword_gives_no_empty_line_or_line_break(make_model, source_lines, backend, subword):
    model = make_model()
    model.weights["decoder.norm.scale"][:] = 0
    token = model.vocabularies.target.pieces.index(subword)
    model.weights["embedding.table"][token] = 20 * model.weights["decoder.norm.bias"]
    for text in Translator(Ensemble([model]), SHORT_SEARCH, backend).translate(source_lines[:3]):
        assert text and "\n" not in text and "\r" not in text


@pytest.mark.parametrize("tuning_name", ["cpu", "gpu"])
@pytest.mark.parametrize("sentence_count", [1, 40, 3000])
def test_every_sentence_is_queued_once_in_a_shape_that_holds_it(make_model, tuning_name, sentence_count):
    backend = copy.copy(get_backend())
    backend.tuning = dataclasses.replace(TUNINGS[tuning_name], bucket_cost=2000)
    lengths = np.random.default_rng(sentence_count).gamma(2, 12, sentence_count).astype(int) + 1
    sources = [(index,) * length for index, length in enumerate(lengths)]
    planner = SearchPlanner(Ensemble([make_model()]), SHORT_SEARCH, backend.get_compute_config("float32"), backend)
    queues = list(planner.plan_queues(sources, 0))
    assert sorted(source for _, queue in queues for source in queue) == sources
    assert all(len(queue) <= shape.queue_size and max(map(len, queue)) < shape.source_length for shape, queue in queues)
    assert sum(shape.source_length * len(queue) for shape, queue in queues) < 1.5 * lengths.sum() + 128 * 40


@pytest.mark.parametrize(("member_count", "beam_size", "line_count"), [(1, 1, 1), (1, 4, 20), (3, 4, 1), (2, 5, 20)])
@pytest.mark.parametrize("precision", ["bfloat16", "int8"])
def test_low_precision_searches_compile_at_unaligned_sizes(
    make_model, source_lines, member_count, beam_size, line_count, precision
):
    architecture = dataclasses.replace(SMALL, decoder_layers=1, width=66, feedforward=130)
    ensemble = Ensemble([make_model(seed, architecture) for seed in range(member_count)])
    config = dataclasses.replace(SHORT_SEARCH, beam=beam_size, precision=precision)
    translations = Translator(ensemble, config, get_backend()).translate(source_lines[:line_count])
    assert len(translations) == line_count and all(translations)
