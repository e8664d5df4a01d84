"""Plans the teachers of `teachers.synthetic`, `teachers.synthetic_source` and `teachers.synthetic_target`."""

from ensemble_kd_jax.config.schema import Config
from ensemble_kd_jax.errors import UserError
from ensemble_kd_jax.recipes.inputs import RecipeInputs, resolve_input_files
from ensemble_kd_jax.stages.synthetic_bitexts import ReadSyntheticStage, SyntheticTranslationsStage


def build_synthetic_teachers(config: Config, inputs: RecipeInputs) -> list[SyntheticTranslationsStage]:
    bitexts, sources, targets = (
        resolve_input_files(getattr(config.teachers, key), f"teachers.{key}")
        for key in ("synthetic", "synthetic_source", "synthetic_target")
    )
    if len(sources) != len(targets):
        raise UserError(
            f"teachers.synthetic_source names {len(sources)} file(s) and teachers.synthetic_target names "
            f"{len(targets)}. Give a target file for each source file, or a file with both in teachers.synthetic."
        )
    return [
        SyntheticTranslationsStage(
            name=f"synthetic-{number}",
            corpus=ReadSyntheticStage(
                name=f"synthetic-text-{number}",
                files=files,
                languages=config.data.languages,
                encoding=config.data.encoding,
                is_training=True,
                column_selection=config.data.columns if len(files) == 1 else "",
                held_out=inputs.text.all_held_out,
            ),
            original=inputs.corpus,
        )
        for number, files in enumerate((*zip(bitexts), *zip(sources, targets, strict=True)), 1)
    ]
