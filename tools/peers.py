"""Trains other toolkits on a CPU, on the benchmark's architecture and subwords. See docs/speed.md to install them."""

import collections
import json
import os
import re
import subprocess
import tempfile
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

from ensemble_kd_jax.config.architecture import Architecture
from ensemble_kd_jax.data import text
from ensemble_kd_jax.models.model import TranslationModel
from ensemble_kd_jax.runtime.cpu.cores import count_cores

# The closest equivalent of runtime/cpu/allocator.py in environment variables.
ALLOCATOR_ENVIRONMENT = {"MALLOC_MMAP_MAX_": "0", "MALLOC_ARENA_MAX": "1", "MALLOC_TRIM_THRESHOLD_": str(1 << 40)}
WARMUP_STEPS = 3
MIN_TIMED_STEPS = 4
# Sockeye's log includes padding in its counts and is written only every 50 steps, so this script logs each step.
SOCKEYE_SCRIPT = """
import sockeye.train
from sockeye.training import EarlyStoppingTrainer as Trainer
step = Trainer._step
def run_and_log_step(self, batch):
    result = step(self, batch)
    print("labels", int(batch.labels["target_label"].count_nonzero()), flush=True)
    return result
Trainer._step = run_and_log_step
sockeye.train.main()
"""
type Job = tuple[list[str], str]  # Python's arguments, and a pattern that captures a step's target token count.


def prepare_marian(directory: Path, architecture: Architecture, subwords: list[str], batch_tokens: int) -> Job:
    entries = enumerate(["</s>", "<unk>", *subwords[2:]])
    (directory / "vocabulary.yml").write_bytes(text.encode_lines(f'"{word}": {token}' for token, word in entries))
    options = f"""--type transformer --train-sets source target --vocabs vocabulary.yml vocabulary.yml
        --enc-depth {architecture.encoder_layers} --dec-depth {architecture.decoder_layers}
        --dim-emb {architecture.width} --transformer-dim-ffn {architecture.feedforward}
        --transformer-heads {architecture.heads} --tied-embeddings-all
        --transformer-ffn-activation relu --transformer-preprocess n --transformer-postprocess da
        --transformer-postprocess-top n --transformer-dropout 0.1 --label-smoothing 0.1 --cost-type ce-sum
        --max-length 256 --mini-batch-words {batch_tokens} --mini-batch 1000 --maxi-batch 30
        --sync-sgd --cpu-threads {count_cores()} --workspace 4000 --disp-freq 1 --seed 1 --after-epochs 1"""
    return ["-m", "pymarian", "train", *options.split()], r"Cost .* @ ([\d,]+) after"


def prepare_sockeye(directory: Path, architecture: Architecture, subwords: list[str], batch_tokens: int) -> Job:
    entries = enumerate(["<pad>", "<unk>", "<s>", "</s>", *subwords[4:]])
    (directory / "vocabulary.json").write_text(json.dumps({word: token for token, word in entries}))
    options = f"""--source source --target target --validation-source source --validation-target target
        --source-vocab vocabulary.json --target-vocab vocabulary.json --shared-vocab --output model --overwrite-output
        --num-layers {architecture.encoder_layers}:{architecture.decoder_layers}
        --transformer-model-size {architecture.width} --transformer-attention-heads {architecture.heads}
        --transformer-feed-forward-num-hidden {architecture.feedforward}
        --transformer-dropout-attention 0 --transformer-dropout-act 0 --max-seq-len 255 --decode-and-evaluate 0
        --batch-type word --batch-size {batch_tokens} --max-num-epochs 1 --use-cpu"""
    return ["-c", SOCKEYE_SCRIPT, *options.split()], r"^labels (\d+)"


