"""Stages that train or fetch a language model, and that store its states for a corpus."""

import abc
import itertools
import shutil
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, cast

import numpy as np

from ensemble_kd_jax.config.architecture import Architecture
from ensemble_kd_jax.config.decoding import Precision
from ensemble_kd_jax.config.training import TrainConfig
from ensemble_kd_jax.data import packing
from ensemble_kd_jax.data.batching import BatchLoader
from ensemble_kd_jax.data.corpus import Corpus, CorpusWriter, RaggedTokens, map_array
from ensemble_kd_jax.data.vocabulary import BOS_ID, Vocabulary
from ensemble_kd_jax.errors import UserError
from ensemble_kd_jax.interop.hub import fetch_hub_file
from ensemble_kd_jax.pipeline.stage import METRICS_NAME, PARTIAL_DIRECTORY, InputFile, Resources, Stage, StageResults
from ensemble_kd_jax.runtime import cancellation, distributed, progress
from ensemble_kd_jax.stages.data import CHUNK_SIZE, BitextStage
from ensemble_kd_jax.stages.tokenization import pack_stored_corpus
from ensemble_kd_jax.stages.vocabulary import VocabularyStage

if TYPE_CHECKING:
    from ensemble_kd_jax.models.language_model import FrozenLanguageModel
    from ensemble_kd_jax.nn.language_model import LanguageModelConfig

HUGGING_FACE_FILES = ("config.json", "model.safetensors", "tokenizer.json")
WEIGHTS_NAME = "weights.safetensors"
STATES_NAME = "states.bin"
STATE_DTYPE = np.dtype("<f2")
HINT_CHUNK_SIZE = 1000


class LanguageModelResults(StageResults, total=False):
    """An external model has only `width`, and a trained model only the other keys."""

    width: int
    steps: int
    kept_steps: list[int]
    target_tokens: int


class LanguageModelCorpusResults(StageResults):
    padding: float


class HintsResults(StageResults):
    """The mean and the standard deviation of each feature of the states."""

    mean: list[float]
    deviation: list[float]


@dataclass(frozen=True)
class LanguageModelStage(Stage[LanguageModelResults]):
    """A stage that writes a language model."""

    @abc.abstractmethod
    def load_model(self, work_directory: Path) -> "FrozenLanguageModel": ...


@dataclass(frozen=True)
class ExternalLanguageModelStage(LanguageModelStage):
    """Copies a Hugging Face model, from its files or by its name on the hub."""

    kind = "pretrained"
    validates_input = True
    origin: tuple[InputFile, ...] | str

    def run(self, work_directory: Path) -> LanguageModelResults:
        for name in HUGGING_FACE_FILES:
            shutil.copyfile(self._fetch_file(name), self.get_directory(work_directory) / name)
        return {"width": self.load_model(work_directory).network_config.architecture.width}

    def _fetch_file(self, name: str) -> Path:
        if not isinstance(self.origin, str):
            return self.origin[HUGGING_FACE_FILES.index(name)].path
        return fetch_hub_file(self.origin, name)

    def load_model(self, work_directory: Path) -> "FrozenLanguageModel":
        from ensemble_kd_jax.interop import language_models

        return language_models.load_language_model(self.get_directory(work_directory))


@dataclass(frozen=True)
class LanguageModelCorpusStage(Stage[LanguageModelCorpusResults]):
    """Packs monolingual text as sentences that start with the BOS token. Lines over `max_length` are split."""

    kind = "language-corpus"
    text: BitextStage
    vocabulary: VocabularyStage
    side: str
    max_length: int

    @property
    def invalidating_inputs(self) -> list[Stage]:
        return self.indirect_inputs  # The vocabularies, which determine the token ids.

    def run(self, work_directory: Path) -> LanguageModelCorpusResults:
        with CorpusWriter(self.get_directory(work_directory), self.max_length + 1) as writer:
            for chunk in itertools.batched(self.text.read_lines(work_directory, self.side), CHUNK_SIZE):
                cancellation.raise_if_cancelled()
                sentences = self.encode_sentences(work_directory, chunk)
                tokens = RaggedTokens.from_sentences(sentences)
                writer.add_pairs(tokens, tokens, range(len(sentences)), [1] * len(sentences))
        return {"padding": pack_stored_corpus(self.get_directory(work_directory))}

    def load_vocabulary(self, work_directory: Path) -> Vocabulary:
        vocabulary: Vocabulary = getattr(self.vocabulary.load_vocabularies(work_directory), self.side)
        return vocabulary

    def encode_sentences(self, work_directory: Path, lines: Iterable[str]) -> list[list[int]]:
        return [
            [BOS_ID, *part]
            for ids in self.load_vocabulary(work_directory).encode(lines)
            for part in itertools.batched(ids, self.max_length - 1)
        ]


