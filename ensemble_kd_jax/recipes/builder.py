"""The teachers, corpora and students that recipes are built from. Equal requests give equal stages."""

import dataclasses
import functools
import re
import typing
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from ensemble_kd_jax.config.architecture import Architecture, Order
from ensemble_kd_jax.config.schema import Config
from ensemble_kd_jax.config.training import TrainConfig
from ensemble_kd_jax.data.vocabulary import MarianVocabulary
from ensemble_kd_jax.errors import UserError
from ensemble_kd_jax.evaluation.metrics import create_bleu_metric
from ensemble_kd_jax.objectives.custom_loss import CustomLoss, Prediction
from ensemble_kd_jax.pipeline.stage import Stage
from ensemble_kd_jax.recipes.inputs import RecipeInputs, derive_seed, resolve_input_files
from ensemble_kd_jax.recipes.pretrained import build_pretrained_teachers
from ensemble_kd_jax.recipes.synthetic_bitexts import build_synthetic_teachers
from ensemble_kd_jax.stages.data import BitextStage, MonolingualStage, SwapSidesStage
from ensemble_kd_jax.stages.decoding import ExternalTranslationsStage, TranslateCorpusStage
from ensemble_kd_jax.stages.pretrained import get_translate_stage_type
from ensemble_kd_jax.stages.sel_corpus import SelCorpusStage
from ensemble_kd_jax.stages.synthetic_bitexts import SyntheticTranslationsStage
from ensemble_kd_jax.stages.tokenization import TokenizeStage
from ensemble_kd_jax.stages.training import (
    EnsembleStage,
    ExternalModelStage,
    FineTuneStage,
    ModelStage,
    Role,
    TrainStage,
)
from ensemble_kd_jax.stages.vocabulary import SwapVocabulariesStage

ORDERS: tuple[Order, ...] = typing.get_args(Order)
_SEL_DROPOUT_FACTOR = 0.5  # The ensemble paper's.
_STUDENT_KEYWORDS = ("dropout", "loss", "teacher", "teacher_weight", "seed", "role")
Teacher = ModelStage | ExternalTranslationsStage | SyntheticTranslationsStage
StudyRows = dict[str, dict[str, ModelStage]]  # By row label, then by column label.


class Study(NamedTuple):
    """A table of systems to compare."""

    title: str
    heading: str  # The heading of the row labels.
    rows: StudyRows
    kind: Literal["table", "curves", "complementarity"] = "table"  # "curves" requires numeric row labels.


class Outcome(NamedTuple):
    """The result of a recipe: the `systems` and `studies` to report, and the `final` model, the report's student."""

    systems: Sequence[ModelStage]
    final: ModelStage
    studies: Sequence[Study] = ()

    @property
    def all_systems(self) -> list[ModelStage]:
        """`systems`, the systems of `studies` and `final`, without duplicates."""
        study_systems = (system for study in self.studies for row in study.rows.values() for system in row.values())
        return list({system.key: system for system in (*self.systems, *study_systems, self.final)}.values())


