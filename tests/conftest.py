"""Fixtures that several test modules share."""

import os
import random
import shutil
import subprocess
import sys
import threading

import filelock
import jax
import numpy as np
import pytest
from helpers import SHARED_DATA_DIRECTORY, SMALL, build_run_arguments, create_backend, create_host_cache, find_free_port
from jax._src import compiler

from ensemble_kd_jax.cli.main import main
from ensemble_kd_jax.config.data import VocabularyConfig
from ensemble_kd_jax.data import synthetic, text
from ensemble_kd_jax.data.vocabulary import EOS_ID, Vocabulary, VocabularyPair
from ensemble_kd_jax.models.model import TranslationModel, create_network_config
from ensemble_kd_jax.runtime.backend import get_backend

# Most of the suite's time is compilation. LLVM's optimizations take longer than they save on these tiny programs.
XLA_FLAGS = ("backend_optimization_level=0", "llvm_disable_expensive_passes=true", "cpu_parallel_codegen_split_count=1")
os.environ.setdefault("XLA_FLAGS", " ".join(f"--xla_{flag}" for flag in XLA_FLAGS))
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # For the test workers, whose idle BLAS threads would spin.
SLOWEST = ("test_transfer", "test_interruptions", "test_beam_search", "test_pods", "test_studies", "test_notebooks")


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: (*SLOWEST, item.path.stem).index(item.path.stem))


@pytest.fixture(scope="session", autouse=True)
def serialize_compilation():
    """The second core's client then finds its executable in the cache, which frees a core."""
    lock = threading.Lock()
    compile_or_get_cached = compiler.compile_or_get_cached

    def compile_with_lock(*arguments, **options):
        with lock:
            return compile_or_get_cached(*arguments, **options)

    compiler.compile_or_get_cached = compile_with_lock


@pytest.fixture(scope="session")
def session_directory(tmp_path_factory):
    """A directory that the test processes share."""
    base_directory = tmp_path_factory.getbasetemp()
    return base_directory.parent if "PYTEST_XDIST_WORKER" in os.environ else base_directory


@pytest.fixture(scope="session", autouse=True)
def private_cache(session_directory):
    os.environ["XDG_CACHE_HOME"] = str(session_directory / "cache")
    # Without the product's size limit, a write does not scan the cache. Subprocesses inherit the variables.
    options = {
        "jax_compilation_cache_dir": str(session_directory / "cache" / "xla"),
        "jax_persistent_cache_min_compile_time_secs": 0.05,
        "jax_traceback_in_locations_limit": 0,
    }
    for name, value in options.items():
        os.environ[name.upper()] = str(value)
        jax.config.update(name, value)
    get_backend()


@pytest.fixture(params=["cpu", "gpu"])
def backend(request):
    """Each code path. "tpu" differs from "gpu" only in writing caches, so tests of a search request it explicitly."""
    return create_backend(request.param)


@pytest.fixture
def shared_data_directory():
    if not SHARED_DATA_DIRECTORY.is_dir():
        pytest.skip(f"the public corpora are not in {SHARED_DATA_DIRECTORY}")
    return SHARED_DATA_DIRECTORY


@pytest.fixture(scope="session")
def pairs():
    rng = random.Random(1)
    return [synthetic.generate_pair(rng) for _ in range(300)]


@pytest.fixture(scope="session")
def vocabularies(pairs):
    joint = Vocabulary.from_lines((line for pair in pairs for line in pair), VocabularyConfig(size=400))
    return VocabularyPair(joint, joint)


@pytest.fixture(scope="session")
def source_lines(pairs, vocabularies):
    """Sources that the models of `make_model` translate without segmenting them."""
    return [source for source, _ in pairs if len(vocabularies.source.encode([source])[0]) < 32][:60]


@pytest.fixture(scope="session")
def make_model(vocabularies):
    """Makes untrained models with no weight at a special value, whose translations end at varied lengths."""

    def create_model(seed=0, architecture=SMALL, order="l2r", vocabularies=vocabularies):
        network_config = create_network_config(architecture, vocabularies, order)
        rng = np.random.default_rng(seed)
        weights = {
            name: weight + rng.normal(0, 0.3, weight.shape).astype(np.float32)
            for name, weight in network_config.init_params(seed).items()
        }
        last = "decoder.norm" if architecture.norm == "pre" else f"decoder.layers.{architecture.decoder_layers - 1}"
        bias = next(weights[name] for name in (f"{last}.bias", f"{last}.feedforward_norm.bias") if name in weights)
        weights["embedding.table"][EOS_ID] = 3 * bias / (bias @ bias)
        return TranslationModel(f"model-{seed}", network_config, vocabularies, order, ("en", "de"), 32, 1.0, weights)

    return create_model


@pytest.fixture(scope="session")
def corpus_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("corpus")
    rng = random.Random(2)
    # Only the shortest sentences, which the smallest model can learn.
    short = list(
        {pair[0]: pair for pair in (synthetic.generate_pair(rng) for _ in range(20_000)) if len(pair[0]) < 36}.values()
    )
    for split, rows in {"train": short[:600], "valid": short[600:608], "test": short[608:616]}.items():
        for language, lines in zip(("en", "de"), zip(*rows, strict=True), strict=True):
            (directory / f"{split}.{language}").write_bytes(text.encode_lines(lines))
    return directory


@pytest.fixture(scope="session")
def finished_work_directory(corpus_directory, session_directory):
    """The work directory of a whole SWEL run. Copy it before changing it."""
    work_directory = session_directory / "finished"
    with filelock.FileLock(session_directory / "finished.lock"):
        if not (work_directory / "report.json").exists():
            assert main(build_run_arguments(corpus_directory, work_directory)) == 0
    return work_directory


@pytest.fixture
def work_directory(finished_work_directory, tmp_path):
    return shutil.copytree(finished_work_directory, tmp_path / "work")


@pytest.fixture
def ekd(capfd):
    """Runs a command in this process. Returns its output, or its one message if it should fail."""

    def run_command(*arguments, fails=False):
        capfd.readouterr()
        code = main(list(map(str, arguments)))
        out, err = capfd.readouterr()
        assert bool(code) == fails, err
        assert not fails or err.count("ekd: ") == 1
        return err if fails else out

    return run_command


@pytest.fixture
def bucket(monkeypatch, tmp_path, session_directory):
    """gs://bucket, on an emulator. Given its address, Google's client is anonymous and looks for no credentials."""
    from gcp_storage_emulator.server import create_server
    from google.cloud.storage import Client

    port = find_free_port()
    monkeypatch.setenv("STORAGE_EMULATOR_HOST", f"http://127.0.0.1:{port}")
    monkeypatch.setenv("XDG_CACHE_HOME", str(create_host_cache(tmp_path / "cache", session_directory)))
    with create_server("127.0.0.1", port, in_memory=True, default_bucket="bucket"):
        yield Client().bucket("bucket")


@pytest.fixture(scope="session")
def transformers_python():
    """The path of a Python that has transformers and PyTorch."""
    python = os.environ.get("TRANSFORMERS_PYTHON", sys.executable)
    if subprocess.run([python, "-c", "import torch, transformers"], capture_output=True).returncode:
        pytest.skip("transformers and PyTorch are not installed, here or in TRANSFORMERS_PYTHON")
    return python
