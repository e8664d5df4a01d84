"""Bulk decoding in stored shards."""

import dataclasses
import itertools
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import SHORT_SEARCH

from ensemble_kd_jax.decode.hypothesis import Hypothesis
from ensemble_kd_jax.decode.shards import add_offsets, translate_in_shards
from ensemble_kd_jax.decode.translator import Translator
from ensemble_kd_jax.errors import UserError
from ensemble_kd_jax.models.ensemble import Ensemble
from ensemble_kd_jax.models.model import TranslationModel
from ensemble_kd_jax.runtime.backend import get_backend

FORMAT_1 = Path(__file__).parents[1] / "formats" / "1"


def create_translator(model):
    return Translator(Ensemble([model]), SHORT_SEARCH, get_backend())


def test_nonfinite_scores_name_the_line_and_write_no_shard(make_model, source_lines, backend, tmp_path):
    model = make_model()
    model.weights["decoder.norm.bias"][0] = np.nan
    translator = Translator(Ensemble([model]), SHORT_SEARCH, backend)
    with pytest.raises(UserError, match="NaN or infinite scores on line 4"):
        list(translate_in_shards(translator, [(0, ["", ""]), (2, ["", source_lines[0]])], tmp_path, lambda _: None))
    assert len(list(tmp_path.iterdir())) == 1


def test_shards_keep_their_order_and_are_reused_only_for_the_same_lines_and_model(
    make_model, source_lines, tmp_path, monkeypatch
):
    lines = source_lines[:25]
    expected = create_translator(make_model()).translate(lines)
    generate_nbest = Translator.generate_nbest
    searched_line_numbers = []

    def record_search(self, lines, first_line_number, on_progress):
        searched_line_numbers.append(first_line_number)
        return generate_nbest(self, lines, first_line_number, on_progress)

    def translate_lines(seed, lines):
        searched_line_numbers.clear()
        translator = create_translator(make_model(seed))
        shards = translate_in_shards(translator, add_offsets(itertools.batched(lines, 2)), tmp_path, lambda _: None)
        return [hypotheses[0].text for shard in shards for hypotheses in shard]

    monkeypatch.setattr(Translator, "generate_nbest", record_search)
    assert translate_lines(0, lines) == expected and len(searched_line_numbers) == 13
    assert translate_lines(0, lines) == expected and not searched_line_numbers
    truncated_path = sorted(tmp_path.iterdir())[11]
    truncated_path.write_bytes(truncated_path.read_bytes()[:-30])
    assert translate_lines(0, ["Changed.", *lines[1:]])[1:] == expected[1:] and sorted(searched_line_numbers) == [1, 23]
    assert translate_lines(1, lines) != expected and len(searched_line_numbers) == 13


@pytest.mark.parametrize("read_ahead", [0, 1])
def test_input_is_read_only_as_far_as_read_ahead_allows(make_model, source_lines, read_ahead):
    translator = create_translator(make_model())
    read_lines = []
    inputs = add_offsets(itertools.batched((read_lines.append(line) or line for line in source_lines[:14]), 4))
    shards = translate_in_shards(translator, inputs, None, lambda _: None, read_ahead)
    first_shard = next(shards)
    assert len(read_lines) == 4 + 4 * read_ahead
    translations = [hypotheses[0].text for hypotheses in itertools.chain(first_shard, *shards)]
    assert translations == translator.translate(source_lines[:14])


@pytest.fixture
def is_reused(make_model, tmp_path, monkeypatch):
    """Returns whether a translator whose `precision` setting resolves to `resolved` reuses the stored shard."""
    searches = []
    monkeypatch.setattr(Translator, "generate_nbest", lambda *_: searches.append(1) or [[Hypothesis("dog", -0.1, 2)]])

    def translate_shard(precision, resolved):
        decode_config = dataclasses.replace(SHORT_SEARCH, precision=precision)
        translator = Translator(Ensemble([make_model()]), decode_config, get_backend())
        translator.precision = resolved
        searches.clear()
        shards = translate_in_shards(translator, [(0, ["Hund"])], tmp_path, lambda _: None)
        assert list(shards) == [[[Hypothesis("dog", -0.1, 2)]]]
        return not searches

    return translate_shard


def test_a_shard_is_reused_only_in_the_precision_that_produced_it(is_reused):
    assert [is_reused("auto", resolved) for resolved in ("int8", "int8", "float32")] == [False, True, False]


@pytest.mark.parametrize(("precision", "expected"), [("auto", False), ("float32", True)])
def test_a_shard_that_records_no_precision_is_reused_only_with_an_explicit_one(
    is_reused, tmp_path, precision, expected
):
    is_reused(precision, "float32")
    (path,) = tmp_path.iterdir()
    record = json.loads(path.read_text())
    path.write_text(json.dumps({key: record[key] for key in ("format", "origin", "hypotheses")}))
    assert is_reused(precision, "float32") == expected


def test_a_corrupt_shard_is_translated_again(is_reused, tmp_path):
    is_reused("float32", "float32")
    (path,) = tmp_path.iterdir()
    for content in (path.read_text().replace("dog", "dig"), "null", "[]", '{"format": 1}'):
        path.write_text(content)
        assert not is_reused("float32", "float32")


def test_shards_in_a_private_directory_are_private(is_reused, tmp_path):
    tmp_path.chmod(0o700)
    is_reused("float32", "float32")
    assert [path.stat().st_mode & 0o777 for path in tmp_path.iterdir()] == [0o600]


def test_a_format_1_joint_search_shard_supplies_only_the_ensembles_best_translation(tmp_path, monkeypatch):
    """The stored shard has the ensemble's translation of each line and then each member's, which is no n-best list."""
    (shard_path,) = shutil.copytree(FORMAT_1 / "joint_search", tmp_path / "shards").iterdir()
    stored_rows = json.loads(shard_path.read_text())["hypotheses"]
    first = TranslationModel.load(*FORMAT_1.glob("work/stages/teacher-l2r-1-*/model"))
    second = dataclasses.replace(first, weights={name: weight / 2 for name, weight in first.weights.items()})
    searched_shard = [[Hypothesis("searched", 0.0, 1)]] * 3
    monkeypatch.setattr(Translator, "generate_nbest", lambda *_: searched_shard)

    def load_shard(members, nbest_size):
        shutil.copytree(FORMAT_1 / "joint_search", shard_path.parent, dirs_exist_ok=True)
        translator = Translator(Ensemble(members), SHORT_SEARCH, get_backend(), nbest_size)
        inputs = [(0, ["The dog sees a cat.", "", "A cat."])]
        (shard,) = translate_in_shards(translator, inputs, shard_path.parent, lambda _: None)
        return shard

    assert list(map(len, stored_rows)) == [3, 3, 3]
    assert load_shard([first, second], 1) == [[Hypothesis(*row[0])] for row in stored_rows]
    assert load_shard([first, second], 2) == searched_shard
    assert load_shard([first, first], 1) == searched_shard
