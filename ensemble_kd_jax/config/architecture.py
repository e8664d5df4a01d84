"""A network's dimensions, and the keys that override them."""

import dataclasses
from dataclasses import dataclass
from typing import Any, Literal

from ensemble_kd_jax.config.fields import define_field, define_optional_field
from ensemble_kd_jax.errors import UserError

Order = Literal["l2r", "r2l", "nat"]
Size = Literal["tiny", "base", "big"]
Norm = Literal["pre", "post"]
Style = Literal["plain", "marian"]
Activation = Literal["relu", "gelu", "gelu_tanh", "swish"]


@dataclass(frozen=True)
class Architecture:
    """A network's dimensions and layer types, with every value resolved."""

    encoder_layers: int
    decoder_layers: int
    width: int
    feedforward: int
    heads: int
    norm: Norm = "pre"
    activation: Activation = "relu"
    style: Style = define_optional_field("plain")  # "marian" has a frozen output bias and a frozen BOS embedding.

    def __post_init__(self) -> None:
        if self.width % self.heads or self.width % 2:
            raise UserError(f"A model's width ({self.width}) must be even and a multiple of its heads ({self.heads}).")
        if self.style == "marian" and self.norm != "post":
            raise UserError("A model of the marian style is post-norm. Leave its norm unset, or make its style plain.")


SIZES = {
    "tiny": Architecture(4, 4, 128, 256, 4),
    "base": Architecture(6, 6, 512, 2048, 8),
    "big": Architecture(6, 6, 1024, 4096, 16),
}


def select_overrides(overrides: Any, base: Any) -> dict[str, Any]:
    """Return the values of `overrides` that are set and name a field of `base`."""
    return {name: value for name, value in vars(overrides).items() if name in vars(base) and value is not None}


@dataclass(frozen=True)
class ArchitectureOverrides:
    """Changes to an architecture: a named size, then individual values."""

    size: Size | None = define_field(None, "Named architecture, whose values the other keys override")
    encoder_layers: int | None = define_field(None, "Encoder layers", minimum=1)
    decoder_layers: int | None = define_field(None, "Decoder layers", minimum=1)
    width: int | None = define_field(None, "Width of embeddings and hidden states", minimum=2)
    feedforward: int | None = define_field(None, "Hidden width of the feed-forward blocks", minimum=1)
    heads: int | None = define_field(None, "Attention heads", minimum=1)
    norm: Norm | None = define_field(None, "Layer normalization before or after each block")
    activation: Activation | None = define_field(None, "Feed-forward activation")
    style: Style | None = define_field(
        None, "Network variant; marian is post-norm and can be exported to Hugging Face's format"
    )

    def apply_to(self, base: Architecture) -> Architecture:
        """Return `base` with the values that are set. A named size keeps its norm, activation and style."""
        if self.size:
            base = dataclasses.replace(SIZES[self.size], norm=base.norm, activation=base.activation, style=base.style)
        changes = select_overrides(self, base)
        if self.style == "marian":
            changes.setdefault("norm", "post")
        return dataclasses.replace(base, **changes)
