"""The optimizer, its learning-rate schedule, and the state that a checkpoint stores."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from ensemble_kd_jax.config.training import Optimizer, TrainConfig
from ensemble_kd_jax.nn.ops import Weights
from ensemble_kd_jax.runtime.cpu.layout import is_kernel

ADAM_BETA1 = 0.9  # Also Muon's momentum.
MUON_UPDATE_RMS = 0.2  # About that of Adam's updates, so that both suit one learning rate (Liu et al., 2025).


class Hyperparameters(NamedTuple):
    """The optimizer's values for one step. They are traced, so models that differ in them share a compilation."""

    learning_rate: Any = 0.0
    adam_beta2: Any = 0.0
    weight_decay: Any = 0.0
    max_gradient_norm: Any = math.inf

    @classmethod
    def from_config(cls, train_config: TrainConfig, step: int) -> "Hyperparameters":
        learning_rate = get_learning_rate(train_config, step)
        return cls(learning_rate, train_config.adam_beta2, train_config.weight_decay, train_config.clip or math.inf)


def get_learning_rate(train_config: TrainConfig, step: int) -> float:
    """The learning rate of `step`, which is counted from 1."""
    warmup = max(1, min(train_config.warmup, train_config.steps // 4))
    if step <= warmup:
        return train_config.learning_rate * step / warmup
    if train_config.schedule == "inverse_sqrt":
        return train_config.learning_rate * math.sqrt(warmup / step)
    return train_config.learning_rate * (train_config.steps + 1 - step) / (train_config.steps + 1 - warmup)


def compute_gradient_norm(gradient: Weights, frozen_names: frozenset[str]) -> Any:
    return optax.tree.norm({name: x for name, x in gradient.items() if name not in frozen_names})


def create_optimizer(
    hyperparameters: Hyperparameters, frozen_names: frozenset[str] = frozenset(), name: Optimizer = "adam"
) -> optax.GradientTransformation:
    """AdamW or Muon, with clipping. Only matrices decay.

    The weights in `frozen_names` do not change or count towards the gradient's norm. Their moments still follow
    their clipped gradients, so that they are right when those weights are unfrozen.
    """

    def clip_gradient(gradient: Any, _: object) -> Any:
        norm = compute_gradient_norm(gradient, frozen_names)
        return optax.tree.scale(jnp.minimum(1, hyperparameters.max_gradient_norm / norm), gradient)

    adam = optax.scale_by_adam(ADAM_BETA1, hyperparameters.adam_beta2)
    return optax.chain(
        optax.stateless(clip_gradient),
        _scale_kernels_by_muon(adam) if name == "muon" else adam,
        optax.add_decayed_weights(
            hyperparameters.weight_decay, lambda weights: {name: weight.ndim > 1 for name, weight in weights.items()}
        ),
        optax.scale_by_learning_rate(hyperparameters.learning_rate),
        optax.masked(optax.set_to_zero(), lambda weights: {name: name in frozen_names for name in weights}),
    )


def _scale_kernels_by_muon(adam: optax.GradientTransformation) -> optax.GradientTransformation:
    """Replace `adam`'s updates of the linear layers' kernels by Muon's. The state stays that of `adam`.

    Kernels of one shape are orthogonalized as one batch, since a small model's matrices are too small to fill a device.
    """
    muon = optax.contrib.scale_by_muon(
        beta=ADAM_BETA1, weight_dimension_numbers=optax.contrib.MuonDimensionNumbers(-2, -1)
    )

    def compute_updates(gradient: Any, state: Any, _: object = None) -> tuple[Weights, optax.OptState]:
        updates: Any
        updates, new_state = adam.update(gradient, state)
        names_by_shape: dict[tuple[int, ...], list[str]] = {}
        for name in filter(is_kernel, gradient):
            names_by_shape.setdefault(gradient[name].shape, []).append(name)
        for shape, names in names_by_shape.items():
            gradients, momentum = (jnp.stack([tree[name] for name in names]) for tree in (gradient, state.mu))
            muon_state = optax.tree.set(muon.init(gradients), count=state.count, mu=momentum)
            orthogonal: Any = muon.update(gradients, muon_state)[0]
            updates |= zip(names, orthogonal * (MUON_UPDATE_RMS * math.sqrt(max(shape[-2:]))), strict=True)
        return updates, new_state

    return optax.GradientTransformation(adam.init, compute_updates)


class TrainState(NamedTuple):
    weights: Weights
    optimizer_state: optax.OptState

    @classmethod
    def from_weights(cls, weights: Weights) -> "TrainState":
        """The state before the first step, on the host."""
        zeros = {name: np.zeros_like(weight) for name, weight in weights.items()}
        return cls.from_dict({"weights": weights, "mean": zeros, "variance": zeros}, step=0)

    @classmethod
    def from_dict(cls, record: dict[str, Weights], step: int) -> "TrainState":
        """Restore the result of `to_dict` after `step` steps."""
        structure = jax.eval_shape(create_optimizer(Hyperparameters()).init, record["weights"])
        moments = {"mu": record["mean"], "nu": record["variance"]}
        return cls(record["weights"], optax.tree.set(structure, count=np.int32(step), **moments))

    def map_weights(self, function: Callable[[Weights], Weights]) -> "TrainState":
        """Apply `function` to the weights and to each of the optimizer's dictionaries that mirror them."""
        return TrainState(
            *jax.tree.map(
                lambda x: function(x) if isinstance(x, dict) else x, self, is_leaf=lambda x: isinstance(x, dict)
            )
        )

    def to_dict(self) -> dict[str, Weights]:
        """The stored form: the weights and Adam's two moments, each by weight name."""
        return {
            "weights": self.weights,
            "mean": optax.tree.get(self.optimizer_state, "mu"),
            "variance": optax.tree.get(self.optimizer_state, "nu"),
        }
