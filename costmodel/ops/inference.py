"""From an operator and its operands to a Node with its outputs."""

from dataclasses import replace
from typing import NamedTuple

from costmodel.common.caveats import Reason
from costmodel.common.errors import GraphError
from costmodel.common.limits import MAX_DIMENSION, MAX_RANK
from costmodel.ir.node import Node
from costmodel.ir.operator import Operator, required_attributes, schema_of
from costmodel.ir.tensor import Shape, Tensor, tensor, with_contents
from costmodel.ops.aten import RESULT_TYPES, stated_results
from costmodel.ops.onnx_reference import (
    SHAPE_OPERANDS,
    Partial,
    infer_with_onnx,
    is_computable,
    lazy_contents,
)
from costmodel.ops.registry import SHAPE_RULES
from costmodel.ops.rules import SHAPE_CORRECTIONS, NeedsValue

#: What a shape or work rule may raise on operands that make no sense for its operator.
RULE_ERRORS = (ValueError, LookupError, ArithmeticError, TypeError, AttributeError, GraphError)
_NEVER_CONSTANT = frozenset(
    {"Bernoulli", "Multinomial", "Opaque"}
    | {"RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"}
)
# Their results follow from shapes alone, which are bound before the run.
_ALWAYS_CONSTANT = frozenset({"Shape", "Size", "SequenceLength"})
# With an unknown shape operand, these give no more than operand 0 holds, or there is no better guess.
_SIZED_LIKE_INPUT = frozenset({"Pad", "Resize", "Slice", "Split", "Tile", "TopK", "Upsample"})


class Inferred(NamedTuple):
    node: Node
    folded: bool = False
    #: Set where the outputs' shapes are guesses.
    doubt: Reason | None = None
    #: Set where the operands contradict each other; the outputs are then guesses too.
    error: str | None = None
    #: The error is in the node's form, so no other shapes would mend it.
    malformed: bool = False


def is_known(shared: Operator) -> bool:
    has_rule = shared.qualified in SHAPE_RULES or RESULT_TYPES in shared.attrs
    return has_rule or schema_of(shared.op, shared.domain, shared.opset) is not None


def infer(shared: Operator, inputs: tuple[Tensor | None, ...]) -> Inferred:
    node = Node(shared.op, shared.domain, shared.opset, shared.attrs, inputs)
    count = shared.output_count
    if not is_known(shared):
        return Inferred(_guessed(node, count), doubt=Reason.UNKNOWN_SHAPE)
    if fault := _fault_of_form(node):
        return Inferred(_guessed(node, count), doubt=Reason.UNKNOWN_SHAPE, error=fault, malformed=True)
    try:
        outputs = _outputs(node, count)
    except NeedsValue as unknown:
        return Inferred(_guessed(node, count, list(unknown.outputs)), doubt=Reason.DATA_DEPENDENT_SIZE)
    except RULE_ERRORS as error:
        return Inferred(_guessed(node, count), doubt=Reason.UNKNOWN_SHAPE, error=str(error))

    op = shared.qualified
    folded = op in _ALWAYS_CONSTANT or (
        op not in _NEVER_CONSTANT and all(operand is None or operand.constant for operand in inputs)
    )
    computable = is_computable(node)
    finished = []
    for index, output in enumerate(outputs):
        contents = output.contents or (lazy_contents(node, outputs, index) if computable else None)
        unchanged = contents is output.contents and folded == output.constant
        finished.append(output if unchanged else with_contents(output, contents, folded))
    return Inferred(Node(node.op, node.domain, node.opset, node.attrs, inputs, tuple(finished)), folded)


