"""Walking an ONNX model together with its subgraphs, and the edits that make it ready to run."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from onnx import FunctionProto, GraphProto, ModelProto, NodeProto, TensorProto, helper, inliner

from costmodel.frontends.onnx_reader import node_names
from costmodel.frontends.onnx_writer import USUAL_IR_VERSION
from costmodel.ir.tensor import Shape

#: onnxruntime may have a kernel of its own for a function in these domains.
_RUNTIME_DOMAINS = ("", "ai.onnx", "com.microsoft")
#: Ends the name of a node inside a function, so that what the inliner appends can be taken off again.
_END_OF_NAME = "\x1f"


def subgraphs(node: NodeProto) -> Iterator[GraphProto]:
    return (attribute.g for attribute in node.attribute if attribute.HasField("g"))


def all_graphs(graph: GraphProto) -> Iterator[GraphProto]:
    yield graph
    for node in graph.node:
        for body in subgraphs(node):
            yield from all_graphs(body)


def all_nodes(graph: GraphProto) -> Iterator[NodeProto]:
    """In the file's order, a subgraph's nodes ahead of the node that holds it."""
    for node in graph.node:
        for body in subgraphs(node):
            yield from all_nodes(body)
        yield node


def stored_tensors(model: ModelProto) -> Iterator[tuple[str, TensorProto]]:
    """Every initializer and tensor attribute, with the name that nodes read it by."""
    for graph in all_graphs(model.graph):
        yield from ((tensor.name, tensor) for tensor in graph.initializer)
    in_functions = (node for function in model.functions for node in function.node)
    for node in (*all_nodes(model.graph), *in_functions):
        yield from ((node.output[0], held.t) for held in node.attribute if held.HasField("t"))


def int_attribute(node: NodeProto, name: str, default: int) -> int:
    return next((attribute.i for attribute in node.attribute if attribute.name == name), default)


@dataclass
class Wiring:
    """Who writes and who reads each tensor."""

    producers: dict[str, NodeProto] = field(default_factory=dict)
    readers: dict[str, list[tuple[NodeProto, int]]] = field(default_factory=dict)

    @classmethod
    def of(cls, graph: GraphProto) -> Wiring:
        wiring = cls()
        for node in all_nodes(graph):
            wiring.producers.update(dict.fromkeys(filter(None, node.output), node))
            for slot, name in enumerate(node.input):
                wiring.readers.setdefault(name, []).append((node, slot))
        return wiring

    def producer_op(self, name: str) -> str:
        return self.producers[name].op_type if name in self.producers else ""


def with_unique_names(model: ModelProto, order: Sequence[str]) -> ModelProto:
    """`model`, changed in place or replaced, with local functions inlined and nodes named `parent/child`.

    `order` lists the top-level nodes in an order that they can run in.
    """
    functions = {
        (f.domain, f.name, f.overload): f for f in model.functions if f.domain not in _RUNTIME_DOMAINS
    }
    copies: list[FunctionProto] = []

    def name_nodes(nodes: Sequence[NodeProto], prefix: str, ending: str) -> None:
        for node, name in zip(nodes, node_names(nodes), strict=True):
            node.name = prefix + name + ending
            for body in subgraphs(node):
                name_nodes(body.node, f"{prefix}{name}/", ending)
            if function := functions.get((node.domain, node.op_type, node.overload)):
                # Each call gets a copy of its function, whose nodes can then be named after that call.
                copy = FunctionProto()
                copy.CopyFrom(function)
                copy.name = node.op_type = f"{function.name}_call{len(copies)}"
                copies.append(copy)
                name_nodes(copy.node, f"{prefix}{name}/", _END_OF_NAME)

    name_nodes(model.graph.node, "", "")
    positions = {name: position for position, name in enumerate(order)}
    model.graph.node.sort(key=lambda node: positions[node.name])
    if not copies:
        return model
    kept = [function for function in model.functions if function.domain in _RUNTIME_DOMAINS]
    del model.functions[:]
    model.functions.extend(kept + copies)
    imported = {entry.domain for entry in model.opset_import}
    needed = {entry.domain: entry for copy in copies for entry in copy.opset_import}
    model.opset_import.extend(entry for domain, entry in needed.items() if domain not in imported)
    inlined = inliner.inline_selected_functions(model, [(copy.domain, copy.name) for copy in copies])
    for node in all_nodes(inlined.graph):
        node.name = node.name.partition(_END_OF_NAME)[0]
    return inlined


def lower_ir_version(model: ModelProto) -> None:
    """onnx stamps a new model with its own version, which onnxruntime refuses until it has caught up."""
    needed = helper.find_min_ir_version_for(model.opset_import, ignore_unknown=True)
    model.ir_version = min(model.ir_version, max(needed, USUAL_IR_VERSION))


def bind_inputs(graph: GraphProto, shapes: Mapping[str, Shape]) -> None:
    """Make the input shapes static, as a runtime fuses differently when they are not."""
    resized = False
    for declared in graph.input:
        if declared.name in shapes and declared.type.HasField("tensor_type"):
            kind, shape = declared.type.tensor_type, shapes[declared.name]
            resized |= any(
                0 < dim.dim_value != size for dim, size in zip(kind.shape.dim, shape, strict=False)
            )
            declared.type.CopyFrom(helper.make_tensor_type_proto(kind.elem_type, shape))
    if resized:  # What the file says of other tensors was for the old size.
        for inner in all_graphs(graph):
            del inner.value_info[:]
            for output in inner.output:
                if output.type.HasField("tensor_type"):
                    output.type.tensor_type.ClearField("shape")


def keep_outputs(graph: GraphProto, outputs: Iterable[str]) -> None:
    """Make `outputs` the graph's, and drop the nodes, inputs and weights that they do not need."""
    del graph.output[:]
    graph.output.extend(map(helper.make_empty_tensor_value_info, outputs))
    needed = {output.name for output in graph.output}
    for position in reversed(range(len(graph.node))):
        node = graph.node[position]
        if needed.isdisjoint(filter(None, node.output)):
            del graph.node[position]
        else:
            needed.update(node.input)
            for body in subgraphs(node):
                needed.update(name for inner in all_nodes(body) for name in inner.input)
    for listed in (graph.input, graph.initializer):
        for position in reversed(range(len(listed))):
            if listed[position].name not in needed:
                del listed[position]
