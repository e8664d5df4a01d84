"""Stages that write a teacher's translations of a corpus, by decoding or from the user's file."""

import contextlib
import itertools
from collections import Counter
from collections.abc import Generator, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, NotRequired

import numpy as np

from ensemble_kd_jax.config.decoding import DecodeConfig
from ensemble_kd_jax.config.fields import define_optional_field
from ensemble_kd_jax.data import teacher_files, text
from ensemble_kd_jax.errors import UserError
from ensemble_kd_jax.evaluation.boilerplate import Row
from ensemble_kd_jax.evaluation.degeneracy import DEFECTS, DefectClassifier
from ensemble_kd_jax.evaluation.metrics import select_closest
from ensemble_kd_jax.evaluation.misalignment import find_misalignment
from ensemble_kd_jax.pipeline.stage import (
    PARTIAL_DIRECTORY,
    InputFile,
    Resources,
    Stage,
    StageResults,
    format_rebuild_advice,
)
from ensemble_kd_jax.runtime import cancellation, progress
from ensemble_kd_jax.stages.data import CHUNK_SIZE, BitextStage, FileReadingStage, MonolingualStage, ReadTextStage
from ensemble_kd_jax.stages.training import EnsembleStage, ModelStage, TrainStage
from ensemble_kd_jax.storage.files import CorruptFileError

if TYPE_CHECKING:
    from ensemble_kd_jax.decode.shards import Shard, ShardTranslator

SAMPLE_ROWS = 10_000
CLASSIFIED_CHUNK_ROWS = 1000
MIN_TRAINING_STEPS = 100  # A shorter training run is a smoke test, whose output is expected to be degenerate.


class TranslationsResults(StageResults):
    lines: int
    translator: NotRequired[str]  # The translator's fingerprint. External translations have neither it nor `precision`.
    precision: NotRequired[str]
    shared_seconds: NotRequired[float]  # Only from earlier releases: time spent in the stage of an ensemble.


def _sample_rows[T](rows: Iterable[T], row_count: int) -> list[T]:
    """Return about SAMPLE_ROWS of `rows`, or all if there are fewer. A fixed stride could miss periodic defects."""
    is_sampled = np.random.default_rng(0).random(row_count, np.float32) < SAMPLE_ROWS / row_count
    return list(itertools.compress(rows, is_sampled.tobytes()))


def measure_length_ratio(corpus: BitextStage, work_directory: Path) -> float:
    """Return the number of target characters per source character in `corpus`."""
    sample = _sample_rows(corpus.read_pairs(work_directory), corpus.read_results(work_directory)["pairs"])
    return sum(len(target) for _, target in sample) / sum(len(source) for source, _ in sample)


@dataclass(frozen=True)
class TranslationsStage(Stage[TranslationsResults]):
    """A stage that writes one line for each source of `corpus`."""

    corpus: BitextStage

    def get_output_path(self, work_directory: Path) -> Path:
        return self.get_directory(work_directory) / "translations.txt"

    def read_lines(self, work_directory: Path) -> Iterator[str]:
        path = self.get_output_path(work_directory)
        source_count = self.corpus.read_results(work_directory)["pairs"]
        if self.is_done(work_directory) and self.read_results(work_directory)["lines"] != source_count:
            reason = f"does not match the {source_count:,} lines of the rebuilt stage {self.corpus.name}"
            raise CorruptFileError(path, reason, format_rebuild_advice(path.parent))
        return text.read_stored_lines(path)

    @property
    def teacher_description(self) -> str:
        return self.name

    @property
    def is_smoke_test(self) -> bool:
        return False

    @property
    def has_references(self) -> bool:
        return not isinstance(self.corpus, MonolingualStage)

    def read_rows(self, work_directory: Path) -> Iterator[Row]:
        """Yield each source, its reference (empty for monolingual text) and its translation."""
        has_references = self.has_references
        references = self.corpus.read_lines(work_directory, "target") if has_references else itertools.repeat("")
        sources = self.corpus.read_lines(work_directory, "source")
        return zip(sources, references, self.read_lines(work_directory), strict=has_references)

    def classify_rows(self, work_directory: Path, length_ratio: float) -> Iterator[tuple[Row, str | None]]:
        """Return each row with its key in DEFECTS, or None. Raise `UserError` at once if most rows are degenerate."""
        sample = _sample_rows(self.read_rows(work_directory), self.corpus.read_results(work_directory)["pairs"])
        classifier = DefectClassifier(sample, length_ratio)
        defects = classifier.classify_rows(sample)
        counts = Counter(filter(None, defects))
        if 2 * counts.total() > len(sample) and not self.is_smoke_test:
            causes = ", ".join(f"in {count:,} {DEFECTS[defect]}" for defect, count in counts.most_common())
            source, _, translation = sample[defects.index(counts.most_common(1)[0][0])]
            raise UserError(
                f"The output of {self.teacher_description} is degenerate in {counts.total():,} of {len(sample):,} "
                f"checked lines: {causes}. For example, {source[:80]!r} became {translation[:120]!r}. "
                "Remove or replace this teacher; for one trained in this run, check the train and decode keys."
            )
        chunks = itertools.batched(self.read_rows(work_directory), CLASSIFIED_CHUNK_ROWS)
        return itertools.chain.from_iterable(zip(rows, classifier.classify_rows(rows), strict=True) for rows in chunks)


