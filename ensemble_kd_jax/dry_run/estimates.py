"""Estimates the time and disk space of each stage from a short probe, without writing to the work directory."""

import contextlib
import dataclasses
import math
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from ensemble_kd_jax.dry_run.pretrained import TeacherTiming, time_teacher
from ensemble_kd_jax.dry_run.sampling import SampledRun
from ensemble_kd_jax.evaluation.robustness import MAX_LINE_COUNT
from ensemble_kd_jax.pipeline.scheduler import Scheduler
from ensemble_kd_jax.pipeline.stage import Stage
from ensemble_kd_jax.runtime import progress
from ensemble_kd_jax.runtime.progress import logger
from ensemble_kd_jax.stages.augmentation import AugmentStage
from ensemble_kd_jax.stages.cleaning import CleanStage
from ensemble_kd_jax.stages.data import BitextStage
from ensemble_kd_jax.stages.decoding import ExternalTranslationsStage, TranslateCorpusStage
from ensemble_kd_jax.stages.evaluation import EvaluateStage, OverlapStage, SignificanceTestStage
from ensemble_kd_jax.stages.language_model import HintsStage, LanguageModelCorpusStage, TrainLanguageModelStage
from ensemble_kd_jax.stages.prerequisites import require_datasets
from ensemble_kd_jax.stages.pretrained import PretrainedEvaluateStage, PretrainedModelStage, PretrainedTranslateStage
from ensemble_kd_jax.stages.robustness import RobustnessStage
from ensemble_kd_jax.stages.sel_corpus import SelCorpusStage
from ensemble_kd_jax.stages.synthetic_bitexts import SyntheticTranslationsStage
from ensemble_kd_jax.stages.training import ModelStage, TrainStage
from ensemble_kd_jax.stages.transfer import (
    EmbeddingMappingStage,
    ExternalVectorsStage,
    SkipGramStage,
    WordAlignmentStage,
)
from ensemble_kd_jax.stages.vocabulary import VocabularyStage

MAX_VOCABULARY_SCALE = 30  # The default size of the sample that a vocabulary is learned from, over the probe's.
MAX_CLEANING_FIT_SCALE = 2  # The size of the sample that cleaning learns from, over the probe's.
SCORED_CHARACTERS_PER_SECOND = 150_000  # By sacreBLEU.
DEGENERACY_FILTER_FACTOR = 1.4  # The time to build a SEL corpus, over the time without the filter for degenerate lines.
AUGMENTED_TOKENS_PER_SECOND = 130_000  # Target tokens, before spans are added.
AUGMENTED_BYTES_PER_TOKEN = 15
ROBUSTNESS_FACTOR = 4  # A line is translated plain, in capitals, with typos and with a span.
# The stages that need no trained model, and so can run on the sample.
_SAMPLED_STAGE_TYPES = (
    BitextStage,
    VocabularyStage,
    OverlapStage,
    WordAlignmentStage,
    LanguageModelCorpusStage,
    ExternalVectorsStage,
    ExternalTranslationsStage,
    SyntheticTranslationsStage,
)


class Estimate(NamedTuple):
    seconds: float
    bytes: float  # Of the finished stage.
    temporary_bytes: float = 0  # In addition to `bytes`, while the stage runs.
    run_fraction: float = 1  # The part of `seconds` that the stage adds to the run, in which stages overlap.


def estimate_stages(stages: Sequence[Stage], work_directory: Path, parallel: int = 0) -> dict[str, Estimate | None]:
    """Estimate the unfinished `stages`, by key. The value is None if it depends on a model that is not fetched yet."""
    pending_stages = [stage for stage in stages if not stage.is_done(work_directory)]
    if not pending_stages:
        return {}
    require_datasets(stages, work_directory)
    from ensemble_kd_jax.runtime.backend import use_devices

    logger.info("Timing a short probe on a sample of the text.")
    estimates = {}
    with tempfile.TemporaryDirectory() as temporary_directory, progress.suppress_output():
        estimator = _Estimator(SampledRun(stages, Path(temporary_directory), work_directory))
        for stage in stages:
            if isinstance(stage, _SAMPLED_STAGE_TYPES):
                estimator.measure_stage(stage)
        for stage in pending_stages:  # Before the other probes, for which JAX reserves GPU memory.
            if isinstance(stage, PretrainedTranslateStage | PretrainedEvaluateStage):
                estimator.measure_teacher(stage)
        scheduler = Scheduler.from_backend(parallel)
        for stage in pending_stages:
            device_count = scheduler.get_training_device_count(stage) if stage.runs_on == "mesh" else 1
            with use_devices(range(device_count)) if scheduler.device_count > 1 else contextlib.nullcontext():
                estimates[stage.key] = estimator.estimate_stage(stage)
    if scheduler.device_count == scheduler.shared_throughput == 1:
        return estimates  # The run takes the sum of the stages' times.
    seconds = {key: estimate.seconds if estimate else 0 for key, estimate in estimates.items()}
    for key, times in scheduler.simulate_run(pending_stages, seconds).items():
        if (estimate := estimates[key]) and times.seconds:
            estimates[key] = estimate._replace(seconds=times.seconds, run_fraction=times.run_seconds / times.seconds)
    return estimates


