"""A TensorRT engine: folded weights, fused epilogues, and launches that were worked out ahead."""

from collections.abc import Hashable

from costmodel.common.caveats import Caveat
from costmodel.hardware.spec import Device
from costmodel.ir.node import MICROSOFT, Node, op_names
from costmodel.ir.patterns import Match
from costmodel.ir.program import Program, rewrite
from costmodel.ir.step import PINNED, Step, Value
from costmodel.ir.tensor import BITS
from costmodel.ir.work import Kind, Trait, Work
from costmodel.ops.fusion import fuse, operands_of
from costmodel.passes.composites import DEQUANTIZE, QUANTIZE, integers_behind
from costmodel.passes.folding import fold_and_quantise_weights
from costmodel.passes.padding import fold_padding
from costmodel.passes.siblings import merge_siblings
from costmodel.passes.spellings import einsum_as_matmul
from costmodel.runtimes.built_ahead import (
    concatenate_in_place,
    joins_epilogue,
    read_stored_weights,
    store_viewed_outputs,
)
from costmodel.runtimes.gpu.calls import fuse_calls
from costmodel.runtimes.gpu.dispatch import VIEW, Style
from costmodel.runtimes.gpu.fusion import Group, fuse_kernels, work_of
from costmodel.runtimes.gpu.layout import lay_out
from costmodel.runtimes.runtime import (
    EVERY_KIND,
    Allocator,
    Runtime,
    Target,
    cannot_run,
    gpu_only_notes,
    needs_cuda,
)
from costmodel.timing.model import Evidence, Host

#: Its capability: the card has tensor cores.
Builder = Target[bool]
_PRODUCTS = (Kind.CONV, Kind.GEMM)
_FIRST_CAPABILITY = (7, 5)
#: From the operator table of onnx-tensorrt for TensorRT 10.15. onnxruntime's own operators are absent too.
_UNSUPPORTED = op_names(
    """AffineGrid Bernoulli BitShift BitwiseAnd BitwiseNot BitwiseOr BitwiseXor CenterCropPad Col2Im Compress
    ConcatFromSequence ConvInteger DFT Det DynamicQuantizeLinear ImageDecoder MatMulInteger MaxRoiPool
    MaxUnpool MelWeightMatrix Multinomial NegativeLogLikelihoodLoss Optional OptionalGetElement
    OptionalHasElement QLinearConv QLinearMatMul RegexFullMatch SequenceAt SequenceConstruct SequenceEmpty
    SequenceErase SequenceInsert SequenceLength SequenceMap SimplifiedLayerNormalization
    SoftmaxCrossEntropyLoss SplitToSequence StringConcat StringNormalizer StringSplit TfIdfVectorizer
    Unique"""
)


def _lower(program: Program, target: Builder) -> None:
    def fuses_attention(found: Match) -> bool:
        return found.step("main").input(0).tensor.dtype != "float32" and target.capabilities

    _pin_unsupported(program)
    einsum_as_matmul(program)
    fold_padding(program)
    _read_integers(program)
    fuse_calls(program, target, fuses_attention)
    _choose_precisions(program, target)
    merge_siblings(program, target.work_of)
    lay_out(program, target, _style(program, target))
    _fold_conversion(program)
    _add_quantised_residuals(program)
    concatenate_in_place(program)
    _vectorise_pools(program)
    _pack_filters(program)
    store_viewed_outputs(program, target)
    # Norms and softmaxes stay library kernels when they take in a residual sum or quantise their result.
    fuse_kernels(program, target, _joins, library_kinds=(Kind.NORM, Kind.SOFTMAX))
    _merge_convolutions(program)


def _is_unsupported(op: str) -> bool:
    return op in _UNSUPPORTED or op.startswith(MICROSOFT)


def _pin_unsupported(program: Program) -> None:
    """Each stays a kernel of its own, to be marked."""
    for step in program.steps:
        if _is_unsupported(step.op):
            program.pin(step)


@rewrite("Conv", "ConvTranspose", "MatMul", "Gemm")
def _read_integers(program: Program, product: Step) -> None:
    """A product with quantised weights reads them as they are stored, and its activations too if they are."""
    if read_stored_weights(program, product) and (
        dequantize := program.producer(product.input(0), DEQUANTIZE)
    ):
        program.set_input(product, 0, dequantize.input(0))
        program.release(dequantize, product)


