"""The formats of a teacher's file."""

import pytest

from ensemble_kd_jax.data import teacher_files, text
from ensemble_kd_jax.errors import UserError

MARIAN_ROWS = [
    "0 ||| Ein Hund. ||| F0= -1.2 ||| -0.3",
    "0 ||| Der Hund. ||| F0= -2.0 ||| -0.5",
    "1 |||  ||| F0= -9 ||| -9",
    "2 ||| a | b ||| 0-0 1-1 ||| F0= -1.2 ||| -0.3",
]
EKD_ROWS = ["1\t-0.3000\tEin Hund.", "1\t-0.5000\tDer Hund.", "2\t0.0000\t", "3\t-0.3000\ta | b"]
FAIRSEQ_ROWS = [
    "| INFO | fairseq_cli.generate | loading model(s)",
    "S-2\ta | b",
    "H-2\t-3e-05\ta | b",
    "P-2\t-0.1 -0.2",
    "S-0\tA dog.",
    "T-0\tEin Köter.",
    "H-0\t-0.3\tEin Hu@@ nd .",
    "D-0\t-0.3\tEin Hund.",
    "H-0\t-0.5\tDer Hu@@ nd .",
    "D-0\t-0.5\tDer Hund.",
    "Generate test with beam=5: BLEU4 = 1.00",
]


def read_rows(tmp_path, rows):
    (tmp_path / "teacher").write_bytes(text.encode_lines(rows))
    return list(teacher_files.read_translations(tmp_path / "teacher", "utf-8"))


@pytest.mark.parametrize("rows", [["Ein Hund.", "", "a | b"], MARIAN_ROWS, EKD_ROWS, FAIRSEQ_ROWS])
def test_each_format_gives_the_best_translations_in_source_order(tmp_path, rows):
    assert read_rows(tmp_path, rows) == ["Ein Hund.", "", "a | b"]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([*MARIAN_ROWS, "Ein Hund."], "line 5: 'Ein Hund.' is not a row"),
        (["0\t-0.3\tEin Hund.", *EKD_ROWS], "numbered from 1"),
        ([*MARIAN_ROWS, "999999999 ||| Ja. ||| 0"], "only 4 of the first 1,000,000,000"),
        (["H-0\t-0.3\tEin Hu@@ nd .", "H-1\t-0.3\tEine Ka@@ tze ."], "subword markers"),
        (["A dog.\tEin Hund.", "A cat.\tEine Katze."], "TAB-separated"),
        (['{"de": "Ein Hund."}', '{"de": "Eine Katze."}'], "JSON"),
    ],
)
def test_an_invalid_file_is_rejected_with_the_cause(tmp_path, rows, message):
    with pytest.raises(UserError, match=message):
        read_rows(tmp_path, rows)
