"""Megatron-LM, and the trainers that are like it: eager PyTorch, with fused kernels for a transformer."""

from collections.abc import Collection
from dataclasses import replace
from functools import partial

from costmodel.ir.patterns import Either, Pattern, Through, match
from costmodel.ir.program import Program
from costmodel.ir.step import Step, Value
from costmodel.ir.tensor import tensor
from costmodel.ops.gradients.fused import DROPOUT_ADD, GATED, MASKED_SOFTMAX, SQUARED_RELU
from costmodel.passes.training.options import Trainer
from costmodel.runtimes.gpu.trained_calls import recognise_calls
from costmodel.runtimes.pytorch import EAGER
from costmodel.runtimes.runtime import Target, gpu_only_notes

_ON_SCORES = Through(("Mul", "Div", "Add", "Where"), "scores")
_GATE = Pattern("Mul", Either(Pattern("Swish", "gate"), Pattern("Gelu", "gate")), "up")
_RELU = Pattern("Relu", "x", name="relu")
_SQUARE = Pattern("Mul", _RELU, _RELU)


def _fuse(program: Program, trained: Collection[str]) -> None:
    _merge_projections(program, trained)
    for softmax in program.steps_of("Softmax"):
        found = match(
            program,
            softmax,
            Pattern("Softmax", _ON_SCORES),
            lambda found: bool(program.producer(found.values["scores"], "MatMul")),
        )
        if found and len(softmax.output.tensor.shape) == 4:
            program.fuse(found.steps[::-1], MASKED_SOFTMAX, [found.values["scores"]], outputs=softmax.outputs)
    for product in program.steps_of("Mul"):
        _fuse_activation(program, product)
    for dropout in program.steps_of("Dropout"):
        total = program.sole_reader(dropout.output, "Add")
        if total and dropout.ints(2) == (1,):
            program.fuse([dropout, total], DROPOUT_ADD, [dropout.input(0), total.other(dropout.output)])


def _fuse_activation(program: Program, product: Step) -> None:
    if found := match(program, product, _GATE):
        steps, operands = list(found.steps), [found.values["gate"], found.values["up"]]
        if len({value.tensor.shape for value in operands}) > 1:
            return
        split = program.private_producer(operands[0], "Split")
        if split and set(split.outputs) == set(operands) and program.uses(operands[1]) == 1:
            steps, operands = [*steps, split], [split.input(0)]
        program.fuse(steps, GATED, operands, outputs=product.outputs).position = product.position
    elif found := match(program, product, _SQUARE):
        program.fuse(found.steps, SQUARED_RELU, [found.values["x"]])


def _merge_projections(program: Program, trained: Collection[str]) -> None:
    """The linear layers that read one tensor are one, as queries, keys and values are."""
    stored = set(program.weights)
    siblings: dict[tuple[Value, bool, bool], list[list[Step]]] = {}
    for product in program.steps_of("MatMul"):
        weight = product.input(1)
        if weight in stored and len(weight.tensor.shape) == 2 and program.uses(weight) == 1:
            bias = program.sole_reader(product.output, "Add")
            layer = [product, bias] if bias and bias.inputs[1] in stored else [product]
            if len({step.input(1).name in trained for step in layer}) == 1:
                key = (product.input(0), len(layer) > 1, weight.name in trained)
                siblings.setdefault(key, []).append(layer)
    merged: dict[Value, Value | None] = {}
    for layers in siblings.values():
        if len(layers) > 1 and len({layer[0].input(1).tensor.dtype for layer in layers}) == 1:
            merged |= _merge(program, layers)
    program.weights = [new for old in program.weights if (new := merged.get(old, old))]


def _merge(program: Program, layers: list[list[Step]]) -> dict[Value, Value | None]:
    """Returns what becomes of each weight. The first one's name stands for all."""
    results = [layer[-1].output for layer in layers]
    width = sum(value.tensor.shape[-1] for value in results)

    def widened(value: Value, name: str) -> Value:
        old = value.tensor
        return replace(value, name=name, tensor=tensor(old.dtype, (*old.shape[:-1], width), old.constant))

    carried, merged = layers[0][0].input(0), dict[Value, Value | None]()
    for steps in zip(*layers, strict=True):
        first = steps[0]
        weight = widened(first.input(1), first.input(1).name)
        merged |= {step.input(1): weight if step is first else None for step in steps}
        result = widened(first.output, f"{first.output.name}, merged")
        step = program.fuse(steps, first.op, [carried, weight], outputs=[result])
        step.position, carried = first.position, result
    program.add(step, "Split", f"{step.name}:split", [carried], results, {"axis": -1}, inserted=False)
    return merged


def _lower(program: Program, target: Target[None]) -> None:
    assert EAGER.lower
    EAGER.lower(program, target)
    # With the sequence axis first, heads and batch share one stride, so a product needs no copies.
    for copy in program.steps_of("Copy"):
        readers = program.readers(copy.output)
        if all("MatMul" in reader.op for reader in readers):
            program.redirect(copy.output, copy.input(0))
            program.remove(copy, readers[0])


MEGATRON = replace(
    EAGER,
    name="megatron",
    lower=_lower,
    trainer=Trainer(
        recognise_calls,
        _fuse,
        fused_optimizer=True,
        clips_gradients=True,
        holds_gradients=True,
        widened_gradients=frozenset({"bfloat16"}),
        fused_loss=True,
        # Its recipes turn the overlap on together with the distributed optimiser.
        overlaps_from_zero=1,
        waits_between_passes=True,
    ),
    notes=partial(gpu_only_notes, "megatron"),
)
