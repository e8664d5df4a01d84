"""A run that resumes from a format-1 checkpoint must continue with the losses that it would have had.

The expected values come from the code that wrote that format, and are never regenerated. They depend on the initial
weights, on the batches and on the order in which dropout and masking take their random streams.
"""

import jax
import pytest

from ensemble_kd_jax.config.architecture import Architecture
from ensemble_kd_jax.data import packing
from ensemble_kd_jax.data.batching import BatchLoader
from ensemble_kd_jax.data.corpus import Corpus
from ensemble_kd_jax.nn.configs import MaskPredictConfig, TransformerConfig
from ensemble_kd_jax.nn.language_model import LanguageModelConfig
from ensemble_kd_jax.objectives.language_model import LanguageModelObjective
from ensemble_kd_jax.objectives.translation import LossInputs, MaskPredictObjective, TranslationObjective

ARCHITECTURE = Architecture(2, 2, 16, 32, 2)


def generate_sentences(stride):
    return [[5 + (7 * row + stride * column) % 45 for column in range(2 + (row + stride) % 6)] for row in range(20)]


@pytest.mark.parametrize(
    ("objective_type", "network_config", "loss_inputs", "expected"),
    [
        (
            TranslationObjective,
            TransformerConfig(ARCHITECTURE, 50),
            LossInputs(0.3, 0.1),
            [350.3808, 369.1465, 434.8397],
        ),
        (
            MaskPredictObjective,
            MaskPredictConfig(ARCHITECTURE, 50),
            LossInputs(0.3, 0.1),
            [190.9121, 202.4785, 251.0622],
        ),
        (
            LanguageModelObjective,
            LanguageModelConfig(ARCHITECTURE, 50, 16, causal=False),
            0.3,
            [87.4403, 69.3032, 75.0278],
        ),
    ],
    ids=["translation", "mask_predict", "masked_language_model"],
)
def test_losses_with_dropout_equal_those_of_format_1(backend, objective_type, network_config, loss_inputs, expected):
    corpus = Corpus.from_sentences(generate_sentences(3), generate_sentences(11))
    batches = BatchLoader(
        corpus, packing.pack_corpus(corpus), 96, "nat" if objective_type is MaskPredictObjective else "l2r", 1
    )
    compute_terms = jax.jit(objective_type(network_config, backend.get_compute_config("float32")).__call__)
    weights = network_config.init_params(0)
    losses = [float(compute_terms(weights, loss_inputs, batches[step])["loss"][0]) for step in range(3)]
    assert losses == pytest.approx(expected, rel=1e-5)
