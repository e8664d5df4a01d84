"""Plans a run and rejects the overrides that it would ignore.

No recipe lists the keys that it reads: a key is read if other values of it produce other stage keys.
A key that stage keys cannot decide declares a `condition` in its `define_field` call.
"""

import contextlib
import io
import os
import typing
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from ensemble_kd_jax.config import loading
from ensemble_kd_jax.config.schema import Config
from ensemble_kd_jax.errors import UserError
from ensemble_kd_jax.pipeline.stage import sort_topologically
from ensemble_kd_jax.pipeline.work_directory import read_defaults_version
from ensemble_kd_jax.recipes.experiment import Experiment, Recipe
from ensemble_kd_jax.recipes.input_cache import cache_inputs
from ensemble_kd_jax.recipes.pretrained import pin_revisions
from ensemble_kd_jax.runtime import progress
from ensemble_kd_jax.stages.training import TrainStage

_FIELDS = dict(loading.iterate_fields(Config))
_TRANSFER_SECTIONS = ("child.", "transfer.", "align.")


def plan_experiment(
    config_name: str,
    overrides: Mapping[str, Any] | None = None,
    recipe: Recipe | None = None,
    workdir: str | os.PathLike[str] | None = None,
) -> Experiment:
    """Plan the run of a preset or config file with `overrides`, and with the defaults of `workdir`.

    A preset or config file may serve several recipes, so of its own values only input files and models are checked.

    Raises:
        UserError: The run would ignore an override, or an input file or model.
    """
    base_values = loading.read_values(config_name, overrides, read_defaults_version(workdir))
    config = loading.build_config(Config, base_values | dict(overrides or {}))
    config = pin_revisions(config, workdir)
    with cache_inputs():
        experiment = Experiment.from_config(config, recipe)
        with progress.suppress_output(), contextlib.redirect_stdout(io.StringIO()):
            probes = _list_probes(config, base_values, recipe)
            if unused_probes := [probe for probe in probes if not probe.is_read_by(experiment)]:
                raise UserError(_format_rejection(unused_probes, experiment))
    return experiment


@dataclass(frozen=True)
class _Probe:
    """Tests whether a plan reads `key`, by planning again with each of `other_values`."""

    key: str
    other_values: list[Any]
    recipe: Recipe | None

    def is_read_by(self, experiment: Experiment) -> bool:
        metadata = _FIELDS[self.key].metadata
        if condition := metadata["condition"]:
            stage_kinds = {stage.kind for stage in sort_topologically(experiment.target_stages)}
            return bool(condition(experiment.config, stage_kinds))
        if metadata["operational"]:
            return True
        # A value that makes planning fail has been read too.
        plans = self._plan_alternatives(experiment.config)
        return any(plan is None or self._has_other_stages(experiment, plan) for plan in plans)

    def is_read_with(self, config: Config) -> bool:
        """Whether `config` is valid and reads the key. A planning failure is no evidence here."""
        experiment = _try_planning(config, self.recipe)
        if experiment is None:
            return False
        plans = self._plan_alternatives(config)
        return any(plan is not None and self._has_other_stages(experiment, plan) for plan in plans)

    def _plan_alternatives(self, config: Config) -> Iterator[Experiment | None]:
        if self.key.startswith(("data.", "parent.")) and _FIELDS[self.key].type is str:
            # Another path or language code must not start a download.
            config = loading.replace_value(config, "data.download", "")
        for value in self.other_values:
            yield _try_planning(loading.replace_value(config, self.key, value), self.recipe)

    def _has_other_stages(self, first: Experiment, second: Experiment) -> bool:
        if _FIELDS[self.key].metadata["is_training_input"] and not self.recipe:
            return _get_training_keys(first) != _get_training_keys(second)
        # The comparison stage depends on every reported system and on its evaluation.
        return first.comparison.key != second.comparison.key


def _get_training_keys(experiment: Experiment) -> set[str]:
    return {stage.key for stage in sort_topologically(experiment.target_stages) if isinstance(stage, TrainStage)}


def _try_planning(config: Config, recipe: Recipe | None) -> Experiment | None:
    try:
        return Experiment.from_config(config, recipe)
    except Exception:  # A custom recipe may raise anything for a config that its author never intended.
        return None


def _list_probes(config: Config, base_values: Mapping[str, Any], recipe: Recipe | None) -> Iterator[_Probe]:
    """Yield a probe for each value that differs from the preset's, and for each input file or model."""
    for key, field in _FIELDS.items():
        value = loading.get_value(config, key)
        if field.metadata["is_training_input"]:
            if value:
                yield _Probe(key, [field.default], recipe)
            continue
        base_value = loading.get_value(Config(), key)
        with contextlib.suppress(UserError):  # The override may replace an invalid value of the file.
            base_value = loading.parse_value(key, field, base_values.get(key, base_value))
        if value != base_value:
            # The second value accepts an override that is read but redundant, as in model.size=base model.width=512.
            candidates = _list_valid_values(key, base_value if value is None else value)
            other_values = [candidate for candidate in candidates if candidate not in (value, base_value)]
            yield _Probe(key, [base_value, *other_values[:1]], recipe)


def _list_valid_values(key: str, value: Any) -> Iterator[Any]:
    """Yield values other than `value` that the declaration of `key` allows."""
    field = _FIELDS[key]
    candidates: list[Any]
    if choices := loading.get_choices(field):
        candidates = choices
    elif isinstance(value, bool):
        candidates = [not value]
    elif isinstance(value, str):
        candidates = [f"{value}0"]
    elif value:
        candidates = [2 * value, type(value)(value / 2)]  # Doubling keeps a width a multiple of its heads.
    else:
        candidates = [0.5, 1]
    for candidate in candidates:
        try:
            parsed = loading.parse_value(key, field, candidate)
        except UserError:
            continue
        if parsed != value:
            yield parsed


def _find_enabling_changes(probe: _Probe, config: Config) -> Iterator[str]:
    """Yield the changes of one choice, boolean or zero-valued key with which `probe.key` would be read."""
    for key, field in _FIELDS.items():
        if (
            key == probe.key
            or key.startswith(("data.", "defaults_", "pod.", "slurm."))
            or field.metadata["operational"]
        ):
            continue
        value = loading.get_value(config, key)
        if value is None or not (value == 0 or field.type is bool or typing.get_origin(field.type) is typing.Literal):
            continue
        candidates = list(_list_valid_values(key, value))
        enabling_values = [
            str(candidate)
            for candidate in (candidates[:1] if value == 0 else candidates)
            if probe.is_read_with(loading.replace_value(config, key, candidate))
        ]
        if enabling_values:
            yield f"{key}={'|'.join(enabling_values)}"


def _format_rejection(unused_probes: list[_Probe], experiment: Experiment) -> str:
    probe, *other_probes = unused_probes
    config = experiment.config
    metadata = _FIELDS[probe.key].metadata
    value = loading.get_value(config, probe.key)
    sentences = [f"{probe.key}={value} has no effect in this run of recipe={experiment.recipe_name}."]
    if probe.key.startswith(_TRANSFER_SECTIONS) and not config.has_parent:
        sentences.append("It requires a parent: parent.source and parent.dir, or parent.model.")
    elif metadata["requires"]:
        sentences.append(f"It requires {metadata['requires']}.")
    if not metadata["condition"] and (changes := list(_find_enabling_changes(probe, config))):
        sentences.append(f"It would be used with {' or '.join(changes)}.")
    sentences.append("Remove it." if not other_probes else "Remove it and these, which have no effect either:")
    return " ".join([*sentences, ", ".join(other.key for other in other_probes)]).strip()
