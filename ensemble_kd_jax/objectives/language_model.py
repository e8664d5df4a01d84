"""Predicting the next subword, as GPT-2 does, or masked ones, as BERT does."""

from dataclasses import dataclass

import jax.numpy as jnp
from jax import lax

from ensemble_kd_jax.data.batching import Batch
from ensemble_kd_jax.data.vocabulary import MASK_ID
from ensemble_kd_jax.nn.context import ForwardContext
from ensemble_kd_jax.nn.language_model import LanguageModelConfig
from ensemble_kd_jax.nn.ops import Weights
from ensemble_kd_jax.objectives.base import LossTerms, Objective
from ensemble_kd_jax.objectives.cross_entropy import Targets, compute_cross_entropy

PREDICTED_FRACTION = 0.25  # Of the tokens. Of those, 80% are masked, 10% replaced and 10% unchanged.


@dataclass(frozen=True)
class LanguageModelObjective(Objective):
    """The sentences are a batch's labels, which begin with the BOS token. `loss_inputs` is the dropout rate."""

    network_config: LanguageModelConfig

    def __call__(self, weights: Weights, loss_inputs: float, batch: Batch) -> LossTerms:
        context = ForwardContext(self.compute, loss_inputs, batch.seeds)
        inputs = labels = batch.labels
        label_weights = batch.weights * (batch.target_positions > 0)
        count = label_weights.sum()
        if self.network_config.causal:
            labels = jnp.roll(labels, -1, 1)
            label_weights = jnp.roll(label_weights, -1, 1)
        else:
            draws = context.generate_bits(labels.shape) * (2.0**-32 / PREDICTED_FRACTION)
            random_bits = context.skip_streams(1).generate_bits(labels.shape)
            random_tokens = (random_bits >> 8).astype(jnp.int32) % self.network_config.vocabulary_size
            inputs = jnp.select([(label_weights == 0) | (draws >= 0.9), draws < 0.8], [labels, MASK_ID], random_tokens)
            label_weights = label_weights * (draws < 1)
            count = count * PREDICTED_FRACTION  # The expected count, which is never 0.
            context = context.skip_streams(2)
        network = self.network_config.bind_params(weights)
        hidden = lax.collapse(network(inputs, batch.target_positions, batch.target_segments, context), 0, 2)
        targets = Targets(labels.ravel(), label_weights.ravel(), 0.0)
        loss, _ = compute_cross_entropy(hidden, network.embedding.table[...], targets, self.compute)
        return {"loss": (loss, count)}
