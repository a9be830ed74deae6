"""From a program to kernels: each region through its runtime, with the transfers between memories."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from costmodel.common.names import UniqueNames
from costmodel.estimator.fallback import Fallback, use_own_floats
from costmodel.estimator.placement import Placement
from costmodel.estimator.setup import DeviceSetup, check_size
from costmodel.estimator.weights import weight_bytes_by_device
from costmodel.hardware.cluster import Cluster, Link
from costmodel.ir.node import Node
from costmodel.ir.program import Program
from costmodel.ir.step import Step, Value
from costmodel.ir.tensor import tensor
from costmodel.ir.work import Kind, Work
from costmodel.ops.counting import work as bytes_only_work
from costmodel.runtimes.runtime import Allocator

HOST = "host"
#: Kernels name devices by their place in the estimate, so that like devices can share them.
HOST_MEMORY = -1


class Cost(NamedTuple):
    """What is timed once for all the kernels that have it."""

    device: int
    work: Work
    #: Of one of those kernels. A transfer has none, but has a link and a lane.
    node: Node | None
    link: Link | None = None
    lane: str = ""
    elided: bool = False
    #: For a copy from or to the host's memory, the device at its other end.
    host_of: int | None = None


@dataclass(slots=True, eq=False)
class Kernel:
    name: str
    #: As the runtime's own profiler would call it.
    op: str
    work: Work
    #: The model's steps that it stands for, the main one first. An inserted kernel names the one it serves.
    steps: tuple[Step, ...]
    #: Its operands, or their copies on its device.
    inputs: Sequence[Value | None]
    outputs: tuple[Value, ...]
    #: The memory that its results land in.
    device: int
    #: Places in `Lowered.costs`, and in `Lowered.kernels`.
    cost: int
    needs: list[int]
    repeats: int
    priority: float
    inserted: bool
    elided: bool = False


@dataclass(eq=False)
class Lowered:
    """All of an estimate that does not depend on how fast the devices are."""

    program: Program
    #: In topological order, each with a name of its own.
    kernels: list[Kernel]
    costs: list[Cost]
    homes: Mapping[Value, int]
    #: By device.
    weight_bytes: list[int]
    allocators: list[Allocator | None]
    fallbacks: Mapping[str, Fallback] = field(default_factory=dict)


def lower(
    program: Program,
    setups: Sequence[DeviceSetup],
    placement: Placement,
    cluster: Cluster | None,
    host_links: Mapping[int, Link],
) -> Lowered:
    linker = _Linker(program, [setup.name for setup in setups], cluster, placement.homes, host_links)
    trains = setups[0].settings.training is not None
    # A backward kernel reads what a forward one left, strides and all, so a training step is one region.
    regions = [(0, _running(program), program.kept)] if trains else _regions(program, placement.steps)
    for device, steps, kept in regions:
        linker.add(_kernel_steps(program, steps, kept, setups[device]), device, setups[device])
    weight_bytes = weight_bytes_by_device(program, len(setups), placement.steps, placement.homes)
    return Lowered(
        program,
        linker.finish(),
        linker.costs,
        placement.homes,
        weight_bytes,
        [setup.runtime.allocator for setup in setups],
        placement.fallbacks,
    )


def _kernel_steps(program: Program, steps: list[Step], kept: set[Value], setup: DeviceSetup) -> list[Step]:
    """A step for each kernel of one region."""
    if setup.runtime.lower is None or steps[0].conflicted:
        return steps
    region = program.region(steps, kept)
    for step in region.steps:
        if step.last_node.name or ((step.origin or step).time_s is not None and not step.inserted):
            region.pin(step)
    use_own_floats(region, setup)
    setup.runtime.lower(region, setup.target)
    return region.steps


def _running(program: Program) -> list[Step]:
    return [step for step in program.steps if not step.folded]


def _regions(program: Program, placed: Mapping[Step, int]) -> list[tuple[int, list[Step], set[Value]]]:
    """The steps that may fuse, with their device and the values needed outside, in an order to run in.

    A step's stage counts the borders on the way to it: another device, a loop's edge, a control dependency.
    Steps of one stage cannot lead to each other through another region, so fusing them makes no cycle.
    """
    steps, kept = _running(program), program.kept.copy()
    if not placed and not any(step.after or step.repeats != 1 or step.conflicted for step in steps):
        return [(0, steps, kept)] if steps else []
    keys: dict[Value | None, tuple[int, int, int, bool]] = {}
    grouped: dict[tuple[int, int, int, bool], list[Step]] = {}
    for step in steps:
        where = (placed.get(step, 0), step.repeats, step.conflicted)
        read = [(value, keys[value]) for value in step.inputs if value and value in keys]
        stages = [key[0] + (key[1:] != where) for _, key in read]
        stages += [keys[value][0] + 1 for value in step.after if value in keys]
        own = (max(stages, default=0), *where)
        keys.update(dict.fromkeys(step.outputs, own))
        grouped.setdefault(own, []).append(step)
        kept.update(step.after, [value for value, key in read if key != own])
    return [(key[1], grouped[key], kept) for key in sorted(grouped)]


class _Linker:
    """Gives each kernel what it waits for. Regions must be added in topological order."""

    def __init__(
        self,
        program: Program,
        names: Sequence[str],
        cluster: Cluster | None,
        homes: Mapping[Value, int],
        host_links: Mapping[int, Link],
    ) -> None:
        self.costs: list[Cost] = []
        self._kernels: list[Kernel] = []
        self._names, self._cluster, self._homes, self._host_links = [*names, HOST], cluster, homes, host_links
        self._inputs, self._outputs = set(program.inputs), program.outputs
        self._is_traced = bool(program.calls)
        self._makers: dict[Value | None, int] = {}
        self._copies: dict[tuple[Value, int], Value] = {}

    def add(self, steps: list[Step], device: int, setup: DeviceSetup) -> None:
        makers, kernels, work_of = self._makers, self._kernels, setup.target.work
        may_transfer = self._cluster is not None or bool(self._host_links)
        # Autograd's order decides what is alive, so a training step's kernels run as they are issued.
        in_order = setup.settings.training is not None or (self._is_traced and setup.runtime.keeps_order)
        first, previous = True, 0
        # Equal layers share one Work, and its identity is far quicker to hash than its fields.
        costs: dict[tuple[int, bool], tuple[int, Work]] = {}
        for step in steps:
            sources, reads = step.sources(), step.inputs
            main = sources[0]
            work = step.work or (
                bytes_only_work(step.node, Kind.OTHER) if main.conflicted else work_of(step.node)
            )
            if main.time_s is not None and not step.inserted:
                work = work._replace(time_s=main.time_s)
            if may_transfer:
                reads = [value and self._brought(value, device, main) for value in reads]
            needs, priority = [], main.priority
            for value in reads:
                if value in makers:
                    needs.append(makers[value])
            for source in sources:
                if source.after:
                    needs += [makers[value] for value in source.after if value in makers]
                if source.priority < priority:
                    priority = source.priority
            if not first and (in_order or (step.inserted and not needs)):
                # A weight's cast is ready from the start, but a runtime makes it only when it gets there.
                needs.append(previous)
            key = (id(work), step.elided)
            if key not in costs:
                costs[key] = self._new_cost(step, work, device, setup), work
            cost, first, previous = costs[key][0], False, len(kernels)
            for value in step.outputs:
                makers[value] = previous
            kernels.append(
                Kernel(
                    step.name, step.label or step.op_name, self.costs[cost].work, sources, reads,
                    step.outputs, device, cost, needs, main.repeats, priority, step.inserted, step.elided,
                )
            )  # fmt: skip

    def finish(self) -> list[Kernel]:
        """With the outputs sent back to the host, and every name unique."""
        kernels = self._kernels
        for value in dict.fromkeys(self._outputs):
            maker = kernels[self._makers[value]] if value in self._makers else None
            if maker and (link := self._host_links.get(maker.device)):
                self._transfer("DeviceToHost", value, maker.device, HOST_MEMORY, link, maker.steps[0], 1)
        if len({kernel.name for kernel in kernels}) < len(kernels):
            wishes = [("", f"{k.name}:{k.op}") if k.inserted else (k.name, k.name) for k in kernels]
            for kernel, name in zip(kernels, UniqueNames().claim_all(wishes), strict=True):
                kernel.name = name
        return kernels

    def _new_cost(self, step: Step, work: Work, device: int, setup: DeviceSetup) -> int:
        check_size(work)
        self.costs.append(Cost(device, setup.target.in_arithmetic_type(work), step.node, elided=step.elided))
        return len(self.costs) - 1

    def _brought(self, value: Value, device: int, reader: Step) -> Value:
        """`value` in the memory of `device`. It is sent there once, however many kernels read it."""
        if (value, device) in self._copies:
            return self._copies[value, device]
        maker = self._kernels[self._makers[value]] if value in self._makers else None
        source = maker.device if maker else self._homes.get(value)
        if source is None or source == device:
            link = self._host_links.get(device) if value in self._inputs else None
            return (
                self._transfer("HostToDevice", value, HOST_MEMORY, device, link, reader, 1) if link else value
            )
        assert self._cluster is not None
        sent = value if maker else self._brought(value, source, reader)
        link = self._cluster.link(self._names[source], self._names[device])
        repeats = min(maker.repeats if maker else 1, reader.repeats)
        self._copies[value, device] = self._transfer("Transfer", sent, source, device, link, reader, repeats)
        return self._copies[value, device]

    def _transfer(
        self, op: str, value: Value, source: int, target: int, link: Link, served: Step, repeats: int
    ) -> Value:
        sent, lane = value.tensor, f"{self._names[source]}->{self._names[target]}"
        copy = Value(value.name, tensor(sent.dtype, sent.shape) if sent.constant else sent)
        work = Work(Kind.COPY, sent.dtype, writes=(sent.bytes,), elements=sent.size)
        check_size(work)
        needs = [self._makers[value]] if value in self._makers else []
        self._makers[copy], self._copies[value, target] = len(self._kernels), copy
        self._kernels.append(
            Kernel(
                f"{value.name}:{lane}", op, work, (served,), [value], (copy,),
                target, len(self.costs), needs, repeats, served.priority, inserted=True,
            )
        )  # fmt: skip
        host_of = target if source == HOST_MEMORY else source if target == HOST_MEMORY else None
        self.costs.append(Cost(target, work, None, link, lane, host_of=host_of))
        return copy
