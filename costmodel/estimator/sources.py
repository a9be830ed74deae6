"""Everything that can stand for a graph."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import Any, TypeAlias

import networkx as nx
import onnx

from costmodel.common.errors import FileError, GraphError, suggest
from costmodel.common.files import PathLike
from costmodel.frontends.checked_graph import CheckedGraph
from costmodel.frontends.graphml import from_graphml
from costmodel.frontends.networkx_reader import LastRead, check_graph
from costmodel.frontends.onnx_reader import from_onnx
from costmodel.frontends.pytorch.names import NamedModel, is_model_name, unknown_library
from costmodel.frontends.saving import GRAPHML, write_graph
from costmodel.zoo import MODELS

GraphLike: TypeAlias = "PathLike | onnx.ModelProto | nx.DiGraph[Any]"


def load(source: GraphLike) -> nx.DiGraph[Any]:
    """A file, a ModelProto or a model's name as a networkx graph, with its dimensions still symbolic.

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
        return from_graphml(source) if os.fspath(source).lower().endswith(GRAPHML) else from_onnx(source)
    if is_model_name(source):
        return NamedModel(str(source)).graph()
    zoo_name = str(source).lower().replace("-", "_")
    if isinstance(source, str) and zoo_name in MODELS:
        return MODELS[zoo_name]()
    if os.path.isdir(source):
        raise FileError(f"{source} is a folder. Give the .onnx file in it.")
    if re.match(r"\w{2,}:", str(source)):
        raise FileError(f"There is no file {source}. {unknown_library(str(source))}")
    if os.path.splitext(source)[1] or os.path.dirname(source):
        raise FileError(f"There is no file {source}. Check the path.")
    raise FileError(f"{str(source)!r} is neither a file nor a zoo model. {suggest(source, MODELS)}")


def save_graph(graph: GraphLike, path: PathLike) -> Path:
    """Write a graph without its weights, as .onnx or .graphml. `load` reads it back, and needs no PyTorch."""
    return write_graph(load(graph), path)


def checked_graph_of(source: GraphLike | CheckedGraph, last_read: LastRead | None = None) -> CheckedGraph:
    """Read once, a CheckedGraph can be estimated many times."""
    if is_model_name(source) and not os.path.isfile(str(source)):
        return NamedModel(str(source)).checked(None, {}, {})
    return source if isinstance(source, CheckedGraph) else check_graph(load(source), last_read=last_read)
