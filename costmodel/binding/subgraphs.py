"""Nodes that have a body: binding it, and joining it to the graph around it. If, and local functions."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from costmodel.binding.functions import Function
from costmodel.binding.scope import Scope, Trace, merged_guesses
from costmodel.common.caveats import Caveat, Reason
from costmodel.common.errors import GraphError, LimitError
from costmodel.common.limits import MAX_REPEATS
from costmodel.frontends.checked_graph import CheckedGraph, Definition
from costmodel.ir.node import Node
from costmodel.ir.operator import Operator
from costmodel.ir.step import Value
from costmodel.ir.stored_tensors import describe
from costmodel.ir.tensor import Tensor, tensor, with_contents

if TYPE_CHECKING:
    from costmodel.binding.binder import Binder


class Bound(NamedTuple):
    """A body's steps and its outputs."""

    trace: Trace
    outputs: list[Value]


@dataclass
class Parent:
    """One node that has a body, in the scope where it stands."""

    binder: Binder
    scope: Scope
    definition: Definition
    operator: Operator

    @property
    def name(self) -> str:
        return self.scope.prefix + self.definition.name

    @property
    def operands(self) -> list[Value | None]:
        return [self.scope.visible.get(name) for name in self.definition.inputs]

    def error(self, cause: str) -> GraphError:
        return GraphError(f"Node {self.name!r} ({self.operator.op}): {cause}.")

    def body(self, attribute: str) -> CheckedGraph:
        if attribute not in (self.definition.bodies or {}):
            raise self.error(f"it needs the subgraph {attribute!r} among its attributes")
        return (self.definition.bodies or {})[attribute]

    def bind(
        self, body: CheckedGraph, inputs: Sequence[Value | None], gates: Sequence[Value], **changes: Any
    ) -> Bound:
        """`gates` decide whether and how often the body runs, so it waits for them and has their doubts."""
        outer, definition = self.scope, self.definition
        captured = {name for checked in (definition.bodies or {}).values() for name in checked.captures}
        waited = [outer.visible[name] for name in definition.after if name and name not in captured]
        inner = replace(
            outer,
            checked=body,
            trace=Trace(),
            visible={name: outer.visible[name] for name in body.captures},
            prefix=f"{self.name}/",
            guesses=merged_guesses(gates, outer.guesses),
            after=(*outer.after, *waited, *(gate for gate in gates if not gate.tensor.constant)),
            device=definition.device or outer.device,
            priority=definition.priority or outer.priority,
            module=definition.module or outer.module,
            **changes,
        )
        inner.visible.update({name: value for name, value in zip(body.inputs, inputs, strict=False) if value})
        self.binder.bind_graph(inner, body.outputs)
        if missing := [name for name in body.outputs if name not in inner.visible]:
            raise self.error(f"its body returns {missing[0]!r}, an operand that was left out")
        return Bound(inner.trace, [inner.visible[name] for name in body.outputs])

    def inline(self, bound: Bound, guesses: tuple[Caveat, ...]) -> None:
        """The body's outputs become the node's. The node keeps a row of its own, with no cost."""
        self._check_output_count(len(bound.outputs))
        self.scope.trace.absorb(bound.trace, f"{self.name}/")
        for name, value in zip(self.definition.outputs, bound.outputs, strict=False):
            if name:
                value.guesses = merged_guesses([value], guesses)
                self.binder.override_alias(self.scope.tensor_prefix + name, value)
                self.binder.publish(self.scope, name, value)
        node = self._node(self.operands, [value.tensor for value in bound.outputs], {})
        step = self.binder.new_step(self.scope, self.definition, node, self.operator.qualified)
        step.folded, step.caveats = True, guesses

    def close(
        self,
        bound: Bound,
        outputs: list[Tensor],
        repeats: int = 1,
        doubt: Caveat | None = None,
        shapes_in_doubt: bool = False,
        stacked_bytes: int = 0,
    ) -> None:
        """Add the body, and a last step that keeps everything it reads alive until the final trip."""
        self._check_output_count(len(outputs))
        for step in bound.trace.steps:
            step.repeats *= repeats
            if step.repeats > MAX_REPEATS:
                raise LimitError(
                    f"The loops around {step.name!r} run it more than 2^63 - 1 times, the limit."
                )
            if doubt and doubt not in step.caveats:
                step.caveats = (*step.caveats, doubt)
        if not repeats:
            bound = Bound(Trace(weights=bound.trace.weights), [])
        self.scope.trace.absorb(bound.trace, f"{self.name}/")
        held = [self.scope.visible[name] for name in self.definition.after if name]
        inputs = [*bound.outputs, *self.operands, *held]
        varying = [with_contents(output, None, False) for output in outputs]
        node = self._node(inputs, varying, {"stacked_bytes": stacked_bytes})
        guesses = merged_guesses(inputs, self.scope.guesses)
        shape_doubt = doubt if shapes_in_doubt else None
        step = self.binder.add_step(self.scope, self.definition, node, inputs, guesses, shape_doubt, node.op)
        if doubt and doubt not in step.caveats:
            step.caveats = (doubt, *step.caveats)

    def _node(self, inputs: Sequence[Value | None], outputs: list[Tensor], attrs: Mapping[str, Any]) -> Node:
        shared, operands = self.operator, tuple(value.tensor if value else None for value in inputs)
        return Node(
            shared.op, shared.domain, shared.opset, attrs, operands, tuple(outputs[: shared.output_count])
        )

    def _check_output_count(self, count: int) -> None:
        if count < len(self.definition.outputs):
            raise self.error(f"it names {len(self.definition.outputs)} outputs, but its body gives {count}")


