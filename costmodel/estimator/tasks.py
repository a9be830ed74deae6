"""From kernels to the scheduler's tasks: each with its time and its lane."""

from collections.abc import Sequence

from costmodel.estimator.lowering import HOST_MEMORY, Cost, Kernel, Lowered
from costmodel.estimator.setup import DeviceSetup, Timer
from costmodel.schedule.scheduler import Task
from costmodel.timing.cpu.machine import cycled_bytes
from costmodel.timing.link import transfer_time
from costmodel.timing.model import StagesCopies, Timing


class KernelTask(Task):
    __slots__ = ("kernel", "timing")

    def __init__(
        self, kernel: Kernel, needs: list[Task], lane: str, is_transfer: bool, timing: Timing, host: str
    ) -> None:
        self.kernel, self.name, self.priority, self.needs = kernel, kernel.name, kernel.priority, needs
        self.lane, self.is_transfer, self.host = lane, is_transfer, host
        self.timing, self.stalls_host = timing, timing.stalls_host
        self.repeats = repeats = kernel.repeats
        self.duration_s, self.issue_s = timing.time_s * repeats, timing.issue_s * repeats
        self.ready_s = self.start_s = self.wait_s = self.end_s = self.issued_s = 0.0


def resident_bytes(lowered: Lowered, setups: Sequence[DeviceSetup]) -> list[int]:
    """By device, what competes for its caches from one run to the next."""
    found = lowered.weight_bytes.copy()
    for index, setup in enumerate(setups):
        if setup.device.kind == "cpu":
            works = [
                kernel.work for kernel in lowered.kernels if kernel.device == index and not kernel.elided
            ]
            found[index] = cycled_bytes(works, found[index])
    return found


def timed(lowered: Lowered, setups: Sequence[DeviceSetup], timers: Sequence[Timer]) -> list[KernelTask]:
    # The user's time model may tell kernels of equal work apart by their names.
    by_name = setups[0].settings.op_estimator is not None
    priced = [
        (
            cost.lane or setups[cost.device].name,
            cost.link is not None,
            None if by_name else _timing(cost, setups, timers),
            "" if cost.host_of is None else setups[cost.host_of].name,
        )
        for cost in lowered.costs
    ]
    tasks: list[KernelTask] = []
    task_at = tasks.__getitem__
    for kernel in lowered.kernels:
        lane, is_transfer, timing, host = priced[kernel.cost]
        timing = timing or _timing(lowered.costs[kernel.cost], setups, timers, kernel.op, kernel.name)
        tasks.append(KernelTask(kernel, [*map(task_at, kernel.needs)], lane, is_transfer, timing, host))
    return tasks


def _timing(cost: Cost, setups: Sequence[DeviceSetup], timers: Sequence[Timer], *op_and_name: str) -> Timing:
    if cost.link:
        return _copying(cost, transfer_time(cost.link, cost.work.bytes), timers)
    timer = timers[cost.device]
    timing = timer.time(cost.work, *op_and_name)
    if cost.elided:
        # The host still makes the call.
        return Timing(0.0, 0.0, 0.0, "none", timing.issue_s)
    if cost.node and setups[cost.device].is_read_by_the_host(cost.node):
        # Fetching the value and entering the rest of the model is like a call of its own.
        timing = timing._replace(time_s=timing.time_s + timer.model.run_overhead_s, stalls_host=True)
    if cost.node and (missing := setups[cost.device].missing_kernel(cost.node, cost.work)):
        return timing._replace(caveats=(*timing.caveats, missing))
    return timing


def _copying(cost: Cost, on_link: Timing, timers: Sequence[Timer]) -> Timing:
    """A runtime's caller keeps its arrays in pageable memory, so the host does part of a copy, and waits."""
    model = None if cost.host_of is None else timers[cost.host_of].model
    if not isinstance(model, StagesCopies):
        return on_link
    staging_s = model.staging_s(cost.work.bytes, to_host=cost.device == HOST_MEMORY)
    return Timing(on_link.time_s + staging_s, 0.0, on_link.memory_s + staging_s, "transfer", stalls_host=True)
