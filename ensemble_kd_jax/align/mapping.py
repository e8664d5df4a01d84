"""Fits a linear mapping between two spaces of word vectors in phases, and selects the best phase's result."""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from jaxtyping import Float, Int

from ensemble_kd_jax.align import adversarial, csls, quality, unsupervised
from ensemble_kd_jax.align.linear import normalize_rows, preprocess_vectors, solve_procrustes, solve_reweighted
from ensemble_kd_jax.config.transfer import AlignConfig
from ensemble_kd_jax.errors import UserError

MIN_WORDS = 20
MIN_SEED_PAIRS = 20  # With fewer, the initial dictionary is unsupervised.
MIN_HELD_OUT_WORDS = 50
MAX_HELD_OUT_WORDS = 1000
CONVERGED_FRACTION = 0.995  # Refinement stops when this fraction of its pairs is unchanged.
CANDIDATE_COUNT = max(quality.PRECISION_RANKS)


@dataclass(frozen=True)
class Alignment:
    mapped: Float[np.ndarray, "source target_width"]  # Unit vectors in the space of `preprocess_vectors(target)`.
    candidates: Int[np.ndarray, "source 10"]  # The indices of the best targets by CSLS, best first.
    results: dict[str, Any]  # The selected phase and its scores, for the report.

    @property
    def neighbors(self) -> Int[np.ndarray, " source"]:
        return self.candidates[:, 0]


