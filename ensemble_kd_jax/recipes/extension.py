"""`train.extra_steps`: continues training the models that a recipe ends with, and changes none of its stages."""

import dataclasses

from ensemble_kd_jax.pipeline.stage import sort_topologically
from ensemble_kd_jax.recipes.builder import Outcome
from ensemble_kd_jax.recipes.inputs import derive_seed
from ensemble_kd_jax.stages.training import EnsembleStage, ExtensionStage, ModelStage, TrainStage

LEARNING_RATE_FACTOR = 0.5  # The peak of an extension, relative to that of the training run that it continues.
NAME_SUFFIX = "-extended"
# The originals of these roles remain baselines. A control can overfit, so the report uses the better one of the two.
_RETAINED_ROLES = ("control", "scratch", "cold_start", "no_language_model", "sel_student")


def extend_outcome(outcome: Outcome, extra_steps: int) -> Outcome:
    """Return `outcome` with its last models trained for `extra_steps` more, beside the original ones.

    The student and its baselines get the same number of steps. A model that another one learns from or starts from is
    not extended, unless it is the recipe's own or a student in a study.
    """
    if not extra_steps:
        return outcome
    trained_stages = [stage for stage in sort_topologically(outcome.all_systems) if isinstance(stage, TrainStage)]
    kept_keys = {stage.key for trained in trained_stages for stage in sort_topologically(trained.inputs)}
    study_systems = (system for study in outcome.studies for row in study.rows.values() for system in row.values())
    kept_keys -= {outcome.final.key, *(system.key for system in study_systems if system.role.endswith("student"))}

    def extend_system(system: ModelStage) -> ModelStage:
        is_students_teacher = system.role in ("teacher", "backward_teacher") and outcome.final.role != system.role
        if system.key in kept_keys or is_students_teacher:
            return system
        if isinstance(system, TrainStage):
            return build_extension(system, extra_steps)
        if isinstance(system, EnsembleStage):
            members = tuple(map(extend_system, system.members))
            if any(new is not old for new, old in zip(members, system.members, strict=True)):
                return dataclasses.replace(system, name=system.name + NAME_SUFFIX, members=members)
        return system

    originals = [
        system if system.role in _RETAINED_ROLES else dataclasses.replace(system, role="other")
        for system in outcome.all_systems
        if extend_system(system) is not system
    ]
    studies = [
        study._replace(
            rows={
                label: {column: extend_system(system) for column, system in row.items()}
                for label, row in study.rows.items()
            }
        )
        for study in outcome.studies
    ]
    return Outcome([*originals, *map(extend_system, outcome.systems)], extend_system(outcome.final), studies)


def build_extension(stage: TrainStage, extra_steps: int) -> ExtensionStage:
    """Keep the data, the objective and the frozen parts of `stage`, with a new schedule and a new data order."""
    values = {declaration.name: getattr(stage, declaration.name) for declaration in dataclasses.fields(stage)}
    if frozen_steps := values.get("frozen_steps"):
        remaining_steps = frozen_steps - stage.train_config.steps
        values |= (
            {"frozen_steps": remaining_steps} if remaining_steps > 0 else {"frozen_parts": (), "frozen_steps": None}
        )
    train_config = dataclasses.replace(
        stage.train_config,
        steps=extra_steps,
        learning_rate=LEARNING_RATE_FACTOR * stage.train_config.learning_rate,
        schedule="linear",
    )
    # From the seed and not the name, so that a study's variants still share their data order.
    seed = derive_seed(stage.seed, NAME_SUFFIX)
    values |= {"name": stage.name + NAME_SUFFIX, "start": stage, "train_config": train_config, "seed": seed}
    if stage.role == "sel_student":  # The models of that role differ only in their seeds.
        values["role"] = "student"
    return ExtensionStage(**values)
