"""From a CheckedGraph to a Program, and what to do about nodes whose operands do not fit them."""

from collections.abc import Hashable
from dataclasses import replace
from typing import Any

from costmodel.binding.binder import bind
from costmodel.binding.dimensions import Bindings
from costmodel.binding.scope import Conflict, merged_guesses
from costmodel.common.caveats import Reason
from costmodel.frontends.checked_graph import CheckedGraph
from costmodel.ir.program import Program
from costmodel.ops.costing import Costing

#: The axis of the first operand that must match the weights.
_FEATURE_AXES = {"Conv": 1, "ConvTranspose": 1, "Gemm": -1, "MatMul": -1}
#: Large enough for any window, and unlike 1 in every way.
_OTHER_GUESS = 256


def bound_program(
    checked: CheckedGraph, bindings: Bindings, costing: Costing, memo: dict[Hashable, Any]
) -> Program:
    """Raises where the graph contradicts itself. Where a guessed size may be to blame, it is marked."""
    program, conflicts = _with_conflicts(checked, bindings, costing, memo)
    if suspects := [conflict for conflict in conflicts if _may_be_real(conflict)]:
        _, again = _with_conflicts(checked, replace(bindings, unbound_size=_OTHER_GUESS), costing, memo)
        _raise_if_lasting(suspects, again)
    return program


def _with_conflicts(
    checked: CheckedGraph, bindings: Bindings, costing: Costing, memo: dict[Hashable, Any]
) -> tuple[Program, list[Conflict]]:
    conflicts = []

    def on_conflict(conflict: Conflict) -> None:
        if not conflict.guesses:
            raise conflict.error()
        conflicts.append(conflict)

    program = bind(checked, bindings, costing, memo, on_conflict)
    running = [step for step in program.steps if not step.is_static]
    nodes = dict.fromkeys([step.node for step in running])
    refusals = {node: cause for node in nodes if (cause := costing.refusal(node))}
    for step in running if refusals else ():
        if step.node in refusals:
            guesses, step.conflicted = merged_guesses(step.inputs, step.caveats), True
            on_conflict(Conflict(step.name, step.node, refusals[step.node], guesses))
    return program, conflicts


def _may_be_real(conflict: Conflict) -> bool:
    return conflict.node.qualified_op in _FEATURE_AXES and any(conflict.node.inputs)


def _raise_if_lasting(suspects: list[Conflict], with_other_guess: list[Conflict]) -> None:
    """A mismatch of features that no unbound dimension reaches is the graph's own."""
    recurring = {conflict.name: conflict for conflict in reversed(with_other_guess)}
    first = suspects[0]
    other = recurring.get(first.name)
    if other is None or first.node.inputs[1:] != other.node.inputs[1:] or first.node.attrs.get("transA"):
        return
    operands = [value for conflict in (first, other) for value in conflict.guesses]
    only_unbound = all(guess.reason is Reason.UNBOUND_DIMENSION for guess in operands)
    axis = _FEATURE_AXES[first.node.op]
    shapes = [conflict.node.input_shapes[0] or () for conflict in (first, other)]
    if only_unbound and len({shape[axis:][:1] for shape in shapes}) == 1:
        raise first.error()
