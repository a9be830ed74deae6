"""From kernels to tasks: their times, what each waits for, and the transfers between memories."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from costmodel.common.names import UniqueNames
from costmodel.estimator.members import Timer
from costmodel.hardware.cluster import Cluster, Link
from costmodel.ir.program import Program, Step, Value
from costmodel.ir.tensor import tensor
from costmodel.ir.work import Kind, Work
from costmodel.runtimes.kernel import Kernel
from costmodel.schedule.scheduler import Task
from costmodel.timing.link import transfer_time
from costmodel.timing.model import Timing

HOST = "host"


@dataclass(slots=True, eq=False, kw_only=True)
class Job(Task):
    kernel: Kernel = field(repr=False)
    timing: Timing = field(repr=False)
    #: The memory that its results land in; "" for the host's.
    device: str
    #: The kernel's operands, or their copies on this device.
    reads: Sequence[Value | None] = field(repr=False)


class JobList:
    """Kernels must be added in topological order."""

    def __init__(
        self,
        program: Program,
        cluster: Cluster | None,
        homes: Mapping[Value, str],
        host_links: Mapping[str, Link],
    ) -> None:
        self.jobs: list[Job] = []
        self._cluster, self._homes, self._host_links = cluster, homes, host_links
        self._inputs, self._outputs = set(program.inputs), program.outputs
        self._makers: dict[Value, Job] = {}
        self._copies: dict[tuple[Value, str], Value] = {}

    def add(self, kernels: Iterable[Kernel], device: str, timer: Timer) -> None:
        makers, jobs, time = self._makers, self.jobs, timer.time
        may_transfer = self._cluster is not None or bool(self._host_links)
        previous: Job | None = None
        # Equal layers share one Work, and its identity is far quicker to hash than its fields.
        timings: dict[int, Timing] = {}
        for kernel in kernels:
            main, reads = kernel.steps[0], kernel.inputs
            repeats, priority = main.repeats, main.priority
            if may_transfer:
                reads = tuple([value and self._brought(value, device, main) for value in reads])
            needs = [makers[value] for value in reads if value in makers]
            for step in kernel.steps:
                if step.after:
                    needs += [makers[value] for value in step.after if value in makers]
                if step.priority < priority:
                    priority = step.priority
            if kernel.inserted and not needs and previous:
                # A weight's cast is ready from the start, but a runtime makes it only when it gets there.
                needs.append(previous)
            timing = timings.get(id(kernel.work)) or timings.setdefault(id(kernel.work), time(kernel.work))
            if kernel.elided:
                # The host still makes the call.
                timing = Timing(0.0, 0.0, 0.0, "none", timing.issue_s)
            previous = job = Job(
                kernel.name,
                device,
                timing.time_s * repeats,
                needs,
                priority,
                False,
                repeats,
                timing.issue_s * repeats,
                kernel=kernel,
                timing=timing,
                device=device,
                reads=reads,
            )
            jobs.append(job)
            for value in kernel.outputs:
                makers[value] = job

    def finish(self) -> list[Job]:
        """With the outputs sent back to the host, and every name unique."""
        for value in dict.fromkeys(self._outputs):
            maker = self._makers.get(value)
            if maker and (link := self._host_links.get(maker.device)):
                self._transfer("DeviceToHost", value, maker.device, "", link, maker.kernel.steps[0], 1)
        if len({job.name for job in self.jobs}) < len(self.jobs):
            wishes = [
                ("", f"{job.name}:{job.kernel.op}") if job.kernel.inserted else (job.name, job.name)
                for job in self.jobs
            ]
            for job, name in zip(self.jobs, UniqueNames().claim_all(wishes), strict=True):
                job.name = name
        return self.jobs

    def _brought(self, value: Value, device: str, reader: Step) -> Value:
        """`value` in the memory of `device`. It is sent there once, however many kernels read it."""
        if (value, device) in self._copies:
            return self._copies[value, device]
        maker = self._makers.get(value)
        source = maker.device if maker else self._homes.get(value)
        if source is None or source == device:
            link = self._host_links.get(device) if value in self._inputs else None
            return self._transfer("HostToDevice", value, "", device, link, reader, 1) if link else value
        assert self._cluster is not None
        sent = value if maker else self._brought(value, source, reader)
        link, repeats = self._cluster.link(source, device), min(maker.repeats if maker else 1, reader.repeats)
        copy = self._copies[value, device] = self._transfer(
            "Transfer", sent, source, device, link, reader, repeats
        )
        return copy

    def _transfer(
        self, op: str, value: Value, source: str, target: str, link: Link, served: Step, repeats: int
    ) -> Value:
        sent, lane = value.tensor, f"{source or HOST}->{target or HOST}"
        copy = Value(value.name, tensor(sent.dtype, sent.shape) if sent.constant else sent)
        work = Work(Kind.COPY, sent.dtype, writes=(sent.bytes,), elements=sent.size)
        kernel = Kernel(f"{value.name}:{lane}", op, work, (served,), (value,), (copy,), inserted=True)
        timing = transfer_time(link, sent.bytes)
        job = self._makers[copy] = Job(
            kernel.name,
            lane,
            timing.time_s * repeats,
            [self._makers[value]] if value in self._makers else [],
            served.priority,
            True,
            repeats,
            kernel=kernel,
            timing=timing,
            device=target,
            reads=(value if source else None,),
        )
        self.jobs.append(job)
        self._copies[value, target] = copy
        return copy
