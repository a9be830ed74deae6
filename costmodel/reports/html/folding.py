"""Folding a graph by module, into parts that each open to a screenful of boxes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from math import ceil

#: A part with more children than this has some of them folded into stretches of the graph's order.
MOST_BOXES = 36
#: Up to here, a view shows the children of its children.
_ROOMY_BOXES = 20
_STRETCHES = 14
#: With this share of the time, a node is never hidden among loose ones, and a module is worth opening.
_HEAVY_SHARE = 0.1

Path = tuple[str, ...]


@dataclass(eq=False)
class Part:
    """One node, a module, or a stretch of a module."""

    path: Path
    #: Indices of its nodes, ascending.
    nodes: list[int]
    time_s: float
    children: list[Part] = field(default_factory=list)
    is_stretch: bool = False


def fold(paths: Mapping[int, Path], sources: Sequence[Sequence[int]], times_s: Sequence[float]) -> Part:
    """Nodes go by their index in the graph's order. `sources` has the nodes that each one reads."""
    leaves = [Part(path, [node], times_s[node]) for node, path in paths.items()]
    if len(leaves) <= _ROOMY_BOXES:
        return Part((), list(paths), sum(times_s), leaves)
    return _Folder(sources).module((), leaves)


def boxes_of(part: Part) -> list[Part]:
    """Its children, the costly ones opened while there is room, or while one holds nearly everything."""
    boxes = part.children
    while costly := [box for box in boxes if _is_named(box) and box.time_s >= _HEAVY_SHARE * part.time_s]:
        opened = [child for box in boxes for child in (box.children if box in costly else [box])]
        if len(opened) > _ROOMY_BOXES:
            main = max(costly, key=lambda box: len(box.nodes))
            opened = [box for box in boxes if box is not main] + main.children
            if len(main.nodes) < 0.8 * len(part.nodes) or len(opened) > MOST_BOXES:
                break
        boxes = opened
    return sorted(boxes, key=lambda box: box.nodes[0])


def _is_named(part: Part) -> bool:
    """A module whose children all have names. Stretches would say less than the module does."""
    return bool(part.children) and not any(each.is_stretch for each in (part, *part.children))


@dataclass
class _Folder:
    sources: Sequence[Sequence[int]]

    def module(self, path: Path, leaves: list[Part]) -> Part:
        if len(leaves) == 1:
            return leaves[0]
        names = {leaf.nodes[0]: leaf.path[len(path)] if leaf.path != path else "" for leaf in leaves}
        inner: dict[tuple[str, int], list[Part]] = defaultdict(list)
        for leaf, visit in zip(leaves, self._visits(names), strict=True):
            inner[names[leaf.nodes[0]], visit].append(leaf)
        children = [
            child
            for (name, _), members in inner.items()
            for child in ([self.module((*path, name), members)] if name else members)
        ]
        if len(children) > MOST_BOXES:
            children = self._bundled(path, children)
        return _holding(path, children, is_stretch=False)

    def _visits(self, names: Mapping[int, str]) -> list[int]:
        """How often the data has entered each node's module. A box a visit keeps the arrows acyclic."""
        last = {name: node for node, name in names.items()}
        #: For each node, the visits behind it to the modules that are still to be met.
        behind: dict[int, dict[str, int]] = {}
        for node, name in names.items():
            visits = behind[node] = {name: 1}
            for source in self.sources[node]:
                for other, count in behind.get(source, {}).items():
                    if other and last[other] >= node:
                        is_back = other == name != names[source]
                        visits[other] = max(visits.get(other, 0), count + is_back)
        return [behind[node][name] for node, name in names.items()]

    def _bundled(self, path: Path, children: list[Part]) -> list[Part]:
        """The light nodes that follow one submodule or heavy node become one stretch."""
        owners = {node: child for child in children for node in child.nodes}
        heavy_s = _HEAVY_SHARE * sum(child.time_s for child in children)
        kept = {child for child in children if child.children or child.time_s > heavy_s}
        latest: dict[int, int] = {}
        bundles: dict[int, list[Part]] = defaultdict(list)
        for node, child in sorted(owners.items()):
            latest[node] = max((latest.get(source, -1) for source in self.sources[node]), default=-1)
            if child in kept:
                latest[node] = max(latest[node], child.nodes[0])
            else:
                bundles[latest[node]].append(child)
        return [*kept, *(_holding(path, bundle, is_stretch=True) for bundle in bundles.values())]


def _holding(path: Path, children: Sequence[Part], is_stretch: bool) -> Part:
    if len(children) == 1:
        return children[0]
    children = sorted(children, key=lambda child: child.nodes[0])
    nodes = sorted(node for child in children for node in child.nodes)
    if len(children) > MOST_BOXES:
        length = max(ceil(len(children) / _STRETCHES), _STRETCHES)
        starts = range(0, len(children), length)
        children = [_holding(path, children[start : start + length], is_stretch=True) for start in starts]
    return Part(path, nodes, sum(child.time_s for child in children), children, is_stretch)
