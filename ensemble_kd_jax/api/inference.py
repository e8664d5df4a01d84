"""Models to translate with, score with and export."""

import functools
import itertools
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple, overload

from ensemble_kd_jax.api.translation_job import TranslationJob
from ensemble_kd_jax.config.decoding import DecodeConfig, Precision
from ensemble_kd_jax.config.loading import build_config
from ensemble_kd_jax.data import text
from ensemble_kd_jax.decode.scoring import Scorer
from ensemble_kd_jax.decode.shards import add_offsets, remove_shards, translate_in_shards
from ensemble_kd_jax.decode.translator import Translator
from ensemble_kd_jax.errors import UserError
from ensemble_kd_jax.evaluation.degeneracy import find_looping_lines
from ensemble_kd_jax.models import loading
from ensemble_kd_jax.models.ensemble import Ensemble
from ensemble_kd_jax.runtime import progress
from ensemble_kd_jax.runtime.backend import get_backend
from ensemble_kd_jax.storage.directories import create_directory_atomically, require_new_directory

PathLike = str | os.PathLike[str]
MAX_LOGGED_LOOPS = 100  # Line numbers for each shard.


class Translation(NamedTuple):
    """An entry of an n-best list."""

    text: str
    score: float  # Its log-probability / length ** length_penalty.


class Model:
    """A model or an ensemble. `load` creates one; reuse it, as it caches the weights on the devices."""

    def __init__(
        self, ensemble: Ensemble, decode_defaults: Mapping[str, Any] | None = None, origin: PathLike | None = None
    ) -> None:
        self._ensemble = ensemble
        self._origin = origin  # The directory that it was loaded from.
        self._decode_defaults = dict(decode_defaults or {})
        self._get_translator = functools.lru_cache(2)(
            lambda config, nbest_size, **options: Translator(ensemble, config, get_backend(), nbest_size, **options)
        )
        self._get_scorer = functools.lru_cache(1)(lambda precision: Scorer(ensemble, precision, get_backend()))

    @property
    def languages(self) -> tuple[str, str]:
        """The source and target language codes."""
        return self._ensemble.members[0].languages

    def __repr__(self) -> str:
        members = self._ensemble.members
        weight_count = sum(weight.size for member in members for weight in member.weights.values())
        kind = f"ensemble of {len(members)}" if len(members) > 1 else "model"
        return f"<{'-'.join(self.languages)} {self._ensemble.order.upper()} {kind}, {weight_count:,} weights>"

    @overload
    def translate(self, lines: str, *, split_sentences: bool = True, **decode_options: Any) -> str: ...
    @overload
    def translate(self, lines: Iterable[str], *, split_sentences: bool = True, **decode_options: Any) -> list[str]: ...
    def translate(
        self, lines: str | Iterable[str], *, split_sentences: bool = True, **decode_options: Any
    ) -> str | list[str]:
        """Translate each string. `decode_options` are the `decode` keys, such as beam=4 or precision="float32".

        With split_sentences=False, a string is translated as one sentence unless it is too long for the model.
        """
        nbest_lists = self.nbest(lines, 1, split_sentences=split_sentences, **decode_options)
        texts = [translations[0].text for translations in nbest_lists]
        return texts[0] if isinstance(lines, str) else texts

    def nbest(
        self, lines: Iterable[str], count: int, *, split_sentences: bool = True, **decode_options: Any
    ) -> list[list[Translation]]:
        """Return up to `count` translations for each string, best first. `beam` must be at least `count`."""
        decode_config = build_config(DecodeConfig, self._decode_defaults | decode_options)
        sources = text.validate_lines(lines, "The text")
        with progress.track_task("translate", len(sources), hidden=len(sources) < 1000) as update_progress:
            shards = self._translate_chunks(
                itertools.batched(sources, decode_config.shard_lines),
                count,
                decode_config,
                split_sentences=split_sentences,
                on_progress=lambda done_count: update_progress(done_count, ""),
            )
            return [translations for shard in shards for translations in shard]

    def run_job(
        self, job: TranslationJob, nbest_size: int | None, decode_options: Mapping[str, Any], *, split_sentences: bool
    ) -> None:
        """Internal: translate the input of `job` into its output, as lines or, with `nbest_size`, as n-best rows."""
        pending_chunks: deque[Sequence[str]] = deque()

        def record_chunk(chunk: Sequence[str]) -> Sequence[str]:
            pending_chunks.append(chunk)
            return chunk

        # This validates the options before the output is opened. Nothing is translated until the iteration starts.
        shards = self._translate_chunks(
            map(record_chunk, job.chunks),
            1 if nbest_size is None else nbest_size,
            build_config(DecodeConfig, self._decode_defaults | dict(decode_options)),
            split_sentences=split_sentences,
            on_progress=lambda done_count: update_progress(done_count, ""),
            shard_directory=job.shard_directory,
            read_ahead=0 if job.line_count is None else 1,
        )
        written_count = 0
        with (
            job.open_output() as output,
            progress.track_task("translate", job.line_count, hidden=output.isatty()) as update_progress,
        ):
            for shard in shards:
                rows = (
                    f"{line_number}\t{translation.score:.4f}\t{translation.text}" if nbest_size else translation.text
                    for line_number, translations in enumerate(shard, written_count + 1)
                    for translation in translations
                )
                output.write(text.encode_lines(rows))
                output.flush()
                _log_loops(
                    pending_chunks.popleft(), [translations[0].text for translations in shard], written_count + 1
                )
                written_count += len(shard)
        if job.shard_directory:
            remove_shards(job.shard_directory)

    def _translate_chunks(
        self,
        chunks: Iterable[Sequence[str]],
        nbest_size: int,
        decode_config: DecodeConfig,
        *,
        split_sentences: bool,
        on_progress: Callable[[int], None],
        shard_directory: Path | None = None,
        read_ahead: int = 1,
    ) -> Iterator[list[list[Translation]]]:
        """Iterate over each chunk's n-best lists. The last three arguments are those of `translate_in_shards`."""
        translator = self._get_translator(decode_config, nbest_size, split_sentences=split_sentences)
        penalty = translator.decode_config.length_penalty
        shards = translate_in_shards(
            translator, add_offsets(chunks), shard_directory, on_progress, read_ahead=read_ahead
        )
        return (
            [[Translation(item.text, item.compute_score(penalty)) for item in hypotheses] for hypotheses in shard]
            for shard in shards
        )

    def score(
        self, sources: Iterable[str], targets: Iterable[str], length_penalty: float = 0, precision: Precision = "auto"
    ) -> list[float]:
        """Return each target's log-probability, EOS token included, divided by its length ** `length_penalty`."""
        decode_config = build_config(DecodeConfig, {"length_penalty": length_penalty, "precision": precision})
        pairs = text.validate_rows({"sources": sources, "targets": targets})
        return self._get_scorer(decode_config.precision).score_pairs(pairs, decode_config)

    def score_files(
        self, source_path: Path, target_path: Path, encoding: str, decode_config: DecodeConfig
    ) -> list[float]:
        """Internal: `score` for line-aligned files, which are read in chunks."""
        pairs = text.read_parallel((source_path, target_path), encoding)
        return self._get_scorer(decode_config.precision).score_pairs(pairs, decode_config)

    def export(
        self,
        folder: PathLike,
        format: Literal["ctranslate2", "huggingface"] = "ctranslate2",
        *,
        quantization: Literal["int8"] | None = None,
        source: PathLike | Iterable[str] | None = None,
        references: PathLike | Iterable[str] | None = None,
        encoding: str = "utf-8",
    ) -> dict[str, Any] | None:
        """Write the new directory `folder` in another engine's format. This must be a single left-to-right model.

        Args:
            folder: A new or empty directory.
            format: The engine.
            quantization: The type of the stored matrices, by default float32. Only CTranslate2 has it.
            source: A path or a list of strings to measure both models on. The default is the test set, or else the
                validation set, of the work directory that was loaded.
            references: The translations of `source`.
            encoding: The encoding of the files, as in --encoding.

        Returns:
            With `quantization` or `source`: the number of `lines`, and for `original` and `exported` their `bytes`
            and, if there are lines, `precision`, `bleu`, `chrf` and `tokens_per_second`. Otherwise None.
        """
        from ensemble_kd_jax.api.export import export_model

        return export_model(
            self._ensemble,
            folder,
            format,
            quantization=quantization,
            source=source,
            references=references,
            encoding=encoding,
            decode_config=build_config(DecodeConfig, self._decode_defaults),
            origin=self._origin,
        )


