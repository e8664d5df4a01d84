"""Builds the stages of hot-start transfer: the embedding transfer, the language models and the children."""

import dataclasses
import functools
import importlib.util
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from ensemble_kd_jax.align.files import read_dictionary
from ensemble_kd_jax.config.architecture import Architecture
from ensemble_kd_jax.config.data import DataConfig, VocabularyConfig
from ensemble_kd_jax.config.fields import split_comma_list
from ensemble_kd_jax.config.schema import Config
from ensemble_kd_jax.config.training import TeachersConfig, TrainConfig
from ensemble_kd_jax.config.transfer import (
    FREEZABLE_PARAMETERS,
    AlignConfig,
    ChildConfig,
    HintConfig,
    Side,
    TransferConfig,
)
from ensemble_kd_jax.errors import UserError
from ensemble_kd_jax.pipeline.stage import InputFile, Stage
from ensemble_kd_jax.recipes.builder import scale_steps
from ensemble_kd_jax.recipes.child_schedule import derive_child_train_config
from ensemble_kd_jax.recipes.corpus_size import count_pairs
from ensemble_kd_jax.recipes.input_cache import cache_per_command
from ensemble_kd_jax.recipes.inputs import (
    Splits,
    derive_seed,
    resolve_input_file,
    resolve_input_files,
)
from ensemble_kd_jax.recipes.parent import ParentModel, build_backward_parent
from ensemble_kd_jax.stages.data import MonolingualStage
from ensemble_kd_jax.stages.evaluation import OverlapStage, ReferenceOverlapStage
from ensemble_kd_jax.stages.language_model import (
    HUGGING_FACE_FILES,
    ExternalLanguageModelStage,
    HintsStage,
    LanguageModelCorpusStage,
    TrainLanguageModelStage,
)
from ensemble_kd_jax.stages.tokenization import TokenizeStage
from ensemble_kd_jax.stages.training import FineTuneStage, ModelStage, TrainStage
from ensemble_kd_jax.stages.transfer import (
    EmbeddingMappingStage,
    EmbeddingTransferStage,
    ExternalVectorsStage,
    InterpolationStage,
    LanguageModelVectorsStage,
    SkipGramStage,
    VectorsStage,
    WordAlignmentStage,
)
from ensemble_kd_jax.stages.vocabulary import SeparateVocabulariesStage, SwapVocabulariesStage, VocabularyStage
from ensemble_kd_jax.storage import gcs

_OPPOSITE_SIDES: dict[Side, Side] = {"source": "target", "target": "source"}