def _choose_precisions(program: Program, target: Builder) -> None:
    """A product runs in the type that its operands were dequantised from, behind views too."""
    for step in program.steps:
        if step.op == PINNED or (work := target.work_of(step)).kind not in _PRODUCTS:
            continue
        left, right = (integers_behind(program, step.optional(slot)) for slot in (0, 1))
        if left and work.weight_dtype and BITS[work.weight_dtype] == BITS[left.tensor.dtype]:
            work = work._replace(dtype=left.tensor.dtype, weight_dtype=None)
        elif right and BITS[right.tensor.dtype] < BITS[work.dtype]:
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
    narrow = Kind.CONV in target.tf32 or any(
        image.tensor.dtype != "float32" or integers_behind(program, image) for image in images
    )
    asked = target.layout == "channels_last"
    channels_last = asked or (narrow and target.capabilities)
    return Style(channels_last, asked or (channels_last and len(images) == 1), engine=True)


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


def _vectorise_pools(program: Program) -> None:
    for step in program.steps:
        if (work := work_of(step)).kind is Kind.POOL and Trait.CHANNELS_LAST in work.traits:
            step.work = work.with_traits(Trait.VECTORISED)


def _pack_filters(program: Program) -> None:
    """The builder pads and transforms them ahead. A lone convolution is the library's bare kernel."""
    convolutions = [step for step in program.steps if work_of(step).conv and work_of(step).weight_bytes]
    for step in convolutions if len(convolutions) > 1 else ():
        step.work = work_of(step).with_traits(Trait.PREPACKED)


def _merge_convolutions(program: Program) -> None:
    """Those that read one image alone, with one window and epilogue, run as one with all their filters."""
    families: dict[Hashable, list[Step]] = {}
    for step in program.steps:
        work, images = work_of(step), [v for v in step.inputs if v and not v.tensor.constant]
        if work.conv and work.conv.groups == len(images) == len(step.outputs) == 1 and step.op != PINNED:
            window, result = work.conv._replace(out_channels=0), step.output.tensor.dtype
            families.setdefault((*images, window, step.label, work.dtype, result, step.repeats), []).append(
                step
            )
    for steps in (steps for steps in families.values() if len(steps) > 1):
        operands, results = operands_of(steps), [step.output for step in steps]
        works = list(map(work_of, steps))
        work = fuse(works, [v.tensor for v in operands], [v.tensor for v in results])
        filters = sum(each.conv.out_channels for each in works if each.conv)
        assert work.conv
        merged = program.fuse(steps, steps[0].op, operands, steps[0].attrs, outputs=results)
        merged.label, merged.position = steps[0].label, steps[0].position
        merged.work = work._replace(
            conv=work.conv._replace(out_channels=filters),
            gemms=(work.gemms[0]._replace(n=filters),),
            elements=sum(each.elements for each in works),
        )


def _joins(group: Group, step: Step) -> bool:
    """Fused attention quantises its result as it stores it."""
    if work_of(group.main).kind is Kind.ATTENTION:
        return step.op == QUANTIZE
    return joins_epilogue(group, step)


def _missing_kernel(node: Node, work: Work, device: Device) -> Caveat | None:
    if cause := needs_cuda("Current TensorRT", device, _FIRST_CAPABILITY):
        return cause
    if _is_unsupported(node.qualified_op):
        return cannot_run(
            f"TensorRT cannot build {node.op}", "export it in standard or Q/DQ form, or another runtime="
        )
    if work.gemms and any(operand and operand.dtype == "uint8" for operand in node.inputs[:2]):
        return cannot_run("TensorRT multiplies only signed bytes", "quantise symmetrically, to int8")
    return None


def _notes(device: Device) -> tuple[str, ...]:
    if device.kind == "gpu" and device.compute_capability and not device.cuda_capability:
        return (f"TensorRT does not run on {device.name}: this prices an engine with the same fusions.",)
    return gpu_only_notes("tensorrt", device)


TENSORRT = Runtime(
    "tensorrt",
    _lower,
    capabilities=lambda device: device.has_tensor_cores,
    load=fold_and_quantise_weights,
    tf32=EVERY_KIND,
    host=Host(issue_share=1.0, prepared=True),
    # An engine plans its activations' addresses ahead, which leaves few gaps.
    allocator=Allocator(slack=0.05),
    evidence={"gpu": Evidence.MODELS},
    missing_kernel=_missing_kernel,
    notes=_notes,
)
