"""The stage that writes the augmented rows of a training corpus."""

from dataclasses import dataclass
from pathlib import Path

from ensemble_kd_jax.config.data import Augmentation
from ensemble_kd_jax.data import packing
from ensemble_kd_jax.data.augmentation import write_augmented_corpus
from ensemble_kd_jax.data.batching import AugmentedRows
from ensemble_kd_jax.data.corpus import Corpus
from ensemble_kd_jax.pipeline.stage import Stage, StageResults
from ensemble_kd_jax.stages.vocabulary import VocabularyStage


class AugmentResults(StageResults):
    pairs: int


@dataclass(frozen=True)
class AugmentStage(Stage[AugmentResults]):
    """Writes variants of the pairs of the packed `corpus`. Every model on that corpus draws from them."""

    kind = "augment"
    corpus: Stage
    vocabulary: VocabularyStage
    augmentation: Augmentation

    @property
    def invalidating_inputs(self) -> list[Stage]:
        return self.inputs  # They determine the token ids and the shape of a row.

    def run(self, work_directory: Path) -> AugmentResults:
        corpus_directory = self.corpus.get_directory(work_directory)
        pair_count = write_augmented_corpus(
            self.get_directory(work_directory),
            Corpus.load(corpus_directory),
            packing.load_buckets(corpus_directory)[0],
            self.vocabulary.load_vocabularies(work_directory),
            self.augmentation,
        )
        return {"pairs": pair_count}

    def load_rows(self, work_directory: Path) -> AugmentedRows | None:
        """Return None if no variant fits a row."""
        if not self.read_results(work_directory)["pairs"]:
            return None
        directory = self.get_directory(work_directory)
        return AugmentedRows(Corpus.load(directory), packing.load_buckets(directory)[0], self.augmentation.fraction)
