"""The PyTorch call that each common ONNX operator stands for."""

from collections.abc import Callable
from functools import partial, reduce
from typing import Any

from costmodel.ir.node import Node

#: Takes the node's operands in order, and returns a tensor or a sequence of them.
Call = Callable[..., Any]
#: Takes the torch module and a node. Raises ValueError for a form that has no single PyTorch call.
Translation = Callable[[Any, Node], Call]
TRANSLATIONS: dict[str, Translation] = {}


def translates(*ops: str) -> Callable[[Translation], Translation]:
    def register(translation: Translation) -> Translation:
        TRANSLATIONS.update(dict.fromkeys(ops, translation))
        return translation

    return register


# Products, convolutions, pools and norms.


@translates("Gemm")
def gemm(torch: Any, node: Node) -> Call:
    flip_a, flip_b = node.attrs.get("transA"), node.attrs.get("transB")
    scales = {name: node.attrs.get(name, 1) for name in ("alpha", "beta")}

    def call(a: Any, b: Any, c: Any = None) -> Any:
        a, b = a.T if flip_a else a, b.T if flip_b else b
        return torch.mm(a, b) if c is None else torch.addmm(c, a, b, **scales)

    return call


@translates("Einsum")
def einsum(torch: Any, node: Node) -> Call:
    return lambda *operands: torch.einsum(node.attrs["equation"], *operands)


@translates("Attention")
def attention(torch: Any, node: Node) -> Call:
    if len(node.input(0).shape) != 4 or len(node.inputs) > 4 or len(node.outputs) > 1:
        raise ValueError("only attention on 4-D operands without a cache is one PyTorch call")
    options = {
        "is_causal": bool(node.attrs.get("is_causal")),
        "scale": node.attrs.get("scale"),
        "enable_gqa": node.input(0).shape[1] != node.input(1).shape[1],
    }
    return lambda *operands: torch.nn.functional.scaled_dot_product_attention(*operands, **options)


