"""The example in an export's model card runs, and gives the engine what `ekd translate` gives its search."""

import dataclasses
import json
import re
import sys
from pathlib import Path
from unittest import mock

import markdown_it
import pytest
import yaml

from ensemble_kd_jax.data.vocabulary import VocabularyPair
from ensemble_kd_jax.decode import segmentation
from ensemble_kd_jax.interop import ctranslate2, marian_export
from ensemble_kd_jax.models.model import TranslationModel

IMPORTED_DIRECTORY = Path(__file__).parents[1] / "formats/1/imported"
LINE = "The\xa0dog sees a c\xadat.\tA \u2581 cat and the dogs."


@pytest.fixture
def run_example(tmp_path, monkeypatch):
    """A function that runs the card's example in `tmp_path` and returns its globals."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [str(tmp_path), *sys.path])

    def execute_code():
        namespace = {}
        exec(re.search(r"^```python\n(.*?)^```", (tmp_path / "README.md").read_text(), re.S | re.M)[1], namespace)
        return namespace

    yield execute_code
    for name in ("ekd_normalization", "ekd_sentences"):
        sys.modules.pop(name, None)


def load_model_with_language_code():
    model = TranslationModel.load(IMPORTED_DIRECTORY)
    source = dataclasses.replace(model.vocabularies.source, code="de")
    return dataclasses.replace(model, vocabularies=VocabularyPair(source, model.vocabularies.target))


@pytest.mark.parametrize("is_imported", [False, True])
def test_the_ctranslate2_example_translates_the_sources_of_ekd_translate(
    make_model, run_example, tmp_path, is_imported
):
    model = load_model_with_language_code() if is_imported else make_model()
    ctranslate2.export_model(model, tmp_path)
    example = run_example()
    engine = example["translator"] = mock.Mock(wraps=example["translator"])
    assert example["translate_line"]("\u200b") == "" and example["translate_line"](LINE)
    vocabulary = model.vocabularies.source
    expected = segmentation.split_line(LINE, vocabulary, "en", 200)
    ids = {piece: token for token, piece in enumerate(vocabulary.pieces)}
    actual = [tuple(ids.get(piece, 1) for piece in call.args[0][0]) for call in engine.translate_batch.call_args_list]
    assert actual == expected and len(actual) == 2
    assert not any("ensemble_kd_jax" in path.read_text() for path in tmp_path.glob("*.py"))


def test_the_transformers_example_gives_its_tokenizer_normalized_sentences(run_example, tmp_path, monkeypatch):
    transformers = mock.MagicMock()
    monkeypatch.setitem(sys.modules, "transformers", transformers)
    tokenizer = transformers.MarianTokenizer.from_pretrained.return_value
    tokenizer.decode.return_value = "Satz."
    marian_export.export_model(load_model_with_language_code(), tmp_path)
    assert run_example()["translate_line"]("The\xa0dog.\tA c\xadat.") == "Satz. Satz."
    assert [call.args[0] for call in tokenizer.call_args_list[-2:]] == [[">>de<< The dog."], [">>de<< A cat."]]
    assert json.loads((tmp_path / "tokenizer_config.json").read_text())["split_special_tokens"] is True


def test_language_codes_stay_text_in_a_card(make_model, run_example, tmp_path):
    languages = ('en"\n```\n<b>{{ 1 }}', "[de](x)\n---")
    ctranslate2.export_model(dataclasses.replace(make_model(), languages=languages), tmp_path)
    _, front_matter, body = (tmp_path / "README.md").read_text().split("---\n", 2)
    assert len(yaml.safe_load(front_matter)["language"]) == 2
    assert not re.search("<b>|<a |<em>|<hr", markdown_it.MarkdownIt().render(body))
    assert run_example()["translate_line"]("A cat.")
