"""The mapping, against NumPy, SciPy and synthetic spaces with a known alignment."""

import json

import jax
import numpy as np
import pytest
from scipy.linalg import fractional_matrix_power, orthogonal_procrustes
from scipy.special import expit

from ensemble_kd_jax.align import adversarial, csls, linear, quality
from ensemble_kd_jax.align.mapping import align_spaces
from ensemble_kd_jax.config.transfer import AlignConfig
from ensemble_kd_jax.errors import UserError

# All tests use these shapes, so that they reuse compiled programs.
WORD_COUNT = 601
WIDTH = 16
NO_SEEDS = np.empty((0, 2), int)
DEFAULT_CONFIG = AlignConfig()
CLOSED_FORM_CONFIG = AlignConfig(steps=0)


def normalize_rows(vectors):
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def create_rotated_spaces(noise=0.1, source_width=WIDTH):
    """Return a rotated, noisy copy of clustered vectors, the permuted vectors, and each source's gold target index."""
    rng = np.random.default_rng(0)
    centers = rng.normal(size=(12, WIDTH)) * np.linspace(1.5, 0.3, WIDTH)
    vectors = centers[rng.integers(12, size=WORD_COUNT)] + rng.normal(0, 0.6, (WORD_COUNT, WIDTH))
    rotation = np.linalg.qr(rng.normal(size=(source_width, WIDTH)))[0]
    order = rng.permutation(WORD_COUNT)
    source = vectors @ rotation.T + rng.normal(0, noise, (WORD_COUNT, source_width))
    return source.astype(np.float32), vectors[order].astype(np.float32), np.argsort(order)


def create_pairs(gold, count):
    return np.stack([np.arange(count), gold[:count]], 1)


def run_alignment(source, target, seeds, config=DEFAULT_CONFIG):
    return align_spaces(source, target, seeds=seeds, config=config, seed=1)


def compute_dense_csls(source, target):
    cosines = source @ target.T
    return 2 * cosines - np.sort(cosines, 1)[:, -10:].mean(1)[:, None] - np.sort(cosines, 0)[-10:].mean(0)


@pytest.fixture
def spaces():
    return tuple(linear.preprocess_vectors(space) for space in create_rotated_spaces()[:2])


def test_blocked_csls_equals_dense_csls(spaces):
    scores = compute_dense_csls(*spaces)
    top_scores = np.take_along_axis(scores, csls.rank_targets(*spaces, 10, 10), 1)
    np.testing.assert_allclose(top_scores, -np.sort(-scores)[:, :10], atol=1e-5)
    assert csls.compute_mean_best_score(*spaces, 10) == pytest.approx(scores.max(1).mean(), abs=1e-5)
    expected_pairs = [[row, column] for row, column in enumerate(scores.argmax(1)) if scores[:, column].argmax() == row]
    assert csls.find_mutual_pairs(*spaces, 10).tolist() == expected_pairs


def test_neighbor_count_is_capped_at_the_vocabulary_size(spaces):
    source, target = spaces
    actual = csls.compute_neighbor_similarity(source, target[:7], 10)
    np.testing.assert_allclose(actual, (source @ target[:7].T).mean(1), atol=1e-5)


def test_closed_form_mappings_match_scipy(spaces, monkeypatch):
    source, target = spaces
    np.testing.assert_allclose(linear.solve_procrustes(*spaces), orthogonal_procrustes(*spaces)[0], atol=1e-3)
    monkeypatch.setattr(linear, "RIDGE", 0)
    expected = np.linalg.lstsq(source, target @ fractional_matrix_power(target.T @ target, -0.25))[0]
    expected *= WIDTH**0.5 / np.linalg.norm(expected)
    np.testing.assert_allclose(linear.solve_reweighted(*spaces), expected, atol=1e-3)


def test_losses_match_their_formulas(spaces):
    source, target = spaces
    rng = np.random.default_rng(1)
    mapping = rng.normal(size=(WIDTH, WIDTH))
    mapped = normalize_rows(source @ mapping)
    compute_pair_loss = jax.jit(adversarial.compute_pair_loss, static_argnums=3)
    for name, similarities in {"rcsls": compute_dense_csls(mapped, target), "cosine": mapped @ target.T}.items():
        loss = compute_pair_loss(mapping, (source[:30], target[:30]), spaces, AlignConfig(pair_loss=name))
        assert loss == pytest.approx(-np.diag(similarities)[:30].mean(), abs=1e-4)
    expected = -(source * normalize_rows(source @ mapping @ mapping.T)).sum(1).mean()
    assert jax.jit(adversarial.compute_orthogonality_loss)(mapping, source) == pytest.approx(expected, abs=1e-4)
    layers = [(rng.normal(0, 0.3, shape), rng.normal(size=shape[1])) for shape in ((WIDTH, 8), (8, 1))]
    hidden = source * WIDTH**0.5 @ layers[0][0] + layers[0][1]
    probabilities = expit(np.maximum(hidden, 0.2 * hidden) @ layers[1][0] + layers[1][1])
    expected = -(0.9 * np.log(probabilities) + 0.1 * np.log(1 - probabilities)).mean()
    assert jax.jit(adversarial.compute_discriminator_loss)(layers, source, 1.0) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    "overrides", [{"adversarial_weight": 0}, {"pair_weight": 0, "adversarial_weight": 1, "discriminator_steps": 2}]
)
def test_either_loss_alone_improves_a_perturbed_mapping(spaces, overrides):
    source, target = spaces
    *_, gold = create_rotated_spaces()
    rng = np.random.default_rng(2)
    perturbed = linear.solve_procrustes(source, target[gold]) + rng.normal(0, 0.2, (WIDTH, WIDTH)).astype(np.float32)
    config = AlignConfig(steps=400, batch=64, learning_rate=0.005, discriminator_width=32, **overrides)
    pairs = create_pairs(gold, WORD_COUNT)
    trained = adversarial.train_mapping(perturbed, source=source, target=target, pairs=pairs, config=config, rng=rng)
    assert (normalize_rows(source @ perturbed) * target[gold]).sum(1).mean() < 0.85
    assert (normalize_rows(source @ trained) * target[gold]).sum(1).mean() > 0.9


