"""Time training, WEL and decoding on this machine's device, beside other toolkits.

  python tools/benchmark.py --accelerator                        beside PyTorch and CTranslate2, with profiles
  python tools/benchmark.py --data multi30k --sizes tiny --peers peers/bin/python

Rates are target tokens a second, without padding and after compilation. Training includes making the batches,
and decoding includes tokenizing and detokenizing. Decoding runs untrained weights for 30 steps at beam 4.
"First call" is the time from the weights on the host to the first result: transfer, tracing and compilation.
"""

import argparse
import dataclasses
import functools
import itertools
import json
import os
import resource
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import peers
import profiles

from ensemble_kd_jax.config.architecture import SIZES
from ensemble_kd_jax.config.data import DataConfig, VocabularyConfig
from ensemble_kd_jax.config.decoding import DecodeConfig
from ensemble_kd_jax.config.training import TrainConfig
from ensemble_kd_jax.data import packing, text
from ensemble_kd_jax.data.batching import AugmentedRows, BatchLoader
from ensemble_kd_jax.data.corpus import Corpus
from ensemble_kd_jax.data.datasets import locate_splits
from ensemble_kd_jax.data.vocabulary import Vocabulary, VocabularyPair
from ensemble_kd_jax.decode.translator import Translator
from ensemble_kd_jax.interop import ctranslate2
from ensemble_kd_jax.models.ensemble import Ensemble
from ensemble_kd_jax.models.model import TranslationModel, create_network_config
from ensemble_kd_jax.objectives.translation import LossInputs, TranslationObjective
from ensemble_kd_jax.runtime.backend import TUNING_VARIABLE, get_backend
from ensemble_kd_jax.train.optimizer import TrainState
from ensemble_kd_jax.train.step import create_trainer
from ensemble_kd_jax.train.teacher_cache import open_batch_loader

FORCED_STEPS = 30
CPU_LINE_COUNTS = {"tiny": 1000, "base": 400, "big": 128}
ACCELERATOR_LINE_COUNT = 20_000
Pairs = list[tuple[str, ...]]


class Measurement(NamedTuple):
    task: str
    rate: float
    first_call_seconds: float | None = None


class Workload(NamedTuple):
    pairs: Pairs
    corpus: Corpus
    batches: BatchLoader
    sources: list[str]
    vocabularies: VocabularyPair


def generate_pairs(pair_count: int) -> Pairs:
    """Random words with the sentence lengths of news and the frequencies of Zipf's law."""
    rng = np.random.default_rng(0)
    words = np.array(["".join(rng.choice(list("abcdefghiklmnoprstu"), rng.integers(3, 7))) for _ in range(40_000)])
    lengths = np.clip(rng.gamma(4, 5, (pair_count, 1)) * rng.uniform(0.85, 1.15, (pair_count, 2)), 1, 50).astype(int)
    frequencies = 1 / np.arange(1, len(words) + 1)
    stream = iter(rng.choice(words, lengths.sum(), p=frequencies / frequencies.sum()).tolist())
    return [tuple(" ".join(itertools.islice(stream, length)) for length in pair) for pair in lengths]


def create_workload(arguments: argparse.Namespace) -> Workload:
    if arguments.data:
        files = locate_splits(DataConfig(arguments.data, *arguments.languages))
        pairs, test_pairs = (list(text.read_parallel(files[split])) for split in ("train", "test"))
    else:
        pairs = test_pairs = generate_pairs(30_000)
    vocabulary = Vocabulary.from_lines(
        itertools.chain.from_iterable(pairs), VocabularyConfig(size=arguments.vocabulary)
    )
    corpus = Corpus.from_sentences(*map(vocabulary.encode, zip(*pairs, strict=True)))
    buckets = packing.pack_corpus(corpus)
    # The loader's work does not depend on the content of the augmented rows.
    augmented = AugmentedRows(corpus, buckets[0], DataConfig().augment)
    batches = BatchLoader(corpus, buckets, arguments.batch_tokens, "l2r", 1, augmented)
    return Workload(pairs, corpus, batches, [pair[0] for pair in test_pairs], VocabularyPair(vocabulary, vocabulary))


