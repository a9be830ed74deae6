"""Joining kernels greedily, in one pass, as a GPU compiler does.

A group takes in new members until a kernel outside it reads one of its results. So nothing that a new
member reads can depend on the group, and running each group where its last member stood keeps the order.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from costmodel.ir.program import Program
from costmodel.ir.step import PINNED, Phase, Step, Value
from costmodel.ir.work import Kind, Trait, Work
from costmodel.ops.fusion import fuse
from costmodel.runtimes.runtime import Target

#: Inductor's limit on the operators of one kernel.
_MOST_MEMBERS = 64
#: It stores the result of a concatenation of more tensors than this.
_MOST_JOINED = 8
_MOST_NAMED_OPS = 4
#: Kernels that a compiler can write. The first kind present gives a fused kernel its loop.
_GENERATED_KINDS = (
    Kind.NORM,
    Kind.SOFTMAX,
    Kind.REDUCE,
    Kind.POOL,
    Kind.RESIZE,
    Kind.GATHER,
    Kind.TRANSPOSE,
    Kind.ELEMENTWISE,
    Kind.COPY,
)
_RANKS = {kind: rank for rank, kind in enumerate(_GENERATED_KINDS)}
#: These read each element several times or out of order, so their operands must be in memory.
_NEEDS_STORED_OPERANDS = (Kind.POOL, Kind.RESIZE, Kind.GATHER)


@dataclass(eq=False, slots=True)
class Group:
    members: list[Step]
    #: The member whose loop the others run in.
    main: Step
    #: Of its latest member.
    position: int
    is_open: bool = True


#: Whether a step can run inside a group that feeds it.
Joins = Callable[[Group, Step], bool]


def work_of(step: Step) -> Work:
    """Of a step that has been laid out."""
    assert step.work
    return step.work


def can_generate(step: Step) -> bool:
    work = work_of(step)
    return work.kind in _RANKS and Trait.SORT not in work.traits and step.op != PINNED


def joins_generated(group: Group, step: Step) -> bool:
    """Whether a compiler writes one loop for `step` and the group that feeds it."""
    main, work = work_of(group.main), work_of(step)
    if not can_generate(group.main) or not can_generate(step):
        return False
    if work.kind in _NEEDS_STORED_OPERANDS and Trait.WHOLE_IMAGE not in work.traits:
        return False
    if group.members[-1].op == "Concat" and len(group.members[-1].inputs) > _MOST_JOINED:
        return False
    # Only a reduction along rows can go on to use its result on every element.
    across_rows = Trait.WHOLE_IMAGE in main.traits or (
        main.kind is Kind.REDUCE and Trait.STRIDED in main.traits
    )
    return not across_rows or work.elements < main.elements


def fuse_kernels(
    program: Program, target: Target[Any], joins: Joins, library_kinds: tuple[Kind, ...] = ()
) -> None:
    """A kernel of `library_kinds` stays the library's own when it takes in other work."""
    _Fusion(program, target, joins, library_kinds).run()