def scalar_of(value: Value | None) -> int | None:
    known = value.tensor.value if value else None
    return int(known.item()) if known is not None and known.size == 1 and np.isfinite(known.item()) else None


def bind_call(parent: Parent, function: Function) -> None:
    attrs = {**function.defaults, **parent.operator.attrs}
    bound = parent.bind(function.body, parent.operands, (), call_attrs=attrs, tensor_prefix=f"{parent.name}/")
    parent.inline(bound, parent.scope.guesses)


def bind_if(parent: Parent) -> None:
    condition = next(iter(parent.operands), None)
    if condition is None or (condition.tensor.size != 1 and not condition.guesses):
        raise parent.error("its condition must be one element")
    branches = [parent.body("then_branch"), parent.body("else_branch")]
    decision = scalar_of(condition)
    if decision is None:
        _bind_costlier_branch(parent, condition, branches)
        return
    taken, other = branches if decision else branches[::-1]
    bound = parent.bind(taken, (), [condition])
    bound.trace.weights += _stored_in(other)
    parent.inline(bound, merged_guesses([condition], parent.scope.guesses))


def _bind_costlier_branch(parent: Parent, condition: Value, branches: list[CheckedGraph]) -> None:
    candidates, failures = {}, []
    for branch in branches:
        try:
            candidates[branch] = parent.bind(branch, (), [condition])
        except GraphError as error:  # a branch may be meant for other input sizes
            failures.append(error)
    if not candidates:
        raise failures[0]
    taken = max(candidates, key=lambda b: sum(map(parent.binder.costs.weigh, candidates[b].trace.steps)))
    bound = candidates[taken]
    bound.trace.weights += _stored_in(branches[taken is branches[0]])
    shapes = {tuple(value.tensor.shape for value in candidate.outputs) for candidate in candidates.values()}
    doubt = Caveat(
        Reason.UNKNOWN_BRANCH,
        f"{parent.name!r} is charged its costlier branch",
        f"values={{{condition.name!r}: True or False}}, or a value for the input that decides it",
    )
    outputs = [value.tensor for value in bound.outputs]
    parent.close(bound, outputs, doubt=doubt, shapes_in_doubt=len(shapes) > 1 or bool(failures))


def _stored_in(body: CheckedGraph) -> list[Value]:
    """The weights of a branch that does not run, which take memory all the same."""
    stored = [Value(source.tensor, source.stored) for source in body.sources if source.stored]
    for definition in body.definitions:
        held = definition.operator.attrs.get("value")
        if definition.operator.qualified == "Constant" and held is not None and hasattr(held, "dims"):
            stored.append(Value(definition.outputs[0], tensor(*describe(held), True)))
        for inner in (definition.bodies or {}).values():
            stored += _stored_in(inner)
    return stored
