"""Everything that can stand for a graph."""

from __future__ import annotations

import os
from typing import Any, TypeAlias

import networkx as nx
import onnx

from costmodel.common.errors import FileError, GraphError, suggest
from costmodel.common.files import PathLike
from costmodel.frontends.checked_graph import CheckedGraph
from costmodel.frontends.networkx_reader import LastRead, check_graph
from costmodel.frontends.onnx_reader import from_onnx
from costmodel.zoo import MODELS

GraphLike: TypeAlias = "PathLike | onnx.ModelProto | nx.DiGraph[Any]"


def load(source: GraphLike) -> nx.DiGraph[Any]:
    """An ONNX file, a ModelProto or a zoo name as a networkx graph, with its dimensions still symbolic.

    A networkx graph is returned as it is.
    """
    if isinstance(source, nx.DiGraph):
        return source
    if isinstance(source, onnx.ModelProto):
        return from_onnx(source)
    if not isinstance(source, str | os.PathLike):
        hint = " For a PyTorch module use costmodel.from_torch." if hasattr(source, "forward") else ""
        raise GraphError(
            "A graph is a path, a zoo name, an onnx.ModelProto or a networkx.DiGraph, "
            f"not a {type(source).__name__}.{hint}"
        )
    if os.path.isfile(source):
        return from_onnx(source)
    zoo_name = str(source).lower().replace("-", "_")
    if isinstance(source, str) and zoo_name in MODELS:
        return MODELS[zoo_name]()
    if os.path.isdir(source):
        raise FileError(f"{source} is a folder. Give the .onnx file in it.")
    if os.path.splitext(source)[1] or os.path.dirname(source):
        raise FileError(f"There is no file {source}. Check the path.")
    raise FileError(f"{str(source)!r} is neither a file nor a zoo model. {suggest(source, MODELS)}")


def checked_graph_of(source: GraphLike | CheckedGraph, last_read: LastRead | None = None) -> CheckedGraph:
    """Read once, a CheckedGraph can be estimated many times."""
    return source if isinstance(source, CheckedGraph) else check_graph(load(source), last_read=last_read)
