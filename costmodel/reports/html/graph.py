"""The cost graph for the page: folded into parts of a few boxes, each laid out by Graphviz."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import pairwise
from math import ceil
from typing import Any, NamedTuple

from costmodel.common.extras import require
from costmodel.common.units import count, plural, printable, seconds
from costmodel.estimator.result import Estimate
from costmodel.estimator.result_rows import NodeRow
from costmodel.reports.cells import grid
from costmodel.reports.drawing import heat
from costmodel.reports.overviews.estimate import nodes_with_shares

#: A part with more children than this has them folded into stretches of the graph's order.
MOST_BOXES = 36
#: Up to here, a view shows the children of its children.
_ROOMY_BOXES = 20
_STRETCHES = 14
_DEEPEST_MODULE = 16
BOX_WIDTH, BOX_HEIGHT = 250, 26
_POINTS_AN_INCH = 72
Edge = tuple[int, int]
#: More than this make a view unreadable and its layout slow.
_MOST_EDGES = 80
_TOP_OPERATORS = 6
_DETAILS = (
    *("name", "op", "module", "time_s", "share", "bound", "compute_time_s", "memory_time_s", "start_s"),
    *("device", "kernel", "repeats", "macs", "flops", "bytes", "input_shapes", "output_shapes"),
)


@dataclass(eq=False)
class Part:
    """One node, a module, or a stretch of a module."""

    path: tuple[str, ...]
    #: Indices of its nodes, ascending.
    nodes: list[int]
    children: list[Part] = field(default_factory=list)
    is_stretch: bool = False


def fold(modules: dict[int, str]) -> Part:
    """`modules` has each node's dotted module, by its index in the graph's order."""
    paths = {node: tuple(filter(None, path.split(".", _DEEPEST_MODULE))) for node, path in modules.items()}
    leaves = [Part(path, [node]) for node, path in paths.items()]
    if len(leaves) <= _ROOMY_BOXES:
        return Part((), list(modules), leaves)
    return _module((), leaves)


def boxes_of(part: Part) -> list[Part]:
    """Its children, opened further while there is room, or while one holds nearly everything."""
    boxes = part.children
    while any(box.children for box in boxes):
        opened = [child for box in boxes for child in box.children or [box]]
        if len(opened) > _ROOMY_BOXES:
            main = max(boxes, key=lambda box: len(box.nodes))
            opened = [box for box in boxes if box is not main] + main.children
            if len(main.nodes) < 0.8 * len(part.nodes) or len(opened) > MOST_BOXES:
                break
        boxes = opened
    return sorted(boxes, key=lambda box: box.nodes[0])


def _module(path: tuple[str, ...], leaves: list[Part]) -> Part:
    if len(leaves) == 1:
        return leaves[0]
    inner: dict[str, list[Part]] = {}
    children = []
    for leaf in leaves:
        if len(leaf.path) > len(path):
            inner.setdefault(leaf.path[len(path)], []).append(leaf)
        else:
            children.append(leaf)
    children += [_module((*path, name), members) for name, members in inner.items()]
    if len(children) == 1:
        return children[0]
    children.sort(key=lambda child: child.nodes[0])
    return _holding(path, children, is_stretch=False)


def _holding(path: tuple[str, ...], children: Sequence[Part], is_stretch: bool) -> Part:
    if len(children) == 1:
        return children[0]
    nodes = sorted(node for child in children for node in child.nodes)
    if len(children) > MOST_BOXES:
        length = max(ceil(len(children) / _STRETCHES), _STRETCHES)
        starts = range(0, len(children), length)
        children = [_holding(path, children[start : start + length], is_stretch=True) for start in starts]
    return Part(path, nodes, list(children), is_stretch)


class Layout(NamedTuple):
    """In SVG's coordinates."""

    width: float
    height: float
    #: Each box's top left corner.
    corners: list[tuple[float, float]]
    #: Each edge's SVG path.
    paths: list[str]


