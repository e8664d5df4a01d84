"""Mask-Predict's search against the NumPy oracle, and its use in a run."""

import dataclasses

import numpy as np
import pytest
import reference
from helpers import build_run_arguments, read_report

from ensemble_kd_jax.config.decoding import DecodeConfig
from ensemble_kd_jax.decode.translator import Translator
from ensemble_kd_jax.errors import UserError
from ensemble_kd_jax.models.ensemble import Ensemble

DECODE_CONFIG = DecodeConfig(beam=3, passes=4, precision="float32", length_ratio=1, length_extra=2)


@pytest.mark.parametrize("mixture_weights", [[1], [3, 1]])
def test_the_search_equals_the_oracle(make_model, pairs, backend, mixture_weights):
    ensemble = Ensemble([make_model(seed, order="nat") for seed in range(len(mixture_weights))], mixture_weights)
    vocabulary = ensemble.vocabularies.target
    lines = [*sorted((pair[0] for pair in pairs[:40]), key=len)[:8], "A"]
    translator = Translator(ensemble, dataclasses.replace(DECODE_CONFIG, length_penalty=0), backend, nbest_size=3)
    for source, hypotheses in zip(vocabulary.encode(lines), translator.generate_nbest(lines), strict=True):
        outputs, log_probabilities = zip(
            *reference.run_mask_predict(ensemble, source, 3, 4, len(source) + 2), strict=True
        )
        assert [hypothesis.text for hypothesis in hypotheses] == [text.strip() for text in vocabulary.decode(outputs)]
        assert [hypothesis.log_probability for hypothesis in hypotheses] == pytest.approx(log_probabilities, abs=1e-3)


def test_lines_keep_their_order_and_nonfinite_scores_name_the_line(make_model, pairs, backend):
    model = make_model(order="nat")
    lines = ["", " ".join(pair[0] for pair in pairs[:9]), "A dog."]
    translations = Translator(Ensemble([model]), DECODE_CONFIG, backend).translate(lines)
    assert list(map(bool, translations)) == [False, True, True]
    model.weights["decoder.norm.bias"][0] = np.nan
    with pytest.raises(UserError, match="line 2"):
        Translator(Ensemble([model]), DECODE_CONFIG, backend).translate(lines)


def test_an_ensemble_with_an_autoregressive_model_is_rejected(make_model):
    with pytest.raises(UserError, match="NAT and the second L2R"):
        Ensemble([make_model(order="nat"), make_model()])


@pytest.mark.long
def test_a_run_trains_mask_predict_teachers_and_students(ekd, work_directory, corpus_directory):
    overrides = {"teachers__nat": 1, "distil__order": "nat", "distil__warm_start": True, "control": False}
    ekd(*build_run_arguments(corpus_directory, work_directory, recipe="sel", **overrides))
    report = read_report(work_directory)
    source_path = corpus_directory / "test.en"
    target_path = corpus_directory / "test.de"
    assert report["systems"]["sel-1"]["valid"]["chrf"] > 30
    assert report["outputs"]["teacher-nat-1"]["lines"] == 600
    assert ekd("translate", "--model", work_directory, "--input", source_path, "--passes", 2).count("\n") == 8
    assert "Mask-Predict" in ekd(
        "score", "--model", work_directory, "--source", source_path, "--target", target_path, fails=True
    )
    assert "Mask-Predict" in ekd(
        "export", "--model", work_directory, "--format=ctranslate2", "--output", work_directory / "x", fails=True
    )