def create_model(size: str, workload: Workload) -> TranslationModel:
    config = create_network_config(SIZES[size], workload.vocabularies)
    return TranslationModel(size, config, workload.vocabularies, "l2r", ("en", "de"), 256, 1.0, config.init_params(1))


def measure_rate(run: Callable[[], int], seconds: float, wait: Callable[[], object] = lambda: None) -> float:
    """Tokens a second over at least `seconds` of calls of `run`, which returns its tokens."""
    wait()
    started_at = time.perf_counter()
    tokens = 0
    while not tokens or time.perf_counter() - started_at < seconds:
        tokens += run()
    wait()
    return tokens / (time.perf_counter() - started_at)


def measure_training(
    model: TranslationModel, batches: BatchLoader, teacher_count: int, arguments: argparse.Namespace
) -> Iterator[Measurement]:
    started_at = time.perf_counter()
    backend = get_backend()
    compute = backend.get_compute_config("auto", rematerialize=arguments.rematerialize)
    teachers = Ensemble([model] * teacher_count).stack_members(compute.precision) if teacher_count else ()
    objective = TranslationObjective(model.network_config, compute)
    loss_inputs = LossInputs(0.1, 0.1, teachers, 0.75)
    state = TrainState.from_weights(model.weights)
    trainer = create_trainer(objective, loss_inputs, TrainConfig(learning_rate=1e-4), state, backend)
    all_metrics = []

    def wait_for_device() -> None:
        jax.block_until_ready(all_metrics[-1])

    def measure_steps(task: str, steps: Iterator[int], step_count: int) -> Measurement:
        """`step_count` is that of the training run, which caches its teachers' states if it has several epochs."""

        def run_step() -> int:
            all_metrics.append(trainer.run_step(batch := load_batch(next(steps)), len(all_metrics) + 1))
            jax.device_get(all_metrics[-2:-1])  # As in the training loop, the host stays one step ahead.
            return int(np.count_nonzero(batch.weights))

        is_first = not all_metrics
        options = {"step_count": step_count, "directory": Path(tempfile.gettempdir())}
        with open_batch_loader(batches, objective, loss_inputs, backend, **options) as load_batch:
            run_step()
            wait_for_device()
            first_call_seconds = time.perf_counter() - started_at if is_first else None
            for _ in range(2):  # The heap grows, at the cost of page faults, over the first few steps.
                run_step()
            rate = measure_rate(run_step, arguments.seconds, wait_for_device)
            if arguments.profile and is_first:
                directory = arguments.profile / f"{model.name}-training-{teacher_count}-teachers"
                profiles.write_profile(lambda: (run_step(), wait_for_device()), directory)
        return Measurement(task, rate, first_call_seconds)

    task = f"training, WEL from {teacher_count}" if teacher_count else "training"
    yield measure_steps(task, itertools.count(), 1)
    if teacher_count and backend.has_core_workers:
        yield measure_steps(f"{task}, later epochs", itertools.cycle(range(3)), sys.maxsize)


def measure_decoding(
    model: TranslationModel, lines: list[str], precision: Any, arguments: argparse.Namespace
) -> Measurement:
    def translate_lines() -> int:
        return sum(hypotheses[0].length for hypotheses in translator.generate_nbest(lines))

    started_at = time.perf_counter()
    decode_config = DecodeConfig(length_ratio=0, length_extra=FORCED_STEPS - 1, precision=precision)
    translator = Translator(Ensemble([model]), decode_config, get_backend())
    translate_lines()
    first_call_seconds = time.perf_counter() - started_at
    if get_backend().tuning.adapts_cache_size:  # The second call may compile other shapes.
        translate_lines()
    rate = measure_rate(translate_lines, arguments.seconds)
    if arguments.profile:
        profiles.write_profile(translate_lines, arguments.profile / f"{model.name}-decoding-{translator.precision}")
    return Measurement(f"decoding, {translator.precision}", rate, first_call_seconds)


