"""Products, convolutions, pools and norms."""

from functools import partial
from typing import Any

from costmodel.ir.node import Node
from costmodel.measuring.pytorch.calls.table import Call, last_axis_first, translates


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