def _log_loops(sources: Sequence[str], translations: Sequence[str], first_line_number: int) -> None:
    if indices := find_looping_lines(sources, translations):
        numbers = ", ".join(str(first_line_number + index) for index in indices[:MAX_LOGGED_LOOPS])
        rest = f" and {len(indices) - MAX_LOGGED_LOOPS:,} more" if len(indices) > MAX_LOGGED_LOOPS else ""
        noun = "lines" if len(indices) > 1 else "line"
        progress.logger.warning(f"The translation loops (repeats itself) on {noun} {numbers}{rest}.")


def load(*directories: PathLike, weights: Sequence[float] | None = None) -> Model:
    """Load a model directory, or a work directory's final model with that run's `decode` keys as defaults.

    Several directories make an ensemble, whose mixture `weights` are equal by default.
    """
    if not directories or not all(isinstance(directory, str | os.PathLike) for directory in directories):
        raise UserError("load takes a directory, or several as in load(first, second).")
    ensemble = loading.load_ensemble(directories, weights)
    return Model(ensemble, loading.read_decode_options(directories[0]), directories[0])


def import_model(
    name: PathLike, output: PathLike, *, source: str | None = None, target: str | None = None, code: str | None = None
) -> Model:
    """Convert a Hugging Face Marian model, given by hub name or directory, into the model directory `output`.

    `source` and `target` are language codes, by default the model's. For a model with several target languages,
    `code` is prepended to each line, as in cmn_Hans for >>cmn_Hans<<.
    """
    from ensemble_kd_jax.interop import marian_import

    require_new_directory(output)
    model = marian_import.read_model(os.fspath(name), source, target, code)
    with create_directory_atomically(output) as temporary_directory:
        model.save(temporary_directory)
    return load(Path(output))