def run_peer(python: str, module: str, script: str, *arguments: object) -> Any:
    """Run a peer's script on our platform and return its JSON, or None if `python` lacks `module` or it fails."""
    if not has_module(python, module):
        return None
    # CTranslate2 loads cuBLAS 12 by name, and pip's nvidia-cublas-cu12 is not on the library path.
    library_path = [os.environ.get("LD_LIBRARY_PATH"), f"{sysconfig.get_path('purelib')}/nvidia/cublas/lib"]
    environment = os.environ | {"LD_LIBRARY_PATH": ":".join(filter(None, library_path))}
    device = "cpu" if get_backend().is_cpu else "cuda"
    command = [python, str(Path(__file__).with_name(script)), device, *map(str, arguments)]
    process = subprocess.run(command, stdout=subprocess.PIPE, env=environment, check=False)
    if process.returncode:
        print(
            f"{script} failed on {device} with exit code {process.returncode}; its rows are missing.", file=sys.stderr
        )
        return None
    return json.loads(process.stdout)


@functools.cache
def has_module(python: str, module: str) -> bool:
    script = f"import importlib.util, sys; sys.exit(not importlib.util.find_spec({module!r}))"
    if is_missing := subprocess.run([python, "-c", script], check=False).returncode:
        print(f"{python} has no {module}, so its rows are missing.", file=sys.stderr)
    return not is_missing


def measure_pytorch(workload: Workload, arguments: argparse.Namespace) -> Iterator[tuple[str, Measurement]]:
    cases = list(itertools.product(arguments.sizes, [False, True] if arguments.torch_compile else [False]))
    common = {
        "vocabulary_size": len(workload.vocabularies.target),
        "sentence_length": round(workload.corpus.pairs["target_length"].mean()) + 1,
        "batch_tokens": arguments.batch_tokens // len(get_backend().devices),
        "seconds": arguments.seconds,
    }
    jobs = [common | {"architecture": dataclasses.asdict(SIZES[size]), "compile": flag} for size, flag in cases]
    results = run_peer(arguments.peers, "transformers", "torch_peer.py", json.dumps(jobs))
    for (size, _), result in zip(cases, results or [], strict=False):
        yield size, Measurement(f"training, {result['name']}", result["rate"])


def measure_ctranslate2(model: TranslationModel, lines: list[str], python: str) -> Iterator[Measurement]:
    if not has_module(sys.executable, "ctranslate2"):
        return
    with tempfile.TemporaryDirectory() as directory:
        ctranslate2.export_model(model, Path(directory))
        (input_path := Path(directory, "input.txt")).write_bytes(text.encode_lines(lines))
        if result := run_peer(python, "ctranslate2", "ctranslate2_peer.py", directory, input_path, FORCED_STEPS):
            yield Measurement(f"decoding, {result['name']}", result["rate"])


def measure_model(size: str, workload: Workload, arguments: argparse.Namespace) -> Iterator[Measurement]:
    model = create_model(size, workload)
    for teacher_count in arguments.teachers:
        yield from measure_training(model, workload.batches, teacher_count, arguments)
    if arguments.peers and not arguments.accelerator:
        rates = peers.measure_training_rates(
            arguments.peers, model, workload.pairs, arguments.batch_tokens, arguments.seconds
        )
        yield from (Measurement(f"training, {name}", rate) for name, rate in rates)
    if arguments.lines != 0:
        default_count = CPU_LINE_COUNTS[size] if get_backend().is_cpu else ACCELERATOR_LINE_COUNT
        lines = workload.sources[: arguments.lines or default_count]
        for precision in arguments.precisions:
            yield measure_decoding(model, lines, precision, arguments)
        if arguments.accelerator:
            yield from measure_ctranslate2(model, lines, arguments.peers)


def measure_startup() -> float:
    """Seconds for a new process to import the package and start its backend."""
    started_at = time.perf_counter()
    script = "import ensemble_kd_jax.decode.translator, ensemble_kd_jax.runtime.backend as b; b.get_backend()"
    subprocess.run([sys.executable, "-c", script], check=True)
    return time.perf_counter() - started_at


