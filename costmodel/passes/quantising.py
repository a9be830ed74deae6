"""Which products run on 8-bit operands, and which weights are stored in fewer bits."""

from collections.abc import Iterator
from typing import NamedTuple

from costmodel.ir.node import Node
from costmodel.ir.program import Program
from costmodel.ir.step import Step, Value
from costmodel.ir.tensor import BITS, FLOATS
from costmodel.passes.composites import ATTENTION, DEQUANTIZE
from costmodel.passes.retyping import Operands, Plan, Storage
from costmodel.passes.spellings import composites_in


class Format(NamedTuple):
    dtype: str
    #: Weights to a scale, along the reduction. None: a scale for each output channel. 0: no scales.
    group: int | None
    scale_bits: int | None = None


#: Groups of 128 are GPTQ's and AWQ's usual choice; float4 is MXFP4.
FORMATS = {
    "float16": Format("float16", 0),
    "bfloat16": Format("bfloat16", 0),
    "float8": Format("float8e4m3fn", None),
    "int8": Format("int8", None),
    "float4": Format("float4e2m1", 32, scale_bits=8),
    "int4": Format("int4", 128),
    "int2": Format("int2", 128),
}

_CONVOLUTIONS = frozenset({"Conv", "ConvTranspose", "com.microsoft.FusedConv"})
_PRODUCTS = frozenset({"MatMul", "Gemm", "Einsum", "com.microsoft.FusedMatMul", "com.microsoft.FusedGemm"})
#: Fused operators that hold matrix products, with their weights' slots. Their arithmetic stays in floats.
_FUSED_PRODUCTS = {"LSTM": (1, 2), "GRU": (1, 2), "RNN": (1, 2), "com.microsoft.Attention": (1,)}
_RECURRENCES = frozenset({"LSTM", "GRU", "RNN"})


class Quantised:
    """A product reads 8-bit operands and writes floats: it rescales its accumulators as it stores them."""

    def __init__(self, program: Program, narrow: str, stored: str) -> None:
        self._program, self.narrow, self.stored = program, narrow, stored
        # These stay in floats, as quantisation tools leave them, so that runtimes can still fuse them.
        self._attention = {step for steps in composites_in(program, ATTENTION) for step in steps}

    def plan(self, step: Step, operands: Operands) -> Plan:
        if step in self._attention or not _can_quantise(self._program, step):
            return Plan(self.stored)
        factors = enumerate(operands[:2])
        slots = (slot for slot, value in factors if value and value.tensor.dtype in FLOATS)
        return Plan(self.stored, tuple((slot, self.narrow) for slot in slots))


def narrow_weights(
    program: Program, arithmetic: str | None, weight_dtype: str | None
) -> dict[Value, Storage]:
    """How to store each weight that an 8-bit `arithmetic`, or `weight_dtype`, applies to."""
    narrow: dict[Value, Storage] = {}
    if arithmetic is None and weight_dtype is None:
        return narrow
    for step in program.steps:
        quantised = _can_quantise(program, step)
        if step.folded or not (quantised or step.op in _FUSED_PRODUCTS):
            continue
        asked = (weight_dtype if step.op not in _CONVOLUTIONS else None, arithmetic)
        formats = [FORMATS[name] for name in asked if name]
        for slot in _FUSED_PRODUCTS.get(step.op, (0, 1)) if formats else ():
            weight = step.inputs[slot]
            if weight and weight.tensor.constant and weight.tensor.dtype in FLOATS and weight.tensor.size:
                narrowest = min(formats, key=lambda option: BITS[option.dtype])
                depth = _reduction_length(step.node, slot)
                narrow |= {
                    value: _storage(value, narrowest, depth) for value in _stored_forms(program, weight)
                }
    return narrow


def _can_quantise(program: Program, step: Step) -> bool:
    """A product of two float factors, which the model has not quantised already."""
    if step.op not in _PRODUCTS and step.op not in _CONVOLUTIONS:
        return False
    if step.op == "Einsum" and len(step.inputs) != 2:
        return False
    return all(
        value and value.tensor.dtype in FLOATS and not program.producer(value, DEQUANTIZE)
        for value in step.inputs[:2]
    )


def _reduction_length(node: Node, slot: int) -> int:
    weight = node.input(slot)
    if len(weight.shape) < 2:
        return weight.size
    if node.qualified_op in _CONVOLUTIONS:
        channels = (
            weight.shape[1] * node.attrs.get("group", 1) if node.op == "ConvTranspose" else weight.shape[0]
        )
        return max(weight.size // int(channels), 1)
    transposed = bool(node.attrs.get("transB" if slot else "transA"))
    return weight.shape[-1 if node.op in _RECURRENCES or transposed == bool(slot) else -2]


def _storage(weight: Value, form: Format, depth: int) -> Storage:
    channels = -(-weight.tensor.size // depth)
    groups = 1 if form.group is None else form.group and -(-depth // form.group)
    return Storage(form.dtype, channels * groups, form.scale_bits)


def _stored_forms(program: Program, weight: Value) -> Iterator[Value]:
    """`weight` and the tensors that it was folded from, such as the table behind a tied, transposed one."""
    pending, seen = [weight], {weight}
    while pending:
        value = pending.pop()
        yield value
        step = program.producer(value)
        for source in step.inputs if step and step.is_static else ():
            if source is None or source in seen or source.tensor.dtype not in FLOATS:
                continue
            if source.tensor.size >= value.tensor.size or (step and step.op == "Concat"):
                seen.add(source)
                pending.append(source)
