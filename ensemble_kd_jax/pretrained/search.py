"""The beam search of transformers' `generate`, with the same results and less computation.

`generate` decodes every row until the batch's last sentence is finished, repeats the first step for each beam, and
keeps and reorders a cross-attention cache for each beam. This search drops finished sentences, and shares the first
step and that cache among a sentence's beams.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward

_TOP_K_BLOCK_SIZE = 128
# Their cross-attention passes the cached keys and values unchanged to the attention function.
_SHARED_CACHE_MODEL_TYPES = ("bart", "m2m_100", "marian", "mbart", "mt5", "t5")


class SearchOptions(NamedTuple):
    beam_size: int
    length_penalty: float


class TokenHypothesis(NamedTuple):
    score: float  # The length-normalized log-probability.
    log_probability: float
    tokens: list[int]  # Including the EOS token.


@dataclass
class _Sentence:
    max_length: int
    finished: list[TokenHypothesis] = field(default_factory=list)  # Best first.


class _Candidate(NamedTuple):
    log_probability: float
    row: int
    token: int


def _compute_attention(
    module: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: torch.Tensor | None, **options: Any
) -> tuple[torch.Tensor, None]:
    """transformers' attention function, extended to a `key` and `value` that consecutive rows of `query` share."""
    beam_size = len(query) // len(key)
    if beam_size == 1:
        return sdpa_attention_forward(module, query, key, value, mask, **options)
    query = query.squeeze(2).unflatten(0, (-1, beam_size)).transpose(1, 2)  # The beams become query positions.
    mask = None if mask is None else mask[::beam_size]
    output, _ = sdpa_attention_forward(module, query, key, value, mask, **options | {"is_causal": False})
    return output.flatten(0, 1).unsqueeze(1), None


AttentionInterface.register("sdpa", _compute_attention)


def search_batch(
    model: Any,
    sources: Sequence[Sequence[int]],
    max_lengths: Sequence[int],
    options: SearchOptions,
    generate_arguments: dict[str, Any],
) -> list[list[TokenHypothesis]]:
    """Return each source's hypotheses that have an EOS token within its entry of `max_lengths`, best first."""
    padding_side = "right" if model.config.is_encoder_decoder else "left"
    rows = [torch.tensor(source) for source in sources]
    pad_token = model.generation_config.pad_token_id or 0
    tokens = torch.nn.utils.rnn.pad_sequence(rows, True, pad_token, padding_side)  # noqa: FBT003
    mask = torch.nn.utils.rnn.pad_sequence(list(map(torch.ones_like, rows)), True, 0, padding_side)  # noqa: FBT003
    sentences = list(map(_Sentence, max_lengths))
    with torch.inference_mode():
        # `generate` runs the encoder and builds the model's logits processors, with one row per sentence.
        model.generate(
            tokens.to(model.device),
            attention_mask=mask.to(model.device),
            custom_generate=_run_search,
            sentences=sentences,
            options=options,
            num_beams=1,
            num_return_sequences=1,
            do_sample=False,
            use_cache=True,
            cache_implementation=None,
            max_length=None,
            max_new_tokens=max(max_lengths) + 1,  # Beyond every limit, since a forced EOS token would hide truncation.
            **generate_arguments,
        )
    return [sentence.finished for sentence in sentences]


def _run_search(
    model: Any,
    input_ids: torch.Tensor,
    logits_processor: Any,
    stopping_criteria: Any,
    generation_config: Any,
    sentences: list[_Sentence],
    options: SearchOptions,
    **model_inputs: Any,
) -> None:
    """Fill `finished` of each of `sentences`. The other arguments are those of a `custom_generate` function."""
    beam_size = options.beam_size
    eos_tokens = set(torch.tensor(generation_config.eos_token_id).flatten().tolist())
    candidate_count = (1 + len(eos_tokens)) * beam_size
    early_stopping = True if beam_size == 1 else generation_config.early_stopping
    prompt_length = input_ids.shape[1]
    beam_scores = torch.zeros(len(sentences), device=input_ids.device)
    length = 0
    while True:
        length += 1
        is_first_step = length == 1
        step_inputs = model.prepare_inputs_for_generation(
            input_ids,
            next_sequence_length=None if is_first_step else 1,
            is_first_iteration=is_first_step,
            **model_inputs,
        )
        logits = model(**step_inputs, return_dict=True).logits[:, -1].float()
        # Like `generate`, greedy search applies the processors to logits, and beam search to log-probabilities.
        if beam_size == 1:
            log_probabilities = logits_processor(input_ids, logits).log_softmax(-1)
        else:
            log_probabilities = logits_processor(input_ids, logits.log_softmax(-1))
        del logits
        candidate_lists = _select_candidates(log_probabilities, beam_scores, len(sentences), candidate_count)
        del log_probabilities

        active_sentences = []
        beams: list[_Candidate] = []
        for sentence, candidates in zip(sentences, candidate_lists, strict=True):
            for log_probability, row, token in candidates[:beam_size]:
                if token in eos_tokens and log_probability > -math.inf:
                    tokens = [*input_ids[row, prompt_length:].tolist(), token]
                    score = log_probability / length**options.length_penalty
                    sentence.finished.append(TokenHypothesis(score, log_probability, tokens))
            sentence.finished = sorted(sentence.finished, reverse=True)[:beam_size]
            open_beams = [candidate for candidate in candidates if candidate.token not in eos_tokens][:beam_size]
            if not _is_finished(sentence, open_beams[0].log_probability, length, options, early_stopping):
                active_sentences.append(sentence)
                beams += open_beams
        if not beams:
            return
        beam_scores, rows, next_tokens = (
            torch.tensor(column, device=input_ids.device) for column in zip(*beams, strict=True)
        )
        if model.config.is_encoder_decoder:
            _select_decoder_rows(model.config, model_inputs, rows, beam_size)
        else:
            _select_prompt_rows(model_inputs, rows)
        for processor in logits_processor:  # The repetition penalty has each row's padding length.
            if isinstance(getattr(processor, "prompt_ignore_length", None), torch.Tensor):
                processor.prompt_ignore_length = processor.prompt_ignore_length[rows]
        input_ids = torch.cat([input_ids[rows], next_tokens[:, None]], 1)
        sentences = active_sentences


