"""The passes, in the order in which onnxruntime applies them."""

from collections.abc import Sequence

from costmodel.runtimes.kernel import Kernel, Region, Target
from costmodel.runtimes.onnxruntime import (
    activation_fusions,
    attention_fusions,
    conv_fusions,
    dynamic_quantization,
    eliminations,
    importing,
    matmul_fusions,
    norm_fusions,
    qdq_groups,
    qdq_pairs,
)
from costmodel.runtimes.onnxruntime.duplicates import merge_duplicates
from costmodel.runtimes.onnxruntime.float16 import widen_float16
from costmodel.runtimes.onnxruntime.functions import expand_functions
from costmodel.runtimes.onnxruntime.kernels import kernels_of
from costmodel.runtimes.onnxruntime.nchwc import pad_stored_reorder, use_blocked_layout
from costmodel.runtimes.onnxruntime.nhwc import use_channels_last
from costmodel.runtimes.onnxruntime.op_graph import OpGraph, Pass
from costmodel.runtimes.onnxruntime.splits import fuse_space_to_depth, merge_into_splits
from costmodel.runtimes.onnxruntime.transposes import push_transposes

_LOADING: tuple[Pass, ...] = (
    importing.fold_weight_cast,
    pad_stored_reorder,
    importing.fold_rearranged_weights,
    qdq_pairs.drop_unread,
    qdq_pairs.copy_for_each_reader,
)
_BASIC: tuple[Pass, ...] = (
    eliminations.drop_identity,
    eliminations.drop_dropout,
    eliminations.drop_unchanged_type,
    eliminations.drop_whole_slice,
    eliminations.drop_neutral_arithmetic,
    eliminations.fuse_reciprocal,
    eliminations.drop_relu_before_clip,
    eliminations.drop_not_before_where,
    merge_duplicates,
    fuse_space_to_depth,
    conv_fusions.fold_padding,
    conv_fusions.fold_into_weights,
    matmul_fusions.fold_batch_norm,
    matmul_fusions.fuse_gemm_sum,
    matmul_fusions.fuse_bias_outside_attention,
    matmul_fusions.fuse_gemm_transpose,
    eliminations.merge_reshapes,
    activation_fusions.fuse_standard_gelu,
    norm_fusions.fuse_standard_layer_norm,
)
_QUANTIZATION_PAIRS: tuple[Pass, ...] = (
    qdq_pairs.copy_for_each_reader,
    qdq_pairs.drop_double_pair,
    qdq_pairs.propagate_forwards,
    qdq_pairs.propagate_backwards,
    qdq_pairs.quantize_weights,
    qdq_pairs.copy_for_each_reader,
)
#: For the CPU provider only.
_INTEGER_KERNELS: tuple[Pass, ...] = (
    dynamic_quantization.quantize_conv,
    dynamic_quantization.quantize_product,
    qdq_pairs.drop_redundant_clamp,
    qdq_pairs.make_pair_unsigned,
    qdq_groups.move_integers,
    qdq_groups.fuse_quantized_op,
    qdq_groups.fuse_quantized_concat,
    qdq_groups.fuse_quantized_conv,
    qdq_groups.fuse_quantized_matmul,
    qdq_groups.fuse_quantized_gemm,
    dynamic_quantization.fuse_rescaling,
    dynamic_quantization.fuse_quantizer,
)
_EXTENDED: tuple[Pass, ...] = (
    dynamic_quantization.pack_weights,
    activation_fusions.fuse_gelu,
    norm_fusions.fuse_layer_norm,
    norm_fusions.fuse_rms_norm,
    attention_fusions.fuse_attention,
    attention_fusions.fuse_embeddings,
    merge_into_splits,
    matmul_fusions.fuse_matmul_transposes,
    activation_fusions.fuse_bias_gelu,
    matmul_fusions.fuse_bias,
    norm_fusions.fuse_skip,
    norm_fusions.fuse_skip_bias,
    activation_fusions.fuse_tanh_gelu,
    activation_fusions.fuse_bias_gelu,
    activation_fusions.fuse_quick_gelu,
    matmul_fusions.fuse_scale,
    matmul_fusions.fuse_matmul_transposes,
    qdq_pairs.drop_round_trip,
)
_CPU: tuple[Pass, ...] = (
    widen_float16,
    push_transposes,
    *_INTEGER_KERNELS,
    conv_fusions.fuse_conv_activation,
    matmul_fusions.fuse_gemm_activation,
    *_EXTENDED,
    matmul_fusions.fuse_gemm_activation,
    matmul_fusions.fuse_nbits_bias,
    use_blocked_layout,
    use_channels_last,
    conv_fusions.fuse_conv_residual,
)
#: No activation or residual joins a Conv here: those fusions are registered for other providers only.
_CUDA: tuple[Pass, ...] = (*_EXTENDED, activation_fusions.fuse_bias_softmax, conv_fusions.add_bias_apart)


def _apply(passes: Sequence[Pass], graph: OpGraph) -> None:
    for one in passes:
        one(graph)


def lower(region: Region, target: Target) -> list[Kernel]:
    graph = importing.op_graph_of(region, target)
    _apply((*_LOADING, *_BASIC, *_QUANTIZATION_PAIRS), graph)
    edits = graph.edits
    push_transposes(graph)
    if graph.edits != edits:
        _apply(_BASIC, graph)
    expand_functions(graph)
    if graph.provider.cuda and target.layout == "channels_last":
        use_channels_last(graph)
    _apply(_CUDA if graph.provider.cuda else _CPU, graph)
    return kernels_of(graph, target)