def _sliding(torch: Any, node: Node, kernel: tuple[int, ...], call: Call) -> Call:
    """`call` gets the keywords `stride` and `padding`. Uneven padding needs a kernel of its own first."""
    rank = len(kernel)
    strides = node.attrs.get("strides", (1,) * rank)
    pads = node.attrs.get("pads", (0,) * 2 * rank)
    if node.attrs.get("auto_pad", "").startswith("SAME"):
        spans = (
            d * (k - 1) + 1 for d, k in zip(node.attrs.get("dilations", (1,) * rank), kernel, strict=True)
        )
        sizes = zip(node.input(0).shape[2:], node.outputs[0].shape[2:], strides, spans, strict=True)
        totals = [max((out - 1) * stride + span - size, 0) for size, out, stride, span in sizes]
        pads = (*(total // 2 for total in totals), *(total - total // 2 for total in totals))
    if pads[:rank] == pads[rank:]:
        return lambda *operands: call(*operands, stride=strides, padding=pads[:rank])
    widths = last_axis_first(pads)
    return lambda x, *rest: call(torch.nn.functional.pad(x, widths), *rest, stride=strides, padding=0)


@translates("Conv", "ConvTranspose")
def convolution(torch: Any, node: Node) -> Call:
    kernel = node.input(1).shape[2:]
    options = {"dilation": node.attrs.get("dilations", 1), "groups": node.attrs.get("group", 1)}
    name = f"conv{len(kernel)}d"
    if node.op == "ConvTranspose":
        name = f"conv_transpose{len(kernel)}d"
        options["output_padding"] = node.attrs.get("output_padding", 0)
    return _sliding(torch, node, kernel, partial(getattr(torch, name), **options))


@translates("MaxPool", "AveragePool")
def pool(torch: Any, node: Node) -> Call:
    kernel = node.attrs["kernel_shape"]
    options = {"kernel_size": kernel, "ceil_mode": bool(node.attrs.get("ceil_mode"))}
    if node.op == "AveragePool":
        kind, options["count_include_pad"] = "avg", bool(node.attrs.get("count_include_pad"))
    else:
        kind, options["dilation"] = "max", node.attrs.get("dilations", 1)
    function = getattr(torch.nn.functional, f"{kind}_pool{len(kernel)}d")
    return _sliding(torch, node, kernel, partial(function, **options))


@translates("GlobalAveragePool", "GlobalMaxPool")
def global_pool(torch: Any, node: Node) -> Call:
    axes = tuple(range(2, len(node.input(0).shape)))
    return partial(torch.amax if node.op == "GlobalMaxPool" else torch.mean, dim=axes, keepdim=True)


@translates("Softmax", "LogSoftmax")
def softmax(torch: Any, node: Node) -> Call:
    function = torch.softmax if node.op == "Softmax" else torch.log_softmax
    if node.opset >= 13:
        return partial(function, dim=node.attrs.get("axis", -1))
    return lambda x: function(x.flatten(node.attrs.get("axis", 1)), -1).reshape(x.shape)


@translates("BatchNormalization")
def batch_norm(torch: Any, node: Node) -> Call:
    normalise = partial(torch.nn.functional.batch_norm, eps=node.attrs.get("epsilon", 1e-5))
    return lambda x, scale, bias, mean, variance: normalise(x, mean, variance, scale, bias)


@translates("LayerNormalization", "RMSNormalization")
def layer_norm(torch: Any, node: Node) -> Call:
    function = getattr(torch.nn.functional, "rms_norm" if node.op == "RMSNormalization" else "layer_norm")
    shape, eps = node.input(0).shape[node.attrs.get("axis", -1) :], node.attrs.get("epsilon", 1e-5)
    return lambda x, *affine: function(x, shape, *affine, eps=eps)


@translates("GroupNormalization", "InstanceNormalization")
def group_norm(torch: Any, node: Node) -> Call:
    groups, eps = node.attrs.get("num_groups", node.input(0).shape[1]), node.attrs.get("epsilon", 1e-5)
    return lambda x, *affine: torch.nn.functional.group_norm(x, groups, *affine, eps=eps)


@translates("LRN")
def local_norm(torch: Any, node: Node) -> Call:
    return partial(torch.nn.functional.local_response_norm, size=node.attrs["size"])


# Elementwise operators and reductions.


#: Functions of `torch`, or else of `torch.nn.functional`, that take the operands as they are.
_DIRECT = {
    op: op.lower()
    for op in str.split(
        """Abs Add Ceil Cos Erf Exp Floor Log MatMul Mul Neg Pow Reciprocal Relu Round Sigmoid Sign Sin Sqrt
        Sub Tanh Where HardSwish Mish Softplus Less Greater IsNaN Selu Softsign"""
    )
} | {
    "And": "logical_and",
    "Equal": "eq",
    "GreaterOrEqual": "ge",
    "LessOrEqual": "le",
    "Xor": "logical_xor",
    "Not": "logical_not",
    "Or": "logical_or",
    "Swish": "silu",
}
_REDUCTIONS = {"ReduceMean": "mean", "ReduceSum": "sum", "ReduceMax": "amax", "ReduceMin": "amin"}


@translates(*_DIRECT)
def direct(torch: Any, node: Node) -> Call:
    name = _DIRECT[node.op]
    call: Call = getattr(torch, name, None) or getattr(torch.nn.functional, name)
    return call


@translates("Div")
def divide(torch: Any, node: Node) -> Call:
    rounding = "trunc" if "int" in node.input(0).dtype else None
    return lambda x, y: torch.div(x, y, rounding_mode=rounding)


@translates("Gelu")
def gelu(torch: Any, node: Node) -> Call:
    approximate = node.attrs.get("approximate", "none")
    return lambda x: torch.nn.functional.gelu(x, approximate=approximate)


@translates("LeakyRelu", "Elu")
def sloped(torch: Any, node: Node) -> Call:
    name, default = ("elu", 1.0) if node.op == "Elu" else ("leaky_relu", 0.01)
    function, alpha = getattr(torch.nn.functional, name), node.attrs.get("alpha", default)
    return lambda x: function(x, alpha)


@translates("HardSigmoid")
def hard_sigmoid(torch: Any, node: Node) -> Call:
    """PyTorch's slope is fixed at 1/6; the kernel costs the same."""
    return lambda x: torch.nn.functional.hardsigmoid(x)


@translates("Clip")
def clip(torch: Any, node: Node) -> Call:
    low, high = known_number(node, 1, "min"), known_number(node, 2, "max")
    return lambda x, *_: torch.clamp(x, low, high)


@translates("Cast", "CastLike")
def cast(torch: Any, node: Node) -> Call:
    dtype = torch_dtype(torch, node.outputs[0].dtype)
    return lambda x, *_: x.to(dtype)


@translates("Sum", "Max", "Min")
def variadic(torch: Any, node: Node) -> Call:
    function = getattr(torch, {"Sum": "add", "Max": "maximum", "Min": "minimum"}[node.op])
    return lambda *operands: reduce(function, operands)


@translates("Mod")
def remainder(torch: Any, node: Node) -> Call:
    call: Call = torch.fmod if node.attrs.get("fmod") else torch.remainder
    return call


@translates("PRelu")
def prelu(torch: Any, node: Node) -> Call:
    return lambda x, slope: torch.prelu(x, slope.flatten())


@translates("Trilu")
def triangle(torch: Any, node: Node) -> Call:
    function, (diagonal,) = (
        torch.triu if node.attrs.get("upper", 1) else torch.tril,
        optional_ints(node, 1, "", (0,)),
    )
    return lambda x, *_: function(x, diagonal)


@translates(*_REDUCTIONS)
def reduction(torch: Any, node: Node) -> Call:
    function, keep = getattr(torch, _REDUCTIONS[node.op]), bool(node.attrs.get("keepdims", 1))
    axes = optional_ints(node, 1, "axes", tuple(range(len(node.input(0).shape))))
    return lambda x, *_: function(x, axes, keepdim=keep)


@translates("ReduceL2")
def length(torch: Any, node: Node) -> Call:
    axes, keep = optional_ints(node, 1, "axes", ()) or None, bool(node.attrs.get("keepdims", 1))
    return lambda x, *_: torch.linalg.vector_norm(x, dim=axes, keepdim=keep)


@translates("ArgMax", "ArgMin")
def position(torch: Any, node: Node) -> Call:
    keep = bool(node.attrs.get("keepdims", 1))
    return partial(getattr(torch, node.op.lower()), dim=node.attrs.get("axis", 0), keepdim=keep)


@translates("TopK")
def top(torch: Any, node: Node) -> Call:
    (count,), axis = known_ints(node, 1, "k"), node.attrs.get("axis", -1)
    return lambda x, *_: torch.topk(x, count, axis, bool(node.attrs.get("largest", 1)))


@translates("CumSum")
def running_sum(torch: Any, node: Node) -> Call:
    if node.attrs.get("exclusive") or node.attrs.get("reverse"):
        raise ValueError("PyTorch sums only forwards and inclusively")
    (axis,) = known_ints(node, 1)
    return lambda x, _: torch.cumsum(x, axis, dtype=x.dtype)


# Views, copies and look-ups.


@translates("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Identity", "Dropout")
def reshape(torch: Any, node: Node) -> Call:
    shape = node.outputs[0].shape
    return lambda x, *_: x.reshape(shape)


@translates("Expand")
def expand(torch: Any, node: Node) -> Call:
    shape = node.outputs[0].shape
    return lambda x, _: x.expand(shape)


@translates("Tile")
def tile(torch: Any, node: Node) -> Call:
    repeats = known_ints(node, 1)
    return lambda x, _: x.repeat(repeats)


@translates("Transpose")
def transpose(torch: Any, node: Node) -> Call:
    order = node.attrs.get("perm", tuple(reversed(range(len(node.input(0).shape)))))
    return lambda x: x.permute(order)


@translates("Concat")
def concat(torch: Any, node: Node) -> Call:
    return lambda *parts: torch.cat(parts, node.attrs["axis"])


@translates("Split")
def split(torch: Any, node: Node) -> Call:
    axis = node.attrs.get("axis", 0)
    sizes = [part.shape[axis] for part in node.outputs]
    return lambda x, *_: x.split(sizes, axis)


@translates("Slice")
def slice_(torch: Any, node: Node) -> Call:
    starts, ends = known_ints(node, 1, "starts"), known_ints(node, 2, "ends")
    axes = optional_ints(node, 3, "axes", tuple(range(len(starts))))
    steps = optional_ints(node, 4, "steps", (1,) * len(starts))
    index = [slice(None)] * len(node.input(0).shape)
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        index[axis] = slice(*slice(start, end, step).indices(node.input(0).shape[axis]))
    return lambda x, *_: x[tuple(index)]


@translates("Gather")
def gather(torch: Any, node: Node) -> Call:
    table, indices = node.input(0), node.input(1)
    axis = node.attrs.get("axis", 0) % len(table.shape)
    if not indices.shape and indices.value is not None:
        position = int(indices.value)
        return lambda x, _: x.select(axis, position)
    if len(table.shape) == 2 and axis == 0:
        return lambda x, rows: torch.nn.functional.embedding(rows, x)
    return lambda x, chosen: x[(slice(None),) * axis + (chosen,)]


@translates("Pad")
def pad(torch: Any, node: Node) -> Call:
    widths = last_axis_first(known_ints(node, 1, "pads"))
    if node.attrs.get("mode", "constant") == "constant":
        filling = known_number(node, 2, "value")
        return lambda x, *_: torch.nn.functional.pad(x, widths, value=filling)
    mode = {"edge": "replicate", "wrap": "circular"}.get(node.attrs["mode"], "reflect")
    return lambda x, *_: torch.nn.functional.pad(x, widths[:-4], mode)


@translates("Resize", "Upsample")
def resize(torch: Any, node: Node) -> Call:
    size, mode = node.outputs[0].shape[2:], node.attrs.get("mode", "nearest")
    if mode != "nearest":
        mode = {2: "bi", 3: "tri"}.get(len(size), "") + mode
    return lambda x, *_: torch.nn.functional.interpolate(x, size, mode=mode)


@translates("GatherElements")
def gather_elements(torch: Any, node: Node) -> Call:
    return lambda x, chosen: torch.gather(x, node.attrs.get("axis", 0), chosen.long())


@translates("GatherND")
def gather_points(torch: Any, node: Node) -> Call:
    if node.attrs.get("batch_dims"):
        raise ValueError("PyTorch's indexing has no batch dimensions")
    return lambda x, points: x[points.unbind(-1)]


@translates("DepthToSpace", "SpaceToDepth")
def shuffle(torch: Any, node: Node) -> Call:
    """Either order of the channels costs the same."""
    function = torch.pixel_shuffle if node.op == "DepthToSpace" else torch.pixel_unshuffle
    return lambda x: function(x, node.attrs["blocksize"])


# Operands that PyTorch wants as Python values.


def known_ints(node: Node, index: int, attr: str = "") -> tuple[int, ...]:
    sizes = node.ints(index, attr)
    if sizes is None:
        raise ValueError(f"its operand {index} depends on data")
    return sizes


def optional_ints(node: Node, index: int, attr: str, default: tuple[int, ...]) -> tuple[int, ...]:
    return known_ints(node, index, attr) if node.optional(index) or attr in node.attrs else default


def known_number(node: Node, index: int, attr: str) -> float | None:
    operand = node.optional(index)
    if operand is None:
        return node.attrs.get(attr)
    if operand.value is None:
        raise ValueError(f"its operand {index} depends on data")
    return float(operand.value.item())


def torch_dtype(torch: Any, name: str) -> Any:
    if "float8" in name or name.endswith(("int4", "int2")) or not hasattr(torch, name):
        raise ValueError(f"PyTorch has no plain arithmetic in {name}")
    return getattr(torch, name)


def last_axis_first(pads: tuple[int, ...]) -> list[int]:
    """ONNX lists all the starts, then all the ends; PyTorch wants pairs, from the last axis back."""
    rank = len(pads) // 2
    return [width for axis in reversed(range(rank)) for width in (pads[axis], pads[rank + axis])]
