"""Which parameters are trained, and LoRA's adapters beside the frozen ones."""

from collections.abc import Collection, Iterable, Iterator
from fnmatch import fnmatchcase
from typing import NamedTuple

from costmodel.common.errors import GraphError, OptionError, suggest
from costmodel.ir.program import Program
from costmodel.ir.step import Role, Step, Value, made_constant
from costmodel.ir.tensor import FLOATS, Shape, tensor
from costmodel.ops.parameters import parameters_of
from costmodel.passes.training.options import Training

#: What may lie between a stored matrix and the product that reads it.
_ON_WEIGHTS = ("Transpose", "Cast", "Identity", "Reshape", "DequantizeLinear")
_LINEAR = (
    "MatMul",
    "Gemm",
    "com.microsoft.MatMulNBits",
    "com.microsoft.MatMulBnb4",
    "costmodel.ScaledMatMul",
)
#: What may lie between an output layer and the output.
_AFTER_A_HEAD = ("Add", "Mul", "Div", "Tanh", "Cast", "Identity", "Reshape", "Softmax", "LogSoftmax")


class Choice(NamedTuple):
    """By name, as later passes make new values."""

    #: Of the model's own parameters.
    trained: frozenset[str]
    #: The weights whose products get an adapter.
    adapted: frozenset[str]


def choose_parameters(program: Program, training: Training) -> Choice:
    statistics = {value for step in program.steps_of("BatchNormalization") for value in step.inputs[3:]}
    floats = [v for v in parameters_of(program) if v.tensor.dtype in FLOATS and v not in statistics]
    if training.trainable is not None:
        floats = _matching(program, "trainable", training.trainable, floats)
    elif training.lora_rank:
        floats = []
    elif floats and not (floats := [value for value in floats if value.name not in program.frozen]):
        raise OptionError(
            f"No parameter of {program.name} requires a gradient. Training(trainable='*') trains them all."
        )
    adapted = _adapted(program, training) if training.lora_rank else []
    if not floats and not adapted:
        raise GraphError(f"{program.name} has no parameter to train: none is a stored tensor of floats.")
    return Choice(frozenset(v.name for v in floats), frozenset(v.name for v in adapted))


def _adapted(program: Program, training: Training) -> list[Value]:
    layers = dict(_linear_layers(program))
    if training.lora_targets is not None:
        return _matching(program, "lora_targets", training.lora_targets, list(layers.values()))
    heads = {_before(program, output) for output in program.outputs}
    inner = [weight for step, weight in layers.items() if step not in heads] or list(layers.values())
    if not inner:
        raise GraphError(f"LoRA adapts linear layers, and {program.name} has none.")
    return inner


def _before(program: Program, value: Value) -> Step | None:
    step = program.producer(value)
    while step and step.op in _AFTER_A_HEAD:
        carried = [operand for operand in step.inputs if operand and not operand.tensor.constant]
        if len(carried) != 1:
            break
        step = program.producer(carried[0])
    return step


def _linear_layers(program: Program) -> Iterator[tuple[Step, Value]]:
    """Each product of an activation and a stored matrix."""
    for step in program.steps_of(*_LINEAR):
        weight = step.input(1)
        is_matrix = len(weight.tensor.shape) == 2 or step.op not in ("MatMul", "Gemm")
        if weight.tensor.constant and is_matrix and not step.is_static and not step.attrs.get("transA"):
            while maker := program.producer(weight, *_ON_WEIGHTS):
                weight = maker.input(0)
            yield step, weight


def _matching(program: Program, option: str, patterns: Iterable[str], weights: list[Value]) -> list[Value]:
    """A pattern matches whole dotted parts of a weight's name, or of the module that reads the weight.

    A path from the model's root means just that place: `conv1` is not also `layer1.0.conv1`.
    """
    names = {weight: _names(program, weight) for weight in weights}
    by_name = {weight.name: weight for weight in weights}

    def matches(wrapped: str) -> list[Value]:
        return [w for w, known in names.items() if any(fnmatchcase(f".{name}.", wrapped) for name in known)]

    found: dict[Value, None] = {}
    for pattern in patterns:
        parts = pattern.strip(".")
        matched = [by_name[pattern]] if pattern in by_name else []
        matched = (
            matched or (matches(f".{parts}.*") if option == "trainable" else []) or matches(f"*.{parts}.*")
        )
        if not matched:
            known = [part for own in names.values() for name in own for part in (*name.split("."), name)]
            kind = "linear layer" if option == "lora_targets" else "parameter"
            hint = suggest(pattern, dict.fromkeys(part for part in known if not part.isdigit()))
            raise OptionError(f"{option}: {pattern!r} matches no {kind} of {program.name}. {hint}")
        found.update(dict.fromkeys(matched))
    return list(found)


def _names(program: Program, weight: Value) -> list[str]:
    """Exporters rename the weights that they transpose."""
    if weight.name.endswith((".weight", ".bias")):
        return [weight.name]
    return [weight.name, *(f"{step.module}.weight" for step in program.readers(weight) if step.module)]


def add_adapters(program: Program, adapted: Collection[str], rank: int) -> list[Value]:
    """Each layer's result gains x @ A @ B * scale. Returns every A and B."""
    matrices = []
    for step, weight in list(_linear_layers(program)):
        if weight.name in adapted:
            matrices += _add_adapter(program, step, rank)
    program.weights += matrices
    return matrices


def _add_adapter(program: Program, layer: Step, rank: int) -> list[Value]:
    source, last = layer.input(0), layer
    # The adapter joins after the bias, which the layer's own kernel adds.
    if (bias := program.sole_reader(layer.output, "Add")) and bias.other(layer.output).tensor.constant:
        last = bias
    result, dtype, name = last.output, last.output.tensor.dtype, layer.module or layer.name
    *rows, columns = result.tensor.shape

    def matrix(letter: str, shape: Shape) -> Value:
        return Value(f"{name}.lora_{letter}.weight", tensor(dtype, shape, True), (), Role.PARAMETER)

    def run(
        op: str, part: str, operands: list[Value], made: Value | None = None, width: int = columns
    ) -> Value:
        own = f"{layer.name}:lora_{part}"
        made = made or Value(own, tensor(dtype, (*rows, width)), result.guesses, sharding=result.sharding)
        program.add(last, op, own, operands, [made], inserted=False)
        return made

    down, up = matrix("A", (source.tensor.shape[-1], rank)), matrix("B", (rank, columns))
    frozen = Value(
        f"{result.name} before its adapter", result.tensor, result.guesses, sharding=result.sharding
    )
    program.set_outputs(last, [frozen])
    change = run("MatMul", "B", [run("MatMul", "A", [source, down], width=rank), up])
    run("Add", "sum", [frozen, run("Mul", "scaled", [change, made_constant("scale", dtype, ())])], result)
    return [down, up]
