"""The networkx form as GraphML. That holds only numbers and text, so any other value is written as JSON."""

from __future__ import annotations

import base64
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import ParseError

import networkx as nx
import numpy as np
import onnx
from google.protobuf.message import DecodeError, Message
from onnx import numpy_helper

from costmodel.common.errors import FileError, GraphError
from costmodel.common.files import PathLike, read_bytes
from costmodel.common.limits import MAX_MODEL_BYTES
from costmodel.ir.operator import CallerAttribute
from costmodel.ir.stored_tensors import may_steer

_JSON = "json:"
_MESSAGES: dict[str, type[Message]] = {
    kind.__name__: kind for kind in (onnx.TensorProto, onnx.TypeProto, onnx.FunctionProto, onnx.GraphProto)
}
#: What another program writes as plain JSON, with no prefix.
_STRUCTURED = ("shape", "inputs", "outputs", "attrs", "value")
#: What `from_json` may raise on text that `to_json` did not write.
DAMAGE = (ValueError, TypeError, LookupError, AttributeError, RecursionError, DecodeError)


def to_json(value: Any) -> str:
    """Keeps tuples, arrays, ONNX's messages and nested graphs apart from lists and dicts."""
    return json.dumps(_tagged(value), separators=(",", ":"))


def from_json(text: str) -> Any:
    return json.loads(text, object_hook=_untagged)


def _tagged(value: Any) -> Any:
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, CallerAttribute):
        return {"$caller": value.name}
    if isinstance(value, list | tuple):
        items = list(map(_tagged, value))
        return items if isinstance(value, list) else {"$tuple": items}
    if isinstance(value, Mapping):
        if all(isinstance(key, str) and not key.startswith("$") for key in value):
            return {key: _tagged(item) for key, item in value.items()}
        return {"$dict": _tagged([list(pair) for pair in value.items()])}
    if isinstance(value, nx.DiGraph):
        edges = [list(edge) for edge in _edges(value)]
        return {"$graph": _tagged([value.graph, [list(node) for node in value.nodes(data=True)], edges])}
    if isinstance(value, np.ndarray):
        return {"$array": _tagged(numpy_helper.from_array(value))}
    if isinstance(value, bytes):
        return {"$bytes": base64.b64encode(value).decode()}
    if type(value).__name__ in _MESSAGES:
        return {"$onnx": [type(value).__name__, _tagged(value.SerializeToString())]}
    raise GraphError(f"A {type(value).__name__} on the graph cannot be saved. Remove it, or make it text.")


def _untagged(data: dict[str, Any]) -> Any:
    match next(iter(data.items())) if len(data) == 1 else None:
        case "$tuple", items:
            return tuple(items)
        case "$dict", pairs:
            return dict(pairs)
        case "$caller", name:
            return CallerAttribute(name)
        case "$bytes", text:
            return base64.b64decode(text)
        case "$onnx", (kind, serialised):
            return _MESSAGES[kind].FromString(serialised)
        case "$array", stored if not stored.external_data:
            return numpy_helper.to_array(stored)
        case "$graph", (settings, nodes, edges):
            graph: nx.DiGraph[Any] = nx.DiGraph()
            graph.graph.update(settings)
            graph.add_nodes_from(map(tuple, nodes))
            graph.add_edges_from(map(tuple, edges))
            return graph
    return data


def _edges(graph: nx.DiGraph[Any]) -> list[tuple[Any, Any, dict[str, Any]]]:
    """In the order of each node's predecessors, which is that of its operands."""
    edges = graph.in_edges(data=True)
    return [(source, target, data) for source, target, data in edges]


def to_graphml(graph: nx.DiGraph[Any]) -> bytes:
    flat: nx.DiGraph[str] = nx.DiGraph()
    flat.graph.update(_flat(graph.graph))
    for key, data in graph.nodes(data=True):
        # The file lists edges by where they start, so operands that go by the edges' order are written out.
        operands = {"inputs": list(graph.pred[key])} if len(graph.pred[key]) > 1 else {}
        given = {
            name: value
            for name, value in _without_weights(data).items()
            if value is not None or name == "shape"
        }
        flat.add_node(_text(key), **_flat(operands | given))
    flat.add_edges_from((_text(source), _text(target), _flat(data)) for source, target, data in _edges(graph))
    return "\n".join(['<?xml version="1.0" encoding="utf-8"?>', *nx.generate_graphml(flat), ""]).encode()


def _without_weights(data: Mapping[str, Any]) -> dict[str, Any]:
    value = data.get("value")
    if (
        not isinstance(value, np.ndarray)
        or may_steer(value.dtype.name, value.size)
        or data.get("op") != "Weight"
    ):
        return dict(data)
    return {"shape": value.shape, "dtype": value.dtype.name, **data, "value": None}


def _text(value: Any) -> str:
    plain = isinstance(value, str) and value and value.isprintable() and not value.startswith(_JSON)
    return value if plain and value == value.strip() else _JSON + to_json(value)


def _flat(data: Mapping[Any, Any]) -> dict[str, Any]:
    return {str(key): value if type(value) in (int, float) else _text(value) for key, value in data.items()}


def _value(key: str, value: Any) -> Any:
    if not isinstance(value, str):
        return value
    if value.startswith(_JSON):
        return from_json(value.removeprefix(_JSON))
    return from_json(value) if key in _STRUCTURED and value.startswith(("[", "{")) else value


def from_graphml(path: PathLike) -> nx.DiGraph[Any]:
    data = read_bytes(path, MAX_MODEL_BYTES)
    try:
        flat = nx.parse_graphml(data)  # type: ignore[call-overload]
        if not flat.is_directed():
            raise FileError(
                f"{path} holds an undirected graph. Its edges must lead from operands to readers."
            )
        graph: nx.DiGraph[Any] = type(flat)()
        usual, _ = (flat.graph.pop(f"{kind}_default", {}) for kind in ("node", "edge"))
        graph.graph.update({"name": Path(path).stem} | _values(flat.graph))
        graph.add_nodes_from((_value("", key), _values(usual | own)) for key, own in flat.nodes(data=True))
        graph.add_edges_from(
            (_value("", a), _value("", b), _values(own)) for a, b, own in flat.edges(data=True)
        )
    except (ParseError, nx.NetworkXError, *DAMAGE) as error:
        raise FileError(f"{path} is truncated, or is no GraphML ({error}). Save it again.") from error
    return graph


def _values(data: Mapping[str, Any]) -> dict[str, Any]:
    return {key: _value(key, value) for key, value in data.items()}
