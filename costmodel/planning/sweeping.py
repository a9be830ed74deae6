"""sweep(): every combination of graphs, devices and settings, as a table."""

from __future__ import annotations

import os
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Executor
from itertools import product
from typing import TYPE_CHECKING, Any, TypeVar

import networkx as nx

from costmodel.common.errors import CostModelError, OptionError
from costmodel.common.names import UniqueNames
from costmodel.estimator.sources import GraphLike, checked_graph_of
from costmodel.frontends.checked_graph import CheckedGraph
from costmodel.hardware import catalog
from costmodel.hardware.catalog import DeviceLike
from costmodel.hardware.cluster import Cluster, UniformCluster
from costmodel.hardware.prices import hourly_prices
from costmodel.hardware.spec import Device
from costmodel.hardware.spec_keys import changed
from costmodel.planning.executors import GraphPoints, run_jobs
from costmodel.planning.option_grid import SPEC, Grid, is_many, listed
from costmodel.planning.points import Failure, Outcome, Point, Row, tabulate

if TYPE_CHECKING:
    import pandas as pd

Opened = TypeVar("Opened", CheckedGraph, Device | Cluster)


def sweep(
    graphs: GraphLike | Iterable[GraphLike] | Mapping[str, GraphLike],
    devices: DeviceLike | Cluster | Iterable[DeviceLike | Cluster] | Mapping[str, DeviceLike | Cluster],
    *,
    spec: Mapping[str, Any] | Sequence[Mapping[str, Any]] | None = None,
    points: Sequence[Mapping[str, Any]] | None = None,
    prices: Mapping[str, float] | None = None,
    executor: Executor | None = None,
    progress: bool | None = None,
    **options: Any,
) -> pd.DataFrame:
    """A row for each graph, device and combination of settings. docs/what-if.md lists the columns.

    `options` are those of `estimate`, with a list wherever there is a choice, and `spec` does the same for
    keys of the devices' specs. `points` lists option sets that go together. `prices` maps devices to their
    cost an hour. A point that fails is a row with its `error`, unless the same wrong argument fails them
    all. After Ctrl-C the table has the finished rows.
    """
    specs = _opened("devices", devices, _device)
    checked_graphs = _opened("graphs", graphs, checked_graph_of)
    usable = {label: found for label, found in specs.items() if not isinstance(found, Failure)}
    hourly = None if prices is None or not usable else hourly_prices(prices, usable)
    grid = Grid(
        options if spec is None else {SPEC: spec, **options}, points, _scalars(checked_graphs.values())
    )
    option_sets = grid.option_sets(repeats=len(checked_graphs) * len(specs))

    cases: list[tuple[str, str, dict[str, Any]]] = list(product(checked_graphs, specs, option_sets))
    outcomes, work = _points_by_graph(list(checked_graphs.values()), list(specs.values()), option_sets)
    interrupted = run_jobs("sweep", work, executor, outcomes, progress)
    if not interrupted:
        _raise_if_one_argument_fails_all(outcomes.values())
    rows = [Row(*case, outcomes[row]) for row, case in enumerate(cases) if row in outcomes]
    table = tabulate(rows, list(grid.swept), hourly)
    table.attrs["interrupted"] = interrupted
    if interrupted:
        warnings.warn(f"Interrupted: the table has {len(table)} of {len(cases)} points.", stacklevel=2)
    return table


def _device(given: DeviceLike | Cluster) -> Device | Cluster:
    return given if isinstance(given, Cluster) else catalog.device(given)


def _opened(what: str, given: Any, open_one: Callable[[Any], Opened]) -> dict[str, Opened | Failure]:
    """Each graph or device under a label of its own: its key in a mapping, else its name."""
    if isinstance(given, Mapping):
        sources = list(given.values())
    else:
        is_one = not is_many(given) or isinstance(given, nx.Graph | Device)
        sources = [given] if is_one else listed(what, given)
    if not sources:
        raise OptionError(f"{what} is empty, so the sweep has no points.")
    items: list[Opened | Failure] = []
    for source in sources:
        try:
            items.append(open_one(source))
        except CostModelError as error:
            items.append(Failure.of(error))
    labels = list(map(str, given)) if isinstance(given, Mapping) else _labels(sources, items)
    unique = UniqueNames()
    return {unique.claim(label): item for label, item in zip(labels, items, strict=True)}


def _labels(sources: Sequence[Any], items: Sequence[CheckedGraph | Device | Cluster | Failure]) -> list[str]:
    """Files of one name, such as two exports called model.onnx, go by their paths."""
    paths = [str(source) if isinstance(source, str | os.PathLike) else None for source in sources]
    names = []
    for source, path, item in zip(sources, paths, items, strict=True):
        if isinstance(item, UniformCluster):
            names.append(item.title)
        elif isinstance(item, Cluster):
            names.append(" + ".join(member.name for member in item.devices.values()))
        elif isinstance(item, Failure):
            names.append(path or str(getattr(source, "name", "") or type(source).__name__))
        else:
            names.append(item.name)
    counts = Counter(names)
    return [path if path and counts[name] > 1 else name for name, path in zip(names, paths, strict=True)]


def _scalars(checked_graphs: Iterable[CheckedGraph | Failure]) -> set[str]:
    sources = (source for item in checked_graphs if isinstance(item, CheckedGraph) for source in item.sources)
    return {s.tensor for s in sources if s.shape is not None and all(size == 1 for size in s.shape)}


def _points_by_graph(
    checked_graphs: Sequence[CheckedGraph | Failure],
    specs: Sequence[Device | Cluster | Failure],
    option_sets: Sequence[Mapping[str, Any]],
) -> tuple[dict[int, Outcome], list[GraphPoints]]:
    """The rows that have failed already, and the points left to run."""
    failed: dict[int, Outcome] = {}
    work: list[GraphPoints] = []
    cases = [
        (choice, device, *_with_spec(spec, options))
        for (choice, options), (device, spec) in product(enumerate(option_sets), enumerate(specs))
    ]
    for graph, checked in enumerate(checked_graphs):
        points = []
        for choice, device, spec, options in cases:
            row = (graph * len(specs) + device) * len(option_sets) + choice
            if isinstance(checked, Failure):
                failed[row] = checked
            elif isinstance(spec, Failure):
                failed[row] = spec
            else:
                points.append(Point(row, spec, options))
        if isinstance(checked, CheckedGraph):
            work.append((checked, points))
    return failed, work


def _with_spec(
    hardware: Device | Cluster | Failure, options: Mapping[str, Any]
) -> tuple[Device | Cluster | Failure, Mapping[str, Any]]:
    """The device with a point's own spec keys, and the options that are left for the estimate."""
    if SPEC not in options or isinstance(hardware, Failure):
        return hardware, options
    values, others = options[SPEC] or {}, {name: given for name, given in options.items() if name != SPEC}
    try:
        if not isinstance(values, Mapping):
            raise OptionError(f"spec maps keys to values, as in {{'arrays': [1, 2]}}, not {values!r:.60}.")
        return changed(hardware, values), others
    except CostModelError as error:
        return Failure.of(error), others


def _raise_if_one_argument_fails_all(outcomes: Iterable[Outcome]) -> None:
    """One wrong argument behind every row is a fault of the call, not of a point."""
    first, *others = outcomes
    if isinstance(first, Failure) and first.argument_error and all(other == first for other in others):
        raise first.argument_error(first.message)
