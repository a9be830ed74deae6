"""A TensorRT engine replayed as a CUDA graph: folded weights, fused epilogues, and no host in the way."""

from collections import Counter

from costmodel.hardware.spec import Device
from costmodel.ir.patterns import Match
from costmodel.ir.program import Program, rewrite
from costmodel.ir.step import PINNED, Step, Value
from costmodel.ir.tensor import BITS
from costmodel.ir.work import Kind, Trait, Work
from costmodel.passes.composites import DEQUANTIZE, QUANTIZE, integers_behind
from costmodel.passes.spellings import einsum_as_matmul
from costmodel.runtimes.gpu.calls import fuse_calls
from costmodel.runtimes.gpu.dispatch import VIEW, Style
from costmodel.runtimes.gpu.fusion import Group, can_generate, fuse_kernels, joins_generated, work_of
from costmodel.runtimes.gpu.layout import lay_out
from costmodel.runtimes.runtime import Allocator, Runtime, Target, gpu_only_notes
from costmodel.timing.model import Evidence, Host

#: Its capability: the card has tensor cores.
Builder = Target[bool]
_PRODUCTS = (Kind.CONV, Kind.GEMM)


def _lower(program: Program, target: Builder) -> None:
    def fuses_attention(found: Match) -> bool:
        return found.step("main").input(0).tensor.dtype != "float32" and target.capabilities

    einsum_as_matmul(program)
    fuse_calls(program, target, fuses_attention)
    _choose_precisions(program, target)
    lay_out(program, target, _style(program, target))
    _fold_conversion(program)
    _add_quantised_residuals(program)
    _concatenate_in_place(program)
    _vectorise_pools(program)
    _store_viewed_outputs(program, target)
    # Norms and softmaxes stay library kernels when they take in a residual sum or quantise their result.
    fuse_kernels(program, target, _joins_epilogue, library_kinds=(Kind.NORM, Kind.SOFTMAX))


def _choose_precisions(program: Program, target: Builder) -> None:
    """A product runs in the type that its operands were dequantised from."""
    for step in program.steps:
        if step.op == PINNED or (work := target.work_of(step)).kind not in _PRODUCTS:
            continue
        left, right = (integers_behind(program, step.optional(slot)) for slot in (0, 1))
        if right and BITS[right.tensor.dtype] < BITS[work.dtype]:
            saved = work.reads[1] - right.tensor.bytes
            work = work._replace(
                reads=(work.reads[0], right.tensor.bytes, *work.reads[2:]),
                weight_bytes=max(work.weight_bytes - saved, 0),
                dtype=left.tensor.dtype if left else work.dtype,
                weight_dtype=None if left else right.tensor.dtype,
            )
        step.work = work.with_traits(Trait.HALF_ACCUMULATE) if work.dtype == "float16" else work


def _style(program: Program, target: Builder) -> Style:
    """Tensor cores run channels last. A lone convolution is the bare kernel, with no reformatting."""
    images = [step.input(0) for step in program.steps if "Conv" in step.op]
    narrow = target.dtype == "tf32" or any(
        image.tensor.dtype != "float32" or integers_behind(program, image) for image in images
    )
    asked = target.layout == "channels_last"
    channels_last = asked or (narrow and target.capabilities)
    return Style(channels_last, asked or (channels_last and len(images) == 1), separate_bias=False)


@rewrite(DEQUANTIZE, "Cast")
def _fold_conversion(program: Program, step: Step) -> None:
    """Weights are converted when the engine is built, and kernels dequantise as they read."""
    if (step.op == DEQUANTIZE or step.input(0).tensor.constant) and program.kept.isdisjoint(step.outputs):
        step.work, step.elided = VIEW, True


def _add_quantised_residuals(program: Program) -> None:
    """A residual connection reads the quantised copy, so that the wide one need not be written."""
    quantised: dict[Value | None, Value] = {}
    for step in program.steps if program.has(QUANTIZE) else ():
        if step.op == QUANTIZE:
            quantised[step.inputs[0]] = step.output
        for slot, value in enumerate(step.inputs if step.op == "Add" else ()):
            if value in quantised:
                program.set_input(step, slot, quantised[value])


def _concatenate_in_place(program: Program) -> None:
    """Kernels write straight into the one concatenation that their result is part of."""
    joins = list(program.steps_of("Concat"))
    parts = Counter(value for step in joins for value in step.inputs)
    for step in joins:
        writers = [program.producer(value) for value in step.inputs if parts[value] == 1]
        if len(writers) == len(step.inputs) and all(writer and not writer.elided for writer in writers):
            step.work = Work(Kind.OTHER, work_of(step).dtype, (0,) * len(step.inputs), (0,))


def _vectorise_pools(program: Program) -> None:
    for step in program.steps:
        if (work := work_of(step)).kind is Kind.POOL and Trait.CHANNELS_LAST in work.traits:
            step.work = work.with_traits(Trait.VECTORISED)


def _store_viewed_outputs(program: Program, target: Builder) -> None:
    """An engine's outputs are dense buffers of their own, so one that is transposed or cut is copied."""
    for step in program.steps:
        if step.elided and not program.kept.isdisjoint(step.outputs):
            step.work = target.work(step.node)
            step.elided = step.work.kind is Kind.VIEW


def _joins_epilogue(group: Group, step: Step) -> bool:
    """A product's epilogue takes pointwise operators on its result: BatchNorm, residuals, activations."""
    if work_of(group.main).kind not in _PRODUCTS:
        return joins_generated(group, step)
    work = work_of(step)
    return (
        work.kind is Kind.ELEMENTWISE
        and work.elements == group.main.output.tensor.size
        and can_generate(step)
    )


def _notes(device: Device) -> tuple[str, ...]:
    if device.kind == "gpu" and device.compute_capability and not device.cuda_capability:
        return (f"TensorRT does not run on {device.name}: this prices an engine with the same fusions.",)
    return gpu_only_notes("tensorrt", device)


TENSORRT = Runtime(
    "tensorrt",
    _lower,
    capabilities=lambda device: device.has_tensor_cores,
    host=Host(),
    # An engine plans its activations' addresses ahead, which leaves few gaps.
    allocator=Allocator(slack=0.05),
    evidence={"gpu": Evidence.KERNELS},
    notes=_notes,
)
