"""The classification of a teacher's translations."""

import random

import pytest

from ensemble_kd_jax.data import text
from ensemble_kd_jax.evaluation import degeneracy

SOURCE = "A small dog runs over the green meadow."
REFERENCE = "Ein kleiner Hund rennt über die grüne Wiese."


def classify_rows(rows, length_ratio=1.1):
    return degeneracy.DefectClassifier(rows, length_ratio).classify_rows(rows)


@pytest.mark.parametrize("reference", [REFERENCE, ""])
@pytest.mark.parametrize(
    ("translation", "expected"),
    [
        ("Über die grüne Wiese läuft ein Hündchen.", None),
        ("", "empty"),
        ("Ein kleiner Hund rennt über die die die die", "repetitive"),
        ("Ein kleiner Hundundundundund rennt.", "repetitive"),
        ("小狗跑跑步跑步跑步跑步", "repetitive"),
        (f"{REFERENCE} {REFERENCE}", "repetitive"),
        (SOURCE.lower(), "copied"),
        (f"{SOURCE} = {REFERENCE}", "copied"),
        ("Hund.", "truncated"),
        (
            f"{REFERENCE} Danach kehrt er müde nach Hause zurück, frisst aus seinem Napf, legt sich vor den warmen "
            "Ofen und schläft bis zum nächsten Morgen.",
            "overlong",
        ),
    ],
)
def test_each_defect_is_found_with_and_without_a_reference(reference, translation, expected):
    assert classify_rows([(SOURCE, reference, translation)]) == [expected]


@pytest.mark.parametrize(
    "row",
    [
        ("No, no, no!", "Nein, nein, nein!", "Nein, nein, nein, nein, nein!"),
        ("Thank you. Thank you.", "", "Vielen Dank. Vielen Dank."),
        ("It costs a trillion.", "Es kostet eine Billion.", "Es kostet 1 000 000 000 000 Euro."),
        ("New York Times", "Die New York Times", "New York Times"),
        ("https://example.org/a/b", "", "https://example.org/a/b"),
        ("Yes.", "Ja.", "Ja, sicher."),
        (SOURCE, "Falsche Referenz.", REFERENCE),
    ],
)
def test_a_line_that_its_source_or_reference_accounts_for_is_kept(row):
    assert classify_rows([row]) == [None]


@pytest.mark.parametrize("has_references", [True, False])
@pytest.mark.parametrize(
    "template",
    [
        "Sure! Here is the translation: {}",
        "Hier ist die Übersetzung: {}",
        "译文：{}",
        "Voici la traduction demandée {}",
        "{} (maschinell erzeugt)",
        "Es tut mir leid, dabei kann ich nicht helfen.",
        "Error 429",
    ],
)
def test_boilerplate_of_any_wording_is_found(pairs, template, has_references):
    rows = [
        (source, reference if has_references else "", reference if index % 4 else template.format(reference))
        for index, (source, reference) in enumerate(pairs)
    ]
    assert classify_rows(rows) == [None if index % 4 else "boilerplate" for index in range(len(rows))]


def test_a_frequent_phrase_that_translates_the_source_is_kept(pairs):
    rows = [(source, reference, reference) for source, reference in pairs[100:]]
    for source, reference in pairs[:100]:
        rows.append((f"Please note: {source}", f"Achtung: {reference}", f"Bitte beachten Sie: {reference}"))
    assert not any(classify_rows(rows))


def test_the_vectorized_loop_search_equals_the_regular_expression():
    rng = random.Random(0)
    units = ["".join(rng.choices("abcdefg 狗", k=period)) for period in range(1, 63)]
    lines = [f"x{unit * count}" for unit in units for count in (3, 4)]
    expected = {index for index, line in enumerate(lines) if degeneracy._LOOP.search(line + " ")}
    assert len(expected) >= 59 and degeneracy._find_loop_candidates(lines) == expected


@pytest.mark.parametrize("language", ["de", "zh"])
def test_under_two_in_a_thousand_lines_of_a_wmt_system_are_dropped(shared_data_directory, language):
    names = "test.en.gz", f"ref-A.{language}.gz", f"hyp-Online-B.{language}.gz"
    rows = list(
        text.read_parallel([shared_data_directory / "wmt22-systems" / f"en-{language}" / name for name in names])
    )
    length_ratio = sum(len(row[1]) for row in rows) / sum(len(row[0]) for row in rows)
    assert sum(1 for defect in classify_rows(rows, length_ratio) if defect) < 0.002 * len(rows)
