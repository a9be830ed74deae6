"""Time by module as a flame graph: each module is as wide as it and its submodules take."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import cycle
from typing import NamedTuple

from costmodel.common.units import seconds
from costmodel.estimator.kernel_tables import UNKNOWN_OP
from costmodel.estimator.result import Estimate
from costmodel.profiles.profile import Profile
from costmodel.reports.drawing import CARD, Chart, hover, layout, plain

_DEEPEST_MODULE = 16
_ROWS = 6
_ROOMY_SHARE = 0.07
#: Modules of one name share a tint. All are light enough for dark text in either theme.
_TINTS = ("#cbd5e1", "#fdd49e", "#a9d3f0", "#b2e2c8", "#f3c1d8", "#e6e2a4", "#cfc5f2", "#fbbf9f")
_DARK = "#1e293b"
#: A frame with less of the time is left out, which keeps the page small.
_LEAST_SHARE = 2e-4


@dataclass
class _Frame:
    """A module, or the kernels of one operator that a module runs itself."""

    time_s: float = 0.0
    nodes: list[str] = field(default_factory=list)
    #: By name, and whether that is an operator's. They are in the order that they first run.
    children: dict[tuple[str, bool], _Frame] = field(default_factory=lambda: defaultdict(_Frame))


class _Cell(NamedTuple):
    label: str
    #: In full. The root has none.
    name: str
    frame: _Frame
    parent: str
    depth: int
    #: Of the submodules that are too narrow to draw, or all of it where none is drawn.
    rest_s: float = 0.0


def flame_graph(result: Estimate | Profile) -> Iterator[Chart]:
    root = _tree(result)
    if all(is_op for _, is_op in root.children):
        return
    cells = list(_cells(root))
    shares = [cell.frame.time_s / root.time_s for cell in cells]
    figures = [
        f"{seconds(cell.frame.time_s)}, {share:.1%}" for cell, share in zip(cells, shares, strict=True)
    ]
    kinds = [re.sub(r"\d+", "", cell.label) for cell in cells]
    tints = dict(zip(dict.fromkeys(kinds), cycle(_TINTS)))
    trace = {
        "type": "icicle",
        "ids": list(map(str, range(len(cells)))),
        "labels": [plain(cell.label) for cell in cells],
        "parents": [cell.parent for cell in cells],
        "values": [cell.rest_s for cell in cells],
        "text": [f"<br>{text}" * (share > _ROOMY_SHARE) for text, share in zip(figures, shares, strict=True)],
        "texttemplate": "<b>%{label}</b>%{text}",
        "textposition": "middle center",
        "textfont": {"color": _DARK},
        "pathbar": {"textfont": {"color": _DARK}},
        "sort": False,
        "maxdepth": _ROWS,
        "tiling": {"orientation": "v"},
        "leaf": {"opacity": 1},
        "marker": {"colors": [tints[kind] for kind in kinds], "line": {"color": CARD, "width": 0.7}},
        "hoverinfo": "text",
        "hovertext": [
            hover(cell.name or cell.label, text) for cell, text in zip(cells, figures, strict=True)
        ],
        "picks": [(cell.name, cell.frame.nodes if cell.name else ()) for cell in cells],
    }
    height = 32 + 38 * min(max(cell.depth for cell in cells), _ROWS)
    figure = layout({}, {}, height, uniformtext={"minsize": 10, "mode": "hide"})
    figure["margin"] = {"l": 0, "r": 0, "t": 26, "b": 6}
    caption = "Below a module stand its submodules, and the operators that it runs itself. Click to zoom."
    yield Chart("Time by module", caption, [trace], figure, wide=True)


def _cells(root: _Frame) -> Iterator[_Cell]:
    cells, least_s = [_Cell("All kernels", "", root, "", 1)], _LEAST_SHARE * root.time_s
    if len(root.children) == 1:
        cells = [_child(cells[0], "", *next(iter(root.children.items())))._replace(depth=1)]
    for number, cell in enumerate(cells):  # grows as it goes
        shown = {key: frame for key, frame in cell.frame.children.items() if frame.time_s > least_s}
        yield cell._replace(rest_s=max(cell.frame.time_s - sum(f.time_s for f in shown.values()), 0.0))
        cells += [_child(cell, str(number), *child) for child in shown.items()]


def _child(parent: _Cell, parent_id: str, key: tuple[str, bool], frame: _Frame) -> _Cell:
    label, is_op = key
    while len(frame.children) == 1:  # a row for it would say nothing
        (inner, inner_is_op), frame = next(iter(frame.children.items()))
        label += "" if inner_is_op else f".{inner}"
    name = f"{label} in {parent.name}" if is_op else f"{parent.name}.{label}"
    return _Cell(label, name if parent.name else label, frame, parent_id, parent.depth + 1)


def _tree(result: Estimate | Profile) -> _Frame:
    root = _Frame()
    for module, op, time_s, nodes in result.kernels[["module", "op", "time_s", "nodes"]].to_numpy():
        frames, op = [root], op or UNKNOWN_OP
        for key in (*((name, False) for name in module.split(".", _DEEPEST_MODULE) if name), (op, True)):
            frames.append(frames[-1].children[key])
        for frame in frames:
            frame.time_s += time_s
            frame.nodes += nodes
    return root
