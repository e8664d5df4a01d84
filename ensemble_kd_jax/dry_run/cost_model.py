"""Estimates the time and the disk space of training and decoding from a few timed steps."""

import dataclasses
import functools
import math
import statistics
import time
from collections.abc import Callable, Hashable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from ensemble_kd_jax.align import csls
from ensemble_kd_jax.config.decoding import DecodeConfig
from ensemble_kd_jax.config.training import TrainConfig
from ensemble_kd_jax.data import packing
from ensemble_kd_jax.data.augmentation import count_augmented_pairs
from ensemble_kd_jax.data.batching import MAX_AUGMENTED_TOKENS, BatchLoader
from ensemble_kd_jax.data.corpus import Corpus
from ensemble_kd_jax.decode.translator import Translator
from ensemble_kd_jax.dry_run.sampling import SampledRun
from ensemble_kd_jax.models.ensemble import Ensemble
from ensemble_kd_jax.models.model import TranslationModel
from ensemble_kd_jax.objectives.base import Objective
from ensemble_kd_jax.objectives.language_model import LanguageModelObjective
from ensemble_kd_jax.objectives.translation import LossInputs, create_objective
from ensemble_kd_jax.pipeline.stage import Stage
from ensemble_kd_jax.runtime.backend import get_backend
from ensemble_kd_jax.stages.augmentation import AugmentStage
from ensemble_kd_jax.stages.data import BitextStage
from ensemble_kd_jax.stages.decoding import TranslationsStage
from ensemble_kd_jax.stages.language_model import TrainLanguageModelStage
from ensemble_kd_jax.stages.sel_corpus import SelCorpusStage
from ensemble_kd_jax.stages.training import EnsembleStage, ExternalModelStage, ModelStage, TrainStage
from ensemble_kd_jax.stages.transfer import EmbeddingMappingStage, EmbeddingTransferStage, SkipGramStage, VectorsStage
from ensemble_kd_jax.train.optimizer import TrainState
from ensemble_kd_jax.train.step import create_trainer
from ensemble_kd_jax.train.teacher_cache import MAX_CACHE_BYTES, open_batch_loader

PROBE_SECONDS = 2.0  # The duration over which training steps are timed.
MAX_PROBE_STEPS = 50
COPIED_BYTES_PER_SECOND = 5e8  # Of the weights that a validation copies, checks and converts.
DISTINCT_TARGET_FRACTION = 0.6  # Of the teachers' translations of one source.
DEFAULT_VECTOR_DIM = 300  # Assumed for external vectors.
TrainingStage = TrainStage | TrainLanguageModelStage


class StepTiming(NamedTuple):
    """Measured times. The unit is a step for training, and a source character for decoding."""

    compile_seconds: float
    unit_seconds: float
    cached_unit_seconds: float  # For a step whose teacher states are cached.


def time_call(function: Callable[[], Any]) -> float:
    """Return the seconds until the result of `function` is computed."""
    started_at = time.perf_counter()
    jax.block_until_ready(function())
    return time.perf_counter() - started_at