def print_row(size: str, measurement: Measurement) -> None:
    first_call = "" if measurement.first_call_seconds is None else f"{measurement.first_call_seconds:.1f}"
    print(f"| {size} | {measurement.task} | {measurement.rate:,.0f} | {first_call} |", flush=True)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "--accelerator",
        action="store_true",
        help="use the accelerator's code path, on a CPU too, and no compilation cache; time its peers; write profiles",
    )
    parser.add_argument("--sizes", nargs="*", choices=SIZES, default=list(SIZES))
    parser.add_argument("--data", help="a directory with train, valid and test files (default: generated text)")
    parser.add_argument("--languages", nargs=2, default=["en", "de"], metavar="LANG")
    parser.add_argument("--vocabulary", type=int, help="subwords (default: 8000 on a CPU, else 32000)")
    parser.add_argument("--batch-tokens", type=int, help="default: 4096 on a CPU, else 16384 a device")
    parser.add_argument("--lines", type=int, help="lines to decode, or 0 (default: by device and size)")
    parser.add_argument("--precisions", nargs="+", choices=["float32", "bfloat16", "int8"], default=["auto"])
    parser.add_argument("--seconds", type=float, help="minimum time for each rate (default: 10 on a CPU, else 3)")
    parser.add_argument("--teachers", nargs="*", type=int, default=[0, 3], help="of WEL; 0 is plain training")
    parser.add_argument("--rematerialize", action="store_true", help="as train.rematerialize")
    parser.add_argument("--peers", nargs="?", const=sys.executable, metavar="PYTHON", help="time those that it has too")
    parser.add_argument("--torch-compile", action="store_true", help="time torch.compile too, which takes minutes")
    parser.add_argument("--profile", type=Path, metavar="DIR", help="default with --accelerator: profile")
    return parser.parse_args()


def main() -> None:
    started_at = time.perf_counter()
    arguments = parse_arguments()
    if arguments.accelerator:
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # The peers need device memory too.
        jax.config.update("jax_enable_compilation_cache", False)
    startup_seconds = measure_startup()  # First, because a TPU serves one process at a time.
    if arguments.accelerator:
        if jax.default_backend() == "cpu":
            os.environ.setdefault(TUNING_VARIABLE, "gpu")
        arguments.peers = arguments.peers or sys.executable
        arguments.profile = arguments.profile or Path("profile")
    backend = get_backend()
    arguments.batch_tokens = arguments.batch_tokens or (4096 if backend.is_cpu else 16384 * len(backend.devices))
    arguments.vocabulary = arguments.vocabulary or (8000 if backend.is_cpu else 32_000)
    arguments.seconds = (10 if backend.is_cpu else 3) if arguments.seconds is None else arguments.seconds
    workload = create_workload(arguments)

    print(f"{backend.description}, jax {jax.__version__}, {len(workload.vocabularies.target):,} subwords, ", end="")
    print(f"{arguments.batch_tokens:,} tokens a batch. Start-up: {startup_seconds:.1f} s\n")
    print("| model | task | tokens a second | first call, seconds |\n|---|---|---:|---:|")
    steps = itertools.count()
    rate = measure_rate(lambda: int(np.count_nonzero(workload.batches[next(steps)].weights)), min(1, arguments.seconds))
    print_row("", Measurement("batches alone", rate))
    if arguments.accelerator and arguments.teachers:
        for size, measurement in measure_pytorch(workload, arguments):
            print_row(size, measurement)
    for size in arguments.sizes:
        for measurement in measure_model(size, workload, arguments):
            print_row(size, measurement)
    print(f"\nPeak memory on the host: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10:,} MB. ", end="")
    print(f"Total: {time.perf_counter() - started_at:.0f} s.")
    if arguments.profile:
        print(f"Profiles are in {arguments.profile}; each kernels.txt is a summary.")


if __name__ == "__main__":
    main()
