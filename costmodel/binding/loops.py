"""Binding Loop, Scan and SequenceMap. A body is bound once, never unrolled."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from costmodel.binding.subgraphs import Bound, Parent, scalar_of
from costmodel.common.caveats import Caveat, Reason
from costmodel.common.errors import OptionError
from costmodel.common.limits import MAX_OUTPUTS
from costmodel.frontends.checked_graph import CheckedGraph
from costmodel.ir.step import Value
from costmodel.ir.stored_tensors import known_tensor
from costmodel.ir.tensor import Tensor, sequence, tensor, with_contents
from costmodel.ops.sequences import check_member_count

# Exporters write the largest integer as the trip count of a while loop.
_NO_TRIP_LIMITS = (2**31 - 1, 2**63 - 1)


def _varying(value: Value, like: Tensor | None = None) -> Value:
    """A body's input, which changes from trip to trip even where it starts as a constant."""
    if like is None and not value.tensor.constant and value.tensor.contents is None:
        return value
    return Value(value.name, with_contents(like or value.tensor, None, False), value.guesses)


def _required(
    parent: Parent, operands: Sequence[Value | None], body: CheckedGraph, extra: int = 0
) -> list[Value]:
    present = [operand for operand in operands if operand]
    if len(present) != len(operands) or len(body.inputs) != len(present) + extra:
        raise parent.error(
            f"its body takes {len(body.inputs)} inputs, but it is given {len(present) + extra}"
        )
    return present


def bind_loop(parent: Parent) -> None:
    body = parent.body("body")
    limit, condition, *rest = [*parent.operands, None, None][: max(len(parent.operands), 2)]
    initial = _required(parent, rest, body, extra=2)
    counter = Value(body.inputs[0], tensor("int64", ()))
    going_on = Value(body.inputs[1], known_tensor("bool", np.array(True)))
    gates = [gate for gate in (limit, condition) if gate]
    bound = parent.bind(body, [counter, going_on, *map(_varying, initial)], gates)
    if len(bound.outputs) <= len(initial):
        raise parent.error("its body must return a condition and every carried value")
    again, *results = bound.outputs

    trips, doubt = _trip_count(parent, limit, condition, again)
    for before, after in zip(initial, results, strict=False) if not doubt else ():
        if added := _appended(before.tensor, after.tensor, 1):
            check_member_count(len(before.tensor.items or ()) + len(added) * trips)
    carried = [_after_trips(a.tensor, b.tensor, trips) for a, b in zip(initial, results, strict=False)]
    stacked = [tensor(value.tensor.dtype, (trips, *value.tensor.shape)) for value in results[len(initial) :]]
    growing = [
        a.name for a, b in zip(initial, results, strict=False) if _changes_shape(a.tensor, b.tensor, trips)
    ]
    shapes_in_doubt = bool(growing or (doubt and (stacked or any(t.items for t in carried))))
    if growing and not doubt:
        detail = f"{growing[0]!r} changes shape on each trip of {parent.name!r}; the first trip is priced"
        doubt = Caveat(Reason.DATA_DEPENDENT_SIZE, detail, "estimate the body alone at a typical size")
    stacked_bytes = sum(output.bytes for output in stacked)
    parent.close(
        Bound(bound.trace, [*results, again]), carried + stacked, trips, doubt, shapes_in_doubt, stacked_bytes
    )


def _trip_count(
    parent: Parent, limit: Value | None, condition: Value | None, again: Value
) -> tuple[int, Caveat | None]:
    given = parent.binder.bindings.values
    if parent.name in given:
        parent.binder.overrides_met.add(parent.name)
        if given[parent.name].size != 1 or not 0 <= given[parent.name].item() < 2**63:
            raise OptionError(f"values: the trip count of {parent.name!r} must be one number, 0 or more.")
        return int(given[parent.name].item()), None
    most = scalar_of(limit)
    most = None if most is None or most in _NO_TRIP_LIMITS else max(most, 0)
    starts, continues = (scalar_of(condition), scalar_of(again)) if condition else (True, True)
    if most == 0 or starts == 0:
        return 0, None
    if starts and continues == 0:
        return 1, None
    if most is not None and limit and ((starts and continues) or limit.name in given):
        return most, None
    trips = 1 if most is None else most
    steering = limit.name if limit and limit.tensor.value is None else parent.name
    detail = f"{parent.name!r} is charged {trips:,} trip{'s' * (trips != 1)}"
    return trips, Caveat(Reason.UNKNOWN_TRIP_COUNT, detail, f"values={{{steering!r}: N}}")


