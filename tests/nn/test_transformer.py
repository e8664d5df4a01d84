"""The network, and scoring with it, against the NumPy oracle."""

import dataclasses

import jax
import numpy as np
import pytest
import reference
from helpers import SMALL, assert_trees_close, compute_loss_and_gradient, encode_corpus, pack_whole_corpus

from ensemble_kd_jax.config.architecture import SIZES
from ensemble_kd_jax.config.data import VocabularyConfig
from ensemble_kd_jax.data.vocabulary import Vocabulary, VocabularyPair
from ensemble_kd_jax.decode.scoring import Scorer
from ensemble_kd_jax.models.ensemble import Ensemble
from ensemble_kd_jax.nn.configs import TransformerConfig
from ensemble_kd_jax.objectives.translation import LossInputs, TranslationObjective


def assert_scores_equal_oracle(ensemble, pairs, backend, precision="float32", tolerance=1e-4):
    scorer = Scorer(ensemble, precision, backend)
    scores = scorer.compute_log_probabilities(scorer.encode_pairs(*zip(*pairs, strict=True))).filled(np.nan)
    vocabularies = ensemble.vocabularies
    expected = [
        reference.score_pair(ensemble, *vocabularies.source.encode([source]), *vocabularies.target.encode([target]))
        for source, target in pairs
    ]
    np.testing.assert_allclose(scores, expected, rtol=tolerance)


@pytest.mark.parametrize(
    ("overrides", "order"),
    [({}, "l2r"), ({}, "r2l"), ({"norm": "post", "activation": "swish"}, "l2r"), ({"activation": "gelu"}, "l2r")],
)
def test_packed_scores_equal_the_oracle_on_single_sentences(make_model, pairs, backend, overrides, order):
    ensemble = Ensemble([make_model(0, dataclasses.replace(SMALL, **overrides), order)])
    assert_scores_equal_oracle(ensemble, [*pairs[:20], ("", "Leer."), ("Empty.", "")], backend)


def test_separate_vocabularies_have_separate_embeddings(make_model, pairs, backend):
    sides = [
        Vocabulary.from_lines([pair[side] for pair in pairs], VocabularyConfig(size=340 + side)) for side in (0, 1)
    ]
    ensemble = Ensemble([make_model(vocabularies=VocabularyPair(*sides))])
    assert ensemble.members[0].weights["source_embedding.table"].shape == (340, 16)
    assert_scores_equal_oracle(ensemble, pairs[:5], backend)


def test_an_ensemble_of_mixed_architectures_averages_probabilities_by_mixture_weight(make_model, pairs, backend):
    members = [make_model(0), make_model(1, dataclasses.replace(SMALL, width=24)), make_model(2)]
    assert_scores_equal_oracle(Ensemble(members, [1, 2, 5]), pairs[:5], backend)


@pytest.mark.parametrize("precision", ["bfloat16", "int8"])
def test_low_precision_scores_are_close_to_the_oracle(make_model, pairs, backend, precision):
    assert_scores_equal_oracle(Ensemble([make_model()]), pairs[:5], backend, precision, 0.02)


@pytest.mark.parametrize(("size", "millions"), [("base", 60.5), ("big", 209.1)])
def test_named_sizes_have_their_known_parameter_counts_with_a_shared_embedding(size, millions):
    shapes = TransformerConfig(SIZES[size], 32_000).get_param_shapes()
    assert round(sum(map(np.prod, shapes.values())) / 1e6, 1) == millions


@pytest.mark.parametrize("backend", ["gpu"], indirect=True)
def test_rematerialization_stores_fewer_residuals_for_the_same_loss_and_gradient(make_model, pairs, backend):
    model = make_model()
    inputs = LossInputs(0.2, 0.1), pack_whole_corpus(encode_corpus(pairs[:40], model.vocabularies))
    plain, rematerialized = (
        TranslationObjective(model.network_config, backend.get_compute_config("float32", rematerialize=is_enabled))
        for is_enabled in (False, True)
    )

    def count_residual_bytes(objective):
        def create_backward_function(weights):
            return jax.vjp(lambda weights: objective(weights, *inputs)["loss"][0], weights)[1]

        residuals = jax.tree.leaves(jax.eval_shape(create_backward_function, model.weights))
        return sum(residual.size * residual.dtype.itemsize for residual in residuals)

    assert count_residual_bytes(rematerialized) < count_residual_bytes(plain) / 2
    assert_trees_close(
        compute_loss_and_gradient(rematerialized, model.weights, *inputs),
        compute_loss_and_gradient(plain, model.weights, *inputs),
    )
