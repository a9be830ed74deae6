"""Following the activations through a schedule: which buffer holds each, and from when to when."""

from collections import Counter
from collections.abc import Mapping, Sequence

from costmodel.estimator.jobs import Job
from costmodel.estimator.weights import enlarged_constants
from costmodel.ir.program import Program, Value
from costmodel.ir.work import Kind
from costmodel.schedule.liveness import Buffer, Moment

_BEGINNING = (0.0, -1)


class Footprint:
    """`order` is the scheduler's. `homes` gives the device of an input that only a transfer reads."""

    def __init__(
        self, program: Program, order: Sequence[Job], devices: Sequence[str], homes: Mapping[Value, str]
    ) -> None:
        self.buffers: dict[str, list[Buffer]] = {name: [] for name in devices}
        #: Where each job's first result is.
        self.result_buffers: dict[Job, Buffer] = {}
        self._inputs, self._homes = set(program.inputs), homes
        self._enlarged = enlarged_constants(program)
        self._reads = Counter([value for job in order for value in job.reads])
        self._reads.update(program.outputs)
        self._holders: dict[Value, Buffer] = {}
        self._unmade: dict[tuple[Value, str], Buffer] = {}
        for index, job in enumerate(order):
            self._run(job, (job.start_s, index), (job.end_s, index))
        end = (max((job.end_s for job in order), default=0.0), len(order))
        for value in program.outputs:
            if buffer := self._holders.get(value):
                buffer.dies = end

    def _run(self, job: Job, start: Moment, end: Moment) -> None:
        holders, work = self._holders, job.kernel.work
        operands = [(holders.get(v) or self._given(v, job, start)) if v else None for v in job.reads]
        for buffer in operands:
            if buffer:
                buffer.unmet_reads -= 1
        for index, value in enumerate(job.kernel.outputs if job.device else ()):
            if work.kind is Kind.VIEW or job.kernel.elided:
                held = (operands[index] if index < len(operands) else None) or next(iter(operands), None)
                if held is None:
                    continue
            else:
                held = _overwritten(operands, value, start) if work.in_place and not index else None
                held = held or self._allocate(job.device, Buffer(value.name, value.tensor.bytes, start, end))
            holders[value] = held
            held.unmet_reads += self._reads[value]
            self.result_buffers.setdefault(job, held)
        for buffer in operands:
            if buffer and end > buffer.dies:
                buffer.dies = end
        if work.workspace_bytes:
            self._allocate(job.device, Buffer(f"{job.name} (workspace)", work.workspace_bytes, start, end))

    def _allocate(self, device: str, buffer: Buffer) -> Buffer:
        self.buffers[device].append(buffer)
        return buffer

    def _given(self, value: Value, reader: Job, start: Moment) -> Buffer | None:
        """The buffer of a value that no job makes: an input, a loop's state, an enlarged constant."""
        if (value.tensor.constant or value.producer) and value not in self._enlarged:
            return None
        device = self._homes.get(value, reader.device)
        if (value, device) not in self._unmade and device:
            born = _BEGINNING if value in self._inputs else start
            buffer = Buffer(value.name, value.tensor.bytes, born, start, temporary=False)
            self._unmade[value, device] = self._allocate(device, buffer)
        return self._unmade.get((value, device))


def _overwritten(operands: Sequence[Buffer | None], result: Value, start: Moment) -> Buffer | None:
    """A temporary of the right size that nothing else will read, or is still reading."""
    for buffer in operands:
        is_spent = buffer and buffer.temporary and not buffer.unmet_reads and buffer.dies[0] <= start[0]
        if buffer and is_spent and buffer.bytes == result.tensor.bytes:
            return buffer
    return None
