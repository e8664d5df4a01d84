"""The stages of `teachers.synthetic`: sources with translations that a teacher made elsewhere."""

import itertools
import shutil
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from ensemble_kd_jax.data import markup, teacher_files, text
from ensemble_kd_jax.data.normalization import normalize_for_matching
from ensemble_kd_jax.errors import UserError
from ensemble_kd_jax.runtime.progress import logger
from ensemble_kd_jax.stages.data import BitextResults, BitextStage, ReadTextStage
from ensemble_kd_jax.stages.decoding import TranslationsResults, TranslationsStage, measure_length_ratio


@dataclass(frozen=True, kw_only=True)
class ReadSyntheticStage(ReadTextStage):
    """Reads a bitext file, or a source file and a teacher's file for it. Drops pairs that have a held-out sentence."""

    kind = "synthetic-text"
    column_selection: str | None = ""
    # Not hashed, so a finished stage is kept when a split changes, and the report counts the overlap.
    held_out: tuple[BitextStage, ...] = field(metadata={"operational": True})

    def read_rows(self) -> Iterator[tuple[str, ...]]:
        return super().read_rows() if len(self.files) == 1 else self._read_file_pair()

    def _read_file_pair(self) -> Iterator[tuple[str, ...]]:
        source_path, target_path = (file.path for file in self.files)
        sources = text.read_lines(source_path, self.encoding)
        translations = teacher_files.read_translations(target_path, self.encoding)
        source_count = 0
        translation_count = 0
        for line_number, (source, translation) in enumerate(itertools.zip_longest(sources, translations), 1):
            if source or (source is not None and translation):
                source_count = line_number
            if translation or (source and translation is not None):  # Empty lines at the end do not count.
                translation_count = line_number
            if source and translation is not None:
                yield source, translation
        if source_count != translation_count:
            raise UserError(
                f"{target_path} has {translation_count:,} translations, but must have one for each of the "
                f"{source_count:,} lines of {source_path}."
            )

    def run(self, work_directory: Path) -> BitextResults:
        held_out_sources, held_out_targets = (
            {normalize_for_matching(line) for split in self.held_out for line in split.read_lines(work_directory, side)}
            for side in ("source", "target")
        )
        dropped_count = 0

        def filter_rows() -> Iterator[tuple[str, ...]]:
            nonlocal dropped_count
            for source, target in self.read_rows():
                is_held_out = normalize_for_matching(source) in held_out_sources
                if is_held_out or (target and normalize_for_matching(target) in held_out_targets):
                    dropped_count += 1
                elif source:  # An empty translation is counted as degenerate.
                    yield source, target

        pair_count = self._write_pairs(work_directory, filter_rows())
        origin = " and ".join(self.origins)
        if not pair_count:
            exception = ", except validation or test sentences" if dropped_count else ""
            raise UserError(f"There are no sentence pairs in {origin}{exception}.")
        if dropped_count:
            logger.info(
                f"{self.name}: dropped {dropped_count:,} pairs with validation or test sentences from {origin}."
            )
        return {"pairs": pair_count, "dropped_empty": 0, "dropped_held_out": dropped_count}


@dataclass(frozen=True)
class SyntheticTranslationsStage(TranslationsStage):
    """The targets of `corpus`, which are rejected if most are degenerate by the length ratio of `original`."""

    kind = "synthetic-translations"
    validates_input = True
    corpus: ReadSyntheticStage
    original: BitextStage

    @property
    def teacher_description(self) -> str:
        return f"{self.name} ({self.corpus.origins[-1]})"

    @property
    def has_references(self) -> bool:
        return False

    def run(self, work_directory: Path) -> TranslationsResults:
        shutil.copyfile(self.corpus.get_text_path(work_directory, "target"), self.get_output_path(work_directory))
        markup.require_plain_text(self.corpus.read_lines(work_directory, "target"), self.corpus.origins[-1])
        self.classify_rows(work_directory, measure_length_ratio(self.original, work_directory))
        return {"lines": self.corpus.read_results(work_directory)["pairs"]}
