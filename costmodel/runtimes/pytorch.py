"""PyTorch on a GPU. Eager mode has a kernel for each call; torch.compile fuses all but the library calls."""

from dataclasses import replace
from functools import partial

from costmodel.common.caveats import Caveat
from costmodel.hardware.spec import Device
from costmodel.ir.node import Node
from costmodel.ir.patterns import Match
from costmodel.ir.program import Program
from costmodel.ir.work import Conv, Kind, Trait, Work
from costmodel.passes.composites import is_decomposed_sdpa
from costmodel.passes.folding import fold_as_pytorch_does
from costmodel.passes.spellings import einsum_as_matmul
from costmodel.passes.training.options import Trainer
from costmodel.runtimes.engines.generate import spell_as_transformers, with_python
from costmodel.runtimes.gpu.calls import fuse_calls
from costmodel.runtimes.gpu.dispatch import Style
from costmodel.runtimes.gpu.fusion import can_generate, fuse_kernels, joins_generated, work_of
from costmodel.runtimes.gpu.layout import lay_out
from costmodel.runtimes.gpu.math_attention import unfuse_odd_attention
from costmodel.runtimes.gpu.traced import apply_effects, fuse_traced_calls
from costmodel.runtimes.gpu.trained_calls import recognise_calls
from costmodel.runtimes.runtime import Allocator, Runtime, Target, cannot_run, gpu_only_notes, needs_cuda
from costmodel.timing.model import Evidence, Host

#: Inductor leaves the layout alone in a graph with this many operators for each convolution.
_OPERATORS_A_CONVOLUTION = 300


def _lower_eager(program: Program, target: Target[None]) -> None:
    channels_last = target.layout == "channels_last"
    einsum_as_matmul(program)
    if program.calls:
        unfuse_odd_attention(program)
        fuse_traced_calls(program, target)
        apply_effects(program, target)
    else:
        fuse_calls(program, target, is_decomposed_sdpa)
    lay_out(program, target, Style(channels_last, channels_last))
    spell_as_transformers(program)


def _lower_compiled(program: Program, target: Target[None]) -> None:
    asked = target.layout == "channels_last"
    style = Style(asked or _chooses_channels_last(program, target), asked)
    einsum_as_matmul(program)
    unfuse_odd_attention(program)
    fuse_calls(program, target, partial(_inductor_fuses_attention, program, target))
    lay_out(program, target, style)
    fuse_kernels(program, target, joins_generated)
    for step in filter(can_generate, program.steps):
        step.work = work_of(step).with_traits(Trait.GENERATED)


def _inductor_fuses_attention(program: Program, target: Target[None], found: Match) -> bool:
    """Its patterns scale the scores by a number, add a mask only after a division, and skip true float32."""
    scores = found.step("main")
    if is_decomposed_sdpa(found):
        return True
    narrow = scores.input(0).tensor.dtype != "float32" or Kind.GEMM in target.tf32
    scaling, ops = program.sole_reader(scores.output, "Div", "Mul"), {step.op for step in found.steps}
    if not (narrow and scaling and found.steps[0] is scores) or "Where" in ops:
        return False
    by_a_number = any(value and value.tensor.size == 1 for value in scaling.inputs)
    return by_a_number and (scaling.op == "Div" or "Add" not in ops)


def _chooses_channels_last(program: Program, target: Target[None]) -> bool:
    steps = program.steps
    works = [target.work(step.node) for step in steps if "Conv" in step.op]
    gains = [work.macs * (1 - _expected_gain(work.conv)) for work in works if work.conv]
    return len(steps) < _OPERATORS_A_CONVOLUTION * len(gains) and sum(gains) >= 0


def _expected_gain(conv: Conv) -> float:
    """The time channels last over that channels first, as `GraphLowering.decide_layout_opt` assumes it."""
    depth = conv.in_channels // conv.groups
    if conv.groups > 1 and depth > 1:
        return 1.358
    if conv.out_channels <= 64 and depth <= 64:
        return 0.783
    return 0.725 if 2 * conv.out_channels <= depth and conv.kernel[0] > 1 else 0.823


def _missing_kernel(node: Node, work: Work, device: Device) -> Caveat | None:
    if device.kind == "gpu" and work.kind is Kind.CONV and work.dtype.startswith(("int8", "float8")):
        return cannot_run(
            "PyTorch has no 8-bit convolution on a GPU", "dtype='float16', or runtime='tensorrt'"
        )
    return None


def _missing_compiled_kernel(node: Node, work: Work, device: Device) -> Caveat | None:
    """Inductor writes its kernels in Triton."""
    too_old = needs_cuda("torch.compile", device, (7, 0)) if device.cuda_capability else None
    return too_old or _missing_kernel(node, work, device)


EAGER = Runtime(
    "pytorch",
    _lower_eager,
    capabilities=lambda device: None,
    # torch.backends.cudnn.allow_tf32 is on, and torch.backends.cuda.matmul.allow_tf32 off.
    tf32=frozenset({Kind.CONV, Kind.RECURRENT}),
    host=Host(issue_share=1.0, interprets=True),
    # Autograd sums the parts of a gradient in place.
    allocator=Allocator(slack=None, overwriting=frozenset({"Accumulate"}), follows_python=True),
    load=fold_as_pytorch_does,
    keeps_order=True,
    retime=with_python,
    trainer=Trainer(recognise_calls),
    evidence={"gpu": Evidence.MODELS},
    missing_kernel=_missing_kernel,
    notes=partial(gpu_only_notes, "pytorch"),
)
COMPILED = replace(
    EAGER,
    name="pytorch-compile",
    lower=_lower_compiled,
    host=Host(issue_share=1.0, guards=True),
    allocator=Allocator(slack=None),
    missing_kernel=_missing_compiled_kernel,
    notes=partial(gpu_only_notes, "pytorch-compile"),
)
