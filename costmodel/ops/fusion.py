"""Joining several operators' work into one kernel's: arithmetic adds, memory is paid at the boundary."""

from collections.abc import Callable, Sequence

from costmodel.ir.node import Node
from costmodel.ir.step import Step, Value
from costmodel.ir.tensor import Tensor
from costmodel.ir.work import Work
from costmodel.ops.counting import constant_bytes


def fuse(
    parts: Sequence[Work],
    inputs: Sequence[Tensor | None],
    outputs: Sequence[Tensor],
    reads: Sequence[int] | None = None,
) -> Work:
    """One kernel that does all of `parts`, with the kind, type, geometry and traits of the first.

    It reads each of `inputs` whole, unless `reads` gives the bytes.
    """
    if reads is None:
        reads = [operand.bytes if operand else 0 for operand in inputs]
    return parts[0]._replace(
        reads=tuple(reads),
        writes=tuple(output.bytes for output in outputs),
        gemms=tuple(gemm for part in parts for gemm in part.gemms),
        simple_ops=sum(part.simple_ops for part in parts),
        special_ops=sum(part.special_ops for part in parts),
        weight_bytes=constant_bytes(inputs, reads),
        in_place=all(part.in_place for part in parts),
        workspace_bytes=max(part.workspace_bytes for part in parts),
        caveats=tuple(dict.fromkeys(caveat for part in parts for caveat in part.caveats)),
    )


def operands_of(steps: Sequence[Step]) -> list[Value]:
    """What `steps` read from outside, each once."""
    inner = {value for step in steps for value in step.outputs}
    return list(dict.fromkeys([v for step in steps for v in step.inputs if v and v not in inner]))


def fuse_steps(steps: Sequence[Step], outputs: Sequence[Value], work_of: Callable[[Node], Work]) -> Work:
    """The fused work of `steps`, the main one first.

    Each operand is read once, and only as far as the steps would read it: a fused Gather skips the same rows.
    """
    parts = [work_of(step.node) for step in steps]
    reads = dict.fromkeys(operands_of(steps), 0)
    for step, part in zip(steps, parts, strict=True):
        for value, read in zip(step.inputs, part.reads, strict=False):
            if value in reads:
                # A view has no traffic of its own, but what follows it reads its operand.
                viewed = not part.bytes and value is step.inputs[0]
                needed = value.tensor.bytes if viewed else read
                reads[value] = min(reads[value] + needed, value.tensor.bytes)
    return fuse(parts, [v.tensor for v in reads], [v.tensor for v in outputs], list(reads.values()))
