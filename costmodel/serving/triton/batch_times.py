"""All that the simulation knows of a model: batch size, and where known the shapes, to seconds."""

from abc import ABC, abstractmethod
from bisect import bisect_left
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from costmodel.common.errors import OptionError
from costmodel.serving.checks import seconds, whole_number
from costmodel.serving.triton.config import ModelConfig

if TYPE_CHECKING:
    from costmodel.estimator.result_rows import MemoryRow
    from costmodel.hardware.spec import Device

#: The dims of some of the inputs, by their names in the config. Empty: the sizes that the model was given.
Shapes = tuple[tuple[str, tuple[int, ...]], ...]


class BatchTime(NamedTuple):
    """Triton's compute_input, compute_infer and compute_output for one execution."""

    input_s: float
    infer_s: float
    output_s: float


class Doubts(NamedTuple):
    """What a reader of the simulated figures must know about the times behind them."""

    notes: tuple[str, ...] = ()
    inaccurate_nodes: Mapping[str, list[str]] = {}
    inaccurate_share: float = 0.0
    #: The true times are likely between these multiples of the given ones. None: not validated.
    band: tuple[float, float] | None = None

    @classmethod
    def of_all(cls, parts: Sequence["Doubts"]) -> "Doubts":
        bands = [part.band for part in parts if part.band]
        return cls(
            tuple(dict.fromkeys(note for part in parts for note in part.notes)),
            {name: reasons for part in parts for name, reasons in part.inaccurate_nodes.items()},
            max(part.inaccurate_share for part in parts),
            (min(low for low, _ in bands), max(high for _, high in bands)) if bands else None,
        )


class BatchTimes(ABC):
    """A callable from batch size to seconds, copies included. Subclasses say where the times come from."""

    device: "Device | None" = None  # instances share a device only where there is one

    def __call__(self, batch_size: int) -> float:
        return sum(self.phases(batch_size))

    @abstractmethod
    def phases(self, batch_size: int, shapes: Shapes = ()) -> BatchTime:
        """The three parts of one execution."""

    def for_config(self, config: ModelConfig) -> "BatchTimes":
        """These times as the model would run under `config`."""
        return self

    def input_shapes(self) -> Mapping[str, tuple[int, ...]]:
        """As the graph declares them, with -1 for a free size. Empty where the times come from no graph."""
        return {}

    def graph_batches(self) -> bool | None:
        """Whether every input has a free first dimension, where that is known."""
        return None

    def joined_inputs(self) -> frozenset[str]:
        """The ragged inputs that the model takes as one flat tensor."""
        return frozenset()

    def lanes(self) -> int:
        """How many inferences the device runs at once."""
        return 1

    def check_fit(self, instances: int, batch_size: int, shapes: Shapes = ()) -> None:
        """Raise if so many instances do not fit in one device's memory."""
        return None

    def memory_at(self, batch_size: int) -> "MemoryRow | None":
        """Of one instance. None where the times come from no graph."""
        return None

    def conditions(self) -> str:
        """The runtime and precision behind the times, where they are known."""
        return ""

    def doubts(self, batch_sizes: Iterable[int], shapes: Shapes = ()) -> Doubts:
        return Doubts()


class FunctionTimes(BatchTimes):
    """A user's function, whose whole time counts as inference."""

    def __init__(self, function: Callable[[int], float]) -> None:
        if not callable(function):
            raise OptionError(
                f"latency must be a function from batch size to seconds, not {type(function).__name__}. "
                "serving.batch_latency(graph, device) makes one."
            )
        self._function = function

    def phases(self, batch_size: int, shapes: Shapes = ()) -> BatchTime:
        return BatchTime(0.0, seconds(f"latency({batch_size})", self._function(batch_size)), 0.0)


class SlowedTimes(BatchTimes):
    """Other times, with the inference taking `factor` times as long."""

    def __init__(self, times: BatchTimes, factor: float) -> None:
        self.device = times.device
        self._times, self._factor = times, factor

    def for_config(self, config: ModelConfig) -> BatchTimes:
        return SlowedTimes(self._times.for_config(config), self._factor)

    def phases(self, batch_size: int, shapes: Shapes = ()) -> BatchTime:
        time = self._times.phases(batch_size, shapes)
        return time._replace(infer_s=time.infer_s * self._factor)

    def lanes(self) -> int:
        return self._times.lanes()

    def input_shapes(self) -> Mapping[str, tuple[int, ...]]:
        return self._times.input_shapes()


class MeasuredTimes(BatchTimes):
    """The mean at each size that ran, straight lines between them, and their trend beyond."""

    def __init__(self, means: dict[int, BatchTime], executions: dict[int, int]) -> None:
        self._means = means
        self._sizes = sorted(means)
        times = np.array([means[size] for size in self._sizes])
        weights = np.array([float(executions[size]) for size in self._sizes])
        offsets = np.array(self._sizes, float) - np.average(np.array(self._sizes, float), weights=weights)
        spread = weights @ offsets**2
        self._slopes = np.maximum(0.0, (weights * offsets) @ times / spread) if spread else None

    def phases(self, batch_size: int, shapes: Shapes = ()) -> BatchTime:
        sizes, means = self._sizes, self._means
        if whole_number("batch_size", batch_size) in means:
            return means[batch_size]
        place = bisect_left(sizes, batch_size)
        if 0 < place < len(sizes):
            low, high = sizes[place - 1], sizes[place]
            weight = (batch_size - low) / (high - low)
            return BatchTime(*(a + (b - a) * weight for a, b in zip(means[low], means[high], strict=True)))
        edge = sizes[0] if place == 0 else sizes[-1]
        at_edge = np.array(means[edge])
        in_proportion = at_edge * batch_size / edge
        if self._slopes is None:  # one size shows no trend: take the slower of flat and proportional
            return BatchTime(*np.maximum(at_edge, in_proportion).tolist())
        on_trend = at_edge + self._slopes * (batch_size - edge)
        return BatchTime(*(np.maximum(on_trend, in_proportion) if place == 0 else on_trend).tolist())

    def doubts(self, batch_sizes: Iterable[int], shapes: Shapes = ()) -> Doubts:
        least, most = self._sizes[0], self._sizes[-1]
        if all(least <= size <= most for size in batch_sizes):
            return Doubts()
        return Doubts((f"The server ran batches of {least} to {most}; other sizes are extrapolated.",))
