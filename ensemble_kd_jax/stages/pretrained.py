"""The stages of `teachers.pretrained`.

They all set `validates_input`, so they run one at a time, before any training and before JAX reserves GPU memory.
"""

import dataclasses
import itertools
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from ensemble_kd_jax.config.decoding import DecodeConfig, Precision
from ensemble_kd_jax.errors import UserError
from ensemble_kd_jax.pipeline.stage import PARTIAL_DIRECTORY, Resources
from ensemble_kd_jax.pretrained.files import ModelFiles
from ensemble_kd_jax.runtime import progress
from ensemble_kd_jax.stages.decoding import TranslateCorpusStage, TranslationsResults, measure_length_ratio
from ensemble_kd_jax.stages.evaluation import EvaluateStage
from ensemble_kd_jax.stages.training import ModelStage

if TYPE_CHECKING:
    from ensemble_kd_jax.pretrained.process import PretrainedTranslator

MAX_SHARD_LINES = 1000  # These models are orders of magnitude slower than those that `decode.shard_lines` suits.


@dataclass(frozen=True)
class PretrainedModelStage(ModelStage):
    """Downloads a transformers model, and checks that it translates `languages`. The weights are not copied."""

    kind = "pretrained-teacher"
    validates_input = True
    files: ModelFiles
    languages: tuple[str, str]
    prompt: str
    prefix: str
    precision: Precision = field(metadata={"operational": True})  # Of the trial load.

    @property
    def runs_on(self) -> Resources:
        return "device"

    def create_translator(
        self, decode_config: DecodeConfig, nbest_size: int = 1, *, download_weights: bool = True
    ) -> "PretrainedTranslator":
        from ensemble_kd_jax.pretrained.process import PretrainedTranslator
        from ensemble_kd_jax.pretrained.worker import TeacherSettings

        teacher = TeacherSettings(self.files, self.languages, self.prompt, self.prefix)
        return PretrainedTranslator(teacher, decode_config, nbest_size, download_weights=download_weights)

    def run(self, work_directory: Path) -> Any:
        with self.create_translator(DecodeConfig(precision=self.precision)):
            return {"location": self.files.location}

    def normalize_decode_config(self, decode_config: DecodeConfig) -> DecodeConfig:
        shard_lines = min(decode_config.shard_lines, MAX_SHARD_LINES)
        return dataclasses.replace(super().normalize_decode_config(decode_config), shard_lines=shard_lines)

    def load_ensemble(self, work_directory: Path) -> NoReturn:
        raise UserError(self.format_usage_error())

    def format_usage_error(self) -> str:
        return (
            f"{self.name} ({self.files.name}) can only translate text for a SEL student, as with recipe=sel. "
            "It cannot be the final model, teach by WEL or join an ensemble."
        )


@dataclass(frozen=True)
class PretrainedTranslateStage(TranslateCorpusStage):
    """Translates `corpus`, and rejects a teacher whose translations of the training pairs are mostly degenerate."""

    kind = "pretrained-translate"
    validates_input = True
    system: PretrainedModelStage

    @property
    def teacher_description(self) -> str:
        return f"{self.system.name} ({self.system.files.name})"

    def run(self, work_directory: Path) -> TranslationsResults:
        results = super().run(work_directory)
        if self.has_references:
            self.classify_rows(work_directory, measure_length_ratio(self.corpus, work_directory))
        return results

    def _open_translator(self, work_directory: Path) -> "PretrainedTranslator":
        return self.system.create_translator(self.decode_config, self.nbest_size)


@dataclass(frozen=True)
class PretrainedEvaluateStage(EvaluateStage):
    """Translates the held-out splits in resumable shards, and scores them."""

    kind = "pretrained-evaluate"
    validates_input = True
    system: PretrainedModelStage

    def run(self, work_directory: Path) -> dict[str, Any]:
        from ensemble_kd_jax.decode.shards import add_offsets, translate_in_shards

        results: dict[str, Any] = {}
        with self.system.create_translator(self.decode_config) as translator:
            for split in self.splits:
                sources = list(split.read_lines(work_directory, "source"))
                shard_directory = self.get_directory(work_directory) / PARTIAL_DIRECTORY / split.name
                inputs = add_offsets(itertools.batched(sources, self.decode_config.shard_lines))
                with progress.track_task(f"{self.name} ({split.name})", len(sources)) as show_progress:
                    shards = translate_in_shards(
                        translator, inputs, shard_directory, lambda count: show_progress(count, "")
                    )
                    hypotheses = [nbest_list[0].text for shard in shards for nbest_list in shard]
                results[split.name] = self._store_and_score(hypotheses, split, work_directory)
        return results | {"precision": translator.precision}


def get_translate_stage_type(system: ModelStage) -> type[TranslateCorpusStage]:
    """Return the kind of stage in which `system` translates a corpus."""
    return PretrainedTranslateStage if isinstance(system, PretrainedModelStage) else TranslateCorpusStage


def get_evaluate_stage_type(system: ModelStage) -> type[EvaluateStage]:
    """Return the kind of stage in which `system` translates held-out sets."""
    return PretrainedEvaluateStage if isinstance(system, PretrainedModelStage) else EvaluateStage
