"""What the lowerings of a decoder's step share: its size, and ways to add kernels to it."""

from collections.abc import Iterable
from typing import NamedTuple

from costmodel.ir.program import Program
from costmodel.ir.step import Step, Value
from costmodel.ir.tensor import tensor
from costmodel.ir.work import Kind, Trait, Work
from costmodel.ops.decoder_layers import LATENT_ATTENTION, STATE_SPACE

CACHED_ATTENTION = "com.microsoft.GroupQueryAttention"
#: The operators through which a token meets earlier ones.
MIXERS = (CACHED_ATTENTION, LATENT_ATTENTION, STATE_SPACE)


class StepSize(NamedTuple):
    sequences: int
    #: New ones, in each sequence.
    tokens: int


def step_size(program: Program) -> StepSize | None:
    """None for a program that is no step of a language model."""
    # The fifth operand of each is a cache or a state, which whole sequences lack.
    mixer = next((step for step in program.steps_of(*MIXERS) if step.optional(4)), None)
    shape = mixer.input(0).tensor.shape if mixer else ()
    return StepSize(*shape[:2]) if len(shape) == 3 else None


def streaming(dtype: str, elements: int, read: int, written: int, *traits: Trait, row: int = 0) -> Work:
    """A pointwise kernel; with `row`, one that reduces rows."""
    kind = Kind.REDUCE if row else Kind.ELEMENTWISE
    return Work(kind, dtype, (read,), (written,), (), elements, 0, elements, row, traits=frozenset(traits))


def run_before(program: Program, step: Step, kernels: Iterable[tuple[str, Work]]) -> None:
    """A chain of kernels on the way from a step's first operand to the step."""
    value = step.input(0)
    for index, (label, work) in enumerate(kernels):
        name = f"{step.name} {label} {index}"
        # The step keeps an operand of the same shape, and each kernel has one result alive.
        result = Value(name, tensor(value.tensor.dtype, value.tensor.shape))
        added = program.add(step, label, name, [value], [result])
        added.work, added.elided = work, work.kind is Kind.VIEW
        value = result
    program.set_input(step, 0, value)


def run_after(program: Program, step: Step, kernels: Iterable[tuple[str, Work]]) -> None:
    """A chain of kernels between a step and those that read its first result."""
    final, rest = step.output, step.outputs[1:]
    chain = list(kernels)
    values = [Value(f"{final.name} before {label} {i}", final.tensor) for i, (label, _) in enumerate(chain)]
    values.append(final)
    program.set_outputs(step, [values[0], *rest])
    for index, (label, work) in enumerate(chain):
        added = program.add(step, label, f"{step.name} {label} {index}", [values[index]], [values[index + 1]])
        added.work, added.elided = work, work.kind is Kind.VIEW


def last_step(program: Program) -> Step | None:
    """The one that hands over the logits."""
    return next(filter(None, map(program.producer, program.outputs)), None)


def sampling(logits: Value) -> list[tuple[str, Work]]:
    """The logits are widened to float32, turned into probabilities and drawn from."""
    count, row = logits.tensor.size, logits.tensor.shape[-1]
    softmax = Work(Kind.SOFTMAX, "float32", (4 * count,), (4 * count,), (), 4 * count, count, count, row)
    return [
        ("Cast", streaming("float32", count, logits.tensor.bytes, 4 * count, Trait.CAST)),
        ("Softmax", softmax._replace(workspace_bytes=8 * count)),
        ("Sample", streaming("float32", count, 8 * count, 8, row=row)),
    ]
