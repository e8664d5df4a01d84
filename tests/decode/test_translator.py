"""The translator's handling of lines: their order, duplicates, and empty or long ones."""

import dataclasses
import random

import pytest
from helpers import SHORT_SEARCH

from ensemble_kd_jax import Model
from ensemble_kd_jax.config.fields import get_hashed_values
from ensemble_kd_jax.decode import segmentation
from ensemble_kd_jax.decode.hypothesis import Hypothesis
from ensemble_kd_jax.decode.translator import Translator, join_nbest_lists
from ensemble_kd_jax.models.ensemble import Ensemble
from ensemble_kd_jax.storage.files import compute_digest


@pytest.fixture
def translator(make_model, backend):
    return Translator(Ensemble([make_model()]), SHORT_SEARCH, backend)


def test_a_translation_is_independent_of_other_lines_and_empty_lines_stay_empty(translator, source_lines):
    expected = dict(zip(source_lines, translator.translate(source_lines), strict=True)) | {"": ""}
    shuffled = random.Random(0).sample([*source_lines[:30], *source_lines[:5], "", ""], 37)
    assert translator.translate(shuffled) == [expected[line] for line in shuffled]
    assert translator.translate(source_lines[:1]) == [expected[source_lines[0]]]
    assert translator.translate([]) == []


def test_a_long_line_is_translated_sentence_by_sentence(translator, source_lines):
    sentences = source_lines[:6]
    assert translator.translate([" ".join(sentences)]) == [segmentation.join_parts(translator.translate(sentences))]


def test_only_the_public_api_splits_a_short_line_into_sentences(translator):
    model = Model(translator.ensemble)
    decode_config = dataclasses.asdict(SHORT_SEARCH)
    sentences = ["A cat.", "The dog."]
    expected = segmentation.join_parts(translator.translate(sentences))
    lines = ["A cat. The dog.", "A cat.\u200b\xa0The\tdo\xadg.", "\u200e", "\u200b \xad"]
    assert model.translate(lines, **decode_config) == [expected, expected, "", ""]
    assert model.translate(lines, split_sentences=False, **decode_config) == translator.translate(lines)
    assert translator.translate(lines)[0] != expected


def test_only_sentence_splitting_changes_the_shard_fingerprint(translator, backend):
    ensemble = translator.ensemble
    assert translator.fingerprint == compute_digest(
        [ensemble.compute_fingerprint(), get_hashed_values(SHORT_SEARCH), 1]
    )
    assert Translator(ensemble, SHORT_SEARCH, backend, split_sentences=True).fingerprint != translator.fingerprint


def test_a_joined_nbest_list_is_sorted_and_starts_with_the_best_parts():
    first = [Hypothesis("a", -1.0, 2), Hypothesis("b", -12.0, 20), Hypothesis("c", -2.0, 2)]
    second = [Hypothesis("x", -4.0, 2), Hypothesis("y", -4.5, 2), Hypothesis("z", -9.0, 2)]
    expected = [("a x", -5.0, 4), ("a y", -5.5, 4), ("c x", -6.0, 4)]
    assert join_nbest_lists([first, second], 3, length_penalty=1.0) == expected
    assert join_nbest_lists([first, second[:1]], 3, length_penalty=0.0) == [
        expected[0],
        expected[2],
        ("b x", -16.0, 22),
    ]
