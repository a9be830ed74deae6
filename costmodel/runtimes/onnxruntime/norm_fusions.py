"""Layer normalisation that is spelt out, and the residual sum before one."""

from costmodel.ir.node import MICROSOFT
from costmodel.ir.patterns import Match, is_number
from costmodel.ir.program import Program, in_turn, rewrite
from costmodel.ir.step import Step
from costmodel.passes.composites import (
    LAYER_NORM,
    RMS_NORM,
)
from costmodel.runtimes.onnxruntime.activation_fusions import split_bias

SKIP_LAYER_NORM = f"{MICROSOFT}SkipLayerNormalization"
_FIRST_OPSET_WITH_LAYER_NORM = 17


def _is_known(found: Match) -> bool:
    """It wants the square written as a Pow, and a scale."""
    return "exponent" in found.values and "scale" in found.values


def _first_axis(found: Match, *means: str) -> int | None:
    """The first normalised axis, counted from the end, if they are the last ones and `scale` spans them."""
    rank, count = len(found.values["x"].tensor.shape), len(found.values["scale"].tensor.shape)
    for mean in means:
        axes = found.step(mean).ints(1, "axes")
        if not axes or sorted(axis % rank for axis in axes) != list(range(rank - count, rank)):
            return None
    return -count


def _fuse(
    program: Program, found: Match, kind: str, operands: tuple[str, ...], axis: int, suffix: str
) -> Step:
    name, inputs = f"{found.step('scaled').name}/{suffix}/", [found.values[operand] for operand in operands]
    return program.fuse(found.led_by("mean_square"), kind, inputs, {"axis": axis}, name)


@rewrite("Add", needs="Pow")
def fuse_layer_norm(program: Program, last: Step) -> None:
    found = LAYER_NORM.at(program, last, lambda m: _is_known(m) and is_number(m.values["exponent"], 2.0))
    axis = found and _first_axis(found, "mean", "mean_square")
    if found and axis and found.values["shift"].tensor.shape == found.values["scale"].tensor.shape:
        _fuse(program, found, "LayerNormalization", ("x", "scale", "shift"), axis, "LayerNormFusion")


@rewrite("Add", needs="Pow")
def fuse_standard_layer_norm(program: Program, last: Step) -> None:
    """Where the result is a standard op, the fusion comes with the basic optimisations."""
    if last.opset >= _FIRST_OPSET_WITH_LAYER_NORM:
        fuse_layer_norm.attempt(program, last)


@rewrite("Mul", needs="Pow")
def fuse_rms_norm(program: Program, last: Step) -> None:
    found = RMS_NORM.at(program, last, _is_known)
    if found is None or not (axis := _first_axis(found, "mean_square")):
        return
    # Unlike the fusion above, this one sees through the Cast of a float16 exponent that layers share.
    cast = program.producer(found.values["exponent"], "Cast")
    if is_number(cast.input(0) if cast else found.values["exponent"], 2.0):
        kind = "SimplifiedLayerNormalization"
        program.release(cast, _fuse(program, found, kind, ("x", "scale"), axis, "SimplifiedLayerNormFusion"))


@rewrite("LayerNormalization")
def fuse_skip(program: Program, norm: Step) -> None:
    """Only where nothing else reads the sum, so after the blocks of BERT but not within those of GPT."""
    add = program.private_producer(norm.inputs[0], "Add")
    if add is None or len(norm.outputs) > 1 or norm.attrs.get("axis", -1) not in (-1, 2):
        return
    first, second = add.input(0).tensor, add.input(1).tensor
    if len(first.shape) == 3 and first.shape == second.shape and first.dtype != "float64":
        operands = [*add.inputs, norm.inputs[1], norm.optional(2)]
        program.fuse([norm, add], SKIP_LAYER_NORM, operands, outputs=norm.outputs)


@rewrite(SKIP_LAYER_NORM)
def fuse_skip_bias(program: Program, norm: Step) -> None:
    for index in () if norm.optional(4) else (0, 1):
        add = program.private_producer(norm.inputs[index], "Add")
        if add and (parts := split_bias(add)) and parts[1].tensor.constant:
            operands = [*map(norm.optional, range(4)), parts[1]]
            operands[index] = parts[0]
            program.fuse([norm, add], SKIP_LAYER_NORM, operands, norm.attrs, outputs=norm.outputs)
            return


BASIC = in_turn(fuse_standard_layer_norm)
EXTENDED = in_turn(fuse_layer_norm, fuse_rms_norm)
RESIDUALS = in_turn(fuse_skip, fuse_skip_bias)
