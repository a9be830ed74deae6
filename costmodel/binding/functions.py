"""A model's local functions, and the size of a graph once they are inlined."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from costmodel.common.errors import GraphError, LimitError
from costmodel.common.limits import MAX_NESTING, MAX_NODES
from costmodel.frontends.checked_graph import CheckedGraph, Definition
from costmodel.frontends.networkx_reader import check_graph
from costmodel.frontends.onnx_reader import attribute_value, from_function, function_key, opsets_of
from costmodel.ir.operator import Operator
from costmodel.ops.inference import is_known


class Function(NamedTuple):
    body: CheckedGraph
    defaults: Mapping[str, Any]


class Functions:
    def __init__(self, checked: CheckedGraph, has_user_rule: Callable[[Operator], bool]) -> None:
        self._protos = checked.settings.get("functions") or {}
        self._opsets = checked.settings["opsets"]
        self._has_user_rule = has_user_rule
        self._read: dict[str, Function] = {}
        self._sizes: dict[CheckedGraph, tuple[int, int]] = {}
        if self._protos:
            self._measure(checked, ())

    def __bool__(self) -> bool:
        return bool(self._protos)

    def called_by(self, definition: Definition) -> Function | None:
        """None also where a rule prices the call whole, as a runtime with that kernel would run it."""
        key = function_key(definition.operator.qualified, definition.overload)
        if (
            key not in self._protos
            or is_known(definition.operator)
            or self._has_user_rule(definition.operator)
        ):
            return None
        if key not in self._read:
            proto = self._protos[key]
            opsets = {**self._opsets, **opsets_of(proto.opset_import)}
            defaults = {attribute.name: attribute_value(attribute) for attribute in proto.attribute_proto}
            self._read[key] = Function(check_graph(from_function(proto), opsets, depth=1), defaults)
        return self._read[key]

    def _measure(self, checked: CheckedGraph, path: tuple[CheckedGraph, ...]) -> tuple[int, int]:
        """(nodes, depth) when inlined. Counting first refuses a runaway model before any work is spent."""
        if checked not in self._sizes and len(path) <= MAX_NESTING:
            nodes, depth = len(checked.definitions), 0
            for definition in checked.definitions:
                function = self.called_by(definition)
                if function and function.body in (*path, checked):
                    raise GraphError(
                        f"Function {definition.operator.qualified!r} is recursive; ONNX forbids that."
                    )
                for inner in [function.body] if function else (definition.bodies or {}).values():
                    inner_nodes, inner_depth = self._measure(inner, (*path, checked))
                    nodes, depth = nodes + inner_nodes, max(depth, inner_depth + 1)
            self._sizes[checked] = nodes, depth
        nodes, depth = self._sizes.get(checked, (0, 0))
        if len(path) + depth > MAX_NESTING:
            raise LimitError(
                f"Functions and subgraphs are nested more than {MAX_NESTING} deep, which is the limit."
            )
        if nodes > MAX_NODES:
            raise LimitError(f"With its functions inlined the graph passes the limit of {MAX_NODES:,} nodes.")
        return nodes, depth
