"""The tensors that are in memory when it is fullest."""

from typing import NamedTuple

from costmodel.estimator.result import Estimate
from costmodel.ir.tensor import Shape


class PeakTensor(NamedTuple):
    name: str
    bytes: int
    #: Of its device's peak, the weights included.
    share: float
    shape: Shape
    dtype: str
    #: The node that makes it, and the last that reads it. Empty where the graph has none.
    node: str
    last_reader: str
    device: str
    #: "activations", or in a training step also "gradients" or "optimizer".
    kind: str


def peak_tensors(estimate: Estimate) -> list[PeakTensor]:
    """The largest first. A buffer that was written over in place goes by its first tensor's name."""
    tensors = {row.name: row for row in estimate.rows("tensors")}
    kernels, peaks = estimate.rows("kernels"), {row.name: row.peak_bytes for row in estimate.rows("memory")}
    makers = {name: kernel.nodes[0] for kernel in kernels for name in kernel.outputs}
    makers |= {name: node.name for node in estimate.rows("nodes") for name in node.outputs}
    shapes = {n: shape for k in kernels for n, shape in zip(k.outputs, k.output_shapes, strict=True)}
    enders = {(kernel.device, kernel.end_s): kernel.nodes[0] for kernel in reversed(kernels)}
    live = [buffer for buffer in estimate.rows("buffers") if buffer.live_at_peak and buffer.bytes]
    return [
        PeakTensor(
            buffer.name,
            buffer.bytes,
            buffer.bytes / (peaks.get(buffer.device) or 1),
            tensors[buffer.name].shape if buffer.name in tensors else shapes.get(buffer.name, ()),
            tensors[buffer.name].dtype if buffer.name in tensors else "",
            makers.get(buffer.name, ""),
            enders.get((buffer.device, buffer.end_s), "") if buffer.end_s < estimate.latency_s else "",
            buffer.device,
            buffer.kind,
        )
        for buffer in sorted(live, key=lambda buffer: -buffer.bytes)
    ]
