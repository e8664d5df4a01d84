"""The next-subword distribution of a model or an ensemble (Eq. 3), and the selection of candidates from it.

The vocabulary is handled in blocks of BLOCK_SIZE: the top K candidates lie in the K blocks with the highest maxima,
so only those blocks are read a second time.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Bool, Float, Int

from ensemble_kd_jax.data.vocabulary import EOS_ID
from ensemble_kd_jax.models.ensemble import StackedModels
from ensemble_kd_jax.nn.ops import compute_shifted_exp
from ensemble_kd_jax.runtime.kernels import apply_optimization_barrier
from ensemble_kd_jax.runtime.tuning import ComputeConfig

BLOCK_SIZE = 64
NEG_INF = -1e30  # The score of a hypothesis that does not exist or is not allowed.


def split_blocks(x: Any, padding_value: float = NEG_INF, array_module: Any = jnp) -> Any:
    padding = [(0, 0)] * (x.ndim - 1) + [(0, -x.shape[-1] % BLOCK_SIZE)]
    return array_module.pad(x, padding, constant_values=padding_value).reshape(*x.shape[:-1], -1, BLOCK_SIZE)


@dataclass(frozen=True)
class Distribution:
    """A subword's log-probability is `to_logits(value) - log_normalizers`.

    `values` are logits, which spares an accelerator from writing a second array of their size, or unnormalized
    probabilities, which an ensemble needs and which on a CPU take the memory of the logits.
    """

    values: Float[Array, "rows vocabulary"]
    block_maxima: Float[Array, "rows blocks"]
    log_normalizers: Float[Array, " rows"]
    holds_logits: bool

    def to_logits(self, values: Array) -> Array:
        """Convert some of the `values`. A probability's logarithm is at least -85, the limit of float32."""
        if self.holds_logits:
            return values.astype(jnp.float32)
        return jnp.where(values < 0, NEG_INF, jnp.log(jnp.maximum(values, 0) + 1e-37))


def predict_distribution(
    groups: Sequence[StackedModels], hidden: Sequence[Float[Array, "members rows model_dim"]], compute: ComputeConfig
) -> Distribution:
    """The weighted mean of the members' probabilities, from each of the `groups`' last `hidden` states."""
    terms = []
    for group, states in zip(groups, hidden, strict=True):
        logits = group.compute_logits(states, compute)
        # Without the barrier, the maximum of these would become a second pass over the logits.
        block_maxima = apply_optimization_barrier(split_blocks(logits).max(-1))
        maxima = block_maxima.max(-1)
        unnormalized = compute_shifted_exp(logits, maxima, compute)
        totals = unnormalized.sum(-1)
        if len(groups) == len(group) == 1:
            if compute.tuning.selects_from_logits:
                return Distribution(logits[0], block_maxima[0], maxima[0] + jnp.log(totals[0]), holds_logits=True)
            block_maxima = compute_shifted_exp(block_maxima, maxima, compute)
            return Distribution(unnormalized[0], block_maxima[0], jnp.log(totals[0]), holds_logits=False)
        scales = group.mixture_weights[:, None] / totals
        terms += [unnormalized[member] * scales[member, :, None] for member in range(len(group))]
    mean = functools.reduce(jnp.add, terms)
    return Distribution(mean, split_blocks(mean).max(-1), jnp.zeros(len(mean)), holds_logits=False)


class TokenConstraints(NamedTuple):
    is_banned: Bool[Array, "blocks block_size"]  # The subword may not occur inside a translation.
    is_blank: Bool[Array, "blocks block_size"]  # The subword is only whitespace.
    blocks_with_bans: Int[Array, " count"]

    @classmethod
    def from_masks(cls, is_banned: np.ndarray, is_blank: np.ndarray) -> "TokenConstraints":
        banned_blocks, blank_blocks = (split_blocks(mask, 1, np) for mask in (is_banned, is_blank))
        blocks_with_bans: Any = np.flatnonzero(banned_blocks.any(-1)).astype(np.int32)
        return cls(banned_blocks, blank_blocks, blocks_with_bans)


class Candidates(NamedTuple):
    """The best continuations of each sentence, and each beam's score if it ended here."""

    scores: Float[Array, "slots beam"]
    parents: Int[Array, "slots beam"]
    tokens: Int[Array, "slots beam"]
    eos_scores: Float[Array, "slots beam"]


def select_top_candidates(
    distribution: Distribution,
    scores: Float[Array, "slots beam"],
    needs_text: Bool[Array, "slots beam"],
    constraints: TokenConstraints,
) -> Candidates:
    """Select each slot's top K of its K x V continuations. The rows of `distribution` are the flattened beams.

    Constraints apply after the softmax, so a hypothesis's score is the model's own. A beam that `needs_text` takes
    no blank subword.
    """
    slot_count, beam_size = scores.shape
    slots = jnp.arange(slot_count)[:, None]
    blocks = split_blocks(distribution.values)
    is_banned, is_blank, with_bans = constraints
    allowed_maxima = jnp.where(is_banned[with_bans], NEG_INF, blocks[:, with_bans]).max(-1)
    block_maxima = distribution.to_logits(distribution.block_maxima.at[:, with_bans].set(allowed_maxima))
    offsets = scores - distribution.log_normalizers.reshape(scores.shape)
    block_scores = block_maxima.reshape(slot_count, beam_size, -1) + offsets[..., None]
    parents, block_indices = jnp.divmod(lax.top_k(block_scores.reshape(slot_count, -1), beam_size)[1], len(is_banned))

    token_scores = distribution.to_logits(blocks[slots * beam_size + parents, block_indices])
    is_excluded = is_banned[block_indices] | (needs_text[slots, parents][..., None] & is_blank[block_indices])
    token_scores = jnp.where(is_excluded, NEG_INF, token_scores + offsets[slots, parents][..., None])
    best_scores, best_indices = lax.top_k(token_scores.reshape(slot_count, -1), beam_size)
    ranks, columns = jnp.divmod(best_indices, BLOCK_SIZE)
    tokens = jnp.minimum(block_indices[slots, ranks] * BLOCK_SIZE + columns, distribution.values.shape[-1] - 1)
    eos_scores = distribution.to_logits(distribution.values[:, EOS_ID]).reshape(scores.shape) + offsets
    return Candidates(jnp.maximum(best_scores, NEG_INF), parents[slots, ranks], tokens, eos_scores)


def rank_finished_hypotheses(
    eos_scores: Float[Array, "slots beam"], continuation_scores: Float[Array, "slots beam"]
) -> tuple[Bool[Array, "slots beam"], Int[Array, "slots beam"]]:
    """Return which beams end, and their ranks among the endings.

    A beam ends if its EOS token is in the top K of all candidates, as in fairseq and CTranslate2.
    """
    beam_size = eos_scores.shape[-1]
    score = eos_scores[..., None]
    other = eos_scores[..., None, :]
    eos_ranks = ((other > score) | ((other == score) & jnp.tri(beam_size, k=-1, dtype=bool))).sum(-1)
    ranks = eos_ranks + (continuation_scores[..., None, :] > score).sum(-1)
    return (ranks < beam_size) & (eos_scores > NEG_INF / 2), eos_ranks
