"""The kernels of a graph that was traced from PyTorch, where no call has to be guessed from its operators."""

from collections.abc import Iterator
from itertools import groupby
from typing import Any

from costmodel.ir.calls import Call, Effect
from costmodel.ir.program import Program
from costmodel.ir.step import PINNED, Step
from costmodel.ir.work import Kind, Trait, Work
from costmodel.ops.fusion import fuse_steps, operands_of
from costmodel.runtimes.gpu.dispatch import CLONE, CONTIGUOUS, RESULT_STRIDES, VIEW
from costmodel.runtimes.runtime import Target

#: Each of their nodes is a view of its own.
_NO_KERNEL = frozenset({"unbind"})
#: The part of a call that decides how its kernel runs.
_LEADING_KINDS = (
    Kind.RECURRENT,
    Kind.ATTENTION,
    Kind.GEMM,
    Kind.RESIZE,
    Kind.POOL,
    Kind.SOFTMAX,
    Kind.REDUCE,
)


def fuse_traced_calls(program: Program, target: Target[Any]) -> None:
    """One step for each call that takes several of ONNX's operators."""
    for call, steps in list(_calls_in(program)):
        if len(steps) == 1 or call.name in _NO_KERNEL or any(step.op == PINNED for step in steps):
            continue
        inner = {value for step in steps for value in step.outputs}
        # Autocast's conversions between the parts belong to the kernel too.
        casts = [cast for step in steps for value in step.inputs if (cast := program.producer(value, "Cast"))]
        steps += [cast for cast in dict.fromkeys(casts) if cast.inserted and cast.inputs[0] in inner]
        results = [
            value
            for step in steps
            for value in step.outputs
            if value in program.kept
            or not (readers := program.readers(value))
            or set(readers).difference(steps)
        ]
        position, main = max(step.position for step in steps), _main_of(steps, target)
        steps = [main, *(step for step in steps if step is not main)]
        key = (call.name, *[step.node for step in steps], len(operands := operands_of(steps)), len(results))
        work = target.memo.get(key) or target.memo.setdefault(key, fuse_steps(steps, results, target.work))
        fused = program.fuse(steps, _op_of(call, main), operands, outputs=results)
        fused.position, fused.work = position, work.with_traits(Trait.BIAS) if call.name == "linear" else work


def _calls_in(program: Program) -> Iterator[tuple[Call, list[Step]]]:
    calls = program.calls
    own = [step for step in program.steps if step.name in calls and not step.inserted]
    for _, steps in groupby(own, lambda step: calls[step.name].id):
        listed = list(steps)
        yield calls[listed[-1].name], listed


def _main_of(steps: list[Step], target: Target[Any]) -> Step:
    kinds = {step: target.work_of(step).kind for step in steps}
    leading = [step for kind in _LEADING_KINDS for step in steps if kinds[step] is kind]
    running = [step for step in steps if kinds[step] is not Kind.VIEW and step.op != "Cast"]
    mapping = [step for step in running if kinds[step] is Kind.ELEMENTWISE]
    return (leading or mapping or running or steps)[0]


def _op_of(call: Call, main: Step) -> str:
    """As the patterns for exported graphs name it."""
    return "".join(map(str.title, call.name.rpartition(".")[2].split("_"))) or main.op


def apply_effects(program: Program, target: Target[Any]) -> None:
    """What eager mode does to memory where ONNX's operators move nothing: fills, copies and formats."""
    for step in program.steps:
        call = None if step.inserted or step.op == PINNED else program.calls.get(_last_of(step, program))
        if call is None or (call.effect is Effect.AS_WRITTEN and not call.strides):
            continue
        work, attrs = target.work_of(step), {RESULT_STRIDES: call.strides} if call.strides else {}
        result = step.output.tensor
        if call.effect in (Effect.FILL, Effect.ALLOCATE):
            written = (result.bytes if call.effect is Effect.FILL else 0,)
            work = Work(Kind.COPY, result.dtype, (), written, elements=result.size * bool(written[0]))
            program.fuse([step], call.effect.title(), []).work = work.with_traits(Trait.FILL)
        elif call.effect is Effect.AS_WRITTEN:
            program.set_attrs(step, attrs)
            step.work = work
        else:
            op = CLONE if call.effect is Effect.COPY else CONTIGUOUS
            program.fuse([step], op, step.inputs[:1], attrs).work = VIEW


def _last_of(step: Step, program: Program) -> str:
    """The name of the call's last node, which has the facts."""
    own = [source for source in step.sources() if source.name in program.calls and not source.inserted]
    return max(own, key=lambda source: source.position, default=step).name
