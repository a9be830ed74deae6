"""Standard ops without a kernel, which run as the simpler ops that define them.

onnxruntime expands them after its basic optimisations, so even their shape arithmetic runs.
"""

from collections.abc import Callable
from math import inf, prod
from typing import Any

from costmodel.ir.program import Value
from costmodel.ir.tensor import Shape, tensor
from costmodel.runtimes.onnxruntime.eliminations import reshape_operands
from costmodel.runtimes.onnxruntime.float16 import lacks_kernel
from costmodel.runtimes.onnxruntime.op_graph import Op, OpGraph, made_constant

HARD_SWISH_GATE = {"alpha": 1 / 6, "beta": 0.5}


class _Body:
    """Adds the ops of one call."""

    def __init__(self, graph: OpGraph, call: Op) -> None:
        self.graph, self.call = graph, call
        self.dtype = call.output.tensor.dtype
        self.count = 0

    def op(
        self, kind: str, *inputs: Value, shape: Shape | None = None, dtype: str = "", **attrs: Any
    ) -> Value:
        """The result is like the first operand, unless said otherwise."""
        self.count += 1
        name, like = f"{self.call.name}/{kind}_{self.count}", inputs[0].tensor
        result = Value(name, tensor(dtype or like.dtype, like.shape if shape is None else shape))
        operands = reshape_operands(inputs[0], result) if kind == "Reshape" else inputs
        self.graph.add(self.call, kind, name, operands, [result], attrs, inserted=False)
        return result

    def finish(self, kind: str, *inputs: Value) -> None:
        self.graph.fuse([self.call], kind, inputs)

    def number(self, *shape: int) -> Value:
        return made_constant(f"{self.call.name}/number", self.dtype, shape)


def _hard_swish(body: _Body, x: Value) -> None:
    body.finish("Mul", x, body.op("HardSigmoid", x, shape=None, dtype="", **HARD_SWISH_GATE))


def _mish(body: _Body, x: Value) -> None:
    body.finish("Mul", x, body.op("Tanh", body.op("Softplus", x)))


def _swish(body: _Body, x: Value) -> None:
    scaled = body.op("Mul", x, body.op("Cast", body.number()))
    body.finish("Mul", x, body.op("Sigmoid", scaled))


def _group_norm(body: _Body, x: Value) -> None:
    batch, channels, *space = x.tensor.shape
    groups = body.call.attrs["num_groups"]
    size = channels // groups
    sizes = [
        body.op("Shape", x, shape=(count,), dtype="int64") for count in (1, 1, len(space), len(space) + 2)
    ]
    body.op("Concat", sizes[0], body.op("Div", sizes[1], sizes[1]), sizes[2], shape=(len(space) + 3,), axis=0)
    grouped = body.op("Reshape", body.op("Cast", x, dtype="float32"), shape=(batch, groups, size, *space))
    normal = _standardized(body, body.op("Reshape", grouped, shape=(batch, groups, size * prod(space))))
    # Scale and bias were for each group before opset 21, and are for each channel since.
    rows = body.call.input(1).tensor.size
    image = body.op("Reshape", normal, shape=x.tensor.shape)
    by_row = body.op("Reshape", image, shape=(batch, rows, channels * prod(space) // rows))
    scale, bias = (
        body.op("Reshape", body.op("Cast", body.call.input(i)), shape=(1, rows, 1)) for i in (1, 2)
    )
    result = body.op("Add", body.op("Mul", body.op("Cast", by_row, dtype=body.dtype), scale), bias)
    body.finish("Reshape", *reshape_operands(result, body.call.output))


def _standardized(body: _Body, rows: Value) -> Value:
    def mean(value: Value) -> Value:
        return body.op("ReduceMean", value, shape=(*rows.tensor.shape[:2], 1), axes=(2,))

    centre = mean(rows)
    variance = body.op("Sub", mean(body.op("Mul", rows, rows)), body.op("Mul", centre, centre))
    spread = body.op("Sqrt", body.op("Add", variance, body.op("Cast", body.number(1), dtype="float32")))
    return body.op("Div", body.op("Sub", rows, centre), spread)


def _softmax(body: _Body, x: Value) -> None:
    shape = x.tensor.shape
    axis = body.call.attrs.get("axis", -1) % len(shape)

    def reduced(kind: str, value: Value) -> Value:
        return body.op(kind, value, shape=(*shape[:axis], 1, *shape[axis + 1 :]), axes=(axis,))

    powers = body.op("Exp", body.op("Sub", x, reduced("ReduceMax", x)))
    body.finish("Div", powers, reduced("ReduceSum", powers))


def _gelu(body: _Body, x: Value) -> None:
    root = body.op("Sqrt", body.number())
    if body.call.attrs.get("approximate") == "tanh":
        cubic = body.op("Mul", body.op("Pow", x, body.number()), body.number())
        curve = body.op("Tanh", body.op("Mul", body.op("Sum", x, cubic), root))
    else:
        curve = body.op("Erf", body.op("Div", x, root))
    body.finish("Mul", body.op("Mul", x, body.number()), body.op("Sum", curve, body.number()))


def _relu(body: _Body, x: Value) -> None:
    body.finish(
        "Max", x, body.op("Cast", made_constant(f"{body.call.name}/zero", "float32", ()), dtype=body.dtype)
    )


def _leaky_relu(body: _Body, x: Value) -> None:
    body.finish("Where", body.op("Less", x, body.number(), dtype="bool"), body.op("Mul", x, body.number()), x)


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


def expand_functions(graph: OpGraph) -> None:
    for call in graph.of_type(*_BODIES):
        if not (graph.provider.cuda and call.type == "HardSwish"):
            _BODIES[call.type](_Body(graph, call), call.input(0))
    for call in graph.of_type(*_FALLBACKS) if graph.reads("float16") else ():
        first, last, expand = _FALLBACKS[call.type]
        if first <= call.opset <= last and lacks_kernel(graph, call):
            expand(_Body(graph, call), call.input(0))