def _fault_of_form(node: Node) -> str | None:
    schema = schema_of(node.op, node.domain, node.opset)
    if schema is None:
        return None
    if not schema.min_input <= len(node.inputs) <= schema.max_input:
        limit, word = (
            (schema.max_input, "most") if node.inputs[schema.max_input :] else (schema.min_input, "least")
        )
        return f"it takes at {word} {limit} operand(s), and has {len(node.inputs)}"
    formals = schema.inputs if None in node.inputs else []
    for index, operand in enumerate(node.inputs if formals else ()):
        formal = formals[min(index, len(formals) - 1)]
        # Resize's region and scales were required in opset 11, and exporters left them out all the same.
        if operand is None and formal.option != formal.option.Optional and (node.op != "Resize" or not index):
            return f"its operand {formal.name!r} is left out"
    missing = [name for name in required_attributes(schema) if name not in node.attrs]
    return f"it needs the attribute {missing[0]!r}" if missing else None


def _outputs(node: Node, count: int) -> list[Tensor]:
    if rule := stated_results if RESULT_TYPES in node.attrs else SHAPE_RULES.get(node.qualified_op):
        outputs = list(rule(node))[:count]
        if len(outputs) < count:
            raise ValueError(f"it names {count} outputs but has at most {len(outputs)}")
    else:
        outputs = _from_onnx(node, count)
    for output in outputs:
        shape = output.shape
        if len(shape) > MAX_RANK:
            raise ValueError(f"its output would have {len(shape)} axes; the limit is {MAX_RANK}")
        if shape and max(shape) > MAX_DIMENSION:
            raise ValueError(f"its output would have a dimension of {max(shape)}; the limit is 2^63 - 1")
        if shape and min(shape) < 0:
            raise ValueError(f"its output would have the impossible shape {list(shape)}")
    return outputs


def _from_onnx(node: Node, count: int) -> list[Tensor]:
    steering = [node.optional(index) for index in SHAPE_OPERANDS.get(node.qualified_op, ())]
    lacks_value = any(operand and operand.size and operand.value is None for operand in steering)
    if any(operand and operand.size > MAX_RANK and node.op != "Split" for operand in steering):
        raise ValueError(f"a shape operand has more than {MAX_RANK} elements, which is the limit")
    try:
        partials = infer_with_onnx(node, count)
    except ValueError:
        if not lacks_value:
            raise
        partials = [(None, None)] * count
    outputs = [_filled(node, partial) for partial in partials]
    if not lacks_value and (correction := SHAPE_CORRECTIONS.get(node.qualified_op)):
        shape = correction(node, outputs[0].shape)
        return [tensor(output.dtype, shape) for output in outputs]
    complete = all(shape is not None and None not in shape for _, shape in partials)
    # Given axes it cannot read, onnx reduces over all of them and reports that as certain.
    if not complete or (lacks_value and node.op.startswith("Reduce")):
        raise NeedsValue(outputs)
    return outputs


def _filled(node: Node, partial: Partial) -> Tensor:
    """Each unknown size takes its upper bound, else 1."""
    dtype, shape = partial
    first = node.optional(0) or tensor("float32", (1,))
    if shape is None:
        return tensor(dtype or first.dtype, _shape_of_unknown_rank(node, first))
    bounds: Shape = (1,) * len(shape)
    if node.op == "Expand" or (node.op in _SIZED_LIKE_INPUT and len(shape) == len(first.shape)):
        bounds = (*bounds, *first.shape)[len(first.shape) :]
    sizes = tuple([bound if size is None else size for size, bound in zip(shape, bounds, strict=True)])
    return tensor(dtype or first.dtype, sizes)


def _shape_of_unknown_rank(node: Node, first: Tensor) -> Shape:
    if node.op == "ConstantOfShape":
        return (1,) * first.size
    if node.op == "Unsqueeze" and (axes := node.optional(1)):
        return (1,) * axes.size + first.shape
    return first.shape


def _guessed(node: Node, count: int, bounds: list[Tensor] | None = None) -> Node:
    """Outputs with no better bound are taken to be like the largest operand that is not a weight."""
    operands = [operand for operand in node.inputs if operand] or [tensor("float32", (1,))]
    like = max(operands, key=lambda operand: (not operand.constant, operand.size))
    outputs = [*(bounds or ()), *[tensor(like.dtype, like.shape)] * count]
    return replace(node, outputs=tuple(outputs[:count]))
