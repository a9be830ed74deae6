"""From the optimised graph's ops to kernels: their work, and which implementation does it."""

from collections.abc import Hashable, Iterator
from math import prod

from costmodel.ir.node import Node
from costmodel.ir.work import Conv, Kind, Trait, Work
from costmodel.ops.images import is_channels_last
from costmodel.runtimes.kernel import Kernel, Target
from costmodel.runtimes.onnxruntime.op_graph import Op, OpGraph
from costmodel.runtimes.onnxruntime.providers import Provider, missing_kernel
from costmodel.runtimes.onnxruntime.routines import with_routine

_SMALLEST_BLOCK = 8
_PRODUCTS = (Kind.GEMM, Kind.ATTENTION, Kind.RECURRENT)


def kernels_of(graph: OpGraph, target: Target) -> list[Kernel]:
    provider = graph.provider
    known: dict[Hashable, tuple[str, Work]] = target.memo.setdefault((__name__, provider), {})
    kernels = []
    for op in graph.ordered():
        key = _signature(op) if op.edited else op.step.node
        if key not in known:
            node = _node_of(op) if op.edited else op.step.node
            known[key] = node.op, _implemented(target.work(node), node, provider)
        kind, work = known[key]
        kernels.append(
            Kernel(op.name, kind, work, op.steps(), tuple(op.inputs), op.outputs, False, op.inserted)
        )
    return kernels


def _signature(op: Op) -> Hashable:
    node = op.step.node
    attrs = node if op.attrs is node.attrs else (node.opset, *op.attrs.items())
    return op.type, attrs, len(op.inputs), *[value and value.tensor for value in (*op.inputs, *op.outputs)]


def _node_of(op: Op) -> Node:
    source = op.step.node
    domain, _, kind = (op.type or op.step.op).rpartition(".")
    inputs = tuple(value.tensor if value else None for value in op.inputs)
    outputs = tuple(value.tensor for value in op.outputs)
    return Node(kind, domain, source.opset, op.attrs, inputs, outputs, source.name)


def _implemented(work: Work, node: Node, provider: Provider) -> Work:
    if node.name:
        return work
    if caveat := missing_kernel(node, work, provider):
        work = work._replace(caveats=(*work.caveats, caveat))
    if provider.cuda:
        return work._replace(traits=work.traits | {Trait.CHANNELS_LAST}) if is_channels_last(node) else work
    found: set[Trait] = set()
    if work.kind is Kind.CONV and work.conv:
        found.update(_convolution_traits(work, work.conv, node, provider))
    if work.kind in _PRODUCTS and _has_packed_weights(node):
        found.add(Trait.PREPACKED)
    if Trait.ACTIVATION in work.traits and node.attrs.get("activation") == "Relu":
        found.add(Trait.RELU)
    if Trait.REORDER in work.traits and node.attrs.get("channels_last"):
        found.add(Trait.CHANNELS_LAST)
    return with_routine(work.with_traits(*found), node)


def _convolution_traits(work: Work, conv: Conv, node: Node, provider: Provider) -> Iterator[Trait]:
    blocked = Trait.NCHWC in work.traits
    one_tap = prod(conv.kernel) == 1 and not any(node.attrs.get("pads", ()))
    if blocked and conv.groups == 1 and conv.in_channels < (provider.block or _SMALLEST_BLOCK):
        yield Trait.NCHW_INPUT
    elif conv.groups == conv.in_channels == conv.out_channels and (
        blocked or Trait.CHANNELS_LAST in work.traits
    ):
        yield Trait.DEPTHWISE
    elif blocked and one_tap:
        yield Trait.POINTWISE
    elif not (blocked or conv.transposed or (one_tap and prod(conv.strides) == 1)):
        yield Trait.IM2COL


def _has_packed_weights(node: Node) -> bool:
    """Only a constant matrix is packed, or the stack of them that a recurrence or 4-bit product has."""
    if node.op in ("Einsum", "GroupQueryAttention", "MultiHeadAttention") or node.qualified_op == "Attention":
        return False
    weights = next((operand for operand in node.inputs[1:] if operand and len(operand.shape) > 1), None)
    stacked = node.op in ("LSTM", "GRU", "DynamicQuantizeLSTM", "MatMulNBits")
    return weights is not None and weights.constant and (stacked or len(weights.shape) == 2)
