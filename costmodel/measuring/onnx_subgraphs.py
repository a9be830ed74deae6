"""Walking an ONNX model together with its subgraphs."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from onnx import GraphProto, ModelProto, NodeProto, TensorProto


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
    def of(cls, graph: GraphProto) -> "Wiring":
        wiring = cls()
        for node in all_nodes(graph):
            wiring.producers.update(dict.fromkeys(filter(None, node.output), node))
            for slot, name in enumerate(node.input):
                wiring.readers.setdefault(name, []).append((node, slot))
        return wiring

    def producer_op(self, name: str) -> str:
        return self.producers[name].op_type if name in self.producers else ""
