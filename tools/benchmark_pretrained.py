"""Compare a pretrained teacher's lines and speed with those of a plain `generate` loop over unsorted batches of 32.

    python tools/benchmark_pretrained.py valid.en --lines 200 --beam 4

Both run in this process, on the same model and the same cores. Loading the model is not timed.
"""

import argparse
import itertools
import time
from pathlib import Path

import torch
import transformers

from ensemble_kd_jax.config.decoding import DecodeConfig
from ensemble_kd_jax.data import text
from ensemble_kd_jax.pretrained.files import resolve_model
from ensemble_kd_jax.pretrained.generator import Generator, TextCodec
from ensemble_kd_jax.runtime.cpu import allocator
from ensemble_kd_jax.runtime.cpu.cores import count_cores

PLAIN_BATCH_SIZE = 32


def translate_with_generate(model, codec, lines, beam_size):
    translations = []
    padding_side = "right" if model.config.is_encoder_decoder else "left"
    for batch in itertools.batched(lines, PLAIN_BATCH_SIZE):
        tokens = {"input_ids": [list(codec.encode_text(line)) for line in batch]}
        inputs = codec.tokenizer.pad(tokens, padding_side=padding_side, return_tensors="pt").to(model.device)
        outputs = model.generate(
            **inputs, num_beams=beam_size, do_sample=False, max_new_tokens=256, **codec.generate_arguments
        )
        prompt_length = 0 if model.config.is_encoder_decoder else inputs["input_ids"].shape[1]
        translations += codec.tokenizer.batch_decode(outputs[:, prompt_length:], skip_special_tokens=True)
    return [" ".join(translation.split()) for translation in translations]


def measure_translation(label, model, translate):
    """Print the cost of `translate()`, and return its lines with its CPU and wall-clock seconds."""
    row_counts = []
    with model.register_forward_hook(lambda _module, _inputs, output: row_counts.append(len(output.logits))):
        cpu_start = time.process_time()
        wall_start = time.perf_counter()
        lines = translate()
        cpu_seconds = time.process_time() - cpu_start
        wall_seconds = time.perf_counter() - wall_start
    print(
        f"{label}: {cpu_seconds:.1f} CPU seconds, {wall_seconds:.1f} wall-clock seconds, "
        f"{len(row_counts):,} steps, {sum(row_counts):,} rows"
    )
    return lines, cpu_seconds, wall_seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file", type=Path)
    parser.add_argument("--model", default="google-t5/t5-small")
    parser.add_argument("--languages", nargs=2, default=["en", "de"])
    parser.add_argument("--lines", type=int, default=200)
    parser.add_argument("--beam", type=int, default=4)
    parser.add_argument("--cores", type=int, default=count_cores())
    arguments = parser.parse_args()
    transformers.logging.set_verbosity_error()
    lines = list(itertools.islice(text.read_lines(arguments.file), arguments.lines))
    files = resolve_model(arguments.model)
    files.fetch_weights()
    directory = files.fetch_directory()
    codec = TextCodec(directory, tuple(arguments.languages))
    generator = Generator(directory, codec, "auto", arguments.cores)
    decode_config = DecodeConfig(beam=arguments.beam)
    model = generator.model
    generator.translate_lines(lines[:1], decode_config)  # Reads the memory-mapped weights.

    torch.set_num_threads(arguments.cores)
    expected, plain_cpu_seconds, plain_wall_seconds = measure_translation(
        "generate", model, lambda: translate_with_generate(model, codec, lines, arguments.beam)
    )
    allocator.keep_freed_memory()  # As in the teacher's process.
    line_parts, cpu_seconds, wall_seconds = measure_translation(
        "ekd", model, lambda: generator.translate_lines(lines, decode_config)
    )
    actual = [" ".join(word for part in parts if part for word in part[0].text.split()) for parts in line_parts]
    differences = [pair for pair in zip(expected, actual, strict=True) if pair[0] != pair[1]]
    print(f"{len(lines) - len(differences)} of {len(lines)} lines are equal.", *differences[:5], sep="\n")
    print(
        f"Speedup: {plain_cpu_seconds / cpu_seconds:.2f} in CPU time, "
        f"{plain_wall_seconds / wall_seconds:.2f} in wall-clock time"
    )


if __name__ == "__main__":
    main()
