"""Loads a model with transformers, and translates lines in length-sorted batches."""

import contextlib
import functools
import math
import re
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers

from ensemble_kd_jax.config.decoding import DecodeConfig
from ensemble_kd_jax.data.normalization import normalize_text
from ensemble_kd_jax.decode import segmentation
from ensemble_kd_jax.decode.hypothesis import Hypothesis, Source
from ensemble_kd_jax.errors import UserError
from ensemble_kd_jax.pretrained import prompts
from ensemble_kd_jax.pretrained.files import summarize_error
from ensemble_kd_jax.pretrained.search import SearchOptions, TokenHypothesis, search_batch
from ensemble_kd_jax.runtime.progress import logger

MAX_SOURCE_TOKENS = 256  # Models that were trained on sentences omit parts of a longer source.
MAX_CPU_THREADS = 8  # Concurrent batches. More would contend for the GIL, so further cores join these.
CPU_BATCH_ROWS = 800
GPU_BATCH_ROWS = 2048
CPU_CACHE_BYTES = 4 << 30  # For the attention caches of all concurrent batches.


class _Part(NamedTuple):
    """A line, or a part of a long line."""

    tokens: Source
    max_output_length: int


class TextCodec:
    """A model's config and tokenizer, set up for one language pair."""

    def __init__(self, directory: Path, languages: tuple[str, str], prompt: str = "", prefix: str = "") -> None:
        with _report_loading_error():
            self.config = transformers.AutoConfig.from_pretrained(directory, trust_remote_code=False)
            tokenizer: Any = transformers.AutoTokenizer.from_pretrained(directory, trust_remote_code=False)
        self.tokenizer = tokenizer
        token_ids = tokenizer.get_vocab() | getattr(tokenizer, "lang_token_to_id", {})  # The latter is M2M100's.
        if len(token_ids) <= len(tokenizer.all_special_tokens) + 2:
            raise UserError("has no tokenizer files. Save the tokenizer in its directory.")
        description = prompts.ModelDescription(
            self.config.to_dict(),
            type(tokenizer).__name__,
            token_ids,
            bool(tokenizer.chat_template),
            (getattr(tokenizer, "source_lang", None), getattr(tokenizer, "target_lang", None)),
        )
        self.input_format = prompts.build_input_format(description, languages, prompt, prefix)
        self.generate_arguments = {}
        if self.input_format.source_code:
            tokenizer.src_lang = self.input_format.source_code
            self.generate_arguments[self.input_format.target_argument] = token_ids[self.input_format.target_token]
        self._is_chat = description.has_chat_template and not self.config.is_encoder_decoder
        special_tokens = {*tokenizer.all_special_tokens, *tokenizer.get_added_vocab()}
        markup = [re.escape(token) for token in special_tokens if token[0] in "<[" and len(token) > 2]
        self._special_token = re.compile("|".join(markup) or "(?!)")
        self._language = languages[0]
        self._max_positions = getattr(self.config.get_text_config(), "max_position_embeddings", None) or math.inf
        self._prompt_length = len(self.encode_text(""))
        free_positions = self._max_positions - self._prompt_length
        # The output needs twice as many positions as the source. A decoder-only model holds both in one sequence.
        self._max_source_length = min(MAX_SOURCE_TOKENS, free_positions / (2 if self.config.is_encoder_decoder else 3))
        if self._max_source_length < 8:
            raise UserError(f"has {self._max_positions} positions, and its prompt takes {self._prompt_length}.")

    def encode_text(self, text: str) -> Source:
        # A space keeps a literal </s> or <|im_end|> from ending the model's input.
        text = self._special_token.sub(lambda match: f"{match[0][0]} {match[0][1:]}", text)
        text = self.input_format.format_text(text)
        if self._is_chat:
            messages = [{"role": "user", "content": text}]
            text = self.tokenizer.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=True, enable_thinking=False
            )
        return tuple(self.tokenizer.encode(text, add_special_tokens=not self._is_chat))

    def encode_line(self, line: str, decode_config: DecodeConfig) -> list[_Part]:
        """Return one part, or several if `line` is too long for the model. A blank line has none."""
        encode_text = functools.cache(self.encode_text)

        def is_short_enough(text: str) -> bool:
            return len(encode_text(text.strip())) - self._prompt_length <= self._max_source_length

        texts = [line] if normalize_text(line) else []
        if not is_short_enough(line):
            text = normalize_text(line, keep_no_break_spaces=True)
            texts = segmentation.split_text(text, self._language, is_short_enough)
        parts = []
        for text in filter(None, map(str.strip, texts)):
            tokens = encode_text(text)
            free_positions = self._max_positions - (2 if self.config.is_encoder_decoder else len(tokens) + 1)
            # The limit counts bytes, since a tokenizer may need ten times as many tokens for the target's script.
            parts.append(
                _Part(tokens, int(min(decode_config.get_max_output_length(len(text.encode())), free_positions)))
            )
        return parts

    def decode_hypothesis(self, hypothesis: TokenHypothesis) -> Hypothesis:
        start = 1 if "forced_bos_token_id" in self.generate_arguments else 0
        text = self.tokenizer.decode(hypothesis.tokens[start:-1], skip_special_tokens=True)
        text = text.rpartition("</think>")[2] if self._is_chat else text
        return Hypothesis(
            re.sub(r"\s*[\n\r]\s*", " ", text).strip(), hypothesis.log_probability, len(hypothesis.tokens)
        )


