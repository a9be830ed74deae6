"""Ops that do nothing, and short chains that one op can replace."""

from costmodel.ir.program import Value
from costmodel.runtimes.onnxruntime.op_graph import Op, OpGraph, made_constant, rewrite, scalar

_NEUTRAL = {"Add": 0.0, "Sub": 0.0, "Mul": 1.0, "Div": 1.0}
_RESHAPES = ("Reshape", "Squeeze", "Unsqueeze")
_WHOLE_AXIS = 2**63 - 1


@rewrite("Identity")
def drop_identity(graph: OpGraph, op: Op) -> None:
    source = op.input(0)
    if not graph.bypass(op, source) and graph.uses(source) == 1:
        graph.hand_back(op, source)


@rewrite("Dropout")
def drop_dropout(graph: OpGraph, op: Op) -> None:
    graph.bypass(op, op.input(0))


@rewrite("Cast", "Expand")
def drop_unchanged_type(graph: OpGraph, op: Op) -> None:
    source, result = op.input(0).tensor, op.output.tensor
    if (source.dtype, source.shape) == (result.dtype, result.shape):
        graph.bypass(op, op.input(0))


@rewrite("Slice")
def drop_whole_slice(graph: OpGraph, op: Op) -> None:
    """Only a slice that is written as 0 to the largest integer; one that ends at the real size runs."""
    if op.input(0).tensor.shape == op.output.tensor.shape:
        starts, ends = op.ints(1, "starts"), op.ints(2, "ends")
        if starts and ends and not any(starts) and min(ends) >= _WHOLE_AXIS:
            graph.bypass(op, op.input(0))


@rewrite(*_NEUTRAL)
def drop_neutral_arithmetic(graph: OpGraph, op: Op) -> None:
    for index in (1, 0) if op.type in ("Add", "Mul") else (1,):
        source = op.input(1 - index)
        if scalar(op.inputs[index]) == _NEUTRAL[op.type] and source.tensor.shape == op.output.tensor.shape:
            graph.bypass(op, source)
            return


@rewrite("Div")
def fuse_reciprocal(graph: OpGraph, div: Op) -> None:
    """(1 / a) * b is b / a."""
    if scalar(div.inputs[0]) == 1 and (mul := graph.sole_reader(div.output, "Mul")):
        graph.fuse([div, mul], "Div", [mul.other(div.output), div.inputs[1]])


@rewrite("Clip")
def drop_relu_before_clip(graph: OpGraph, clip: Op) -> None:
    if relu := graph.private_producer(clip.inputs[0], "Relu"):
        graph.set_input(clip, 0, relu.input(0))
        graph.remove(relu, clip)


@rewrite("Not")
def drop_not_before_where(graph: OpGraph, negation: Op) -> None:
    """Each Where swaps its branches instead."""
    readers = graph.readers(negation.output)
    if all(reader.type == "Where" for reader in readers) and graph.bypass(negation, negation.input(0)):
        for where in readers:
            chosen, other = where.input(1), where.input(2)
            graph.set_input(where, 1, other)
            graph.set_input(where, 2, chosen)


@rewrite("Reshape")
def merge_reshapes(graph: OpGraph, first: Op) -> None:
    chain = [first]
    while not chain[-1].attrs.get("allowzero"):
        reader = graph.sole_reader(chain[-1].output, *_RESHAPES)
        if reader is None or reader.inputs[0] is not chain[-1].output or reader.attrs.get("allowzero"):
            break
        chain.append(reader)
    if len(chain) > 1:
        operands = reshape_operands(first.input(0), chain[-1].output)
        graph.fuse(chain, "Reshape", operands, name=f"{first.name}_new_reshape")


def reshape_operands(source: Value, result: Value) -> list[Value]:
    return [source, made_constant(f"{result.name}/shape", "int64", (len(result.tensor.shape),))]


def add_reshape(graph: OpGraph, beside: Op, name: str, source: Value, result: Value) -> None:
    graph.add(beside, "Reshape", name, reshape_operands(source, result), [result])
