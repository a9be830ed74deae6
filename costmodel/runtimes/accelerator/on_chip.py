"""On-chip memory: which results never leave the chip, and what is read again for want of room.

More memory is never slower. Each buffer has a least capacity at which it stays, which does not depend on the
capacity at hand, and which leaves the kernels that it lives through all the room that they need.
"""

from dataclasses import dataclass, field
from math import ceil, sqrt

import numpy as np

from costmodel.ir.program import Program
from costmodel.ir.step import Step, Value
from costmodel.ir.work import Kind, Trait, Work
from costmodel.runtimes.gpu.fusion import work_of

_ACCUMULATOR_BYTES = 4
#: A recurrence's second matrix, which every time step multiplies.
_RECURRENT_WEIGHTS = 2


@dataclass(eq=False)
class _Buffer:
    bytes: int
    #: Places among the kernels.
    born: int
    dies: int
    #: It is not needed outside, nor touched by work whose traffic the user stated.
    may_stay: bool = True
    #: The kernels that can hold it as their one operand that is used again and again.
    serves: list[int] = field(default_factory=list)


def plan_memory(region: Program, capacity_bytes: int) -> None:
    """Leave each kernel's work with its off-chip traffic alone."""
    steps = region.steps
    buffers = _buffers(region, steps)
    staying = _staying(list(dict.fromkeys(buffers.values())), steps, capacity_bytes)
    on_chip = {value for value, buffer in buffers.items() if buffer in staying}
    for step in steps:
        if step.elided:
            continue
        work = with_rereads(work_of(step), capacity_bytes)
        if not on_chip.isdisjoint((*step.inputs, *step.outputs)):
            reads = [0 if v in on_chip else n for v, n in zip(step.inputs, work.reads, strict=False)]
            writes = [0 if v in on_chip else n for v, n in zip(step.outputs, work.writes, strict=False)]
            work = work._replace(
                reads=(*reads, *work.reads[len(reads) :]), writes=(*writes, *work.writes[len(writes) :])
            )
        step.work = work


def with_rereads(work: Work, capacity_bytes: int) -> Work:
    """A product holds one operand while the other streams past. If neither fits, it takes the best tiling."""
    if _room_needed(work) <= capacity_bytes:
        return work
    reads, product = list(work.reads), work.gemms[-1]
    if work.kind is Kind.RECURRENT:
        reads[_RECURRENT_WEIGHTS] += (reads[_RECURRENT_WEIGHTS] - capacity_bytes) * (product.steps - 1)
        return work._replace(reads=tuple(reads))
    left, right = _factor_bytes(work)
    pieces = [ceil(size / product.batch / capacity_bytes) for size in (left, right)]
    side = max(sqrt(capacity_bytes / _ACCUMULATOR_BYTES), 1)
    # How often each factor is read: under a tile of sums, or past each piece of the other, in whole rows.
    tilings = [(ceil(product.n / side), ceil(product.m / side))]
    tilings += [(1, pieces[0])] * (pieces[0] <= product.m) + [(pieces[1], 1)] * (pieces[1] <= product.n)
    for_left, for_right = min(tilings, key=lambda times: times[0] * left + times[1] * right)
    reads[0] *= for_left
    for slot in _right_slots(work):
        reads[slot] *= for_right
    return work._replace(reads=tuple(reads))


def _right_slots(work: Work) -> list[int]:
    """Attention's keys and values; of any other product, its second matrix, which comes before its bias."""
    slots = [slot for slot in range(1, len(work.reads)) if work.reads[slot]]
    if work.kind is Kind.ATTENTION or not slots:
        return slots
    # The operators that take quantised operands have scales and zero points in between.
    return [max(slots[:3], key=work.reads.__getitem__) if Trait.QUANTIZED in work.traits else slots[0]]


def _factor_bytes(work: Work) -> tuple[int, int]:
    return work.reads[0], sum(work.reads[slot] for slot in _right_slots(work))


def _room_needed(work: Work) -> int:
    """To read each operand once. Groups, heads and a batch's matrices take turns."""
    if not work.macs or not work.reads or Trait.OPAQUE in work.traits:
        return 0
    if work.kind is Kind.RECURRENT:
        repeated = work.gemms[-1].steps > 1 and len(work.reads) > _RECURRENT_WEIGHTS
        return work.reads[_RECURRENT_WEIGHTS] if repeated else 0
    return ceil(min(_factor_bytes(work)) / max(work.gemms[-1].batch, 1))


def joins_in_place(step: Step) -> bool:
    """A concatenation whose parts were written straight into its result."""
    return step.op == "Concat" and not work_of(step).bytes


def _buffers(region: Program, steps: list[Step]) -> dict[Value | None, _Buffer]:
    """The buffer behind each value that a kernel of the region writes."""
    wholes: dict[Value | None, Value] = {}
    for step in filter(joins_in_place, reversed(steps)):
        wholes.update(dict.fromkeys(step.inputs, wholes.get(step.output, step.output)))
    found: dict[Value | None, _Buffer] = {}
    for place, step in enumerate(steps):
        work = work_of(step)
        for value in step.outputs:
            if not step.elided:
                whole = wholes.get(value, value)
                found[value] = found.setdefault(whole, _Buffer(whole.tensor.bytes, place, place))
            elif step.inputs and step.inputs[0] in found:
                found[value] = found[step.inputs[0]]
        for value in filter(None, (*step.inputs, *step.outputs)):
            if buffer := found.get(value):
                buffer.dies = place
                buffer.may_stay &= not (value in region.kept or value.alias or Trait.OPAQUE in work.traits)
        if work.kind in (Kind.CONV, Kind.GEMM) and step.inputs[0] in found:
            found[step.inputs[0]].serves.append(place)
    return found


def _staying(buffers: list[_Buffer], steps: list[Step], capacity_bytes: int) -> set[_Buffer]:
    """The small ones have the first claim, and of equal ones the short-lived."""
    needed = np.array([_room_needed(work_of(step)) for step in steps], float)
    claimed, staying = np.zeros(len(steps)), set()
    for buffer in sorted(buffers, key=lambda buffer: (buffer.bytes, buffer.dies - buffer.born)):
        if buffer.may_stay:
            life = slice(buffer.born, buffer.dies + 1)
            claimed[life] += float(buffer.bytes)
            needed[buffer.serves] = 0
            if (claimed[life] + needed[life]).max() <= capacity_bytes:
                staying.add(buffer)
    return staying
