"""Folding a graph's nodes into a tree of parts, so that any part can be shown in a few boxes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from math import ceil

#: A part with more children than this has them folded into stretches of the graph's order.
MOST_BOXES = 36
#: Up to here, a view shows the children of its children.
_ROOMY_BOXES = 20
_STRETCHES = 14
_DEEPEST_MODULE = 16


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
