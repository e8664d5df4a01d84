"""Prints the results of a run, and the status of its stages."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from rich.console import Console
from rich.filesize import decimal as format_size

from ensemble_kd_jax.cli import options
from ensemble_kd_jax.config.decoding import DecodeConfig
from ensemble_kd_jax.report import terminal
from ensemble_kd_jax.runtime import distributed
from ensemble_kd_jax.runtime.progress import format_duration

if TYPE_CHECKING:
    from ensemble_kd_jax.api.experiments import Report
    from ensemble_kd_jax.dry_run.estimates import Estimate
    from ensemble_kd_jax.pipeline.work_directory import StageStatus


def print_report(report: "Report", decode_config: DecodeConfig) -> None:
    """On the leader host, print the table of scores and the paths of the final model and the report."""
    if not distributed.is_leader():
        return
    Console().print(terminal.render_table(report.data))
    print(f"Model:  {report.folder()}\nReport: {report.workdir}/report.html, and report.json beside it")
    if flags := options.format_decode_flags(decode_config):
        print(f"A copy of the model directory needs these flags to decode as in this run: {flags}")


def print_statuses(statuses: Sequence["StageStatus"], estimates: Mapping[str, "Estimate | None"]) -> None:
    """Print a row for each stage, and totals. `estimates` are by stage key; None is an unknown estimate."""
    key_width = max(len(status.key) for status in statuses)
    total_seconds = 0.0
    for key, state, seconds, step, byte_count, note in statuses:
        duration = "" if seconds is None else format_duration(seconds)
        disk_usage = "" if byte_count is None else format_size(byte_count)
        if estimate := estimates.get(key):
            remaining_seconds = max(0, estimate.seconds - (seconds or 0))
            total_seconds += remaining_seconds * estimate.run_fraction
            duration = f"~{format_duration(remaining_seconds)}"
            disk_usage = f"~{format_size(round(estimate.bytes))}"
        elif key in estimates:
            duration = "?"
            disk_usage = "?"
        notes = f"step {step:,}  {note}" if step else note
        print(f"{key:{key_width}}  {state:11}  {duration:>9}  {disk_usage:>10}  {notes}".rstrip())
    print(f"{[status.state for status in statuses].count('done')} of {len(statuses)} stages are done.")
    if known_estimates := [estimate for estimate in estimates.values() if estimate]:
        stored_size = format_size(round(sum(estimate.bytes for estimate in known_estimates)))
        temporary_size = format_size(round(max(estimate.temporary_bytes for estimate in known_estimates)))
        caveat = " Stages marked ? are not counted." if len(known_estimates) < len(estimates) else ""
        print(
            f"The rest will take about {format_duration(total_seconds)} ({total_seconds / 3600:.1f} hours) on this "
            f"machine, if no training stops early, and {stored_size} of disk, "
            f"with up to {temporary_size} more for each running stage.{caveat}"
        )
