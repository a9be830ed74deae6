"""max_batch(): the largest size of a dimension that fits in memory and meets a latency limit."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from math import inf, lcm
from numbers import Real
from typing import Any, Literal, Unpack

from costmodel.binding.dimensions import batch_axis
from costmodel.common.errors import GraphError, OptionError, suggest
from costmodel.estimator.engine import Estimator
from costmodel.estimator.options import Options, read_bindings, read_options, whole
from costmodel.estimator.result import Estimate
from costmodel.estimator.sources import GraphLike, checked_graph_of
from costmodel.frontends.checked_graph import CheckedGraph
from costmodel.hardware.catalog import DeviceLike
from costmodel.hardware.cluster import Cluster, UniformCluster
from costmodel.hardware.parallel import Parallel
from costmodel.planning.batch_axes import BatchAxes
from costmodel.planning.points import can_run

Limit = Literal["memory", "latency"]

#: A size that still passes here does not drive the graph's cost.
_LARGEST_TRIED = 2**48
#: A size that fills its tiles can be faster than a smaller one, so these are tried past the first failure.
_TILES = (2, 4, 8, 16, 32, 64, 128)
_NAME_IT = "Export the model with that dimension named batch."


class LargestBatch(int):
    """The size itself, 0 if none passes, and what stopped it from growing."""

    dim: str
    #: "memory" where the next size breaks both limits.
    limited_by: Limit
    #: At this size; for 0, at the smallest size, to show how far off that is.
    estimate: Estimate

    def __new__(cls, size: int, dim: str, limited_by: Limit, estimate: Estimate) -> LargestBatch:
        self = super().__new__(cls, size)
        self.dim, self.limited_by, self.estimate = dim, limited_by, estimate
        return self

    @property
    def batch(self) -> int:
        return int(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return LargestBatch, (int(self), self.dim, self.limited_by, self.estimate)

    def __str__(self) -> str:
        return str(int(self))

    def __repr__(self) -> str:
        marked = len(self.estimate.inaccurate_nodes)
        doubt = f", {marked} inaccurate node(s)" if marked else ""
        doubt += "" if can_run(self.estimate) else f", but {self.estimate.runtime} cannot run it there"
        doubt += ", near the memory limit" * self.estimate.near_memory_limit * (self.limited_by != "memory")
        guess = self.estimate.guessed_size
        first = f"on a guessed size, to pin with {guess.fix}: " if guess else ""
        return f"<{first}{self.dim}={int(self)}, limited by {self.limited_by}{doubt}>"


def max_batch(
    graph: GraphLike | CheckedGraph,
    device: DeviceLike | Cluster,
    *,
    dim: str = "batch",
    latency_s: float | None = None,
    step: int = 1,
    **options: Unpack[Options],
) -> LargestBatch:
    """The largest multiple of `step` for `dim` that fits the device and takes at most `latency_s`.

    In a graph without a dimension of that name, "batch" is the axis that docs/what-if.md describes.
    """
    limit_s = positive_limit("latency_s", latency_s) or inf
    step = whole("step", step, 1)
    micro_batch = getattr(options.get("training"), "micro_batch", None)
    if dim == "batch" and micro_batch and latency_s is None:
        raise OptionError(
            f"With micro_batch={micro_batch}, memory does not limit the batch. "
            "Leave it out to find the largest micro-batch, or give latency_s."
        )
    step = lcm(step, _least_step(dim, device, options))
    estimator, checked = Estimator(device, **options), checked_graph_of(graph)
    binding = _binding(checked, dim, options)

    def estimate_at(steps: int) -> Estimate:
        try:
            return estimator.estimate(checked, **binding(steps * step))
        except GraphError as error:
            hint = "If the graph takes only multiples of some size, give that as step=."
            raise GraphError(f"At {dim}={steps * step}: {error} {hint}") from error

    @cache
    def broken_limit(steps: int) -> Limit | None:
        result = estimate_at(steps)
        if result.fits is None and latency_s is None:
            raise OptionError(
                f"Nothing limits {dim}: {result.device_name} has no memory_gib in its spec. "
                "Add that, or give latency_s."
            )
        if steps * step > _LARGEST_TRIED:
            raise OptionError(f"Nothing limits {dim}: even 2**48 passes, so the graph's cost ignores it.")
        return "memory" if result.fits is False else "latency" if result.latency_s > limit_s else None

    steps = _last_passing(broken_limit)
    return LargestBatch(steps * step, dim, broken_limit(steps + 1) or "memory", estimate_at(max(steps, 1)))


def _least_step(dim: str, device: DeviceLike | Cluster, options: Options) -> int:
    """Replicas and micro-batches must divide the batch, and the ranks that share a sequence its length."""
    settings = read_options(options)
    replicas = device.count if isinstance(device, UniformCluster) and settings.placement is None else 1
    parallel = settings.parallel or Parallel(dp=replicas)
    if dim != "batch":
        return parallel.cp * (parallel.tp if parallel.sequence_parallel else 1)
    if not (settings.training and settings.training.micro_batch):
        return parallel.dp
    return parallel.dp * settings.training.micro_batch * (parallel.pp if parallel.virtual_stages > 1 else 1)


def positive_limit(name: str, limit: object) -> float | None:
    if limit is None:
        return None
    if isinstance(limit, bool) or not isinstance(limit, Real) or not float(limit) > 0:
        raise OptionError(f"{name} must be a positive number, not {limit!r:.60}.")
    return float(limit)


def _binding(checked: CheckedGraph, dim: str, options: Options) -> Callable[[int], Options]:
    """From a size to the options that bind it."""
    bindings = read_bindings(options)
    if not isinstance(dim, str):
        raise OptionError(f"dim is the name of a dimension, not {dim!r:.60}.")
    if dim in bindings.dims or (dim == "batch" and bindings.batch is not None):
        raise OptionError(f"{dim!r} is what max_batch looks for, so leave it out of batch= and dims=.")
    if dim == "batch":
        found = _batch_dimension(BatchAxes(checked))
        if found is None:
            return lambda size: {"batch": size}
        if found in bindings.dims:
            raise OptionError(f"{found!r} is the batch that max_batch looks for, so leave it out of dims=.")
        dim = found
    return lambda size: {"dims": {**bindings.dims, dim: size}}


def _batch_dimension(axes: BatchAxes) -> str | None:
    """The name to search along, or None for the axes that `batch=` binds."""
    shapes = axes.declared.values()
    names = list(dict.fromkeys(size for shape in shapes for size in shape if isinstance(size, str)))
    if "batch" in names:
        return "batch"
    # The caller says that there is a batch, so its usual letter is enough here.
    places = axes.known or {
        tensor: axis
        for tensor, shape in axes.declared.items()
        for axis, size in enumerate(shape)
        if size in ("N", "n") and len(shape) > 1
    }
    for tensor, axis in places.items():
        if batch_axis(axes.declared[tensor]) != axis and isinstance(name := axes.declared[tensor][axis], str):
            return name
    free = [[axis for axis, size in enumerate(shape) if not isinstance(size, int)] for shape in shapes]
    if places or not any(free):
        return None
    if any(
        len(shape) > 1 and shape[0] is None and own == [0] for shape, own in zip(shapes, free, strict=True)
    ):
        return None
    remedy = f"Name the dimension to search with dim=. {suggest('', names)}" if names else _NAME_IT
    raise OptionError(f"Nothing in the graph says which axis of its inputs is the batch. {remedy}")


def _last_passing(broken_limit: Callable[[int], Limit | None]) -> int:
    """Doubles the stride until a size fails, then halves the gap; again from any tile edge that passes."""
    passing = 0
    while True:
        stride = 1
        while not broken_limit(passing + stride):
            passing, stride = passing + stride, 2 * stride
        failing = passing + stride
        while failing - passing > 1:
            middle = (passing + failing) // 2
            passing, failing = (passing, middle) if broken_limit(middle) else (middle, failing)
        edges = [(failing // tile + 1) * tile for tile in _TILES if broken_limit(failing) == "latency"]
        beyond = [edge for edge in edges if not broken_limit(edge)]
        if not beyond:
            return passing
        passing = max(beyond)
