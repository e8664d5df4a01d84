"""The objectives of translation models against the NumPy oracle."""

import dataclasses
from collections import Counter

import jax
import numpy as np
import pytest
import reference
from helpers import SHALLOW, assert_trees_close, compute_loss_and_gradient, encode_corpus, pack_whole_corpus

from ensemble_kd_jax.config.transfer import HintLossConfig
from ensemble_kd_jax.data import packing
from ensemble_kd_jax.data.batching import BatchLoader, HintBatchLoader
from ensemble_kd_jax.data.corpus import Corpus
from ensemble_kd_jax.data.vocabulary import BOS_ID, EOS_ID, MASK_ID
from ensemble_kd_jax.models.ensemble import Ensemble
from ensemble_kd_jax.nn.context import ForwardContext
from ensemble_kd_jax.objectives.translation import (
    HintObjective,
    LossInputs,
    MaskPredictObjective,
    TranslationObjective,
    mask_slots,
)
from ensemble_kd_jax.runtime.backend import get_backend


@pytest.fixture(scope="module")
def corpus(pairs, vocabularies):
    return encode_corpus(pairs[:40], vocabularies)


def differentiate_loss(model, loss_inputs, batch, backend, precision="float32"):
    objective = TranslationObjective(model.network_config, backend.get_compute_config(precision))
    return compute_loss_and_gradient(objective, model.weights, loss_inputs, batch)


def test_wel_is_equation_9_with_teachers_of_mixed_architectures(make_model, pairs, vocabularies, backend):
    student = make_model(0, SHALLOW)
    teachers = Ensemble(
        [make_model(1, SHALLOW), make_model(2, SHALLOW), make_model(3, dataclasses.replace(SHALLOW, width=24))]
    )
    sources, targets = (vocabularies.source.encode(side) for side in zip(*pairs[:6], strict=True))
    losses = []
    for source, target in zip(sources, targets, strict=True):
        log_probabilities = reference.compute_log_probabilities(student, source, target)
        teacher_probabilities = np.exp(reference.average_distributions(teachers, source, target))
        label_scores = log_probabilities[range(len(target) + 1), [*target, EOS_ID]]
        losses += list(-0.75 * (teacher_probabilities * log_probabilities).sum(-1) - 0.25 * label_scores)
    loss_inputs = LossInputs(0.0, 0.0, teachers.stack_members("float32"), 0.75)
    loss, _ = differentiate_loss(
        student, loss_inputs, pack_whole_corpus(Corpus.from_sentences(sources, targets)), backend
    )
    assert loss == pytest.approx(np.mean(losses), 1e-4)


def test_padding_and_packing_do_not_change_the_loss_or_gradient(make_model, corpus, backend):
    batches = pack_whole_corpus(corpus), pack_whole_corpus(corpus, 157, 12)  # 157 keys need alignment padding.
    assert_trees_close(
        *(differentiate_loss(make_model(0, SHALLOW), LossInputs(0.0, 0.1), batch, backend) for batch in batches)
    )


def test_a_weighted_pair_equals_its_copies(make_model, corpus, backend):
    copies = Corpus(corpus.tokens, corpus.pairs[[0, 1, 1, 1, 2]])
    weighted = Corpus(corpus.tokens, corpus.pairs[[0, 1, 2]])
    weighted.pairs["weight"] = 1, 3, 1
    row_count = len(pack_whole_corpus(corpus).labels)  # The shape of the other tests, whose compilation is reused.
    batches = pack_whole_corpus(copies, 96, row_count), pack_whole_corpus(weighted, 96, row_count)
    assert_trees_close(
        *(differentiate_loss(make_model(0, SHALLOW), LossInputs(0.0, 0.1), batch, backend) for batch in batches)
    )


@pytest.mark.parametrize(("backend", "teacher_count"), [("cpu", 0), ("cpu", 2), ("gpu", 2)], indirect=["backend"])
def test_the_bfloat16_gradient_has_the_direction_of_the_float32_one(make_model, corpus, backend, teacher_count):
    model = make_model(0, dataclasses.replace(SHALLOW, width=66, feedforward=130))

    def compute_flat_gradient(backend, precision):
        teachers = Ensemble([model] * teacher_count).stack_members(precision) if teacher_count else ()
        loss_inputs = LossInputs(0.1, 0.1, teachers, 0.5)
        _, gradient = differentiate_loss(model, loss_inputs, pack_whole_corpus(corpus), backend, precision)
        return np.concatenate([np.ravel(array) for array in gradient.values()])

    expected = compute_flat_gradient(get_backend(), "float32")
    assert np.corrcoef(compute_flat_gradient(backend, "bfloat16"), expected)[0, 1] > 0.95


