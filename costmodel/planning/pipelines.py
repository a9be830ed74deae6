"""estimate_pipeline(): models that run one after another, some of them many times with sizes that grow."""

from __future__ import annotations

import os
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from heapq import heapify, heappop, heappush
from itertools import pairwise
from typing import Any, Unpack

from costmodel.binding.dimensions import dimension_names
from costmodel.common.errors import CostModelError, LimitError, OptionError, suggest
from costmodel.common.limits import MAX_SWEEP_POINTS
from costmodel.common.names import UniqueNames
from costmodel.estimator.engine import Estimator
from costmodel.estimator.options import Options, check_names, read_bindings, whole
from costmodel.estimator.result import Estimate
from costmodel.estimator.sources import GraphLike, checked_graph_of
from costmodel.frontends.checked_graph import CheckedGraph
from costmodel.hardware.catalog import DeviceLike
from costmodel.hardware.cluster import Cluster
from costmodel.planning.option_grid import is_many, listed
from costmodel.planning.pipeline_result import PipelineEstimate, Sample, SampledPart, summed

#: Runs between those that are estimated are interpolated, until their sum is known to this share.
_TOLERANCE = 0.005
_FIRST_SPANS = 4


class Part:
    """One model of a pipeline, with how often it runs. `options` are those of `estimate`, for it alone.

    A range or list in `dims` gives a size for each run. `graph` may also be a function from the run's number,
    counted from 0, to its graph. `weights_of` names an earlier part whose weights it uses.
    """

    def __init__(
        self,
        graph: GraphLike | Callable[[int], GraphLike],
        repeats: int | None = None,
        *,
        name: str | None = None,
        dims: Mapping[str, int | Iterable[int]] | None = None,
        device: DeviceLike | Cluster | None = None,
        weights_of: str | None = None,
        **options: Any,
    ) -> None:
        check_names(options)
        if not isinstance(dims, Mapping | None):
            raise OptionError(f"dims must be a mapping by name, not {dims!r:.60}.")
        self.graph, self.name, self.device, self.weights_of = graph, name, device, weights_of
        self.options = options
        self._fixed = {key: size for key, size in (dims or {}).items() if not is_many(size)}
        self._varying: dict[str, Sequence[int]] = {
            key: sizes if isinstance(sizes, range) else listed(f"dims[{key!r}]", sizes)
            for key, sizes in (dims or {}).items()
            if key not in self._fixed
        }
        self.repeats = self._count(repeats)

    def _count(self, repeats: int | None) -> int:
        try:
            counts = {f"dims[{key!r}]": len(sizes) for key, sizes in self._varying.items()}
        except OverflowError:
            raise LimitError("A part runs at most 2**63 - 1 times.") from None
        if repeats is not None:
            counts["repeats"] = whole("repeats", repeats, 1)
        if len(set(counts.values())) > 1 or 0 in counts.values():
            given = " and ".join(f"{count} from {place}" for place, count in counts.items())
            raise OptionError(f"A part needs one number of runs, 1 or more, but has {given}.")
        if self._is_function and not counts:
            raise OptionError("A part whose graph is a function needs repeats=, the number of its runs.")
        return next(iter(counts.values()), 1)

    @property
    def _is_function(self) -> bool:
        """A PyTorch module can be called too, and is refused as a graph with its own message."""
        return callable(self.graph) and not hasattr(self.graph, "forward")

    def _dims_at(self, run: int) -> dict[str, Any]:
        return self._fixed | {key: sizes[run] for key, sizes in self._varying.items()}

    def _changes_steadily(self) -> bool:
        """Every size rises, or every size falls, by equal steps. A function is taken to grow so too."""
        steps: set[int | None] = set()
        for sizes in self._varying.values():
            own = {sizes.step} if isinstance(sizes, range) else {_step(*pair) for pair in pairwise(sizes)}
            if len(own) > 1 or None in own:
                return False
            steps |= own
        return len({step > 0 for step in steps if step}) <= 1

    def __repr__(self) -> str:
        return f"<Part {self.name or type(self.graph).__name__}, {self.repeats} run(s)>"


def _step(earlier: object, later: object) -> int | None:
    return later - earlier if isinstance(earlier, int) and isinstance(later, int) else None


def estimate_pipeline(
    parts: Sequence[Part | GraphLike],
    device: DeviceLike | Cluster,
    *,
    exact: bool = False,
    **options: Unpack[Options],
) -> PipelineEstimate:
    """The time and memory of `parts` run one after another, and each one's share. See docs/pipelines.md.

    `options` hold for every part; a name in `dims` for those that have it. `exact` estimates every run.
    """
    return Pipeline(parts, options, exact).on(device)


