"""Which of a model's nodes each node of onnxruntime's optimised graph stands for.

Kernel names alone do not tell: a fused kernel is named after a tensor, or after nothing. But a rewrite keeps
the value at a kernel's border. So each kernel is tied to the source tensors that it ends at, and stands for
the nodes between those and the tensors that other kernels end at.
"""

from itertools import chain
from typing import NamedTuple

from onnx import GraphProto, NodeProto

from costmodel.measuring.onnx_editing import Wiring, all_nodes
from costmodel.profiles.kernel_names import stems

_NCHWC = "com.microsoft.nchwc"
#: Inserted kernels that undo something for their producer; the others prepare an operand for their reader.
_AFTER_PRODUCER = frozenset({"ReorderOutput", "MemcpyToHost"})
_CONVERSIONS = _AFTER_PRODUCER | {"ReorderInput", "MemcpyFromHost"}
_NO_OPS = frozenset({"Identity", "Dropout"})
#: Where several nodes fuse, one of these is the main one.
_HEAVY = frozenset({"Conv", "ConvTranspose", "ConvInteger", "Gemm", "MatMul", "MatMulInteger", "MatMulNBits"})


class Origin(NamedTuple):
    nodes: tuple[str, ...]
    inserted: bool


def trace_origins(source: GraphProto, optimised: GraphProto) -> list[tuple[NodeProto, Origin]]:
    """Each optimised node with its origin."""
    return _Tracer(source, optimised).trace()


