"""Following the activations through a schedule: which buffer holds each, and from when to when."""

from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from math import inf

from costmodel.estimator.lowering import HOST_MEMORY, Kernel, Lowered
from costmodel.estimator.python_references import freed_after, overwritten_by
from costmodel.estimator.weights import enlarged_constants
from costmodel.ir.step import Role, Value
from costmodel.ir.work import Kind
from costmodel.runtimes.runtime import Allocator
from costmodel.schedule.caching_allocator import cached_bytes
from costmodel.schedule.liveness import Buffer, Moment, Peak, PoolUse, peak_of, pool

_BEGINNING = 0
#: Where no kernel makes such a value, it stays from one training step to the next.
_OF_TRAINING = (Role.GRADIENT, Role.STATE)


class Footprint:
    """It depends on the order of the kernels' starts and ends, and not on their times."""

    def __init__(
        self, lowered: Lowered, order: Sequence[Kernel], spans: Sequence[tuple[Moment, Moment]]
    ) -> None:
        program = self._program = lowered.program
        #: By device.
        self.buffers: list[list[Buffer]] = [[] for _ in lowered.weight_bytes]
        #: Where each kernel's first result is.
        self.result_buffers: dict[Kernel, Buffer] = {}
        self._inputs, self._homes, self._allocators = set(program.inputs), lowered.homes, lowered.allocators
        self._end = 2 * len(order) + 1
        self._enlarged = enlarged_constants(program)
        self._reads = Counter([value for kernel in order for value in kernel.inputs])
        self._reads.update(program.outputs)
        self._cached_bytes: dict[int, int] = {}
        self._holders: dict[Value, Buffer] = {}
        self._unmade: dict[tuple[Value, int], Buffer] = {}
        traced = (
            [k for k in order if (a := self._allocator_of(k)) and a.follows_python] if program.calls else []
        )
        self._overwritten, follows_python = overwritten_by(program, traced), set(traced)
        for kernel, (start, end) in zip(order, spans, strict=True):
            self._run(kernel, start, end)
            for value in freed_after(program, kernel) if kernel in follows_python else ():
                if buffer := self._holders.get(value):
                    buffer.dies = max(buffer.dies, end)
        for value in program.outputs:
            if buffer := self._holders.get(value):
                buffer.dies = self._end

    @cached_property
    def peaks(self) -> list[Peak]:
        return list(map(peak_of, self.buffers))

    @cached_property
    def pools(self) -> list[PoolUse]:
        """Asking for these numbers the buffers' blocks."""
        return list(map(pool, self.buffers))

    def held_bytes(self, device: int, room_bytes: float) -> int:
        """The most that the allocator holds for activations at once, where it has `room_bytes` for them."""
        allocator, live_bytes = self._allocators[device], self.peaks[device].bytes
        if (slack := allocator.slack if allocator else 0.0) is not None:
            return live_bytes + round(live_bytes * slack)
        if device not in self._cached_bytes:
            self._cached_bytes[device] = cached_bytes(self.buffers[device], inf)
        ample = self._cached_bytes[device]
        return ample if ample <= room_bytes else cached_bytes(self.buffers[device], room_bytes)

    def _run(self, kernel: Kernel, start: Moment, end: Moment) -> None:
        holders, work = self._holders, kernel.work
        reads = () if kernel.op == "HostToDevice" and kernel.inserted else kernel.inputs
        operands = [(holders.get(v) or self._given(v, kernel, start)) if v else None for v in reads]
        for buffer in operands:
            if buffer:
                buffer.unmet_reads -= 1
        for index, value in enumerate(kernel.outputs if kernel.device != HOST_MEMORY else ()):
            if work.kind is Kind.VIEW or kernel.elided:
                held = (operands[index] if index < len(operands) else None) or next(iter(operands), None)
                if held is None:
                    continue
            elif target := self._overwritten.get(value):
                if (held := holders.get(target) or self._given(target, kernel, start)) is None:
                    continue
                held.dies = max(held.dies, end)
            else:
                held = holders.get(value.alias) if value.alias else None
                if held is None and not index and self._may_overwrite(kernel):
                    held = _overwritten(operands, value, start)
                held = held or self._allocate(
                    kernel.device, Buffer(value.name, value.tensor.bytes, start, end)
                )
            holders[value] = held
            if value.role in _OF_TRAINING:
                held.role = value.role
            held.unmet_reads += self._reads[value]
            self.result_buffers.setdefault(kernel, held)
        for buffer in operands:
            if buffer and end > buffer.dies:
                buffer.dies = end
        if work.workspace_bytes:
            self._allocate(
                kernel.device, Buffer(f"{kernel.name} (workspace)", work.workspace_bytes, start, end)
            )

    def _allocator_of(self, kernel: Kernel) -> Allocator | None:
        return None if kernel.device == HOST_MEMORY else self._allocators[kernel.device]

    def _may_overwrite(self, kernel: Kernel) -> bool:
        allocator = self._allocator_of(kernel)
        allowed = allocator.overwriting if allocator else None
        return kernel.work.in_place and (allowed is None or kernel.inserted or kernel.op in allowed)

    def _allocate(self, device: int, buffer: Buffer) -> Buffer:
        self.buffers[device].append(buffer)
        return buffer

    def _given(self, value: Value, reader: Kernel, start: Moment) -> Buffer | None:
        """The buffer of a value that no kernel makes: an input, a loop's state, an enlarged constant."""
        if (value.tensor.constant or self._program.producer(value)) and value not in self._enlarged:
            return None
        device = self._homes.get(value, reader.device)
        if (value, device) not in self._unmade and device != HOST_MEMORY:
            born = _BEGINNING if value in self._inputs else start
            dies = self._end if value in self._inputs and self._allocators[device] else start
            buffer = Buffer(value.name, value.tensor.bytes, born, dies, temporary=False)
            if value.role in _OF_TRAINING:
                buffer.born, buffer.dies, buffer.role = _BEGINNING, self._end, value.role
            self._unmade[value, device] = self._allocate(device, buffer)
        return self._unmade.get((value, device))


def _overwritten(operands: Sequence[Buffer | None], result: Value, start: Moment) -> Buffer | None:
    """A temporary of the right size that nothing else will read, or is still reading."""
    for buffer in operands:
        is_spent = buffer and buffer.temporary and not buffer.unmet_reads and buffer.dies <= start
        if buffer and is_spent and buffer.bytes == result.tensor.bytes:
            return buffer
    return None
