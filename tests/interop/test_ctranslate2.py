"""Exports for CTranslate2, which serves as an independent oracle."""

import dataclasses
import re
import subprocess
import sys

import ctranslate2
import numpy as np
import pytest
import reference
import sentencepiece
from helpers import REPOSITORY, SMALL

from ensemble_kd_jax.config.data import VocabularyConfig
from ensemble_kd_jax.data import text
from ensemble_kd_jax.data.vocabulary import Vocabulary, VocabularyPair
from ensemble_kd_jax.interop.ctranslate2 import export_model
from ensemble_kd_jax.models.ensemble import Ensemble


def load_tokenizers(directory):
    return [sentencepiece.SentencePieceProcessor(str(directory / f"{side}.spm")) for side in ("source", "target")]


@pytest.fixture(scope="module")
def separate_vocabularies(pairs):
    sources, targets = zip(*pairs, strict=True)
    source = Vocabulary.from_lines(sources, VocabularyConfig(size=340))
    return VocabularyPair(source, Vocabulary.from_lines(targets, VocabularyConfig(size=341)))


@pytest.mark.parametrize("overrides", [{}, {"norm": "post", "activation": "swish"}, {"activation": "gelu"}])
def test_scores_match_with_separate_vocabularies(make_model, separate_vocabularies, pairs, tmp_path, overrides):
    model = make_model(0, dataclasses.replace(SMALL, **overrides), vocabularies=separate_vocabularies)
    export_model(model, tmp_path)
    source_tokenizer, target_tokenizer = load_tokenizers(tmp_path)
    engine = ctranslate2.Translator(str(tmp_path))
    for source, target in pairs[:4]:
        source_pieces = source_tokenizer.encode([source], out_type=str)
        (result,) = engine.score_batch(source_pieces, target_tokenizer.encode([target], out_type=str))
        expected = reference.score_pair(
            Ensemble([model]), source_tokenizer.encode(source), target_tokenizer.encode(target)
        )
        assert sum(result.log_probs) == pytest.approx(expected, 1e-4)


def test_translations_of_a_trained_student_match(ekd, finished_work_directory, corpus_directory, tmp_path):
    input_path = corpus_directory / "train.en"
    ekd("export", "--model", finished_work_directory, "--format", "ctranslate2", "--output", tmp_path / "export")
    source_tokenizer, target_tokenizer = load_tokenizers(tmp_path / "export")
    sources = source_tokenizer.encode(list(text.read_lines(input_path)), out_type=str)
    results = ctranslate2.Translator(str(tmp_path / "export")).translate_batch(sources, beam_size=4, num_hypotheses=4)
    output = ekd("translate", "--model", finished_work_directory, "--input", input_path, "--precision=float32")
    # The engines have different length limits, which determine the result where this small model repeats itself.
    is_equal = [
        target_tokenizer.decode(result.hypotheses[0]) == line
        for pieces, result, line in zip(sources, results, output.splitlines(), strict=True)
        if max(map(len, result.hypotheses)) < 3 * len(pieces) + 10
    ]
    assert len(is_equal) > 300
    assert np.mean(is_equal) >= 0.99


def test_benchmark_gives_both_engines_the_same_workload(finished_work_directory, corpus_directory):
    command = [sys.executable, REPOSITORY / "tools" / "benchmark_decoding.py", "rate"]
    command += ["--models", finished_work_directory, "--text", corpus_directory / "train.en"]
    command += ["--lines=20", "--precisions=float32", "--rounds=1"]
    table = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    assert int(re.search(r"ekd float32 .* tokens/s, (\d+) lines equal", table)[1]) >= 18
    rates = {name: int(rate.replace(",", "")) for name, rate in re.findall(r"\| (\w+ \w+) \| ([\d,]+) tokens/s", table)}
    expected = [rates["ekd float32"] / rates[f"CTranslate2 {precision}"] for precision in ("float32", "int8")]
    assert list(map(float, re.findall(r"([\d.]+) \(\1 to \1\)", table))) == pytest.approx(expected, abs=0.02, rel=0.02)


def test_unsupported_exports_are_rejected_with_the_reason(ekd, finished_work_directory, tmp_path):
    (tmp_path / "existing").touch()
    for stage_name, output_directory, reason in [
        ("ensemble-l2r", tmp_path / "new", "ensemble"),
        ("teacher-r2l-1", tmp_path / "new", "right to"),
        ("swel", tmp_path, "exists"),
    ]:
        (stage_directory,) = finished_work_directory.glob(f"stages/{stage_name}-*")
        flags = ["--model", stage_directory, "--format=ctranslate2", "--output", output_directory]
        assert reason in ekd("export", *flags, fails=True)
