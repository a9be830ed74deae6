"""The cost graph for the page: folded into parts of a few boxes, each laid out by Graphviz."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from functools import lru_cache
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

from costmodel.common.extras import require
from costmodel.common.units import count, plural, printable, seconds
from costmodel.estimator.result import Estimate
from costmodel.estimator.result_rows import NodeRow
from costmodel.reports.cells import grid
from costmodel.reports.html.folding import Part, Path, boxes_of, fold
from costmodel.reports.overviews.estimate import nodes_with_shares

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
        self._sources: list[list[int]] = [[] for _ in self._nodes]
        self._phases = _phases(estimate)
        for source, target in estimate.edges:
            self._sources[self.index[target]].append(self.index[source])
            self.readers[self.index[source]].append(self.index[target])
        path = [self.index[name] for name in estimate.critical_path]
        self.critical, self._critical_edges = set(path), set(pairwise(path))
        self._total_s = sum(node.time_s for node in self._nodes) or 1.0

    def views(self) -> list[dict[str, Any]]:
        """The first is the whole graph. A folded box has the number of its own view."""
        paths = {index: self._path(index) for index in self._drawn()}
        root = fold(paths, self._sources, [node.time_s for node in self._nodes])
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

    def _path(self, index: int) -> Path:
        phase, module = self._phases[index], self._nodes[index].module
        return tuple(filter(None, [phase, *(module * (module != phase)).split(".", _DEEPEST_MODULE)]))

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
        times_s = [box.time_s for box in boxes]
        longest_s = max(times_s, default=0.0)
        shared = _common_length([box.path for box in boxes if box.path or part.path])
        return {
            "size": [layout.width, layout.height],
            "longest": seconds(longest_s),
            "omitted": len(critical) - len(edges),
            "edges": [[path, critical[edge]] for edge, path in zip(edges, layout.paths, strict=True)],
            "boxes": [
                self._box(box, shared)
                | {"at": at, "time": seconds(s), "heat": round(s / (longest_s or 1.0), 3)}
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
        phase = self._phases[box.nodes[0]] * (not shared and len(box.path) > 1)
        module = module.removeprefix(f"{phase}.")
        if box.is_stretch and not _submodules(box):
            label, aside = (
                plural(len(box.nodes), "node"),
                ", ".join(op for op, _ in self._by_op(box.nodes)[:3]),
            )
        elif box.is_stretch:
            names = _submodules(box)
            label, aside = " to ".join(dict.fromkeys([names[0], names[-1]])), module
        elif box.children:
            label, aside = module or box.path[-1], phase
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

    def _totals(self, part: Part) -> dict[str, Any]:
        nodes = [self._nodes[index] for index in part.nodes]
        time_s, slowest = part.time_s, sorted(part.nodes, key=lambda i: -self._nodes[i].time_s)
        marked = sum(node.inaccurate for node in nodes)
        facts = {
            "module": printable(".".join(part.path)),
            "time": f"{seconds(time_s)}, {time_s / self._total_s:.1%} of the whole",
            "holds": plural(len(nodes), "drawn node") + f", {marked:,} inaccurate" * bool(marked),
            "MACs": count(sum(node.macs for node in nodes)),
        }
        ranked = self._by_op(part.nodes)[:_TOP_OPERATORS]
        return {
            "facts": [fact for fact in facts.items() if fact[1]],
            "operators": [[op, seconds(s), round(s / time_s, 3)] for op, s in ranked if s],
            "slowest": [index for index in slowest[:5] if self._nodes[index].time_s],
        }

    def _by_op(self, nodes: Iterable[int]) -> list[tuple[str, float]]:
        times_s: dict[str, float] = defaultdict(float)
        for index in nodes:
            times_s[printable(self._nodes[index].op)] += self._nodes[index].time_s
        return sorted(times_s.items(), key=lambda item: -item[1])


def _phases(estimate: Estimate) -> list[str]:
    """For each node of a training step, its pass. One without a kernel goes with the node after it."""
    nodes = estimate.rows("nodes")
    if not estimate.training:
        return [""] * len(nodes)
    of_kernel = {k.name: k.phase.replace("recompute", "backward") for k in estimate.rows("kernels")}
    phases = accumulate(reversed(nodes), lambda after, n: of_kernel.get(n.kernel, after), initial="optimizer")
    return list(phases)[:0:-1]


def _submodules(stretch: Part) -> list[str]:
    depth = len(stretch.path)
    return [
        name
        for child in stretch.children
        for name in (child.path[depth : depth + 1] or (_submodules(child) if child.is_stretch else ()))
    ]


def _common_length(paths: list[tuple[str, ...]]) -> int:
    levels = list(zip(*paths, strict=False))
    return next((depth for depth, names in enumerate(levels) if len(set(names)) > 1), len(levels))


def _short(name: str) -> str:
    return name.rstrip("/").rpartition("/")[2].removeprefix("node_")
