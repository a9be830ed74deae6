"""Handing the kernels' times and doubts back to the nodes that they came from."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from costmodel.common.caveats import Caveat
from costmodel.estimator.jobs import Job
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
    job: Job | None = None
    start_s: float = 0.0
    end_s: float = 0.0


def bound_of(job: Job) -> str:
    return "launch" if job.wait_s > job.duration_s else job.timing.bound


def charges_of(order: Sequence[Job], work: Callable[[Node], Work]) -> dict[str, Charge]:
    """A fused kernel's time is shared among its nodes by their arithmetic."""
    charges: dict[str, Charge] = {}
    for job in order:
        steps, time_s = job.kernel.steps, job.wait_s + job.duration_s
        weights = [1, *[0] * (len(steps) - 1)]
        if len(steps) > 1 and not job.kernel.inserted:
            flops = [0 if step.folded else work(step.node).flops for step in steps]
            weights = flops if any(flops) else weights
        total = sum(weights)
        for step, weight in zip(steps, weights, strict=True):
            charge = charges.get(step.name) or charges.setdefault(step.name, Charge())
            share = weight / total
            charge.time_s += share * time_s
            charge.compute_s += share * job.timing.compute_s * job.repeats
            charge.memory_s += share * job.timing.memory_s * job.repeats
            if job.is_transfer:
                charge.transfer_s += time_s
            elif not (job.kernel.inserted or step.inserted):
                if charge.job is None:
                    charge.job, charge.start_s = job, job.start_s
                elif job.duration_s > charge.job.duration_s:
                    charge.job = job
                charge.end_s = job.end_s
    return charges


def caveats_of(
    program: Program, order: Sequence[Job], work: Callable[[Node], Work]
) -> dict[str, tuple[Caveat, ...]]:
    """By node name, in the program's order; only the nodes that have any."""
    found: dict[str, tuple[Caveat, ...]] = {}
    for step in program.steps:
        own = () if step.folded else work(step.node).caveats
        if own or step.caveats:
            found[step.name] = (*found.get(step.name, ()), *own, *step.caveats)
    for job in order:
        if job.timing.caveats or job.kernel.work.caveats:
            steps = job.kernel.steps
            known = {caveat for step in steps for caveat in found.get(step.name, ())}
            new = [c for c in (*job.timing.caveats, *job.kernel.work.caveats) if c not in known]
            if new:
                found[steps[0].name] = (*found.get(steps[0].name, ()), *new)
    names = [step.name for step in program.steps if step.name in found] if found else []
    return {name: tuple(dict.fromkeys(found[name])) for name in names}


def critical_path(
    program: Program, order: Sequence[Job], charges: dict[str, Charge]
) -> tuple[list[str], float]:
    """The longest chain of dependent nodes and the transfers between them, with its length."""
    transfers_s = {
        (job.kernel.outputs[0].name, job.device): job.duration_s
        for job in order
        if job.kernel.op == "Transfer" and job.is_transfer
    }
    ends_s: dict[str, float] = {}
    before: dict[str, str | None] = {}
    for step in program.steps:
        if step.folded:
            continue
        charge = charges.get(step.name) or Charge()
        device, own_s = charge.job.device if charge.job else "", charge.time_s - charge.transfer_s
        arrivals = [
            (ends_s[value.producer.name] + transfers_s.get((value.name, device), 0.0), value.producer.name)
            for value in (*step.inputs, *step.after)
            if value and value.producer and value.producer.name in ends_s and value.producer.name != step.name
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
