"""torch.compile with Inductor: eager's library calls, with all that lies between them fused."""

from costmodel.ir.work import Conv
from costmodel.runtimes import pytorch
from costmodel.runtimes.gpu_fusion import can_generate, fuse_kernels, generated, joins_generated
from costmodel.runtimes.gpu_runtime import gpu_notes
from costmodel.runtimes.kernel import Kernel, Region, Runtime, Target
from costmodel.runtimes.pytorch.dispatch import Style
from costmodel.runtimes.pytorch.eager import lower_calls
from costmodel.runtimes.pytorch.idioms import Call, is_decomposed_sdpa
from costmodel.timing.model import Evidence, Host

#: Inductor leaves the layout alone in a graph with this many operators for each convolution.
_OPERATORS_A_CONVOLUTION = 300


def _expected_gain(conv: Conv) -> float:
    """The time channels last over that channels first, as `GraphLowering.decide_layout_opt` assumes it."""
    depth = conv.in_channels // conv.groups
    if conv.groups > 1 and depth > 1:
        return 1.358
    if conv.out_channels <= 64 and depth <= 64:
        return 0.783
    return 0.725 if 2 * conv.out_channels <= depth and conv.kernel[0] > 1 else 0.823


def _chooses_channels_last(region: Region, target: Target) -> bool:
    works = [target.work(step.node) for step in region.steps if "Conv" in step.op]
    gains = [work.macs * (1 - _expected_gain(work.conv)) for work in works if work.conv]
    return len(region.steps) < _OPERATORS_A_CONVOLUTION * len(gains) and sum(gains) >= 0


def _lower(region: Region, target: Target) -> list[Kernel]:
    def fuses_attention(call: Call) -> bool:
        """Its patterns want the scores scaled straight after the product, and skip true float32."""
        narrow = call.steps[0].node.input(0).dtype != "float32" or target.dtype == "tf32"
        scaled = call.steps[1].op in ("Div", "Mul") and call.steps[0].outputs[0] in call.steps[1].inputs
        return is_decomposed_sdpa(call) or (narrow and scaled and all(s.op != "Where" for s in call.steps))

    asked = target.layout == "channels_last"
    style = Style(asked or _chooses_channels_last(region, target), asked)
    calls = lower_calls(region, target, style, fuses_attention)
    kernels = fuse_kernels(calls, region.kept, target, joins_generated)
    for kernel in kernels:
        if can_generate(kernel):
            kernel.work = generated(kernel.work)
    return kernels


RUNTIME = Runtime(
    _lower,
    pytorch.RUNTIME.reserve_bytes,
    lambda device: gpu_notes("pytorch-compile", device),
    Host(0.8, guards=True),
    False,
    {"gpu": Evidence.MODELS},
)
