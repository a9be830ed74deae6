"""Attention however it is written, and the one fused operator that could stand for it."""

from collections.abc import Collection, Iterator
from typing import NamedTuple

from costmodel.common.errors import OptionError
from costmodel.ir.node import op_names
from costmodel.ir.program import Program
from costmodel.ir.step import Step, Value, derived

_MOST_BETWEEN = 10
_NEVER_BETWEEN = op_names("MatMul Gemm Conv Softmax")
_MASKING = ("Add", "Sub", "Where")


class WrittenAttention(NamedTuple):
    softmax: Step
    #: From the product of queries and keys to the product with the values.
    steps: tuple[Step, ...]

    def other_readers(self, program: Program) -> list[Step]:
        """What else reads the scores, which a fused kernel never writes."""
        guards = ("IsNaN", "Shape")
        readers = (reader for step in self.steps[:-1] for reader in program.readers(step.output))
        return [reader for reader in readers if reader not in self.steps and reader.op not in guards]

    def returns_scores(self, program: Program) -> bool:
        return any(step.output in program.kept for step in self.steps[:-1])


def written_attentions(program: Program) -> Iterator[WrittenAttention]:
    """Looser than any runtime's pattern: anything of the scores' size may lie between the products."""
    for softmax in program.steps_of("Softmax"):
        before = _back_to_product(program, softmax.input(0), _MOST_BETWEEN)
        after = _on_to_product(program, softmax.output, _MOST_BETWEEN)
        if before and after:
            operands = [*before[0].inputs, after[-1].inputs[1]]
            shapes = [value.tensor.shape for value in operands if value and not value.tensor.constant]
            if len(shapes) == 3 and _attend(*shapes) and _in_place_of(shapes[0], shapes[2], after[-1].output):
                yield WrittenAttention(softmax, (*before, softmax, *after))


def _attend(query: tuple[int, ...], key: tuple[int, ...], value: tuple[int, ...]) -> bool:
    is_batched = len(query) in (3, 4) and query[:-2] == key[:-2] == value[:-2]
    return is_batched and key[-1] == value[-2] and all(query + key + value)


def _in_place_of(query: tuple[int, ...], value: tuple[int, ...], result: Value) -> bool:
    return result.tensor.shape == (*query[:-1], value[-1])


def _back_to_product(program: Program, scores: Value, reach: int) -> list[Step]:
    step = program.producer(scores)
    if step and step.op == "MatMul":
        return [step]
    if step and reach and step.op not in _NEVER_BETWEEN:
        for operand in filter(None, dict.fromkeys(step.inputs)):
            is_scores = operand.tensor.size == scores.tensor.size and not operand.tensor.constant
            if is_scores and (path := _back_to_product(program, operand, reach - 1)):
                return [*path, step]
    return []


def _on_to_product(program: Program, weights: Value, reach: int) -> list[Step]:
    for step in program.readers(weights) if reach else ():
        if step.op == "MatMul" and step.inputs[0] is weights:
            return [step]
        carries = step.op not in _NEVER_BETWEEN and step.op != "IsNaN" and step.outputs
        if carries and step.output.tensor.size == weights.tensor.size:  # noqa: SIM102
            if path := _on_to_product(program, step.output, reach - 1):
                return [step, *path]
    return []


def fuse_attention(program: Program, names: Collection[str] | None) -> None:
    """What only serves to return the scores goes with them."""
    found = {each.softmax.name: each for each in written_attentions(program)}
    if absent := [name for name in names or () if name not in found]:
        raise OptionError(f"edits: {absent[0]!r} is no Softmax between the two products of an attention.")
    if not found:
        raise OptionError(f"edits: {program.name} has no attention that is written out as several nodes.")
    for name in found if names is None else dict.fromkeys(names):
        _fuse(program, found[name])
    if not program.outputs:
        raise OptionError("edits: every output needs the attention scores, so attention cannot be fused.")


def _fuse(program: Program, attention: WrittenAttention) -> None:
    scores, *_, context = steps = attention.steps
    if not all(step.alive for step in steps):
        return
    inner = [step.output for step in steps[:-1]]
    masks = [v for s in steps if s.op in _MASKING for v in s.inputs if v and _is_mask(v, inner, attention)]
    operands = [scores.input(0), _untransposed(program, scores), context.input(1), *masks[:1]]
    heads = {"q_num_heads": 1, "kv_num_heads": 1} if len(context.output.tensor.shape) == 3 else {}
    fused = program.fuse(
        [attention.softmax, *(s for s in steps if s is not attention.softmax)], "Attention", operands, heads
    )
    lost = set(inner)
    for value in inner:  # grows as it goes
        for reader in dict.fromkeys(program.readers(value)):
            program.remove(reader, fused)
            inner += reader.outputs
            lost.update(reader.outputs)
    program.outputs = [value for value in program.outputs if value not in lost]
    program.kept -= lost
    program.release(program.producer(scores.input(1)), fused)


def _is_mask(value: Value, inner: list[Value], attention: WrittenAttention) -> bool:
    """The guard against rows that are wholly masked is made from the scores themselves."""
    is_guard = value.tensor.dtype == "bool" and value.tensor.shape == attention.softmax.output.tensor.shape
    return value not in inner and value.tensor.size > 1 and not is_guard


def _untransposed(program: Program, scores: Step) -> Value:
    """The keys with their length before their size, as the operator takes them."""
    key = scores.input(1)
    *leading, size, length = key.tensor.shape
    swap = (*range(len(leading)), len(leading) + 1, len(leading))
    if (last := program.producer(key, "Transpose")) and last.attrs.get("perm") == swap:
        return last.input(0)
    result = derived(key, "keys", (*leading, length, size))
    return program.add(
        scores, "Transpose", result.name, [key], [result], {"perm": swap}, inserted=False
    ).output
