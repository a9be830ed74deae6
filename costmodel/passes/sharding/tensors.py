"""Tensor parallelism, as Megatron-LM lays it out.

A product with a weight is split by columns, and the split is followed until the next product sums over it,
which leaves partial sums for an all-reduce. A product stays whole where its result meets a step that needs
all of it, as a router's does, and is split less finely where it has fewer heads than there are ranks.
"""

from costmodel.ir.program import Program
from costmodel.ir.step import Role, Sharding, Step, Value
from costmodel.ops.collectives import ALL_GATHER, ALL_REDUCE, SHARE
from costmodel.ops.experts import EXPERTS
from costmodel.passes.sharding.axes import Axis, Passage, column_axis, passage
from costmodel.passes.sharding.splitting import Group, Part, Split, exchange_result, exchanged, refusal

#: Routers, and the projections into a latent space, are whole on every rank. More is a model that we misread.
_MOST_LEFT_WHOLE = 0.25
_LOOK_UPS = ("Gather", "com.microsoft.GatherBlockQuantized")


def split_tensors(program: Program, ranks: int, marks_entries: bool, joins_outputs: bool) -> None:
    """`marks_entries` puts a step where a whole tensor enters a split block, for its gradient's sake."""
    plan = _Plan(program, ranks)
    while not plan.attempt():
        pass
    plan.check()
    split, group = plan.split, Group(ranks)
    outputs = [value for value in program.outputs if value in split.parts and program.producer(value)]
    renewed = split.cut()
    for step in plan.by_columns if marks_entries else ():
        mark_entry(program, step, group)
    for step, through in split.passages.items():
        if through.sums:
            exchange_result(program, step, ALL_REDUCE, group).input(0).sharding = Sharding(ranks, None)
    for whole in outputs if joins_outputs else ():
        if split.parts[whole].axis.index == len(whole.tensor.shape) - 1:  # a cache stays where it is
            gather_output(program, renewed[whole], whole, group)


def mark_entry(program: Program, step: Step, group: Group) -> None:
    """The products that read one tensor share its entry, so that their gradients are reduced together."""
    source = step.input(0)
    entry = next((reader.output for reader in program.readers(source) if reader.op == SHARE), None)
    program.set_input(step, 0, entry or exchanged(program, step, SHARE, source, group))


def merge_sums(program: Program) -> None:
    """Partial sums that meet, as routed and shared experts' do, are added first and reduced once."""
    for addition in program.steps_of("Add"):
        sums = [_sum_behind(program, value) for value in addition.inputs]
        if all(sums):
            for step in filter(None, sums):
                program.bypass(step, step.input(0))
            exchange_result(program, addition, ALL_REDUCE, Group(step.attrs["ranks"]))


def _sum_behind(program: Program, value: Value | None) -> Step | None:
    """The all-reduce that makes `value`, perhaps before a gate multiplies it."""
    gating = program.private_producer(value, "Mul")
    found = [program.private_producer(v, ALL_REDUCE) for v in (gating.inputs if gating else [value])]
    sums = list(filter(None, found))
    return sums[0] if len(sums) == 1 else None


def gather_output(program: Program, part: Value, whole: Value, group: Group) -> None:
    """Hand back all of an output that was left split."""
    maker = program.producer(part)
    assert maker
    joined = exchanged(program, maker, ALL_GATHER, part, group, whole.tensor.shape)
    program.outputs = [joined if value is part else value for value in program.outputs]
    program.kept = program.kept - {part} | {joined}