@dataclass(frozen=True)
class _Aligner:
    source: np.ndarray
    target: np.ndarray
    seed_pairs: np.ndarray
    config: AlignConfig
    seed: int

    def gather_vectors(self, pairs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        source_words, target_words = pairs.T
        return self.source[source_words], self.target[target_words]

    def map_frequent_words(self, mapping: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the mapped source vectors and the target vectors of the `config.words` most frequent words."""
        return normalize_rows(self.source[: self.config.words] @ mapping), self.target[: self.config.words]

    def run_phases(self) -> Iterator[tuple[str, np.ndarray]]:
        """Lazily yield each phase's name and mapping. Each phase starts from the result of the previous one."""
        config = self.config
        rng = np.random.default_rng(self.seed)
        pairs = self.seed_pairs
        if len(pairs) < MIN_SEED_PAIRS:
            pairs = unsupervised.induce_pairs(self.source, self.target, config, rng)
        mapping = solve_procrustes(*self.gather_vectors(pairs))
        yield "procrustes", mapping
        if config.refinements:
            mapping, pairs = self.refine_mapping(mapping, pairs)
            yield "refined", mapping
        if config.reweight:
            mapping = solve_reweighted(*self.gather_vectors(pairs))
            yield "reweighted", mapping
        if config.steps:
            mapping = adversarial.train_mapping(
                mapping, source=self.source, target=self.target, pairs=pairs, config=config, rng=rng
            )
            yield "trained", mapping

    def refine_mapping(self, mapping: np.ndarray, pairs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Alternate dictionary induction and Procrustes. Seed pairs take precedence over induced ones."""
        strides = (len(self.target), 1)  # They encode a pair as one integer.
        for _ in range(self.config.refinements):
            induced = csls.find_mutual_pairs(*self.map_frequent_words(mapping), self.config.neighbourhood)
            previous_pairs = pairs
            pairs = np.concatenate([self.seed_pairs, induced[~np.isin(induced[:, 0], self.seed_pairs[:, 0])]])
            mapping = solve_procrustes(*self.gather_vectors(pairs))
            if np.isin(pairs @ strides, previous_pairs @ strides).mean() >= CONVERGED_FRACTION:
                break
        return mapping, pairs

    def compute_gold_ranks(self, mapping: np.ndarray, gold_pairs: np.ndarray) -> np.ndarray:
        """Rank the gold translations among the frequent words and the words of `gold_pairs`."""
        source_indices, target_indices = (
            np.union1d(np.arange(min(len(space), self.config.words)), gold_indices)
            for space, gold_indices in zip((self.source, self.target), gold_pairs.T, strict=True)
        )
        mapped = normalize_rows(self.source[source_indices] @ mapping)
        ranking = csls.rank_targets(mapped, self.target[target_indices], self.config.neighbourhood, CANDIDATE_COUNT)
        gold_sources, gold_targets = gold_pairs.T
        local_pairs = np.stack([np.searchsorted(source_indices, gold_sources), gold_targets], 1)
        return quality.compute_gold_ranks(target_indices[ranking], local_pairs)


def align_spaces(
    source: np.ndarray, target: np.ndarray, seeds: Int[np.ndarray, "pairs 2"], config: AlignConfig, seed: int
) -> Alignment:
    """Map `source` onto `target`.

    Args:
        source: Raw vectors [source words, source width], most frequent word first.
        target: Raw vectors [target words, target width], most frequent word first.
        seeds: The (source, target) indices of known translations. It may be empty.
        config: The phases to run, and their hyperparameters.
        seed: The random seed.
    """
    if min(len(source), len(target)) < MIN_WORDS:
        raise UserError(f"A mapping needs {MIN_WORDS} vectors on each side, not {len(source):,} and {len(target):,}.")
    if not (np.isfinite(source).all() and np.isfinite(target).all()):
        raise UserError("The vectors to be mapped contain NaN or infinity.")
    seeds = np.unique(np.asarray(seeds, int).reshape(-1, 2), axis=0)
    aligner = _Aligner(
        source=preprocess_vectors(source), target=preprocess_vectors(target), seed_pairs=seeds, config=config, seed=seed
    )
    is_supervised = len(seeds) >= MIN_SEED_PAIRS
    if is_supervised:
        quality.validate_seeds(*aligner.gather_vectors(seeds))
    mapping, selection = _select_mapping(aligner)
    mapped = normalize_rows(aligner.source @ mapping)
    candidates = csls.rank_targets(mapped, aligner.target, config.neighbourhood, CANDIDATE_COUNT)
    distinct_count = quality.validate_spread(mapped, candidates[:, 0], len(target))
    results = {"seed_pairs": len(seeds), "supervised": is_supervised, **selection}
    return Alignment(mapped, candidates, results | {"distinct_neighbours": distinct_count})


def _select_mapping(aligner: _Aligner) -> tuple[np.ndarray, dict[str, Any]]:
    """Return the best phase's mapping and the scores: on held-out seeds if there are enough, otherwise mean CSLS."""
    if not aligner.config.select:
        *_, (phase, mapping) = aligner.run_phases()
        return mapping, {"phase": phase}
    seed_pairs = aligner.seed_pairs
    seed_words = np.random.default_rng(aligner.seed).permutation(np.unique(seed_pairs[:, 0]))
    held_out_words = seed_words[: min(len(seed_words) // 5, MAX_HELD_OUT_WORDS)]
    if len(held_out_words) < MIN_HELD_OUT_WORDS:
        mappings = dict(aligner.run_phases())
        scores = {
            phase: csls.compute_mean_best_score(*aligner.map_frequent_words(mapping), aligner.config.neighbourhood)
            for phase, mapping in mappings.items()
        }
        best_phase = max(scores, key=scores.__getitem__)
        return mappings[best_phase], {"phase": best_phase, "criterion": "mean CSLS", "scores": scores}
    is_held_out = np.isin(seed_pairs[:, 0], held_out_words)
    trial_phases = dataclasses.replace(aligner, seed_pairs=seed_pairs[~is_held_out]).run_phases()
    ranks = {phase: aligner.compute_gold_ranks(mapping, seed_pairs[is_held_out]) for phase, mapping in trial_phases}
    scores = {phase: float((1 / phase_ranks).mean()) for phase, phase_ranks in ranks.items()}
    best_phase = max(scores, key=scores.__getitem__)
    selection = {
        "phase": best_phase,
        "criterion": "held-out reciprocal rank",
        "scores": scores,
        "held_out": quality.compute_precisions(ranks[best_phase]),
    }
    return next(mapping for phase, mapping in aligner.run_phases() if phase == best_phase), selection