def _is_finished(
    sentence: _Sentence, best_log_probability: float, length: int, options: SearchOptions, early_stopping: object
) -> bool:
    """Apply the stopping rule of `generate`. `best_log_probability` is that of the best open beam."""
    if length >= sentence.max_length:
        return True
    if len(sentence.finished) < options.beam_size:
        return False
    assumed_length = sentence.max_length if early_stopping == "never" else length
    best_score = best_log_probability / assumed_length**options.length_penalty
    return early_stopping is True or best_score <= sentence.finished[-1].score


def _select_candidates(
    log_probabilities: torch.Tensor, beam_scores: torch.Tensor, sentence_count: int, candidate_count: int
) -> list[list[_Candidate]]:
    """Return the best `candidate_count` extensions of each sentence's rows, best first."""
    row_scores, row_tokens = compute_top_k(log_probabilities, candidate_count)
    if row_scores.isnan().any():
        raise FloatingPointError("its scores are NaN")
    scores, indices = (row_scores + beam_scores[:, None]).view(sentence_count, -1).topk(candidate_count)
    tokens = row_tokens.view(sentence_count, -1).gather(1, indices)
    first_rows = torch.arange(0, len(row_scores), len(row_scores) // sentence_count, device=indices.device)
    rows = first_rows[:, None] + indices // candidate_count
    columns = zip(scores.tolist(), rows.tolist(), tokens.tolist(), strict=True)
    return [list(map(_Candidate, *sentence_columns)) for sentence_columns in columns]


def compute_top_k(scores: torch.Tensor, count: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Return `scores.topk(count)`, searching only the blocks with the highest maxima, which vectorizes on a CPU."""
    row_count, column_count = scores.shape
    block_count = column_count // _TOP_K_BLOCK_SIZE
    if block_count <= count:
        return scores.topk(count)
    blocks_end = block_count * _TOP_K_BLOCK_SIZE
    best_blocks = scores[:, :blocks_end].unflatten(1, (block_count, -1)).amax(2).topk(count).indices
    offsets = torch.arange(_TOP_K_BLOCK_SIZE, device=scores.device)
    remainder = torch.arange(blocks_end, column_count, device=scores.device).expand(row_count, -1)
    columns = torch.cat([(best_blocks[:, :, None] * _TOP_K_BLOCK_SIZE + offsets).flatten(1), remainder], 1)
    values, indices = scores.gather(1, columns).topk(count)
    return values, columns.gather(1, indices)


def _select_prompt_rows(model_inputs: dict[str, Any], rows: torch.Tensor) -> None:
    """Update a decoder-only model's inputs for the next step, whose rows extend the `rows` of this one."""
    model_inputs["cache"].reorder_cache(rows)
    if (mask := model_inputs.get("attention_mask")) is not None:
        model_inputs["attention_mask"] = torch.nn.functional.pad(mask[rows], (0, 1), value=1)
    if (positions := model_inputs.get("position_ids")) is not None:
        model_inputs["position_ids"] = positions[..., rows, -1:] + 1


def _select_decoder_rows(config: Any, model_inputs: dict[str, Any], rows: torch.Tensor, beam_size: int) -> None:
    """Update an encoder-decoder model's inputs for the next step, whose rows extend the `rows` of this one."""
    cache = model_inputs["cache"]
    is_first_step = cache.get_seq_length() == 1
    cache.self_attention_cache.reorder_cache(rows)
    mask = model_inputs["attention_mask"]
    if len(rows) == len(mask) and not is_first_step:
        return  # No sentence has finished, and the beams of a sentence have the same source.
    model_inputs["attention_mask"] = mask[rows]
    encoder_outputs = model_inputs["encoder_outputs"]
    encoder_outputs["last_hidden_state"] = encoder_outputs.last_hidden_state[rows]
    if config.model_type in _SHARED_CACHE_MODEL_TYPES and config._attn_implementation == "sdpa":
        rows = rows[::beam_size] // (1 if is_first_step else beam_size)
    cache.cross_attention_cache.reorder_cache(rows)
