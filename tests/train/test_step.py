"""The training step against optax's AdamW on one large batch."""

import dataclasses

import jax
import numpy as np
import optax
import pytest
from helpers import SHALLOW, assert_trees_close, compute_loss_and_gradient, encode_corpus, pack_whole_corpus

from ensemble_kd_jax.config.training import TrainConfig
from ensemble_kd_jax.objectives.translation import LossInputs, TranslationObjective
from ensemble_kd_jax.runtime.backend import get_backend
from ensemble_kd_jax.train.optimizer import TrainState, get_learning_rate
from ensemble_kd_jax.train.step import create_trainer

TRAIN_CONFIG = TrainConfig(steps=8, learning_rate=1e-3, weight_decay=0.5, clip=0.5, micro_tokens=100_000)


def create_adamw(weights, learning_rate):
    is_decayed = {name: weight.ndim > 1 for name, weight in weights.items()}
    adamw = optax.adamw(learning_rate, 0.9, 0.98, weight_decay=0.5, mask=is_decayed)
    return optax.chain(optax.clip_by_global_norm(0.5), adamw)


@jax.jit
def apply_adamw(weights, optimizer_state, gradient, learning_rate):
    updates, optimizer_state = create_adamw(weights, learning_rate).update(gradient, optimizer_state, weights)
    return optax.apply_updates(weights, updates), optimizer_state, optax.tree.norm(gradient)


@pytest.mark.parametrize("micro_tokens", [96, 100_000])
def test_accumulated_steps_equal_adamw_on_one_large_batch(make_model, pairs, backend, micro_tokens):
    model = make_model(architecture=SHALLOW)
    batch = pack_whole_corpus(encode_corpus(pairs[:40], model.vocabularies))
    loss_inputs = LossInputs(0.2, 0.1)
    train_config = dataclasses.replace(TRAIN_CONFIG, micro_tokens=micro_tokens)
    objective = TranslationObjective(model.network_config, backend.get_compute_config("float32"))
    trainer = create_trainer(objective, loss_inputs, train_config, TrainState.from_weights(model.weights), backend)
    reference_objective = TranslationObjective(model.network_config, get_backend().get_compute_config("float32"))
    weights = model.weights
    optimizer_state = create_adamw(weights, 0.0).init(weights)
    for step in (1, 2):
        loss, gradient = compute_loss_and_gradient(reference_objective, weights, loss_inputs, batch)
        learning_rate = get_learning_rate(train_config, step)
        weights, optimizer_state, gradient_norm = apply_adamw(weights, optimizer_state, gradient, learning_rate)
        metrics = trainer.run_step(batch, step)
        assert float(metrics["loss"]) == pytest.approx(float(loss), 1e-5)
        assert float(metrics["gradient_norm"]) == pytest.approx(float(gradient_norm), 1e-4)
    # The gradient of a key's bias is only rounding noise, which Adam scales up.
    names = [name for name in weights if not name.endswith("key_value.bias")]
    actual = trainer.copy_state().weights
    assert_trees_close({name: actual[name] for name in names}, {name: weights[name] for name in names}, 5e-5)


@pytest.mark.parametrize("row_length", [64, 80, 96, 120, 144])
def test_a_batch_of_twice_the_micro_batch_size_is_split_in_two(make_model, pairs, row_length):
    model = make_model(0, SHALLOW)
    backend = get_backend()
    objective = TranslationObjective(model.network_config, backend.get_compute_config("float32"))
    state = TrainState.from_weights(model.weights)
    trainer = create_trainer(objective, LossInputs(0.1, 0.1), TrainConfig(micro_tokens=16_384), state, backend)
    batch = pack_whole_corpus(encode_corpus(pairs[:5], model.vocabularies), row_length, 32_768 // row_length)
    (partition,) = trainer._partition_batch(batch, 1)
    assert len(partition.labels) == 2


def test_frozen_weights_stay_and_then_learn_with_moments_of_clipped_gradients(make_model, pairs, backend):
    model = make_model(architecture=SHALLOW)
    batch = pack_whole_corpus(encode_corpus(pairs[:40], model.vocabularies))
    loss_inputs = LossInputs(0.2, 0.1)
    objective = TranslationObjective(model.network_config, backend.get_compute_config("float32"))
    trainer = create_trainer(objective, loss_inputs, TRAIN_CONFIG, TrainState.from_weights(model.weights), backend)
    frozen_names = frozenset(name for name in model.weights if name.startswith("encoder."))
    reference_objective = TranslationObjective(model.network_config, get_backend().get_compute_config("float32"))
    _, gradient = compute_loss_and_gradient(reference_objective, model.weights, loss_inputs, batch)
    norm = np.sqrt(sum(np.square(x).sum() for name, x in gradient.items() if name not in frozen_names))
    assert norm > TRAIN_CONFIG.clip

    def find_unchanged_names():
        return {name for name, x in trainer.copy_state().weights.items() if np.array_equal(x, model.weights[name])}

    assert float(trainer.run_step(batch, 1, frozen_names)["gradient_norm"]) == pytest.approx(norm, 1e-4)
    assert find_unchanged_names() == frozen_names
    expected_mean = {name: 0.1 * x * TRAIN_CONFIG.clip / norm for name, x in gradient.items()}
    assert_trees_close(trainer.copy_state().to_dict()["mean"], expected_mean, 1e-6)
    trainer.run_step(batch, 2)
    assert not find_unchanged_names()
