"""Learns a classifier for each kind of noise, and sets its threshold from the estimated amount of that noise."""

import functools
import itertools
import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import special

from ensemble_kd_jax.cleaning.corruption import CORRUPTIONS, Corruption
from ensemble_kd_jax.cleaning.features import FOLD_COUNT, FeatureModel, Features, assign_folds, select_terms
from ensemble_kd_jax.cleaning.thresholds import (
    CLEAN_CORPUS_POLICY,
    CLEAN_QUANTILE,
    NOISY_CORPUS_POLICY,
    Policy,
    Scores,
    choose_thresholds,
)
from ensemble_kd_jax.cleaning.tokens import Pair, TokenizedPairs, tokenize_pairs

MIN_PAIR_COUNT = 200  # Fewer pairs give no usable lexicon.
MAX_LINK_COUNT = 8_000_000  # Bounds the aligner's memory and time.
MAX_ALIGNED_LENGTH = 60  # In terms per side. Longer pairs cost many links, and say little about each.
CALIBRATION_PAIR_COUNT = 10_000
EXAMPLE_COUNT = 1_600  # Of each corruption.
MAX_ROUND_COUNT = 3
MIN_REFIT_FRACTION = 0.03  # The models are fitted again if a round drops this much more than the one before.
TRUSTED_FRACTION = 0.6  # Of the kept pairs of a noisy corpus, which serve as the clean examples.
NEWTON_ITERATIONS = 7
L2_PENALTY = 3.0


class _Detector(NamedTuple):
    corruption: Corruption
    weights: np.ndarray  # Of a logistic regression; the last is the bias.
    threshold: float


@dataclass(frozen=True)
class NoiseModel:
    feature_model: FeatureModel
    detectors: list[_Detector]

    @property
    def reasons(self) -> set[str]:
        return {detector.corruption.reason for detector in self.detectors}

    def find_noise(self, tokens: TokenizedPairs) -> dict[str, np.ndarray]:
        """Return, by reason, a mask of the pairs."""
        features = self.feature_model.describe_pairs(tokens, assign_folds(tokens))
        masks = {reason: np.zeros(len(tokens[0]), bool) for reason in self.reasons}
        select_features = functools.cache(functools.partial(_select_features, features))
        for corruption, weights, threshold in self.detectors:
            masks[corruption.reason] |= select_features(corruption.feature_groups) @ weights > threshold
        return masks


def fit_noise_model(pairs: Sequence[Pair]) -> NoiseModel | None:
    """Fit to distinct `pairs` in random order. Return None if they are too few, or if no detector is reliable.

    The first round presumes a clean corpus, and is the only one unless it finds noise. Each later round learns from
    the pairs that the round before kept. All rounds calibrate on the unfiltered pairs.
    """
    if len(pairs) < MIN_PAIR_COUNT:
        return None
    model = None
    calibration_tokens = tokenize_pairs(pairs[:CALIBRATION_PAIR_COUNT])
    kept_pairs = list(pairs)
    is_kept = np.ones(len(calibration_tokens[0]), bool)
    for round_number in range(1, MAX_ROUND_COUNT + 1):
        aligned_pairs = _select_aligned_pairs(kept_pairs)
        if len(aligned_pairs) < MIN_PAIR_COUNT:
            break
        feature_model = FeatureModel(tokenize_pairs(aligned_pairs))
        features = feature_model.describe_pairs(calibration_tokens, assign_folds(calibration_tokens))
        is_noisy = round_number > 1
        policy = NOISY_CORPUS_POLICY if is_noisy else CLEAN_CORPUS_POLICY
        is_trusted = _select_plausible_rows(features, is_kept) if is_noisy else is_kept
        origins = _group_by_fold(list(itertools.compress(pairs, is_kept)))
        detectors = _fit_detectors(feature_model, features, is_trusted, origins, policy)
        if not detectors:
            break
        model = NoiseModel(feature_model, detectors)
        previous_fraction = is_kept.mean()
        is_kept = _find_kept_pairs(model, pairs[:CALIBRATION_PAIR_COUNT])
        if round_number == MAX_ROUND_COUNT or previous_fraction - is_kept.mean() < MIN_REFIT_FRACTION:
            break
        kept_pairs = list(itertools.compress(pairs, _find_kept_pairs(model, pairs)))
    return model


def _select_plausible_rows(features: Features, is_kept: np.ndarray) -> np.ndarray:
    """Narrow `is_kept` to the rows whose worst plausibility rank is high. Noise of unforeseen kinds is rare in them."""
    worst_ranks = features.plausibility.argsort(0).argsort(0).min(1)
    return is_kept & (worst_ranks >= np.quantile(worst_ranks[is_kept], 1 - TRUSTED_FRACTION))


