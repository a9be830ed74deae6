"""Propagating shapes and small values through a CheckedGraph, which gives a Program."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

from costmodel.binding.dimensions import Bindings, Dimensions, steered
from costmodel.binding.functions import Functions
from costmodel.binding.generation import bind_generation
from costmodel.binding.loops import bind_loop, bind_scan, bind_sequence_map
from costmodel.binding.scope import Conflict, Scope, Trace, declared_tensor, guess_caveat, merged_guesses
from costmodel.binding.stated_types import check_stated, with_stated
from costmodel.binding.subgraphs import Parent, bind_call, bind_if
from costmodel.common.caveats import Caveat
from costmodel.common.errors import GraphError, OptionError, suggest
from costmodel.frontends.checked_graph import CheckedGraph, Definition, Source, ancestors, wanted_tensors
from costmodel.ir.node import Node
from costmodel.ir.operator import CallerAttribute, Operator, operator
from costmodel.ir.program import Program
from costmodel.ir.step import Role, Step, Value, role_of_stored
from costmodel.ir.tensor import Shape, Tensor, tensor
from costmodel.ops.control import GENERATION_OPS
from costmodel.ops.inference import Inferred, infer

CONTROL_FLOW: dict[str, Callable[[Parent], None]] = {
    "If": bind_if,
    "Loop": bind_loop,
    "Scan": bind_scan,
    "SequenceMap": bind_sequence_map,
    **dict.fromkeys(GENERATION_OPS, bind_generation),
}
_STORING_OPS = ("Constant", "ConstantOfShape")
_SHAPE_OPS = ("Shape", "Size", "SequenceLength")


class Costs(Protocol):
    """The little that binding needs to know of the op-level estimator."""

    def has_user_rule(self, shared: Operator) -> bool: ...

    def user_shapes(self, node: Node) -> Sequence[Shape] | None: ...

    def weigh(self, step: Step) -> int:
        """A device-free measure of work, to pick the costlier branch of an undecided If."""


@dataclass
class Binder:
    bindings: Bindings
    dimensions: Dimensions
    functions: Functions
    costs: Costs
    memo: dict[Hashable, Any]
    on_conflict: Callable[[Conflict], None]

    def __post_init__(self) -> None:
        self.overridden = self.bindings.shapes.keys() | self.bindings.values.keys()
        self.overrides_met: set[str] = set()
        self._is_special: dict[Operator, bool] = {}

    def bind_graph(self, scope: Scope, outputs: Sequence[str], prune: bool = True) -> None:
        """Add the steps that `outputs` need. A nested graph's inputs and captures are already visible."""
        checked = scope.checked
        definitions, needed = ancestors(checked, outputs) if prune else (checked.definitions, None)
        for source in checked.sources:
            if source.op == "Weight" and (needed is None or source.tensor in needed):
                scope.trace.weights.append(self.add_source(scope, source))
        is_special, is_nested = self._is_special, bool(scope.prefix or self.functions)
        for definition in definitions:
            shared = definition.operator
            if shared not in is_special:
                is_special[shared] = shared.qualified in CONTROL_FLOW or self.costs.has_user_rule(shared)
            if is_nested or is_special[shared] or definition.time_s is not None:
                self._bind_any(scope, definition)
            else:
                self._bind_operator(scope, definition, shared, user_rule=False)
            if definition.stated:
                check_stated(scope, definition, self.dimensions)

    def add_source(self, scope: Scope, source: Source) -> Value:
        name = scope.tensor_prefix + source.tensor
        value = Value(name, source.stored) if source.stored else self.dimensions.value_of(source)
        if value.tensor.constant:
            value.role = role_of_stored(value.tensor)
        if name in self.overridden:
            self._override(value, name, is_computed=False)
        scope.visible[source.tensor] = scope.trace.values[name] = value
        return value

    def publish(self, scope: Scope, local_name: str, value: Value) -> None:
        scope.visible[local_name] = scope.trace.values[scope.tensor_prefix + local_name] = value

    def _bind_any(self, scope: Scope, definition: Definition) -> None:
        shared = definition.operator
        if scope.call_attrs is not None:
            shared = _with_caller_attributes(scope, definition)
        function = self.functions.called_by(definition)
        has_bodies = shared.qualified in CONTROL_FLOW and not (
            shared.domain and self.costs.has_user_rule(shared)
        )
        if definition.time_s is not None and (function or has_bodies):
            raise GraphError(
                f"Node {definition.name!r}: {shared.op} takes the time of the nodes inside it. "
                "Give `time_s` to those, or replace it by one node of opaque work."
            )
        if function:
            bind_call(Parent(self, scope, definition, shared), function)
        elif has_bodies:
            CONTROL_FLOW[shared.qualified](Parent(self, scope, definition, shared))
        else:
            self._bind_operator(scope, definition, shared, self.costs.has_user_rule(shared))

    def _bind_operator(self, scope: Scope, definition: Definition, shared: Operator, user_rule: bool) -> None:
        inputs = [*map(scope.visible.get, definition.inputs)]
        key = (shared, *[value and value.tensor for value in inputs])
        inferred: Inferred | None = self.memo.get(key)
        if inferred is None:
            inferred = self.memo[key] = infer(shared, key[1:])  # type: ignore[arg-type]
        guesses = merged_guesses(inputs, scope.guesses)
        node, doubt = inferred.node, None
        if inferred.doubt or user_rule:
            node, doubt = self._settle(scope, definition, inferred, guesses, user_rule)
        if definition.time_s is not None:
            # As under a user's rule, a node with a name is hidden from every fusion.
            node = replace(node, name=scope.prefix + definition.name)
        # A conflict only follows from the guesses before it, and those are what is carried on.
        carried = None if inferred.error and guesses else doubt
        step = self.add_step(scope, definition, node, inputs, guesses, carried, shared.qualified)
        step.time_s = definition.time_s
        if doubt and not carried:
            step.caveats, step.conflicted = (*step.caveats, doubt), True
        if inferred.folded:
            _fold_unless_trained(step, scope.trace)

    def _settle(
        self,
        scope: Scope,
        definition: Definition,
        inferred: Inferred,
        guesses: tuple[Caveat, ...],
        user_rule: bool,
    ) -> tuple[Node, Caveat | None]:
        """Improve on guessed outputs with the user's rule or what the file declares."""
        node, name = inferred.node, scope.prefix + definition.name
        doubt = guess_caveat(scope, definition, inferred, guesses) if inferred.doubt else None
        declared = scope.checked.settings.get("declared")
        if doubt and declared:
            pairs = zip(definition.outputs, node.outputs, strict=True)
            outputs = tuple(declared_tensor(declared.get(n), guess, self.dimensions) for n, guess in pairs)
            node = replace(node, outputs=outputs)
        if doubt and definition.stated:
            node = with_stated(node, definition.stated, self.dimensions)
        if user_rule:
            node = replace(node, name=name)
            if (shapes := self.costs.user_shapes(node)) is not None:
                pairs = zip(node.outputs, shapes, strict=True)  # type: ignore[arg-type]
                return replace(node, outputs=tuple(_resized(old, shape) for old, shape in pairs)), None  # type: ignore[arg-type]
        if inferred.error is not None:
            self.on_conflict(Conflict(name, node, inferred.error, () if inferred.malformed else guesses))
        return node, doubt

    def add_step(
        self,
        scope: Scope,
        definition: Definition,
        node: Node,
        inputs: list[Value | None],
        guesses: tuple[Caveat, ...],
        doubt: Caveat | None,
        op: str,
    ) -> Step:
        """`guesses` are the doubts about its operands, and `doubt` its own about its outputs."""
        step = self.new_step(scope, definition, node, op)
        step.inputs = inputs
        carried = (doubt, *guesses) if doubt else guesses
        prefix = scope.tensor_prefix
        outputs = []
        for index, name in enumerate(definition.outputs):
            value = Value(prefix + name, node.outputs[index], carried)
            outputs.append(value)
            if name:
                scope.visible[name] = scope.trace.values[value.name] = value
        step.outputs, step.caveats = tuple(outputs), carried
        if self.overridden and not self.overridden.isdisjoint([value.name for value in outputs]):
            self._override_outputs(step, guesses)
        return step

    def new_step(self, scope: Scope, definition: Definition, node: Node, op: str) -> Step:
        step = Step(scope.prefix + definition.name, op, node.attrs, [], (), node)
        step.device = definition.device or scope.device
        step.priority = definition.priority or scope.priority
        step.module = definition.module or scope.module
        if definition.after or scope.after:
            step.after = scope.after + tuple([scope.visible[name] for name in definition.after if name])
        scope.trace.steps.append(step)
        return step

    def _override_outputs(self, step: Step, guesses: tuple[Caveat, ...]) -> None:
        for value in step.outputs:
            if value.name in self.overridden:
                self._override(value, value.name, is_computed=True)
        step.edited = tuple(value.tensor for value in step.outputs) != step.node.outputs
        if all(value.name in self.overridden for value in step.outputs if value.name):
            step.caveats = guesses

    def override_alias(self, name: str, value: Value) -> None:
        """Apply what the user gave for `name` to the tensor of a body that it stands for."""
        if name in self.overridden:
            self._override(value, name, is_computed=True)

    def _override(self, value: Value, name: str, is_computed: bool) -> None:
        """Apply `shapes=` and `values=` to one tensor."""
        self.overrides_met.add(name)
        shape, given = self.bindings.shapes.get(name), self.bindings.values.get(name)
        if shape is not None and value.tensor.items is None:
            if shape != value.tensor.shape and not (is_computed and value.guesses):
                raise OptionError(
                    f"shapes: {name!r} is given {shape}, but the graph makes it {value.tensor.shape}. "
                    "Pin only inputs, and tensors whose size depends on data."
                )
            value.tensor = _resized(value.tensor, shape)
            # A value computed from a guessed shape stays a guess, whatever its own shape.
            if value.tensor.contents is None:
                value.guesses = ()
        if given is not None:
            if value.guesses and shape is None and is_computed and given.size != 1:
                value.tensor = _resized(value.tensor, given.shape)
            value.tensor = steered(name, value.tensor, given)
            if given.size == value.tensor.size and is_computed:
                value.guesses = ()


