"""Each node's Work, from the user's rule or the built-in one, counted once for each signature."""

from collections.abc import Mapping, Sequence
from math import isfinite
from numbers import Integral, Real

from costmodel.common.cache import ByIdentity, Cache
from costmodel.common.errors import OptionError
from costmodel.ir.node import Node
from costmodel.ir.operator import Operator
from costmodel.ir.step import Step
from costmodel.ir.tensor import Shape, dtype_name
from costmodel.ir.work import Kind, OpCost, UserRule, Work
from costmodel.ops.control import stated_work
from costmodel.ops.counting import work
from costmodel.ops.inference import RULE_ERRORS
from costmodel.ops.registry import work_of


class Costing:
    def __init__(self, rules: Mapping[str, UserRule], cache: Cache) -> None:
        self._rules = rules
        #: Equal for costings that count alike.
        self.key = tuple((op, ByIdentity(rule)) for op, rule in rules.items())
        self._works = cache.table("work", self.key)

    def work(self, node: Node) -> Work:
        found: Work | None = self._works.get(node)
        if found is None:
            found = self._works[node] = self._users_work(node) if node.name else self._built_in_work(node)
        return found

    def refusal(self, node: Node) -> str | None:
        """Why its rule refused a node. It is charged its bytes, which only a guessed shape excuses."""
        self.work(node)
        cause: str | None = self._works.get((node, "refusal"))
        return cause

    def weigh(self, step: Step) -> int:
        if step.is_static:
            return 0
        counted = self.work(step.node)
        return (counted.flops + counted.bytes) * step.repeats

    def has_user_rule(self, shared: Operator) -> bool:
        return shared.qualified in self._rules or shared.op in self._rules

    def user_shapes(self, node: Node) -> Sequence[Shape] | None:
        shapes = self._ask(node).output_shapes
        if shapes is None:
            return None
        if not _are_shapes(shapes) or len(shapes) != len(node.outputs):
            raise _bad_answer(
                node,
                f"output_shapes must list {len(node.outputs)} shape(s), such as [(1, 8)], not {shapes!r}",
            )
        return [tuple(map(int, shape)) for shape in shapes]

    def _built_in_work(self, node: Node) -> Work:
        try:
            return work_of(node)
        except RULE_ERRORS as error:
            self._works[node, "refusal"] = str(error)
            return work(node, Kind.OTHER)

    def _ask(self, node: Node) -> OpCost:
        cost = (self._rules.get(node.qualified_op) or self._rules[node.op])(node)
        if not isinstance(cost, OpCost):
            raise _bad_answer(node, f"it must return an OpCost, not {cost!r:.60}")
        return cost

    def _users_work(self, node: Node) -> Work:
        if node.qualified_op not in self._rules and node.op not in self._rules:
            return self._built_in_work(node)
        cost = self._ask(node)
        macs = _count(node, "macs", cost.macs)
        flops = 2 * macs if cost.flops is None else _count(node, "flops", cost.flops)
        if flops < 2 * macs:
            raise _bad_answer(node, f"flops ({flops}) includes two for each of the {macs} macs")
        total_bytes = None if cost.bytes is None else _count(node, "bytes", cost.bytes)
        dtype = cost.dtype if cost.dtype in (None, "tf32") else dtype_name(cost.dtype)
        return stated_work(node, macs, flops, total_bytes, dtype)


def _are_shapes(shapes: object) -> bool:
    return isinstance(shapes, Sequence) and all(
        isinstance(shape, Sequence) and all(isinstance(size, Integral) and int(size) >= 0 for size in shape)
        for shape in shapes
    )


def _count(node: Node, field: str, amount: object) -> int:
    if isinstance(amount, Integral) and int(amount) >= 0:
        return int(amount)
    if isinstance(amount, Real) and isfinite(amount) and float(amount) >= 0:
        return round(float(amount))
    raise _bad_answer(node, f"{field} must be a finite number, 0 or more, not {amount!r}")


def _bad_answer(node: Node, cause: str) -> OptionError:
    return OptionError(f"rules: the rule for {node.op} at node {node.name!r}: {cause}.")
