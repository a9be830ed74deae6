"""Following every tensor's strides, which decide what is a view, what is copied, and which kernel runs."""

from typing import Any

from costmodel.ir.program import Program
from costmodel.ir.step import Phase, Step, Value
from costmodel.ir.tensor import tensor
from costmodel.ir.work import Kind, Work
from costmodel.runtimes.gpu.dispatch import Dispatch, Operand, Style, dispatch
from costmodel.runtimes.gpu.strides import Strides, channels_last, contiguous
from costmodel.runtimes.runtime import Target


def lay_out(program: Program, target: Target[Any], style: Style) -> None:
    """Give each step its work, with a step of its own for each copy before it and a bias after it."""
    dispatched = target.memo.setdefault(style, {})
    #: Absent: as it came into the region.
    strides: dict[Value | None, Strides] = {}
    copies: dict[Value, Value] = {}
    for step in program.steps:
        key = (step.node, step.work, *map(strides.get, step.inputs))
        found: Dispatch = dispatched.get(key) or dispatched.setdefault(
            key, _dispatch(step, target.work_of(step), strides, style)
        )
        strides.update(zip(step.outputs, found.strides, strict=False))
        step.work, step.elided = found.work, found.work.kind is Kind.VIEW
        if step.inserted and step.outputs:
            step.name = step.output.name
        for slot, copy in found.copies:
            source = step.input(slot)
            if step.phase is Phase.BACKWARD and source in copies:
                # Autograd saves the copy that the forward kernel read.
                program.set_input(step, slot, copies[source])
            else:
                copies[source] = _copy_operand(program, step, slot, copy)
        if found.bias:
            _add_bias_apart(program, step, found.bias)


def _dispatch(step: Step, work: Work, known: dict[Value | None, Strides], style: Style) -> Dispatch:
    def strides_of(value: Value) -> Strides:
        if value in known:
            return known[value]
        # Three axes are an image only to the kernels that take them for one.
        rank = len(value.tensor.shape)
        is_image = style.may_be_channels_last(value.tensor.shape) and (rank > 3 or bool(work.conv))
        is_image = is_image and not value.tensor.constant
        return (channels_last if is_image and style.inputs_channels_last else contiguous)(value.tensor.shape)

    if not step.outputs:
        return Dispatch(work)
    operands = [Operand(value.tensor, strides_of(value)) if value else None for value in step.inputs]
    found = dispatch(step.node, work, operands, step.output.tensor, style)
    return found._replace(strides=found.strides or tuple(contiguous(v.tensor.shape) for v in step.outputs))


def _copy_operand(program: Program, reader: Step, slot: int, work: Work) -> Value:
    source, name = reader.input(slot), f"{reader.name} copy of operand {slot}"
    copy = Value(name, tensor(source.tensor.dtype, source.tensor.shape))
    program.add(reader, "Copy", name, [source], [copy]).work = work
    program.set_input(reader, slot, copy)
    return copy


def _add_bias_apart(program: Program, whole: Step, work: Work) -> None:
    *operands, bias = whole.inputs
    unbiased = Value(f"{whole.output.name} before its bias", whole.output.tensor)
    product = program.fuse([whole], whole.op, operands, whole.attrs, outputs=[unbiased])
    product.work = whole.work
    program.add(product, "Add", f"{whole.name} bias", [unbiased, bias], whole.outputs).work = work