@dataclass(frozen=True)
class TranslateCorpusStage(TranslationsStage):
    """Translates `corpus` with `system`.

    If `closest` names the target language, the hypothesis with the best sentence BLEU is chosen from each n-best list.
    """

    kind = "translate"
    system: ModelStage
    decode_config: DecodeConfig = field(metadata={"serialized_name": "settings"})
    closest: str = define_optional_field("")

    @property
    def runs_on(self) -> Resources:
        return "shards"

    @property
    def nbest_size(self) -> int:
        return self.decode_config.beam if self.closest else 1

    @property
    def teacher_description(self) -> str:
        return f"{self.system.name} (stage {self.key})"

    @property
    def is_smoke_test(self) -> bool:
        models = self.system.members if isinstance(self.system, EnsembleStage) else (self.system,)
        return all(isinstance(model, TrainStage) and model.train_config.steps < MIN_TRAINING_STEPS for model in models)

    def is_member_of(self, other: Stage) -> bool:
        """Whether `other` translates the same text with an ensemble that includes this stage's system."""
        if not (isinstance(other, TranslateCorpusStage) and isinstance(other.system, EnsembleStage)):
            return False
        member_keys = [member.key for member in other.system.members]
        return other.corpus.key == self.corpus.key and self.system.key in member_keys

    def run_partition(self, work_directory: Path, index: int, count: int) -> None:
        with self._open_translator(work_directory) as translator:
            for _ in self._translate_shards(translator, work_directory, index, count):
                pass

    def run(self, work_directory: Path) -> TranslationsResults:
        references = self.corpus.read_lines(work_directory, "target")
        with (
            self._open_translator(work_directory) as translator,
            self.get_output_path(work_directory).open("wb") as output_file,
            contextlib.closing(self._translate_shards(translator, work_directory)) as shards,
        ):
            for shard in shards:
                rows = [[hypothesis.text for hypothesis in hypotheses] for hypotheses in shard]
                lines = select_closest(rows, references, self.closest) if self.closest else [row[0] for row in rows]
                output_file.write(text.encode_lines(lines))
        return {
            "lines": self.corpus.read_results(work_directory)["pairs"],
            "translator": translator.fingerprint,
            "precision": translator.precision,
        }

    def _open_translator(self, work_directory: Path) -> contextlib.AbstractContextManager["ShardTranslator"]:
        from ensemble_kd_jax.decode.translator import Translator
        from ensemble_kd_jax.runtime.backend import get_backend

        ensemble = self.system.load_ensemble(work_directory)
        return contextlib.nullcontext(Translator(ensemble, self.decode_config, get_backend(), self.nbest_size))

    def _translate_shards(
        self, translator: "ShardTranslator", work_directory: Path, partition_index: int = 0, partition_count: int = 1
    ) -> Generator["Shard"]:
        """Yield every `partition_count`-th shard from `partition_index`, reusing the shards that are stored."""
        from ensemble_kd_jax.decode.shards import add_offsets, translate_in_shards

        def report_progress(done_count: int) -> None:
            cancellation.raise_if_cancelled()
            show_progress(done_count, "")

        chunks = itertools.batched(self.corpus.read_lines(work_directory, "source"), self.decode_config.shard_lines)
        shards = itertools.islice(add_offsets(chunks), partition_index, None, partition_count)
        shard_directory = self.get_directory(work_directory) / PARTIAL_DIRECTORY
        with progress.track_task(self.name, self.corpus.read_results(work_directory)["pairs"]) as show_progress:
            yield from translate_in_shards(translator, shards, shard_directory, report_progress)


@dataclass(frozen=True)
class ExternalTranslationsStage(TranslationsStage, FileReadingStage):
    """Reads `file`, which has a line for each pair of `raw_text`, and omits the pairs that `corpus` dropped."""

    kind = "translations"
    validates_input = True
    raw_text: ReadTextStage = field(metadata={"serialized_name": "whole"})
    file: InputFile
    encoding: str

    @property
    def teacher_description(self) -> str:
        return f"{self.name} ({self.file.path})"

    def run(self, work_directory: Path) -> TranslationsResults:
        with self.get_output_path(work_directory).open("wb") as output_file:
            for chunk in itertools.batched(self._select_lines(work_directory), CHUNK_SIZE):
                cancellation.raise_if_cancelled()
                output_file.write(text.encode_lines(chunk))
        rows = self.classify_rows(work_directory, measure_length_ratio(self.corpus, work_directory))
        # Misaligned lines often have wrong lengths, so only the other defects are excluded from the alignment check.
        excluded_defects = {"repetitive", "copied", "boilerplate"}
        if reason := find_misalignment(row for row, defect in rows if defect not in excluded_defects):
            raise UserError(f"{self.file.path} does not follow {self.raw_text.origins[0]} line by line: {reason}")
        return {"lines": self.corpus.read_results(work_directory)["pairs"]}

    def _select_lines(self, work_directory: Path) -> Iterator[str]:
        """Yield the lines of `file` whose pair in `raw_text` is also in `corpus`."""
        corpus_pairs = self.corpus.read_pairs(work_directory)
        next_pair = next(corpus_pairs, None)
        row_count = 0
        line_count = 0
        lines = teacher_files.read_translations(self.file.path, self.encoding)
        for line_number, (row, line) in enumerate(itertools.zip_longest(self.raw_text.read_rows(), lines), 1):
            if row is not None:
                row_count = line_number
            if line or (row and line is not None):  # Empty lines after the last row do not count.
                line_count = line_number
            if row is not None and row == next_pair and line is not None:
                yield line
                next_pair = next(corpus_pairs, None)
        if line_count != row_count:
            raise UserError(
                f"{self.file.path} has {line_count:,} lines, but must have one for each of the {row_count:,} "
                f"training sources in {self.raw_text.origins[0]}."
            )
        if next_pair is not None:
            raise UserError(
                f"The stored corpus has the pair {next_pair}, which is read as a header of {self.raw_text.origins[0]}. "
                "Use a new work directory."
            )
