"""Copying a program with new element types, and inserting the conversions that a policy asks for."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol

from costmodel.ir.node import Node
from costmodel.ir.program import Program, Step, Value
from costmodel.ir.tensor import BITS, CODES, FLOATS, Tensor, sequence, tensor, with_contents

Memo = dict[Hashable, Any]
Operands = Sequence[Value | None]

#: The first opset whose Cast and QuantizeLinear know every type that is inserted.
_OPSET = 21


class Plan(NamedTuple):
    """How one step runs under a policy."""

    #: The type of its float outputs. None: as stored.
    result: str | None
    #: Operand slots that a kernel converts first, with the type of each.
    conversions: tuple[tuple[int, str], ...] = ()


class Policy(Protocol):
    #: The type of the float inputs and weights. None: as stored.
    @property
    def stored(self) -> str | None: ...

    def plan(self, step: Step, operands: Operands) -> Plan:
        """`step` is the original; `operands` are already retyped."""


@dataclass(frozen=True)
class Uniform:
    """Every float tensor has one type."""

    stored: str | None

    def plan(self, step: Step, operands: Operands) -> Plan:
        return Plan(self.stored)


class Storage(NamedTuple):
    """A weight held in fewer bits."""

    dtype: str
    scales: int
    #: None: the type of the floats around it.
    scale_bits: int | None


def before_conversion(value: Value) -> Value:
    """What an inserted cast or quantisation made `value` from; any other value is itself."""
    step = value.producer
    return (step.inputs[0] or value) if step is not None and step.inserted else value


class Rewriter:
    """Makes new Steps and Values, and through `memo` keeps equal layers on one Node."""

    def __init__(self, policy: Policy, narrow: Mapping[Value, Storage], memo: Memo) -> None:
        self._policy = policy
        self._narrow = narrow
        self._memo = memo
        self._steps: list[Step] = []
        self._values: dict[Value, Value] = {}
        self._converted: dict[Hashable, Value] = {}

    def rewrite(self, program: Program) -> Program:
        for step in program.steps:
            self._add(step)
        renewed = self._renewed
        return replace(
            program,
            steps=self._steps,
            inputs=[renewed(value) for value in program.inputs],
            outputs=[renewed(value) for value in program.outputs],
            weights=[renewed(value) for value in program.weights],
            values={name: renewed(value) for name, value in program.values.items()},
            sources={name: renewed(value) for name, value in program.sources.items()},
        )

    def _add(self, step: Step) -> None:
        operands = [value and self._renewed(value) for value in step.inputs]
        plan = Plan(self._policy.stored) if step.folded else self._policy.plan(step, operands)
        for slot, dtype in plan.conversions:
            operand = operands[slot]
            operands[slot] = operand and self._conversion(operand, dtype, step)
        outputs = tuple([self._copy(value, plan.result) for value in step.outputs])
        node = self._node(step.node, operands, outputs, plan.result)
        after = tuple([self._renewed(value) for value in step.after])
        self._append(replace(step, node=node, inputs=tuple(operands), outputs=outputs, after=after))

    def _append(self, step: Step) -> None:
        for value in step.outputs:
            value.producer = step
        self._steps.append(step)

    def _renewed(self, value: Value) -> Value:
        return self._values.get(value) or self._copy(value, self._policy.stored)

    def _copy(self, value: Value, dtype: str | None) -> Value:
        retyped = self._retyped(value.tensor, dtype)
        storage = self._narrow.get(value)
        if storage and BITS[storage.dtype] < BITS[retyped.dtype]:
            retyped = self._memo.setdefault((_narrowed, retyped, storage), _narrowed(retyped, storage))
        copy = self._values[value] = Value(value.name, retyped, None, value.guesses)
        return copy

    def _retyped(self, old: Tensor, dtype: str | None) -> Tensor:
        if dtype is None or old.dtype == dtype or old.dtype not in FLOATS:
            return old
        key = (Rewriter, old, dtype)
        new: Tensor | None = self._memo.get(key)
        if new is None:
            if old.items is None:
                base = tensor(dtype, old.shape)
            else:
                base = sequence(dtype, tuple(self._retyped(item, dtype) for item in old.items))
            new = self._memo[key] = with_contents(base, old.contents, old.constant)
        return new

    def _node(self, old: Node, operands: Operands, results: Sequence[Value], dtype: str | None) -> Node:
        inputs = tuple([value.tensor if value else None for value in operands])
        outputs = tuple([value.tensor for value in results])
        key = (Rewriter, old, inputs, outputs, dtype)
        new: Node | None = self._memo.get(key)
        if new is None:
            attrs = _retyped_attrs(old, outputs, dtype)
            new = self._memo[key] = replace(old, attrs=attrs, inputs=inputs, outputs=outputs)
        return new

    def _conversion(self, value: Value, dtype: str, served: Step) -> Value:
        """Autocast remembers only the casts of weights; a quantised copy serves all its readers."""
        key = (value, dtype, served.device, served.repeats)
        if key in self._converted:
            return self._converted[key]
        node = self._memo.setdefault((_converter, value.tensor, dtype), _converter(value.tensor, dtype))
        result = Value(f"{value.name} as {dtype} for {served.name}", node.outputs[0], None, value.guesses)
        scales = (Value(f"{result.name}: scale", scale) for scale in node.inputs[1:] if scale)
        inputs = (value, *scales)
        after = tuple(self._renewed(earlier) for earlier in served.after)
        self._append(
            replace(
                served, op=node.op, node=node, inputs=inputs, outputs=(result,), after=after, inserted=True
            )
        )
        if value.tensor.constant or node.op == "QuantizeLinear":
            self._converted[key] = result
        return result


def _converter(source: Tensor, dtype: str) -> Node:
    """Its output is an activation even where `source` is a weight: it is made afresh in every run."""
    result = (tensor(dtype, source.shape),)
    if dtype in FLOATS:
        return Node("Cast", "", _OPSET, {"to": CODES[dtype]}, (source,), result)
    scale = tensor(source.dtype, (), constant=True)
    return Node("QuantizeLinear", "", _OPSET, {"output_dtype": CODES[dtype]}, (source, scale), result)


def _narrowed(weight: Tensor, storage: Storage) -> Tensor:
    """The scales count among its bytes, so that whoever stores or reads the weight pays for them."""
    packed = tensor(storage.dtype, weight.shape, weight.constant)
    scale_bytes = storage.scales * (storage.scale_bits or BITS[weight.dtype]) // 8
    return replace(packed, bytes=packed.bytes + scale_bytes)


def _retyped_attrs(old: Node, outputs: tuple[Tensor, ...], dtype: str | None) -> Mapping[str, Any]:
    attrs = old.attrs
    if old.op == "Cast":
        return {**attrs, "to": CODES[outputs[0].dtype]}
    if old.op == "Opaque" and dtype and attrs.get("dtype", "float32") in FLOATS:
        return {**attrs, "dtype": dtype}
    if attrs.get("stacked_bytes"):
        before, now = (sum(output.bytes for output in tensors) for tensors in (old.outputs, outputs))
        return {**attrs, "stacked_bytes": attrs["stacked_bytes"] * now // max(before, 1)}
    return attrs