class Pipeline:
    """Reads each graph once, however many devices it is then estimated on."""

    def __init__(self, parts: Sequence[Part | GraphLike], options: Options, exact: bool = False) -> None:
        if not isinstance(parts, list | tuple) or not parts:
            raise OptionError(f"A pipeline is a list of graphs and Parts, not {parts!r:.60}.")
        check_names(options)
        self._parts = [part if isinstance(part, Part) else Part(part) for part in parts]
        self._options, self._exact = options, exact
        self._dims = read_bindings(options).dims
        self._graphs: dict[Hashable, CheckedGraph] = {}
        self._first: Estimator | None = None
        firsts = [self._graph(part, 0) for part in self._parts]
        wishes = [(part.name or "", graph.name) for part, graph in zip(self._parts, firsts, strict=True)]
        self._names = UniqueNames().claim_all(wishes)
        known = sorted({name for graph in firsts for name in dimension_names(graph)})
        for name in self._dims:
            if name not in known:
                raise OptionError(f"dims: no part has a dimension {name!r}. {suggest(name, known)}")
        self._owners = self._weight_owners()

    def on(self, device: DeviceLike | Cluster) -> PipelineEstimate:
        sampled = []
        for part, name, owner in zip(self._parts, self._names, self._owners, strict=True):
            where = device if part.device is None else part.device
            estimator = self._first.on(where) if self._first else Estimator(where)
            self._first = self._first or estimator
            try:
                sampled.append(SampledPart(name, owner, *self._sampled(part, estimator)))
            except CostModelError as error:
                raise type(error)(f"Part {name!r}: {error}") from error
        return summed(sampled)

    def _weight_owners(self) -> list[str]:
        """Parts of one graph hold its weights once."""
        owners: dict[str, str] = {}
        by_source: dict[Hashable, str] = {}
        for part, name in zip(self._parts, self._names, strict=True):
            if part.weights_of is not None and part.weights_of not in owners:
                hint = suggest(part.weights_of, owners)
                raise OptionError(
                    f"weights_of: no part before {name!r} is called {part.weights_of!r}. {hint}"
                )
            precision = [str({**self._options, **part.options}.get(o)) for o in ("dtype", "weight_dtype")]
            own = by_source.setdefault((_identity(part.graph), *precision), name)
            owners[name] = owners.get(part.weights_of or own, own)
        return list(owners.values())

    def _graph(self, part: Part, run: int) -> CheckedGraph:
        key = (_identity(part.graph), run if part._is_function else 0)
        if key not in self._graphs:
            source: Any = part.graph
            self._graphs[key] = checked_graph_of(source(run) if part._is_function else source)
        return self._graphs[key]

    def _sampled(self, part: Part, estimator: Estimator) -> tuple[list[Sample], Estimate]:
        """In order of their runs, with the first and the last; and the last one's whole estimate."""
        found: dict[Hashable, Sample] = {}

        def estimate_at(run: int) -> Estimate:
            graph = self._graph(part, run)
            shared = {name: size for name, size in self._dims.items() if name in dimension_names(graph)}
            options: Any = {**self._options, **part.options, "dims": shared | part._dims_at(run)}
            return estimator.estimate(graph, **options)

        def key_of(run: int) -> Hashable:
            return self._graph(part, run), repr(part._dims_at(run))

        def sample_at(run: int) -> Sample:
            if (key := key_of(run)) not in found:
                found[key] = Sample.of(run, estimate_at(run))
            return found[key]._replace(run=run)

        last = estimate_at(part.repeats - 1)
        found[key_of(part.repeats - 1)] = Sample.of(part.repeats - 1, last)
        varies = part._is_function or part._varying
        if not varies or (part._changes_steadily() and not self._exact):
            return _enough_samples(sample_at, part.repeats), last
        if part.repeats > MAX_SWEEP_POINTS:
            raise LimitError(f"At most {MAX_SWEEP_POINTS:,} runs are estimated one by one.")
        return [sample_at(run) for run in range(part.repeats)], last


def _identity(source: object) -> Hashable:
    return os.path.realpath(source) if isinstance(source, str | os.PathLike) else id(source)


def _enough_samples(sample_at: Callable[[int], Sample], runs: int) -> list[Sample]:
    """Halves the span that is least certain.

    A run's time lies between its neighbours', so a straight line misses a span's sum by at most half their
    difference for each run inside. That holds for the steps that tiles make, too.
    """
    marks = sorted({(runs - 1) * share // _FIRST_SPANS for share in range(_FIRST_SPANS + 1)})
    samples = {run: sample_at(run) for run in marks}

    def span(low: int, high: int) -> tuple[float, int, int]:
        return -(high - low - 1) * abs(samples[high].latency_s - samples[low].latency_s) / 2, low, high

    def least_s(low: int, high: int) -> float:
        return (high - low) * min(samples[low].latency_s, samples[high].latency_s)

    spans = [span(*pair) for pair in pairwise(marks)]
    heapify(spans)
    while -sum(doubt for doubt, _, _ in spans) > _TOLERANCE * sum(least_s(*ends) for _, *ends in spans):
        _, low, high = heappop(spans)
        middle = (low + high) // 2
        samples[middle] = sample_at(middle)
        heappush(spans, span(low, middle))
        heappush(spans, span(middle, high))
    return [samples[run] for run in sorted(samples)]
