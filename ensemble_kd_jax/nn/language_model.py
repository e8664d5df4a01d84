"""BERT and GPT-2, on the same stack as the translation model."""

from dataclasses import dataclass

from flax import nnx
from jax import Array
from jaxtyping import Int

from ensemble_kd_jax.config.architecture import Architecture
from ensemble_kd_jax.nn.attention import create_self_mask
from ensemble_kd_jax.nn.configs import NetworkConfig
from ensemble_kd_jax.nn.context import ForwardContext
from ensemble_kd_jax.nn.layers import EPSILON, Embedding, Hidden, LayerNorm, Rng
from ensemble_kd_jax.nn.transformer import TransformerStack

Ids = Int[Array, "rows length"]


@dataclass(frozen=True)
class LanguageModelConfig(NetworkConfig["LanguageModel"]):
    architecture: Architecture  # Only its encoder is used.
    vocabulary_size: int
    max_length: int
    causal: bool  # GPT-2 is; BERT is not, and normalizes its embeddings.
    epsilon: float = EPSILON

    def build_network(self, rng: Rng) -> "LanguageModel":
        return LanguageModel(self, rng)


class LanguageModel(nnx.Module):
    def __init__(self, config: LanguageModelConfig, rng: Rng) -> None:
        architecture = config.architecture
        self.is_causal = config.causal
        self.embedding = Embedding(config.vocabulary_size, architecture.width, rng)
        self.positions = Embedding(config.max_length, architecture.width, rng)
        self.embedding_norm = None if config.causal else LayerNorm(architecture.width, config.epsilon)
        self.stack = TransformerStack(architecture, architecture.encoder_layers, rng, epsilon=config.epsilon)

    def __call__(self, tokens: Ids, positions: Ids, segments: Ids, context: ForwardContext) -> Hidden:
        embedded = self.embedding.table[...][tokens] + self.positions.table[...][positions]
        if self.embedding_norm:
            embedded = self.embedding_norm(embedded)
        return self.stack(embedded, create_self_mask(segments, causal=self.is_causal), context).hidden