def _fold_unless_trained(step: Step, trace: Trace) -> None:
    """Shape arithmetic never runs. Whether arithmetic on weights does is for a runtime to say."""
    if step.op in _STORING_OPS:
        trace.weights += step.outputs
        step.folded, step.output.role = True, role_of_stored(step.output.tensor)
    elif step.op in _SHAPE_OPS or all(value is None or value.role is Role.CONSTANT for value in step.inputs):
        step.folded = True
        for value in step.outputs:
            value.role = Role.CONSTANT


def _resized(old: Tensor, shape: Shape) -> Tensor:
    return old if old.shape == shape else tensor(old.dtype, shape, old.constant)


def _with_caller_attributes(scope: Scope, definition: Definition) -> Operator:
    shared, given = definition.operator, scope.call_attrs or {}
    attrs = {
        name: given.get(value.name) if isinstance(value, CallerAttribute) else value
        for name, value in shared.attrs.items()
    }
    try:
        return operator(shared.op, shared.domain, shared.opset, attrs, shared.output_count)
    except ValueError as error:
        raise GraphError(f"Node {scope.prefix + definition.name!r}: {error}") from error


def bind(
    checked: CheckedGraph,
    bindings: Bindings,
    costs: Costs,
    memo: dict[Hashable, Any],
    on_conflict: Callable[[Conflict], None],
) -> Program:
    """`memo` keeps inferred Nodes between calls. `on_conflict` raises, or lets a node go on with a guess."""
    dimensions = Dimensions(checked, bindings)
    binder = Binder(bindings, dimensions, Functions(checked, costs.has_user_rule), costs, memo, on_conflict)
    trace = Trace()
    scope = Scope(checked, trace, {})
    inputs = [binder.add_source(scope, source) for source in checked.sources if source.op == "Input"]
    outputs = checked.outputs if bindings.outputs is None else wanted_tensors(checked, bindings.outputs)
    binder.bind_graph(scope, outputs, prune=checked.has_unused or bindings.outputs is not None)
    if unmet := binder.overridden - binder.overrides_met:
        _check_names(checked, bindings, unmet - trace.values.keys(), trace)

    for step in trace.steps if checked.calls else ():
        if (call := checked.calls.get(step.name)) and call.assumption:
            step.caveats += (call.assumption,)
    by_hand = [] if "origin" in checked.settings else checked.sources
    sources = {s.name: scope.visible[s.tensor] for s in by_hand if s.tensor in scope.visible}
    wanted = [scope.visible[name] for name in outputs]
    return Program(
        checked.name,
        trace.steps,
        inputs,
        wanted,
        trace.weights,
        trace.values,
        dimensions.sizes,
        sources,
        set(wanted),
        calls=checked.calls,
        frozen=frozenset(checked.settings.get("frozen", ())),
        notes=tuple(map(str, checked.settings.get("trace_notes", ()))),
    )


def _check_names(checked: CheckedGraph, bindings: Bindings, unmet: set[str], trace: Trace) -> None:
    """A name may belong to a part of the graph that does not run, but must belong to some part."""
    known, pending = set(trace.values), [checked]
    while pending:
        part = pending.pop()
        known.update(source.tensor for source in part.sources)
        for definition in part.definitions:
            known.update(definition.outputs)
            pending += (definition.bodies or {}).values()
    for name in sorted(unmet - known):
        option = "shapes" if name in bindings.shapes else "values"
        raise OptionError(
            f"{option}: the graph has no tensor {name!r}. {suggest(name, sorted(known - {''}))}"
        )
