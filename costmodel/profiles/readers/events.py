"""What the readers share: times, the events of a Chrome trace, and one Profile from several runs."""

import json
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from math import isfinite
from pathlib import Path
from statistics import median
from typing import Any

from costmodel.common.errors import OptionError
from costmodel.ir.tensor import Shape
from costmodel.profiles.kernel_names import HEAVY_FAMILIES, family
from costmodel.profiles.kernel_times import Run, kernel_table, typical_run
from costmodel.profiles.profile import Profile

MICROSECOND = 1e-6
MILLISECOND = 1e-3
#: Text that PyTorch writes as it is: frames, labels and paths, with their quotes and backslashes.
_UNESCAPED = re.compile(
    r'("cat": "\w+",\s*"name": "|"(?:traceName|Call stack)": ")((?:(?!"cat"|"traceName"|"Call stack").)*?)'
    r'(?="(?:, "pid"|, "[\w ]+": |,? ?$))',
    re.MULTILINE,
)
#: The element types of other tools' profiles.
_PRECISIONS = {"float": "float32", "double": "float64", "c10::Half": "float16", "c10::BFloat16": "bfloat16"}
_PRECISIONS |= {"float16": "float16", "bfloat16": "bfloat16", "int8": "int8"}
_QUANTISED = re.compile(r"Integer|^QLinear|^QGemm|^DynamicQuantizeMatMul|^quantized::")


def parse_json(text: str) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError:
        return json.loads(_UNESCAPED.sub(lambda found: found[1] + json.dumps(found[2])[1:-1], text))


def main_precision(calls: Iterable[tuple[str, str, float]]) -> str | None:
    """The type in which convolutions and products take the most time, of (op, operand type, time)."""
    times: dict[str, float] = {}
    for op, operand_type, time in calls:
        precision = "int8" if _QUANTISED.search(op) else _PRECISIONS.get(operand_type)
        if precision and (
            family(op) in HEAVY_FAMILIES or op.startswith(("quantized::conv", "quantized::linear"))
        ):
            times[precision] = times.get(precision, 0.0) + time
    return max(times, key=times.__getitem__, default=None)


def duration(value: Any, what: str) -> float:
    """A time as a profiler wrote it, in the profiler's unit."""
    number = float(value)
    if not isfinite(number) or number < 0:
        raise ValueError(f"{what} has the time {value!r}")
    return number


@dataclass(eq=False)
class Event:
    """A span of time in microseconds, and its place among the spans of its thread."""

    name: str
    category: str
    start: float
    length: float
    thread: tuple[str, str]
    args: Mapping[str, Any]
    parent: "Event | None" = None
    children: "list[Event]" = field(default_factory=list)

    @property
    def end(self) -> float:
        return self.start + self.length

    @property
    def own_length(self) -> float:
        return max(0.0, self.length - sum(child.length for child in self.children))


def spans(document: Any) -> list[Event]:
    """The complete events of a trace, in the file's order."""
    entries = document.get("traceEvents", []) if isinstance(document, dict) else document
    return [
        Event(
            name=str(entry["name"]),
            category=str(entry.get("cat", "")).lower(),
            start=duration(entry["ts"], f"event {entry['name']!r}"),
            length=duration(entry["dur"], f"event {entry['name']!r}"),
            thread=(str(entry.get("pid")), str(entry.get("tid"))),
            args=dict(entry.get("args") or {}),
        )
        for entry in entries
        if isinstance(entry, dict) and "dur" in entry and entry.get("ph", "X") == "X"
    ]


def nest(events: Iterable[Event]) -> None:
    """Link each event to the innermost of the others that holds it, on the same thread."""
    open_by_thread: dict[tuple[str, str], list[Event]] = {}
    for event in sorted(events, key=lambda event: (event.start, -event.length)):
        stack = open_by_thread.setdefault(event.thread, [])
        # Judged by the midpoint, because rounding can let a child stick out of its parent.
        while stack and stack[-1].end <= event.start + event.length / 2:
            stack.pop()
        if stack:
            event.parent = stack[-1]
            stack[-1].children.append(event)
        stack.append(event)


def profile_name(file: Path) -> str:
    return Path(file.name.removesuffix(".gz")).stem.removesuffix(".profile").removesuffix(".pt.trace")


def profile_of_runs(
    file: Path, runs: list[Run], warmup: int | None, notes: tuple[str, ...] = (), **facts: Any
) -> Profile:
    """Medians over the runs after the warm-up, which is the first run of several unless told otherwise."""
    dropped = min(1, len(runs) - 1) if warmup is None else warmup
    kept = runs[dropped:]
    if not kept:
        raise OptionError(f"warmup={warmup} leaves none of the {len(runs)} runs in {file}. Lower it.")
    alike = _of_one_size(kept)
    if len(runs) > 1:
        notes += (f"Times are medians over {len(alike)} of {len(runs)} runs; {dropped} left out as warm-up.",)
    if len({_first_shapes(run) for run in kept}) > 1:
        which = f"those on {_first_shapes(alike[0])}" if len(alike) < len(kept) else "all"
        notes += (f"The runs differ in their input shapes; the times are of {which}.",)
    kept = alike
    if len({len(run.kernels) for run in kept}) > 1:
        notes += ("The runs differ in their kernels; the table lists those of a typical one.",)
    times = tuple(run.time_s for run in kept if run.time_s is not None)
    return Profile(
        name=profile_name(file),
        kernels=kernel_table(typical_run([run.kernels for run in kept], median)),
        latency_s=median(times) if times else None,
        run_times_s=times,
        notes=notes,
        **facts,
    )


def _first_shapes(run: Run) -> tuple[Shape, ...]:
    return next((kernel.input_shapes[:1] for kernel in run.kernels if kernel.input_shapes), ())


def _of_one_size(runs: list[Run]) -> list[Run]:
    """The runs of the commonest size, as a median over two sizes is the time of neither.

    Where each of many has a size of its own, as in generating text, all are kept.
    """
    shapes, count = Counter(map(_first_shapes, reversed(runs))).most_common(1)[0]
    return runs if count == 1 and len(runs) > 2 else [run for run in runs if _first_shapes(run) == shapes]
