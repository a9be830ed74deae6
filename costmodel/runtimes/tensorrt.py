"""A TensorRT engine replayed as a CUDA graph: folded weights, fused epilogues, and no host in the way."""

from collections import Counter

from costmodel.hardware.spec import Device
from costmodel.ir.program import Value
from costmodel.ir.tensor import BITS
from costmodel.ir.work import Kind, Trait, Work
from costmodel.runtimes.gpu_fusion import Group, can_generate, fuse_kernels, joins_generated
from costmodel.runtimes.gpu_runtime import gpu_notes, reserve_bytes
from costmodel.runtimes.kernel import Kernel, Region, Runtime, Target
from costmodel.runtimes.pytorch.dispatch import VIEW, Style
from costmodel.runtimes.pytorch.eager import lower_calls
from costmodel.runtimes.pytorch.idioms import Call
from costmodel.timing.model import Evidence, Host

#: An engine plans its activations' addresses ahead, which leaves few gaps.
_PLANNING_SLACK = 0.05
_PRODUCTS = (Kind.CONV, Kind.GEMM)


def _lower(region: Region, target: Target) -> list[Kernel]:
    def fuses_attention(call: Call) -> bool:
        return call.steps[0].node.input(0).dtype != "float32" and target.device.has_tensor_cores

    kernels = lower_calls(region, target, _style(region, target), fuses_attention)
    concatenated = Counter(value for kernel in kernels if kernel.op == "Concat" for value in kernel.inputs)
    written: set[Value | None] = set()
    quantised: dict[Value | None, Value] = {}
    for kernel in kernels:
        if kernel.steps[0].node.name:
            continue
        if kernel.work.kind in _PRODUCTS:
            _choose_precision(kernel)
        elif kernel.work.kind is Kind.POOL and Trait.CHANNELS_LAST in kernel.work.traits:
            kernel.work = kernel.work.with_traits(Trait.VECTORISED)
        elif _is_folded_conversion(kernel) and region.kept.isdisjoint(kernel.outputs):
            kernel.work, kernel.elided = VIEW, True
        elif kernel.op == "QuantizeLinear":
            quantised[kernel.inputs[0]] = kernel.outputs[0]
        elif kernel.op == "Add":
            # A residual connection reads the quantised copy, so that the wide one need not be written.
            kernel.inputs = tuple(quantised.get(value, value) for value in kernel.inputs)
        elif kernel.op == "Concat" and all(v in written and concatenated[v] == 1 for v in kernel.inputs):
            # Its operands' kernels write straight into the result.
            kernel.work = Work(Kind.OTHER, kernel.work.dtype, (0,) * len(kernel.inputs), (0,))
        if not kernel.elided:
            written.update(kernel.outputs)
    _store_viewed_outputs(kernels, region, target)
    fused = fuse_kernels(kernels, region.kept, target, _joins)
    for kernel in fused:
        if kernel.work.kind in (Kind.NORM, Kind.SOFTMAX):
            # These stay library kernels when they take in a residual sum or quantise their result.
            kernel.work = kernel.work._replace(traits=kernel.work.traits - {Trait.GENERATED})
    return fused


def _style(region: Region, target: Target) -> Style:
    """Tensor cores run channels last. A lone convolution is the bare kernel, with no reformatting."""
    convolutions = [step for step in region.steps if "Conv" in step.op]
    narrow = target.dtype == "tf32" or any(
        step.node.input(0).dtype != "float32" or _dequantised(step.inputs[0]) for step in convolutions
    )
    asked = target.layout == "channels_last"
    channels_last = asked or (narrow and target.device.has_tensor_cores)
    return Style(channels_last, asked or (channels_last and len(convolutions) == 1), separate_bias=False)


def _is_folded_conversion(kernel: Kernel) -> bool:
    """Weights are converted when the engine is built, and kernels dequantise as they read."""
    source = kernel.inputs[0] if kernel.inputs else None
    return kernel.op == "DequantizeLinear" or (
        kernel.op == "Cast" and bool(source and source.tensor.constant)
    )


def _dequantised(value: Value | None) -> Value | None:
    """The narrow tensor behind an operand, in a graph with explicit quantisation."""
    while value and (step := value.producer):
        if step.node.op == "DequantizeLinear":
            return step.inputs[0]
        value = step.inputs[0] if step.op in ("Transpose", "Reshape") else None
    return None


def _choose_precision(kernel: Kernel) -> None:
    work = kernel.work
    left, right = (_dequantised(value) for value in (*kernel.inputs, None, None)[:2])
    if right and BITS[right.tensor.dtype] < BITS[work.dtype.replace("tf32", "float32")]:
        saved = work.reads[1] - right.tensor.bytes
        work = work._replace(
            reads=(work.reads[0], right.tensor.bytes, *work.reads[2:]),
            weight_bytes=max(work.weight_bytes - saved, 0),
            dtype=left.tensor.dtype if left else work.dtype,
            weight_dtype=None if left else right.tensor.dtype,
        )
    kernel.work = work.with_traits(Trait.HALF_ACCUMULATE) if work.dtype == "float16" else work


def _store_viewed_outputs(kernels: list[Kernel], region: Region, target: Target) -> None:
    """An engine's outputs are dense buffers of their own, so one that is transposed or cut is copied."""
    for kernel in kernels:
        if kernel.elided and not region.kept.isdisjoint(kernel.outputs):
            kernel.work = target.work(kernel.steps[0].node)
            kernel.elided = kernel.work.kind is Kind.VIEW


def _joins(group: Group, kernel: Kernel) -> bool:
    """A product's epilogue takes pointwise operators on its result: BatchNorm, residuals, activations."""
    main = group.main
    if main.work.kind not in _PRODUCTS:
        return joins_generated(group, kernel)
    same_size = kernel.work.elements == main.outputs[0].tensor.size
    return kernel.work.kind is Kind.ELEMENTWISE and same_size and can_generate(kernel)


def _reserve(device: Device, weight_bytes: int, activation_bytes: int) -> int:
    return reserve_bytes(device, activation_bytes, _PLANNING_SLACK)


RUNTIME = Runtime(
    _lower, _reserve, lambda device: gpu_notes("tensorrt", device), Host(), False, {"gpu": Evidence.KERNELS}
)
