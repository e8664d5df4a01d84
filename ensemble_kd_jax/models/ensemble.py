"""Models whose probabilities are averaged (Eq. 3). A single model is an ensemble of one."""

import hashlib
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np
from jax import Array
from jaxtyping import Float

from ensemble_kd_jax.config.decoding import Precision
from ensemble_kd_jax.errors import UserError
from ensemble_kd_jax.models.model import TranslationModel, mask_output_bias
from ensemble_kd_jax.nn import ops
from ensemble_kd_jax.nn.configs import TransformerConfig
from ensemble_kd_jax.nn.ops import Weights
from ensemble_kd_jax.runtime.tuning import ComputeConfig
from ensemble_kd_jax.storage.files import compute_digest


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class StackedModels:
    """Members of one architecture, stacked on a leading axis, with their matrices converted for inference."""

    network_config: TransformerConfig = field(metadata={"static": True})
    weights: Weights
    projection: Float[Array, "members vocabulary model_dim"]
    mixture_weights: Float[Array, " members"]

    def __len__(self) -> int:
        return len(self.mixture_weights)

    @property
    def bias(self) -> Float[Array, "members vocabulary"] | None:
        return self.weights.get("output_bias")

    def map_members(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """`function(network, *arguments)` for each member. Arguments and results have a leading axis of members."""

        def call_member(weights: Weights, *member_arguments: Any) -> Any:
            return function(self.network_config.bind_params(weights), *member_arguments)

        if len(self) > 1:
            return jax.vmap(call_member)(self.weights, *arguments)
        # A GPU fuses the bias and the activation into a matrix multiplication only if that has no batch axis.
        result = call_member(*jax.tree.map(lambda x: x.reshape(x.shape[1:]), (self.weights, *arguments)))
        return jax.tree.map(lambda x: x[None], result)

    def compute_logits(
        self, hidden: Float[Array, "members rows model_dim"], compute: ComputeConfig, dtype: Any = None
    ) -> Float[Array, "members rows vocabulary"]:
        return ops.compute_logits(hidden, self.projection, self.bias, compute, dtype)


class Ensemble:
    """Models with one vocabulary and generation order, and their `mixture_weights`, which are equal by default."""

    def __init__(self, members: Sequence[TranslationModel], mixture_weights: Sequence[float] | None = None) -> None:
        weights = [1.0] * len(members) if mixture_weights is None else mixture_weights
        if len(weights) != len(members) or not all(0 < weight < math.inf for weight in weights):
            raise UserError(f"An ensemble of {len(members)} needs as many positive weights, not {list(weights)}.")
        for member in members[1:]:
            require_compatible(members[0], member)
        self.members = tuple(members)
        self.mixture_weights = [weight / sum(weights) for weight in weights]
        self.vocabularies = members[0].vocabularies
        self.order = members[0].order
        self.max_length = min(member.max_length for member in members)
        self.length_ratio = max(member.length_ratio for member in members)

    def stack_members(self, precision: Precision) -> tuple[StackedModels, ...]:
        """The members as compiled functions take them, grouped by architecture and still on the host."""
        network_configs = dict.fromkeys(member.network_config for member in self.members)
        return tuple(self._stack_group(network_config, precision) for network_config in network_configs)

    def _stack_group(self, network_config: TransformerConfig, precision: Precision) -> StackedModels:
        indices = [index for index, member in enumerate(self.members) if member.network_config == network_config]
        member_weights = [mask_output_bias(network_config, self.members[index].weights) for index in indices]

        def stack_weight(name: str) -> np.ndarray:
            arrays = [weights[name] for weights in member_weights]
            return np.stack(arrays) if arrays[1:] else arrays[0][None]

        weights = {name: ops.convert_weight(name, stack_weight(name), precision) for name in member_weights[0]}
        projection = ops.convert_matrix(weights["embedding.table"], precision, transposed=True)
        mixture_weights: Any = np.array(self.mixture_weights, np.float32)[indices]
        return StackedModels(network_config, weights, projection, mixture_weights)

    def compute_fingerprint(self) -> str:
        """A digest of everything about the members that determines a translation. Stage keys include it."""
        content = hashlib.sha256(self.vocabularies.source.content + self.vocabularies.target.content)
        for member in self.members:
            for name in sorted(member.weights):
                content.update(np.ascontiguousarray(member.weights[name]).data)
        networks = [member.network_config.to_dict() for member in self.members]
        return compute_digest([content.hexdigest(), networks, self.mixture_weights, self.order, self.max_length])


def require_compatible(first: TranslationModel, second: TranslationModel) -> None:
    """Reject two models whose probabilities are not about the same next subword."""
    if first.order != second.order:
        reason = f"the first generates {first.order.upper()} and the second {second.order.upper()}"
    elif first.languages != second.languages:
        reason = f"the first translates {'-'.join(first.languages)} and the second {'-'.join(second.languages)}"
    elif first.vocabularies != second.vocabularies:
        reason = "they have different vocabularies"
    else:
        return
    raise UserError(f"{first.name} and {second.name} cannot be combined word by word: {reason}.")
