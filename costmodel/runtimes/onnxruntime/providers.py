"""What onnxruntime's choice of kernels depends on in a device, and the kernels that a provider lacks."""

from typing import NamedTuple

from costmodel.common.caveats import Caveat, Reason
from costmodel.hardware.spec import Device
from costmodel.ir.node import Node
from costmodel.ir.work import Work
from costmodel.ops.counting import contrib
from costmodel.runtimes.runtime import needs_cuda

_ARM_FEATURES = frozenset({"neon", "sve", "sve2"})
_CPU_ONLY = frozenset(
    {"ConvInteger", "DynamicQuantizeLinear", "QLinearConv", "QLinearMatMul"}
    | {*contrib("DynamicQuantizeLSTM DynamicQuantizeMatMul FusedGemm MatMulIntegerToFloat QGemm")}
)
_CPU_ONLY_FAMILIES = tuple(contrib("nchwc. QLinear"))


class Provider(NamedTuple):
    cuda: bool = False
    #: Channels in a block of the NCHWc layout; 0 where the layout is not used.
    block: int = 0
    #: Convolutions and products have float16 kernels, as on Armv8.2.
    float16_products: bool = False

    @property
    def x86(self) -> bool:
        return self.block > 0


def provider_of(device: Device) -> Provider:
    if device.kind != "cpu":
        return Provider(cuda=True)
    # A spec that lists no features is taken for Arm only by its 128-bit vectors.
    if _ARM_FEATURES.intersection(device.isa) or (not device.isa and device.vector_bits == 128):
        return Provider(float16_products="fp16" in device.isa)
    return Provider(block=16 if "avx512f" in device.isa or device.vector_bits == 512 else 8)


def missing_kernel(node: Node, work: Work, device: Device) -> Caveat | None:
    op, provider = node.qualified_op, provider_of(device)
    if device.kind == "gpu" and (cause := needs_cuda("onnxruntime's CUDA provider", device, (0, 0))):
        return cause
    if provider.cuda and (op in _CPU_ONLY or op.startswith(_CPU_ONLY_FAMILIES)):
        detail = f"the CUDA provider leaves {node.op} to the host, but it is priced on the device"
        return Caveat(Reason.APPROXIMATE_WORK, detail, "estimate the float model, or runtime='tensorrt'")
    if not work.gemms or not _lacks_products_in(work, node, provider):
        return None
    name = "CUDA" if provider.cuda else "CPU"
    detail = f"onnxruntime's {name} provider has no {work.dtype} {node.op}, but it is priced as if it had"
    return Caveat(Reason.UNSUPPORTED_DTYPE, detail, "another dtype= or runtime=")


def _lacks_products_in(work: Work, node: Node, provider: Provider) -> bool:
    if provider.cuda:
        return work.conv is not None and (work.dtype == "int8" or work.dtype.startswith("float8"))
    unquantized = node.qualified_op in ("ConvTranspose", "Einsum") and work.dtype == "int8"
    return unquantized or work.dtype.startswith(("bfloat16", "float8"))
