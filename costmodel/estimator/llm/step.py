"""One step of a language model, counted up from the estimate of a graph with one layer of each kind."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from math import inf

from costmodel.estimator.result import Estimate
from costmodel.estimator.tasks import KernelTask

_LAYER = re.compile(r"(?:model\.layers|past_key_values)\.(\d+)")
#: Before the layers, and after them.
FRONT, BACK = -1, -2


class Step:
    """`batch` sequences of a replica, each with `seq` new tokens after `past` cached ones."""

    def __init__(self, sample: Estimate, stands_for: Sequence[int], pipeline_s: float) -> None:
        #: Of the graph with one layer of each kind.
        self.sample = sample
        groups: dict[int, list[KernelTask]] = {}
        for task in sample._run.order:
            groups.setdefault(layer_of(task.kernel.steps[0].module), []).append(task)
        repeats = Counter(stands_for)
        #: With how often each runs in the whole model.
        self.tasks = [(task, repeats.get(layer, 1)) for layer, tasks in groups.items() for task in tasks]
        self.pipeline_s = pipeline_s
        spans = {layer: _span(tasks) for layer, tasks in groups.items()}
        device_s, host_s = 0.0, sample._run.models[0].run_overhead_s
        for layer in (FRONT, *stands_for, BACK):
            busy_s, issuing_s, after_host_s = spans.get(layer, (0.0, 0.0, -inf))
            device_s, host_s = max(device_s + busy_s, host_s + after_host_s), host_s + issuing_s
        self.time_s = device_s + self.pipeline_s

    @cached_property
    def activation_bytes(self) -> int:
        run = self.sample._run
        kept = [value for value in run.program.inputs if _LAYER.match(value.name)]
        return int(self.sample.rows("memory")[0].activation_bytes) - sum(value.tensor.bytes for value in kept)

    @property
    def bottleneck(self) -> str:
        times_s: Counter[str] = Counter()
        for task, count in self.tasks:
            times_s[task.timing.bound] += task.duration_s * count  # type: ignore[assignment]
        times_s["launch"] += self.time_s - self.pipeline_s - times_s.total()  # type: ignore[assignment]
        return times_s.most_common(1)[0][0]

    @property
    def inaccurate_share(self) -> float:
        marked = self.sample._run.caveats
        times_s = [t.duration_s * n for t, n in self.tasks if any(s.name in marked for s in t.kernel.steps)]
        return min(sum(times_s) / self.time_s, 1.0) if self.time_s else 0.0


def layer_of(name: str) -> int:
    """Of a module or a tensor."""
    found = _LAYER.match(name)
    return int(found[1]) if found else BACK if name.startswith(("lm_head", "model.norm")) else FRONT


def _span(tasks: list[KernelTask]) -> tuple[float, float, float]:
    """The device's time, the host's, and how long after the host begins them they can end at the earliest."""
    busy_s = issuing_s = 0.0
    end_s = -inf
    for task in tasks:
        busy_s, issuing_s = busy_s + task.duration_s, issuing_s + task.issue_s
        end_s = max(end_s, issuing_s) + task.duration_s if task.duration_s else end_s
    return busy_s, issuing_s, end_s
