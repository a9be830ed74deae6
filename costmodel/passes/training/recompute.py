"""Recomputation: a segment keeps only what enters it, and runs again just before its backward pass."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from costmodel.ir.program import Program
from costmodel.ir.step import Phase, Step, Value
from costmodel.ir.work import Kind
from costmodel.ops.registry import work_of
from costmodel.passes.layers import layers_of

_PRODUCTS = ("MatMul", "Einsum")
#: Between attention's products lie a scale, a mask, a softmax, dropout, and some casts and views.
_MOST_STEPS_ON_SCORES = 8


def segments_of(program: Program, recompute: str) -> list[list[Step]]:
    if recompute == "full":
        return layers_of(program)
    return list(_attention_cores(program)) if recompute == "selective" else []


def _attention_cores(program: Program) -> Iterator[list[Step]]:
    """From the product of queries and keys to the product with the values."""
    for step in program.steps:
        if "Attention" in step.op and work_of(step.node).kind is Kind.ATTENTION:
            yield [step]
        elif step.op.endswith("Softmax") and len(step.output.tensor.shape) > 2:
            before, after = _to_a_product(program, step, False), _to_a_product(program, step, True)
            if before and after:
                yield [*reversed(before), step, *after]


def _to_a_product(program: Program, step: Step, onwards: bool) -> list[Step]:
    """The steps that carry a tensor of the scores' size from or to a product; none if there is no product."""
    size, path = step.output.tensor.size, list[Step]()
    while len(path) < _MOST_STEPS_ON_SCORES and step.op not in _PRODUCTS:
        if onwards:
            near = [reader for reader in program.readers(step.output) if reader.op != "IsNaN"]
        else:
            scores = [v for v in step.inputs if v and v.tensor.size == size and v.tensor.dtype != "bool"]
            near = [
                producer for value in scores if (producer := program.producer(value)) and not producer.folded
            ]
        if not near:
            return []
        path.append(step := near[0])
    return path if step.op in _PRODUCTS else []


def recompute(program: Program, segments: Sequence[list[Step]], made_for: Mapping[Step, list[Step]]) -> None:
    """The whole segment runs again, as in Megatron and PyTorch's reentrant checkpoints."""
    calls = program.calls = dict(program.calls)
    for segment in segments:
        backward = [step for forward in segment for step in made_for.get(forward, ())]
        if not backward:
            continue
        position = min(step.position for step in backward) - 1
        again: dict[Value | None, Value] = {}
        for step in segment:
            twin = step.copy(position, None)
            twin.name, twin.phase, twin.after = f"{step.name}:recomputed", Phase.RECOMPUTE, ()
            twin.inputs = [again.get(value, value) for value in step.inputs]
            for value in step.outputs:
                again[value] = replace(value, name=f"{value.name}:recomputed", alias=again.get(value.alias))
            twin.outputs = tuple([again[value] for value in step.outputs])
            program.adopt(twin)
            if call := calls.get(step.name):
                calls[twin.name] = call._replace(id=-1 - call.id, overwrites="", frees=())
        for step in backward:
            for slot, saved in enumerate(step.inputs):
                if saved in again:
                    program.set_input(step, slot, again[saved])
