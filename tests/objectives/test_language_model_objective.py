"""Training causal and masked language models."""

import dataclasses

import numpy as np
import pytest
from helpers import SMALL

from ensemble_kd_jax.config.training import TrainConfig
from ensemble_kd_jax.data import packing
from ensemble_kd_jax.data.batching import BatchLoader
from ensemble_kd_jax.data.corpus import Corpus
from ensemble_kd_jax.data.vocabulary import BOS_ID
from ensemble_kd_jax.nn.language_model import LanguageModelConfig
from ensemble_kd_jax.objectives.language_model import LanguageModelObjective
from ensemble_kd_jax.runtime.backend import get_backend
from ensemble_kd_jax.train.optimizer import TrainState
from ensemble_kd_jax.train.step import create_trainer


@pytest.mark.parametrize(("causal", "min_loss", "max_loss"), [(True, 1.3, 1.7), (False, 0, 1.1)])
def test_gpt_attends_only_to_earlier_tokens_and_bert_to_both_directions(causal, min_loss, max_loss):
    """A sentence is one of 20 words and a second that it determines. A causal model loses log 20 on the first."""
    sentences = [[BOS_ID, word, word + 20] for word in np.random.default_rng(0).integers(10, 30, 2000).tolist()]
    corpus = Corpus.from_sentences(sentences, sentences)
    batches = BatchLoader(corpus, packing.pack_corpus(corpus), 256, "l2r", 1)
    backend = get_backend()
    network_config = LanguageModelConfig(dataclasses.replace(SMALL, width=32), 50, 8, causal)
    objective = LanguageModelObjective(network_config, backend.get_compute_config("float32"))
    state = TrainState.from_weights(network_config.init_params(0))
    trainer = create_trainer(objective, 0.0, TrainConfig(steps=500, learning_rate=1e-2), state, backend)
    losses = [float(trainer.run_step(batches[step], step + 1)["loss"]) for step in range(500)]
    # The EOS token has no loss, so 1.5 times the mean is the mean over the two words.
    assert min_loss < 1.5 * np.mean(losses[-30:]) < max_loss
