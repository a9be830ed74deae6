"""Operators that join the ranks of a sharded program. Their gradients are one another.

Each has the attributes `ranks`, `stride` (how many devices apart they lie) and `shape` (of its result).
"""

from costmodel.ir.node import Node
from costmodel.ir.step import Step, Value
from costmodel.ir.tensor import Tensor, tensor
from costmodel.ir.work import Collective, Exchange, Kind, Work
from costmodel.ops.counting import work
from costmodel.ops.movement import view
from costmodel.ops.rules import Emit, gradient, rule, shape_rule

ALL_REDUCE = "costmodel.AllReduce"
ALL_GATHER = "costmodel.AllGather"
REDUCE_SCATTER = "costmodel.ReduceScatter"
#: With `copies`, each row is sent that many times, as a token is to its experts.
ALL_TO_ALL = "costmodel.AllToAll"
#: Hands a tensor that every rank holds to the steps that each do a part. It moves nothing.
SHARE = "costmodel.Share"
#: A rank's own part of a tensor that every rank holds. It moves nothing.
TAKE_PART = "costmodel.TakePart"

_EXCHANGES = {
    ALL_REDUCE: Exchange.ALL_REDUCE,
    ALL_GATHER: Exchange.ALL_GATHER,
    REDUCE_SCATTER: Exchange.REDUCE_SCATTER,
    ALL_TO_ALL: Exchange.ALL_TO_ALL,
}
_GRADIENTS = {
    ALL_REDUCE: SHARE,
    SHARE: ALL_REDUCE,
    ALL_GATHER: REDUCE_SCATTER,
    REDUCE_SCATTER: ALL_GATHER,
    ALL_TO_ALL: ALL_TO_ALL,
    TAKE_PART: ALL_GATHER,
}

rule(SHARE, TAKE_PART)(view)


@shape_rule(*_GRADIENTS)
def stated_shape(node: Node) -> list[Tensor]:
    return [tensor(node.input(0).dtype, node.attrs.get("shape", node.input(0).shape))]


@rule(*_EXCHANGES)
def exchange(node: Node) -> Work:
    size = round(max(node.input(0).bytes, node.outputs[0].bytes) * node.attrs.get("copies", 1))
    kind = _EXCHANGES[node.qualified_op]
    collective = Collective(kind, size, node.attrs["ranks"], node.attrs.get("stride", 1))
    return work(node, Kind.COLLECTIVE, in_place=kind is Exchange.ALL_REDUCE, collective=collective)


@gradient(*_GRADIENTS)
def collective_gradient(emit: Emit, step: Step, slot: int, of_result: Value) -> Value:
    return emit(_GRADIENTS[step.op], of_result, **{**step.attrs, "shape": step.input(0).tensor.shape})