def time_training(
    objective: Objective, loss_inputs: Any, train_config: TrainConfig, corpus_directory: Path
) -> StepTiming:
    """Time a few training steps. The time of a large batch is extrapolated from a smaller one."""
    backend = get_backend()
    micro_batch_tokens = backend.get_micro_batch_tokens(objective.network_config.architecture, objective.compute)
    batch_tokens = min(train_config.batch_tokens, 4 * micro_batch_tokens * len(backend.worker_devices))
    buckets = packing.load_buckets(corpus_directory)[:1]
    batches = BatchLoader(Corpus.load(corpus_directory), buckets, batch_tokens, order="l2r", seed=0)
    state = TrainState.from_weights(objective.network_config.init_params(0))
    trainer = create_trainer(objective, loss_inputs, train_config, state=state, backend=backend)
    with open_batch_loader(
        batches, objective, loss_inputs, backend, step_count=1 << 60, directory=corpus_directory
    ) as load_batch:

        def time_step(step: int) -> float:
            return time_call(lambda: trainer.run_step(load_batch(step), step + 1))

        first_seconds = time_step(0)
        durations = [time_step(1)]
        while sum(durations) < PROBE_SECONDS and len(durations) < MAX_PROBE_STEPS:
            durations.append(time_step(len(durations) + 1))
        cached_durations = durations
        if load_batch(0).frozen_states:
            cached_durations = [time_step(step) for step in range(1, 2 + len(durations) // 2)]
    scale = train_config.batch_tokens / batch_tokens
    return StepTiming(
        compile_seconds=max(0, first_seconds - durations[0]),
        unit_seconds=statistics.median(durations) * scale,
        cached_unit_seconds=statistics.median(cached_durations) * scale,
    )


def time_decoding(model: TranslationModel, decode_config: DecodeConfig, sources: list[str]) -> StepTiming:
    """Time decoding a sample of `sources`.

    An untrained model does not emit the EOS token, so the length limit is set to the corpus's mean length ratio.
    """
    backend = get_backend()
    probe_config = dataclasses.replace(decode_config, length_ratio=model.length_ratio, length_extra=2)
    model_dim = model.network_config.architecture.width
    line_count = max(40, 60_000 // model_dim // (8 if model.order == "nat" else 1)) if backend.is_cpu else 4000
    lines = sources[:: max(1, len(sources) // line_count)]
    translate_lines = functools.partial(Translator(Ensemble([model]), probe_config, backend).translate, lines)
    first_seconds = time_call(translate_lines)
    second_seconds = time_call(translate_lines)
    character_seconds = second_seconds / sum(map(len, set(lines)))
    return StepTiming(max(0, first_seconds - second_seconds), character_seconds, character_seconds)


class CostModel:
    """Estimates the costs of stages. Each distinct program is timed once, and its compilation is counted once."""

    def __init__(self, sample: SampledRun) -> None:
        self._sample = sample
        self._directory = sample.directory
        self._timings: dict[Hashable, StepTiming] = {}
        self._compiled_keys: set[Hashable] = set()

    def estimate_weight_bytes(self, stage: ModelStage | TrainLanguageModelStage) -> int:
        network_configs: list[Any]
        if isinstance(stage, ModelStage):
            network_configs = [model.network_config for model in self._list_members(stage)]
        else:
            network_configs = [stage.get_network_config(self._directory)]
        return 4 * sum(math.prod(shape) for config in network_configs for shape in config.get_param_shapes().values())

    def estimate_vector_bytes(self, stage: VectorsStage) -> int:
        vector_dim = stage.width if isinstance(stage, SkipGramStage) else DEFAULT_VECTOR_DIM
        return 4 * len(stage.vocabulary.load_vocabularies(self._directory).source) * vector_dim

    def estimate_size_ratio(self, stage: SelCorpusStage) -> float:
        """Estimate the size of a SEL corpus divided by that of its original corpus."""

        def sum_ratios(outputs: Sequence[TranslationsStage]) -> float:
            characters = sum(self._sample.estimate_characters(output.corpus, "source") for output in outputs)
            return characters / self._sample.estimate_characters(stage.corpus, "source")

        forward_ratio = DISTINCT_TARGET_FRACTION * (len(stage.translations) + sum_ratios(stage.extra))
        return (1 if stage.reference else 0) + forward_ratio + sum_ratios(stage.backward + stage.synthetic)

    def estimate_positions(self, corpus: Stage) -> float:
        """Estimate the number of target positions in a packed corpus."""
        if isinstance(corpus, SelCorpusStage):
            return self.estimate_positions(corpus.corpus) * self.estimate_size_ratio(corpus)
        lengths = Corpus.load(corpus.get_directory(self._directory)).pairs["target_length"]
        return float((lengths + 1).sum() * self._sample.get_scale(corpus))

    def estimate_augmented_tokens(self, stage: AugmentStage) -> float:
        """Estimate the number of target tokens in the pairs that `stage` makes variants of, with repetitions."""
        original = stage.corpus.corpus if isinstance(stage.corpus, SelCorpusStage) else stage.corpus
        mean_length = float(Corpus.load(original.get_directory(self._directory)).pairs["target_length"].mean()) + 1
        return mean_length * count_augmented_pairs(self.estimate_positions(stage.corpus) / mean_length)

    def estimate_cache_bytes(self, stage: TrainingStage, max_bytes: float = MAX_CACHE_BYTES) -> float:
        """Estimate the size of the teacher states that a CPU caches between epochs."""
        teachers = self._list_teachers(stage)
        if not (teachers and get_backend().has_core_workers and stage.train_config.token_dropout == 0):
            return 0
        total_dim = sum(model.network_config.architecture.width for model in teachers if model.order != "nat")
        item_bytes = 4 if get_backend().get_compute_config(stage.train_config.precision).precision == "float32" else 2
        return min(max_bytes, item_bytes * total_dim * self.estimate_positions(stage.corpus))

    def estimate_training_seconds(self, stage: TrainingStage) -> float:
        """Estimate the time of a training run that does not stop early."""
        config = stage.train_config
        compute = get_backend().get_compute_config(config.precision, rematerialize=config.rematerialize)
        validation_count = math.ceil(config.steps / config.validate_every)
        seconds = validation_count * (0.1 + self.estimate_weight_bytes(stage) / COPIED_BYTES_PER_SECOND)
        objective: Objective
        if isinstance(stage, TrainStage):
            objective = create_objective(stage.create_uninitialized_model(self._directory).network_config, compute)
            corpus_directory = stage.original.get_directory(self._directory)
            # The average of several snapshots is validated too. Scoring adds half of the decoding time.
            decode_count = validation_count + 1 if validation_count > 1 else validation_count
            characters = 1.5 * decode_count * self._sample.estimate_characters(stage.valid, "source")
            decode_config = DecodeConfig(precision=compute.precision)
            seconds += self.estimate_decoding_seconds(stage, decode_config, stage.valid, characters)
        else:
            objective = LanguageModelObjective(stage.get_network_config(self._directory), compute)
            corpus_directory = stage.corpus.get_directory(self._directory)

        teachers = self._list_teachers(stage)
        key = (objective, config.batch_tokens, tuple(model.network_config for model in teachers))
        if key not in self._timings:
            loss_inputs: Any = LossInputs.from_config(config) if isinstance(stage, TrainStage) else 0.1
            if teachers:
                ensemble = Ensemble([_initialize_model(teachers[0])] * len(teachers))
                loss_inputs = loss_inputs._replace(teachers=ensemble.stack_members(compute.precision))
            self._timings[key] = time_training(objective, loss_inputs, config, corpus_directory)
        timing = self._timings[key]

        # Teacher states are computed in the first epoch, and in later epochs for the rows that the cache cannot hold.
        steps_after_first_epoch = max(0, config.steps - self.estimate_positions(stage.corpus) / config.batch_tokens)
        cached_fraction = min(1, MAX_CACHE_BYTES / max(1, self.estimate_cache_bytes(stage, math.inf)))
        if isinstance(stage, TrainStage) and stage.original.augmentation:  # Augmented rows are not cached.
            cached_fraction *= 1 - min(stage.original.augmentation.fraction, MAX_AUGMENTED_TOKENS / config.batch_tokens)
        cached_steps = steps_after_first_epoch * cached_fraction
        seconds += (config.steps - cached_steps) * timing.unit_seconds + cached_steps * timing.cached_unit_seconds
        return seconds + self._count_compilation((key, stage.corpus.key), timing.compile_seconds)

    def estimate_decoding_seconds(
        self, system: ModelStage, decode_config: DecodeConfig, bitext: BitextStage, character_count: float
    ) -> float:
        """Estimate the time to translate `character_count` characters of text like the sources of `bitext`.

        An ensemble takes the sum of its members' times.
        """
        members = self._list_members(system)
        compute = get_backend().get_compute_config(decode_config.precision, for_search=True)
        device_count = len(get_backend().devices)
        seconds = 0.0
        for model in members:
            key = (model.network_config, decode_config.beam, decode_config.passes, compute, device_count)
            if key not in self._timings:
                sources = list(bitext.read_lines(self._directory, "source"))
                self._timings[key] = time_decoding(_initialize_model(model), decode_config, sources)
            timing = self._timings[key]
            seconds += character_count * timing.unit_seconds
            # Real text has more length buckets than the sample, and each is compiled.
            seconds += self._count_compilation((key, len(members)), 2 * timing.compile_seconds)
        return seconds

    def estimate_mapping_seconds(self, stage: EmbeddingMappingStage) -> float:
        """Estimate the time of a mapping, which CSLS dominates. Its phases run twice."""
        config = stage.align_config
        model_dim = self._list_members(stage.parent)[0].network_config.architecture.width
        word_count = min(config.words, len(stage.vocabulary.load_vocabularies(self._directory).source))
        vectors = np.random.default_rng(0).standard_normal((word_count, model_dim), np.float32)
        find_pairs = functools.partial(csls.find_mutual_pairs, vectors, vectors, config.neighbourhood)
        first_seconds = time_call(find_pairs)
        second_seconds = time_call(find_pairs)
        return 4 * first_seconds + 2 * (config.refinements + config.steps / 10) * second_seconds

    def _list_members(self, system: ModelStage) -> list[TranslationModel]:
        """Return the models of `system`. Those that are not trained yet have no weights."""
        match system:
            case EnsembleStage():
                return [model for member in system.members for model in self._list_members(member)]
            case EmbeddingTransferStage():
                return self._list_members(system.parent)
            case ExternalModelStage():
                return list(system.ensemble.members)
        assert isinstance(system, TrainStage)
        return [system.create_uninitialized_model(self._directory)]

    def _list_teachers(self, stage: TrainingStage) -> list[TranslationModel]:
        return self._list_members(stage.teacher) if isinstance(stage, TrainStage) and stage.teacher else []

    def _count_compilation(self, key: Hashable, seconds: float) -> float:
        """Return `seconds` on the first call with `key`, and 0 afterwards."""
        if key in self._compiled_keys:
            return 0
        self._compiled_keys.add(key)
        return seconds


def _initialize_model(model: TranslationModel) -> TranslationModel:
    return model.replace_weights(model.network_config.init_params(0))
