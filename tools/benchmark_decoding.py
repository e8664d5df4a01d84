"""Compare the decoding speed of ekd and CTranslate2 on the same weights and lines. It needs: pip install '.[peers]'

  python tools/benchmark_decoding.py rate --models work --text test.en --beams 4 1
  python tools/benchmark_decoding.py rate --models tiny:8000 base:32000 --text news.en --vocabulary-text big.txt
  python tools/benchmark_decoding.py process --models work --text train.en --lines 1 1000 30000

rate     target tokens per second after compilation, tokenization included; and the lines equal to CTranslate2's float32
process  seconds and peak memory of a whole command; for ekd, with a warm compilation cache

The engines take turns in each round. A ratio is ekd's speed over CTranslate2's within a round: the median is printed,
and then the range.

SIZE:SUBWORDS is an untrained model whose outputs are forced to the length of its sources. CTranslate2 gets the thread
counts and batch size that are fastest on a sample of the lines.
"""

import argparse
import contextlib
import dataclasses
import functools
import itertools
import json
import platform
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import ctranslate2
import ctranslate2_peer
import jax

import ensemble_kd_jax as ekd
from ensemble_kd_jax.config.architecture import SIZES
from ensemble_kd_jax.config.data import VocabularyConfig
from ensemble_kd_jax.config.decoding import DecodeConfig
from ensemble_kd_jax.data import text
from ensemble_kd_jax.data.vocabulary import Vocabulary, VocabularyPair
from ensemble_kd_jax.decode.translator import Translator
from ensemble_kd_jax.models.loading import load_ensemble
from ensemble_kd_jax.models.model import TranslationModel, create_network_config
from ensemble_kd_jax.runtime.backend import get_backend
from ensemble_kd_jax.runtime.cpu.cores import count_cores

PEER_PRECISIONS = ("float32", "int8")
# A child process inherits its parent's peak memory, so a small launcher starts the command and prints its peak in MB.
LAUNCHER = """
import os, sys
_, status, usage = os.wait4(os.spawnv(os.P_NOWAIT, sys.argv[1], sys.argv[1:]), 0)
print(usage.ru_maxrss >> 10)
sys.exit(1 if status else 0)
"""
# It keeps a core busy and evicts the shared cache, until its standard input is closed.
BUSY_PROCESS = """
import select, sys
memory = bytearray(128 << 20)
while not select.select([sys.stdin], [], [], 0)[0]:
    memory[: 64 << 20] = memoryview(memory)[64 << 20 :]
"""
type Tasks = dict[str, Callable[[], Any]]


class Workload(NamedTuple):
    model_directory: Path
    export_directory: Path
    decode_config: DecodeConfig
    has_forced_length: bool
    lines: list[str]
    round_count: int
    busy_process_count: int


class Measurement(NamedTuple):
    speeds: list[float]  # For each round, in any unit that is the same for all engines.
    summary: str


def time_tasks(tasks: Tasks, round_count: int) -> dict[str, tuple[list[float], Any]]:
    """Run `tasks` in turn, in the opposite order every other round. Return each one's seconds and last result."""
    durations: dict[str, list[float]] = {name: [] for name in tasks}
    results = {}
    for round_index in range(round_count):
        for name in reversed(tasks) if round_index % 2 else tasks:
            started_at = time.perf_counter()
            results[name] = tasks[name]()
            durations[name].append(time.perf_counter() - started_at)
    return {name: (durations[name], results[name]) for name in tasks}


def format_ratio(speeds: list[float], peer_speeds: list[float]) -> str:
    ratios = [speed / peer_speed for speed, peer_speed in zip(speeds, peer_speeds, strict=True)]
    return f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"


@contextlib.contextmanager
def run_busy_processes(process_count: int) -> Iterator[None]:
    with contextlib.ExitStack() as processes:
        for _ in range(process_count):
            processes.enter_context(subprocess.Popen([sys.executable, "-c", BUSY_PROCESS], stdin=subprocess.PIPE))
        yield


