"""Cutting a program into the regions within which a runtime may fuse."""

from collections.abc import Mapping
from dataclasses import replace

from costmodel.estimator.members import Member
from costmodel.ir.program import Program, Step
from costmodel.ir.work import Kind
from costmodel.ops.counting import work
from costmodel.runtimes import plain
from costmodel.runtimes.kernel import Kernel, Region


def lowered(region: Region, member: Member) -> list[Kernel]:
    if not region.steps[0].conflicted:
        return member.runtime.lower(region, member.target)
    bytes_only = replace(member.target, work=lambda node: work(node, Kind.OTHER))
    return plain.RUNTIME.lower(region, bytes_only)


def regions(program: Program, placed: Mapping[Step, str], only_device: str) -> list[tuple[str, Region]]:
    """Each region with its device, in an order that they can run in.

    A step's stage counts the borders on the way to it: another device, a loop's edge, a control dependency.
    Steps of one stage cannot lead to each other through another region, so fusing them makes no cycle.
    """
    steps = [step for step in program.steps if not step.folded]
    kept = set(program.outputs)
    if not placed and not any(step.after or step.repeats != 1 or step.conflicted for step in steps):
        return [(only_device, Region(steps, kept))] if steps else []

    keys: dict[Step, tuple[int, str, int, bool]] = {}
    grouped: dict[tuple[int, str, int, bool], list[Step]] = {}
    for step in steps:
        where = (placed.get(step, only_device), step.repeats, step.conflicted)
        read = [(value, keys[value.producer]) for value in step.inputs if value and value.producer in keys]
        stages = [key[0] + (key[1:] != where) for _, key in read]
        stages += [keys[value.producer][0] + 1 for value in step.after if value.producer in keys]
        keys[step] = own = (max(stages, default=0), *where)
        grouped.setdefault(own, []).append(step)
        kept.update(step.after, [value for value, key in read if key != own])
    return [(key[1], Region(grouped[key], kept)) for key in sorted(grouped)]