class _Plan:
    """Each attempt splits every product that earlier ones did not rule out, so a few settle all layers."""

    def __init__(self, program: Program, ranks: int) -> None:
        self._program, self._ranks, self._setting = program, ranks, f"tp={ranks}"
        self._steps = program.steps
        self._ways: dict[Step, int] = {}
        #: For a product that stays whole, the step that needs all of its result.
        self._obstacles: dict[Step, Step] = {}
        look_ups = [step for step in program.steps_of(*_LOOK_UPS) if _is_embedding(step)]
        self._embedding = max(look_ups, key=lambda step: step.input(0).tensor.size, default=None)

    def attempt(self) -> bool:
        """Whether it needed to rule nothing more out."""
        self.split = split = Split(self._program, Group(self._ranks))
        self.by_columns: list[Step] = []
        self._settled = True
        self._undivided: tuple[Step, int] | None = None
        for step in self._steps:
            slots = split.split_slots(step)
            if step is self._embedding:
                self._begin(step, 0, Axis(0))
            elif 0 not in slots and (axis := column_axis(step.node)):
                if self._begin(step, 1, axis):
                    self.by_columns.append(step)
            elif slots:
                self._continue(step, slots)
        return self._settled

    def _begin(self, step: Step, slot: int, axis: Axis) -> bool:
        ways, through = self._ways.get(step, self._ranks), passage(step.node, slot, axis)
        if ways == 1 or through is None or step.input(slot).tensor.shape[axis.index] < ways:
            return False
        self.split.follow(step, through, Part(Axis(0), ways, frozenset([step])), padded=True)
        return True

    def _continue(self, step: Step, slots: list[int]) -> None:
        split = self.split
        through, part = split.passage_through(step, slots), split.joined(step, slots)
        if through is None and any(self._ways.get(origin) == 1 for origin in part.origins):
            return  # an operand was ruled out just now, and the next attempt may pass without it
        if through is None:
            self._obstacles.update(dict.fromkeys(part.origins, step))
            self._limit(part, 1)
            return
        for slot in slots:
            self._fit(step, through, slot, part)
        split.follow(step, through, part)

    def _fit(self, step: Step, through: Passage, slot: int, joined: Part) -> None:
        """An operand's pieces must go evenly to the ranks, or the ranks evenly to its pieces."""
        part = self.split.parts[step.inputs[slot]]
        if slot not in through.pieces and not through.sums:
            return
        pieces = through.pieces.get(slot) or step.input(slot).tensor.shape[part.axis.index]
        if pieces % part.ways and not part.ways % pieces:
            self._limit(part, pieces)
        elif pieces % part.ways and part.origins:
            self._undivided = self._undivided or (step, pieces)
        elif through.sums and joined.ways < self._ranks:
            self._undivided = self._undivided or (step, joined.ways)

    def _limit(self, part: Part, ways: int) -> None:
        for origin in part.origins:
            if ways < self._ways.get(origin, self._ranks):
                self._ways[origin], self._settled = ways, False

    def check(self) -> None:
        if self._undivided:
            step, pieces = self._undivided
            raise refusal(
                self._setting, step, f"{self._ranks} ranks do not divide its {pieces} heads or features"
            )
        weights = {step: _matrix_elements(step) for step in self._steps if step.op not in _LOOK_UPS}
        whole = [step for step, size in weights.items() if size and not self._is_split(step)]
        if not self.split.parts or sum(map(weights.__getitem__, whole)) > _MOST_LEFT_WHOLE * sum(
            weights.values()
        ):
            largest = max(
                whole or self._steps, key=lambda step: (step in self._obstacles, weights.get(step, 0))
            )
            obstacle = self._obstacles.get(largest, largest)
            cause = f"its {obstacle.op_name} needs whole operands. Use dp, which splits any graph"
            raise refusal(self._setting, obstacle, cause)

    def _is_split(self, step: Step) -> bool:
        return step in self.split.passages or step.op == EXPERTS


def _is_embedding(step: Step) -> bool:
    table, rows = step.input(0).tensor, step.input(1).tensor
    return table.constant and len(table.shape) == 2 and not rows.constant and not step.attrs.get("axis")


def _matrix_elements(step: Step) -> int:
    """Of the weight matrices and filters that a step applies."""
    if step.is_static:
        return 0
    weights = [value for value in step.inputs[1:] if value and value.tensor.constant]
    if not column_axis(step.node):
        is_applied = (
            "Conv" in step.op or "MoE" in step.op or step.op_name in ("Experts", "LSTM", "GRU", "RNN")
        )
        weights = [value for value in weights if is_applied and value.role is Role.PARAMETER]
    return max([value.tensor.size for value in weights], default=0)