def prepare_eole(directory: Path, architecture: Architecture, subwords: list[str], batch_tokens: int) -> Job:
    """Eole runs entirely in bfloat16, including its weights."""
    (directory / "vocabulary.txt").write_bytes(text.encode_lines(f"{word}\t1" for word in subwords[4:]))
    model = {
        "architecture": "transformer",
        "hidden_size": architecture.width,
        "heads": architecture.heads,
        "transformer_ff": architecture.feedforward,
        "encoder": {"layers": architecture.encoder_layers},
        "decoder": {"layers": architecture.decoder_layers},
        "embeddings": {"word_vec_size": architecture.width, "position_encoding_type": "SinusoidalConcat"},
        "share_embeddings": True,
        "share_decoder_embeddings": True,
    }
    training = {"optim": "adamw", "learning_rate": 1e-4, "compute_dtype": "bf16", "use_amp": False}
    training |= {"batch_type": "tokens", "batch_size": batch_tokens, "bucket_size": 30_000, "num_workers": 0}
    training |= {"dropout": [0.1], "attention_dropout": [0], "label_smoothing": 0.1, "log_attention_entropy": False}
    config = {
        "data": {"corpus": {"path_src": "source", "path_tgt": "target"}},
        "src_vocab": "vocabulary.txt",
        "src_vocab_size": len(subwords),
        "tgt_vocab_size": len(subwords),
        "share_vocab": True,
        "report_every": 1,
        "model": model,
        "training": training,
    }
    (directory / "config.yaml").write_text(json.dumps(config))
    return ["-m", "eole.bin.main", "train", "--config", "config.yaml"], r"bsz: +\d+/ *(\d+)/"


def measure_training_rates(
    python: str, model: TranslationModel, pairs: list[tuple[str, ...]], batch_tokens: int, seconds: float
) -> Iterator[tuple[str, float]]:
    """Yield each peer's name and target tokens per second, with the default allocator and with ALLOCATOR_ENVIRONMENT.

    Args:
        python: The interpreter that has the peers installed.
        model: Provides the architecture and the vocabulary.
        pairs: The training text.
        batch_tokens: Target tokens in a training step.
        seconds: The minimum duration of each measurement.
    """
    vocabulary = model.vocabularies.target
    subwords = [f"t{token}" for token in range(len(vocabulary))]
    with tempfile.TemporaryDirectory() as directory:
        for file_name, side in zip(("source", "target"), zip(*pairs, strict=True), strict=True):
            lines = (" ".join(subwords[token] for token in tokens) for tokens in vocabulary.encode(side))
            Path(directory, file_name).write_bytes(text.encode_lines(lines))
        for name, prepare_job in {"Marian": prepare_marian, "Sockeye": prepare_sockeye, "Eole": prepare_eole}.items():
            arguments, pattern = prepare_job(Path(directory), model.architecture, subwords, batch_tokens)
            for suffix, environment in (("", {}), (", tuned allocator", ALLOCATOR_ENVIRONMENT)):
                options = {"cwd": directory, "env": os.environ | environment, "stderr": subprocess.STDOUT, "text": True}
                with subprocess.Popen([python, *arguments], stdout=subprocess.PIPE, **options) as process:
                    rate = _measure_rate(process.stdout, pattern, seconds)
                    process.kill()
                yield name + suffix, rate


def _measure_rate(log: Iterable[str], pattern: str, min_seconds: float) -> float:
    """Return the tokens per second of a running peer, in whose `log` `pattern` captures each step's token count."""
    last_lines = collections.deque(maxlen=20)
    timestamps = []
    token_counts = []
    for line in log:
        last_lines.append(line)
        if match := re.search(pattern, line):
            timestamps.append(time.perf_counter())
            token_counts.append(int(match[1].replace(",", "")))
            if len(timestamps) >= WARMUP_STEPS + MIN_TIMED_STEPS:
                seconds = timestamps[-1] - timestamps[WARMUP_STEPS - 1]
                if seconds > min_seconds:
                    return sum(token_counts[WARMUP_STEPS:]) / seconds
    raise RuntimeError(f"A peer exited before the measurement was complete:\n{''.join(last_lines)}")
