"""ncnn on a CPU: scales folded and activations fused as ncnnoptimize does, and 3x3 filters by Winograd."""

from costmodel.hardware.spec import Device
from costmodel.ir.node import Node
from costmodel.ir.program import Program, rewrite
from costmodel.ir.step import Step, is_constant
from costmodel.ir.work import Kind, Trait, Work
from costmodel.passes.folding import fold_and_quantise_weights
from costmodel.runtimes.onnxruntime import conv_fusions, eliminations
from costmodel.runtimes.runtime import Allocator, Runtime, Target
from costmodel.timing.model import Host

_FUSED_ACTIVATIONS = ("Clip", "HardSwish", "LeakyRelu", "Mish", "Relu", "Sigmoid")
#: With no more channels than this, in and out, the transforms cost more than they save.
_FEW_CHANNELS = 8


@rewrite("Conv")
def _fuse_activation(program: Program, conv: Step) -> None:
    activation = program.sole_reader(conv.output, *_FUSED_ACTIVATIONS)
    if activation and all(map(is_constant, activation.inputs[1:])):
        attrs = conv_fusions.with_activation(conv.attrs, activation.op)
        program.fuse([conv, activation], conv_fusions.FUSED_CONV, conv.inputs, attrs)


def _implemented(work: Work, node: Node) -> Work:
    if node.attrs.get("activation") in ("Clip", "LeakyRelu", "Relu"):
        work = work.with_traits(Trait.RELU)
    if work.kind is Kind.GEMM and work.weight_bytes:
        return work.with_traits(Trait.PREPACKED)
    conv = work.conv
    if work.kind is not Kind.CONV or conv is None or conv.transposed or conv.groups > 1:
        return work
    is_plain = (conv.kernel, conv.strides, conv.dilations) == ((3, 3), (1, 1), (1, 1))
    is_wide = max(conv.in_channels, conv.out_channels) > _FEW_CHANNELS
    return work.with_traits(Trait.WINOGRAD) if is_plain and is_wide and work.dtype != "int8" else work


def _lower(program: Program, target: Target[None]) -> None:
    eliminations.BASIC(program)
    conv_fusions.BASIC(program)
    _fuse_activation(program)
    for step in program.steps:
        if not step.node.name:
            step.work = _implemented(target.work(step.node), step.node)


def _notes(device: Device) -> tuple[str, ...]:
    if device.kind != "cpu":
        return (f"ncnn is modelled on its CPU kernels, and is not validated on {device.name}.",)
    if device.refined and "ncnn" in device.refined.runtimes:
        return ()
    return ("ncnn's kernels are priced at onnxruntime's unit costs. 'costmodel refine' fits its own.",)


NCNN = Runtime(
    "ncnn",
    _lower,
    capabilities=lambda device: None,
    load=fold_and_quantise_weights,
    host=Host(),
    allocator=Allocator(slack=1.0),
    notes=_notes,
)
