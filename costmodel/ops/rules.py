"""The tables of work rules and shape rules, and the decorators that fill them."""

from collections.abc import Callable, Sequence

from costmodel.ir.node import Node
from costmodel.ir.tensor import Shape, Tensor
from costmodel.ir.work import Work

#: Raises ValueError where the operands contradict each other.
Rule = Callable[[Node], Work]
RULES: dict[str, Rule] = {}
#: Returns every output that the operator can have, in order; the caller keeps those that the node names.
#: Raises ValueError where the operands contradict each other, and NeedsValue where a size is data.
ShapeRule = Callable[[Node], Sequence[Tensor]]
SHAPE_RULES: dict[str, ShapeRule] = {}
#: The outputs' shape, where onnx's inference can differ from what runtimes compute. It is given onnx's
#: answer, and only nodes that onnx accepted and whose shape operands are known.
ShapeCorrection = Callable[[Node, Shape], Shape]
SHAPE_CORRECTIONS: dict[str, ShapeCorrection] = {}


def rule(*qualified_ops: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        for op in qualified_ops:
            if op in RULES:
                raise ValueError(f"{op} has two work rules")
            RULES[op] = function
        return function

    return register


class NeedsValue(Exception):
    """An output size depends on data. `outputs` holds upper bounds, or 1 where there is none."""

    def __init__(self, outputs: Sequence[Tensor]) -> None:
        super().__init__()
        self.outputs = outputs


def shape_rule(*qualified_ops: str) -> Callable[[ShapeRule], ShapeRule]:
    def register(rule: ShapeRule) -> ShapeRule:
        for op in qualified_ops:
            if op in SHAPE_RULES:
                raise ValueError(f"{op} has two shape rules")
            SHAPE_RULES[op] = rule
        return rule

    return register


def shape_correction(*ops: str) -> Callable[[ShapeCorrection], ShapeCorrection]:
    def register(correction: ShapeCorrection) -> ShapeCorrection:
        SHAPE_CORRECTIONS.update(dict.fromkeys(ops, correction))
        return correction

    return register
