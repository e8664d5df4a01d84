"""Stages that learn, copy or swap subword vocabularies."""

import functools
import itertools
import math
from dataclasses import dataclass, field
from pathlib import Path

from ensemble_kd_jax.config.data import VocabularyConfig
from ensemble_kd_jax.config.fields import define_optional_field
from ensemble_kd_jax.data.vocabulary import Vocabulary, VocabularyPair
from ensemble_kd_jax.pipeline.stage import Stage, StageResults
from ensemble_kd_jax.runtime.progress import logger
from ensemble_kd_jax.stages.data import BitextStage


class VocabularyResults(StageResults, total=False):
    source_size: int
    target_size: int


@dataclass(frozen=True)
class VocabularyStage(Stage[VocabularyResults]):
    """A stage that writes a source and a target vocabulary."""

    validates_input = True
    has_indirect_readers = True

    def load_vocabularies(self, work_directory: Path) -> VocabularyPair:
        return VocabularyPair.load(self.get_directory(work_directory))


@dataclass(frozen=True)
class LearnVocabularyStage(VocabularyStage):
    """Learns a joint vocabulary from `train`, or one for each side."""

    kind = "vocabulary"
    train: BitextStage
    vocabulary_config: VocabularyConfig = field(metadata={"serialized_name": "settings"})
    for_augmentation: bool = define_optional_field(default=False)

    def run(self, work_directory: Path) -> VocabularyResults:
        config = self.vocabulary_config
        learn_vocabulary = functools.partial(
            _learn_vocabulary, self.train, work_directory, config, for_augmentation=self.for_augmentation
        )
        source = learn_vocabulary("source", "target") if config.joint else learn_vocabulary("source")
        target = source if config.joint else learn_vocabulary("target")
        return _save_vocabularies(self.get_directory(work_directory), VocabularyPair(source, target), config, config)


@dataclass(frozen=True)
class SeparateVocabulariesStage(VocabularyStage):
    """Learns a source vocabulary. The target vocabulary is learned from text or copied from another stage."""

    kind = "vocabularies"
    source: BitextStage
    source_config: VocabularyConfig = field(metadata={"serialized_name": "source_settings"})
    target: BitextStage | VocabularyStage
    target_config: VocabularyConfig | None = field(default=None, metadata={"serialized_name": "target_settings"})
    for_augmentation: bool = define_optional_field(default=False)

    def run(self, work_directory: Path) -> VocabularyResults:
        learn_vocabulary = functools.partial(_learn_vocabulary, for_augmentation=self.for_augmentation)
        source = learn_vocabulary(self.source, work_directory, self.source_config, "source")
        if isinstance(self.target, VocabularyStage):
            target = self.target.load_vocabularies(work_directory).target
        else:
            target = learn_vocabulary(self.target, work_directory, self.target_config or self.source_config, "target")
        return _save_vocabularies(
            self.get_directory(work_directory), VocabularyPair(source, target), self.source_config, self.target_config
        )


@dataclass(frozen=True)
class SwapVocabulariesStage(VocabularyStage):
    """Swaps the source and target vocabularies of `original`."""

    kind = "swapped-vocabularies"
    original: VocabularyStage

    def run(self, work_directory: Path) -> VocabularyResults:
        vocabularies = self.original.load_vocabularies(work_directory)
        VocabularyPair(vocabularies.target, vocabularies.source).save(self.get_directory(work_directory))
        return {}


def _learn_vocabulary(
    bitext: BitextStage, work_directory: Path, config: VocabularyConfig, *sides: str, for_augmentation: bool
) -> Vocabulary:
    stride = math.ceil(bitext.read_results(work_directory)["pairs"] * len(sides) / config.sample)
    samples = (itertools.islice(bitext.read_lines(work_directory, side), 0, None, stride) for side in sides)
    return Vocabulary.from_lines(itertools.chain(*samples), config, for_augmentation=for_augmentation)


def _save_vocabularies(
    directory: Path,
    vocabularies: VocabularyPair,
    source_config: VocabularyConfig,
    target_config: VocabularyConfig | None,
) -> VocabularyResults:
    """Save `vocabularies`, and log those that are smaller than their config requests."""
    sides = [(source_config, len(vocabularies.source)), (target_config, len(vocabularies.target))]
    undersized = [(f"{config.size:,}", f"{size:,}") for config, size in sides if config and size < config.size]
    if undersized:
        requested, actual = (" and ".join(dict.fromkeys(column)) for column in zip(*undersized, strict=True))
        logger.info(f"The corpus cannot fill a vocabulary of {requested}; using {actual} subwords.")
    vocabularies.save(directory)
    return {"source_size": len(vocabularies.source), "target_size": len(vocabularies.target)}
