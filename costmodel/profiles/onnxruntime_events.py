"""The runs in an onnxruntime profile, each as a list of kernels."""

from bisect import bisect_left, bisect_right
from math import inf

from costmodel.ir.tensor import Shape
from costmodel.profiles.chrome_trace import MICROSECOND, Event, nest
from costmodel.profiles.kernel_times import Run, TimedKernel, merge_repeats

_SUFFIX = "_kernel_time"
#: Ops whose events hold those of their subgraphs.
HOLDERS = (
    "If",
    "Loop",
    "Scan",
    "SequenceMap",
    "BeamSearch",
    "GreedySearch",
    "Sampling",
    "WhisperBeamSearch",
)
#: How many nodes the host may be ahead of the device.
_QUEUE_DEPTH = 1024
_HOST_TIMES = (
    "The profile has no device events, so a kernel's time is the host's time to issue it. "
    "Use an onnxruntime build with GPU profiling enabled."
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
    if any(node.args.get("op_name") in HOLDERS for node in nodes):
        nest(nodes)
    launched = _launches(events, nodes)
    marks = sorted((event for event in events if event.name == "model_run"), key=lambda event: event.start)
    notes = () if launched or all(_device(node) in ("cpu", "") for node in nodes) else (_HOST_TIMES,)
    if not marks:
        return [
            Run(None, _kernels(run, run[0].start, launched), notes) for run in _split_by_repetition(nodes)
        ]
    starts = [node.start for node in nodes]
    several_callers = len({mark.thread for mark in marks}) > 1
    runs = []
    next_starts = [inf if several_callers else mark.start for mark in marks[1:]]
    for mark, next_start in zip(marks, [*next_starts, inf], strict=True):
        end = min(bisect_right(starts, mark.end), bisect_left(starts, next_start))
        inside = nodes[bisect_left(starts, mark.start) : end]
        own = [node for node in inside if node.thread == mark.thread] if several_callers else inside
        runs.append(Run(mark.length * MICROSECOND, _kernels(own, mark.start, launched), notes))
    return runs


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