@dataclass(frozen=True)
class TrainLanguageModelStage(LanguageModelStage):
    """Trains a causal or a masked language model on `corpus`."""

    kind = "language-model"
    corpus: LanguageModelCorpusStage
    valid: BitextStage
    architecture: Architecture
    causal: bool
    train_config: TrainConfig = field(metadata={"serialized_name": "settings"})
    seed: int

    @property
    def runs_on(self) -> Resources:
        return "mesh"

    def run(self, work_directory: Path) -> LanguageModelResults:
        from ensemble_kd_jax.models.model import save_weights
        from ensemble_kd_jax.objectives.language_model import LanguageModelObjective
        from ensemble_kd_jax.runtime.backend import get_backend
        from ensemble_kd_jax.train.loop import TrainingTask, train_model
        from ensemble_kd_jax.train.validation import LossValidation

        config = self.train_config
        backend = get_backend()
        network_config = self.get_network_config(work_directory)
        compute = backend.get_compute_config(config.precision, rematerialize=config.rematerialize)
        objective = LanguageModelObjective(network_config, compute)
        valid_lines = self.valid.read_lines(work_directory, self.corpus.side)
        valid_sentences = self.corpus.encode_sentences(work_directory, valid_lines)
        corpus_directory = self.corpus.get_directory(work_directory)
        buckets = packing.load_buckets(corpus_directory)
        task = TrainingTask(
            name=self.name,
            objective=objective,
            loss_inputs=config.dropout,
            init_params=lambda: network_config.init_params(self.seed),
            batches=BatchLoader(
                Corpus.load(corpus_directory), buckets, config.batch_tokens, order="l2r", seed=self.seed
            ),
            validate=LossValidation(objective, 0.0, Corpus.from_sentences(valid_sentences, valid_sentences)),
            train_config=config,
        )
        directory = self.get_directory(work_directory)
        weights, results = train_model(task, backend, directory / PARTIAL_DIRECTORY, directory / METRICS_NAME)
        distributed.run_on_leader(lambda: save_weights(directory / WEIGHTS_NAME, weights))
        return cast(LanguageModelResults, results)

    def load_model(self, work_directory: Path) -> "FrozenLanguageModel":
        from ensemble_kd_jax.models.language_model import FrozenLanguageModel
        from ensemble_kd_jax.models.model import load_weights

        weights = load_weights(self.get_directory(work_directory) / WEIGHTS_NAME)
        return FrozenLanguageModel(self.get_network_config(work_directory), weights)

    def get_network_config(self, work_directory: Path) -> "LanguageModelConfig":
        from ensemble_kd_jax.nn.language_model import LanguageModelConfig

        vocabulary_size = len(self.corpus.load_vocabulary(work_directory))
        return LanguageModelConfig(self.architecture, vocabulary_size, self.corpus.max_length + 1, self.causal)


@dataclass(frozen=True)
class HintsStage(Stage[HintsResults]):
    """Stores a language model's hidden state for each position of one `side` of `corpus`, in pair order.

    The positions of a source are its subwords and the EOS token; those of a target, the BOS token and its subwords.
    """

    kind = "hints"
    model: LanguageModelStage
    corpus: Stage
    vocabulary: VocabularyStage
    side: str
    precision: Precision

    @property
    def runs_on(self) -> Resources:
        return "device"

    @property
    def invalidating_inputs(self) -> list[Stage]:
        return [self.corpus]

    def run(self, work_directory: Path) -> HintsResults:
        from ensemble_kd_jax.models.language_model import StateExtractor
        from ensemble_kd_jax.runtime.backend import get_backend

        model = self.model.load_model(work_directory)
        extractor = StateExtractor(model, self.precision, get_backend())
        hint_dim = model.network_config.architecture.width
        vocabulary = getattr(self.vocabulary.load_vocabularies(work_directory), self.side)
        corpus = Corpus.load(self.corpus.get_directory(work_directory))
        starts = corpus.pairs[f"{self.side}_start"]
        lengths = corpus.pairs[f"{self.side}_length"]
        position_count = int(lengths.sum()) + len(corpus)
        moment_sums = np.zeros((2, hint_dim))
        path = self.get_directory(work_directory) / STATES_NAME
        with path.open("wb") as file, progress.track_task(self.name, len(corpus)) as show_progress:
            required_bytes = position_count * hint_dim * STATE_DTYPE.itemsize
            if required_bytes > shutil.disk_usage(path.parent).free:
                raise UserError(
                    f"The language model's states need {required_bytes / 1e9:.1f} GB, "
                    f"more than is free in {work_directory}."
                )
            for indices in itertools.batched(range(len(corpus)), HINT_CHUNK_SIZE):
                cancellation.raise_if_cancelled()
                sentences = [corpus.tokens[starts[index] :][: lengths[index]].tolist() for index in indices]
                sentence_states = extractor.compute_aligned_states(sentences, vocabulary)
                states = np.concatenate([rows[1:] if self.side == "source" else rows[:-1] for rows in sentence_states])
                moment_sums += states.sum(0, float), np.square(states).sum(0, float)
                file.write(states.astype(STATE_DTYPE).tobytes())
                show_progress(indices[-1] + 1, "")
        mean, mean_square = moment_sums / position_count
        return {"mean": mean.tolist(), "deviation": np.sqrt(np.maximum(mean_square - mean**2, 1e-6)).tolist()}

    def load_states(self, work_directory: Path) -> np.ndarray:
        """Return the memory-mapped states, as [positions, hint_dim]."""
        hint_dim = len(self.read_results(work_directory)["mean"])
        return map_array(self.get_directory(work_directory) / STATES_NAME, STATE_DTYPE).reshape(-1, hint_dim)
