"""Checking and ordering a networkx graph. After an edit, only the changed nodes are read again."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Any, NamedTuple

import networkx as nx
import onnx

from costmodel.common.errors import GraphError, LimitError, suggest
from costmodel.common.limits import MAX_OUTPUTS
from costmodel.common.names import UniqueNames
from costmodel.frontends import node_attributes
from costmodel.frontends.checked_graph import CheckedGraph, Definition, Source, topological
from costmodel.frontends.node_attributes import split_domain
from costmodel.frontends.onnx_reader import check_size, from_graph_proto
from costmodel.ir.calls import read_call
from costmodel.ir.operator import Operator, operator, schema_of

_IMMUTABLE = frozenset({str, int, float, bool, bytes, type(None)})
_BODY_TYPES = (nx.DiGraph, onnx.GraphProto)
_NO_ATTRS: Mapping[str, Any] = {}
_BARE_KEYS = frozenset({"op", "inputs", "outputs"})


class _Reading(NamedTuple):
    #: Copies, because the user edits the originals in place.
    data: dict[str, Any]
    predecessors: list[Hashable]
    item: Source | Definition


class LastRead:
    def __init__(self) -> None:
        self._readings: dict[Hashable, _Reading] = {}
        self._outputs: Mapping[Hashable, tuple[str, ...]] = {}
        self._opsets: Mapping[str, int] = {}

    def compare(
        self,
        nodes: Mapping[Hashable, dict[str, Any]],
        predecessors: Mapping[Hashable, Any],
        outputs: Mapping[Hashable, tuple[str, ...]],
        opsets: Mapping[str, int],
    ) -> dict[Hashable, Source | Definition]:
        """The nodes that would be read as they were. All others are forgotten."""
        before = self._readings if opsets == self._opsets else {}
        try:
            same = {
                key: reading
                for key, reading in before.items()
                if reading.data == nodes.get(key) and reading.predecessors == [*predecessors[key]]
            }
        except ValueError:  # an edit put in an array, which has no plain equality
            same = {}
        if outputs != self._outputs:
            moved = {
                name for key, names in self._outputs.items() if outputs.get(key) != names for name in names
            }
            same = {key: reading for key, reading in same.items() if moved.isdisjoint(_tensors(reading.item))}
        self._readings, self._outputs, self._opsets = same, outputs, dict(opsets)
        return {key: reading.item for key, reading in same.items()}

    def keep(self, key: Hashable, data: dict[str, Any], predecessors: Any, item: Source | Definition) -> None:
        """A node that holds an array or a subgraph is not kept: an edit inside one would go unseen."""
        with suppress(TypeError):
            self._readings[key] = _Reading(_copy(data), [*predecessors], item)


def _tensors(item: Source | Definition) -> tuple[str, ...]:
    return (item.tensor,) if isinstance(item, Source) else (*item.inputs, *item.outputs, *item.after)


def _copy(value: Any) -> Any:
    kind = type(value)
    if kind in _IMMUTABLE:
        return value
    if kind is dict:
        return {key: _copy(item) for key, item in value.items()}
    if kind is list or kind is tuple:
        return kind([_copy(item) for item in value])
    raise TypeError(kind)


def check_graph(
    graph: nx.DiGraph[Any],
    opsets: Mapping[str, int] | None = None,
    depth: int = 0,
    last_read: LastRead | None = None,
) -> CheckedGraph:
    """Check and order `graph`, which is left as it is. `opsets` and `depth` are for a nested one."""
    check_size(len(graph), depth)
    node_attributes.check_settings(graph.graph)
    _check_edges(graph)
    return _Reader(graph, graph.graph.get("opsets", opsets or {}), depth).read(last_read)


def _check_edges(graph: nx.DiGraph[Any]) -> None:
    if not any(map(any, map(dict.values, graph._pred.values()))):  # type: ignore[attr-defined]
        return
    for source, target, data in graph.edges(data=True):
        try:
            node_attributes.check_edge(data)
            if graph.number_of_edges(source, target) > 1 and graph.nodes[target].get("inputs") is None:
                raise ValueError(
                    f"it has a parallel edge. Give {target!r} its operands in order, as `inputs`"
                )
        except ValueError as error:
            raise GraphError(f"Edge {source!r} -> {target!r}: {error}.") from error


def _nested_size(body: nx.DiGraph[Any], depth: int, sizes: dict[int, int]) -> int:
    """Its nodes and those of its subgraphs. One that is used twice counts twice, but is walked once."""
    if id(body) not in sizes:
        check_size(len(body), depth)
        held = [value for data in body.nodes.values() for value in (data.get("attrs") or {}).values()]
        inner = [_nested_size(value, depth + 1, sizes) for value in held if isinstance(value, nx.DiGraph)]
        sizes[id(body)] = len(body) + sum(inner)
    return sizes[id(body)]


@lru_cache(maxsize=1 << 10)
def _required_outputs(op: object) -> int:
    schema = schema_of(op, "", 0) if isinstance(op, str) else None
    return schema.min_output if schema else 1


def _check_output_count(key: Hashable, count: int) -> None:
    if count > MAX_OUTPUTS:
        raise LimitError(f"Node {key!r} has {count:,} outputs; the limit is {MAX_OUTPUTS:,}.")


def _annotate(definition: Definition, data: dict[str, Any]) -> None:
    if ("shape" in data or "dtype" in data) and definition.operator.op != node_attributes.OPAQUE:
        definition.stated = node_attributes.stated_type(data)
    if "module" in data:
        definition.module = str(data["module"])
    if "call" in data and isinstance(data["call"], Mapping) and "id" in data["call"]:
        definition.call = read_call(data["call"])
    if "overload" in data:
        definition.overload = data["overload"]
    if data.get("device") is not None:
        definition.device = str(data["device"])
    if "priority" in data:
        definition.priority = node_attributes.number("priority", data["priority"])
    if "time_s" in data:
        definition.time_s = node_attributes.stated_time_s(data)


class _Reader:
    def __init__(self, graph: nx.DiGraph[Any], opsets: Mapping[str, int], depth: int) -> None:
        self.graph, self.opsets, self.depth = graph, opsets, depth
        self.data: dict[Hashable, dict[str, Any]] = dict(graph.nodes(data=True))
        self.outputs: dict[Hashable, tuple[str, ...]] = {}
        self.tensors: set[str] = set()
        self.size = len(graph)
        self._bare_operators: dict[Hashable, Operator] = {}

    def read(self, last_read: LastRead | None) -> CheckedGraph:
        sources: list[Source] = []
        definitions: list[Definition] = []
        # The public `pred` builds a view for each node, which costs as much as all the rest.
        predecessors = self.graph._pred  # type: ignore[attr-defined]
        key: Hashable = None
        try:
            self._name_tensors()
            unchanged = (
                last_read.compare(self.data, predecessors, self.outputs, self.opsets) if last_read else {}
            )
            for key, data in self.data.items():
                item = unchanged.get(key)
                if item is None:
                    item = self._read_node(key, data, predecessors[key])
                    if last_read:
                        last_read.keep(key, data, predecessors[key], item)
                if isinstance(item, Source):
                    sources.append(item)
                else:
                    definitions.append(item)
        except (ValueError, TypeError, AttributeError, OverflowError, GraphError) as error:
            raise GraphError(f"Node {key!r}: {str(error).rstrip('.')}.".replace("?.", "?")) from error
        return self._checked(sources, definitions)

    def _read_node(
        self, key: Hashable, data: dict[str, Any], predecessors: Iterable[Hashable]
    ) -> Source | Definition:
        if not node_attributes.KEYS.issuperset(data):
            node_attributes.check_extra_keys(data)
        if data.get("op") not in node_attributes.SOURCE_OPS:
            return self._definition(key, data, predecessors)
        if predecessors:
            raise ValueError(f"an edge leads into this {data['op']}")
        return node_attributes.read_source(str(key), self.outputs[key][0], data, self.depth > 0)

    def _name_tensors(self) -> None:
        if len(set(map(str, self.data))) < len(self.data):
            raise GraphError("Two nodes have the same name once written as text, like 1 and '1'. Rename one.")
        unnamed = []
        for key, data in self.data.items():
            given = data.get("outputs")
            if not given:
                unnamed.append(key)
                continue
            names = (given,) if isinstance(given, str) else tuple([str(name or "") for name in given])
            _check_output_count(key, len(names))
            for name in filter(None, names):
                if name in self.tensors:
                    raise GraphError(f"Node {key!r} writes tensor {name!r}, which another node writes too.")
                self.tensors.add(name)
            self.outputs[key] = names
        if unnamed:
            self._make_up_tensor_names(unnamed)

    def _make_up_tensor_names(self, keys: list[Hashable]) -> None:
        """The node's own name, then `name:1` and so on, for as many outputs as anything needs."""
        counts = self._output_counts()
        names = list(map(str, keys))
        if not counts and self.tensors.isdisjoint(names):
            self.outputs.update(zip(keys, zip(names), strict=True))
            self.tensors.update(names)
            return
        unique = UniqueNames(self.tensors)
        for key, name in zip(keys, names, strict=True):
            self.outputs[key] = (unique.claim(name),)
        for key in filter(counts.__contains__, keys):
            _check_output_count(key, counts[key])
            self.outputs[key] += tuple(unique.claim(f"{key}:{index}") for index in range(1, counts[key]))
        for key in keys:
            self.tensors.update(self.outputs[key])

    def _output_counts(self) -> dict[Hashable, int]:
        counts: dict[Hashable, int] = {}
        for key, data in self.data.items():
            op = data.get("op")
            if (least := self._split_parts(data) if op == "Split" else _required_outputs(op)) > 1:
                counts[key] = max(counts.get(key, 1), least)
            for ref in data.get("inputs") or ():
                if type(ref) is not str and self._is_port(ref):
                    counts[ref[0]] = max(counts.get(ref[0], 1), ref[1] + 1)
        return counts

    def _split_parts(self, data: Mapping[str, Any]) -> int:
        attrs, operands = data.get("attrs") or {}, list(data.get("inputs") or ())
        sizes = self.data.get(operands[1], {}).get("value", ()) if len(operands) > 1 else ()
        return int(attrs.get("num_outputs", len(attrs.get("split", sizes))))

    def _is_port(self, ref: Any) -> bool:
        """("split", 1), unless a node has that very tuple as its name."""
        is_pair = isinstance(ref, tuple | list) and len(ref) == 2 and isinstance(ref[1], int)
        return is_pair and tuple(ref) not in self.data

    def _operand(self, ref: Any) -> str:
        if ref is None or ref == "":
            return ""
        key, index = ref if self._is_port(ref) else (ref, 0)
        if key not in self.outputs:
            if key in self.tensors and not index:
                return str(key)
            raise ValueError(
                f"its input {key!r} is no node of the graph. {suggest(key, map(str, self.data))}"
            )
        if not 0 <= index < len(self.outputs[key]) or not self.outputs[key][index]:
            raise ValueError(f"it reads output {index} of {key!r}, which names no such output")
        return self.outputs[key][index]

    def _definition(
        self, key: Hashable, data: dict[str, Any], predecessors: Iterable[Hashable]
    ) -> Definition:
        outputs, refs = self.outputs, data.get("inputs")
        if isinstance(refs, str):
            raise ValueError(f"`inputs` is a list of node names: write [{refs!r}]")
        inputs: list[str] = []
        for ref in predecessors if refs is None else refs:
            inputs.append((type(ref) is str and ref in outputs and outputs[ref][0]) or self._operand(ref))
        after = () if refs is None or [*predecessors] == refs else self._unlisted(predecessors, inputs)
        own = outputs[key]
        # Most nodes have nothing but an operator and operands, and share what was read for the first.
        is_bare = _BARE_KEYS.issuperset(data) and type(op := data.get("op")) is str
        if is_bare and (shared := self._bare_operators.get((op, len(own)))):
            return Definition(str(key), shared, tuple(inputs), own, after, None)

        attrs, bodies = data.get("attrs") or _NO_ATTRS, None
        if attrs and any(isinstance(value, _BODY_TYPES) for value in attrs.values()):
            bodies = {name: self._body(v) for name, v in attrs.items() if isinstance(v, _BODY_TYPES)}
            attrs = {name: value for name, value in attrs.items() if name not in bodies}
            after += tuple([name for body in bodies.values() for name in body.captures])
        shared = self._operator(data, attrs, len(own))
        if is_bare:
            self._bare_operators[op, len(own)] = shared
        definition = Definition(str(key), shared, tuple(inputs), own, after, bodies)
        _annotate(definition, data)
        return definition

    def _operator(self, data: dict[str, Any], attrs: Mapping[str, Any], output_count: int) -> Operator:
        if node_attributes.is_opaque(data):
            shared = node_attributes.opaque_operator(data)
            if output_count > 1:
                raise ValueError("opaque work has one output")
            return shared
        domain, op = (data["domain"], data["op"]) if "domain" in data else split_domain(data["op"])
        op = op.removeprefix(f"{domain}.")  # as `cost_graph` writes it
        return operator(op, domain, self.opsets.get(domain), attrs, output_count)

    def _unlisted(self, predecessors: Iterable[Hashable], inputs: list[str]) -> tuple[str, ...]:
        """One tensor of each predecessor that `inputs` does not mention: the control dependencies."""
        read = set(inputs) - {""}
        unread = [self.outputs[key] for key in predecessors if read.isdisjoint(self.outputs[key])]
        return tuple([max(names, key=bool) for names in unread])

    def _body(self, body: nx.DiGraph[Any] | onnx.GraphProto) -> CheckedGraph:
        graph = from_graph_proto(body) if isinstance(body, onnx.GraphProto) else body
        self.size += _nested_size(graph, self.depth + 1, {})
        check_size(self.size, self.depth)
        return check_graph(graph, self.opsets, self.depth + 1)

    def _checked(self, sources: list[Source], definitions: list[Definition]) -> CheckedGraph:
        # A GraphProto written into a hand-built body may capture from further out.
        for name in sorted({name for d in definitions if d.bodies for name in d.after} - self.tensors):
            if not self.depth:
                raise GraphError(
                    f"A subgraph reads {name!r}, which nothing produces. {suggest(name, self.tensors)}"
                )
            sources.append(Source(name, "Capture", name))
        settings = dict(self.graph.graph, opsets=self.opsets)
        ordered = topological(definitions, {source.tensor for source in sources})
        inputs = [source.tensor for source in sources if source.op == "Input"]
        if self.depth:
            inputs = list(settings.get("inputs", inputs))
        outputs = self._outputs(ordered, settings)
        name = str(settings.get("name") or "graph")
        calls = {definition.name: definition.call for definition in ordered if definition.call}
        # PyTorch makes every call, whether or not anything reads its result.
        has_unused = "outputs" in settings and not calls
        return CheckedGraph(name, sources, ordered, inputs, outputs, settings, has_unused, calls)

    def _outputs(self, definitions: list[Definition], settings: Mapping[str, Any]) -> list[str]:
        """The declared outputs, and any sink that an edit has made since."""
        declared = list(settings.get("outputs", ()))
        if self.depth and declared:
            if missing := [name for name in declared if name not in self.tensors]:
                raise GraphError(f"A subgraph's output {missing[0]!r} is produced by nothing.")
            return declared
        outputs = dict.fromkeys(name for name in declared if name in self.tensors)
        read = {name for d in definitions for name in d.inputs} | outputs.keys()
        read.update(name for d in definitions if d.after for name in d.after)
        read.discard("")
        unused = set(settings.get("unused", ()))
        sinks = [d for d in definitions if read.isdisjoint(d.outputs) and d.name not in unused]
        return [*outputs, *(name for d in sinks for name in d.outputs if name)]
