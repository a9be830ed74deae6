"""The one PyTorch call behind several operators that an exporter wrote for it."""

from collections.abc import Callable, Sequence
from typing import Any

from costmodel.ir.program import Step, Value
from costmodel.measuring.pytorch.calls.table import Call

#: The call and its operands.
Joined = tuple[Call, Sequence[Value]]
_ACTIVATIONS = {"Gelu": "gelu", "Silu": "silu", "Mish": "mish", "HardSwish": "hardswish", "Rsqrt": "rsqrt"}


def joined(torch: Any, idiom: str, steps: Sequence[Step]) -> Joined | None:
    """`idiom` and `steps` are as the pytorch runtime finds them. None: run the steps one by one."""
    inner = {value for step in steps for value in step.outputs}
    outer = list(dict.fromkeys(v for step in steps for v in step.inputs if v and v not in inner))
    signals = [value for value in outer if not value.tensor.constant]
    if idiom in _ACTIVATIONS and len(signals) == 1:
        name = _ACTIVATIONS[idiom]
        return getattr(torch.nn.functional, name, None) or getattr(torch, name), signals
    operands = [value for value in outer if value.tensor.shape or not value.tensor.constant]
    return _JOINS[idiom](torch, steps, operands) if idiom in _JOINS and signals else None


def _linear(torch: Any, steps: Sequence[Step], operands: Sequence[Value]) -> Joined | None:
    return lambda x, weight, bias: torch.nn.functional.linear(x, weight.T, bias), operands


def _addcmul(torch: Any, steps: Sequence[Step], operands: Sequence[Value]) -> Joined | None:
    return (lambda x, y, base: torch.addcmul(base, x, y), operands) if len(operands) == 3 else None


def _layer_norm(torch: Any, steps: Sequence[Step], operands: Sequence[Value]) -> Joined | None:
    signal = next(value for value in operands if not value.tensor.constant)
    mean = next(step for step in steps if step.op == "ReduceMean")
    row = signal.tensor.shape[-1:]
    if mean.outputs[0].tensor.shape != (*signal.tensor.shape[:-1], 1):
        return None
    affine = [value for value in operands if value.tensor.constant and value.tensor.size > 1]
    if any(value.tensor.shape != row for value in affine):
        return None
    return lambda x, *rest: torch.nn.functional.layer_norm(x, row, *rest), [signal, *affine]


def _group_norm(torch: Any, steps: Sequence[Step], operands: Sequence[Value]) -> Joined | None:
    signal = next(value for value in operands if not value.tensor.constant)
    groups, affine = steps[0].node.input(0).shape[1], operands[-2:]

    def call(x: Any, scale: Any, bias: Any) -> Any:
        return torch.nn.functional.group_norm(x, groups, scale.flatten(), bias.flatten())

    return call, [signal, *affine]


def _attention(torch: Any, steps: Sequence[Step], operands: Sequence[Value]) -> Joined | None:
    scores, values = steps[0], steps[-1].inputs[1]
    scalings = [value.producer for value in scores.inputs if value and value.producer in steps]
    factors = [value for step in scalings if step and (value := step.inputs[0])]
    if values is None or len(factors) != 2:
        return None
    masks = [value for value in operands if value not in (*factors, values) and value.tensor.size > 1]

    def call(query: Any, turned_keys: Any, *rest: Any) -> Any:
        return torch.nn.functional.scaled_dot_product_attention(query, turned_keys.mT, *rest)

    return call, [*factors, values, *masks[:1]]


_JOINS: dict[str, Callable[[Any, Sequence[Step], Sequence[Value]], Joined | None]] = {
    "Addcmul": _addcmul,
    "Attention": _attention,
    "GroupNormalization": _group_norm,
    "LayerNormalization": _layer_norm,
    "Linear": _linear,
}
