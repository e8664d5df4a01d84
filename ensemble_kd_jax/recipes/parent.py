"""Plans or loads the parent model of hot-start transfer."""

import dataclasses
from dataclasses import dataclass

from ensemble_kd_jax.config.architecture import Architecture
from ensemble_kd_jax.config.data import DataConfig
from ensemble_kd_jax.config.fields import split_comma_list
from ensemble_kd_jax.config.schema import Config
from ensemble_kd_jax.config.transfer import ParentConfig, Side
from ensemble_kd_jax.data.vocabulary import MarianVocabulary
from ensemble_kd_jax.errors import UserError
from ensemble_kd_jax.evaluation.metrics import create_bleu_metric
from ensemble_kd_jax.recipes.builder import build_fine_tune_stage
from ensemble_kd_jax.recipes.inputs import LANGUAGE_CODE_ADVICE, Splits, build_splits, derive_seed, load_external_model
from ensemble_kd_jax.stages.cleaning import CleanStage
from ensemble_kd_jax.stages.data import BitextStage, ReadTextStage, SelectPairsStage, SwapSidesStage
from ensemble_kd_jax.stages.tokenization import TokenizeStage
from ensemble_kd_jax.stages.training import FineTuneStage, ModelStage, TrainStage
from ensemble_kd_jax.stages.vocabulary import SeparateVocabulariesStage, SwapVocabulariesStage, VocabularyStage


@dataclass(frozen=True, kw_only=True)
class ParentModel:
    """The model that children are initialized from. It shares exactly one of their two languages."""

    model: ModelStage
    architecture: Architecture
    vocabulary: VocabularyStage
    corpus: TokenizeStage | None  # None for `parent.model` without `parent.dir`.
    new_side: Side  # The side on which the children have another language.
    is_imported: bool = False  # From Hugging Face.

    @classmethod
    def from_config(cls, config: Config, child_splits: Splits) -> "ParentModel":
        """Load `parent.model`, or plan to train a parent whose shared vocabulary covers `child_splits` too."""
        parent = config.parent
        data = config.data
        if parent.model:
            return _load_parent(parent, data, child_splits.raw_train)
        if not (parent.source or parent.target):
            raise UserError(
                "Hot start needs a parent: set parent.dir with parent.source or parent.target, "
                "or a trained parent.model."
            )
        languages = parent.source or data.source, parent.target or data.target
        new_side = _find_new_side(languages, data)
        train, (valid,) = _build_parent_splits(parent, data, languages, child_splits.raw_train, ("train", "valid"))
        both_corpora = SelectPairsStage("all-targets", (train, child_splits.train))
        target_config = dataclasses.replace(config.vocabulary, joint=False)
        vocabulary = SeparateVocabulariesStage(
            name="parent-vocabulary",
            source=train if new_side == "source" else dataclasses.replace(both_corpora, name="all-sources"),
            source_config=dataclasses.replace(target_config, size=parent.source_size or target_config.size),
            target=both_corpora if new_side == "source" else train,
            target_config=target_config,
            for_augmentation=bool(data.augment),
        )
        corpus = TokenizeStage("parent-corpus", train, vocabulary, data.max_length, data.augmentation)
        model = TrainStage(
            name="parent",
            original=corpus,
            corpus=corpus,
            valid=valid,
            architecture=config.teacher_architecture,
            order="l2r",
            train_config=config.train,
            seed=derive_seed(config.seed, "parent"),
        )
        return cls(
            model=model, architecture=model.architecture, vocabulary=vocabulary, corpus=corpus, new_side=new_side
        )


