"""The JSON file that onnxruntime writes with `enable_profiling`."""

from bisect import bisect_left, bisect_right
from math import inf
from pathlib import Path

from costmodel.ir.tensor import Shape
from costmodel.profiles.kernel_names import SUBGRAPH_OPS
from costmodel.profiles.kernel_times import Run, TimedKernel, merge_repeats
from costmodel.profiles.profile import Profile
from costmodel.profiles.readers.events import MICROSECOND, Event, main_precision, nest, profile_of_runs

_SETUP_EVENTS = ("model_loading_uri", "model_loading_array", "model_loading_proto", "session_initialization")
_SUFFIX = "_kernel_time"
#: How many nodes the host may be ahead of the device.
_QUEUE_DEPTH = 1024
_HOST_TIMES = (
    "The profile has no device events, so a kernel's time is the host's time to issue it. "
    "Use an onnxruntime build with GPU profiling enabled."
)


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
    profile.precision = precision_in(events)
    profile.setup_s = sum(setup) * MICROSECOND if setup else None
    profile.threads = None if devices else _threads(next(filter(is_node, events)))
    return profile


def _threads(node: Event) -> int | None:
    """The statistics list the pool's workers, and are empty text where there is no pool."""
    statistics = node.args.get("thread_scheduling_stats")
    if isinstance(statistics, dict):
        return 1 + len(statistics.get("sub_threads", ()))
    return 1 if statistics == "" else None


def precision_in(events: list[Event]) -> str | None:
    def first_type(node: Event) -> str:
        return next((name for operand in node.args.get("input_type_shape") or () for name in operand), "")

    nodes = filter(is_node, events)
    return main_precision(
        (str(node.args.get("op_name", "")), first_type(node), node.length) for node in nodes
    )


def is_node(event: Event) -> bool:
    return event.category == "node" and event.name.endswith(_SUFFIX)


def node_name(event: Event) -> str:
    return event.name.removesuffix(_SUFFIX)


def operand_shapes(event: Event, side: str) -> tuple[Shape, ...]:
    """`side` is "input" or "output"."""
    operands = event.args.get(f"{side}_type_shape") or ()
    return tuple(tuple(map(int, shape)) for operand in operands for shape in operand.values())


def runs_in(events: list[Event]) -> list[Run]:
    """Each finished run. Where the profile has device kernels, they give their nodes' times."""
    nodes = sorted(filter(is_node, events), key=lambda event: event.start)
    if any(node.args.get("op_name") in SUBGRAPH_OPS for node in nodes):
        nest(nodes)
    launched = _launches(events, nodes)
    marks = sorted((event for event in events if event.name == "model_run"), key=lambda event: event.start)
    notes = () if launched or all(_device(node) in ("cpu", "") for node in nodes) else (_HOST_TIMES,)
    if not marks:
        return [
            Run(None, _kernels(run, run[0].start, launched), notes) for run in _split_by_repetition(nodes)
        ]
    # Where several threads call one session, each run has the nodes of its own thread.
    several_callers = len({mark.thread for mark in marks}) > 1
    callers: dict[object, tuple[list[Event], list[Event]]] = {}
    for side, listed in enumerate((marks, nodes)):
        for event in listed:
            callers.setdefault(several_callers and event.thread, ([], []))[side].append(event)
    inside: dict[Event, list[Event]] = {}
    for own_marks, own_nodes in callers.values():
        starts = [node.start for node in own_nodes]
        for mark, after in zip(own_marks, [*(later.start for later in own_marks[1:]), inf], strict=False):
            end = min(bisect_right(starts, mark.end), bisect_left(starts, after))
            inside[mark] = own_nodes[bisect_left(starts, mark.start) : end]
    return [
        Run(mark.length * MICROSECOND, _kernels(inside[mark], mark.start, launched), notes) for mark in marks
    ]


def _split_by_repetition(nodes: list[Event]) -> list[list[Event]]:
    runs: list[list[Event]] = []
    for node in nodes:
        if node.name == nodes[0].name:
            runs.append([])
        runs[-1].append(node)
    return runs


def _launches(events: list[Event], nodes: list[Event]) -> dict[Event, list[Event]]:
    """The device kernels that each node launched."""
    starts = [node.start for node in nodes]
    launched: dict[Event, list[Event]] = {}
    written_last = None
    for event in events:
        if is_node(event):
            written_last = event
        elif event.category == "kernel" and nodes:
            # onnxruntime writes a kernel straight after its node; a sorted file has only the times left.
            parent = written_last if written_last and _launched_by(event, written_last) else None
            latest = max(bisect_right(starts, event.start) - 1, 0)
            earlier = (nodes[index] for index in range(latest, max(latest - _QUEUE_DEPTH, -1), -1))
            parent = parent or next((node for node in earlier if _launched_by(event, node)), nodes[latest])
            launched.setdefault(parent, []).append(event)
    return launched


def _launched_by(kernel: Event, node: Event) -> bool:
    if node.start > kernel.start:
        return False
    if "parent_name" in kernel.args:
        return kernel.args["parent_name"] in (node.name, node_name(node))
    return kernel.args.get("op_name") in (None, "", node.args.get("op_name"))


def _device(node: Event) -> str:
    return str(node.args.get("provider", "")).removesuffix("ExecutionProvider").lower()


def _kernels(nodes: list[Event], origin: float, launched: dict[Event, list[Event]]) -> list[TimedKernel]:
    return merge_repeats(_kernel(node, origin, launched) for node in nodes)


def _kernel(node: Event, origin: float, launched: dict[Event, list[Event]]) -> TimedKernel:
    device = _device(node)
    start, length = node.start, node.own_length
    if node in launched or (launched and device != "cpu"):
        on_device = launched.get(node, [])
        start = min((kernel.start for kernel in on_device), default=start)
        length = sum(kernel.length for kernel in on_device)
    return TimedKernel(
        name=node_name(node),
        op=str(node.args.get("op_name", "")),
        device=device,
        start_s=(start - origin) * MICROSECOND,
        time_s=length * MICROSECOND,
        input_shapes=operand_shapes(node, "input"),
        output_shapes=operand_shapes(node, "output"),
    )
