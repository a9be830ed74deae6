"""What onnx itself says of a standard operator: its output shapes and, on demand, its small values."""

import re
import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from costmodel.common.limits import MAX_VALUE_ELEMENTS
from costmodel.ir.node import Node
from costmodel.ir.operator import Operator, attribute_protos, operator, schema_of
from costmodel.ir.stored_tensors import known_tensor, numpy_dtype
from costmodel.ir.tensor import CODES, NAMES, Array, Contents, Recipe, Shape, Tensor, tensor

#: A dtype and a shape, with None for each part that stays unknown.
Partial = tuple[str | None, tuple[int | None, ...] | None]
#: The operands whose values, and not just shapes, decide the output's shape.
SHAPE_OPERANDS: dict[str, tuple[int, ...]] = {
    **dict.fromkeys(("BlackmanWindow", "ConstantOfShape", "HammingWindow", "HannWindow"), (0,)),
    **dict.fromkeys(("AffineGrid", "CenterCropPad", "Expand", "OneHot", "Reshape", "Split"), (1,)),
    **dict.fromkeys(("Squeeze", "Tile", "TopK", "Unsqueeze", "Upsample"), (1,)),
    **{
        f"Reduce{name}": (1,)
        for name in ("L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "Sum", "SumSquare")
    },
    "Col2Im": (1, 2),
    "DFT": (1, 2),
    "MaxUnpool": (2,),
    "MelWeightMatrix": (0, 1),
    "Pad": (1, 3),
    "Range": (0, 1, 2),
    "Resize": (1, 2, 3),
    "STFT": (1, 3),
    "Slice": (1, 2, 3, 4),
}
# What shape arithmetic is made of. Each costs time and memory in proportion to its operands and outputs.
_COMPUTABLE = frozenset(
    """Abs Add And ArgMax ArgMin BitShift BitwiseAnd BitwiseNot BitwiseOr BitwiseXor Cast CastLike Ceil Clip
    Compress Concat ConstantOfShape CumSum Div Equal Exp Expand EyeLike Flatten Floor Gather GatherElements
    GatherND Greater GreaterOrEqual Identity Less LessOrEqual Log MatMul Max Mean Min Mod Mul Neg NonZero Not
    Or Pad Pow Range Reciprocal ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum Relu Reshape Round
    ScatterElements ScatterND Sign Slice Split Sqrt Squeeze Sub Sum Tile TopK Transpose Trilu Unique Unsqueeze
    Where Xor""".split()  # noqa: SIM905
)
#: The commonest, which need no evaluator. Every result is given its inferred shape and type afterwards.
_DIRECT: dict[str, Callable[[Node, list[Any]], Any]] = {
    **dict.fromkeys(
        ("Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze"), lambda node, values: values[0]
    ),
    "Concat": lambda node, values: np.concatenate(values, node.attrs["axis"]),
    "Gather": lambda node, values: np.take(values[0], values[1], node.attrs.get("axis", 0)),
}


def node_proto(node: Node, output_count: int) -> onnx.NodeProto:
    """Shared by the nodes that differ only in their operands' types, so never change it."""
    shared = operator(node.op, node.domain, node.opset, node.attrs, output_count)
    return _operator_proto(shared, tuple([operand is not None for operand in node.inputs]))


@lru_cache(maxsize=1 << 10)
def _operator_proto(shared: Operator, given: tuple[bool, ...]) -> onnx.NodeProto:
    return onnx.NodeProto(
        op_type=shared.op,
        domain=shared.domain,
        input=[f"input{index}" if is_given else "" for index, is_given in enumerate(given)],
        output=[f"output{index}" for index in range(shared.output_count)],
        attribute=attribute_protos(shared.op, shared.domain, shared.opset, shared.attrs),
    )


@lru_cache(maxsize=1 << 6)
def _opset_imports(domain: str, version: int) -> list[onnx.OperatorSetIdProto]:
    return [onnx.OperatorSetIdProto(domain=domain, version=version)]


@lru_cache(maxsize=1 << 12)
def _type_proto(dtype: str, shape: Shape) -> onnx.TypeProto:
    return helper.make_tensor_type_proto(CODES[dtype], shape)


def infer_with_onnx(node: Node, output_count: int) -> list[Partial]:
    """Raises ValueError where the operands contradict the operator or each other."""
    schema = schema_of(node.op, node.domain, node.opset)
    assert schema is not None
    node = _as_onnx_expects(node)
    types = {f"input{i}": _type_proto(t.dtype, t.shape) for i, t in enumerate(node.inputs) if t}
    data = {}
    for index in SHAPE_OPERANDS.get(node.qualified_op, ()):
        if (operand := node.optional(index)) and (value := operand.value) is not None:
            data[f"input{index}"] = numpy_helper.from_array(value)
    proto = node_proto(node, output_count)
    imports = _opset_imports(node.domain, max(node.opset, schema.since_version))
    try:
        inferred = onnx.shape_inference.infer_node_outputs(schema, proto, types, data, opset_imports=imports)
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, RuntimeError) as error:
        reason = re.sub(r"\[\w+Error\] ?|Node\(\) with schema\S* ", "", str(error).strip().splitlines()[0])
        if "Integer overflow" in reason:
            reason = "a dimension of its output would pass the limit of 2^63 - 1"
        raise ValueError(reason) from error
    return [_partial(inferred.get(name)) for name in proto.output]


