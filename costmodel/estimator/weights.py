"""Which stored tensors each device holds, and which folded results outgrow what is stored."""

from collections.abc import Iterable, Iterator, Mapping

from costmodel.ir.program import Program
from costmodel.ir.step import Step, Value

_READS_NO_ELEMENTS = ("Shape", "Size")
#: Shapes and indices stay below this, and are not worth following.
_SMALL_BYTES = 1024


def stored_behind(
    program: Program, values: Iterable[Value | None], stored: set[Value], seen: set[Value]
) -> Iterator[Value]:
    """The members of `stored` that constant `values` are made from. `seen` grows, and is skipped."""
    pending = list(values)
    while pending:
        value = pending.pop()
        if value is None or not value.tensor.constant or value in seen:
            continue
        seen.add(value)
        if value in stored:
            yield value
        elif (step := program.producer(value)) and step.op not in _READS_NO_ELEMENTS:
            pending += step.inputs


def weight_bytes_by_device(
    program: Program, devices: int, placed: Mapping[Step, int], homes: Mapping[Value, int]
) -> list[int]:
    """A weight is at its home, or else on every device that reads it. An unread one goes with step one."""
    stored = set(program.weights)
    held: list[set[Value]] = [set() for _ in range(devices)]
    seen: list[set[Value]] = [set() for _ in range(devices)]
    for step, device in placed.items():
        held[device].update(
            stored_behind(program, [v for v in step.inputs if v not in homes], stored, seen[device])
        )
    for value in stored.intersection(homes):
        held[homes[value]].add(value)
    held[next(iter(placed.values()), 0)] |= stored.difference(*held)
    return [sum([value.tensor.bytes for value in values]) for values in held]


def enlarged_constants(program: Program) -> set[Value]:
    """Folded results that need more room than their sources, such as a mask expanded to the batch."""
    stored = set(program.weights)
    backed_bytes: dict[Value, int] = {}
    for step in program.steps:
        if step.folded and step.outputs and step.outputs[0] not in stored:
            sources = sum(backed_bytes.get(v, v.tensor.bytes) for v in step.inputs if v and v.tensor.constant)
            for value in step.outputs:
                backed_bytes[value] = min(sources, value.tensor.bytes)
    return {value for value, backed in backed_bytes.items() if value.tensor.bytes > backed + _SMALL_BYTES}