@lru_cache(maxsize=256)  # A model's repeated layers have the same edges.
def lay_out(boxes: int, edges: tuple[Edge, ...]) -> Layout:
    graph = require("pygraphviz", "report").AGraph(directed=True, ranksep=0.2, nodesep=0.25)
    width, height = BOX_WIDTH / _POINTS_AN_INCH, BOX_HEIGHT / _POINTS_AN_INCH
    graph.node_attr.update(shape="box", label="", fixedsize=True, width=width, height=height)
    graph.edge_attr.update(arrowhead="none")
    graph.add_nodes_from(range(boxes))
    graph.add_edges_from(edges)
    graph.layout("dot")
    _, _, right, top = map(float, graph.graph_attr["bb"].split(","))

    def point(text: str) -> tuple[float, float]:
        x, y = map(float, text.split(","))
        return round(x, 1), round(top - y, 1)

    def path(edge: Edge) -> str:
        start, *controls = (
            "{:g},{:g}".format(*point(text)) for text in graph.get_edge(*edge).attr["pos"].split()
        )
        return f"M{start}C{' '.join(controls)}"

    centres = [point(graph.get_node(box).attr["pos"]) for box in range(boxes)]
    corners = [(round(x - BOX_WIDTH / 2, 1), round(y - BOX_HEIGHT / 2, 1)) for x, y in centres]
    return Layout(right, top, corners, list(map(path, edges)))


def graph_data(estimate: Estimate) -> dict[str, Any]:
    """Nodes are named by their index in `estimate.nodes`."""
    graph = _Graph(estimate)
    details = grid(nodes_with_shares(estimate).reset_index()[list(_DETAILS)])
    reasons: dict[str, int] = {}
    doubts = {
        graph.index[name]: [reasons.setdefault(printable(reason), len(reasons)) for reason in found]
        for name, found in estimate.inaccurate_nodes.items()
    }
    return {
        "box": [BOX_WIDTH, BOX_HEIGHT],
        "views": graph.views(),
        "headings": details.headings,
        "nodes": details.rows,
        "readers": graph.readers,
        "critical": sorted(graph.critical),
        "reasons": list(reasons),
        "doubts": doubts,
    }


