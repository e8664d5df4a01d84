"""A frozen language model, and its states at another vocabulary's subwords."""

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from jax import Array

from ensemble_kd_jax.config.decoding import Precision
from ensemble_kd_jax.data.vocabulary import BOS_ID, EOS_ID, Vocabulary
from ensemble_kd_jax.nn.context import ForwardContext
from ensemble_kd_jax.nn.language_model import LanguageModelConfig
from ensemble_kd_jax.nn.ops import Weights, convert_weight
from ensemble_kd_jax.runtime.backend import Backend, replicate_lazily
from ensemble_kd_jax.runtime.compilation import JitFunction
from ensemble_kd_jax.runtime.tuning import ComputeConfig


class Tokens(NamedTuple):
    ids: list[int]  # With the model's BOS and EOS tokens.
    spans: list[tuple[int, int]]  # The character range of each of the other tokens.


@dataclass(frozen=True, eq=False)
class FrozenLanguageModel:
    network_config: LanguageModelConfig
    weights: Weights
    tokenize: Callable[[list[str]], list[Tokens]] | None = None  # None: it has the translation model's subwords.


class StateExtractor:
    """Runs a frozen language model on a backend's workers."""

    def __init__(self, model: FrozenLanguageModel, precision: Precision, backend: Backend) -> None:
        self._model = model
        self._backend = backend
        self._compute = backend.get_compute_config(precision)
        self._get_weights = replicate_lazily(
            {name: convert_weight(name, weight, self._compute.precision) for name, weight in model.weights.items()}
        )

    def compute_aligned_states(self, sentences: Sequence[list[int]], vocabulary: Vocabulary) -> list[np.ndarray]:
        """For each of `sentences`, a state for the BOS token, for each subword of `vocabulary` and for EOS."""
        if not self._model.tokenize:
            return self.compute_states([[BOS_ID, *ids, EOS_ID] for ids in sentences])
        texts, subword_spans = zip(*map(vocabulary.compute_spans, sentences), strict=True)
        tokenized = self._model.tokenize(list(texts))
        all_states = self.compute_states([tokens.ids for tokens in tokenized])
        subword_states = []
        for spans, tokens, states in zip(subword_spans, tokenized, all_states, strict=True):
            pooled = _compute_pooling(spans, tokens.spans) @ states[1:]
            parts = [states[:1], pooled, states[-1:]]
            subword_states.append(np.concatenate(parts))
        return subword_states

    def compute_states(self, sentences: Sequence[list[int]]) -> list[np.ndarray]:
        """The last layer's states. A sentence with more tokens than the model has positions is run in parts."""
        parts = list(
            itertools.chain(*(itertools.batched(ids, self._model.network_config.max_length) for ids in sentences))
        )
        row_length = max(64, 1 << (max(map(len, parts)) - 1).bit_length())
        rows: list[list[Sequence[int]]] = [[]]
        for part in parts:
            if sum(map(len, rows[-1])) + len(part) > row_length:
                rows.append([])
            rows[-1].append(part)
        shape = max(1, self._compute.tuning.language_model_batch_tokens // row_length), row_length
        jobs = [
            self._backend.submit(self._run_batch, batch_rows, shape) for batch_rows in itertools.batched(rows, shape[0])
        ]
        ends = np.cumsum([len(ids) for ids in sentences])
        return np.split(np.concatenate([job.result() for job in jobs]), ends[:-1])

    def _run_batch(self, device: Any, rows: Sequence[list[Sequence[int]]], shape: tuple[int, int]) -> np.ndarray:
        inputs = np.zeros((3, *shape), np.int32)  # Tokens, positions and segments.
        for index, row in enumerate(rows):
            columns = [
                (token, position, segment) for segment, ids in enumerate(row, 1) for position, token in enumerate(ids)
            ]
            inputs[:, index, : len(columns)] = np.transpose(columns)
        states = _compute_states(self._model.network_config, self._compute, self._get_weights(device), inputs)
        return np.asarray(states, np.float32)[inputs[2] > 0]


def _compute_pooling(subword_spans: np.ndarray, token_spans: list[tuple[int, int]]) -> np.ndarray:
    """Each subword's weights over the tokens and EOS: by their common characters, or else all on the next token."""
    starts, ends = np.array([*token_spans, (2**30, 2**30)]).T
    subword_starts, subword_ends = np.hsplit(subword_spans, 2)
    overlaps = np.minimum(subword_ends, ends) - np.maximum(subword_starts, starts)
    overlaps = np.maximum(0, overlaps).astype(np.float32)
    unmatched = np.flatnonzero(~overlaps.any(1))
    overlaps[unmatched, (ends > subword_spans[unmatched, :1]).argmax(1)] = 1
    pooling: np.ndarray = overlaps / overlaps.sum(1, keepdims=True)
    return pooling


@functools.partial(JitFunction, static_argnums=(0, 1))
def _compute_states(
    network_config: LanguageModelConfig, compute: ComputeConfig, weights: Weights, inputs: Array
) -> Array:
    tokens, positions, segments = inputs
    return network_config.bind_params(weights)(tokens, positions, segments, ForwardContext(compute))
