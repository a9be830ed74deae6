"""A graph in a file, without weights, from which `load` gives the same estimate."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import networkx as nx

from costmodel.common.errors import FileError
from costmodel.common.files import PathLike, write_bytes
from costmodel.frontends import node_attributes
from costmodel.frontends.graphml import to_graphml, to_json
from costmodel.frontends.networkx_reader import check_graph
from costmodel.frontends.onnx_reader import OWN_METADATA
from costmodel.frontends.onnx_writer import to_onnx

GRAPHML = ".graphml"
#: What an ONNX file says in its own way.
_NODE_FIELDS = frozenset({"op", "domain", "overload", "attrs", "inputs", "outputs"})
_SOURCE_FIELDS = frozenset({"op", "shape", "dtype", "value", "outputs"})
_GRAPH_FIELDS = frozenset({"opsets", "functions", "inputs", "outputs"})


def write_graph(graph: nx.DiGraph[Any], path: PathLike) -> Path:
    suffix = Path(path).suffix.lower()
    if suffix not in (".onnx", GRAPHML):
        raise FileError(f"Cannot tell the format of {path}. End its name with .onnx or {GRAPHML}.")
    check_graph(graph)
    return write_bytes(path, to_graphml(graph) if suffix == GRAPHML else _onnx_file(graph))


def _onnx_file(graph: nx.DiGraph[Any]) -> bytes:
    """Standard ONNX. What that has no place for is one entry of the model's metadata."""
    checked = check_graph(graph)
    by_name = {str(key): data for key, data in graph.nodes(data=True)}
    opaque = {d.name for d in checked.definitions if d.operator.op == node_attributes.OPAQUE}
    nodes = {
        d.name: _without(by_name[d.name], {"inputs", "outputs"} if d.name in opaque else _NODE_FIELDS)
        for d in checked.definitions
    }
    sources = {source.tensor: _without(by_name[source.name], _SOURCE_FIELDS) for source in checked.sources}
    for source in checked.sources:
        if source.op == "Input" and source.value is not None:
            sources[source.tensor]["value"] = source.value
        elif source.op == "Weight" and source.stored is None:
            sources[source.tensor]["shape"] = source.shape
    own = {
        "graph": _without(graph.graph, _GRAPH_FIELDS) | {"name": checked.name},
        "nodes": {name: data for name, data in nodes.items() if data},
        "sources": {name: data for name, data in sources.items() if data},
        "waits": {d.name: d.after for d in checked.definitions if d.after},
    }
    # ONNX wants sizes for a weight. Those with named dimensions get them back from the metadata.
    shapes = {
        s.tensor: (0,) * len(s.shape or ()) for s in checked.sources if s.op == "Weight" and not s.stored
    }
    model = to_onnx(graph, shapes, to_save=True)
    model.metadata_props.add(key=OWN_METADATA, value=to_json(own))
    return model.SerializeToString()


def _without(data: Mapping[str, Any], keys: frozenset[str] | set[str]) -> dict[str, Any]:
    return {key: value for key, value in data.items() if key not in keys}