@dataclass(frozen=True)
class School:
    """The argument of a recipe. Its methods only describe stages; nothing runs until the recipe has returned."""

    config: Config
    inputs: RecipeInputs

    def override_config(self, section: str = "distil", **values: Any) -> "School":
        """Return a copy with `values` replaced in one section of the config. `inputs` is not rebuilt."""
        section_config = dataclasses.replace(getattr(self.config, section), **values)
        return School(dataclasses.replace(self.config, **{section: section_config}), self.inputs)

    def get_teacher_count(self, order: Order, required_by: str = "") -> int:
        """Return `teachers.<order>`. If `required_by` names a method, a count of 0 is a `UserError`."""
        count: int = getattr(self.config.teachers, order)
        if required_by and not count:
            raise UserError(f"For {required_by}, teachers.{order} must be at least 1.")
        return count

    def build_base_model(self, name: str, order: Order, role: Role = "other") -> TrainStage:
        """Return a model with a teacher's hyperparameters, trained on the original pairs from random weights."""
        return TrainStage(
            name=name,
            original=self.corpus,
            corpus=self.corpus,
            valid=self.inputs.text.held_out[0],
            architecture=self.inputs.architecture,
            order=order,
            train_config=self.inputs.train_config,
            seed=derive_seed(self.config.seed, name),
            role=role,
        )

    def teacher(self, order: Order, number: int) -> TrainStage:
        """Return the teacher of generation order `order` with this `number`, counted from 1."""
        stage = self.build_base_model(f"teacher-{order}-{number}", order, "teacher")
        initial_model = self.inputs.initial_model
        if not initial_model:
            return self.inputs.initialize_model(stage)
        architecture = initial_model.ensemble.members[0].network_config.architecture
        train_config = self.config.teachers.apply_to_fine_tuning(stage.train_config)
        return _initialize_from(stage, initial_model, architecture, train_config)

    def group(self, order: Order, count: int | None = None) -> list[ModelStage]:
        """Return `count` teachers of `order` (by default `teachers.<order>`), followed by their ensemble."""
        default_count = self.get_teacher_count(order)
        count = default_count if count is None else count
        name = f"ensemble-{order}" if count == default_count else f"ensemble-{order}-of-{count}"
        return append_ensemble(name, [self.teacher(order, number) for number in range(1, count + 1)])

    def backward(self, name: str) -> TrainStage:
        """Return a teacher that translates from the target language into the source language."""
        if self.inputs.is_pretrained:
            raise UserError(
                "This run needs a backward model, which cannot be trained with teachers.start or an imported parent."
            )
        valid = self.inputs.text.held_out[0]
        source, target = valid.languages
        create_bleu_metric(source)  # Reports a missing BLEU tokenizer before any training.
        corpus = TokenizeStage(
            "backward-corpus",
            SwapSidesStage("backward-train", self.corpus, (target, source)),
            SwapVocabulariesStage("backward-vocabulary", self.corpus.vocabulary),
            self.corpus.max_length,
            self.corpus.augmentation,
        )
        return dataclasses.replace(
            self.build_base_model(name, "l2r", "backward_teacher"),
            original=corpus,
            corpus=corpus,
            valid=SwapSidesStage("backward-valid", valid, (target, source)),
            train_config=self.config.train,
        )

    def build_backward_branch(self) -> FineTuneStage:
        """Return a backward teacher that is fine-tuned from the first L2R teacher, or hot-started from a parent.

        With `teachers.monolingual`, it also trains on the L2R group's translations of that text, with sides swapped.
        """
        stage = self.backward("branch-backward-extra" if self.monolingual else "branch-backward")
        if self.monolingual:
            translations = self._build_translations("decode-extra", self.group("l2r"), self.monolingual)
            corpus = SelCorpusStage("backward-data", stage.original, (), backward=translations)
            stage = dataclasses.replace(stage, corpus=corpus)
        if hot_start := self.inputs.hot_start_backward_model:
            return hot_start(stage)
        self.get_teacher_count("l2r", required_by="a backward teacher")
        return build_fine_tune_stage(stage, self.teacher("l2r", 1))

    @property
    def outside(self) -> list[ExternalModelStage]:
        """The models of `teachers.models`."""
        return list(self.inputs.external_teachers)

    @functools.cached_property
    def external_sources(self) -> list[Teacher]:
        """The teachers of `teachers.models`, `teachers.pretrained`, `teachers.files` and `teachers.synthetic`."""
        file_stages = [
            ExternalTranslationsStage(
                name=f"file-{number}",
                corpus=self.corpus,
                raw_text=self.inputs.text.raw_train,
                file=file,
                encoding=self.config.data.encoding,
            )
            for number, file in enumerate(resolve_input_files(self.config.teachers.files, "teachers.files"), 1)
        ]
        synthetic_stages = build_synthetic_teachers(self.config, self.inputs)
        return [*self.outside, *build_pretrained_teachers(self.config), *file_stages, *synthetic_stages]

    @functools.cached_property
    def teachers(self) -> list[Teacher]:
        """All teachers that the config names, with their ensembles."""
        teachers = [*(system for order in ORDERS for system in self.group(order)), *self.external_sources]
        if not teachers:
            raise UserError("teachers.l2r and teachers.r2l are both 0; a recipe needs at least one teacher.")
        return teachers

    @property
    def systems(self) -> list[ModelStage]:
        """The teachers that are models, and the control."""
        return [teacher for teacher in self.teachers if isinstance(teacher, ModelStage)] + self.control

    @property
    def corpus(self) -> TokenizeStage:
        """The original training pairs."""
        return self.inputs.corpus

    @functools.cached_property
    def monolingual(self) -> MonolingualStage | None:
        """The source-language text of `teachers.monolingual`."""
        return self._build_monolingual_stage("extra-text", "monolingual", "source")

    @functools.cached_property
    def target_monolingual(self) -> MonolingualStage | None:
        """The target-language text of `teachers.target_monolingual`."""
        return self._build_monolingual_stage("extra-targets", "target_monolingual", "target")

    def _build_monolingual_stage(self, name: str, key: str, language_side: str) -> MonolingualStage | None:
        files = resolve_input_files(getattr(self.config.teachers, key), f"teachers.{key}")
        if not files:
            return None
        return MonolingualStage(
            name=name,
            parts=(),
            side="source",
            files=files,
            encoding=self.config.data.encoding,
            held_out=self.inputs.text.all_held_out,
            held_out_side=language_side,
        )

    def data(self, teachers: Sequence[Teacher], backward: Sequence[TrainStage] = ()) -> SelCorpusStage:
        """Return the SEL corpus that the `distil` keys describe.

        Args:
            teachers: The systems or files whose translations of the training sources become targets.
            backward: Backward teachers, whose translations of the references become sources.
        """
        distil = self.config.distil
        models = [teacher for teacher in teachers if isinstance(teacher, ModelStage)]
        files = tuple(teacher for teacher in teachers if isinstance(teacher, ExternalTranslationsStage))
        closest_language = self.config.data.target if distil.closest else ""
        back_translations = [
            stage for model in backward for stage in self._build_translations("decode", [model], model.original)
        ]
        if self.target_monolingual:
            branch = self.build_backward_branch()
            back_translations += self._build_translations("decode-extra", [branch], self.target_monolingual)
        return SelCorpusStage(
            name="sel-data",
            corpus=self.corpus,
            translations=self._build_translations("decode", models, self.corpus, closest_language) + files,
            reference=distil.reference,
            extra=self._build_translations("decode-extra", models, self.monolingual) if self.monolingual else (),
            backward=tuple(back_translations),
            synthetic=tuple(teacher for teacher in teachers if isinstance(teacher, SyntheticTranslationsStage)),
            mbr=distil.outputs == "mbr",
        )

    def _build_translations(
        self, prefix: str, systems: Sequence[ModelStage], text: BitextStage, closest_language: str = ""
    ) -> tuple[TranslateCorpusStage, ...]:
        return tuple(
            get_translate_stage_type(system)(
                name=f"{prefix}-{system.name}",
                corpus=text,
                system=system,
                decode_config=system.normalize_decode_config(self.config.decode),
                closest=closest_language,
            )
            for system in _select_systems(systems, self.config.distil.outputs)
        )

    def student(
        self,
        name: str,
        corpus: Stage,
        dropout: float | None = None,
        loss: Callable[[Prediction], Any] | None = None,
        **changes: Any,
    ) -> TrainStage:
        """Return a model with the student's architecture and number of training steps.

        Args:
            name: The system's name, which also determines its seed.
            corpus: `school.corpus`, or a result of `school.data`.
            dropout: By default `student.dropout`, or else `train.dropout`, times `distil.dropout_factor` on SEL data.
            loss: A per-token loss that replaces the built-in one.
            **changes: `teacher` and `teacher_weight` for WEL, a `seed`, or a `role` in the report.
        """
        if unknown_keywords := changes.keys() - _STUDENT_KEYWORDS:
            raise UserError(
                f"school.student has no keyword {min(unknown_keywords)!r}. "
                f"Its keywords are {', '.join(_STUDENT_KEYWORDS)}."
            )
        role = changes.setdefault("role", "student")
        if role not in typing.get_args(Role):
            raise UserError(f"school.student's role must be one of {', '.join(typing.get_args(Role))}, not {role!r}.")
        distil = self.config.distil
        base_config = self.inputs.train_config
        if changes.get("teacher"):
            changes.setdefault("teacher_weight", distil.wel_teacher_weight)
        if corpus is not self.corpus:
            factor = _SEL_DROPOUT_FACTOR if distil.dropout_factor is None else distil.dropout_factor
            base_config = dataclasses.replace(base_config, dropout=base_config.dropout * factor)
        base_config = self.config.student.apply_to_training(base_config)
        dropout = base_config.dropout if dropout is None else dropout
        steps = scale_steps(base_config.steps, distil.steps_factor)
        stage = dataclasses.replace(
            self.build_base_model(name, distil.order),
            corpus=corpus,
            architecture=self.config.student.apply_to(self.inputs.architecture),
            train_config=dataclasses.replace(base_config, steps=steps, dropout=dropout),
            loss=CustomLoss.from_function(loss) if loss else None,
            **changes,
        )
        return self._apply_warm_start(stage) if distil.warm_start else self.inputs.initialize_model(stage)

    def _apply_warm_start(self, student: TrainStage) -> FineTuneStage:
        if self.config.has_parent:
            raise UserError("With a parent, every model starts from its weights. Leave distil.warm_start unset.")
        # The SEL students start from different teachers, round-robin.
        number_match = re.fullmatch(r"sel-(\d+)", student.name)
        teacher, teacher_architecture, teacher_config = self._select_initial_teacher(
            student.order, int(number_match[1]) - 1 if number_match else 0
        )
        architecture = self.config.student.apply_to(teacher_architecture)
        if key := find_incompatible_key(architecture, teacher_architecture):
            raise UserError(
                "A warm-started student must have its teacher's architecture, except for fewer layers: "
                f"student.{key}={getattr(architecture, key)}, and the teacher has {getattr(teacher_architecture, key)}."
            )
        train_config = dataclasses.replace(
            student.train_config,
            optimizer=teacher_config.optimizer,
            learning_rate=self.config.student.learning_rate or teacher_config.learning_rate,
        )
        return _initialize_from(student, teacher, architecture, train_config)

    def _select_initial_teacher(self, student_order: Order, index: int) -> tuple[ModelStage, Architecture, TrainConfig]:
        """Return the teacher that student `index` starts from, its architecture, and the hyperparameters for it."""
        order = get_warm_start_order(student_order)
        if count := self.get_teacher_count(order, required_by="" if self.outside else "distil.warm_start"):
            teacher = self.teacher(order, 1 + index % count)
            return teacher, teacher.architecture, teacher.train_config
        vocabulary = self.corpus.vocabulary
        assert isinstance(vocabulary, ExternalModelStage)
        candidates = [
            (stage, stage.single_model_architecture)
            for stage in self.outside
            if stage.single_model_architecture
            and stage.generation_order == order
            and stage.ensemble.vocabularies == vocabulary.ensemble.vocabularies
        ]
        if not candidates:
            raise UserError(
                f"distil.warm_start needs teachers.{order} of at least 1, or in teachers.models a single "
                f"{order.upper()} model with the vocabulary of {vocabulary.name}."
            )
        stage, architecture = candidates[index % len(candidates)]
        if isinstance(stage.ensemble.vocabularies.source, MarianVocabulary):  # It is imported.
            return stage, architecture, self.config.teachers.apply_to_fine_tuning(self.config.train)
        return stage, architecture, self.config.train

    def build_student_variant(self, name: str, base_student: TrainStage, corpus: Stage, **changes: Any) -> TrainStage:
        """Return a student with the seed of `base_student`, or `base_student` itself if nothing else differs."""
        student = self.student(base_student.name, corpus, **changes)
        return base_student if student.key == base_student.key else dataclasses.replace(student, name=name)

    def build_control(self) -> TrainStage:
        """Return the baseline: a student that trains without teachers."""
        return self.student("control", self.corpus, self.config.distil.control_dropout, role="control")

    @property
    def control(self) -> list[ModelStage]:
        """The result of `build_control`, or an empty list if the key `control` is false."""
        return [self.build_control()] if self.config.control else []


