"""The JSON file that onnxruntime writes with `enable_profiling`."""

from pathlib import Path

from costmodel.profiles.chrome_trace import MICROSECOND, Event
from costmodel.profiles.onnxruntime_events import is_node, runs_in
from costmodel.profiles.profile import Profile
from costmodel.profiles.readers.runs import profile_of_runs

_SETUP_EVENTS = ("model_loading_uri", "model_loading_array", "model_loading_proto", "session_initialization")


def read(file: Path, events: list[Event], warmup: int | None) -> Profile:
    runs = [run for run in runs_in(events) if run.kernels]
    if not runs:
        raise ValueError("no kernel lies inside a finished run")
    notes = ("The profiler was on, which slows small kernels down; `measure` also times runs without it.",)
    devices = {kernel.device for kernel in runs[0].kernels} - {"cpu", ""}
    caveats = runs[0].notes
    if len(runs) == 1:
        caveats += ("The file holds one run, which includes first-run costs. Profile several.",)
    setup = [event.length for event in events if event.name in _SETUP_EVENTS]
    profile = profile_of_runs(
        file, runs, warmup, notes + caveats, source="onnxruntime", runtime="onnxruntime"
    )
    profile.profiled_latency_s = profile.latency_s
    profile.setup_s = sum(setup) * MICROSECOND if setup else None
    profile.threads = None if devices else _threads(next(filter(is_node, events)))
    return profile


def _threads(node: Event) -> int | None:
    """The statistics list the pool's workers, and are empty text where there is no pool."""
    statistics = node.args.get("thread_scheduling_stats")
    if isinstance(statistics, dict):
        return 1 + len(statistics.get("sub_threads", ()))
    return 1 if statistics == "" else None
