"""The nodes behind each row and mark of an estimate's page, which is how its views lead to each other."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import pandas as pd

from costmodel.common.units import printable
from costmodel.estimator.kernel_tables import NO_MODULE
from costmodel.estimator.result import Estimate
from costmodel.estimator.result_rows import KernelRow
from costmodel.reports.cells import cell
from costmodel.reports.overviews.estimate import CAUSES, NODES, PEAK, ranked_causes
from costmodel.reports.overviews.training import PHASES
from costmodel.reports.text.tables import TITLES

#: What the reader is told that it is, and the names of its nodes.
Pick = tuple[str, Iterable[str]]


def numbered(picks: Iterable[Pick], index: dict[str, int]) -> list[tuple[str, list[int]]]:
    """As the page's scripts take them: a node goes by its place in `Estimate.nodes`."""
    return [(printable(label), sorted({index[n] for n in names if n in index})) for label, names in picks]


def row_picks(estimate: Estimate, title: str, table: pd.DataFrame) -> Iterable[Pick]:
    """Empty for a table whose rows are not made of nodes."""
    if title == NODES:
        return ((name, [name]) for name in table.index)
    if title == CAUSES:
        return ((f"{cause.reason}: {cause.detail}", cause.nodes) for cause in ranked_causes(estimate))
    if title == PEAK:
        return ((name, nodes) for name, *nodes in table[["name", "node", "last_reader"]].to_numpy())
    if title == TITLES["order"]:
        kernels = sorted(estimate.rows("kernels"), key=lambda kernel: kernel.start_s)
        return ((kernel.name, kernel.nodes) for kernel in kernels)
    if title == TITLES["shape"]:
        nodes = _nodes_by(estimate, lambda kernel: [(kernel.op, kernel.input_shapes)])
        keys = zip(table["op"], table["input_shapes"], strict=True)
        return ((f"{op} of {cell('shapes', shapes)}", nodes[op, shapes]) for op, shapes in keys)
    groupings: dict[str, Callable[[KernelRow], Iterable[Hashable]]] = {
        TITLES["op"]: lambda kernel: [kernel.op],
        TITLES["module"]: lambda kernel: _around(kernel.module),
        PHASES: lambda kernel: [kernel.phase],
    }
    if title not in groupings:
        return ()
    nodes = _nodes_by(estimate, groupings[title])
    return ((key, nodes[key]) for key in table.index)


def _nodes_by(estimate: Estimate, keys_of: Callable[[KernelRow], Iterable[Any]]) -> dict[Any, list[str]]:
    nodes: dict[Any, list[str]] = defaultdict(list)
    for kernel in estimate.rows("kernels"):
        for key in keys_of(kernel):
            nodes[key] += kernel.nodes
    return nodes


def _around(module: str) -> list[str]:
    parts = list(filter(None, module.split(".")))
    return [".".join(parts[: end + 1]) for end in range(len(parts))] or [NO_MODULE]
