"""Giving a program's tensors new element types, and inserting the conversions that a policy asks for."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol

from costmodel.common.cache import Table
from costmodel.ir.program import Program
from costmodel.ir.step import Step, Value, made_constant
from costmodel.ir.tensor import BITS, CODES, FLOATS, Tensor, sequence, tensor, with_contents

Operands = Sequence[Value | None]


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
        """`step` is not yet changed; `operands` are already retyped."""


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


class Retyping:
    """A pass. Through `memo`, equal tensors stay one Tensor, and so equal layers one Node."""

    def __init__(self, policy: Policy, narrow: Mapping[Value, Storage], memo: Table) -> None:
        self._policy, self._narrow, self._memo = policy, narrow, memo
        self._renewed: dict[Value, Value] = {}
        self._converted: dict[Hashable, Value] = {}

    def __call__(self, program: Program) -> None:
        conversions = []
        for step in program.steps:
            operands = [value and self._operand(value) for value in step.inputs]
            plan = Plan(self._policy.stored) if step.folded else self._policy.plan(step, operands)
            results = [self._renew(value, plan.result) for value in step.outputs]
            if step.attrs and (changes := _retyped_attrs(step, results, plan.result)):
                program.set_attrs(step, changes)
            conversions += [(step, slot, dtype) for slot, dtype in plan.conversions]
        for value in (*program.inputs, *program.weights):
            self._operand(value)
        program.substitute({old: new for old, new in self._renewed.items() if old is not new})
        for step, slot, dtype in conversions:
            program.set_input(step, slot, self._conversion(program, step.input(slot), dtype, step))

    def _operand(self, value: Value) -> Value:
        return self._renewed.get(value) or self._renew(value, self._policy.stored)

    def _renew(self, value: Value, dtype: str | None) -> Value:
        new = self._retyped(value.tensor, dtype)
        storage = self._narrow.get(value)
        if storage and BITS[storage.dtype] < BITS[new.dtype]:
            new = self._memo.setdefault((new, storage), _narrowed(new, storage))
        alias = value.alias and self._operand(value.alias)
        if new is not value.tensor or alias is not value.alias:
            self._renewed[value] = Value(value.name, new, value.guesses, value.role, alias, value.sharding)
        return self._renewed.setdefault(value, value)

    def _retyped(self, old: Tensor, dtype: str | None) -> Tensor:
        if dtype is None or old.dtype == dtype or old.dtype not in FLOATS:
            return old
        new: Tensor | None = self._memo.get((old, dtype))
        if new is None:
            if old.items is None:
                base = tensor(dtype, old.shape)
            else:
                base = sequence(dtype, tuple(self._retyped(item, dtype) for item in old.items))
            new = self._memo[old, dtype] = with_contents(base, old.contents, old.constant)
        return new

    def _conversion(self, program: Program, value: Value, dtype: str, served: Step) -> Value:
        """Autocast remembers only the casts of weights; a quantised copy serves all its readers."""
        key = (value, dtype, served.device, served.repeats)
        if key in self._converted:
            return self._converted[key]
        # An activation even where `value` is a weight: it is made afresh in every run.
        name = f"{value.name} as {dtype} for {served.name}"
        result = Value(name, tensor(dtype, value.tensor.shape), value.guesses)
        if dtype in FLOATS:
            step = program.add(served, "Cast", served.name, [value], [result], {"to": CODES[dtype]})
        else:
            operands = [value, made_constant(f"{name}: scale", value.tensor.dtype, ())]
            attrs = {"output_dtype": CODES[dtype]}
            step = program.add(served, "QuantizeLinear", served.name, operands, [result], attrs)
        step.caveats, step.conflicted = served.caveats, served.conflicted
        if value.tensor.constant or dtype not in FLOATS:
            self._converted[key] = result
        return result


def _narrowed(weight: Tensor, storage: Storage) -> Tensor:
    """The scales count among its bytes, so that whoever stores or reads the weight pays for them."""
    packed = tensor(storage.dtype, weight.shape, weight.constant)
    scale_bytes = storage.scales * (storage.scale_bits or BITS[weight.dtype]) // 8
    return replace(packed, bytes=packed.bytes + scale_bytes)


def _retyped_attrs(step: Step, results: Sequence[Value], dtype: str | None) -> Mapping[str, Any] | None:
    if step.op == "Cast":
        return {"to": CODES[results[0].tensor.dtype]}
    if step.op == "Opaque" and dtype and step.attrs.get("dtype", "float32") in FLOATS:
        return {"dtype": dtype}
    if stacked_bytes := step.attrs.get("stacked_bytes"):
        before, now = (sum(value.tensor.bytes for value in values) for values in (step.outputs, results))
        return {"stacked_bytes": stacked_bytes * now // max(before, 1)}
    return None
