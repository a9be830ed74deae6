"""Drafted nodes as a networkx graph."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import networkx as nx
import numpy as np

from costmodel.common.names import UniqueNames
from costmodel.frontends.pytorch.drafting import OPSET, Drafts, Ref, ints
from costmodel.frontends.pytorch.free_sizes import Arithmetic, Axis, Size
from costmodel.frontends.pytorch.trace import Origin, Slot
from costmodel.ir.stored_tensors import may_steer
from costmodel.ir.tensor import INDEX_TYPES


def assembled(
    drafts: Drafts, input_shapes: Sequence[tuple[int | str, ...]], sizes: Mapping[tuple[int, int], list[Size]]
) -> "nx.DiGraph[str]":
    """`sizes` replaces some literals, by node and operand."""
    assembly = _Assembly(drafts)
    declared = iter(input_shapes)
    for slot, ref in drafts.sources.items():
        is_input = slot.origin is Origin.INPUT
        data = {"op": "Input", "shape": next(declared)} if is_input else _weight(slot, ref)
        assembly.add(ref.name, [ref.name], dtype=ref.dtype, **data)
    for place, node in enumerate(drafts.nodes):
        operands = [
            ref
            and (assembly.sized(sizes[place, slot], ref) if (place, slot) in sizes else assembly.name_of(ref))
            for slot, ref in enumerate(node.inputs)
        ]
        domain, _, op = node.op.rpartition(".")
        facts = ({"domain": domain} if domain else {}) | ({"call": node.call.as_data()} if node.call else {})
        names = [ref.name for ref in node.outputs]
        assembly.add(node.name, names, operands, op=op, attrs=node.attrs, module=node.module, **facts)
    graph = assembly.graph()
    outputs = list(dict.fromkeys(ref.name for ref in drafts.outputs))
    graph.graph.update(
        origin="torch",
        opsets={"": OPSET} | {node.op.rpartition(".")[0]: 1 for node in drafts.nodes if "." in node.op},
        inputs=[ref.name for slot, ref in drafts.sources.items() if slot.origin is Origin.INPUT],
        outputs=outputs,
        unused=[
            name
            for name, after in graph.adjacency()
            if not after and set(outputs).isdisjoint(graph.nodes[name]["outputs"])
        ],
        frozen=[
            ref.name for slot, ref in drafts.sources.items() if ref.tensor.constant and not slot.trainable
        ],
    )
    return graph


def _weight(slot: Slot, ref: Ref) -> dict[str, Any]:
    """Indices and single numbers keep their values, so that the graph can also be run."""
    data: dict[str, Any] = {"op": "Weight", "shape": ref.shape}
    is_setting = ref.dtype in INDEX_TYPES or (ref.tensor.size == 1 and ref.dtype == "float32")
    if slot.data and is_setting and may_steer(ref.dtype, ref.tensor.size):
        data["value"] = slot.data().detach().cpu().numpy().copy()
    return data


class _Assembly:
    def __init__(self, drafts: Drafts) -> None:
        taken = [ref.name for node in drafts.nodes for ref in node.outputs]
        self._names = UniqueNames([*taken, *(ref.name for ref in drafts.sources.values())])
        self._nodes: dict[str, dict[str, Any]] = {}
        self._edges: list[tuple[str, str]] = []
        #: By tensor: its node, and which output of that it is.
        self._ports: dict[str, tuple[str, int]] = {}
        self._made: dict[Hashable, str] = {}

    def graph(self) -> "nx.DiGraph[str]":
        graph: nx.DiGraph[str] = nx.DiGraph()
        graph.add_nodes_from(self._nodes.items())
        graph.add_edges_from(self._edges)
        return graph

    def add(
        self, name: str, outputs: list[str], operands: Sequence[str | None] | None = None, **data: Any
    ) -> None:
        if operands is not None:
            ports = [self._ports[operand] if operand else None for operand in operands]
            data["inputs"] = [port and (port if port[1] else port[0]) for port in ports]
            self._edges += [(port[0], name) for port in ports if port]
        self._nodes[name] = {**data, "outputs": outputs}
        self._ports.update({output: (name, index) for index, output in enumerate(outputs)})

    def name_of(self, ref: Ref) -> str:
        if ref.name:
            return ref.name
        key = (ref.dtype, ref.shape, ref.numbers)
        if key not in self._made:
            name = self._made[key] = self._names.claim("literal")
            self.add(
                name, [name], op="Weight", shape=ref.shape, dtype=ref.dtype, value=np.array(ref.tensor.value)
            )
        return self._made[key]

    def sized(self, sizes: list[Size], literal: Ref) -> str:
        """A tensor like `literal`, with these elements."""
        if not literal.rank:
            return self._node("Squeeze", self._size(sizes[0]))
        if len(numbers := [size for size in sizes if isinstance(size, int)]) == len(sizes):
            return self.name_of(ints(numbers))
        parts = list(map(self._size, sizes))
        return self._node("Concat", *parts, axis=0) if len(parts) > 1 else parts[0]

    def _size(self, size: Size) -> str:
        if isinstance(size, Axis):
            return self._node("Shape", size.tensor, start=size.axis, end=size.axis + 1)
        if isinstance(size, Arithmetic):
            return self._node(size.op, self._size(size.left), self._size(size.right))
        return self.name_of(ints([size]))

    def _node(self, op: str, *operands: str, **attrs: int) -> str:
        key = (op, operands, *attrs.values())
        if key not in self._made:
            name = self._made[key] = self._names.claim(f"size_{op}")
            self.add(name, [name], operands, op=op, attrs=attrs)
        return self._made[key]
