"""Romanian ș and ț, which older text writes with cedillas, as ş and ţ. Unicode normalization does not unify them."""

import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass

from ensemble_kd_jax.data.languages import get_primary_code
from ensemble_kd_jax.stages.data import ReadTextStage

_COMMA_LETTERS = "\u0218\u0219\u021a\u021b"
_CEDILLA_LETTERS = "\u015e\u015f\u0162\u0163"


@dataclass(frozen=True)
class RespellRomanianStage(ReadTextStage):
    """Reads the rows of `original`, with the form of ș and ț that is more frequent in `reference`."""

    kind = "respelled"
    original: ReadTextStage
    reference: ReadTextStage

    @property
    def origins(self) -> list[str]:
        return self.original.origins

    def read_rows(self) -> Iterator[tuple[str, ...]]:
        tables = [self._build_translation_table(side_index) for side_index in range(2)]
        for row in self.original.read_rows():
            yield tuple(
                unicodedata.normalize("NFC", line).translate(table) if table else line
                for line, table in zip(row, tables, strict=True)
            )

    def _build_translation_table(self, side_index: int) -> dict[int, int]:
        if not _is_romanian(self.languages[side_index]):
            return {}
        text = unicodedata.normalize("NFC", " ".join(row[side_index] for row in self.reference.read_rows()))
        counts = {letters: sum(map(text.count, letters)) for letters in (_COMMA_LETTERS, _CEDILLA_LETTERS)}
        rare_letters, frequent_letters = sorted(counts, key=counts.__getitem__)
        return str.maketrans(rare_letters, frequent_letters) if counts[frequent_letters] > counts[rare_letters] else {}


def respell_romanian(train: ReadTextStage, valid: ReadTextStage) -> ReadTextStage:
    """Return a stage that reads `train` in the spelling of `valid`, or `train` itself if no side is Romanian."""
    if not any(map(_is_romanian, train.languages)):
        return train
    return RespellRomanianStage(
        name=f"{train.name}-respelled",
        files=train.files,
        languages=train.languages,
        encoding=train.encoding,
        is_training=True,
        original=train,
        reference=valid,
    )


def _is_romanian(code: str) -> bool:
    return get_primary_code(code) in ("ro", "ron", "rum", "romanian")
