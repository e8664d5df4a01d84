"""Every code path of tools/benchmark.py, on the smallest model and corpus."""

import re
import subprocess
import sys

import pytest
from helpers import REPOSITORY, SMALL

from ensemble_kd_jax.config.architecture import SIZES
from ensemble_kd_jax.runtime.backend import get_backend

COMMON_FLAGS = ["--sizes=tiny", "--seconds=0", "--batch-tokens=128", "--vocabulary=400"]
# --accelerator configures JAX and the backend for the whole process, so it needs a subprocess.
SUBPROCESS_SCRIPT = """
from unittest import mock
import benchmark
from ensemble_kd_jax.config.architecture import SIZES
from ensemble_kd_jax.config.architecture import Architecture

SIZES["tiny"] = Architecture(1, 1, 16, 32, 2)
pairs = benchmark.generate_pairs(50)
with mock.patch.multiple(benchmark, FORCED_STEPS=3, generate_pairs=lambda _: pairs):
    benchmark.main()
"""


def parse_rates(output):
    """Return the rate of each task that the benchmark printed for the tiny size."""
    rows = (row.split("|") for row in output.splitlines() if row.startswith("| tiny"))
    return {row[2].strip(): float(row[3].replace(",", "")) for row in rows}


def test_the_benchmark_runs(corpus_directory, monkeypatch, capsys):
    monkeypatch.syspath_prepend(REPOSITORY / "tools")
    import benchmark

    monkeypatch.setitem(SIZES, "tiny", SMALL)
    monkeypatch.setattr(benchmark, "measure_startup", lambda: 0)  # The other test runs it.
    flags = [*COMMON_FLAGS, f"--data={corpus_directory}", "--teachers=2", "--lines=0"]
    monkeypatch.setattr(sys, "argv", ["benchmark.py", *flags])
    benchmark.main()
    rates = parse_rates(capsys.readouterr().out)
    assert len(rates) == (2 if get_backend().has_core_workers else 1)
    assert min(rates.values()) > 0


def run_accelerator_benchmark(*flags):
    command = [sys.executable, "-c", SUBPROCESS_SCRIPT, *COMMON_FLAGS, "--accelerator", *flags]
    result = subprocess.run(command, cwd=REPOSITORY / "tools", capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    return parse_rates(result.stdout)


@pytest.mark.long
def test_the_accelerator_benchmark_times_pytorch(transformers_python, tmp_path):
    rates = run_accelerator_benchmark("--lines=0", f"--peers={transformers_python}", f"--profile={tmp_path}")
    pytorch_rates = [rate for task, rate in rates.items() if task.startswith("training, PyTorch")]
    assert pytorch_rates and min(pytorch_rates) > 0


def test_the_benchmark_runs_the_accelerator_path_and_writes_profiles(tmp_path):
    rates = run_accelerator_benchmark("--lines=4", f"--profile={tmp_path}")
    assert {"training", "training, WEL from 3", "decoding, bfloat16"} <= rates.keys() and min(rates.values()) > 0
    assert any(task.startswith("decoding, CTranslate2") for task in rates)
    summaries = {path.parent.name: path.read_text() for path in tmp_path.glob("*/kernels.txt")}
    assert summaries.keys() == {"tiny-training-0-teachers", "tiny-training-3-teachers", "tiny-decoding-bfloat16"}
    assert all(re.search(r"^ +[\d.]+ ms +\d+ x \w+", summary, re.MULTILINE) for summary in summaries.values())
