"""The host side of decoding: lines in, translations out, in the same order."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Protocol

from ensemble_kd_jax.config.decoding import DecodeConfig, Precision
from ensemble_kd_jax.config.fields import get_hashed_values
from ensemble_kd_jax.data.normalization import normalize_text
from ensemble_kd_jax.data.sentences import has_candidate_boundary
from ensemble_kd_jax.decode import segmentation
from ensemble_kd_jax.decode.beam_search import BeamSearch
from ensemble_kd_jax.decode.hypothesis import Hypothesis, NBestLists, Source
from ensemble_kd_jax.errors import UserError
from ensemble_kd_jax.models.ensemble import Ensemble
from ensemble_kd_jax.runtime.backend import Backend
from ensemble_kd_jax.storage.files import compute_digest


class ExternalSearch(Protocol):
    """Another engine's search."""

    precision: Precision  # Never "auto".

    def __call__(self, sources: list[Source], on_progress: Callable[[int], None]) -> NBestLists: ...


class Translator:
    """Translates lines. Without `split_sentences`, only a line that is too long for the model is split."""

    def __init__(
        self,
        ensemble: Ensemble,
        decode_config: DecodeConfig,
        backend: Backend,
        nbest_size: int = 1,
        *,
        split_sentences: bool = False,
        search: ExternalSearch | None = None,
    ) -> None:
        if not 1 <= nbest_size <= decode_config.beam:
            raise UserError(
                f"An n-best list holds from 1 to the beam's {decode_config.beam} translations, not {nbest_size}."
            )
        search_type: Callable[..., Callable[..., NBestLists]] = BeamSearch
        if ensemble.order == "nat":
            from ensemble_kd_jax.decode.mask_predict import MaskPredictSearch  # It imports Flax.

            search_type = MaskPredictSearch
            # It chooses a length by the mean log-probability.
            decode_config = dataclasses.replace(decode_config, length_penalty=1.0)
        compute = backend.get_compute_config(decode_config.precision, for_search=True)
        self._search = search or search_type(ensemble, decode_config, compute, backend, nbest_size)
        self.ensemble = ensemble
        self.decode_config = decode_config
        self.precision = (search or compute).precision
        self.nbest_size = nbest_size
        self._splits_sentences = split_sentences
        self._language = ensemble.members[0].languages[0]

    @functools.cached_property
    def fingerprint(self) -> str:
        """A digest of the models and of every setting that determines a translation."""
        return self._compute_fingerprint(self.nbest_size)

    @functools.cached_property
    def joint_search_fingerprint(self) -> str:
        """The fingerprint of format-1 shards whose lists hold the ensemble's translation and then each member's."""
        return self._compute_fingerprint("members")

    def _compute_fingerprint(self, list_content: int | str) -> str:
        splitting = [{"split_sentences": self._language}] if self._splits_sentences else []
        return compute_digest(
            [self.ensemble.compute_fingerprint(), get_hashed_values(self.decode_config), list_content, *splitting]
        )

    def translate(self, lines: Sequence[str]) -> list[str]:
        return [hypotheses[0].text for hypotheses in self.generate_nbest(lines)]

    def generate_nbest(
        self, lines: Sequence[str], first_line_number: int = 1, on_progress: Callable[[int], None] = lambda _: None
    ) -> list[list[Hypothesis]]:
        """Return the n-best list of each line, best first.

        Args:
            lines: Validated lines, without line breaks.
            first_line_number: For error messages.
            on_progress: Called with about the number of finished lines, first just before any search starts.
                It may block, or raise.
        """
        line_sources = list(map(self._segment_line, lines, self.ensemble.vocabularies.source.encode(lines)))
        distinct = list(dict.fromkeys(source for sources in line_sources for source in sources))
        nbest_lists = (
            self._search(distinct, lambda done: on_progress(done * len(lines) // len(distinct))) if distinct else {}
        )
        results = []
        for line_number, sources in enumerate(line_sources, first_line_number):
            parts = [nbest_lists[source] for source in sources]
            if not all(parts):
                raise UserError(
                    f"The model gave NaN or infinite scores on line {line_number}; its weights are corrupt."
                )
            results.append(join_nbest_lists(parts, self.nbest_size, self.decode_config.length_penalty))
        return results

    def _segment_line(self, line: str, tokens: list[int]) -> list[Source]:
        """The sources to search for `line`, whose subwords are `tokens`. A blank line has none."""
        max_length = self.ensemble.max_length - 1
        if len(tokens) > max_length or (self._splits_sentences and has_candidate_boundary(normalize_text(line))):
            return segmentation.split_line(line, self.ensemble.vocabularies.source, self._language, max_length)
        return [tuple(tokens)] if tokens else []


def join_nbest_lists(parts: list[list[Hypothesis]], nbest_size: int, length_penalty: float) -> list[Hypothesis]:
    """A line's n-best list from those of its parts, sorted by score.

    The first hypothesis joins each part's best, for any `nbest_size`. Each of the others differs from it in one part.
    """
    if len(parts) <= 1:
        return parts[0] if parts else [Hypothesis("", 0.0, 1)]
    texts, log_probabilities, lengths = zip(*(part[0] for part in parts), strict=True)
    best = Hypothesis(segmentation.join_parts(texts), sum(log_probabilities), sum(lengths))
    alternatives = []
    for index, (replaced, *replacements) in enumerate(parts):
        for replacement in replacements:
            log_probability = best.log_probability + (replacement.log_probability - replaced.log_probability)
            alternative = Hypothesis(
                replacement.text, log_probability, best.length + replacement.length - replaced.length
            )
            # Length normalization can rank a line above `best` although its part ranks lower.
            if alternative.compute_score(length_penalty) <= best.compute_score(length_penalty):
                alternatives.append((index, alternative))
    alternatives.sort(key=lambda pair: -pair[1].compute_score(length_penalty))
    return [best] + [
        alternative._replace(text=segmentation.join_parts([*texts[:index], alternative.text, *texts[index + 1 :]]))
        for index, alternative in alternatives[: nbest_size - 1]
    ]