def tune_peer(workload: Workload, precision: str) -> ctranslate2_peer.Engine:
    """Return the CTranslate2 engine whose thread counts and batch size are fastest on a sample of the lines."""
    core_count = count_cores()
    decode_config = workload.decode_config
    batch_sizes = [rows // decode_config.beam for rows in (32, 64, 128, 256) if rows >= decode_config.beam]
    batch_sizes = [size for size in batch_sizes if core_count * size <= len(workload.lines)] or [1]
    multithreaded = ctranslate2_peer.EngineConfig(
        precision=precision,
        beam_size=decode_config.beam,
        replica_count=1,
        thread_count=core_count,
        batch_size=batch_sizes[-1],
        length_ratio=decode_config.length_ratio,
        length_extra=decode_config.length_extra,
        has_forced_length=workload.has_forced_length,
    )
    replicated = [multithreaded._replace(replica_count=core_count, thread_count=1, batch_size=x) for x in batch_sizes]
    export_directory = str(workload.export_directory)
    engines = [ctranslate2_peer.Engine(export_directory, config) for config in (*replicated, multithreaded)]
    # The sample has similar lengths, like the batches of a long input.
    sample_size = core_count * batch_sizes[-1]
    sample = sorted(workload.lines, key=len)[max(0, len(workload.lines) - sample_size) // 2 :][:sample_size]
    for engine in engines:
        engine.translate_lines(sample[: 2 * core_count])
    tasks = {str(engine.config): functools.partial(engine.translate_lines, sample) for engine in engines}
    timings = time_tasks(tasks, 1)
    return min(engines, key=lambda engine: timings[str(engine.config)][0])


def translate_lines(translator: Translator, lines: list[str]) -> tuple[list[str], int]:
    """Return the translations and their token count."""
    hypotheses = [nbest[0] for nbest in translator.generate_nbest(lines)]
    return [hypothesis.text for hypothesis in hypotheses], sum(hypothesis.length for hypothesis in hypotheses)


def measure_rates(workload: Workload, precisions: list[str]) -> dict[str, Measurement]:
    tasks: Tasks = {
        f"CTranslate2 {precision}": functools.partial(tune_peer(workload, precision).translate_lines, workload.lines)
        for precision in PEER_PRECISIONS
    }
    for precision in precisions:
        decode_config = dataclasses.replace(workload.decode_config, precision=precision)
        translator = Translator(load_ensemble([workload.model_directory]), decode_config, get_backend())
        translate_lines(translator, workload.lines)  # Compiles every shape before the timing starts.
        tasks[f"ekd {translator.precision}"] = functools.partial(translate_lines, translator, workload.lines)
    with run_busy_processes(workload.busy_process_count):
        timings = time_tasks(tasks, workload.round_count)
    _, (expected_lines, _) = timings["CTranslate2 float32"]
    measurements = {}
    for name, (durations, (translations, token_count)) in timings.items():
        rates = [token_count / seconds for seconds in durations]
        equal_count = list(map(str.__eq__, translations, expected_lines)).count(True)
        agreement = "" if workload.has_forced_length else f", {equal_count:,} lines equal"
        measurements[name] = Measurement(rates, f"{statistics.median(rates):,.0f} tokens/s{agreement}")
    return measurements


def run_python(arguments: list[object]) -> int:
    """Run Python with `arguments`, and return its peak memory in MB."""
    command = [sys.executable, "-c", LAUNCHER, sys.executable, *map(str, arguments)]
    return int(subprocess.check_output(command))


def measure_processes(workload: Workload, precisions: list[str]) -> dict[str, Measurement]:
    with tempfile.TemporaryDirectory() as directory:
        input_path = Path(directory, "input.txt")
        output_path = Path(directory, "output.txt")
        input_path.write_bytes(text.encode_lines(workload.lines))
        tasks: Tasks = {}
        for precision in PEER_PRECISIONS:
            config_json = json.dumps(tune_peer(workload, precision).config)
            arguments = [ctranslate2_peer.__file__, workload.export_directory, input_path, output_path, config_json]
            tasks[f"CTranslate2 {precision}"] = functools.partial(run_python, arguments)
        for precision in precisions:
            arguments = ["-m", "ensemble_kd_jax", "translate", "--model", workload.model_directory]
            arguments += ["--input", input_path, "--output", output_path, "--precision", precision]
            for key in ("beam", "length_ratio", "length_extra"):
                arguments.append(f"--{key.replace('_', '-')}={getattr(workload.decode_config, key)}")
            tasks[f"ekd {precision}"] = functools.partial(run_python, arguments)
            run_python(arguments)  # Fills the compilation cache.
        with run_busy_processes(workload.busy_process_count):
            timings = time_tasks(tasks, workload.round_count)
    return {
        name: Measurement([1 / x for x in durations], f"{statistics.median(durations):.2f} s, {megabytes} MB")
        for name, (durations, megabytes) in timings.items()
    }


def get_processor_name() -> str:
    """With its family and model numbers, since a virtual machine may report only the brand."""
    cpu_info = Path("/proc/cpuinfo")
    if not cpu_info.exists():
        return platform.machine()
    fields = dict(re.findall(r"^(.+?)\s*: (.*)", cpu_info.read_text(), re.MULTILINE))
    return f"{fields.get('model name')} (family {fields.get('cpu family')}, model {fields.get('model')})"


def save_untrained_model(name: str, text_paths: list[Path], directory: Path) -> None:
    """Save the model that `name` describes as SIZE:SUBWORDS, with a vocabulary trained on `text_paths`."""
    size_name, subword_count = name.split(":")
    lines = itertools.chain(*map(text.read_lines, text_paths))
    vocabulary = Vocabulary.from_lines(lines, VocabularyConfig(size=int(subword_count)))
    if len(vocabulary) < int(subword_count):
        sys.exit(f"The text yields only {len(vocabulary):,} subwords; specify more text with --vocabulary-text.")
    vocabularies = VocabularyPair(vocabulary, vocabulary)
    network_config = create_network_config(SIZES[size_name], vocabularies)
    TranslationModel(
        name=name,
        network_config=network_config,
        vocabularies=vocabularies,
        order="l2r",
        languages=("a", "b"),
        max_length=256,
        length_ratio=1.0,
        weights=network_config.init_params(1),
    ).save(directory)


def main() -> None:
    measures = {"rate": measure_rates, "process": measure_processes}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("measure", choices=measures)
    parser.add_argument("--models", nargs="+", required=True, metavar="DIR|SIZE:SUBWORDS")
    parser.add_argument("--text", nargs="+", type=Path, required=True, help="source lines; duplicates are removed")
    parser.add_argument("--vocabulary-text", nargs="+", type=Path, help="for untrained models (default: --text)")
    parser.add_argument("--lines", nargs="+", type=int, default=[1000])
    parser.add_argument("--beams", nargs="+", type=int, default=[4])
    parser.add_argument("--precisions", nargs="+", default=["auto"], choices=["auto", "bfloat16", *PEER_PRECISIONS])
    parser.add_argument("--rounds", type=int, default=5, help="timed runs of each engine")
    parser.add_argument("--busy", type=int, default=0, metavar="N", help="time beside N processes that copy memory")
    arguments = parser.parse_args()
    lines = list(dict.fromkeys(filter(None, itertools.chain(*map(text.read_lines, arguments.text)))))
    if len(lines) < max(arguments.lines):
        sys.exit(f"--text has only {len(lines):,} distinct lines, but --lines is {max(arguments.lines):,}.")
    print(f"{get_processor_name()}, {get_backend().description}")
    print(f"jax {jax.__version__}, CTranslate2 {ctranslate2.__version__}, {arguments.rounds} rounds\n")
    print("| model | lines | beam | engine | result | ratio to float32 | ratio to int8 |")
    print("|---|---:|---:|---|---|---:|---:|")
    for name in arguments.models:
        with tempfile.TemporaryDirectory() as temporary_directory:
            is_untrained = ":" in name and name.split(":")[0] in SIZES
            model_directory = Path(temporary_directory, "model") if is_untrained else Path(name)
            export_directory = Path(temporary_directory, "export")
            if is_untrained:
                save_untrained_model(name, arguments.vocabulary_text or arguments.text, model_directory)
            ekd.load(model_directory).export(export_directory, "ctranslate2")
            limits = {"length_ratio": 1.0, "length_extra": 2} if is_untrained else {}
            for line_count, beam_size in itertools.product(arguments.lines, arguments.beams):
                workload = Workload(
                    model_directory=model_directory,
                    export_directory=export_directory,
                    decode_config=DecodeConfig(beam_size, **limits),
                    has_forced_length=is_untrained,
                    lines=lines[:line_count],
                    round_count=arguments.rounds,
                    busy_process_count=arguments.busy,
                )
                measurements = measures[arguments.measure](workload, arguments.precisions)
                peers = [measurements[f"CTranslate2 {precision}"] for precision in PEER_PRECISIONS]
                for engine, (speeds, summary) in measurements.items():
                    ratios = [format_ratio(speeds, peer.speeds) if engine.startswith("ekd") else "" for peer in peers]
                    print(f"| {name} | {line_count:,} | {beam_size} | {engine} | {summary} | {' | '.join(ratios)} |")


if __name__ == "__main__":
    main()
