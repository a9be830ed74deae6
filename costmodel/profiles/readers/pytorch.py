"""The Chrome trace that `torch.profiler` exports."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from costmodel.common.errors import OptionError, suggest
from costmodel.estimator.kernel_tables import UNKNOWN_OP
from costmodel.ir.tensor import Shape
from costmodel.profiles.kernel_times import Run, TimedKernel
from costmodel.profiles.profile import Profile
from costmodel.profiles.readers.events import MICROSECOND, Event, nest, profile_of_runs

# Each category has had two names.
_OPERATORS = ("cpu_op", "operator")
_LAUNCHES = ("cuda_runtime", "cuda_driver", "runtime")
_COPIES = ("gpu_memcpy", "gpu_memset", "memcpy", "memset")
_STEP = "ProfilerStep#"


def recognises(events: list[Event]) -> bool:
    return any(event.category in (*_OPERATORS, "kernel") for event in events)


def read(file: Path, document: Any, events: list[Event], warmup: int | None, span: str | None) -> Profile:
    marks = _marks(file, events, span)
    notes = []
    if not marks:
        labels = sorted({event.name for event in events if event.category == "user_annotation"})
        pick = f" Pick a part with span=, from: {', '.join(labels[:8])}." if labels else ""
        notes.append(
            f"The trace marks no steps, so all of it counts as one run, set-up and repeats too.{pick}"
        )
    if copies := [event for event in events if event.category in _COPIES and not _is_device_work(event)]:
        total_ms = sum(event.length for event in copies) / 1000
        notes.append(f"{len(copies)} transfers and memsets in the trace ({total_ms:.3f} ms) are not counted.")
    if warmup is None and span is None:
        warmup = 0  # The profiler's own schedule has left its warm-up steps out.
    runs = runs_in(events, marks)
    profile = profile_of_runs(file, runs, warmup, tuple(notes), source="pytorch", runtime="pytorch")
    profile.profiled_latency_s = profile.latency_s
    used = next((event.args.get("device", 0) for event in events if event.category == "kernel"), None)
    cards = document.get("deviceProperties", ()) if isinstance(document, dict) else ()
    profile.device_name = next((str(card["name"]) for card in cards if card.get("id") == used), None)
    return profile


def runs_in(events: list[Event], marks: list[Event]) -> list[Run]:
    """A run for each mark, or else one for the whole trace. A kernel belongs where it was launched."""
    on_host = [event for event in events if event.category in (*_OPERATORS, *_LAUNCHES, "user_annotation")]
    nest(on_host)
    issued = _device_kernels(events) or [(op, op) for op in on_host if _outermost_operator(op) is op]
    issued.sort(key=lambda pair: pair[0].start)
    if not marks:
        return [Run(None, _kernels(issued, issued[0][0].start if issued else 0))]
    return [_run(mark, [pair for pair in issued if mark.start <= pair[1].start < mark.end]) for mark in marks]


def _run(mark: Event, issued: list[tuple[Event, Event]]) -> Run:
    """A span that does not wait for the device ends before its kernels do."""
    busy = max(work.end for work, _ in issued) - issued[0][0].start if issued else 0.0
    return Run(max(mark.length, busy) * MICROSECOND, _kernels(issued, mark.start))


def _marks(file: Path, events: list[Event], span: str | None) -> list[Event]:
    labelled = [event for event in events if event.category in ("user_annotation", *_OPERATORS)]
    if span is None:
        marks = [event for event in labelled if event.name.startswith(_STEP)]
    else:
        marks = [event for event in labelled if event.name == span] or [
            event for event in labelled if span in event.name and event.category == "user_annotation"
        ]
        if not marks:
            labels = [event.name for event in labelled if event.category == "user_annotation"]
            raise OptionError(f"No span of {file} is labelled {span!r}. {suggest(span, labels)}")
    # Of spans inside each other, the innermost is the run.
    marks.sort(key=lambda mark: (mark.start, -mark.length))
    return [
        mark
        for mark, after in zip(marks, [*marks[1:], None], strict=False)
        if after is None or after.start + after.length / 2 >= mark.end
    ]


def _is_device_work(event: Event) -> bool:
    return event.category == "kernel" or (event.category in _COPIES and "DtoD" in event.name)


def _device_kernels(events: list[Event]) -> list[tuple[Event, Event]]:
    """Each device kernel with the host event that launched it, or with itself where that is missing."""
    launches = {event.args.get("correlation"): event for event in events if event.category in _LAUNCHES}
    launches.pop(None, None)
    return [
        (event, launches.get(event.args.get("correlation"), event))
        for event in filter(_is_device_work, events)
    ]


def _enclosing(event: Event | None) -> Iterator[Event]:
    while event is not None:
        yield event
        event = event.parent


def _outermost_operator(event: Event) -> Event | None:
    """The op that the user's code called. Autograd's and the compiler's own spans only wrap ops."""
    operators = [
        outer
        for outer in _enclosing(event)
        if outer.category in _OPERATORS
        and "::" in outer.name
        and not outer.name.startswith(("autograd", "torch::"))
    ]
    return operators[-1] if operators else None


def _kernels(issued: list[tuple[Event, Event]], origin: float) -> list[TimedKernel]:
    calls = [(work, _outermost_operator(launch)) for work, launch in issued]
    # An op's longest kernel does its work; the others are helpers, such as a layout change.
    main = {call: work for work, call in sorted(calls, key=lambda pair: pair[0].length)}
    return [
        TimedKernel(
            name=work.name,
            op=call.name if call else UNKNOWN_OP,
            inserted=call is not None and main[call] is not work,
            device="cpu" if work is call else "gpu",
            lane="cpu" if work is call else f"stream {work.args.get('stream', work.thread[1])}",
            start_s=(work.start - origin) * MICROSECOND,
            time_s=work.length * MICROSECOND,
            input_shapes=_input_shapes(call) if call else (),
            module=_label(call),
        )
        for work, call in calls
    ]


def _input_shapes(call: Event) -> tuple[Shape, ...]:
    """Tensor operands. Any other argument is listed as [], and a list of tensors as a list of shapes."""
    operands = call.args.get("Input Dims", call.args.get("Input dims", ()))
    listed = (dims if dims and isinstance(dims[0], list) else [dims] for dims in operands)
    return tuple(tuple(map(int, shape)) for shapes in listed for shape in shapes if shape)


def _label(call: Event | None) -> str:
    labels = (event.name for event in _enclosing(call) if event.category == "user_annotation")
    return next((label for label in labels if not label.startswith(_STEP)), "")
