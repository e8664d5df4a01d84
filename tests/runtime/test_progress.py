"""The progress lines of a log, on a simulated clock."""

import re

from ensemble_kd_jax.runtime import progress


def test_the_time_left_stays_plausible_after_another_stage_blocked_the_task(monkeypatch):
    messages = []
    seconds = 0
    monkeypatch.setattr(progress._bars, "get_time", lambda: seconds)
    monkeypatch.setattr(progress.console, "is_interactive", False)
    monkeypatch.setattr(progress.logger, "info", messages.append)
    monkeypatch.setattr(progress, "LOG_SECONDS", -1)
    with progress.track_task("teacher", 1202) as update_task:
        for step, step_seconds in enumerate([1] * 600 + [70] * 2, 1):
            seconds += step_seconds
            update_task(step, "")
    # At one step per second, the remaining 600 steps take 10 minutes.
    assert re.fullmatch(r"teacher: 602 of 1,202, 0:1[0-4]:\d\d left\s*", messages[-1])