class _Tracer:
    """Nodes are told apart by identity, as the two branches of an If may use the same names."""

    def __init__(self, source: GraphProto, optimised: GraphProto) -> None:
        self.nodes, self.kernels = list(all_nodes(source)), list(all_nodes(optimised))
        self.source, self.optimised = Wiring.of(source), Wiring.of(optimised)
        self.by_name: dict[str, list[NodeProto]] = {}
        for node in self.nodes:
            self.by_name.setdefault(node.name, []).append(node)
        self.varying = _varying_tensors(source, {kernel.name for kernel in self.kernels})
        #: The position of the kernel that does a source node's work, by the node's id.
        self.owners: dict[int, int] = {}

    def trace(self) -> list[tuple[NodeProto, Origin]]:
        ends = [self._last_nodes(kernel) for kernel in self.kernels]
        # A node that kept its name and op keeps its work, whoever else writes its tensors now.
        for position, kernel in enumerate(self.kernels):
            if (node := self._named(kernel.name, kernel)) and node.op_type == kernel.op_type:
                self.owners.setdefault(id(node), position)
        for position, last in enumerate(ends):
            for node in last:
                self.owners.setdefault(id(node), position)
        for position, last in enumerate(ends):
            self._claim_ancestors(position, [node for node in last if self.owners[id(node)] == position])
        owned: dict[int, list[NodeProto]] = {}
        for node in self.nodes:
            if id(node) in self.owners:
                owned.setdefault(self.owners[id(node)], []).append(node)
        names = {id(self.kernels[at]): _main_first(self.kernels[at], nodes) for at, nodes in owned.items()}
        return [
            (kernel, Origin(names[id(kernel)], False) if id(kernel) in names else self._served(kernel, names))
            for kernel in self.kernels
        ]

    def _named(self, name: str, kernel: NodeProto) -> NodeProto | None:
        """Of several source nodes with that name, the one most like `kernel`."""

        def unlikeness(node: NodeProto) -> tuple[bool, ...]:
            return id(node) in self.owners, node.output != kernel.output, node.op_type != kernel.op_type

        return min(self.by_name.get(name, ()), key=unlikeness, default=None)

    def _maker(self, tensor: str, kernel: NodeProto) -> NodeProto | None:
        """The source node that computes `tensor`, inside an If that the runtime has replaced by a branch."""
        node = self.source.producers.get(tensor)
        if node is None or node.op_type != "If" or kernel.op_type == "If":
            return node
        slot = list(node.output).index(tensor)
        branches = sorted(node.attribute, key=lambda branch: branch.name not in kernel.name)
        return next(filter(None, (self._maker(held.g.output[slot].name, kernel) for held in branches)), node)

    def _last_nodes(self, kernel: NodeProto) -> list[NodeProto]:
        """The source nodes that `kernel` is known to compute, above all the last ones."""
        if kernel.op_type in _CONVERSIONS and kernel.name not in self.by_name:
            return []
        makers = [self._maker(name, kernel) for name in kernel.output]
        if last := list(filter(None, [*makers, self._named(kernel.name, kernel)])):
            return last
        named = self._named_after(kernel)
        if named is None:
            return self._by_operands(kernel)
        return self._with_absorbed(kernel, named)

    def _named_after(self, kernel: NodeProto) -> NodeProto | None:
        # Blocked kernels are named after a tensor, the others after a node; a name can be both.
        finders = (self._maker, self._named) if kernel.domain == _NCHWC else (self._named,)
        found = (find(stem, kernel) for stem in stems(kernel.name) for find in finders)
        renamed = (self._maker(stem, kernel) for name in kernel.output for stem in stems(name))
        return next(filter(None, chain(found, renamed)), None)

    def _by_operands(self, kernel: NodeProto) -> list[NodeProto]:
        """For a kernel with a new name and new outputs: the one reader of its operands that has its op."""
        op = kernel.op_type.removeprefix("Fused").removeprefix("QLinear")
        readers = (node for name in kernel.input if name for node, _ in self.source.readers.get(name, ()))
        alike = {node.name: node for node in readers if node.op_type == op}
        return list(alike.values()) if len(alike) == 1 else []

    def _with_absorbed(self, kernel: NodeProto, named: NodeProto) -> list[NodeProto]:
        """A convolution or a product keeps its name when it goes on to absorb a sum and an activation."""
        activation = next((held.s.decode() for held in kernel.attribute if held.name == "activation"), None)
        addend = 2 if named.op_type == "MatMul" else 3
        wanted: list[tuple[str, ...]] = [("Add", "Sum")] if any(kernel.input[addend : addend + 1]) else []
        if activation and named.op_type != activation:
            wanted.append((activation,))
        absorbed = [named]
        for ops in wanted:
            readers = self._readers(absorbed[-1])
            if len(readers) == 1 and readers[0].op_type in ops:
                absorbed += readers
        return absorbed

    def _readers(self, node: NodeProto) -> list[NodeProto]:
        readers = [reader for reader, _ in self.source.readers.get(node.output[0], ())]
        return self._readers(readers[0]) if len(readers) == 1 and readers[0].op_type in _NO_OPS else readers

    def _claim_ancestors(self, position: int, last: list[NodeProto]) -> None:
        pending = list(last)
        while pending:
            for name in pending.pop().input:
                node = self.source.producers.get(name)
                if node is not None and name in self.varying and id(node) not in self.owners:
                    self.owners[id(node)] = position
                    pending.append(node)

    def _served(self, kernel: NodeProto, names: dict[int, tuple[str, ...]]) -> Origin:
        """The origin of a kernel that does no node's own work: the nearest kernel that does."""
        backwards = kernel.op_type in _AFTER_PRODUCER or not self._neighbours(kernel, backwards=False)
        while id(kernel) not in names and (neighbours := self._neighbours(kernel, backwards)):
            kernel = neighbours[0]
        return Origin(names.get(id(kernel), ())[:1], True)

    def _neighbours(self, kernel: NodeProto, backwards: bool) -> list[NodeProto]:
        if backwards:
            return [
                self.optimised.producers[name] for name in kernel.input if name in self.optimised.producers
            ]
        return [node for name in kernel.output if name for node, _ in self.optimised.readers.get(name, ())]


def _varying_tensors(source: GraphProto, surviving: set[str]) -> set[str]:
    """The tensors that every run computes. The others were folded away, so no kernel stands for them."""
    constant = {"", *(tensor.name for tensor in source.initializer)}
    varying: set[str] = set()
    for node in all_nodes(source):
        folded = node.op_type in ("Shape", "Size") or all(name in constant for name in node.input)
        (constant if folded and node.name not in surviving else varying).update(node.output)
    return varying


def _main_first(kernel: NodeProto, nodes: list[NodeProto]) -> tuple[str, ...]:
    ranked = sorted(nodes, key=lambda node: (node.op_type not in _HEAVY, node.op_type != kernel.op_type))
    return tuple(dict.fromkeys(node.name for node in (ranked[0], *nodes)))