def build_backward_parent(parent: TrainStage) -> FineTuneStage:
    """Return `parent` fine-tuned on its own pairs with their sides swapped."""
    corpus = parent.original
    source, target = parent.valid.languages
    create_bleu_metric(source)  # Reports a missing BLEU tokenizer before any training.
    backward_corpus = TokenizeStage(
        "parent-backward-corpus",
        SwapSidesStage("parent-backward-train", corpus, (target, source)),
        SwapVocabulariesStage("parent-backward-vocabulary", corpus.vocabulary),
        corpus.max_length,
        corpus.augmentation,
    )
    stage = dataclasses.replace(
        parent,
        name="parent-backward",
        original=backward_corpus,
        corpus=backward_corpus,
        valid=SwapSidesStage("parent-backward-valid", parent.valid, (target, source)),
    )
    return build_fine_tune_stage(stage, parent)


def _find_new_side(languages: tuple[str, str], data: DataConfig) -> Side:
    """Return the side on which the parent's `languages` differ from the child's."""
    source, target = languages
    if target == data.target:
        return "source"
    if source != data.source:
        raise UserError(
            f"The parent would translate {source}-{target} and the child {data.source}-{data.target}, but they must "
            "have the same source or the same target language. Clear one key: parent.source= or parent.target=."
        )
    return "target"


def _load_parent(parent: ParentConfig, data: DataConfig, child_train: ReadTextStage) -> ParentModel:
    stage = load_external_model("parent", parent.model)
    model, *other_members = stage.ensemble.members
    source, target = model.languages
    expected = parent.source or source, parent.target or (target if source == data.source else data.target)
    if other_members or model.order != "l2r" or model.languages != expected:
        raise UserError(
            f"parent.model must be one left-to-right {'-'.join(expected)} model; {model.name} is not, "
            f"or has other language codes. {LANGUAGE_CODE_ADVICE}"
        )
    if model.languages == data.languages:
        raise UserError(
            f"parent.model already translates {source}-{target}. A parent has another source or target language."
        )
    corpus = None
    if parent.dir:
        train, _ = _build_parent_splits(parent, data, model.languages, child_train, ("train",))
        corpus = TokenizeStage("parent-corpus", train, stage, data.max_length)
    return ParentModel(
        model=stage,
        architecture=model.network_config.architecture,
        vocabulary=stage,
        corpus=corpus,
        new_side=_find_new_side(model.languages, data),
        is_imported=isinstance(model.vocabularies.source, MarianVocabulary),
    )


def _build_parent_splits(
    parent: ParentConfig,
    data: DataConfig,
    languages: tuple[str, str],
    child_train: ReadTextStage,
    required_splits: tuple[str, ...],
) -> tuple[BitextStage, tuple[ReadTextStage, ...]]:
    """Return the training pairs of all of the parent's directories, and the held-out splits of the first."""
    source, target = languages

    def read_directory(directory: str, splits: tuple[str, ...]) -> Splits:
        parent_data = DataConfig(
            dir=directory,
            source=source,
            target=target,
            download=data.download,
            mirror=data.mirror,
            encoding=data.encoding,
            respell_romanian=data.respell_romanian,
        )
        return build_splits(parent_data, "parent", splits)

    first_directory, *other_directories = split_comma_list(parent.dir) or [data.dir]
    try:
        first_splits = read_directory(first_directory, required_splits)
    except UserError as error:
        if parent.dir:
            raise
        raise UserError(
            f"Hot start needs a parent: set parent.dir to a directory of {source}-{target} text, or "
            f"parent.model to a trained model. Without them the parent's text is read from data.dir, which failed: "
            f"{error}"
        ) from error
    parts = (first_splits.raw_train, *(read_directory(name, ("train",)).raw_train for name in other_directories))
    new_index = 0 if target == data.target else -1  # Of the file with the child's new language.
    if child_train.files:
        child_file = child_train.files[new_index]
        if any(part.files[new_index].sha256 == child_file.sha256 for part in parts):
            raise UserError(f"{child_file.path} would be the parent's text too. Set parent.dir to the parent's.")
    train = SelectPairsStage("parent-pairs", parts, limit=parent.limit)
    valid = next(iter(first_splits.held_out), None)
    return (CleanStage("parent-clean", train, valid) if data.clean else train), first_splits.held_out