class _Estimator:
    def __init__(self, sample: SampledRun) -> None:
        from ensemble_kd_jax.dry_run.cost_model import CostModel

        self._sample = sample
        self._cost_model = CostModel(sample)
        self._measurements: dict[str, Estimate] = {}
        self._teacher_timings: dict[str, TeacherTiming | None] = {}

    def measure_stage(self, stage: Stage) -> None:
        """Run `stage` on the sample, and record its extrapolated cost."""
        seconds, byte_count = self._sample.run_stage(stage)
        if isinstance(stage, VocabularyStage):
            scale = self._sample.get_scale(stage)
            seconds *= min(scale, MAX_VOCABULARY_SCALE) / scale
            byte_count /= scale
        elif isinstance(stage, CleanStage):
            fit_seconds = stage.read_results(self._sample.directory)["fit_seconds"]
            seconds -= fit_seconds * max(self._sample.get_scale(stage) - MAX_CLEANING_FIT_SCALE, 0)
        self._measurements[stage.key] = Estimate(seconds, byte_count)

    def measure_teacher(self, stage: PretrainedTranslateStage | PretrainedEvaluateStage) -> None:
        """Record the cost of `stage` and of its teacher's own stage, if the teacher's weights are local."""
        teacher = stage.system
        texts = stage.find_field_values(BitextStage)  # type: ignore[type-abstract]
        if teacher.key not in self._teacher_timings:
            sources = texts[0].read_lines(self._sample.directory, "source")
            self._teacher_timings[teacher.key] = time_teacher(teacher, stage.decode_config, sources)
        if timing := self._teacher_timings[teacher.key]:
            characters = sum(self._sample.estimate_characters(text, "source") for text in texts)
            self._measurements[stage.key] = Estimate(timing.estimate_seconds(characters), characters, 2 * characters)
            self._measurements[teacher.key] = Estimate(timing.start_seconds, 0)

    def estimate_stage(self, stage: Stage) -> Estimate | None:
        if stage.key in self._measurements:
            return self._measurements[stage.key]
        sample = self._sample
        costs = self._cost_model
        match stage:
            case PretrainedModelStage() | PretrainedTranslateStage() | PretrainedEvaluateStage():
                return None
            case TrainStage() | TrainLanguageModelStage():
                weight_bytes = costs.estimate_weight_bytes(stage)
                # Two checkpoints of the weights and both optimizer moments, and the snapshots to average.
                checkpoint_bytes = weight_bytes * (6 + stage.train_config.average)
                temporary_bytes = checkpoint_bytes + costs.estimate_cache_bytes(stage)
                return Estimate(costs.estimate_training_seconds(stage), weight_bytes, temporary_bytes)
            case ModelStage():
                return Estimate(0.5, costs.estimate_weight_bytes(stage))
            case TranslateCorpusStage():
                text_bytes = sample.estimate_text_bytes(stage.corpus, "target")
                characters = sample.estimate_characters(stage.corpus, "source")
                seconds = costs.estimate_decoding_seconds(stage.system, stage.decode_config, stage.corpus, characters)
                return Estimate(seconds, text_bytes, 2 * text_bytes)
            case EvaluateStage(splits=splits):
                characters = sum(sample.estimate_characters(split, "source") for split in splits)
                seconds = costs.estimate_decoding_seconds(stage.system, stage.decode_config, splits[0], characters)
                return Estimate(seconds + characters / SCORED_CHARACTERS_PER_SECOND, characters)
            case RobustnessStage(splits=splits):
                characters = ROBUSTNESS_FACTOR * sum(
                    sample.estimate_characters(split, "source")
                    * min(1, MAX_LINE_COUNT / (split.read_results(sample.directory)["pairs"] * sample.get_scale(split)))
                    for split in splits
                )
                seconds = costs.estimate_decoding_seconds(stage.system, stage.decode_config, splits[0], characters)
                return Estimate(seconds + characters / SCORED_CHARACTERS_PER_SECOND, 0)
            case SignificanceTestStage():
                characters = sample.estimate_characters(stage.evaluations[0].splits[-1], "target")
                return Estimate(len(stage.evaluations) * characters / SCORED_CHARACTERS_PER_SECOND, 0)
            case SelCorpusStage():
                original = self._measurements[stage.corpus.key]
                size_ratio = costs.estimate_size_ratio(stage)
                seconds = original.seconds * size_ratio * DEGENERACY_FILTER_FACTOR
                return Estimate(seconds, original.bytes * size_ratio / 2)  # It stores the tokens but not the text.
            case AugmentStage():
                tokens = costs.estimate_augmented_tokens(stage)
                return Estimate(tokens / AUGMENTED_TOKENS_PER_SECOND, AUGMENTED_BYTES_PER_TOKEN * tokens)
            case SkipGramStage():
                return Estimate(self._estimate_skip_gram_seconds(stage), costs.estimate_vector_bytes(stage))
            case EmbeddingMappingStage():
                return Estimate(costs.estimate_mapping_seconds(stage), costs.estimate_vector_bytes(stage.source))
            case HintsStage(model=TrainLanguageModelStage() as model):
                position_count = costs.estimate_positions(stage.corpus)
                # A forward pass without the output projection takes about a fifth of a training step.
                step_count = math.ceil(position_count / model.train_config.batch_tokens) / 5
                seconds = step_count * costs.estimate_training_seconds(model) / model.train_config.steps
                return Estimate(seconds, 2 * position_count * model.architecture.width)
        return None

    def _estimate_skip_gram_seconds(self, stage: SkipGramStage) -> float:
        def time_epochs(epochs: int) -> float:
            return self._sample.run_stage(dataclasses.replace(stage, epochs=epochs)).seconds

        time_epochs(1)  # This run compiles, which does not scale with the corpus.
        first_epoch_seconds = time_epochs(1)
        later_epoch_seconds = max(0, time_epochs(2) - first_epoch_seconds)
        return first_epoch_seconds + later_epoch_seconds * (stage.epochs - 1)