def find_incompatible_key(student: Architecture, teacher: Architecture) -> str | None:
    """Return a key of `student` that prevents a warm start from `teacher`. A student may have fewer layers."""
    for key, expected in vars(teacher).items():
        value = getattr(student, key)
        if value > expected if key.endswith("_layers") else value != expected:
            return key
    return None


def get_warm_start_order(student_order: Order) -> Order:
    """Mask-Predict has the same parameters as the left-to-right network, and converges much faster from them."""
    return "r2l" if student_order == "r2l" else "l2r"


def scale_steps(steps: int, factor: float) -> int:
    """Return `steps * factor`, rounded and at least 1."""
    return max(1, round(steps * factor))


def build_fine_tune_stage(
    stage: TrainStage, initial_model: TrainStage, learning_rate_factor: float = 1
) -> FineTuneStage:
    """Return `stage` initialized from `initial_model`, with half its training steps and a scaled learning rate."""
    train_config = dataclasses.replace(
        stage.train_config,
        steps=max(1, stage.train_config.steps // 2),
        learning_rate=learning_rate_factor * stage.train_config.learning_rate,
    )
    return FineTuneStage.from_train_stage(dataclasses.replace(stage, train_config=train_config), initial_model)


def _initialize_from(
    stage: TrainStage, initial_model: ModelStage, architecture: Architecture, train_config: TrainConfig
) -> FineTuneStage:
    stage = dataclasses.replace(stage, architecture=architecture, train_config=train_config)
    return FineTuneStage.from_train_stage(stage, initial_model)


def append_ensemble(name: str, members: Sequence[ModelStage], role: Role = "teacher_ensemble") -> list[ModelStage]:
    """Return `members` followed by their ensemble, if there are several. The last item represents the group."""
    return [*members, EnsembleStage(name, tuple(members), role=role)] if len(members) > 1 else list(members)


def _select_systems(systems: Sequence[ModelStage], outputs: str) -> list[ModelStage]:
    """Filter `systems` by the value of `distil.outputs`. A model that belongs to no ensemble is always kept."""
    if outputs == "members":
        return [system for system in systems if not isinstance(system, EnsembleStage)]
    if outputs == "ensembles":
        ensembles = [system for system in systems if isinstance(system, EnsembleStage)]
        member_keys = {member.key for ensemble in ensembles for member in ensemble.members}
        return [system for system in systems if isinstance(system, EnsembleStage) or system.key not in member_keys]
    return list(systems)
