"""Weights packed into a few arrays, which saves a small model about 4 ms a step on CPU cores.

Each array costs a kernel in the optimizer and a view for each core's client, and a model has hundreds.
The packed arrays suit any optimizer that is elementwise, and the linear layers' kernels keep their two axes for Muon.
"""

import itertools
import math
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp

Shapes = tuple[tuple[str, tuple[int, ...]], ...]


def is_kernel(name: str) -> bool:
    """Whether `name` is that of a linear layer's matrix, or of a group of them."""
    return name.endswith("kernel")


@dataclass(frozen=True)
class ParameterLayout:
    """A group holds the weights that the optimizer treats alike: of one rank or shape, and all frozen or none."""

    groups: tuple[tuple[str, Shapes], ...]

    @classmethod
    def from_weights(cls, weights: dict[str, Any], frozen_names: frozenset[str] = frozenset()) -> "ParameterLayout":
        groups: dict[str, Shapes] = {}
        for name, weight in sorted(weights.items()):
            kind = f"{weight.shape}-kernel" if is_kernel(name) else f"{weight.ndim}d"
            group_name = f"{'frozen' if name in frozen_names else 'trainable'}-{kind}"
            groups[group_name] = (*groups.get(group_name, ()), (name, weight.shape))
        return cls(tuple(groups.items()))

    def find_groups(self, names: frozenset[str]) -> frozenset[str] | None:
        """The groups that consist of exactly the weights in `names`, or None if there are no such groups."""
        groups = {group: dict(shapes).keys() for group, shapes in self.groups if shapes[0][0] in names}
        return frozenset(groups) if names == set().union(*groups.values()) else None

    def pack_weights(self, weights: dict[str, Any], array_module: Any = jnp) -> dict[str, Any]:
        """Kernels are stacked. Other groups keep their rank, by which the optimizer selects what decays."""

        def pack_group(group: str, shapes: Shapes) -> Any:
            if is_kernel(group):
                return array_module.stack([weights[name] for name, _ in shapes])
            flat_weights = [weights[name].reshape(*[1] * (len(shape) - 1), -1) for name, shape in shapes]
            return array_module.concatenate(flat_weights, -1)

        return {group: pack_group(group, shapes) for group, shapes in self.groups}

    def unpack_weights(self, packed: dict[str, Any]) -> dict[str, Any]:
        weights = {}
        for group, shapes in self.groups:
            flat = packed[group].reshape(-1)
            bounds = itertools.pairwise(itertools.accumulate((math.prod(shape) for _, shape in shapes), initial=0))
            for (name, shape), (start, end) in zip(shapes, bounds, strict=True):
                weights[name] = flat[start:end].reshape(shape)
        return weights