class _Graph:
    def __init__(self, estimate: Estimate) -> None:
        self._nodes: list[NodeRow] = estimate.rows("nodes")
        self.index = {node.name: index for index, node in enumerate(self._nodes)}
        self.readers: list[list[int]] = [[] for _ in self._nodes]
        for source, target in estimate.edges:
            self.readers[self.index[source]].append(self.index[target])
        path = [self.index[name] for name in estimate.critical_path]
        self.critical, self._critical_edges = set(path), set(pairwise(path))
        self._total_s = sum(node.time_s for node in self._nodes) or 1.0

    def views(self) -> list[dict[str, Any]]:
        """The first is the whole graph. A folded box has the number of its own view."""
        root = fold({index: self._nodes[index].module for index in self._drawn()})
        parts: list[tuple[Part, int | None, str]] = [(root, None, "Whole graph")]
        views = []
        for number, (part, parent, label) in enumerate(parts):  # grows as it goes
            boxes = boxes_of(part)
            view = self._view(part, boxes)
            for box, drawn in zip(boxes, view["boxes"], strict=True):
                if box.children:
                    drawn["view"] = len(parts)
                    parts.append((box, number, drawn["label"]))
                else:
                    drawn["node"] = box.nodes[0]
            views.append(view | self._totals(part) | {"parent": parent, "label": label})
        return views

    def _drawn(self) -> list[int]:
        """What runs, and the views between. Weights and shape arithmetic would only hide those."""
        fed: set[int] = set()
        drawn = []
        for index, node in enumerate(self._nodes):
            passes_data = index in fed and node.op not in ("Shape", "Size")
            if node.kernel or node.time_s or node.op == "Input" or passes_data:
                drawn.append(index)
                fed.update(self.readers[index])
        return drawn

    def _view(self, part: Part, boxes: list[Part]) -> dict[str, Any]:
        critical = self._edges(boxes)
        # The critical path first, then the edges that stay close to the run order.
        kept = sorted(critical, key=lambda edge: (not critical[edge], abs(edge[1] - edge[0])))[:_MOST_EDGES]
        edges = tuple(sorted(kept))
        layout = lay_out(len(boxes), edges)
        times_s = [self._time_s(box.nodes) for box in boxes]
        longest_s = max(times_s, default=0.0)
        shared = _common_length([box.path for box in boxes if box.path or part.path])
        return {
            "size": [layout.width, layout.height],
            "longest": seconds(longest_s),
            "omitted": len(critical) - len(edges),
            "edges": [[path, critical[edge]] for edge, path in zip(edges, layout.paths, strict=True)],
            "boxes": [
                self._box(box, shared) | {"at": at, "time": seconds(s), "fill": heat(s / (longest_s or 1.0))}
                for box, at, s in zip(boxes, layout.corners, times_s, strict=True)
            ],
        }

    def _edges(self, boxes: list[Part]) -> dict[Edge, bool]:
        """Between boxes, with whether each is on the critical path."""
        place = {node: number for number, box in enumerate(boxes) for node in box.nodes}
        edges: dict[Edge, bool] = {}
        for source, start in place.items():
            for target in self.readers[source]:
                if (end := place.get(target, start)) != start:
                    edges[start, end] = edges.get((start, end)) or (source, target) in self._critical_edges
        return edges

    def _box(self, box: Part, shared: int) -> dict[str, Any]:
        first, module = self._nodes[box.nodes[0]], ".".join(box.path[shared:])
        if box.is_stretch:
            ends = (box.children[0], box.children[-1])
            label, aside = " to ".join(self._end_name(box, end, i) for i, end in enumerate(ends)), module
        elif box.children:
            label, aside = module or box.path[-1], ""
            if label.isdigit():
                label = ".".join(box.path[-2:])
        else:
            label, aside = first.op.rpartition(".")[2], module or _short(first.name)
        return {
            "label": printable(label),
            "aside": printable(aside) if aside != label else "",
            "critical": not self.critical.isdisjoint(box.nodes),
            "inaccurate": any(self._nodes[node].inaccurate for node in box.nodes),
        }

    def _end_name(self, stretch: Part, end: Part, is_last: int) -> str:
        """A stretch is named by its first and last modules or nodes."""
        while end.is_stretch:
            end = end.children[-is_last]
        inner = end.path[len(stretch.path) :]
        return inner[0] if inner else _short(self._nodes[end.nodes[-is_last]].name)

    def _totals(self, part: Part) -> dict[str, Any]:
        nodes = [self._nodes[index] for index in part.nodes]
        by_op: dict[str, float] = defaultdict(float)
        for node in nodes:
            by_op[node.op] += node.time_s
        time_s, slowest = self._time_s(part.nodes), sorted(part.nodes, key=lambda i: -self._nodes[i].time_s)
        marked = sum(node.inaccurate for node in nodes)
        facts = {
            "module": printable(".".join(part.path)),
            "time": f"{seconds(time_s)}, {time_s / self._total_s:.1%} of the whole",
            "holds": plural(len(nodes), "drawn node") + f", {marked:,} inaccurate" * bool(marked),
            "MACs": count(sum(node.macs for node in nodes)),
        }
        ranked = sorted(by_op.items(), key=lambda item: -item[1])[:_TOP_OPERATORS]
        return {
            "facts": [fact for fact in facts.items() if fact[1]],
            "operators": [[printable(op), seconds(s), round(s / time_s, 3)] for op, s in ranked if s],
            "slowest": [index for index in slowest[:5] if self._nodes[index].time_s],
        }

    def _time_s(self, nodes: Iterable[int]) -> float:
        return sum(self._nodes[index].time_s for index in nodes)


def _common_length(paths: list[tuple[str, ...]]) -> int:
    levels = list(zip(*paths, strict=False))
    return next((depth for depth, names in enumerate(levels) if len(set(names)) > 1), len(levels))


def _short(name: str) -> str:
    return name.rstrip("/").rpartition("/")[2].removeprefix("node_")
