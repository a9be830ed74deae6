"""The networkx form to an ONNX model."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import networkx as nx
import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from costmodel.common.errors import GraphError
from costmodel.frontends.checked_graph import CheckedGraph, Definition, Source
from costmodel.frontends.networkx_reader import check_graph
from costmodel.frontends.node_attributes import OPAQUE
from costmodel.ir.operator import NEWEST_OPSET, Operator, attribute_protos, schema_of
from costmodel.ir.stored_tensors import may_steer
from costmodel.ir.tensor import CODES, Shape

#: For a graph that names no opset. Runtimes lag behind the standard, so it is raised only as far as needed.
_USUAL_OPSET = 21
#: The first version with local functions' overloads and 4-bit types.
USUAL_IR_VERSION = 10


def to_onnx(
    graph: nx.DiGraph[Any], shapes: Mapping[str, Shape] | None = None, *, to_save: bool = False
) -> onnx.ModelProto:
    """`graph` with its own node and tensor names. A Weight without a value points at an absent data file.

    `shapes`, by tensor name, settles the Weights that have named dimensions. A model `to_save` need not
    run: it may hold opaque work, and holds no data but what may steer a shape.
    """
    checked = check_graph(graph)
    operators = {definition.operator for definition in _all_definitions(checked)}
    opsets = {shared.domain: shared.opset for shared in operators} | dict(checked.settings["opsets"])
    if "" not in checked.settings["opsets"]:
        opsets[""] = max([_USUAL_OPSET, *(_first_opset(shared) for shared in operators if not shared.domain)])
    imports = [helper.make_opsetid(domain, version) for domain, version in sorted(opsets.items())]
    return helper.make_model(
        _Writer(opsets, shapes or {}, to_save).graph(
            checked, [_declared(source) for source in _inputs(checked)]
        ),
        opset_imports=imports,
        ir_version=max(USUAL_IR_VERSION, helper.find_min_ir_version_for(imports, ignore_unknown=True)),
        functions=list((checked.settings.get("functions") or {}).values()),
        producer_name="costmodel",
    )


def _all_definitions(checked: CheckedGraph) -> Iterator[Definition]:
    for definition in checked.definitions:
        yield definition
        for body in (definition.bodies or {}).values():
            yield from _all_definitions(body)


def _first_opset(shared: Operator) -> int:
    """The first opset, from the usual one on, that has the op with all its attributes."""
    for opset in range(_USUAL_OPSET, min(shared.opset, NEWEST_OPSET) + 1):
        if onnx.defs.has(shared.op, opset, ""):
            known = onnx.defs.get_schema(shared.op, opset, "").attributes
            if shared.attrs.keys() <= known.keys():
                return opset
    return _USUAL_OPSET


def _inputs(checked: CheckedGraph) -> list[Source]:
    return [source for source in checked.sources if source.op == "Input"]


def _declared(source: Source) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(source.tensor, CODES[source.dtype], source.shape)


class _Writer:
    def __init__(self, opsets: Mapping[str, int], shapes: Mapping[str, Shape], to_save: bool) -> None:
        self.opsets, self.shapes, self.to_save = opsets, shapes, to_save

    def graph(self, checked: CheckedGraph, inputs: list[onnx.ValueInfoProto]) -> onnx.GraphProto:
        weights = [self._weight(source) for source in checked.sources if source.op == "Weight"]
        nodes = [self._node(definition, weights) for definition in checked.definitions]
        outputs = [helper.make_empty_tensor_value_info(name) for name in checked.outputs]
        return helper.make_graph(nodes, checked.name, inputs, outputs, weights)

    def _weight(self, source: Source) -> TensorProto:
        if source.value is not None and (not self.to_save or may_steer(source.dtype, source.value.size)):
            return numpy_helper.from_array(source.value, source.tensor)
        shape: Any = self.shapes.get(source.tensor, source.shape)
        if not all(isinstance(size, int) for size in shape):
            raise GraphError(f"Weight {source.name!r} has the shape {shape}, but ONNX needs its sizes.")
        stored = TensorProto(name=source.tensor, data_type=CODES[source.dtype], dims=shape)
        stored.data_location = TensorProto.EXTERNAL
        stored.external_data.add(key="location", value="absent.data")
        return stored

    def _node(self, definition: Definition, weights: list[TensorProto]) -> onnx.NodeProto:
        shared = definition.operator
        if shared.op == OPAQUE and self.to_save:
            return onnx.NodeProto(
                name=definition.name, op_type=OPAQUE, input=definition.inputs, output=definition.outputs
            )
        if shared.op == OPAQUE:
            raise GraphError(
                f"Node {definition.name!r} is opaque work, which can be estimated but not run. "
                "Give it an ONNX op."
            )
        opset, attrs, inputs = self.opsets[shared.domain], dict(shared.attrs), list(definition.inputs)
        # A hand-built node may use an attribute, such as `axes`, that later opsets take as an operand.
        schema = schema_of(shared.op, shared.domain, opset)
        for slot, formal in enumerate(schema.inputs if schema else ()):
            if schema and formal.name in attrs and formal.name not in schema.attributes:
                inputs += [""] * (slot + 1 - len(inputs))
                inputs[slot] = f"{definition.name}:{formal.name}"
                weights.append(_constant(inputs[slot], attrs.pop(formal.name)))
        for name, body in (definition.bodies or {}).items():
            attrs[name] = self.graph(body, _body_inputs(shared.op, body))
        return onnx.NodeProto(
            name=definition.name,
            op_type=shared.op,
            domain=shared.domain,
            overload=definition.overload or None,
            input=inputs,
            output=definition.outputs,
            attribute=attribute_protos(shared.op, shared.domain, opset, attrs),
        )


def _constant(name: str, value: Any) -> TensorProto:
    array = np.asarray(value)
    if array.dtype.kind == "f":
        return numpy_helper.from_array(array.astype(np.float32), name)
    return numpy_helper.from_array(np.atleast_1d(array).astype(np.int64), name)


def _body_inputs(op: str, body: CheckedGraph) -> list[onnx.ValueInfoProto]:
    """A body's inputs take their types from the node's operands, but for a Loop's counter and condition."""
    fixed = (TensorProto.INT64, TensorProto.BOOL) if op == "Loop" else ()
    typed = [
        helper.make_tensor_value_info(name, code, ()) for name, code in zip(body.inputs, fixed, strict=False)
    ]
    return typed + [helper.make_empty_tensor_value_info(name) for name in body.inputs[len(typed) :]]
