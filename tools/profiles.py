"""Records a profile with JAX's profiler, and summarizes its kernels."""

import re
from collections import Counter
from collections.abc import Callable
from pathlib import Path

import jax

LISTED_KERNELS = 40
CATEGORIES = {
    "attention": "cudnn|sdpa|fmha|flash",
    "matrix multiplication": "gemm|nvjet|cutlass|cublas|dot|ynn_fusion",
    "reduction": "reduce",
    "scatter": "scatter",
    "top-k": "topk|sort",
    "copy": "memcpy|memset|copy|transpose|slice|concatenate",
    "elementwise": "",
}


def write_profile(function: Callable[[], object], directory: Path) -> None:
    """Profile `function`, which must wait for its result, into a trace for XProf or Perfetto and `kernels.txt`."""
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    with jax.profiler.trace(directory, profiler_options=options):
        function()
    planes = list(jax.profiler.ProfileData.from_file(str(max(directory.rglob("*.xplane.pb")))).planes)
    events = [event for plane in planes if "/device:" in plane.name for line in plane.lines for event in line.events]
    if not events:  # A CPU's kernels are among the host's events.
        events = [event for plane in planes for line in plane.lines for event in line.events]
        events = [event for event in events if "hlo_op" in dict(event.stats)]
    kernel_times = Counter[str]()
    category_times = Counter[str]()
    call_counts = Counter[str]()
    for event in events:
        name = re.sub(r"[._]\d+$", "", event.name)[:100]
        kernel_times[name] += event.duration_ns / 1e6
        call_counts[name] += 1
    for name, milliseconds in kernel_times.items():
        category = next(category for category, pattern in CATEGORIES.items() if re.search(pattern, name.lower()))
        category_times[category] += milliseconds
    span = (max((x.end_ns for x in events), default=0) - min((x.start_ns for x in events), default=0)) / 1e6
    lines = [f"{kernel_times.total():10.2f} ms in kernels, of {span:.2f} ms from the first to the last", ""]
    lines += [f"{milliseconds:10.2f} ms  {category}" for category, milliseconds in category_times.most_common()]
    lines += [""]
    lines += [
        f"{time:10.2f} ms {call_counts[name]:7} x {name}" for name, time in kernel_times.most_common(LISTED_KERNELS)
    ]
    (directory / "kernels.txt").write_text("\n".join([*lines, ""]))