def _find_kept_pairs(model: NoiseModel, pairs: Sequence[Pair]) -> np.ndarray:
    masks = (model.find_noise(tokenize_pairs(chunk)).values() for chunk in itertools.batched(pairs, EXAMPLE_COUNT))
    return np.concatenate([~np.logical_or.reduce(list(chunk_masks)) for chunk_masks in masks])


def _select_aligned_pairs(pairs: Sequence[Pair]) -> list[Pair]:
    """Return the first pairs within MAX_ALIGNED_LENGTH that together have at most MAX_LINK_COUNT links."""
    selected: list[Pair] = []
    link_count = 0
    for chunk in itertools.batched(pairs, EXAMPLE_COUNT):
        source_lengths, target_lengths = (select_terms(side).lengths for side in tokenize_pairs(chunk))
        is_short = np.maximum(source_lengths, target_lengths) <= MAX_ALIGNED_LENGTH
        link_count += int((source_lengths * target_lengths)[is_short].sum())
        if link_count > MAX_LINK_COUNT:
            break
        selected += itertools.compress(chunk, is_short)
    return selected


def _group_by_fold(pairs: Sequence[Pair]) -> list[list[Pair]]:
    folds = assign_folds(tokenize_pairs(pairs))
    return [list(itertools.compress(pairs, folds == fold)) for fold in range(FOLD_COUNT)]


def _fit_detectors(
    feature_model: FeatureModel,
    features: Features,
    is_kept: np.ndarray,
    origins_by_fold: Sequence[Sequence[Pair]],
    policy: Policy,
) -> list[_Detector]:
    """Learn to tell corrupted `origins_by_fold` from the rows of `features` that `is_kept` selects."""
    weights = {}
    scores = []
    for corruption in CORRUPTIONS:
        examples, folds = _generate_examples(corruption, origins_by_fold)
        if len(examples) >= MIN_PAIR_COUNT / 2:
            example_features = feature_model.describe_pairs(tokenize_pairs(examples), folds)
            example_rows = _select_features(example_features, corruption.feature_groups)
            corpus_rows = _select_features(features, corruption.feature_groups)
            weights[corruption] = _fit_classifier(corpus_rows[is_kept][: 2 * EXAMPLE_COUNT], example_rows)
            scores.append(Scores(corpus_rows @ weights[corruption], example_rows @ weights[corruption]))
    thresholds = zip(weights, choose_thresholds(scores, policy), strict=True)
    return [_Detector(corruption, weights[corruption], value) for corruption, value in thresholds if value < np.inf]


def _generate_examples(
    corruption: Corruption, origins_by_fold: Sequence[Sequence[Pair]]
) -> tuple[list[Pair], np.ndarray]:
    """Return corrupted pairs and their folds. Each is made from pairs of one fold, so its models have seen none."""
    rng = random.Random(0)
    examples = []
    folds = []
    for fold, origins in enumerate(origins_by_fold):
        corrupted = (corruption.corrupt_pair(pair, rng.choices(origins, k=4), rng) for pair in origins)
        fold_examples = list(itertools.islice(filter(None, corrupted), EXAMPLE_COUNT // FOLD_COUNT))
        examples += fold_examples
        folds += [fold] * len(fold_examples)
    return examples, np.array(folds, np.int32)


def _fit_classifier(corpus_rows: np.ndarray, example_rows: np.ndarray) -> np.ndarray:
    """Fit twice, the second time without the corpus's noise, or else the classifier tells that from the examples."""
    weights = _fit_logistic_regression(corpus_rows, example_rows)
    is_clean = corpus_rows @ weights < np.quantile(example_rows @ weights, CLEAN_QUANTILE)
    return _fit_logistic_regression(corpus_rows[is_clean], example_rows)


def _select_features(features: Features, group_names: tuple[str, ...]) -> np.ndarray:
    groups = [getattr(features, name) for name in group_names]
    return np.hstack([*groups, np.ones((len(groups[0]), 1))])


def _fit_logistic_regression(negative_rows: np.ndarray, positive_rows: np.ndarray) -> np.ndarray:
    """Return the weights that minimize the L2-penalized log loss, by Newton's method."""
    rows = np.vstack([negative_rows, positive_rows])
    labels = np.repeat([0, 1], [len(negative_rows), len(positive_rows)])
    weights = np.zeros(rows.shape[1])
    for _ in range(NEWTON_ITERATIONS):
        probabilities = special.expit(rows @ weights)
        gradient = rows.T @ (probabilities - labels) + L2_PENALTY * weights
        hessian = (rows.T * (probabilities * (1 - probabilities))) @ rows + L2_PENALTY * np.eye(len(weights))
        weights -= np.linalg.solve(hessian, gradient)
    return weights
