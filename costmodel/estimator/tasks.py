"""From kernels to the scheduler's tasks: each with its time and its lane."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from costmodel.estimator.lowering import Cost, Kernel, Lowered
from costmodel.estimator.setup import DeviceSetup, Timer
from costmodel.schedule.scheduler import Task
from costmodel.timing.link import transfer_time
from costmodel.timing.model import Timing


@dataclass(slots=True, eq=False, kw_only=True)
class KernelTask(Task):
    kernel: Kernel = field(repr=False)
    timing: Timing = field(repr=False)


def timed(lowered: Lowered, setups: Sequence[DeviceSetup], timers: Sequence[Timer]) -> list[KernelTask]:
    priced = [
        (cost.lane or setups[cost.device].name, cost.link is not None, _timing(cost, setups, timers))
        for cost in lowered.costs
    ]
    tasks: list[KernelTask] = []
    task_at = tasks.__getitem__
    for kernel in lowered.kernels:
        lane, is_transfer, timing = priced[kernel.cost]
        repeats = kernel.repeats
        tasks.append(
            KernelTask(
                kernel.name, lane, timing.time_s * repeats, [*map(task_at, kernel.needs)], kernel.priority,
                is_transfer, repeats, timing.issue_s * repeats, kernel=kernel, timing=timing,
            )
        )  # fmt: skip
    return tasks


def _timing(cost: Cost, setups: Sequence[DeviceSetup], timers: Sequence[Timer]) -> Timing:
    if cost.link:
        return transfer_time(cost.link, cost.work.bytes)
    timing = timers[cost.device].time(cost.work)
    if cost.elided:
        # The host still makes the call.
        return Timing(0.0, 0.0, 0.0, "none", timing.issue_s)
    if cost.node and (missing := setups[cost.device].missing_kernel(cost.node, cost.work)):
        return timing._replace(caveats=(*timing.caveats, missing))
    return timing
