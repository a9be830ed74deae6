"""Joining kernels greedily, in one pass, as a GPU compiler does.

A group takes in new members until a kernel outside it reads one of its results. So nothing that a new
member reads can depend on the group, and running each group where its last member stood keeps the order.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from costmodel.ir.program import Value
from costmodel.ir.work import Kind, Trait, Work
from costmodel.ops.fusion import fuse
from costmodel.runtimes.kernel import Kernel, Target

#: Inductor's limit on the operators of one kernel.
_MOST_MEMBERS = 64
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
    members: list[Kernel]
    #: The member whose loop the others run in.
    main: Kernel
    position: int
    is_open: bool = True


def can_generate(kernel: Kernel) -> bool:
    work = kernel.work
    return work.kind in _RANKS and Trait.SORT not in work.traits and not kernel.steps[0].node.name


def joins_generated(group: Group, kernel: Kernel) -> bool:
    """Whether a compiler writes one loop for `kernel` and the group that feeds it."""
    main, work = group.main.work, kernel.work
    if not can_generate(group.main) or not can_generate(kernel):
        return False
    if work.kind in _NEEDS_STORED_OPERANDS and Trait.WHOLE_IMAGE not in work.traits:
        return False
    # Only a reduction along rows can go on to use its result on every element.
    across_rows = Trait.WHOLE_IMAGE in main.traits or (
        main.kind is Kind.REDUCE and Trait.STRIDED in main.traits
    )
    return not across_rows or work.elements < main.elements


def generated(work: Work) -> Work:
    return work._replace(traits=work.traits | {Trait.GENERATED}) if work.kind in _RANKS else work


def fuse_kernels(
    kernels: Sequence[Kernel], kept: set[Value], target: Target, joins: Callable[[Group, Kernel], bool]
) -> list[Kernel]:
    """`joins` says whether a kernel can run inside a group that feeds it."""
    group_of: dict[Value | None, Group] = {}
    needed = set(kept)
    #: The bytes in memory behind a view, which may be fewer than its shape says.
    stored: dict[Value, int] = {}
    groups = []
    for position, kernel in enumerate(kernels):
        awaited = [value for step in kernel.steps for value in step.after]
        _close(awaited, None, group_of, needed)
        group = _place(kernel, position, group_of, joins)
        if len(group.members) == 1:
            groups.append(group)
        _close(kernel.inputs, group, group_of, needed)
        group_of.update(dict.fromkeys(kernel.outputs, group))
        if kernel.elided and (source := kernel.inputs[0]):
            stored.update(dict.fromkeys(kernel.outputs, stored.get(source, source.tensor.bytes)))
    ordered = sorted((group for group in groups if group.members), key=lambda group: group.position)
    return [kernel for group in ordered for kernel in _emit(group, needed, stored, target)]


def _close(
    read: Iterable[Value | None],
    reader: Group | None,
    group_of: dict[Value | None, Group],
    needed: set[Value],
) -> None:
    for value in read:
        if value and (source := group_of.get(value)) and source is not reader:
            source.is_open = False
            needed.add(value)


def _place(
    kernel: Kernel, position: int, group_of: dict[Value | None, Group], joins: Callable[[Group, Kernel], bool]
) -> Group:
    """The group that takes `kernel`: the latest one that can, with the others merged in where they can be."""
    read = kernel.inputs[:1] if kernel.elided else kernel.inputs
    feeding = {group for value in read if (group := group_of.get(value)) and group.is_open}
    able = [
        group
        for group in feeding
        if len(group.members) < _MOST_MEMBERS and (kernel.elided or joins(group, kernel))
    ]
    if not able:
        return Group([kernel], kernel, position)
    group, *others = sorted(able, key=lambda group: (can_generate(group.main), -group.position))
    for other in others if can_generate(group.main) else ():
        if len(group.members) + len(other.members) < _MOST_MEMBERS:
            group_of.update({value: group for member in other.members for value in member.outputs})
            group.members, other.members = group.members + other.members, []
            group.main = _dominant(group.main, other.main)
    group.members.append(kernel)
    group.position = position
    if not kernel.elided and can_generate(group.main):
        group.main = _dominant(group.main, kernel)
    return group


def _dominant(first: Kernel, second: Kernel) -> Kernel:
    return min(first, second, key=lambda kernel: (_RANKS[kernel.work.kind], kernel.inserted))


def _emit(group: Group, needed: set[Value], stored: dict[Value, int], target: Target) -> list[Kernel]:
    """One kernel, then the views of its results that are needed outside."""
    if group.main.elided:
        return group.members
    views, inside = [], []
    for member in reversed(group.members):
        if member.elided and not needed.isdisjoint(member.outputs):
            needed.update(filter(None, member.inputs[:1]))
            views.append(member)
        else:
            inside.append(member)
    main = group.main
    inside = [main, *(member for member in reversed(inside) if member is not main)]
    made = {value for member in group.members for value in member.outputs}
    if len(inside) == 1 and not any(value in stored for value in main.inputs):
        return [main, *reversed(views)]
    return [_fused(inside, made, needed, stored, target), *reversed(views)]


def _fused(
    members: list[Kernel], made: set[Value], needed: set[Value], stored: dict[Value, int], target: Target
) -> Kernel:
    running = [member for member in members if not member.elided]
    reads: dict[Value, int] = {}
    for member in running:
        for value, read in zip(member.inputs, member.work.reads, strict=False):
            if value and value not in made:
                whole = min(value.tensor.bytes, stored.get(value, value.tensor.bytes))
                reads[value] = min(reads.get(value, 0) + read, whole)
    results = [value for member in running for value in member.outputs]
    outputs = tuple(value for value in results if value in needed) or running[-1].outputs
    parts = tuple(member.work for member in running)
    operands, written = tuple(value.tensor for value in reads), tuple(value.tensor for value in outputs)
    key = (fuse, parts, operands, written, tuple(reads.values()))
    if (work := target.memo.get(key)) is None:
        work = fuse(parts, operands, written, tuple(reads.values()))
        if len(parts) == 1:
            work = work._replace(writes=parts[0].writes)
        elif work.kind in _RANKS:
            work = generated(work)._replace(elements=max(part.elements for part in parts))
        target.memo[key] = work
    own = [member for member in members if not member.inserted]
    named = [member for member in running if not member.inserted] or running
    ops = list(dict.fromkeys(member.op for member in named))
    op = "+".join(ops[:_MOST_NAMED_OPS]) + ("+..." if len(ops) > _MOST_NAMED_OPS else "")
    steps = tuple(dict.fromkeys(step for member in (*named, *members) for step in member.steps))
    return Kernel(named[0].name, op, work, steps, tuple(reads), outputs, inserted=not own)
