"""`cheap` and `best`, which use branches: teachers that are fine-tuned from the first L2R teacher."""

import dataclasses

from ensemble_kd_jax.recipes.builder import Outcome, School, build_fine_tune_stage, find_incompatible_key, scale_steps
from ensemble_kd_jax.recipes.corpus_size import count_pairs
from ensemble_kd_jax.recipes.distillation import build_sel_student, require_no_parent
from ensemble_kd_jax.recipes.extension import build_extension
from ensemble_kd_jax.stages.training import EnsembleStage, ModelStage, TrainStage

_SECOND_ROUND_FRACTION = 0.5  # The steps of the second round of `best`, relative to those of the first.
_LARGE_PAIR_COUNT = 20_000  # On a smaller corpus, the student overfits with the ensemble paper's halved dropout.


def build_cheap_recipe(school: School) -> Outcome:
    """Train one teacher, and fine-tune an R2L teacher, a backward teacher and the student from its weights."""
    teachers, student, control = _build_first_round(school)
    return Outcome([*teachers, control] if school.config.control else teachers, student)


def build_best_recipe(school: School) -> Outcome:
    """Run `cheap`, then continue training its student by WEL from the ensemble of that student and its control."""
    if school.config.defaults_version < 5:
        return _build_best_recipe_before_version_5(school)
    teachers, first_student, control = _build_first_round(school)
    first_student = dataclasses.replace(first_student, role="sel_student")
    steps = scale_steps(first_student.train_config.steps, _SECOND_ROUND_FRACTION)
    if school.config.control:
        extended_controls = [build_extension(control, steps)]
    else:  # It still teaches, but has fewer steps than the student, so it is no baseline.
        control, extended_controls = dataclasses.replace(control, role="branch_teacher"), []
    ensemble = EnsembleStage("ensemble", (first_student, control), role="student_ensemble")
    student = dataclasses.replace(
        build_extension(first_student, steps),
        name="best",
        teacher=ensemble,
        teacher_weight=school.config.distil.wel_teacher_weight,
    )
    return Outcome([*teachers, first_student, control, ensemble, *extended_controls], student)


def _build_first_round(school: School) -> tuple[list[ModelStage], TrainStage, TrainStage]:
    """Return the forward teachers, the student and the control of `cheap`."""
    require_no_parent(school)
    school = school.override_config("teachers", l2r=1, r2l=1)
    backward_teacher = school.build_backward_branch()
    l2r_teacher = school.teacher("l2r", 1)
    if school.config.distil.order == "r2l":  # The warm start needs a fully trained R2L teacher, which also teaches.
        r2l_teacher = school.teacher("r2l", 1)
    else:
        r2l_teacher = build_fine_tune_stage(school.build_base_model("branch-r2l", "r2l", "branch_teacher"), l2r_teacher)
    corpus = school.data([l2r_teacher, r2l_teacher, *school.external_sources], [backward_teacher])
    architecture = l2r_teacher.architecture
    if not find_incompatible_key(school.config.student.apply_to(architecture), architecture):
        school = school.override_config(warm_start=True)  # Any other student starts from random weights.
    if school.config.distil.dropout_factor is None and _has_small_corpus(school):
        school = school.override_config(dropout_factor=1.0)
    return [l2r_teacher, r2l_teacher, *school.outside], school.student("cheap", corpus), school.build_control()


def _has_small_corpus(school: School) -> bool:
    return count_pairs(school.inputs.text.raw_train, school.config.data, _LARGE_PAIR_COUNT) < _LARGE_PAIR_COUNT


def _build_best_recipe_before_version_5(school: School) -> Outcome:
    """Fine-tune the SEL student for half as many steps again, with back-translated sources added."""
    require_no_parent(school)
    sel_student = build_sel_student(school)
    # By default, SEL gives each original source nine targets, so a back-translated pair has a weight of 3.
    corpus = school.data(school.teachers, [school.build_backward_branch()] * 3)
    stage = school.override_config(warm_start=False).student("best", dataclasses.replace(corpus, name="best-data"))
    # A warm start from an external teacher gives the SEL student that teacher's architecture and optimizer.
    stage = dataclasses.replace(stage, architecture=sel_student.architecture, train_config=sel_student.train_config)
    student = build_fine_tune_stage(stage, sel_student, learning_rate_factor=0.5)
    # The control trains for as many steps as both phases together.
    school = school.override_config(steps_factor=1.5 * school.config.distil.steps_factor)
    return Outcome([*school.systems, sel_student], student)
