"""The selection of a tuning."""

import pytest
from helpers import create_backend

from ensemble_kd_jax.errors import UserError
from ensemble_kd_jax.runtime import backend
from ensemble_kd_jax.runtime.cpu import cores
from ensemble_kd_jax.runtime.tuning import TUNINGS


def create_process_backend():
    """The backend that a new process would get in the current environment."""
    return backend._create_backend.__wrapped__()


def test_an_invalid_tuning_variable_is_rejected(monkeypatch):
    monkeypatch.setenv("EKD_TUNING", "cuda")
    with pytest.raises(UserError, match="EKD_TUNING=cuda is not one of cpu, gpu, tpu"):
        create_process_backend()


def test_the_tuning_variable_selects_the_accelerator_path_on_a_cpu_without_cudnn(monkeypatch):
    assert create_backend("cpu").has_core_workers
    monkeypatch.setenv("EKD_TUNING", "gpu")
    selected = create_process_backend()
    assert not selected.has_core_workers and selected.tuning.search_rows == TUNINGS["gpu"].search_rows
    assert selected.tuning.kernels.attention == "xla"
    assert selected.tuning.compiler_options == TUNINGS["cpu"].compiler_options
    assert selected.get_compute_config("auto", for_search=True).precision == "bfloat16"


@pytest.mark.parametrize(
    ("flags", "expected"),
    [("", ["float32", "float32"]), ("avx2", ["float32", "int8"]), ("avx2 avx512_bf16", ["bfloat16", "int8"])],
)
def test_auto_depends_on_the_instruction_set_and_is_int8_only_for_a_search(monkeypatch, flags, expected):
    devices = create_backend("cpu").devices
    monkeypatch.setattr(cores, "has_cpu_flag", flags.split().__contains__)
    cpu_backend = backend.Backend(devices, devices, "cpu")
    assert [cpu_backend.get_compute_config("auto", for_search=x).precision for x in (False, True)] == expected
