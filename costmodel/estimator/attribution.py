"""Handing the kernels' times and doubts back to the nodes that they came from."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from costmodel.common.caveats import Caveat
from costmodel.estimator.tasks import KernelTask
from costmodel.ir.node import Node
from costmodel.ir.program import Program
from costmodel.ir.work import Work


@dataclass(slots=True)
class Charge:
    """What one node is charged."""

    time_s: float = 0.0
    compute_s: float = 0.0
    memory_s: float = 0.0
    #: The part of `time_s` that is transfers, which run beside other work.
    transfer_s: float = 0.0
    #: The longest of the kernels that do its own work, and the span of them all.
    task: KernelTask | None = None
    start_s: float = 0.0
    end_s: float = 0.0


def charges_of(order: Sequence[KernelTask], work: Callable[[Node], Work]) -> dict[str, Charge]:
    """A fused kernel's time is shared among its nodes by their arithmetic."""
    charges: dict[str, Charge] = {}
    for task in order:
        steps, time_s = task.kernel.steps, task.duration_s
        weights = [1, *[0] * (len(steps) - 1)]
        if len(steps) > 1 and not task.kernel.inserted:
            flops = [0 if step.folded else work(step.node).flops for step in steps]
            weights = flops if any(flops) else weights
        total = sum(weights)
        for step, weight in zip(steps, weights, strict=True):
            charge = charges.get(step.name) or charges.setdefault(step.name, Charge())
            share = weight / total
            charge.time_s += share * time_s
            charge.compute_s += share * task.timing.compute_s * task.repeats
            charge.memory_s += share * task.timing.memory_s * task.repeats
            if task.is_transfer:
                charge.transfer_s += time_s
            elif not (task.kernel.inserted or step.inserted):
                if charge.task is None:
                    charge.task, charge.start_s = task, task.start_s + task.wait_s
                elif task.duration_s > charge.task.duration_s:
                    charge.task = task
                charge.end_s = task.end_s
    return charges


def own_caveats(program: Program, work: Callable[[Node], Work]) -> dict[str, tuple[Caveat, ...]]:
    """Those of the shapes and the work, which hold on any device."""
    found: dict[str, tuple[Caveat, ...]] = {}
    for step in program.steps:
        own = () if step.folded else work(step.node).caveats
        if own or step.caveats:
            found[step.name] = (*found.get(step.name, ()), *own, *step.caveats)
    return found


def caveats_of(
    program: Program, order: Sequence[KernelTask], own: Mapping[str, tuple[Caveat, ...]]
) -> dict[str, tuple[Caveat, ...]]:
    """With those of the kernels. By node name, in the program's order; only the nodes that have any."""
    found = dict(own)
    for task in order:
        if task.timing.caveats or task.kernel.work.caveats:
            steps = task.kernel.steps
            known = {caveat for step in steps for caveat in found.get(step.name, ())}
            new = [c for c in (*task.timing.caveats, *task.kernel.work.caveats) if c not in known]
            if new:
                found[steps[0].name] = (*found.get(steps[0].name, ()), *new)
    names = [step.name for step in program.steps if step.name in found] if found else []
    return {name: tuple(dict.fromkeys(found[name])) for name in names}


def critical_path(
    program: Program, order: Sequence[KernelTask], charges: dict[str, Charge]
) -> tuple[list[str], float]:
    """The longest chain of dependent nodes and the transfers between them, with its length."""
    transfers_s: dict[tuple[str, int | None], float] = {
        (task.kernel.outputs[0].name, task.kernel.device): task.duration_s
        for task in order
        if task.kernel.op == "Transfer" and task.is_transfer
    }
    ends_s: dict[str, float] = {}
    before: dict[str, str | None] = {}
    for step in program.steps:
        if step.folded:
            continue
        charge = charges.get(step.name) or Charge()
        device, own_s = charge.task.kernel.device if charge.task else None, charge.time_s - charge.transfer_s
        producers = [(value, program.producer(value)) for value in (*step.inputs, *step.after) if value]
        arrivals = [
            (ends_s[producer.name] + transfers_s.get((value.name, device), 0.0), producer.name)
            for value, producer in producers
            if producer and producer.name in ends_s and producer.name != step.name
        ]
        start_s, previous = max(arrivals) if arrivals else (0.0, None)
        # A what-if's casts go by the name of the node that they serve.
        if step.name not in ends_s or start_s + own_s > ends_s[step.name]:
            ends_s[step.name], before[step.name] = start_s + own_s, previous
    inner = set(before.values())
    last = max((name for name in ends_s if name not in inner), key=lambda n: (ends_s[n], n), default=None)
    path = []
    while last is not None:
        path.append(last)
        last = before[last]
    return path[::-1], ends_s[path[0]] if path else 0.0
