"""Quantized exports, and their comparison with the original."""

import dataclasses
import re

import ctranslate2
import pytest
import sacrebleu
import sentencepiece
from helpers import SMALL

import ensemble_kd_jax
from ensemble_kd_jax.data import text
from ensemble_kd_jax.models.ensemble import Ensemble


def test_an_int8_export_is_smaller_and_leaves_the_original_unchanged(make_model, tmp_path):
    ensemble = Ensemble([make_model(0, dataclasses.replace(SMALL, width=256, feedforward=1024))])
    fingerprint = ensemble.compute_fingerprint()
    model = ensemble_kd_jax.Model(ensemble)
    assert model.export(tmp_path / "float32") is None
    sizes = model.export(tmp_path / "int8", quantization="int8")
    float32_bytes, int8_bytes = ((tmp_path / name / "model.bin").stat().st_size for name in ("float32", "int8"))
    assert sizes["lines"] == 0 and sizes["exported"] == {"bytes": int8_bytes}
    assert 2 * int8_bytes < sizes["original"]["bytes"] < float32_bytes
    assert ensemble.compute_fingerprint() == fingerprint


def test_both_models_are_scored_on_the_test_set(ekd, finished_work_directory, corpus_directory, tmp_path):
    output = ekd("export", "--model", finished_work_directory, "--quantization=int8", "--output", tmp_path)
    sources, references = (list(text.read_lines(corpus_directory / f"test.{side}")) for side in ("en", "de"))
    tokenizer = sentencepiece.SentencePieceProcessor(str(tmp_path / "source.spm"))
    results = ctranslate2.Translator(str(tmp_path)).translate_batch(
        tokenizer.encode(sources, out_type=str), beam_size=4
    )
    model = ensemble_kd_jax.load(finished_work_directory)
    translations = model.translate(sources), [tokenizer.decode(result.hypotheses[0]) for result in results]
    expected = [sacrebleu.corpus_bleu(lines, [references]).score for lines in translations]
    assert re.findall(r"MB +\w+ \w+ +([\d.]+) +[\d.]+ +[\d,]+\n", output) == [f"{bleu:.2f}" for bleu in expected]
    assert "CTranslate2 int8" in output and f"on {len(sources)} lines" in output

    comparison = model.export(tmp_path / "float32", source=sources, references=translations[0])
    assert (comparison["original"]["bleu"], comparison["exported"]["precision"]) == (pytest.approx(100), "float32")


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        ("--format=huggingface --quantization=int8", "require --format ctranslate2"),
        ("--source=two.txt", "must be given together"),
        ("--source=two.txt --references=one.txt", "one.txt"),
        ("--source=two.txt --references=missing.txt", "missing.txt"),
    ],
)
def test_invalid_flags_are_rejected_and_write_nothing(ekd, make_model, tmp_path, monkeypatch, flags, reason):
    monkeypatch.chdir(tmp_path)
    make_model().save(tmp_path / "model")
    (tmp_path / "one.txt").write_text("Ein Hund.\n")
    (tmp_path / "two.txt").write_text("A dog.\nA cat.\n")
    assert reason in ekd("export", "--model=model", "--output=export", *flags.split(), fails=True)
    assert not (tmp_path / "export").exists()
