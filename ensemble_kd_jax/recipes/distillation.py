"""The ensemble paper's recipes: WEL, SEL, SWEL, and two earlier methods."""

import dataclasses
from collections.abc import Sequence

from ensemble_kd_jax.config.architecture import Order
from ensemble_kd_jax.errors import UserError
from ensemble_kd_jax.recipes.builder import Outcome, School, append_ensemble
from ensemble_kd_jax.stages.sel_corpus import SelCorpusStage
from ensemble_kd_jax.stages.training import EnsembleStage, ExternalModelStage, ModelStage, TrainStage
from ensemble_kd_jax.stages.vocabulary import VocabularyStage


def build_baseline_recipe(school: School) -> Outcome:
    """Train the teachers and their ensembles, and no student."""
    systems = [teacher for teacher in school.teachers if isinstance(teacher, ModelStage)]
    if not systems:
        raise UserError("recipe=baseline has no model to train: its only teachers are files.")
    return Outcome(systems, systems[0])


def build_wel_recipe(school: School) -> Outcome:
    """Word-level ensemble learning from the teachers of the student's generation order (Eq. 9)."""
    order = school.config.distil.order
    count = school.get_teacher_count(order, required_by="" if school.outside else "WEL")
    teachers = [*school.group(order, count), *school.outside]
    if school.outside:
        _require_wel_compatibility(school.outside, school.corpus.vocabulary, order)
        members = [teacher for teacher in teachers if not isinstance(teacher, EnsembleStage)]
        teachers += append_ensemble("ensemble", members)[-1:]
    return Outcome([*teachers, *school.control], build_wel_student(school, teachers[-1]))


def _require_wel_compatibility(
    teachers: Sequence[ExternalModelStage], vocabulary: VocabularyStage, order: Order
) -> None:
    from ensemble_kd_jax.models.ensemble import require_compatible  # Imports JAX.

    if not isinstance(vocabulary, ExternalModelStage):
        raise UserError("A child has its own vocabulary, so with a parent teachers.models cannot teach by WEL.")
    for teacher in teachers:
        model = teacher.ensemble.members[0]
        if model.order != order:
            raise UserError(f"{model.name} generates {model.order.upper()}, so it cannot teach {order.upper()} by WEL.")
        require_compatible(dataclasses.replace(vocabulary.ensemble.members[0], order=order), model)


def build_sel_recipe(school: School) -> Outcome:
    """Sequence-level ensemble learning: train on the reference and on every teacher's and ensemble's output."""
    return Outcome(school.systems, build_sel_student(school))


def build_swel_recipe(school: School) -> Outcome:
    """Train several SEL students, then distill them into one by WEL (Algorithm 1)."""
    return Outcome([*school.systems, *_build_sel_group(school)], build_swel_student(school))


def build_ensemble_distillation_recipe(school: School) -> Outcome:
    """Train on the reference and the left-to-right ensemble's output (Freitag et al., 2017)."""
    teachers = school.group("l2r", school.get_teacher_count("l2r", required_by="ensemble distillation"))
    corpus = _build_published_corpus(school, teachers, "ensembles")
    return Outcome([*teachers, *school.control], school.student("distilled", corpus))


def build_data_diversification_recipe(school: School) -> Outcome:
    """Train on the reference and the output of equally many forward and backward models (Nguyen et al., 2019)."""
    require_no_parent(school)
    count = school.get_teacher_count("l2r", required_by="data diversification")
    teachers = school.group("l2r")
    backward_teachers = [school.backward(f"backward-{number}") for number in range(1, count + 1)]
    corpus = _build_published_corpus(school, teachers, "members", backward_teachers)
    return Outcome([*teachers, *school.control], school.student("diversified", corpus))


def _build_published_corpus(
    school: School, teachers: list[ModelStage], outputs: str, backward_teachers: Sequence[TrainStage] = ()
) -> SelCorpusStage:
    """Return an earlier method's corpus as its paper defines it, ignoring the keys that configure SEL's."""
    school = school.override_config("teachers", monolingual="", target_monolingual="")
    return school.override_config(outputs=outputs, reference=True, closest=False).data(teachers, backward_teachers)


def build_wel_student(school: School, teacher: ModelStage | None = None) -> TrainStage:
    """Return the WEL student of `teacher`, by default the ensemble of the student's generation order."""
    order = school.config.distil.order
    teacher = teacher or school.group(order, school.get_teacher_count(order, required_by="WEL"))[-1]
    return school.student("wel", school.corpus, teacher=teacher)


def build_sel_student(school: School, number: int = 1) -> TrainStage:
    """Return a student of all teachers' translations. `number` determines its name and seed."""
    return school.student(f"sel-{number}", school.data(school.teachers), role="sel_student")


def _build_sel_group(school: School) -> list[ModelStage]:
    students = [build_sel_student(school, number) for number in range(1, school.config.distil.sel_students + 1)]
    return append_ensemble("ensemble-sel", students, "student_ensemble")


def build_swel_student(school: School) -> TrainStage:
    """Return the WEL student of the SEL students' ensemble."""
    distil = school.config.distil
    corpus = school.data(school.teachers) if distil.swel_data == "sel" else school.corpus
    teacher = _build_sel_group(school)[-1]
    return school.student("swel", corpus, teacher=teacher, teacher_weight=distil.swel_teacher_weight)


def require_no_parent(school: School) -> None:
    if school.config.has_parent:
        raise UserError(f"recipe={school.config.recipe} has models that cannot start from a parent. Use hot_distil.")
