"""Learning-rate schedules, frozen weights and Muon."""

import dataclasses
import functools

import jax
import numpy as np
import optax
from helpers import assert_trees_close

from ensemble_kd_jax.config.training import TrainConfig
from ensemble_kd_jax.runtime.cpu.layout import ParameterLayout
from ensemble_kd_jax.train.optimizer import Hyperparameters, TrainState, create_optimizer, get_learning_rate


def test_schedules_warm_up_and_decay():
    linear = TrainConfig(steps=99, warmup=20, learning_rate=1)
    assert [get_learning_rate(linear, step) for step in (1, 20, 60, 99)] == [0.05, 1, 0.5, 1 / 80]
    assert get_learning_rate(dataclasses.replace(linear, schedule="inverse_sqrt"), 80) == 0.5
    assert get_learning_rate(dataclasses.replace(linear, steps=8), 2) == 1


def test_frozen_weights_do_not_change_or_affect_clipping_but_their_moments_are_updated():
    hyperparameters = Hyperparameters(learning_rate=0.1, adam_beta2=0.98, weight_decay=0.5, max_gradient_norm=1.0)
    weights = {name: np.ones((1, 2), np.float32) for name in ("frozen", "trained")}
    gradient = {"frozen": np.float32([[30, 40]]), "trained": np.float32([[3, -4]])}

    @functools.partial(jax.jit, static_argnums=1)
    def apply_gradient(state, frozen_names):
        optimizer = create_optimizer(hyperparameters, frozen_names)
        updates, optimizer_state = optimizer.update(gradient, state.optimizer_state, state.weights)
        return TrainState(optax.apply_updates(state.weights, updates), optimizer_state)

    state = apply_gradient(TrainState.from_weights(weights), frozenset({"frozen"}))
    np.testing.assert_array_equal(state.weights["frozen"], weights["frozen"])
    assert_trees_close(state.weights["trained"], np.float32([[0.85, 1.05]]))
    # Both gradients are scaled by the trained weight's norm, which is 5.
    assert_trees_close(
        state.to_dict()["mean"], {"frozen": gradient["frozen"] / 50, "trained": gradient["trained"] / 50}
    )
    assert (apply_gradient(state, frozenset()).weights["frozen"] < 0.95).all()


def test_muon_on_packed_weights_equals_optax_muon_on_kernels_and_adamw_elsewhere():
    rng = np.random.default_rng(0)
    shapes = {"a.kernel": (4, 12), "b.kernel": (4, 12), "c.kernel": (8, 4), "a.bias": (12,), "embedding.table": (9, 4)}
    weights, *gradients = (
        {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()} for _ in range(3)
    )
    hyperparameters = Hyperparameters(learning_rate=0.1, adam_beta2=0.98)
    reference = optax.contrib.muon(
        0.1,
        beta=0.9,
        adam_b2=0.98,
        consistent_rms=0.2,
        muon_weight_dimension_numbers={
            name: optax.contrib.MuonDimensionNumbers() if name.endswith("kernel") else None for name in shapes
        },
        nesterov=True,
    )
    adam = optax.adam(0.1, b2=0.98)

    def apply_gradients(optimizer, weights, gradients):
        @jax.jit
        def apply_gradient(weights, state, gradient):
            updates, state = optimizer.update(gradient, state, weights)
            return optax.apply_updates(weights, updates), state

        state = optimizer.init(weights)
        for gradient in gradients:
            weights, state = apply_gradient(weights, state, gradient)
        return weights

    by_muon, by_adam = (apply_gradients(optimizer, weights, gradients) for optimizer in (reference, adam))
    expected = {name: (by_muon if name.endswith("kernel") else by_adam)[name] for name in shapes}
    optimizer = create_optimizer(hyperparameters, name="muon")
    assert_trees_close(apply_gradients(optimizer, weights, gradients), expected, 1e-4)
    layout = ParameterLayout.from_weights(weights)
    packed = apply_gradients(optimizer, layout.pack_weights(weights), list(map(layout.pack_weights, gradients)))
    assert_trees_close(layout.unpack_weights(packed), expected, 1e-4)
