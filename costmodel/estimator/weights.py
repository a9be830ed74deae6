"""Which stored tensors each device holds, and which folded results outgrow what is stored."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

from costmodel.ir.program import Program, Step, Value

_READS_NO_ELEMENTS = ("Shape", "Size")
#: Shapes and indices stay below this, and are not worth following.
_SMALL_BYTES = 1024


def stored_behind(values: Iterable[Value | None], stored: set[Value], seen: set[Value]) -> Iterator[Value]:
    """The members of `stored` that constant `values` are made from. `seen` grows, and is skipped."""
    pending = list(values)
    while pending:
        value = pending.pop()
        if value is None or not value.tensor.constant or value in seen:
            continue
        seen.add(value)
        if value in stored:
            yield value
        elif value.producer and value.producer.op not in _READS_NO_ELEMENTS:
            pending += value.producer.inputs


def weight_bytes_by_device(
    program: Program, names: Sequence[str], placed: Mapping[Step, str], homes: Mapping[Value, str]
) -> dict[str, int]:
    """A weight is on every device that reads it, unless it has a home. An unread one is on the first."""
    stored = set(program.weights)
    held: dict[str, set[Value]] = {name: set() for name in names}
    seen: dict[str, set[Value]] = {name: set() for name in names}
    for step, name in placed.items():
        held[name].update(stored_behind([v for v in step.inputs if v not in homes], stored, seen[name]))
    for value in stored.intersection(homes):
        held[homes[value]].add(value)
    held[names[0]] |= stored.difference(*held.values())
    return {name: sum(value.tensor.bytes for value in values) for name, values in held.items()}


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
