"""Real processes: signals, a full disk, and two concurrent commands."""

import random
import shutil
import signal
import time
from collections import Counter

import numpy as np
import pytest
from helpers import (
    ONE_TEACHER,
    assert_process_succeeds,
    build_run_arguments,
    find_stage_directory,
    has_matching_file,
    load_system_weights,
    read_report,
    start_command,
)

# By activity: the files that it writes, and the maximum delay in seconds between a write and a signal.
ACTIVITY_PATTERNS = {
    "training": "*/partial/latest.json",
    "saving": "*/partial/checkpoint-*/*tmp*",
    "decoding": "*/partial/shard-*",
}
MAX_SIGNAL_DELAYS = {"training": 1, "saving": 0.01, "decoding": 0.2}


def wait_for_file(process, work_directory, patterns, since=0):
    """Return the first of `patterns` that matches a stage's file modified after `since`."""
    while True:
        for pattern in patterns:
            if has_matching_file(work_directory / "stages", pattern, since):
                return pattern
        assert process.poll() is None, (patterns, process.communicate())
        time.sleep(0.005)


def assert_weights_equal(actual_directory, expected_directory, name):
    np.testing.assert_equal(load_system_weights(actual_directory, name), load_system_weights(expected_directory, name))


def assert_outputs_equal(actual_directory, expected_directory):
    for pattern in ("stages/decode-*/translations.txt", "stages/evaluate-*/*.txt"):
        for path in expected_directory.glob(pattern):
            assert (actual_directory / path.relative_to(expected_directory)).read_bytes() == path.read_bytes()


def test_a_killed_and_resumed_run_equals_an_uninterrupted_run(
    finished_work_directory, work_directory, corpus_directory, ekd
):
    for name in ("decode-teacher-l2r-1", "decode-ensemble-l2r", "sel-data", "sel-1", "swel"):
        shutil.rmtree(find_stage_directory(work_directory, name))
    arguments = build_run_arguments(corpus_directory, work_directory, train__checkpoint_seconds=0.2)
    for pattern, signal_number in [
        ("decode-*/partial/shard-*", signal.SIGKILL),
        ("sel-1-*/partial/latest.json", signal.SIGTERM),
        ("swel-*/partial/checkpoint-*/*tmp*", signal.SIGKILL),
    ]:
        process = start_command(*arguments)
        wait_for_file(process, work_directory, [pattern])
        process.send_signal(signal_number)
        _, stderr = process.communicate(timeout=300)
        assert process.returncode != 0 and b"Traceback" not in stderr
        assert signal_number == signal.SIGKILL or b"The same command resumes" in stderr
        assert "interrupted" in ekd("status", "--workdir", work_directory)
    ekd(*arguments)
    for name in ("teacher-l2r-1", "sel-1", "swel"):
        assert_weights_equal(work_directory, finished_work_directory, name)
    assert_outputs_equal(work_directory, finished_work_directory)


@pytest.mark.long
def test_twenty_signals_at_random_times_do_not_change_the_result(
    finished_work_directory, corpus_directory, tmp_path, ekd
):
    """Each signal is sent a random time after a random activity has written a file, while stages overlap."""
    arguments = build_run_arguments(corpus_directory, tmp_path, train__checkpoint_seconds=0.2, parallel=3)
    rng = random.Random(0)
    signal_counts = Counter()
    while True:
        if signal_counts.total() < 20:
            activities = [rng.choice(["training", "saving"]), "decoding"]
        else:  # On a slow machine, twenty signals can precede the first decoding.
            activities = sorted(ACTIVITY_PATTERNS.keys() - {activity for activity, _ in signal_counts})
        if not activities:
            break
        activities_by_pattern = {ACTIVITY_PATTERNS[activity]: activity for activity in activities}
        signal_number = rng.choice([signal.SIGKILL, signal.SIGTERM])
        process = start_command(*arguments)
        activity = activities_by_pattern[wait_for_file(process, tmp_path, activities_by_pattern, time.time())]
        time.sleep(rng.uniform(0, MAX_SIGNAL_DELAYS[activity]))
        process.send_signal(signal_number)
        _, stderr = process.communicate(timeout=300)
        assert process.returncode in (130, -signal.SIGKILL) and b"Traceback" not in stderr
        signal_counts[activity, signal_number.name] += 1
    print(signal_counts)
    ekd(*arguments)
    for name in read_report(finished_work_directory)["systems"]:
        assert_weights_equal(tmp_path, finished_work_directory, name)
    assert_outputs_equal(tmp_path, finished_work_directory)


def test_a_full_disk_gives_one_message_and_loses_nothing(finished_work_directory, corpus_directory, tmp_path, ekd):
    import resource

    arguments = build_run_arguments(corpus_directory, tmp_path, train__checkpoint_seconds=0.2, **ONE_TEACHER)
    # The finished run has filled the compilation cache, so the size limit affects only the work directory.
    process = start_command(*arguments)
    wait_for_file(process, tmp_path, ["teacher-*/metrics.jsonl"])
    resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (50_000, 50_000))
    _, stderr = process.communicate(timeout=300)
    assert process.returncode == 1 and b"File too large" in stderr and b"Traceback" not in stderr
    ekd(*arguments)
    assert_weights_equal(tmp_path, finished_work_directory, "teacher-l2r-1")


def test_two_commands_never_run_the_same_stage(finished_work_directory, corpus_directory, tmp_path):
    processes = [start_command(*build_run_arguments(corpus_directory, tmp_path, **ONE_TEACHER)) for _ in range(2)]
    logs = "".join(assert_process_succeeds(process)[1] for process in processes)
    finished_names = [line.split(":")[0] for line in logs.splitlines() if line.endswith(": done")]
    assert len(finished_names) == len(set(finished_names)) == len(list(tmp_path.glob("stages/*")))
    assert_weights_equal(tmp_path, finished_work_directory, "teacher-l2r-1")