def _as_onnx_expects(node: Node) -> Node:
    """Runtimes take a vector of one for Range's scalars, and int32 axes for Pad; onnx does not."""
    inputs = list(node.inputs)
    if node.op == "Range":
        inputs = [_retyped(t, t.dtype, ()) if t and t.shape == (1,) else t for t in inputs]
    elif node.op == "Pad" and (axes := node.optional(3)) and axes.dtype == "int32":
        inputs[3] = _retyped(axes, "int64", axes.shape)
    else:
        return node
    return replace(node, inputs=tuple(inputs))


def _retyped(operand: Tensor, dtype: str, shape: Shape) -> Tensor:
    if (value := operand.value) is None:
        return tensor(dtype, shape)
    return known_tensor(dtype, value.astype(dtype).reshape(shape))


def _partial(inferred: onnx.TypeProto | None) -> Partial:
    if inferred is None:
        return None, None
    element = inferred.tensor_type
    if not element.HasField("shape"):
        return NAMES.get(element.elem_type), None
    shape = tuple([dim.dim_value if dim.HasField("dim_value") else None for dim in element.shape.dim])
    return NAMES.get(element.elem_type), shape


def is_computable(node: Node) -> bool:
    return node.qualified_op in _COMPUTABLE and all(t is None or t.contents for t in node.inputs)


def lazy_contents(node: Node, outputs: list[Tensor], index: int) -> Contents | None:
    if any(output.size > MAX_VALUE_ELEMENTS for output in outputs):
        return None
    operands = tuple(operand for operand in node.inputs if operand)
    return Contents(recipe=Recipe(operands, partial(_output, node, outputs, index)))


def _output(node: Node, outputs: list[Tensor], index: int) -> Array | None:
    values, expected = evaluate(node, len(outputs)), outputs[index]
    if values is None or values[index].size != expected.size:
        return None
    return values[index].astype(numpy_dtype(expected.dtype)).reshape(expected.shape)


def evaluate(node: Node, output_count: int) -> list[Array] | None:
    """The outputs' values, or None where they cannot be had: whatever needed them is then marked."""
    feeds = {f"input{index}": operand.value for index, operand in enumerate(node.inputs) if operand}
    if any(value is None for value in feeds.values()):
        return None
    try:
        with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
            if node.op in _DIRECT:
                return [np.asarray(_DIRECT[node.op](node, list(feeds.values())))]
            from onnx.reference import ReferenceEvaluator

            evaluator = ReferenceEvaluator(node_proto(node, output_count), opsets={"": node.opset})
            return [np.asarray(value) for value in evaluator.run(None, feeds)]
    except Exception:  # the reference operators raise anything on bad data, such as an index out of range
        return None
