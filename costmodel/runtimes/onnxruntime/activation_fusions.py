"""Activations that exporters spell out as several ops."""

from costmodel.ir.node import MICROSOFT
from costmodel.ir.program import Program, in_turn, rewrite
from costmodel.ir.step import Step, Value, scalar
from costmodel.ir.tensor import FLOATS
from costmodel.passes.composites import (
    GELU,
    SWISH,
    TANH_GELU,
)

QUICK_GELU = f"{MICROSOFT}QuickGelu"
CONTRIB_GELU = f"{MICROSOFT}Gelu"
_FAST_GELU = f"{MICROSOFT}FastGelu"
_FIRST_OPSET_WITH_GELU = 20


@rewrite("Mul", needs="Erf")
def fuse_gelu(program: Program, last: Step) -> None:
    if found := GELU.at(program, last, lambda m: "divided" in m.values and "halved_gate" not in m.values):
        kind = "Gelu" if last.opset >= _FIRST_OPSET_WITH_GELU else CONTRIB_GELU
        program.fuse(found.led_by("main"), kind, [found.values["x"]])


@rewrite("Mul", needs="Erf")
def fuse_standard_gelu(program: Program, last: Step) -> None:
    """Where the result is a standard op, the fusion comes with the basic optimisations."""
    if last.opset >= _FIRST_OPSET_WITH_GELU:
        fuse_gelu.attempt(program, last)


@rewrite("Mul", needs="Tanh")
def fuse_tanh_gelu(program: Program, last: Step) -> None:
    found = TANH_GELU.at(program, last, lambda found: "halved_input" in found.values)
    if found and last.output not in program.kept:
        program.fuse(found.led_by("main"), _FAST_GELU, [found.values["x"]])


@rewrite("Mul", needs="Sigmoid")
def fuse_quick_gelu(program: Program, last: Step) -> None:
    found = SWISH.at(program, last) if last.output.tensor.dtype in FLOATS else None
    alpha = scalar(found.values["alpha"]) if found and "alpha" in found.values else 1.0
    if found and alpha is not None:
        name = f"{last.name}/QuickGeluFusion/"
        program.fuse(found.led_by("main"), QUICK_GELU, [found.values["x"]], {"alpha": alpha}, name)


@rewrite("Gelu", CONTRIB_GELU, _FAST_GELU)
def fuse_bias_gelu(program: Program, gelu: Step) -> None:
    add = program.private_producer(gelu.inputs[0], "Add")
    if add is None or gelu.optional(1) or not (operands := split_bias(add)):
        return
    approximate = gelu.op == _FAST_GELU or gelu.attrs.get("approximate") == "tanh"
    kind = _FAST_GELU if approximate else f"{MICROSOFT}BiasGelu"
    program.fuse([gelu, add], kind, operands, outputs=gelu.outputs)


def split_bias(add: Step) -> tuple[Value, Value] | None:
    """The operands of an Add as (tensor, vector along its last axis), if they are that."""
    for data, bias in (add.input(0), add.input(1)), (add.input(1), add.input(0)):
        if data.tensor.shape and bias.tensor.shape == data.tensor.shape[-1:]:
            return data, bias
    return None


@rewrite("Softmax")
def fuse_bias_softmax(program: Program, softmax: Step) -> None:
    """The addend may repeat over the leading or over the trailing batch axes, but not over a row."""
    add = program.private_producer(softmax.inputs[0], "Add")
    shape = softmax.output.tensor.shape
    if add is None or not shape or softmax.attrs.get("axis", -1) not in (-1, len(shape) - 1):
        return
    scores, bias = sorted((add.input(0), add.input(1)), key=lambda value: -value.tensor.size)
    padded = (1,) * (len(shape) - len(bias.tensor.shape)) + bias.tensor.shape
    repeats = [own != whole for own, whole in zip(padded[:-1], shape, strict=False) if whole != 1]
    if (
        scores.tensor.shape == shape
        and padded[-1] == shape[-1]
        and sorted(repeats) in (repeats, repeats[::-1])
    ):
        attrs = {"axis": len(shape) - 1}
        program.fuse(
            [softmax, add], f"{MICROSOFT}BiasSoftmax", [scores, bias], attrs, outputs=softmax.outputs
        )


BASIC = in_turn(fuse_standard_gelu)
EXTENDED = in_turn(fuse_tanh_gelu, fuse_bias_gelu, fuse_quick_gelu)
