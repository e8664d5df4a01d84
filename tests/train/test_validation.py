"""The validation metrics over a corpus."""

import dataclasses
from collections import defaultdict

import jax.numpy as jnp
import numpy as np
import pytest
import sacrebleu

from ensemble_kd_jax.data import packing
from ensemble_kd_jax.data.corpus import Corpus
from ensemble_kd_jax.data.vocabulary import EOS_ID
from ensemble_kd_jax.decode.scoring import Scorer
from ensemble_kd_jax.decode.translator import Translator
from ensemble_kd_jax.objectives.base import Objective
from ensemble_kd_jax.runtime import distributed
from ensemble_kd_jax.runtime.backend import get_backend
from ensemble_kd_jax.runtime.tuning import ComputeConfig
from ensemble_kd_jax.train.validation import LossValidation, TranslationValidation


class LabelFrequency(Objective):
    """Its mean loss is the number of labels that equal `loss_inputs`, divided by the number of pairs."""

    def __call__(self, weights, loss_inputs, batch):
        return {"loss": tuple(jnp.sum(batch.weights * (batch.labels == label)) for label in (loss_inputs, EOS_ID))}


@pytest.mark.parametrize("batch_tokens", [1, 100, 4096])
def test_loss_validation_counts_every_pair_once(batch_tokens):
    lengths = [*np.random.default_rng(0).integers(2, 9, 40).tolist(), 60, 61, 62]
    sentences = [[10 + index] * length for index, length in enumerate(lengths)]
    corpus = Corpus.from_sentences(sentences, sentences)
    assert len(packing.pack_corpus(corpus)) == 2
    tuning = dataclasses.replace(get_backend().tuning, scoring_batch_tokens=batch_tokens)
    objective = LabelFrequency(None, ComputeConfig("float32", tuning))
    losses = [LossValidation(objective, sentence[0], corpus)({})["loss"] for sentence in sentences]
    assert losses == pytest.approx([length / len(lengths) for length in lengths])


def test_the_partitions_of_three_hosts_give_the_metrics_of_one_and_sacrebleu(make_model, pairs, monkeypatch):
    """Each host's calls are replayed after those of the hosts before it, so the last one has all results."""
    sources, references = zip(*pairs[:8], strict=True)
    outputs = {source: reference[: 5 * index] for index, (source, reference) in enumerate(pairs[:8], 1)}
    translated_sources = []

    def translate_lines(_, lines):
        translated_sources.extend(lines)
        return [outputs[line] for line in lines]

    def gather_results(function):
        results = results_by_call[function.__qualname__]
        results.append(function())
        return results

    monkeypatch.setattr(Translator, "translate", translate_lines)
    monkeypatch.setattr(
        Scorer, "compute_log_probabilities", lambda _, x: -np.ma.array(x.pairs["source_length"], mask=0)
    )
    model = make_model()
    validate = TranslationValidation(model, sources, references, "float32", get_backend(), has_chrf=True)
    expected = validate(model.weights)
    assert expected["chrf"] == pytest.approx(sacrebleu.corpus_chrf(list(outputs.values()), [references]).score)
    results_by_call = defaultdict(list)
    monkeypatch.setattr(distributed, "run_on_all_hosts", gather_results)
    for host_index in range(3):
        monkeypatch.setattr(distributed, "get_partition", lambda index=host_index: (index, 3))
        metrics = validate(model.weights)
    assert metrics == pytest.approx(expected)
    assert sorted(translated_sources) == sorted(sources * 2)
