"""Activations that exporters spell out as several ops."""

from math import pi, sqrt

from costmodel.ir.program import Value
from costmodel.ir.tensor import FLOATS
from costmodel.runtimes.onnxruntime.op_graph import MICROSOFT, Op, OpGraph, rewrite, scalar
from costmodel.runtimes.onnxruntime.patterns import Match, Pattern, match

QUICK_GELU = f"{MICROSOFT}QuickGelu"
CONTRIB_GELU = f"{MICROSOFT}Gelu"
_FAST_GELU = f"{MICROSOFT}FastGelu"
_FIRST_OPSET_WITH_GELU = 20


def _halved_gates(curve: Pattern) -> tuple[Pattern, ...]:
    """0.5 * x * (1 + curve), bracketed in the ways that onnxruntime knows."""
    gate = Pattern("Add", curve, 1.0)
    return Pattern("Mul", Pattern("Mul", "x", 0.5), gate), Pattern("Mul", Pattern("Mul", "x", gate), 0.5)


def _tanh_curves() -> tuple[Pattern, ...]:
    cubic, slope = 0.044715, sqrt(2 / pi)
    with_power = Pattern("Mul", Pattern("Add", "x", Pattern("Mul", Pattern("Pow", "x", 3.0), cubic)), slope)
    bracket = Pattern("Add", Pattern("Mul", Pattern("Mul", "x", cubic), "x"), 1.0)
    factored = Pattern("Mul", Pattern("Mul", "x", slope), bracket)
    return Pattern("Tanh", with_power, name="curve"), Pattern("Tanh", factored, name="curve")


_GELU = _halved_gates(Pattern("Erf", Pattern("Div", "x", sqrt(2)), name="curve"))
_TANH_GELU = tuple(_halved_gates(curve)[0] for curve in _tanh_curves())


def _fuse(graph: OpGraph, found: Match, kind: str) -> None:
    curve = found.op("curve")
    graph.fuse([curve, *(op for op in found.ops if op is not curve)], kind, [found.values["x"]])


@rewrite("Mul", needs="Erf")
def fuse_gelu(graph: OpGraph, last: Op) -> None:
    if found := match(graph, last, *_GELU):
        _fuse(graph, found, "Gelu" if last.opset >= _FIRST_OPSET_WITH_GELU else CONTRIB_GELU)


@rewrite("Mul", needs="Erf")
def fuse_standard_gelu(graph: OpGraph, last: Op) -> None:
    """Where the result is a standard op, the fusion comes with the basic optimisations."""
    if last.opset >= _FIRST_OPSET_WITH_GELU:
        fuse_gelu.attempt(graph, last)


@rewrite("Mul", needs="Tanh")
def fuse_tanh_gelu(graph: OpGraph, last: Op) -> None:
    if last.output not in graph.kept and (found := match(graph, last, *_TANH_GELU)):
        _fuse(graph, found, _FAST_GELU)


@rewrite("Sigmoid")
def fuse_quick_gelu(graph: OpGraph, sigmoid: Op) -> None:
    """x * sigmoid(alpha * x), which is SiLU where alpha is 1."""
    product = graph.sole_reader(sigmoid.output, "Mul")
    if product is None or sigmoid.output.tensor.dtype not in FLOATS:
        return
    source, gate, ops = product.other(sigmoid.output), sigmoid.input(0), [sigmoid, product]
    alpha: float | None = 1.0
    if gate is not source:
        scale = graph.private_producer(gate, "Mul")
        if scale is None or source not in scale.inputs or (alpha := scalar(scale.other(source))) is None:
            return
        ops.insert(1, scale)
    graph.fuse(ops, QUICK_GELU, [source], {"alpha": alpha}, f"{product.name}/QuickGeluFusion/")


@rewrite("Gelu", CONTRIB_GELU, _FAST_GELU)
def fuse_bias_gelu(graph: OpGraph, gelu: Op) -> None:
    add = graph.private_producer(gelu.inputs[0], "Add")
    if add is None or gelu.optional(1) or not (operands := split_bias(add)):
        return
    approximate = gelu.type == _FAST_GELU or gelu.attrs.get("approximate") == "tanh"
    kind = _FAST_GELU if approximate else f"{MICROSOFT}BiasGelu"
    graph.fuse([gelu, add], kind, operands, outputs=gelu.outputs)


def split_bias(add: Op) -> tuple[Value, Value] | None:
    """The operands of an Add as (tensor, vector along its last axis), if they are that."""
    for data, bias in (add.input(0), add.input(1)), (add.input(1), add.input(0)):
        if data.tensor.shape and bias.tensor.shape == data.tensor.shape[-1:]:
            return data, bias
    return None


@rewrite("Softmax")
def fuse_bias_softmax(graph: OpGraph, softmax: Op) -> None:
    """The addend may repeat over the leading or over the trailing batch axes, but not over a row."""
    add = graph.private_producer(softmax.inputs[0], "Add")
    shape = softmax.output.tensor.shape
    if add is None or not shape or softmax.attrs.get("axis", -1) not in (-1, len(shape) - 1):
        return
    scores, bias = sorted((add.input(0), add.input(1)), key=lambda value: -value.tensor.size)
    padded = (1,) * (len(shape) - len(bias.tensor.shape)) + bias.tensor.shape
    repeats = [own != whole for own, whole in zip(padded[:-1], shape, strict=False) if whole != 1]
    if (
        scores.tensor.shape == shape
        and padded[-1] == shape[-1]
        and sorted(repeats) in (repeats, repeats[::-1])
    ):
        attrs = {"axis": len(shape) - 1}
        graph.fuse([softmax, add], f"{MICROSOFT}BiasSoftmax", [scores, bias], attrs, outputs=softmax.outputs)
