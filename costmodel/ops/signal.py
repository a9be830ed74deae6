"""Fourier transforms, windows and filter banks."""

from math import prod

from costmodel.ir.node import Node
from costmodel.ir.tensor import INDEX_TYPES, Tensor, tensor
from costmodel.ir.work import Kind, Trait, Work
from costmodel.ops.counting import Ops, checked_axis, first_only, log2_ceil, work
from costmodel.ops.rules import NeedsValue, rule, shape_rule

_GENERATED = {
    "HannWindow": Ops(3, 1),
    "HammingWindow": Ops(3, 1),
    "BlackmanWindow": Ops(6, 2),
    "MelWeightMatrix": Ops(2),
}


def _transforms(node: Node, count: int, length: int) -> Work:
    """Radix-2 takes 5 n log2(n). Other lengths use Bluestein's three transforms of at least 2n - 1 points."""
    if length & (length - 1):
        stages = log2_ceil(2 * length - 1)
        operations = 3 * 5 * stages << stages
    else:
        operations = 5 * length * log2_ceil(length)
    settings = {index: 0 for index, t in enumerate(node.inputs) if t and t.dtype in INDEX_TYPES}
    return work(node, Kind.OTHER, Ops(count * operations), partial=settings, row=length)


@rule("DFT")
def dft(node: Node) -> Work:
    source, result = node.input(0), node.outputs[0]
    axis = checked_axis((node.ints(2, "axis") or (1 if node.opset < 20 else -2,))[0], source.shape)
    length = (node.ints(1) or (max(source.shape[axis], result.shape[axis]),))[0]
    return _transforms(node, result.size // max(result.shape[axis] * result.shape[-1], 1), length)


@shape_rule("STFT")
def stft_shapes(node: Node) -> list[Tensor]:
    """onnxruntime also takes a real signal without its last axis, and exported models rely on that."""
    signal, window = node.input(0), node.optional(2)
    batch, samples = signal.shape[:2]
    step, stated = node.ints(1), node.ints(3)
    (length,) = stated or (window.size if window else samples,)
    frames = (samples - length) // step[0] + 1 if step else 1
    bins = length // 2 + 1 if node.attrs.get("onesided", 1) else length
    spectrum = [tensor(signal.dtype, (batch, frames, bins, 2))]
    if step is None or (node.optional(3) and not (stated or window)):
        raise NeedsValue(spectrum)
    return spectrum


@rule("STFT")
def stft(node: Node) -> Work:
    batch, frames, bins, _ = node.outputs[0].shape
    window = node.optional(2)
    from_bins = 2 * (bins - 1) if node.attrs.get("onesided", 1) else bins
    length = window.size if window else (node.ints(3) or (from_bins,))[0]
    return _transforms(node, batch * frames, length)


@shape_rule("com.microsoft.Rfft")
def real_transform_shapes(node: Node) -> list[Tensor]:
    *leading, length = node.input(0).shape
    return [tensor(node.input(0).dtype, (*leading, length // 2 + 1, 2))]


@shape_rule("com.microsoft.Irfft")
def inverse_real_transform_shapes(node: Node) -> list[Tensor]:
    *leading, bins, _ = node.input(0).shape
    return [tensor(node.input(0).dtype, (*leading, 2 * (bins - 1)))]


@rule("com.microsoft.Rfft", "com.microsoft.Irfft")
def real_transform(node: Node) -> Work:
    signal = node.input(0) if node.op == "Rfft" else node.outputs[0]
    axes = node.attrs.get("signal_ndim", 1)
    return _transforms(node, prod(signal.shape[:-axes]), prod(signal.shape[-axes:]))


@rule(*_GENERATED)
def generated(node: Node) -> Work:
    result = node.outputs[0]
    ops = _GENERATED[node.op].times(result.size)
    return work(
        node, Kind.ELEMENTWISE, ops, partial=first_only(node, 0), dtype=result.dtype, traits=[Trait.FILL]
    )
