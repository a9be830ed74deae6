"""Model instances: which ones a config makes, where, and how those on one device hinder each other."""

import heapq
import math
from collections import Counter, deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

from costmodel.common.errors import DeviceError, FileError, LimitError
from costmodel.serving.checks import MAX_INSTANCES
from costmodel.serving.triton.batch_times import BatchTime
from costmodel.serving.triton.config import InstanceGroup, ModelConfig
from costmodel.serving.triton.records import Ledger

if TYPE_CHECKING:
    from costmodel.hardware.spec import Device

OLD_MIN_COMPUTE_CAPABILITY = 6.0  # Triton's build default up to release 24.10
_NEW_MIN_COMPUTE_CAPABILITY = 7.5
_CAPABILITY_TOLERANCE = 0.01
_TWO_ON_A_CPU = ("onnxruntime", "tensorflow")


@dataclass(frozen=True)
class Placement:
    devices: tuple[int, ...]  # the device of each instance that takes requests
    loaded: Mapping[int, int]  # the instances on each device, passive ones too: they take memory
    notes: tuple[str, ...]

    @property
    def most_on_a_device(self) -> int:
        return max(self.loaded.values())


def place_instances(
    config: ModelConfig, device: "Device | None", gpus: int | None, min_compute_capability: float
) -> Placement:
    """`gpus` is how many the server has; None stands for those that the config lists, or one."""
    listed = sorted({gpu for group in config.instance_groups for gpu in group.gpus})
    if gpus is not None and listed and listed[-1] >= gpus:
        raise DeviceError(f"{config.source} lists GPU {listed[-1]}, but the server has {gpus}. Raise gpus.")
    present = list(range(gpus)) if gpus else listed or [0]
    loaded: Counter[int] = Counter()
    active: Counter[int] = Counter()
    for group in config.instance_groups:
        kind = _kind_of(group, config, device)
        count = group.count or (2 if kind == "cpu" and config.backend in _TWO_ON_A_CPU else 1)
        for number in (group.gpus or present) if kind == "gpu" else [0]:
            loaded[number] += count
            active[number] += 0 if group.passive else count
    if loaded.total() > MAX_INSTANCES:
        raise LimitError(f"{config.source} makes {loaded.total():,} instances; the limit is {MAX_INSTANCES}.")
    if not active.total():
        raise FileError(f"{config.source}: every instance_group is passive, so nothing takes requests.")
    # Dealt round the devices, so that the first batches do not all land on one.
    turns = sorted((turn, number) for number, count in active.items() for turn in range(count))
    notes = _check_compute_capability(device, min_compute_capability)
    if device is not None and max(active.values()) > 1:
        sharing = (
            "compute side by side as far as its cores go round, at no cost to each other"
            if device.kind == "cpu"
            else "take turns to compute, and only their copies and overheads overlap"
        )
        notes += (f"Instances on one device {sharing}. This sharing is not validated against a real server.",)
    return Placement(tuple(number for _, number in turns), loaded, notes)


def _kind_of(group: InstanceGroup, config: ModelConfig, device: "Device | None") -> str:
    have = device.kind if device is not None and device.kind in ("cpu", "gpu") else None
    if group.kind == "auto":
        return have or "gpu"
    if device is not None and have and group.kind not in (have, "model"):
        raise DeviceError(
            f"{config.source} has instances of KIND_{group.kind.upper()}, but {device.name} is a "
            f"{have.upper()}. Change the kind or the device; mixed kinds are not modelled."
        )
    return group.kind


def _check_compute_capability(device: "Device | None", minimum: float) -> tuple[str, ...]:
    if device is None or not device.cuda_capability:
        return ()
    major, minor = device.cuda_capability
    capability = major + minor / 10 + _CAPABILITY_TOLERANCE
    if capability < minimum:
        raise DeviceError(
            f"{device.name} has compute capability {device.compute_capability}, below the minimum of "
            f"{minimum:.1f}, so Triton would not use it. If the server's minimum is lower, "
            "pass min_compute_capability."
        )
    if capability < _NEW_MIN_COMPUTE_CAPABILITY:
        return (
            f"From release 24.11 Triton needs compute capability {_NEW_MIN_COMPUTE_CAPABILITY} by default; "
            f"{device.name} has {device.compute_capability}.",
        )
    return ()


class SharedDevice:
    """Two copy engines and `lanes` of compute, each serving executions in order of their start."""

    def __init__(self, lanes: int) -> None:
        self._input_free_s = self._output_free_s = 0.0
        self._lanes_free_s = [0.0] * lanes

    def book(self, now: float, time: BatchTime, overhead_s: float) -> tuple[float, float, float]:
        copied_s = self._input_free_s = max(now, self._input_free_s) + time.input_s
        inferred_s = max(copied_s + overhead_s, self._lanes_free_s[0]) + time.infer_s
        heapq.heapreplace(self._lanes_free_s, inferred_s)
        if not time.output_s:
            return copied_s, inferred_s, inferred_s
        self._output_free_s = max(inferred_s, self._output_free_s) + time.output_s
        return copied_s, inferred_s, self._output_free_s


class InstancePool:
    def __init__(
        self,
        devices: tuple[int, ...],
        lanes: int | None,
        phases: Callable[[list[int], int], BatchTime],
        overhead_s: float,
        ledger: Ledger,
        shared: dict[int, SharedDevice],
    ) -> None:
        """`lanes` is None where instances run side by side, as if each had a device of its own.

        `shared` has the devices that other models use too, and gains this one's.
        """
        self._devices = [
            shared.setdefault(n, SharedDevice(lanes)) if lanes else SharedDevice(1) for n in devices
        ]
        self._phases = phases
        self._overhead_s = overhead_s
        self._ledger = ledger
        self._running: list[tuple[float, int, list[int]]] = []
        self.idle = deque(range(len(devices)))
        self.next_end_s = math.inf

    def start(self, requests: list[int], samples: int, now: float) -> None:
        """Run a batch on the instance that has been idle longest."""
        instance = self.idle.popleft()
        copied_s, inferred_s, end_s = self._devices[instance].book(
            now, self._phases(requests, samples), self._overhead_s
        )
        heapq.heappush(self._running, (end_s, instance, requests))
        self.next_end_s = self._running[0][0]
        self._ledger.executed(requests, samples, instance, (now, copied_s, inferred_s, end_s))

    def finish(self) -> list[int]:
        """End the execution that is due at `next_end_s`, and return its requests."""
        _, instance, requests = heapq.heappop(self._running)
        self.next_end_s = self._running[0][0] if self._running else math.inf
        self.idle.append(instance)
        return requests
