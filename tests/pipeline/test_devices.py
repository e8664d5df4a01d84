"""Whole runs in a process with eight simulated devices."""

import re
import signal

import pytest
from helpers import ONE_TEACHER, assert_process_succeeds, build_run_arguments, find_stage_directory, start_command
from test_interruptions import wait_for_file
from test_pods import REPRODUCIBLE_SETTINGS, assert_training_close

from ensemble_kd_jax.pipeline.stage import read_manifest
from ensemble_kd_jax.train.metrics import EVENTS_PREFIX

pytestmark = pytest.mark.long


def start_run(corpus_directory, work_directory, device_count, *flags, **changes):
    environment = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(device_count)}
    return start_command(*build_run_arguments(corpus_directory, work_directory, **changes), *flags, env=environment)


def test_six_teachers_overlap_on_one_device_each_and_equal_those_of_one_device(corpus_directory, tmp_path, ekd):
    changes = REPRODUCIBLE_SETTINGS | {"recipe": "baseline", "teachers__l2r": 3, "teachers__r2l": 3}
    assert_process_succeeds(start_run(corpus_directory, tmp_path / "eight", 8, **changes))
    ekd(*build_run_arguments(corpus_directory, tmp_path / "one", **changes))
    start_times = []
    end_times = []
    for name in (f"teacher-{order}-{number}" for order in ("l2r", "r2l") for number in (1, 2, 3)):
        assert_training_close(tmp_path / "eight", tmp_path / "one", name)
        directory = find_stage_directory(tmp_path / "eight", name)
        assert read_manifest(directory)["facts"]["devices"] == 1
        (events_path,) = directory.glob(f"{EVENTS_PREFIX}.*")  # Its suffix is the time before the first step.
        start_times.append(int(events_path.suffix[1:]))
        end_times.append((directory / "metrics.jsonl").stat().st_mtime_ns)
    assert max(start_times) < min(end_times)


def test_a_sharded_stage_resumes_on_fewer_devices_with_the_result_of_one_device(corpus_directory, tmp_path, ekd):
    changes = ONE_TEACHER | REPRODUCIBLE_SETTINGS | {"train__steps": 60, "train__learning_rate": 1e-4}
    work_directory = tmp_path / "sharded"
    process = start_run(corpus_directory, work_directory, 8, train__shards=4, parallel=1, **changes)
    wait_for_file(process, work_directory, ["teacher-*/metrics.jsonl"])
    process.send_signal(signal.SIGTERM)
    assert b"The same command resumes" in process.communicate(timeout=300)[1]
    assert list(work_directory.glob("stages/teacher-*/partial/latest.json"))
    assert_process_succeeds(start_run(corpus_directory, work_directory, 3, parallel=1, **changes))
    ekd(*build_run_arguments(corpus_directory, tmp_path / "one", **changes))
    assert_training_close(work_directory, tmp_path / "one", "teacher-l2r-1", tolerance=1e-3)


def test_a_dry_run_counts_overlapping_teachers_once(corpus_directory, tmp_path):
    changes = {"recipe": "baseline", "teachers__l2r": 6, "teachers__r2l": 0, "train__steps": 1_000_000}
    output, _ = assert_process_succeeds(start_run(corpus_directory, tmp_path, 8, "--dry-run", **changes))
    teacher_seconds = [parse_duration(line) for line in output.splitlines() if line.startswith("teacher-")]
    assert len(teacher_seconds) == 6
    assert parse_duration(output.splitlines()[-1]) == pytest.approx(max(teacher_seconds), rel=0.1)


def parse_duration(line):
    parts = re.search(r"(?:(\d+) days?, )?(\d+):(\d\d):(\d\d)", line).groups(0)
    return sum(int(part) * seconds for part, seconds in zip(parts, (86_400, 3600, 60, 1), strict=True))
