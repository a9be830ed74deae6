"""Finding the calls that a model made behind the operators that an exporter wrote for them."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from costmodel.ir.program import Step, Value
from costmodel.runtimes.attention_pattern import attention_ending_at
from costmodel.runtimes.kernel import Region
from costmodel.runtimes.precision import before_conversion

#: (op, operand patterns...), which may leave out trailing operands; or a letter. A letter matches any value,
#: the same one wherever it recurs, except that C matches each constant and S each constant number.
Pattern = Any
X, C, S = "X", "C", "S"


class Call(NamedTuple):
    op: str
    #: The main one first, and the one that gives the result last (if they differ).
    steps: tuple[Step, ...]


def _gelus() -> Iterator[Pattern]:
    for scale in ("Div", "Mul"):
        gate = ("Add", ("Erf", (scale, X, S)), S)
        yield ("Mul", ("Mul", X, gate), S)
        yield ("Mul", ("Mul", X, S), gate)
        yield ("Mul", X, ("Mul", gate, S))


def _layer_norms() -> Iterator[Pattern]:
    centred = ("Sub", X, ("ReduceMean", X))
    for square in (("Pow", centred, S), ("Mul", centred, centred)):
        normalised = ("Div", centred, ("Sqrt", ("Add", ("ReduceMean", square), S)))
        yield from (("Add", ("Mul", normalised, C), C), ("Mul", normalised, C), normalised)


_RELU6 = ("Clip", ("Add", X, S))
#: The call, the operator that is its main step, and a pattern. Longer patterns come first.
_IDIOMS: list[tuple[str, str, Pattern]] = [
    *(("LayerNormalization", "Div", pattern) for pattern in _layer_norms()),
    *(("Gelu", "Erf", pattern) for pattern in _gelus()),
    (
        "GroupNormalization",
        "InstanceNormalization",
        ("Add", ("Mul", ("Reshape", ("InstanceNormalization", ("Reshape", X))), C), C),
    ),
    ("Linear", "MatMul", ("Add", ("MatMul", X, C), C)),
    ("Silu", "Sigmoid", ("Mul", X, ("Sigmoid", X))),
    ("Mish", "Softplus", ("Mul", X, ("Tanh", ("Softplus", X)))),
    ("HardSwish", "HardSigmoid", ("Mul", X, ("HardSigmoid", X))),
    ("HardSwish", "Clip", ("Div", ("Mul", X, _RELU6), S)),
    ("HardSwish", "Clip", ("Mul", X, ("Div", _RELU6, S))),
    ("Rsqrt", "Sqrt", ("Reciprocal", ("Sqrt", X))),
    ("Rsqrt", "Sqrt", ("Div", S, ("Sqrt", X))),
    ("Addcmul", "Mul", ("Add", C, ("Mul", C, X))),
]
_BY_LAST_OP: dict[str, list[tuple[str, str, Pattern]]] = {}
for _idiom in _IDIOMS:
    _BY_LAST_OP.setdefault(_idiom[2][0], []).append(_idiom)


class _Match(NamedTuple):
    bound: dict[str, Value]
    steps: tuple[Step, ...]


def _match_value(pattern: Pattern, value: Value | None, match: _Match) -> _Match | None:
    if value is None:
        return None
    source = before_conversion(value)
    if pattern in (C, S):
        return match if source.tensor.constant and (pattern == C or source.tensor.size == 1) else None
    if isinstance(pattern, str):
        known = match.bound.get(pattern, source)
        return _Match({**match.bound, pattern: source}, match.steps) if known is source else None
    step = source.producer
    if step is None or step.op != pattern[0] or step.folded:
        return None
    if value.producer and source is not value:
        match = _Match(match.bound, (*match.steps, value.producer))
    return _match_step(pattern, step, match, either_order=True)


def _match_step(pattern: Pattern, step: Step, match: _Match, either_order: bool) -> _Match | None:
    commutes = either_order and step.op in ("Add", "Mul")
    for operands in (step.inputs, step.inputs[::-1]) if commutes else (step.inputs,):
        found: _Match | None = match
        for part, value in zip(pattern[1:], operands, strict=False):
            found = found and _match_value(part, value, found)
        if found:
            return _Match(found.bound, (*found.steps, step))
    return None


def _idiom_ending_at(last: Step) -> Iterator[Call]:
    for op, main_op, pattern in _BY_LAST_OP.get(last.op, ()):
        # Only the operands' order tells addcmul from a multiplication and an addition.
        if match := _match_step(pattern, last, _Match({}, ()), either_order=op != "Addcmul"):
            steps = dict.fromkeys(match.steps)
            main = next(step for step in steps if step.op == main_op)
            if op != "Linear" or _adds_bias(main, last):
                yield Call(op, (main, *(step for step in steps if step is not main)))


def _adds_bias(product: Step, add: Step) -> bool:
    weight = product.node.input(1).shape
    return len(weight) == 2 and weight[1:] in add.node.input_shapes


def _attention_call(last: Step) -> Call | None:
    steps = attention_ending_at(last)
    return Call("Attention", (steps[0], *_scalings(steps[0]), *steps[1:])) if steps else None


def _scalings(product: Step) -> list[Step]:
    """The steps that multiply its operands by a number."""
    producers = dict.fromkeys(before_conversion(value).producer for value in product.inputs if value)
    scalings = [step for step in producers if step and step.op == "Mul" and not step.folded]
    return [step for step in scalings if step.node.input(1).size == 1 and step.outputs[0] in product.inputs]


def is_decomposed_sdpa(attention: Call) -> bool:
    """PyTorch's exporters scale both queries and keys by a root, which attention written by hand does not."""
    return len(_scalings(attention.steps[0])) == 2


def _is_closed(call: Call, region: Region, free: set[Step]) -> bool:
    """Whether only the last step's result is needed outside the call."""
    return all(step in free and not step.node.name and not step.after for step in call.steps) and all(
        value not in region.kept and all(reader in call.steps for reader in region.consumers.get(value, ()))
        for step in call.steps[:-1]
        for value in step.outputs
    )


def find_calls(region: Region, fuses_attention: Callable[[Call], bool]) -> list[Call]:
    """In topological order. Going backwards meets the longest form of each idiom first."""
    free = set(region.steps)
    calls = []
    for step in reversed(region.steps):
        if step not in free:
            continue
        found = None
        if step.op in _BY_LAST_OP:
            found = next((call for call in _idiom_ending_at(step) if _is_closed(call, region, free)), None)
        elif step.op == "MatMul" and (call := _attention_call(step)):
            found = call if fuses_attention(call) and _is_closed(call, region, free) else None
        if found:
            free.difference_update(found.steps)
        calls.append(found or Call(step.node.op, (step,)))
    return calls[::-1]
