"""The configs from which networks are built. Only their methods import Flax, which a stored trace does not need."""

from __future__ import annotations

import abc
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Self

import jax.numpy as jnp
import numpy as np
from jax import lax

from ensemble_kd_jax.config.architecture import Architecture
from ensemble_kd_jax.config.fields import get_hashed_values
from ensemble_kd_jax.data.vocabulary import BOS_ID
from ensemble_kd_jax.nn.ops import Weights

if TYPE_CHECKING:
    from flax import nnx

    from ensemble_kd_jax.nn.layers import Rng
    from ensemble_kd_jax.nn.mask_predict import MaskPredictTransformer
    from ensemble_kd_jax.nn.transformer import Transformer


class NetworkConfig[Network: nnx.Module](abc.ABC):
    """Compiled functions take a network's config as a static argument and its plain `Weights` as a traced one.

    Flax's module graph is therefore traversed while tracing and never on a call.
    """

    @abc.abstractmethod
    def build_network(self, rng: Rng) -> Network: ...

    def init_params(self, seed: int) -> Weights:
        return _get_weights(self.build_network(np.random.default_rng(seed)))

    def get_param_shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: weight.shape for name, weight in _get_weights(self.build_network(None)).items()}

    def bind_params(self, weights: Weights) -> Network:
        network = self.build_network(None)
        for name, parameter in _find_params(network).items():
            parameter.set_value(weights[name])
        return network


def _find_params(network: nnx.Module) -> dict[str, nnx.Param]:
    from flax import nnx

    return {".".join(map(str, path)): node for path, node in nnx.iter_graph(network) if isinstance(node, nnx.Param)}


def _get_weights(network: nnx.Module) -> Weights:
    return {name: parameter.get_value() for name, parameter in _find_params(network).items()}


@dataclass(frozen=True)
class TransformerConfig(NetworkConfig["Transformer"]):
    """All that determines the shapes of a translation model's weights."""

    architecture: Architecture
    target_vocabulary_size: int
    source_vocabulary_size: int | None = None  # None shares the target's embedding.
    masked_tokens: tuple[int, ...] = field(default=(), kw_only=True)  # Outside the softmax. Derived, and not stored.

    def to_dict(self) -> dict[str, Any]:
        """The stored form, as in model.json."""
        return {
            "architecture": get_hashed_values(self.architecture),
            "target_size": self.target_vocabulary_size,
            "source_size": self.source_vocabulary_size,
        }

    @classmethod
    def from_dict(cls, record: dict[str, Any]) -> Self:
        return cls(Architecture(**record["architecture"]), record["target_size"], record["source_size"])

    def build_network(self, rng: Rng) -> Transformer:
        from ensemble_kd_jax.nn.transformer import Transformer

        return Transformer(self, rng)

    def init_params(self, seed: int) -> Weights:
        weights = super().init_params(seed)
        if self.architecture.style == "marian":  # Tools that read Marian's format assume that this row is zero.
            weights["embedding.table"][BOS_ID] = 0
        return weights

    def bind_params(self, weights: Weights) -> Transformer:
        if self.architecture.style == "marian":
            table = weights["embedding.table"]
            is_start = jnp.arange(self.target_vocabulary_size)[:, None] == BOS_ID
            weights = weights | {"embedding.table": jnp.where(is_start, lax.stop_gradient(table), table)}
        return super().bind_params(weights)


@dataclass(frozen=True)
class MaskPredictConfig(TransformerConfig):
    def build_network(self, rng: Rng) -> MaskPredictTransformer:
        from ensemble_kd_jax.nn.mask_predict import MaskPredictTransformer

        return MaskPredictTransformer(self, rng)
