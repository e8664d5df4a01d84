"""Token dropout and the consistency term."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import SHALLOW, assert_trees_close, compute_loss_and_gradient, encode_corpus, pack_whole_corpus

from ensemble_kd_jax.data.vocabulary import EOS_ID, MASK_ID
from ensemble_kd_jax.nn.context import ForwardContext
from ensemble_kd_jax.objectives.regularization import drop_tokens
from ensemble_kd_jax.objectives.translation import LossInputs, TranslationObjective
from ensemble_kd_jax.runtime.backend import get_backend


def test_token_dropout_masks_its_share_of_subwords_and_keeps_labels_and_special_tokens(pairs, vocabularies):
    batch = pack_whole_corpus(encode_corpus(pairs[:300], vocabularies))
    context = ForwardContext(get_backend().get_compute_config("float32"), seeds=batch.seeds)
    dropped = jax.jit(lambda batch: drop_tokens(batch, 0.25, context))(batch)
    np.testing.assert_array_equal(dropped.labels, batch.labels)
    for before, after in ((batch.source, dropped.source), (batch.inputs, dropped.inputs)):
        is_changed = np.asarray(before != after)
        assert set(np.asarray(after)[is_changed]) == {MASK_ID}
        assert not is_changed[before <= EOS_ID].any()
        assert is_changed[before > EOS_ID].mean() == pytest.approx(0.25, abs=0.03)


def test_consistency_is_cross_entropy_with_the_prediction_under_other_dropout_masks(make_model, pairs):
    model = make_model(0, SHALLOW)
    batch = pack_whole_corpus(encode_corpus(pairs[:10], model.vocabularies))
    compute = get_backend().get_compute_config("float32")

    def compute_expected_loss(weights):
        network = model.network_config.bind_params(weights)

        def predict(seeds):
            hidden = network(batch, ForwardContext(compute, 0.3, seeds)).decoder[-1]
            return jax.nn.log_softmax(hidden @ network.projection.T)

        log_probabilities = jax.vmap(predict)(jnp.stack([batch.seeds, ~batch.seeds]))
        labels = jax.nn.one_hot(batch.labels, log_probabilities.shape[-1])
        targets = 0.25 * labels + 0.75 * jax.lax.stop_gradient(jnp.exp(log_probabilities[::-1]))
        return -((targets * log_probabilities).sum(-1).mean(0) * batch.weights).sum() / batch.weights.sum()

    objective = TranslationObjective(model.network_config, compute)
    actual = compute_loss_and_gradient(objective, model.weights, LossInputs(0.3, 0.0, consistency_weight=0.75), batch)
    assert_trees_close(actual, jax.jit(jax.value_and_grad(compute_expected_loss))(model.weights))
