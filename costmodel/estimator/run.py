"""One scheduled run, and everything that can be read off it. Each part is worked out on first use."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from math import inf

from costmodel.common.cache import Cache
from costmodel.common.caveats import Caveat
from costmodel.estimator import attribution, training
from costmodel.estimator.attribution import Charge
from costmodel.estimator.fallback import FallbackRow, refused_by
from costmodel.estimator.footprint import Footprint
from costmodel.estimator.lowering import HOST, Lowered
from costmodel.estimator.module_paths import modules_of
from costmodel.estimator.options import Options
from costmodel.estimator.result_rows import (
    BufferRow,
    CaveatRow,
    KernelRow,
    LaneRow,
    MemoryRow,
    NodeRow,
    PoolRow,
    SpanRow,
    TensorRow,
)
from costmodel.estimator.setup import DeviceSetup
from costmodel.estimator.tasks import KernelTask
from costmodel.frontends.checked_graph import CheckedGraph
from costmodel.hardware.cluster import Cluster
from costmodel.ir.node import Node
from costmodel.ir.patterns import is_conversion
from costmodel.ir.program import Program
from costmodel.ir.step import Step, Value
from costmodel.ir.tensor import Shape
from costmodel.ir.work import Kind
from costmodel.ops.parameters import count_parameters
from costmodel.schedule.liveness import Moment
from costmodel.timing.model import TimeModel


@dataclass(eq=False)
class Run:
    #: As stored, before any what-if.
    stored: Program
    lowered: Lowered
    setups: Sequence[DeviceSetup]
    models: Sequence[TimeModel]
    order: Sequence[KernelTask]
    cluster: Cluster | None
    cache: Cache
    #: None: it is inference.
    step: training.StepFacts | None = None
    #: The graph and the options, with which `refine` estimates it again on a corrected spec.
    asked: tuple[CheckedGraph, Options] | None = None

    def __post_init__(self) -> None:
        self.program, self.work = self.lowered.program, self.setups[0].target.work
        #: The memories' names, with the host's last.
        self._names = [*(setup.name for setup in self.setups), HOST]

    @cached_property
    def latency_s(self) -> float:
        return max([task.end_s for task in self.order], default=0.0)

    @cached_property
    def counts(self) -> tuple[int, int]:
        """(macs, flops), of the whole model and batch."""
        runs: Counter[Node] = Counter()
        layout = None if self.step else self.setups[0].layout
        for step in (self.stored if layout else self.program).steps:
            if not (step.folded or step.inserted or (layout and step.is_static)):
                runs[step.node] += step.repeats * (layout.parallel.dp if layout else 1)
        works = [(self.work(node), count) for node, count in runs.items()]
        return sum(work.macs * n for work, n in works), sum(work.flops * n for work, n in works)

    @property
    def parameters(self) -> int:
        return count_parameters(self.stored)

    @property
    def weight_bytes(self) -> int:
        if self.setups[0].layout:
            return max(self.lowered.weight_bytes)
        return sum(value.tensor.bytes for value in set(self.program.weights))

    @property
    def host_wait_s(self) -> float:
        return sum([task.wait_s for task in self.order], 0.0)

    @cached_property
    def caveats(self) -> dict[str, tuple[Caveat, ...]]:
        key = ("caveats", self.program)
        own = self.cache.stage(key, lambda: attribution.own_caveats(self.program, self.work), len)
        if self.stranded:
            own = own | {name: (*own.get(name, ()), caveat) for name, caveat in self.stranded.items()}
        return attribution.caveats_of(self.program, self.order, own)

    @cached_property
    def stranded(self) -> dict[str, Caveat]:
        """The nodes that run on an accelerator which lacks them."""
        refused = [refused_by(setup, self.program) for setup in self.setups]
        return {
            step.name: caveat
            for kernel in (self.lowered.kernels if any(refused) else ())
            for step in (() if kernel.inserted else kernel.steps)
            if (caveat := refused[kernel.device].get(step))
        }

    @property
    def period_s(self) -> float:
        """Between runs that follow one another: the time for which one keeps its busiest lane."""
        if any(task.stalls_host for task in self.order):
            return self.latency_s
        overheads_s = {
            f"{setup.name}:{HOST}" if setup.is_launched else setup.name: model.run_overhead_s
            for setup, model in zip(self.setups, self.models, strict=True)
        }
        busy_s = [lane.busy_s + overheads_s.get(lane.name, 0.0) for lane in self.lane_rows() if lane.busy_s]
        return min(max(busy_s, default=0.0), self.latency_s)

    @cached_property
    def critical(self) -> tuple[list[str], float]:
        return attribution.critical_path(self.program, self.order, self._charges)

    def share_of(self, nodes: Iterable[str]) -> float:
        time_s = sum(self._charges[name].time_s for name in nodes if name in self._charges)
        return min(time_s / self._serial_s, 1.0) if time_s else 0.0

    def time_by_bound(self) -> dict[str, float]:
        """Longest first. Waiting for the host counts as launch time."""
        times_s: dict[str, float] = {"launch": sum(task.wait_s for task in self.order)}
        for task in self.order:
            times_s[task.timing.bound] = times_s.get(task.timing.bound, 0.0) + task.duration_s
        return {bound: s for bound, s in sorted(times_s.items(), key=lambda item: -item[1]) if s}

    def time_by_phase(self) -> dict[str, float]:
        return training.time_by_phase(self.order, self.latency_s)

    def memory_by_kind(self) -> dict[str, int]:
        """At the peak."""
        footprint = self.footprint
        return training.memory_by_kind(
            self.lowered.weight_bytes[0], footprint.buffers[0], footprint.peaks[0].moment
        )

    @property
    def mfu(self) -> float:
        peak_flops = training.peak_flops_per_s(self.order, self.setups[0]) * self.latency_s
        return 2 * training.model_macs(self.program, self.work) / peak_flops if peak_flops else 0.0

    def edges(self) -> list[tuple[str, str]]:
        sources = {value: name for name, value in self.program.sources.items()}
        pairs = (
            (producer.name if (producer := self.program.producer(value)) else sources.get(value), step.name)
            for step in self.program.steps
            for value in (*step.inputs, *step.after)
            if value
        )
        return list(dict.fromkeys((a, b) for a, b in pairs if a is not None and a != b))

    def node_rows(self) -> Iterator[NodeRow]:
        only = self._names[0] if len(self.setups) == 1 else ""
        for name, value in self.program.sources.items():
            op = "Weight" if value.tensor.constant else "Input"
            device = self._names[self.lowered.homes[value]] if value in self.lowered.homes else only
            shapes, names = (value.tensor.shape,), (value.name,)
            no_cost = (0, 0, 0, 0.0, 0.0, 0.0, 0.0, 0.0, "none", False)
            yield NodeRow(name, op, device, "", *no_cost, (), shapes, 1, "", (), names)
        for step in self.program.steps:
            if not step.inserted:
                yield self._node_row(step, only)

    def _node_row(self, step: Step, only_device: str) -> NodeRow:
        charge, repeats = self._charges.get(step.name) or Charge(), step.repeats
        task, work = charge.task, None if step.folded else self.work(step.node)
        return NodeRow(
            step.name,
            step.node.op,
            self._names[task.kernel.device] if task else only_device,
            task.name if task and not task.kernel.elided else "",
            work.macs * repeats if work else 0,
            work.flops * repeats if work else 0,
            work.bytes * repeats if work else 0,
            charge.compute_s,
            charge.memory_s,
            charge.time_s,
            charge.start_s,
            charge.end_s,
            task.timing.bound if task else "none",
            step.name in self.caveats,
            tuple([operand.shape for operand in step.node.inputs if operand]),
            step.node.output_shapes,
            repeats,
            self._modules[step.name],
            tuple([self._before_conversion(value).name for value in step.inputs if value]),
            tuple([value.name for value in step.outputs]),
        )

    def _before_conversion(self, value: Value) -> Value:
        step = self.program.producer(value)
        return step.input(0) if step and is_conversion(step) else value

    def kernel_rows(self) -> Iterator[KernelRow]:
        _ = self.pool_rows  # numbers the blocks
        shown = [task for task in self.order if not task.kernel.elided]
        for task in sorted(shown, key=lambda task: task.start_s):
            kernel, work, repeats = task.kernel, task.kernel.work, task.repeats
            buffer = self.footprint.result_buffers.get(kernel)
            yield KernelRow(
                task.name,
                kernel.op,
                tuple(dict.fromkeys(step.name for step in kernel.steps)),
                task.lane,
                repeats,
                task.start_s,
                task.end_s,
                task.duration_s,
                task.timing.bound,
                self._names[kernel.device],
                kernel.inserted,
                task.timing.compute_s * repeats,
                task.timing.memory_s * repeats,
                task.wait_s,
                task.issue_s,
                task.issued_s,
                work.macs * repeats,
                work.flops * repeats,
                work.bytes * repeats,
                work.dtype,
                tuple([value.tensor.shape for value in kernel.inputs if value]),
                tuple([value.tensor.shape for value in kernel.outputs]),
                tuple([value.name for value in kernel.outputs]),
                self._modules.get(kernel.steps[0].name, kernel.steps[0].module),
                *_window(task),
                buffer.block if buffer else None,
                kernel.steps[0].phase.value,
            )

    def fallback_rows(self) -> Iterator[FallbackRow]:
        fallbacks = self.lowered.fallbacks
        transfers_s = dict.fromkeys(fallbacks, 0.0)
        for task in self.order if fallbacks else ():
            if task.is_transfer and task.kernel.op == "Transfer":
                ends = (task.kernel.steps[0], self.program.producer(task.kernel.inputs[0]))
                if name := next((step.name for step in ends if step and step.name in fallbacks), None):
                    transfers_s[name] += task.duration_s
        for step in self.program.steps if fallbacks else ():
            if step.name in fallbacks and not step.inserted:
                charge, transfer_s = self._charges.get(step.name) or Charge(), transfers_s[step.name]
                own_s = max(charge.time_s - charge.transfer_s, 0.0)
                share = (own_s + transfer_s) / (self._serial_s or inf)
                yield FallbackRow(step.name, step.node.op, *fallbacks[step.name], own_s, transfer_s, share)

    def span_rows(self) -> Iterator[SpanRow]:
        return iter(())

    def tensor_rows(self) -> Iterator[TensorRow]:
        for name, value in self.program.values.items():
            yield TensorRow(name, value.tensor.shape, value.tensor.dtype, value.tensor.bytes)

    def lane_rows(self) -> Iterator[LaneRow]:
        busy_s = {(setup.name, "device"): 0.0 for setup in self.setups}
        for task in self.order:
            lane = (task.lane, "link" if task.is_transfer else "device")
            busy_s[lane] = busy_s.get(lane, 0.0) + task.duration_s
            if task.issue_s:
                host = (f"{task.lane}:{HOST}", "host")
                busy_s[host] = busy_s.get(host, 0.0) + task.issue_s
        for (name, kind), seconds in busy_s.items():
            yield LaneRow(name, kind, seconds, min(seconds / self.latency_s, 1.0) if self.latency_s else 0.0)

    def memory_rows(self) -> Iterator[MemoryRow]:
        for device, setup in enumerate(self.setups):
            weights, peak = self.lowered.weight_bytes[device], self.footprint.peaks[device]
            total, capacity = weights + peak.bytes, setup.device.usable_memory_bytes
            needed = self.reserved_bytes[device] + (setup.runtime.context_bytes(setup.device) if total else 0)
            fits = None if capacity is None else needed <= capacity
            peak_s = self._time_s(peak.moment)
            yield MemoryRow(setup.name, capacity, weights, peak.bytes, total, needed - total, fits, peak_s)

    @cached_property
    def reserved_bytes(self) -> list[int]:
        """By device: the weights, and all that the allocator holds for the activations."""
        reserved = []
        for device, (setup, weights) in enumerate(zip(self.setups, self.lowered.weight_bytes, strict=True)):
            room = (
                (setup.device.usable_memory_bytes or inf)
                - setup.runtime.context_bytes(setup.device)
                - weights
            )
            reserved.append(weights + self.footprint.held_bytes(device, room))
        return reserved

    @property
    def tf32(self) -> str:
        """Which of the float32 products ran in TF32."""
        types = {cost.work.dtype for cost in self.lowered.costs if cost.work.matrix_flops}
        if "tf32" not in types:
            return "off"
        return "all" if any(Kind.GEMM in setup.target.tf32 for setup in self.setups) else "convolutions"

    @cached_property
    def pool_rows(self) -> list[PoolRow]:
        return [PoolRow(name, *use) for name, use in zip(self._names, self.footprint.pools, strict=False)]

    def buffer_rows(self) -> Iterator[BufferRow]:
        _ = self.pool_rows  # numbers the blocks
        footprint, time_s = self.footprint, self._time_s
        for device, buffers, top in zip(self._names, footprint.buffers, footprint.peaks, strict=False):
            peak = top.moment
            for b in buffers:
                life_s = time_s(b.born), time_s(b.dies)
                is_live, kind = b.born <= peak <= b.dies, training.KIND_OF_ROLE[b.role]
                yield BufferRow(b.tensor, device, b.bytes, *life_s, b.block, is_live, kind)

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
    def _events(self) -> Sequence[int]:
        """Task i's start is event 2i and its end 2i + 1. They are sorted by time, then by number."""
        events = range(2 * len(self.order))
        if len(self.setups) == 1 and not any(cost.link for cost in self.lowered.costs):
            return events
        return tuple(sorted(events, key=self._event_s))

    def _event_s(self, event: int) -> float:
        task = self.order[event // 2]
        return task.end_s if event % 2 else task.start_s

    def _time_s(self, moment: Moment) -> float:
        """Moments count the events from 1, between the run's beginning and its end."""
        if moment > len(self._events):
            return self.latency_s
        return self._event_s(self._events[moment - 1]) if moment else 0.0

    @cached_property
    def footprint(self) -> Footprint:
        kernels = tuple([task.kernel for task in self.order])

        def follow() -> Footprint:
            moments = [0] * len(self._events)
            for moment, event in enumerate(self._events, start=1):
                moments[event] = moment
            return Footprint(self.lowered, kernels, list(zip(moments[::2], moments[1::2], strict=True)))

        return self.cache.stage(
            ("footprint", self.lowered, kernels, self._events), follow, lambda _: len(kernels)
        )


def _window(task: KernelTask) -> tuple[Shape, Shape, Shape, Shape]:
    """The kernel shape, strides, pads and dilations of a convolution or pool."""
    if task.kernel.inserted:
        return (), (), (), ()
    attrs = task.kernel.steps[0].node.attrs
    kernel, strides, pads, dilations = (
        value if isinstance(value := attrs.get(name), tuple) else ()
        for name in ("kernel_shape", "strides", "pads", "dilations")
    )
    conv = task.kernel.work.conv
    return (conv.kernel, conv.strides, pads, conv.dilations) if conv else (kernel, strides, pads, dilations)
