"""Ops that do nothing, and short chains that one op can replace."""

from costmodel.ir.program import Program, in_turn, rewrite
from costmodel.ir.step import Step, Value, made_constant, scalar

_NEUTRAL = {"Add": 0.0, "Sub": 0.0, "Mul": 1.0, "Div": 1.0}
_RESHAPES = ("Reshape", "Squeeze", "Unsqueeze")
_WHOLE_AXIS = 2**63 - 1


@rewrite("Identity")
def drop_identity(program: Program, step: Step) -> None:
    source = step.input(0)
    if not program.bypass(step, source) and program.uses(source) == 1:
        program.hand_back(step, source)


@rewrite("Dropout")
def drop_dropout(program: Program, step: Step) -> None:
    program.bypass(step, step.input(0))


@rewrite("Cast", "Expand")
def drop_unchanged_type(program: Program, step: Step) -> None:
    source, result = step.input(0).tensor, step.output.tensor
    if (source.dtype, source.shape) == (result.dtype, result.shape):
        program.bypass(step, step.input(0))


@rewrite("Slice")
def drop_whole_slice(program: Program, step: Step) -> None:
    """Only a slice that is written as 0 to the largest integer; one that ends at the real size runs."""
    if step.input(0).tensor.shape == step.output.tensor.shape:
        starts, ends = step.ints(1, "starts"), step.ints(2, "ends")
        if starts and ends and not any(starts) and min(ends) >= _WHOLE_AXIS:
            program.bypass(step, step.input(0))


@rewrite(*_NEUTRAL)
def drop_neutral_arithmetic(program: Program, step: Step) -> None:
    for index in (1, 0) if step.op in ("Add", "Mul") else (1,):
        source = step.input(1 - index)
        if (
            scalar(step.inputs[index]) == _NEUTRAL[step.op]
            and source.tensor.shape == step.output.tensor.shape
        ):
            program.bypass(step, source)
            return


@rewrite("Div")
def fuse_reciprocal(program: Program, div: Step) -> None:
    """(1 / a) * b is b / a."""
    if scalar(div.inputs[0]) == 1 and (mul := program.sole_reader(div.output, "Mul")):
        program.fuse([div, mul], "Div", [mul.other(div.output), div.inputs[1]])


@rewrite("Clip")
def drop_relu_before_clip(program: Program, clip: Step) -> None:
    if relu := program.private_producer(clip.inputs[0], "Relu"):
        program.set_input(clip, 0, relu.input(0))
        program.remove(relu, clip)


@rewrite("Not")
def drop_not_before_where(program: Program, negation: Step) -> None:
    """Each Where swaps its branches instead."""
    readers = program.readers(negation.output)
    if all(reader.op == "Where" for reader in readers) and program.bypass(negation, negation.input(0)):
        for where in readers:
            chosen, other = where.input(1), where.input(2)
            program.set_input(where, 1, other)
            program.set_input(where, 2, chosen)


@rewrite("Reshape")
def merge_reshapes(program: Program, first: Step) -> None:
    chain = [first]
    while not chain[-1].attrs.get("allowzero"):
        reader = program.sole_reader(chain[-1].output, *_RESHAPES)
        if reader is None or reader.inputs[0] is not chain[-1].output or reader.attrs.get("allowzero"):
            break
        chain.append(reader)
    if len(chain) > 1:
        operands = reshape_operands(first.input(0), chain[-1].output)
        program.fuse(chain, "Reshape", operands, name=f"{first.name}_new_reshape")


def reshape_operands(source: Value, result: Value) -> list[Value]:
    return [source, made_constant(f"{result.name}/shape", "int64", (len(result.tensor.shape),))]


def add_reshape(program: Program, beside: Step, name: str, source: Value, result: Value) -> None:
    program.add(beside, "Reshape", name, reshape_operands(source, result), [result])


BASIC = in_turn(
    drop_identity,
    drop_dropout,
    drop_unchanged_type,
    drop_whole_slice,
    drop_neutral_arithmetic,
    fuse_reciprocal,
    drop_relu_before_clip,
    drop_not_before_where,
)