@pytest.mark.parametrize(("side", "stack", "layer"), [("source", "encoder", None), ("target", "decoder", 1)])
def test_the_hinted_loss_is_equation_8(make_model, pairs, backend, side, stack, layer):
    model = make_model()
    corpus = encode_corpus(pairs[:9], model.vocabularies)
    compute = backend.get_compute_config("float32")
    # Each position's hint is the id of the subword that the stack reads there.
    sentences = (corpus.tokens[pair[f"{side}_start"] :][: pair[f"{side}_length"]] for pair in corpus.pairs)
    input_ids = np.concatenate([[*ids, EOS_ID] if side == "source" else [BOS_ID, *ids] for ids in sentences])
    hints = np.repeat(input_ids[:, None], 16, 1).astype(np.float16)
    batch = HintBatchLoader(
        BatchLoader(corpus, packing.pack_corpus(corpus), 200, "l2r", 1), side, hints, np.float32(0), 100
    )[0]

    def compute_states_and_losses(weights):
        states = model.network_config.bind_params(weights)(batch, ForwardContext(compute))
        objectives = (
            HintObjective(model.network_config, compute, HintLossConfig(0.3, stack, layer, linear_map=False)),
            TranslationObjective(model.network_config, compute),
        )
        return states, *(objective(weights, LossInputs(0.0, 0.1), batch)["loss"] for objective in objectives)

    all_states, (hinted_loss, count), (translation_loss, _) = jax.jit(compute_states_and_losses)(model.weights)
    tokens = batch.source if side == "source" else batch.inputs
    states = getattr(all_states, stack)[0]
    error = np.square(states - tokens[..., None] / 100)[getattr(batch, f"{side}_segments") > 0].mean()
    assert float(hinted_loss / count) == pytest.approx(float(0.7 * translation_loss / count + 0.3 * error), 1e-4)


def create_mask_predict_batch(corpus, batch_tokens):
    return BatchLoader(corpus, packing.pack_corpus(corpus), batch_tokens, "nat", 1)[0]


@jax.jit
def apply_masks(batch):
    return mask_slots(batch, ForwardContext(get_backend().get_compute_config("float32"), seeds=batch.seeds))


def test_mask_counts_and_masked_slots_are_uniformly_distributed():
    batch = create_mask_predict_batch(Corpus.from_sentences([[9] * 3] * 4000, [[5, 6, 7, 8]] * 4000), 20_000)
    masked_batch = apply_masks(batch)
    is_masked = (np.asarray(masked_batch.inputs) == MASK_ID)[batch.target_segments > 0].reshape(-1, 5)
    frequencies = {count: total / len(is_masked) for count, total in Counter(is_masked.sum(1).tolist()).items()}
    assert frequencies == pytest.approx(dict.fromkeys([1, 2, 3, 4], 0.25), abs=0.03)
    assert is_masked.mean(0) == pytest.approx([0.625] * 4 + [0], abs=0.03)
    assert np.array_equal(masked_batch.weights, masked_batch.inputs == MASK_ID)


def test_the_mask_predict_loss_covers_masked_slots_and_lengths_and_teachers_share_the_masks(make_model, pairs, backend):
    student = make_model(1, SHALLOW, order="nat")
    teacher = make_model(2, SHALLOW, order="nat")
    batch = create_mask_predict_batch(encode_corpus(pairs[:20], student.vocabularies), 256)
    loss_inputs = LossInputs(0.0, 0.0, Ensemble([teacher]).stack_members("float32"), 0.25)
    objective = MaskPredictObjective(student.network_config, backend.get_compute_config("float32"))
    terms = jax.jit(objective.__call__)(student.weights, loss_inputs, batch)
    inputs = np.asarray(apply_masks(batch).inputs)
    expected = 0
    for segment in range(1, batch.target_segments.max() + 1):
        is_target = batch.target_segments == segment
        length = is_target.sum()
        source = batch.source[batch.source_segments == segment][:-1]
        student_scores, length_scores = reference.compute_outputs(student, source, inputs[is_target])
        teacher_scores, _ = reference.compute_outputs(teacher, source, inputs[is_target])
        scores = 0.75 * student_scores[range(length), batch.labels[is_target]]
        scores += 0.25 * (np.exp(teacher_scores) * student_scores).sum(-1)
        expected -= scores[inputs[is_target] == MASK_ID].sum()
        expected -= 0.1 * length_scores[128 + length - 1 - len(source)] * length / 2
    assert (inputs[batch.labels == EOS_ID] == EOS_ID).all()
    assert list(map(float, terms["loss"])) == pytest.approx([expected, (inputs == MASK_ID).sum()], rel=1e-4)
