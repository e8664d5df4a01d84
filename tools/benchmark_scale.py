"""Measure the time and memory of preparing a WMT-sized corpus with its SEL data, and of resuming training on it.

    python tools/benchmark_scale.py --text DIR [DIR ...] --pairs 4500000 --workdir DIR

The pairs are synthetic: each concatenates real pairs from train.en and train.de up to the length of a news sentence.
Eight synthetic teachers each insert a word into the reference, so that every source has nine distinct targets.
"""

import argparse
import contextlib
import dataclasses
import itertools
import multiprocessing
import os
import random
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from ensemble_kd_jax.config import loading
from ensemble_kd_jax.data import text
from ensemble_kd_jax.pipeline import runner
from ensemble_kd_jax.pipeline.stage import PARTIAL_DIRECTORY, Stage, sort_topologically
from ensemble_kd_jax.recipes.experiment import Experiment
from ensemble_kd_jax.runtime import cancellation, progress
from ensemble_kd_jax.stages.decoding import TranslationsStage

MIN_SOURCE_WORDS = 20
TEACHER_COUNT = 8
LINES_PER_CHUNK = 10_000
# The phases in order. One without a label is not reported.
PHASE_LABELS = {
    "clean": "Read and clean",
    "corpus": "Learn 32,000 subwords, tokenize and pack",
    "teachers": None,
    "data": "Merge, tokenize and pack the SEL data",
    "start": None,
    "resume": "Resume, run two training steps and save them",
}


@dataclasses.dataclass(frozen=True)
class SyntheticTranslationsStage(TranslationsStage):
    kind = "made-up"
    number: int

    def run(self, work_directory: Path) -> dict[str, Any]:
        with self.get_output_path(work_directory).open("wb") as file:
            for chunk in itertools.batched(self.corpus.read_lines(work_directory, "target"), LINES_PER_CHUNK):
                file.write(text.encode_lines(line.replace(" ", f" ja{self.number} ", 1) for line in chunk))
        return {}


def write_corpus(text_directories: list[Path], pair_count: int, corpus_directory: Path) -> None:
    real_pairs = []
    for directory in text_directories:
        real_pairs += text.read_parallel([next(directory.glob(f"train.{language}*")) for language in ("en", "de")])
    rng = random.Random(0)

    def generate_pair() -> list[str]:
        parts = []
        while sum(source.count(" ") + 1 for source, _ in parts) < MIN_SOURCE_WORDS:
            parts.append(rng.choice(real_pairs))
        return [" ".join(side) for side in zip(*parts, strict=True)]

    corpus_directory.mkdir(parents=True)
    for split, count in (("train", pair_count), ("valid", 100)):
        with (
            (corpus_directory / f"{split}.en").open("wb") as source_file,
            (corpus_directory / f"{split}.de").open("wb") as target_file,
        ):
            for chunk in itertools.batched((generate_pair() for _ in range(count)), LINES_PER_CHUNK):
                source_file.write(text.encode_lines(source for source, _ in chunk))
                target_file.write(text.encode_lines(target for _, target in chunk))


def build_student(corpus_directory: Path) -> Stage:
    """Return the stage that trains a SEL student on the synthetic teachers' translations."""
    overrides = {"data.dir": corpus_directory, "data.source": "en", "data.target": "de", "vocabulary.size": 32_000}
    overrides |= {"recipe": "sel", "train.checkpoint_seconds": 0}
    student = Experiment.from_config(loading.load_config("tiny", overrides)).final
    teachers = tuple(
        SyntheticTranslationsStage(f"teacher-{number}", student.original, number) for number in range(TEACHER_COUNT)
    )
    return dataclasses.replace(student, corpus=dataclasses.replace(student.corpus, translations=teachers))


def read_memory_gigabytes(field_name: str) -> float:
    return int(Path("/proc/self/status").read_text().partition(f"{field_name}:")[2].split()[0]) / 1e6


def read_child_cpu_seconds() -> float:
    return os.times().children_user + os.times().children_system


def run_phase(phase: str, corpus_directory: Path, work_directory: Path) -> tuple[float, float, dict[str, Any]]:
    """Run `phase`, in a new process. A training phase is cancelled at its first checkpoint.

    Returns:
        The peak anonymous memory in GB, the peak including mapped files, and the results of the data stages.
    """
    started_at = time.time()
    student = build_student(corpus_directory)
    finished = threading.Event()
    peak_gigabytes = 0.0

    def monitor_process() -> None:
        nonlocal peak_gigabytes
        checkpoint_path = student.get_directory(work_directory) / PARTIAL_DIRECTORY / "latest.json"
        while not finished.wait(0.05):
            peak_gigabytes = max(peak_gigabytes, read_memory_gigabytes("RssAnon"))
            if checkpoint_path.exists() and checkpoint_path.stat().st_mtime > started_at:
                cancellation.requested.set()

    threading.Thread(target=monitor_process, daemon=True).start()
    data_stages = {
        "clean": [student.original.train],
        "corpus": [student.original, student.valid],
        "teachers": student.corpus.translations,
        "data": [student.corpus],
    }.get(phase, [])
    with contextlib.suppress(cancellation.CancelledError), progress.suppress_output():
        runner.run_stages(data_stages or [student], work_directory, parallel=1)
    finished.set()
    stages = [stage for stage in sort_topologically(data_stages) if stage.is_done(work_directory)]
    results = {stage.name: stage.read_results(work_directory) for stage in stages}
    return peak_gigabytes, read_memory_gigabytes("VmHWM"), results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--text", type=Path, nargs="+", required=True, help="directories with train.en and train.de")
    parser.add_argument("--pairs", type=int, default=4_500_000)
    parser.add_argument("--workdir", type=Path, required=True, help="a new directory; 4.5 million pairs take 17 GB")
    parser.add_argument("--last-phase", choices=PHASE_LABELS, help="stop after it; 'clean' only reads and cleans")
    arguments = parser.parse_args()
    corpus_directory = arguments.workdir / "corpus"
    write_corpus(arguments.text, arguments.pairs, corpus_directory)
    for phase, label in PHASE_LABELS.items():
        started_at = time.perf_counter()
        initial_cpu_seconds = read_child_cpu_seconds()
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            job = pool.submit(run_phase, phase, corpus_directory, arguments.workdir / "work")
            anonymous_gigabytes, resident_gigabytes, results = job.result()
        if label:
            seconds = time.perf_counter() - started_at
            memory = f"{anonymous_gigabytes:.2f} GB ({resident_gigabytes:.2f} with mapped files)"
            print(f"{label}: {seconds:.0f} s ({read_child_cpu_seconds() - initial_cpu_seconds:.0f} CPU s), {memory}")
            print({"sel-data": results["sel-data"]} if phase == "data" else results)
        if phase == arguments.last_phase:
            break


if __name__ == "__main__":
    main()
