"""Standard ops without a kernel, which run as the simpler ops that define them.

onnxruntime expands them after its basic optimisations, so even their shape arithmetic runs.
"""

from collections.abc import Callable
from math import inf, prod
from typing import Any

from costmodel.ir.program import Program
from costmodel.ir.step import Step, Value, made_constant
from costmodel.ir.tensor import Shape, tensor
from costmodel.runtimes.onnxruntime.eliminations import reshape_operands
from costmodel.runtimes.onnxruntime.float16 import lacks_kernel
from costmodel.runtimes.onnxruntime.providers import Provider

HARD_SWISH_GATE = {"alpha": 1 / 6, "beta": 0.5}


class _Body:
    """Adds the ops of one call."""

    def __init__(self, program: Program, call: Step) -> None:
        self.program, self.call = program, call
        self.dtype = call.output.tensor.dtype
        self.count = 0

    def add(
        self, kind: str, *inputs: Value, shape: Shape | None = None, dtype: str = "", **attrs: Any
    ) -> Value:
        """The result is like the first operand, unless said otherwise."""
        self.count += 1
        name, like = f"{self.call.name}/{kind}_{self.count}", inputs[0].tensor
        result = Value(name, tensor(dtype or like.dtype, like.shape if shape is None else shape))
        operands = reshape_operands(inputs[0], result) if kind == "Reshape" else inputs
        self.program.add(self.call, kind, name, operands, [result], attrs, inserted=False)
        return result

    def finish(self, kind: str, *inputs: Value) -> None:
        self.program.fuse([self.call], kind, inputs)

    def number(self, *shape: int) -> Value:
        return made_constant(f"{self.call.name}/number", self.dtype, shape)


def _hard_swish(body: _Body, x: Value) -> None:
    body.finish("Mul", x, body.add("HardSigmoid", x, shape=None, dtype="", **HARD_SWISH_GATE))


def _mish(body: _Body, x: Value) -> None:
    body.finish("Mul", x, body.add("Tanh", body.add("Softplus", x)))


def _swish(body: _Body, x: Value) -> None:
    scaled = body.add("Mul", x, body.add("Cast", body.number()))
    body.finish("Mul", x, body.add("Sigmoid", scaled))


def _group_norm(body: _Body, x: Value) -> None:
    batch, channels, *space = x.tensor.shape
    groups = body.call.attrs["num_groups"]
    size = channels // groups
    sizes = [
        body.add("Shape", x, shape=(count,), dtype="int64") for count in (1, 1, len(space), len(space) + 2)
    ]
    body.add(
        "Concat", sizes[0], body.add("Div", sizes[1], sizes[1]), sizes[2], shape=(len(space) + 3,), axis=0
    )
    grouped = body.add("Reshape", body.add("Cast", x, dtype="float32"), shape=(batch, groups, size, *space))
    normal = _standardized(body, body.add("Reshape", grouped, shape=(batch, groups, size * prod(space))))
    # Scale and bias were for each group before opset 21, and are for each channel since.
    rows = body.call.input(1).tensor.size
    image = body.add("Reshape", normal, shape=x.tensor.shape)
    by_row = body.add("Reshape", image, shape=(batch, rows, channels * prod(space) // rows))
    scale, bias = (
        body.add("Reshape", body.add("Cast", body.call.input(i)), shape=(1, rows, 1)) for i in (1, 2)
    )
    result = body.add("Add", body.add("Mul", body.add("Cast", by_row, dtype=body.dtype), scale), bias)
    body.finish("Reshape", *reshape_operands(result, body.call.output))


def _standardized(body: _Body, rows: Value) -> Value:
    def mean(value: Value) -> Value:
        return body.add("ReduceMean", value, shape=(*rows.tensor.shape[:2], 1), axes=(2,))

    centre = mean(rows)
    variance = body.add("Sub", mean(body.add("Mul", rows, rows)), body.add("Mul", centre, centre))
    spread = body.add("Sqrt", body.add("Add", variance, body.add("Cast", body.number(1), dtype="float32")))
    return body.add("Div", body.add("Sub", rows, centre), spread)


def _softmax(body: _Body, x: Value) -> None:
    shape = x.tensor.shape
    axis = body.call.attrs.get("axis", -1) % len(shape)

    def reduced(kind: str, value: Value) -> Value:
        return body.add(kind, value, shape=(*shape[:axis], 1, *shape[axis + 1 :]), axes=(axis,))

    powers = body.add("Exp", body.add("Sub", x, reduced("ReduceMax", x)))
    body.finish("Div", powers, reduced("ReduceSum", powers))


def _gelu(body: _Body, x: Value) -> None:
    root = body.add("Sqrt", body.number())
    if body.call.attrs.get("approximate") == "tanh":
        cubic = body.add("Mul", body.add("Pow", x, body.number()), body.number())
        curve = body.add("Tanh", body.add("Mul", body.add("Sum", x, cubic), root))
    else:
        curve = body.add("Erf", body.add("Div", x, root))
    body.finish("Mul", body.add("Mul", x, body.number()), body.add("Sum", curve, body.number()))


def _relu(body: _Body, x: Value) -> None:
    body.finish(
        "Max", x, body.add("Cast", made_constant(f"{body.call.name}/zero", "float32", ()), dtype=body.dtype)
    )


def _leaky_relu(body: _Body, x: Value) -> None:
    body.finish(
        "Where", body.add("Less", x, body.number(), dtype="bool"), body.add("Mul", x, body.number()), x
    )


#: For a type that has no kernel: the first and last opset in which the op is expanded, and how.
_FALLBACKS = {
    "Gelu": (20, inf, _gelu),
    "LeakyRelu": (16, 18, _leaky_relu),
    "Relu": (18, 18, _relu),
    "Softmax": (13, inf, _softmax),
}
_BODIES: dict[str, Callable[[_Body, Value], None]] = {
    "CastLike": lambda body, x: body.finish("Cast", x),
    "GroupNormalization": _group_norm,
    "HardSwish": _hard_swish,
    "Mish": _mish,
    "Swish": _swish,
}


def expand_functions(program: Program, provider: Provider) -> None:
    for call in program.steps_of(*_BODIES):
        if not (provider.cuda and call.op == "HardSwish"):
            _BODIES[call.op](_Body(program, call), call.input(0))
    for call in program.steps_of(*_FALLBACKS):
        first, last, expand = _FALLBACKS[call.op]
        if first <= call.opset <= last and lacks_kernel(call, provider):
            expand(_Body(program, call), call.input(0))
