"""Running a bound graph in eager PyTorch, with the calls that a module would have made."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import numpy as np

from costmodel.common.errors import GraphError
from costmodel.ir.program import Program
from costmodel.ir.step import Step, Value
from costmodel.ir.tensor import Array
from costmodel.measuring.pytorch.bench import FAILURES, Bench, first_line
from costmodel.measuring.pytorch.operator_calls import TRANSLATIONS, Call, torch_dtype
from costmodel.passes.composites import is_decomposed_sdpa
from costmodel.runtimes.gpu.calls import find_calls

_REMEDY = "Measure the PyTorch module itself, or use runtime='onnxruntime'."


class Instruction(NamedTuple):
    #: The main one first.
    steps: tuple[Step, ...]
    call: Call
    inputs: tuple[Value | None, ...]
    outputs: tuple[Value, ...]


class EagerGraph:
    """`supply` gives the elements of each input, and of each constant whose value is not known."""

    def __init__(self, program: Program, bench: Bench, supply: Callable[[Value], Array]) -> None:
        self._torch = bench.torch
        self._bench, self._supply = bench, supply
        self._program, self._results = program, program.outputs
        region = program.region([step for step in program.steps if not step.folded], program.kept)
        self.instructions = list(_instructions(self._torch, region))
        made = {value for instruction in self.instructions for value in instruction.outputs}
        last_reads = {
            value: at for at, each in enumerate(self.instructions) for value in each.inputs if value
        }
        self._given: dict[Value | None, Any] = {None: None}
        self._given |= {
            value: self._stored(value) for value in [*last_reads, *self._results] if value not in made
        }
        # Freeing as Python would lets the allocator reuse memory that is still in cache.
        self._freed: list[list[Value]] = [[] for _ in self.instructions]
        for value, at in last_reads.items():
            if value in made and value not in region.kept:
                self._freed[at].append(value)

    def run(self) -> list[Any]:
        live = dict(self._given)
        for (_, call, inputs, outputs), freed in zip(self.instructions, self._freed, strict=True):
            result = call(*[live[value] for value in inputs])
            live.update(zip(outputs, result if isinstance(result, tuple) else (result,), strict=False))
            for value in freed:
                del live[value]
        return [live[value] for value in self._results]

    def run_labelled(self, label: Callable[[str], AbstractContextManager[Any]]) -> None:
        """Slower: each call is inside `label(node name)`, and is checked against the inferred shapes."""
        plain = self.instructions
        self.instructions = [each._replace(call=_labelled(each, label)) for each in plain]
        try:
            self.run()
        finally:
            self.instructions = plain

    def _stored(self, value: Value) -> Any:
        step, known = self._program.producer(value), value.tensor.value
        if step and step.op == "Transpose" and step.inputs[0]:
            # A Linear layer's weight stays [out, in], which decides the kernel.
            return TRANSLATIONS[step.op](self._torch, step.node)(self._stored(step.inputs[0]))
        try:
            dtype = torch_dtype(self._torch, value.tensor.dtype)
        except ValueError as error:
            raise GraphError(f"Tensor {value.name!r} cannot be made: {error}. {_REMEDY}") from error
        array = self._supply(value) if known is None else known
        wide = np.float32 if array.dtype.name == "bfloat16" else None
        stored = self._torch.from_numpy(np.array(array, wide)).to(dtype)
        # A scalar stays on the host, as the Python number that it was.
        is_number = known is not None and not value.tensor.shape
        return stored if is_number else self._bench.place(stored)


def _labelled(instruction: Instruction, label: Callable[[str], AbstractContextManager[Any]]) -> Call:
    step, expected = instruction.steps[0], instruction.outputs[0].tensor.shape

    def call(*operands: Any) -> Any:
        try:
            with label(step.name):
                result = instruction.call(*operands)
        except FAILURES as error:
            raise _cannot_run(step, first_line(error)) from error
        found = tuple((result[0] if isinstance(result, tuple) else result).shape)
        if found != expected:
            raise _cannot_run(step, f"it gave the shape {found} instead of {expected}")
        return result

    return call


def _cannot_run(step: Step, cause: str) -> GraphError:
    return GraphError(f"Node {step.name!r} ({step.op}) cannot be run in PyTorch: {cause}. {_REMEDY}")


def _instructions(torch: Any, region: Program) -> Iterator[Instruction]:
    """The calls are those that the pytorch runtime prices."""
    calls: dict[Step, Instruction] = {}
    for op, found in find_calls(region, is_decomposed_sdpa):
        steps = tuple(found.led_by("main"))
        if whole := _one_call(torch, op, steps):
            calls |= dict.fromkeys(
                steps, Instruction(steps, whole[0], tuple(whole[1]), found.steps[-1].outputs)
            )
    for step in region.steps:
        if step not in calls:
            yield _translated(torch, step)
        elif step.outputs == calls[step].outputs:
            yield calls[step]


def _translated(torch: Any, step: Step) -> Instruction:
    if step.op not in TRANSLATIONS or step.repeats != 1:
        raise _cannot_run(step, "it has no translation" if step.repeats == 1 else "it is inside a loop")
    try:
        return Instruction((step,), TRANSLATIONS[step.op](torch, step.node), tuple(step.inputs), step.outputs)
    except ValueError as error:
        raise _cannot_run(step, str(error)) from error


# The one PyTorch call behind several operators that an exporter wrote for it.


#: The call and its operands.
OneCall = tuple[Call, Sequence[Value]]
_ACTIVATIONS = {"Gelu": "gelu", "Silu": "silu", "Mish": "mish", "HardSwish": "hardswish", "Rsqrt": "rsqrt"}


def _one_call(torch: Any, idiom: str, steps: Sequence[Step]) -> OneCall | None:
    """`idiom` and `steps` are as the pytorch runtime finds them. None: run the steps one by one."""
    inner = {value for step in steps for value in step.outputs}
    outer = list(dict.fromkeys(v for step in steps for v in step.inputs if v and v not in inner))
    signals = [value for value in outer if not value.tensor.constant]
    if idiom in _ACTIVATIONS and len(signals) == 1:
        name = _ACTIVATIONS[idiom]
        return getattr(torch.nn.functional, name, None) or getattr(torch, name), signals
    operands = [value for value in outer if value.tensor.shape or not value.tensor.constant]
    return _ONE_CALL[idiom](torch, steps, operands) if idiom in _ONE_CALL and signals else None


def _linear(torch: Any, steps: Sequence[Step], operands: Sequence[Value]) -> OneCall | None:
    return lambda x, weight, bias: torch.nn.functional.linear(x, weight.T, bias), operands


def _addcmul(torch: Any, steps: Sequence[Step], operands: Sequence[Value]) -> OneCall | None:
    return (lambda x, y, base: torch.addcmul(base, x, y), operands) if len(operands) == 3 else None


def _layer_norm(torch: Any, steps: Sequence[Step], operands: Sequence[Value]) -> OneCall | None:
    signal = next(value for value in operands if not value.tensor.constant)
    mean = next(step for step in steps if step.op == "ReduceMean")
    row = signal.tensor.shape[-1:]
    if mean.outputs[0].tensor.shape != (*signal.tensor.shape[:-1], 1):
        return None
    affine = [value for value in operands if value.tensor.constant and value.tensor.size > 1]
    if any(value.tensor.shape != row for value in affine):
        return None
    return lambda x, *rest: torch.nn.functional.layer_norm(x, row, *rest), [signal, *affine]


def _group_norm(torch: Any, steps: Sequence[Step], operands: Sequence[Value]) -> OneCall | None:
    signal = next(value for value in operands if not value.tensor.constant)
    groups, affine = steps[0].node.input(0).shape[1], operands[-2:]

    def call(x: Any, scale: Any, bias: Any) -> Any:
        return torch.nn.functional.group_norm(x, groups, scale.flatten(), bias.flatten())

    return call, [signal, *affine]


def _attention(torch: Any, steps: Sequence[Step], operands: Sequence[Value]) -> OneCall | None:
    scores, values = steps[0], steps[-1].inputs[1]
    scalings = [step for value in scores.inputs for step in steps if value in step.outputs]
    factors = [value for step in scalings if (value := step.inputs[0])]
    if values is None or len(factors) != 2:
        return None
    masks = [value for value in operands if value not in (*factors, values) and value.tensor.size > 1]

    def call(query: Any, turned_keys: Any, *rest: Any) -> Any:
        return torch.nn.functional.scaled_dot_product_attention(query, turned_keys.mT, *rest)

    return call, [*factors, values, *masks[:1]]


_ONE_CALL: dict[str, Callable[[Any, Sequence[Step], Sequence[Value]], OneCall | None]] = {
    "Addcmul": _addcmul,
    "Attention": _attention,
    "GroupNormalization": _group_norm,
    "LayerNormalization": _layer_norm,
    "Linear": _linear,
}