class Generator:
    """Translates with the model in `directory`, on the GPU with the most free memory or else on `core_count` cores."""

    def __init__(self, directory: Path, codec: TextCodec, precision: str, core_count: int) -> None:
        self._codec = codec
        self._core_count = core_count
        self.model = _load_model(directory, codec, precision)
        self.precision = str(self.model.dtype).removeprefix("torch.")

    def translate_lines(
        self, lines: Sequence[str], decode_config: DecodeConfig, on_progress: Callable[[int], None] = lambda _: None
    ) -> list[list[list[Hypothesis]]]:
        """Return the n-best lists of each line's parts. A list is empty if no hypothesis ended within its limit."""
        line_parts = [self._codec.encode_line(line, decode_config) for line in lines]
        distinct_parts = sorted({part for parts in line_parts for part in parts}, key=_get_sort_key)
        # A thread for each batch is faster than the same threads sharing each matrix multiplication.
        thread_count = 1 if self.model.device.type != "cpu" else min(self._core_count, MAX_CPU_THREADS)
        torch.set_num_threads(self._core_count // thread_count)
        batches = list(self._split_batches(distinct_parts, decode_config.beam, thread_count))
        options = SearchOptions(decode_config.beam, decode_config.length_penalty)
        search_parts = functools.partial(self._search_parts, options)
        nbest_lists = {}
        with ThreadPoolExecutor(thread_count) as pool:
            for batch, results in zip(batches, pool.map(search_parts, batches), strict=True):
                for part, hypotheses in zip(batch, results, strict=True):
                    nbest_lists[part] = list(map(self._codec.decode_hypothesis, hypotheses))
                on_progress(len(lines) * len(nbest_lists) // len(distinct_parts))
        return [[nbest_lists[part] for part in parts] for parts in line_parts]

    def _split_batches(self, parts: list[_Part], beam_size: int, thread_count: int) -> Iterator[list[_Part]]:
        """Split `parts`, which are sorted longest first, into batches whose attention caches fit in memory."""
        if self.model.device.type == "cpu":
            max_rows = CPU_BATCH_ROWS
            cache_bytes = CPU_CACHE_BYTES // thread_count
        else:
            max_rows = GPU_BATCH_ROWS
            torch.cuda.empty_cache()
            cache_bytes = torch.cuda.mem_get_info(self.model.device)[0] // 2
        config = self.model.config.get_text_config(decoder=True)
        token_bytes = 2 * config.num_hidden_layers * config.hidden_size * self.model.dtype.itemsize
        round_count = math.ceil(len(parts) * beam_size / max_rows / thread_count)
        start = 0
        while start < len(parts):
            # Keys and values of the source and of an output twice as long, and two float32 copies of the logits.
            row_bytes = 3 * len(parts[start].tokens) * token_bytes + 8 * config.vocab_size
            even_size = math.ceil(len(parts) / (round_count * thread_count))
            size = max(1, min(even_size, cache_bytes // (row_bytes * beam_size)))
            yield parts[start : start + size]
            start += size

    def _search_parts(self, options: SearchOptions, parts: list[_Part]) -> list[list[TokenHypothesis]]:
        """Search `parts` as one batch, or in halves if it does not fit in the device's memory."""
        sources, max_lengths = zip(*parts, strict=True)
        try:
            return search_batch(self.model, sources, max_lengths, options, self._codec.generate_arguments)
        except FloatingPointError as error:
            raise UserError(
                f"gave NaN scores in {self.precision}. Check its weights, or set decode.precision=float32."
            ) from error
        except torch.OutOfMemoryError as error:
            if len(parts) == 1:
                raise UserError("ran out of GPU memory on one line. Lower decode.beam or decode.precision.") from error
        middle = len(parts) // 2
        return self._search_parts(options, parts[:middle]) + self._search_parts(options, parts[middle:])


def _get_sort_key(part: _Part) -> tuple[int, _Part]:
    return -len(part.tokens), part


def _load_model(directory: Path, codec: TextCodec, precision: str) -> Any:
    if torch.cuda.is_available():
        try:
            index = max(range(torch.cuda.device_count()), key=lambda index: torch.cuda.mem_get_info(index)[0])
            return _read_weights(directory, codec, precision, "auto").to(f"cuda:{index}")
        except (torch.OutOfMemoryError, torch.AcceleratorError) as error:
            logger.info(
                f"The pretrained teacher runs on the CPU, as the GPU cannot load it: {summarize_error(error)} "
                "If this process has used JAX before, start it with XLA_PYTHON_CLIENT_PREALLOCATE=false."
            )
    return _read_weights(directory, codec, precision, "float32")


def _read_weights(directory: Path, codec: TextCodec, precision: str, default_dtype: str) -> Any:
    is_encoder_decoder = codec.config.is_encoder_decoder
    model_class = transformers.AutoModelForSeq2SeqLM if is_encoder_decoder else transformers.AutoModelForCausalLM
    with _report_loading_error():
        model, loading_info = model_class.from_pretrained(
            directory,
            dtype=precision if precision in ("float32", "bfloat16") else default_dtype,
            trust_remote_code=False,
            attn_implementation=None,  # A config could name a kernel to download.
            output_loading_info=True,
        )
    if missing_names := sorted(loading_info["missing_keys"]):
        raise UserError(f"lacks {len(missing_names)} weights of a {type(model).__name__}, such as {missing_names[0]}.")
    generation_config = model.generation_config
    if generation_config.eos_token_id is None:
        generation_config.eos_token_id = codec.tokenizer.eos_token_id
    # The processors of these settings keep a row for each sentence of the initial batch.
    generation_config.encoder_no_repeat_ngram_size = None
    generation_config.encoder_repetition_penalty = None
    return model


@contextlib.contextmanager
def _report_loading_error() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # transformers and its file readers raise many types.
        if "trust_remote_code" in str(error):
            raise UserError(
                "needs its own Python code, which is never run. Translate with it separately, "
                "and give the output in teachers.files or teachers.synthetic."
            ) from error
        raise UserError(f"cannot be loaded by transformers: {summarize_error(error)}") from error