class _Fusion:
    def __init__(
        self, program: Program, target: Target[Any], joins: Joins, library: tuple[Kind, ...]
    ) -> None:
        self._program, self._memo, self._joins, self._library_kinds = program, target.memo, joins, library
        self._group_of: dict[Value | None, Group] = {}
        #: Values that a step outside their group reads.
        self._needed = set(program.kept)
        #: The bytes in memory behind a view, which may be fewer than its shape says.
        self._stored: dict[Value | None, int] = {}

    def run(self) -> None:
        groups = []
        for position, step in enumerate(self._program.steps):
            group = self._place(step, position)
            if len(group.members) == 1:
                groups.append(group)
            for value in step.inputs:
                if value and (feeding := self._group_of.get(value)) and feeding is not group:
                    feeding.is_open = False
                    self._needed.add(value)
            self._group_of.update(dict.fromkeys(step.outputs, group))
            if step.elided and (source := step.inputs[0]):
                self._stored.update(
                    dict.fromkeys(step.outputs, self._stored.get(source, source.tensor.bytes))
                )
        for group in groups:
            if group.members and not group.main.elided:
                self._join(group)

    def _place(self, step: Step, position: int) -> Group:
        """The latest group that can take `step`, with the others merged in where they can be."""
        read = step.inputs[:1] if step.elided else step.inputs
        feeding = {group for value in read if (group := self._group_of.get(value)) and group.is_open}
        roomy = [group for group in feeding if len(group.members) < _MOST_MEMBERS]
        # Each phase of a training step is compiled apart, and the optimiser is not compiled.
        alike = [group for group in roomy if group.main.phase is step.phase is not Phase.OPTIMIZER]
        able = [group for group in alike if step.elided or self._takes(group, step)]
        if not able:
            return Group([step], step, position)
        group, *others = sorted(able, key=lambda group: (can_generate(group.main), -group.position))
        for other in others if can_generate(group.main) else ():
            if len(group.members) + len(other.members) < _MOST_MEMBERS:
                self._group_of.update({value: group for member in other.members for value in member.outputs})
                group.members, other.members = group.members + other.members, []
                group.main = _dominant(group.main, other.main)
        group.members.append(step)
        group.position = position
        if not step.elided and can_generate(group.main):
            group.main = _dominant(group.main, step)
        return group

    def _takes(self, group: Group, step: Step) -> bool:
        return group.main.op != PINNED and self._joins(group, step)

    def _join(self, group: Group) -> None:
        """One kernel. The views of its results that are needed outside stay steps of their own."""
        main, inside = group.main, []
        for member in reversed(group.members):
            if member.elided and not self._needed.isdisjoint(member.outputs):
                self._needed.update(filter(None, member.inputs[:1]))
            elif member is not main:
                inside.append(member)
        if not inside and self._stored.keys().isdisjoint(main.inputs):
            return
        members = [main, *reversed(inside)]
        running = [member for member in members if not member.elided]
        reads = self._reads(running, {value for member in group.members for value in member.outputs})
        results = [value for member in running for value in member.outputs]
        outputs = tuple(value for value in results if value in self._needed) or running[-1].outputs
        named = [member for member in running if not member.inserted] or running
        ops = list(dict.fromkeys(member.label or member.op_name for member in named))
        steps = list(dict.fromkeys([*named, *members]))
        fused = self._program.fuse(steps, named[0].op, list(reads), outputs=outputs)
        fused.position = group.members[-1].position
        fused.label = "+".join(ops[:_MOST_NAMED_OPS]) + ("+..." if len(ops) > _MOST_NAMED_OPS else "")
        fused.work = self._fused_work(tuple(map(work_of, running)), reads, outputs)

    def _reads(self, running: list[Step], made: set[Value]) -> dict[Value, int]:
        reads: dict[Value, int] = {}
        for member in running:
            for value, read in zip(member.inputs, work_of(member).reads, strict=False):
                if value and value not in made:
                    whole = min(value.tensor.bytes, self._stored.get(value, value.tensor.bytes))
                    reads[value] = min(reads.get(value, 0) + read, whole)
        return reads

    def _fused_work(
        self, parts: tuple[Work, ...], reads: dict[Value, int], outputs: tuple[Value, ...]
    ) -> Work:
        operands, written = tuple(value.tensor for value in reads), tuple(value.tensor for value in outputs)
        key = (fuse, parts, operands, written, tuple(reads.values()))
        work: Work | None = self._memo.get(key)
        if work is None:
            work = fuse(parts, operands, written, tuple(reads.values()))
            if len(parts) == 1:
                work = work._replace(writes=parts[0].writes)
            elif work.kind in _RANKS:
                work = work._replace(elements=max(part.elements for part in parts))
                work = work if work.kind in self._library_kinds else work.with_traits(Trait.GENERATED)
            self._memo[key] = work
        return work


def _dominant(first: Step, second: Step) -> Step:
    return min(first, second, key=lambda step: (_RANKS[work_of(step).kind], step.inserted))