@pytest.mark.parametrize(("seed_count", "source_width"), [(300, WIDTH), (25, WIDTH), (0, WIDTH), (300, 40)])
def test_alignment_recovers_a_rotation(seed_count, source_width):
    source, target, gold = create_rotated_spaces(source_width=source_width)
    alignment = run_alignment(source, target, create_pairs(gold, seed_count))
    assert (alignment.neighbors == gold)[seed_count:].mean() > 0.98
    assert (alignment.mapped * linear.preprocess_vectors(target)[gold]).sum(1).mean() > 0.97
    assert json.loads(json.dumps(alignment.results))["supervised"] == bool(seed_count)


def test_source_maps_onto_a_wider_target():
    wide, narrow, gold = create_rotated_spaces(source_width=40)
    alignment = run_alignment(narrow, wide, create_pairs(gold, 100)[:, ::-1], CLOSED_FORM_CONFIG)
    assert alignment.mapped.shape == (WORD_COUNT, 40)
    assert (alignment.neighbors[gold] == np.arange(WORD_COUNT)).mean() > 0.98


def test_alignment_is_deterministic_and_no_worse_than_procrustes_on_noisy_spaces_and_seeds():
    source, target, gold = create_rotated_spaces(noise=1.2)
    seeds = create_pairs(gold, 300)
    seeds[::3, 1] = np.random.default_rng(3).integers(WORD_COUNT, size=100)
    unit_source, unit_target = map(linear.preprocess_vectors, (source, target))
    rotation, _ = orthogonal_procrustes(unit_source[:300], unit_target[seeds[:, 1]])
    baseline_accuracy = (compute_dense_csls(unit_source @ rotation, unit_target).argmax(1) == gold)[300:].mean()
    alignment = run_alignment(source, target, seeds)
    assert 0.1 < baseline_accuracy < 0.35
    assert (alignment.neighbors == gold)[300:].mean() >= baseline_accuracy - 0.02
    np.testing.assert_array_equal(alignment.mapped, run_alignment(source, target, seeds).mapped)


def test_chance_level_and_collapsed_mappings_are_rejected():
    source, target, gold = create_rotated_spaces()
    for vectors, seed_targets in [(source, gold[::-1]), (np.ones_like(source), gold)]:
        with pytest.raises(UserError, match=r"collapsed.*no better than chance"):
            run_alignment(vectors, target, create_pairs(seed_targets, 300), CLOSED_FORM_CONFIG)
    with pytest.raises(UserError, match=r"collapsed.*no two of 3"):
        run_alignment(source, np.random.default_rng(4).normal(size=target.shape), NO_SEEDS, AlignConfig(attempts=3))
    with pytest.raises(UserError, match=r"collapsed.*map to only"):
        run_alignment(source[np.arange(WORD_COUNT) % 20], target, create_pairs(gold, 20), CLOSED_FORM_CONFIG)


def test_diverged_training_is_not_selected_or_is_rejected():
    source, target, gold = create_rotated_spaces()
    seeds = create_pairs(gold, 300)
    overrides = {"learning_rate": 1e30, "steps": 5, "pair_loss": "cosine", "adversarial_weight": 0}
    assert run_alignment(source, target, seeds, AlignConfig(**overrides)).results["phase"] != "trained"
    with pytest.raises(UserError, match="collapsed"):
        run_alignment(source, target, seeds, AlignConfig(**overrides, select=False))


def test_precision_counts_a_word_once_for_any_of_its_translations():
    candidates = np.arange(40).reshape(4, 10)
    ranks = quality.compute_gold_ranks(candidates, np.array([[0, 7], [0, 0], [1, 14], [1, 39], [3, 0]]))
    assert ranks.tolist() == [1, 5, np.inf]
    assert list(quality.compute_precisions(ranks).values()) == [1 / 3, 2 / 3, 2 / 3, 3]
