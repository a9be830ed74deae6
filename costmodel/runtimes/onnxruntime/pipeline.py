"""The runtime, with its passes in the order in which onnxruntime applies them.

Each family's file ends with its own lists, so a new fusion joins one of those.
"""

from costmodel.hardware.spec import Device
from costmodel.ir.node import op_names
from costmodel.ir.program import Program, in_turn
from costmodel.passes.folding import fold_and_quantise_weights
from costmodel.runtimes.onnxruntime import (
    activation_fusions,
    attention_fusions,
    conv_fusions,
    dynamic_quantization,
    eliminations,
    loading,
    matmul_fusions,
    norm_fusions,
    qdq_groups,
    qdq_pairs,
)
from costmodel.runtimes.onnxruntime.duplicates import merge_duplicates
from costmodel.runtimes.onnxruntime.float16 import widen_float16
from costmodel.runtimes.onnxruntime.functions import expand_functions
from costmodel.runtimes.onnxruntime.implementations import choose_implementations
from costmodel.runtimes.onnxruntime.nchwc import pad_stored_reorder, use_blocked_layout
from costmodel.runtimes.onnxruntime.nhwc import use_channels_last
from costmodel.runtimes.onnxruntime.providers import Provider, missing_kernel, provider_of
from costmodel.runtimes.onnxruntime.splits import fuse_space_to_depth, merge_into_splits
from costmodel.runtimes.onnxruntime.transposes import push_transposes
from costmodel.runtimes.runtime import EVERY_KIND, Allocator, Runtime, Target
from costmodel.timing.model import Evidence, Host

#: The activations, whose kernels are registered with MayInplace.
_MAY_OVERWRITE = op_names(
    """Celu Clip Elu Gelu HardSigmoid LeakyRelu QuickGelu Relu Selu Shrink Sigmoid Softplus Softsign Tanh
    ThresholdedRelu"""
)

_load = in_turn(loading.ON_LOADING, pad_stored_reorder, qdq_pairs.ON_LOADING)
_optimise_basic = in_turn(
    eliminations.BASIC,
    merge_duplicates,
    fuse_space_to_depth,
    conv_fusions.BASIC,
    matmul_fusions.BASIC,
    eliminations.merge_reshapes,
    activation_fusions.BASIC,
    norm_fusions.BASIC,
)
_optimise_extended = in_turn(
    dynamic_quantization.pack_weights,
    activation_fusions.fuse_gelu,
    norm_fusions.EXTENDED,
    attention_fusions.EXTENDED,
    merge_into_splits,
    matmul_fusions.fuse_matmul_transposes,
    activation_fusions.fuse_bias_gelu,
    matmul_fusions.fuse_bias,
    norm_fusions.RESIDUALS,
    activation_fusions.EXTENDED,
    matmul_fusions.EXTENDED,
    qdq_pairs.drop_round_trip,
)


def _lower(program: Program, target: Target[Provider]) -> None:
    provider = target.capabilities
    loading.pin_senseless(program, target)
    _load(program)
    _optimise_basic(program)
    qdq_pairs.BASIC(program)
    edits = program.edits
    push_transposes(program)
    if program.edits != edits:
        _optimise_basic(program)
    expand_functions(program, provider)
    if provider.cuda:
        _optimise_for_cuda(program, provider, target.layout)
    else:
        _optimise_for_cpu(program, provider)
    choose_implementations(program, target)


def _optimise_for_cpu(program: Program, provider: Provider) -> None:
    widen_float16(program, provider)
    push_transposes(program)
    dynamic_quantization.WHAT_IFS(program)
    qdq_groups.fuse_groups(program, provider.x86)
    dynamic_quantization.EXTENDED(program)
    conv_fusions.fuse_conv_activation(program)
    matmul_fusions.fuse_gemm_activation(program)
    _optimise_extended(program)
    matmul_fusions.ON_CPU(program)
    use_blocked_layout(program, provider.block)
    use_channels_last(program, provider)
    conv_fusions.fuse_conv_residual(program)


def _optimise_for_cuda(program: Program, provider: Provider, layout: str | None) -> None:
    """No activation or residual joins a Conv here: those fusions are registered for other providers only."""
    if layout == "channels_last":
        use_channels_last(program, provider)
    _optimise_extended(program)
    activation_fusions.fuse_bias_softmax(program)
    conv_fusions.add_bias_apart(program)


def _notes(device: Device) -> tuple[str, ...]:
    provider = provider_of(device)
    is_validated = provider.x86 or provider.cuda
    return () if is_validated else ("onnxruntime's choice of kernels is validated on x86-64, not on Arm.",)


ONNXRUNTIME = Runtime(
    "onnxruntime",
    _lower,
    capabilities=provider_of,
    load=fold_and_quantise_weights,
    # The CUDA provider's use_tf32 is on.
    tf32=EVERY_KIND,
    host=Host(issue_share=1.0),
    # The arena doubles each time it grows, so it may hold as much again as the activations need.
    allocator=Allocator(slack=1.0, overwriting=_MAY_OVERWRITE),
    names_cpu_kernels=True,
    evidence={"cpu": Evidence.MODELS, "gpu": Evidence.MODELS},
    missing_kernel=missing_kernel,
    notes=_notes,
)
