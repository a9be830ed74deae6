"""One scheduled run, and everything that can be read off it. Each part is worked out on first use."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from costmodel.common.caveats import Caveat
from costmodel.estimator import attribution
from costmodel.estimator.attribution import Charge, bound_of
from costmodel.estimator.footprint import Footprint
from costmodel.estimator.jobs import HOST, Job
from costmodel.estimator.members import Member
from costmodel.estimator.module_paths import modules_of
from costmodel.estimator.result_rows import (
    BufferRow,
    CaveatRow,
    KernelRow,
    LaneRow,
    MemoryRow,
    NodeRow,
    PoolRow,
    TensorRow,
)
from costmodel.ir.node import Node
from costmodel.ir.program import Program, Step, Value
from costmodel.ir.tensor import Shape
from costmodel.ir.work import Work
from costmodel.ops.parameters import count_parameters
from costmodel.runtimes.precision import before_conversion
from costmodel.schedule.liveness import Peak, peak_of, pool


@dataclass(eq=False)
class Run:
    #: As stored, and after any what-if.
    stored: Program
    program: Program
    members: Mapping[str, Member]
    homes: Mapping[Value, str]
    weight_bytes_by_device: Mapping[str, int]
    order: Sequence[Job]
    work: Callable[[Node], Work]

    @cached_property
    def latency_s(self) -> float:
        return max([job.end_s for job in self.order], default=0.0)

    @cached_property
    def counts(self) -> tuple[int, int]:
        """(macs, flops)"""
        runs: Counter[Node] = Counter()
        for step in self.program.steps:
            if not (step.folded or step.inserted):
                runs[step.node] += step.repeats
        works = [(self.work(node), count) for node, count in runs.items()]
        return sum(work.macs * n for work, n in works), sum(work.flops * n for work, n in works)

    @property
    def parameters(self) -> int:
        return count_parameters(self.stored)

    @property
    def weight_bytes(self) -> int:
        return sum(value.tensor.bytes for value in set(self.program.weights))

    @cached_property
    def caveats(self) -> dict[str, tuple[Caveat, ...]]:
        return attribution.caveats_of(self.program, self.order, self.work)

    @cached_property
    def critical(self) -> tuple[list[str], float]:
        return attribution.critical_path(self.program, self.order, self._charges)

    def share_of(self, nodes: Iterable[str]) -> float:
        time_s = sum(self._charges[name].time_s for name in nodes if name in self._charges)
        return min(time_s / self._serial_s, 1.0) if time_s else 0.0

    def time_by_bound(self) -> dict[str, float]:
        """Longest first. Waiting for the host counts as launch time."""
        times_s: dict[str, float] = {"launch": sum(job.wait_s for job in self.order)}
        for job in self.order:
            times_s[job.timing.bound] = times_s.get(job.timing.bound, 0.0) + job.duration_s
        return {bound: s for bound, s in sorted(times_s.items(), key=lambda item: -item[1]) if s}

    def edges(self) -> list[tuple[str, str]]:
        sources = {value: name for name, value in self.program.sources.items()}
        pairs = (
            (value.producer.name if value.producer else sources.get(value), step.name)
            for step in self.program.steps
            for value in (*step.inputs, *step.after)
            if value
        )
        return list(dict.fromkeys((a, b) for a, b in pairs if a is not None and a != b))

    def node_rows(self) -> Iterator[NodeRow]:
        only = next(iter(self.members)) if len(self.members) == 1 else ""
        for name, value in self.program.sources.items():
            op, device = "Weight" if value.tensor.constant else "Input", self.homes.get(value, only)
            shapes, names = (value.tensor.shape,), (value.name,)
            no_cost = (0, 0, 0, 0.0, 0.0, 0.0, 0.0, 0.0, "none", False)
            yield NodeRow(name, op, device, "", *no_cost, (), shapes, 1, "", (), names)
        for step in self.program.steps:
            if not step.inserted:
                yield self._node_row(step, only)

    def _node_row(self, step: Step, only_device: str) -> NodeRow:
        charge, repeats = self._charges.get(step.name) or Charge(), step.repeats
        job, work = charge.job, None if step.folded else self.work(step.node)
        return NodeRow(
            step.name,
            step.node.op,
            job.device if job else only_device,
            job.name if job and not job.kernel.elided else "",
            work.macs * repeats if work else 0,
            work.flops * repeats if work else 0,
            work.bytes * repeats if work else 0,
            charge.compute_s,
            charge.memory_s,
            charge.time_s,
            charge.start_s,
            charge.end_s,
            bound_of(job) if job else "none",
            step.name in self.caveats,
            tuple([operand.shape for operand in step.node.inputs if operand]),
            step.node.output_shapes,
            repeats,
            self._modules[step.name],
            tuple([before_conversion(value).name for value in step.inputs if value]),
            tuple([value.name for value in step.outputs]),
        )

    def kernel_rows(self) -> Iterator[KernelRow]:
        _ = self.pool_rows  # numbers the blocks
        shown = [job for job in self.order if not job.kernel.elided]
        for job in sorted(shown, key=lambda job: job.start_s):
            kernel, work, repeats = job.kernel, job.kernel.work, job.repeats
            buffer = self._footprint.result_buffers.get(job)
            yield KernelRow(
                job.name,
                kernel.op,
                tuple(dict.fromkeys(step.name for step in kernel.steps)),
                job.lane,
                repeats,
                job.start_s,
                job.end_s,
                job.wait_s + job.duration_s,
                bound_of(job),
                job.device or HOST,
                kernel.inserted,
                job.timing.compute_s * repeats,
                job.timing.memory_s * repeats,
                job.wait_s,
                job.issue_s,
                job.issued_s,
                work.macs * repeats,
                work.flops * repeats,
                work.bytes * repeats,
                work.dtype,
                tuple([value.tensor.shape for value in kernel.inputs if value]),
                tuple([value.tensor.shape for value in kernel.outputs]),
                tuple([value.name for value in kernel.outputs]),
                self._modules[kernel.steps[0].name],
                *_window(job),
                buffer.block if buffer else None,
            )

    def tensor_rows(self) -> Iterator[TensorRow]:
        for name, value in self.program.values.items():
            yield TensorRow(name, value.tensor.shape, value.tensor.dtype, value.tensor.bytes)

    def lane_rows(self) -> Iterator[LaneRow]:
        busy_s = {(name, "device"): 0.0 for name in self.members}
        for job in self.order:
            lane = (job.lane, "link" if job.is_transfer else "device")
            busy_s[lane] = busy_s.get(lane, 0.0) + job.duration_s
            if job.issue_s:
                host = (f"{job.lane}:{HOST}", "host")
                busy_s[host] = busy_s.get(host, 0.0) + job.issue_s
        for (name, kind), seconds in busy_s.items():
            yield LaneRow(name, kind, seconds, min(seconds / self.latency_s, 1.0) if self.latency_s else 0.0)

    def memory_rows(self) -> Iterator[MemoryRow]:
        for name, member in self.members.items():
            weights, peak = self.weight_bytes_by_device[name], self._peaks[name]
            total, capacity = weights + peak.bytes, member.device.memory_bytes
            reserve = member.runtime.reserve_bytes(member.device, weights, peak.bytes) if total else 0
            fits = None if capacity is None else total + reserve <= capacity
            yield MemoryRow(name, capacity, weights, peak.bytes, total, reserve, fits, peak.moment[0])

    @cached_property
    def pool_rows(self) -> list[PoolRow]:
        return [PoolRow(name, *pool(buffers)) for name, buffers in self._footprint.buffers.items()]

    def buffer_rows(self) -> Iterator[BufferRow]:
        _ = self.pool_rows  # numbers the blocks
        for device, buffers in self._footprint.buffers.items():
            peak = self._peaks[device].moment
            for b in buffers:
                yield BufferRow(
                    b.tensor, device, b.bytes, b.born[0], b.dies[0], b.block, b.born <= peak <= b.dies
                )

    def caveat_rows(self) -> Iterator[CaveatRow]:
        reached: dict[Caveat, list[str]] = {}
        for name, caveats in self.caveats.items():
            for caveat in caveats:
                reached.setdefault(caveat, []).append(name)
        for (reason, detail, fix), names in reached.items():
            yield CaveatRow(str(reason), detail, fix, tuple(names), self.share_of(names))

    @cached_property
    def _charges(self) -> dict[str, Charge]:
        return attribution.charges_of(self.order, self.work)

    @cached_property
    def _serial_s(self) -> float:
        return sum(charge.time_s for charge in self._charges.values())

    @cached_property
    def _modules(self) -> dict[str, str]:
        return modules_of(self.program)

    @cached_property
    def _footprint(self) -> Footprint:
        return Footprint(self.program, self.order, list(self.members), self.homes)

    @cached_property
    def _peaks(self) -> dict[str, Peak]:
        return {name: peak_of(buffers) for name, buffers in self._footprint.buffers.items()}


def _window(job: Job) -> tuple[Shape, Shape, Shape, Shape]:
    """The kernel shape, strides, pads and dilations of a convolution or pool."""
    if job.kernel.inserted:
        return (), (), (), ()
    attrs = job.kernel.steps[0].node.attrs
    kernel, strides, pads, dilations = (
        value if isinstance(value := attrs.get(name), tuple) else ()
        for name in ("kernel_shape", "strides", "pads", "dilations")
    )
    conv = job.kernel.work.conv
    return (conv.kernel, conv.strides, pads, conv.dilations) if conv else (kernel, strides, pads, dilations)