def _appended(before: Tensor, after: Tensor, trips: int) -> tuple[Tensor, ...] | None:
    """All that a loop adds to a sequence, if it only appends."""
    if before.items is None or after.items is None or [*after.items[: len(before.items)]] != [*before.items]:
        return None
    each = tuple(after.items[len(before.items) :])
    return each * (trips if each else 0) if len(each) * trips <= MAX_OUTPUTS else None


def _after_trips(before: Tensor, after: Tensor, trips: int) -> Tensor:
    added = _appended(before, after, trips)
    if added is not None:
        return sequence(after.dtype, (*(before.items or ()), *added))
    return after if trips else before


def _changes_shape(before: Tensor, after: Tensor, trips: int) -> bool:
    return trips > 1 and before.shape != after.shape and _appended(before, after, trips) is None


def bind_scan(parent: Parent) -> None:
    body, attrs = parent.body("body"), parent.operator.attrs
    # In opset 8 the first operand holds sequence lengths, and every other has a batch axis in front.
    batched = parent.operator.opset < 9
    operands = _required(parent, parent.operands[batched:], body)
    count = attrs.get("num_scan_inputs", 0)
    if not 0 < count <= len(operands):
        raise parent.error(f"num_scan_inputs must be from 1 to {len(operands)}")
    states, scanned = operands[:-count], operands[-count:]
    batch = scanned[0].tensor.shape[:batched]
    try:
        inputs = [
            _varying(v, tensor(v.tensor.dtype, v.tensor.shape[1:]) if batched else None) for v in states
        ]
        for value, axis in zip(scanned, attrs.get("scan_input_axes", (0,) * count), strict=True):
            sizes = list(value.tensor.shape[batched:])
            trips = sizes.pop(axis)
            inputs.append(_varying(value, tensor(value.tensor.dtype, tuple(sizes))))
        bound = parent.bind(body, inputs, operands)
        slices = [value.tensor for value in bound.outputs[len(states) :]]
        stacked = []
        for piece, axis in zip(slices, attrs.get("scan_output_axes", (0,) * len(slices)), strict=True):
            at = range(len(piece.shape) + 1)[axis]
            stacked.append(tensor(piece.dtype, (*batch, *piece.shape[:at], trips, *piece.shape[at:])))
    except (IndexError, ValueError) as error:
        raise parent.error("its scan axes do not fit its operands") from error
    outputs = [value.tensor for value in states] + stacked
    repeats = trips * (batch[0] if batch else 1)
    parent.close(bound, outputs, repeats, stacked_bytes=sum(output.bytes for output in stacked))


def bind_sequence_map(parent: Parent) -> None:
    body = parent.body("body")
    operands = _required(parent, parent.operands, body)
    members = [value.tensor.items or (value.tensor,) for value in operands]
    largest = [max(items, key=lambda item: item.size) for items in members]
    bound = parent.bind(body, list(map(_varying, operands, largest)), operands)
    trips = len(operands[0].tensor.items or ()) if operands and operands[0].tensor.items is not None else 1
    doubt = None
    if any(len({item.shape for item in items}) > 1 for items in members):
        detail = f"{parent.name!r} is priced at its largest member"
        doubt = Caveat(Reason.APPROXIMATE_WORK, detail, "estimate the body alone for each size")
    outputs = [sequence(value.tensor.dtype, (value.tensor,) * trips) for value in bound.outputs]
    parent.close(bound, outputs, trips, doubt, shapes_in_doubt=doubt is not None)