@dataclass(frozen=True, kw_only=True)
class TransferBuilder:
    """Builds the children of `parent` on the text of `splits`. The `*_config` fields are sections of the config."""

    parent: ParentModel
    splits: Splits
    seed: int
    data_config: DataConfig
    teachers_config: TeachersConfig  # It has the hyperparameters for the children of an imported parent.
    vocabulary_config: VocabularyConfig
    train_config: TrainConfig
    child_config: ChildConfig
    transfer_config: TransferConfig
    align_config: AlignConfig
    hint_config: HintConfig

    @classmethod
    def from_config(cls, config: Config, splits: Splits) -> "TransferBuilder":
        return cls(
            parent=ParentModel.from_config(config, splits),
            splits=splits,
            seed=config.seed,
            data_config=config.data,
            teachers_config=config.teachers,
            vocabulary_config=config.vocabulary,
            train_config=config.train,
            child_config=config.child,
            transfer_config=config.transfer,
            align_config=config.align,
            hint_config=config.lm,
        )

    @property
    def shared_side(self) -> Side:
        """The side on which the child has its parent's language and vocabulary."""
        return _OPPOSITE_SIDES[self.parent.new_side]

    @functools.cached_property
    def monolingual(self) -> MonolingualStage:
        """All text in the child's new language: that side of its training files, and `transfer.monolingual`."""
        return MonolingualStage(
            name="monolingual",
            parts=(self.splits.raw_train,),
            side=self.parent.new_side,
            files=resolve_input_files(self.transfer_config.monolingual, "transfer.monolingual"),
            encoding=self.data_config.encoding,
            held_out=self.splits.all_held_out,
            held_out_side=self.parent.new_side,
            samples=self.splits.samples,
        )

    @functools.cached_property
    def _new_vocabulary(self) -> VocabularyStage:
        """A vocabulary of the new language as the source, and the parent's of the shared language as the target."""
        size = getattr(self.child_config, f"{self.parent.new_side}_size")
        config = dataclasses.replace(self.vocabulary_config, joint=False, size=size)
        if self.parent.new_side == "source":
            return SeparateVocabulariesStage(
                "vocabulary",
                self.monolingual,
                config,
                self.parent.vocabulary,
                for_augmentation=bool(self.data_config.augment),
            )
        swapped = SwapVocabulariesStage("swapped-parent-vocabulary", self.parent.vocabulary)
        return SeparateVocabulariesStage(
            "new-vocabulary", self.monolingual, config, swapped, for_augmentation=bool(self.data_config.augment)
        )

    @functools.cached_property
    def corpus(self) -> TokenizeStage:
        """The child's training pairs, with a new vocabulary on one side and the parent's on the other."""
        vocabulary = self._new_vocabulary
        if self.parent.new_side == "target":
            vocabulary = SwapVocabulariesStage("vocabulary", vocabulary)
        return TokenizeStage(
            "corpus", self.splits.train, vocabulary, self.data_config.max_length, self.data_config.augmentation
        )

    @property
    def overlaps(self) -> dict[str, OverlapStage]:
        """The stages that count held-out sentences in the monolingual and the parent's text, by report.json key."""
        stage_types: dict[Side, type[OverlapStage]] = {"source": OverlapStage, "target": ReferenceOverlapStage}
        side = self.parent.new_side
        held_out = self.splits.held_out
        key = "seen_in_monolingual" if side == "source" else "seen_in_target_monolingual"
        overlaps = {key: stage_types[side]("monolingual-overlap", self.monolingual, held_out)}
        if parent_corpus := self.parent.corpus:
            key = "seen_by_parent" if side == "source" else "seen_in_parent_sources"
            overlaps[key] = stage_types[self.shared_side]("parent-overlap", parent_corpus.train, held_out)
        return overlaps

    @property
    def child_train_config(self) -> TrainConfig:
        pair_count = count_pairs(self.splits.raw_train, self.data_config)
        config = derive_child_train_config(self.train_config, self.child_config, pair_count)
        return self.teachers_config.apply_to_fine_tuning(config) if self.parent.is_imported else config

    def apply_hot_start(self, stage: TrainStage) -> FineTuneStage:
        """Hot-start a model of a distillation recipe, with `child.seed` added to its seed."""
        return self.build_hot_start_stage(dataclasses.replace(stage, seed=stage.seed + self.child_config.seed))

    def build_hot_start_stage(self, stage: TrainStage) -> FineTuneStage:
        """Return `stage` initialized from the parent, with the mapped vectors as its new language's embedding."""
        return self.build_child_stage(stage, self._build_hot_model(), use_hints=True)

    def apply_backward_hot_start(self, stage: TrainStage) -> FineTuneStage:
        """Hot-start the backward model `stage` from the parent's backward model. The parent must be a `TrainStage`."""
        assert isinstance(self.parent.model, TrainStage)
        parent = build_backward_parent(self.parent.model)
        side = self.shared_side  # A backward model has the new language there.
        initial_model = dataclasses.replace(
            self._build_hot_model(),
            name="start-backward",
            parent=parent,
            vocabulary=stage.original.vocabulary,
            vectors=dataclasses.replace(self._build_hot_vectors(), name="mapping-backward", parent=parent, side=side),
            side=side,
        )
        stage = dataclasses.replace(stage, train_config=self.child_train_config)
        return FineTuneStage.from_train_stage(stage, initial_model)

    def _build_hot_model(self) -> EmbeddingTransferStage:
        side = self.parent.new_side
        links = self._build_word_alignments(side) if self.transfer_config.lexicon else ()
        return self.build_embedding_transfer("hot", self.transfer_config.rows, self._build_hot_vectors(), links)

    def _build_hot_vectors(self) -> EmbeddingMappingStage | InterpolationStage:
        """Return the new subwords' vectors in the parent's space. The user's own files take precedence over a model."""
        transfer = self.transfer_config
        parent = self.parent
        side = parent.new_side
        if not transfer.multilingual_model or transfer.vectors or transfer.dictionary:
            return self.build_mapping_stage(side)
        model = _resolve_language_model(transfer.multilingual_model, "transfer.multilingual_model")
        vocabulary = self._new_vocabulary
        return InterpolationStage(
            name="interpolation",
            vocabulary=vocabulary,
            source=LanguageModelVectorsStage("lm-vectors", vocabulary, model, self.monolingual, "source", 2),
            parent_vectors=LanguageModelVectorsStage(
                "parent-lm-vectors", parent.vocabulary, model, parent.corpus, side, 1
            ),
            parent=parent.model,
            side=side,
        )

    def build_child_stage(
        self, stage: TrainStage, initial_model: ModelStage, *, use_hints: bool = False
    ) -> FineTuneStage:
        """Return `stage` initialized from `initial_model`, with the parameters of `child.freeze` frozen.

        With `use_hints` and `lm.weight`, its loss includes the distance to a language model's hidden states.
        """
        hint_config = self.hint_config
        frozen_parts = tuple(split_comma_list(self.child_config.freeze))
        if unknown_parts := set(frozen_parts) - set(FREEZABLE_PARAMETERS):
            raise UserError(
                f"child.freeze names {min(unknown_parts)!r}. The parts are {', '.join(FREEZABLE_PARAMETERS)}."
            )
        if stage.architecture != self.parent.architecture:
            raise UserError("A hot-started student has its parent's architecture. Leave the student.* keys unset.")
        if stage.order != "l2r" and "decoder" in frozen_parts and not self.child_config.freeze_steps:
            raise UserError(
                f"child.freeze=decoder would keep the parent's left-to-right decoder in {stage.name}, which generates "
                f"{stage.order.upper()}. Set teachers.{stage.order}=0 and distil.order=l2r, or set child.freeze_steps."
            )
        if hint_config.weight and stage.order == "nat":
            raise UserError("A Mask-Predict model cannot learn from a language model. Leave lm.weight at 0.")
        child = FineTuneStage.from_train_stage(
            stage,
            initial_model,
            frozen_parts=frozen_parts,
            frozen_steps=self.child_config.freeze_steps,
        )
        # A right-to-left decoder does not see the left context that a language model's states encode.
        if use_hints and hint_config.weight and (stage.order == "l2r" or hint_config.side == "encoder"):
            hints = self._build_hints_stage(stage.corpus)
            return dataclasses.replace(child, hints=hints, hint_loss_config=hint_config.loss_config)
        return child

    def build_embedding_transfer(
        self,
        name: str,
        rows: Literal["index", "token", "mapped", "neighbour"],
        vectors: VectorsStage | None = None,
        links: tuple[WordAlignmentStage, ...] = (),
    ) -> EmbeddingTransferStage:
        """Return the parent with an embedding for the child's new subwords, initialized by the method `rows`."""
        return EmbeddingTransferStage(
            name=f"start-{name}",
            parent=self.parent.model,
            vocabulary=self.corpus.vocabulary,
            rows=rows,
            seed=derive_seed(self.seed, "transplant"),
            vectors=vectors,
            links=links,
            side=self.parent.new_side,
        )

    def build_mapping_stage(self, side: Side) -> EmbeddingMappingStage:
        """Return the new language's vectors, mapped into the space of the parent's embedding on `side`."""
        transfer = self.transfer_config
        links = self._build_word_alignments(side) if transfer.seeds == "bitexts" else ()
        has_dictionary = transfer.dictionary and side == self.parent.new_side
        dictionary = _resolve_dictionary(transfer.dictionary, self.data_config.encoding) if has_dictionary else None
        vectors = self._build_external_vectors() if transfer.vectors else self.build_skip_gram_stage()
        return EmbeddingMappingStage(
            name="mapping",
            vocabulary=self._new_vocabulary,
            source=vectors,
            parent=self.parent.model,
            side=side,
            links=links,
            identical=transfer.seeds != "none" and not links,
            dictionary=dictionary,
            encoding=self.data_config.encoding,
            align_config=self.align_config,
            seed=derive_seed(self.seed, "mapping"),
        )

    def build_skip_gram_stage(self) -> SkipGramStage:
        """Return vectors of the parent's width, trained on the text in the new language."""
        return SkipGramStage(
            name="vectors",
            vocabulary=self._new_vocabulary,
            text=self.monolingual,
            width=self.parent.architecture.width,
            epochs=self.transfer_config.vector_epochs,
            seed=derive_seed(self.seed, "vectors"),
        )

    def _build_external_vectors(self) -> ExternalVectorsStage:
        file = resolve_input_file(self.transfer_config.vectors, "transfer.vectors")
        return ExternalVectorsStage("vectors", self._new_vocabulary, file, self.data_config.encoding)

    def _build_word_alignments(self, side: Side) -> tuple[WordAlignmentStage, ...]:
        """Return the alignments that link the child's new subwords to the parent's subwords on `side`."""
        parent = self.parent
        child_alignment = WordAlignmentStage("links", self.corpus, parent.new_side)
        if side == self.shared_side:
            return (child_alignment,)
        return (child_alignment, WordAlignmentStage("parent-links", parent.corpus, side)) if parent.corpus else ()

    def _build_hints_stage(self, corpus: Stage) -> HintsStage:
        lm = self.hint_config
        layer_count = getattr(self.parent.architecture, f"{lm.side}_layers")
        if lm.layer and lm.layer > layer_count:
            raise UserError(f"lm.layer is {lm.layer}, but the {lm.side} has {layer_count} layers.")
        side: Side = "source" if lm.side == "encoder" else "target"
        return HintsStage(
            name=f"hints-{lm.side}",
            model=_resolve_language_model(lm.model, "lm.model") if lm.model else self._build_language_model(side),
            corpus=corpus,
            vocabulary=self.corpus.vocabulary,
            side=side,
            precision=self.train_config.precision,
        )

    def _build_language_model(self, side: Side) -> TrainLanguageModelStage:
        lm = self.hint_config
        text = self.monolingual
        if side == self.shared_side:
            text = MonolingualStage(
                name=f"monolingual-{side}",
                parts=(self.splits.train, self.parent.corpus.train) if self.parent.corpus else (self.splits.train,),
                side=side,
                files=resolve_input_files(lm.monolingual, "lm.monolingual"),
                encoding=self.data_config.encoding,
                held_out=self.splits.all_held_out,
                held_out_side=side,
            )
        corpus = LanguageModelCorpusStage(
            name=f"lm-corpus-{side}",
            text=text,
            vocabulary=self.corpus.vocabulary,
            side=side,
            max_length=self.data_config.max_length,
        )
        architecture = Architecture(
            encoder_layers=lm.layers, decoder_layers=0, width=lm.width, feedforward=4 * lm.width, heads=lm.heads
        )
        train_config = dataclasses.replace(
            self.train_config,
            steps=scale_steps(self.train_config.steps, lm.steps_factor),
            learning_rate=lm.learning_rate,
            dropout=0.1,
            select="loss",
        )
        name = f"{lm.kind}-{side}"
        return TrainLanguageModelStage(
            name=name,
            corpus=corpus,
            valid=self.splits.held_out[0],
            architecture=architecture,
            causal=lm.kind == "gpt",
            train_config=train_config,
            seed=derive_seed(self.seed, name),
        )


@cache_per_command
def _resolve_dictionary(name: str, encoding: str) -> InputFile:
    file = resolve_input_file(name, "transfer.dictionary")
    read_dictionary(file.path, encoding)  # Reports a malformed file before the parent trains.
    return file


@cache_per_command
def _resolve_language_model(name: str, config_key: str) -> ExternalLanguageModelStage:
    """Return the stage of the directory or Hugging Face name `name`, which is the value of `config_key`."""
    _require_module("tokenizers", config_key)
    if not gcs.fetch_path(name, HUGGING_FACE_FILES.__contains__).is_dir():
        return ExternalLanguageModelStage("pretrained", name)
    files = (resolve_input_file(str(Path(name, file_name)), config_key) for file_name in HUGGING_FACE_FILES)
    return ExternalLanguageModelStage("pretrained", tuple(files))


def _require_module(name: str, config_key: str) -> None:
    if not importlib.util.find_spec(name):
        raise UserError(f"{config_key} needs {name}. In the package's directory, run pip install '.[transfer]'.")
