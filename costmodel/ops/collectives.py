"""Operators that join the ranks of a sharded program. Each is the other's gradient."""

from costmodel.ir.node import Node
from costmodel.ir.step import Step, Value
from costmodel.ir.work import Kind, Work
from costmodel.ops.counting import Ops, rough, same_shape, work
from costmodel.ops.movement import view
from costmodel.ops.rules import Emit, gradient, rule, shape_rule

ALL_REDUCE = "costmodel.AllReduce"
#: Hands a tensor that every rank holds to the steps that each do a part. It moves nothing.
SHARE = "costmodel.Share"

shape_rule(ALL_REDUCE, SHARE)(same_shape)
rule(SHARE)(view)


@rule(ALL_REDUCE)
def all_reduce(node: Node) -> Work:
    caveats = rough(node, "is charged its memory traffic, and nothing for the links")
    return work(node, Kind.ELEMENTWISE, Ops(node.input(0).size), in_place=True, caveats=caveats)


@gradient(ALL_REDUCE, SHARE)
def collective_gradient(emit: Emit, step: Step, slot: int, of_result: Value) -> Value:
    return emit(ALL_REDUCE if step.op == SHARE else SHARE, of_result, **step.attrs)
