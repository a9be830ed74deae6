"""A change that may be worth making, and the run that it is weighed against."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

from costmodel.estimator.result import Estimate
from costmodel.hardware.spec import Device
from costmodel.ir.program import Program
from costmodel.ir.step import Step
from costmodel.ir.work import Work
from costmodel.passes.training.options import Training

#: What a change asks of its user, or risks.
ACCURACY = "may cost accuracy"
REWRITE = "change the model's code"
RETRAIN = "changes what the model computes"
OTHER_JOB = "changes the work of a run"


@dataclass
class Trial:
    """One estimate, with the options that gave it."""

    options: Mapping[str, Any]
    estimate: Estimate
    #: In one run.
    inferences: int = 1

    @property
    def cost_s(self) -> float:
        """Of one inference."""
        return self.estimate.latency_s / self.inferences

    @cached_property
    def node_times_s(self) -> dict[str, float]:
        return {node.name: node.time_s for node in self.estimate.rows("nodes")}

    @cached_property
    def op_times_s(self) -> dict[str, float]:
        """By the model's own operators, which stay the same under another runtime."""
        times_s: dict[str, float] = defaultdict(float)
        for node in self.estimate.rows("nodes"):
            times_s[node.op] += node.time_s
        return times_s

    def time_of(self, steps: Iterable[Step]) -> float:
        return sum(self.node_times_s.get(step.name, 0.0) for step in steps)

    def share_of(self, steps: Iterable[Step]) -> float:
        return self.time_of(steps) / (sum(self.node_times_s.values()) or 1.0)

    def bound_share(self, bound: str) -> float:
        times_s = self.estimate.time_by_bound_s
        return times_s.get(bound, 0.0) / (sum(times_s.values()) or 1.0)


class Subject(NamedTuple):
    """The model as it is."""

    trial: Trial
    program: Program
    work: Callable[[Step], Work]
    #: The fastest of the devices.
    device: Device


@dataclass(frozen=True)
class Change:
    #: Changes of one kind and topic are alternatives.
    kind: str
    text: str
    #: Laid over the caller's. Under "training" stand the fields that change.
    options: Mapping[str, Any]
    #: From the run before the change and the run after it.
    why: Callable[[Trial, Trial], str]
    caution: str = ""
    nodes: tuple[str, ...] = ()
    topic: str = ""
    #: A plain fault, listed even where it costs next to nothing here.
    always: bool = False
    #: The share of the time that it must save, beyond the usual least gain, to be more than less work.
    least_saving: float = field(default=0.0)


def overlaid(options: Mapping[str, Any], change: Mapping[str, Any]) -> dict[str, Any]:
    merged = dict(options)
    for name, value in change.items():
        old = merged.get(name)
        if name == "training":
            value = replace(old if isinstance(old, Training) else Training(), **value)
        elif isinstance(old, Mapping) and isinstance(value, Mapping):
            value = overlaid(old, value)
        elif name in ("avoid_copies", "fuse_attention") and isinstance(old, list) and isinstance(value, list):
            value = list(dict.fromkeys([*old, *value]))
        merged[name] = value
    return merged


def examples(names: Iterable[str]) -> str:
    first, *others = dict.fromkeys(names)
    return first + f" and {len(others)} more" * bool(others)
