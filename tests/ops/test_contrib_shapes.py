"""Each contrib shape rule beside what onnxruntime really outputs."""

import numpy as np
import pytest

from costmodel.ops.registry import work_of
from tests.ops.nodes import holding, node, really_run

pytest.importorskip("onnxruntime")


def f(*shape):
    return np.ones(shape, "float32")


def u8(*shape):
    return np.ones(shape, "uint8")


def i8(*shape):
    return np.ones(shape, "int8")


def i32(*shape, fill=1):
    return np.full(shape, fill, "int32")


Q = [f(), u8()]
HEADS = {"num_heads": 4}
GROUPED = {"num_heads": 4, "kv_num_heads": 2}
WINDOW = {"kernel_shape": (3, 3), "strides": (2, 2)}
SECTIONS = {"mrope_section": (2, 2, 2)}
LINEAR = {"q_num_heads": 4, "kv_num_heads": 2, "update_rule": "linear"}
PAST = f(2, 4, 6, 8)


def grouped_cache(places, total):
    return [f(1, 2, places, 16), f(1, 2, places, 16), i32(1, fill=total - 1), i32(fill=total)]


#: Operator, operands, number of outputs, attributes.
CASES = [
    ("Attention", [f(2, 5, 32), f(32, 96), f(96)], 1, HEADS),
    ("Attention", [f(2, 5, 32), f(32, 80), f(80)], 1, {**HEADS, "qkv_hidden_sizes": (32, 32, 16)}),
    ("Attention", [f(2, 5, 32), f(32, 96), f(96), None, f(2, 2, 4, 6, 8)], 2, HEADS),
    ("QAttention", [u8(2, 5, 32), i8(32, 96), f(96), f(), f(), None, u8(), i8(), f(2, 2, 4, 6, 8)], 2, HEADS),
    ("MultiHeadAttention", [f(2, 5, 32), f(2, 7, 32), f(2, 7, 16)], 1, HEADS),
    ("MultiHeadAttention", [f(2, 5, 32), PAST, PAST], 1, HEADS),
    ("MultiHeadAttention", [*[f(2, 1, 32)] * 3, None, None, None, PAST, PAST], 3, HEADS),
    ("GroupQueryAttention", [f(1, 1, 64), f(1, 1, 32), f(1, 1, 32), *grouped_cache(6, 7)], 3, GROUPED),
    ("GroupQueryAttention", [f(1, 1, 128), None, None, *grouped_cache(20, 7)], 3, GROUPED),
    ("GroupQueryAttention", [f(1, 5, 128), None, None, *grouped_cache(0, 5)], 3, GROUPED),
    ("RotaryEmbedding", [f(2, 5, 32), np.zeros((2, 5), "int64"), f(9, 4), f(9, 4)], 1, {}),
    ("SkipLayerNormalization", [f(2, 5, 8), f(2, 5, 8), f(8), f(8), f(8)], 1, {}),
    ("SkipSimplifiedLayerNormalization", [f(2, 5, 8), f(1, 5, 8), f(8)], 1, {}),
    (".SimplifiedLayerNormalization", [f(2, 5, 8), f(8)], 2, {}),
    (
        "EmbedLayerNormalization",
        [i32(2, 5), i32(2, 5), f(9, 8), f(7, 8), f(2, 8), f(8), f(8), i32(2, 5)],
        3,
        {},
    ),
    ("DecoderMaskedMultiHeadAttention", [f(2, 1, 32), PAST, PAST], 1, HEADS),
    (
        "DecoderMaskedMultiHeadAttention",
        [*[f(2, 1, 32)] * 3, None, None, PAST, PAST, i32(1, fill=3)],
        3,
        {**HEADS, "past_present_share_buffer": 1},
    ),
    ("MRotaryEmbedding", [f(2, 4, 5, 12), np.zeros((3, 2, 5), "int64"), f(9, 6), f(9, 6)], 1, SECTIONS),
    ("LinearAttention", [f(2, 5, 32), f(2, 5, 16), f(2, 5, 12)], 2, LINEAR),
    ("CausalConvWithState", [f(2, 6, 9), f(6, 1, 4)], 2, {"dilation": 2}),
    ("CausalConvWithState", [f(2, 9, 6), f(6, 1, 4), f(6)], 2, {"channels_last": 1}),
    ("GatedRMSNorm", [f(2, 16), f(8), f(2, 16)], 1, {}),
    (".ImageScaler", [f(1, 3, 4, 4)], 1, {"scale": 0.5, "bias": (0.0, 0.0, 0.0)}),
    (".Crop", [f(1, 3, 9, 10)], 1, {"border": (1, 2, 3, 4)}),
    (".Crop", [f(1, 3, 9, 10)], 1, {"border": (1, 2, 0, 0), "scale": (5, 3)}),
    ("Gelu", [f(2, 8)], 1, {}),
    ("BiasGelu", [f(2, 8), f(8)], 1, {}),
    ("FastGelu", [f(2, 8), f(8)], 1, {}),
    ("QuickGelu", [f(2, 8)], 1, {}),
    ("FusedConv", [f(2, 4, 9, 10), f(6, 2, 3, 3), f(6)], 1, {**WINDOW, "group": 2, "activation": "Relu"}),
    ("FusedConv", [f(2, 4, 9, 10), f(6, 4, 3, 3)], 1, {**WINDOW, "auto_pad": "SAME_UPPER"}),
    ("FusedConv", [f(2, 4, 20), f(6, 4, 3)], 1, {"dilations": (3,), "pads": (1, 2)}),
    ("FusedGemm", [f(8, 3), f(5, 8), f(5)], 1, {"transA": 1, "transB": 1, "activation": "Relu"}),
    ("FusedMatMul", [f(2, 1, 3, 8), f(4, 5, 8)], 1, {"transB": 1, "alpha": 0.5}),
    ("FusedMatMul", [f(3, 2, 4, 8), f(2, 4, 8, 5)], 1, {"transBatchA": 1}),
    ("MatMulNBits", [f(2, 3, 64), u8(5, 2, 16), f(5, 2)], 1, {"K": 64, "N": 5, "bits": 4, "block_size": 32}),
    ("MatMulBnb4", [f(3, 64), u8(160), f(10)], 1, {"K": 64, "N": 5, "block_size": 32, "quant_type": 1}),
    ("GatherBlockQuantized", [u8(9, 32), i32(2, 3), f(9, 2)], 1, {"bits": 4, "block_size": 32}),
    ("GatherBlockQuantized", [u8(9, 64), i32(3), f(9, 2)], 1, {"bits": 8, "block_size": 32}),
    ("DynamicQuantizeMatMul", [f(2, 3, 8), i8(8, 5), f(), i8(), f(5)], 1, {}),
    ("MatMulIntegerToFloat", [u8(2, 3, 8), i8(8, 5), f(), f()], 1, {}),
    ("MatMulInteger16", [np.ones((3, 8), "int16"), np.ones((8, 5), "int16")], 1, {}),
    ("QGemm", [u8(3, 8), *Q, u8(5, 8), *Q, i32(5), *Q], 1, {"transB": 1}),
    ("QGemm", [u8(3, 8), *Q, u8(8, 5), *Q], 1, {}),
    ("QLinearAdd", [u8(2, 1, 8), *Q, u8(3, 1), *Q, *Q], 1, {}),
    ("QLinearMul", [u8(8), *Q, u8(3, 8), *Q, *Q], 1, {}),
    ("QLinearSigmoid", [u8(3, 8), *Q, *Q], 1, {}),
    ("QLinearLeakyRelu", [u8(3, 8), *Q, *Q], 1, {}),
    ("QLinearSoftmax", [u8(3, 8), *Q, *Q], 1, {"opset": 13}),
    ("QLinearWhere", [np.ones((3, 1), "bool"), u8(8), *Q, u8(1, 8), *Q, *Q], 1, {}),
    ("QLinearConcat", [*Q, u8(2, 3), *Q, u8(2, 5), *Q], 1, {"axis": -1}),
    ("QLinearConv", [u8(1, 9, 10, 4), *Q, u8(6, 4, 3, 3), *Q, *Q], 1, {**WINDOW, "channels_last": 1}),
    ("QLinearAveragePool", [u8(1, 4, 9, 10), *Q, *Q], 1, {**WINDOW, "ceil_mode": 1}),
    ("QLinearGlobalAveragePool", [u8(1, 9, 10, 4), *Q, *Q], 1, {"channels_last": 1}),
    ("NhwcMaxPool", [u8(1, 9, 10, 4)], 1, {**WINDOW, "pads": (1, 1, 1, 1)}),
    ("QuantizeLinear", [f(3, 8), f(), i8()], 1, {}),
    ("DequantizeLinear", [u8(3, 8), *Q], 1, {}),
    (
        "DynamicQuantizeLSTM",
        [f(5, 2, 3), i8(1, 3, 16), i8(1, 4, 16), *[None] * 5, f(1), i8(1), f(1), i8(1)],
        3,
        {"hidden_size": 4},
    ),
    ("GatedAdd", [f(2, 3, 8), f(2, 3, 8), f(2, 3, 1)], 1, {}),
    ("LinearAttentionGate", [f(2, 3, 4), f(4), f(4), f(2, 3, 4)], 2, {}),
    ("UnfoldTensor", [f(2, 11, 3)], 1, {"dim": 1, "size": 4, "step": 3}),
    ("UnfoldTensor", [f(2, 11)], 1, {"size": 7}),
    ("GatherND", [f(3, 4, 5), i32(6, 2)], 1, {}),
    ("NGramRepeatBlock", [np.ones((2, 5), "int64"), f(2, 9)], 1, {"ngram_size": 2}),
    ("CropAndResize", [f(2, 3, 9, 9), f(5, 4), i32(5), np.array([4, 6], "int32")], 1, {}),
    ("ConvTransposeWithDynamicPads", [f(1, 4, 5, 6), f(4, 3, 3, 3), np.array([1, 0, 1, 2])], 1, WINDOW),
    (
        "GatedDeltaNet",
        [f(6, 2, 8), f(6, 2, 8), f(6, 4, 16), np.array([0, 2, 6], "int32"), f(6, 4), f(6, 4)],
        2,
        {},
    ),
    ("GatedDeltaNet", [f(2, 3, 2, 8), f(2, 3, 2, 8), f(2, 3, 4, 16), None, f(2, 3, 4), f(2, 3, 4)], 2, {}),
    ("GatedDeltaNet", [f(6, 96), None, None, None, f(6, 4), f(6, 4), f(2, 4, 16, 8)], 2, {}),
    (
        "VarlenCausalConvWithState",
        [f(6, 4), f(4, 1, 3), np.array([0, 2, 6], "int32"), None, f(2, 4, 2)],
        2,
        {},
    ),
    (
        "MatMulBnb4",
        [f(3, 32), u8(1024), f(64)],
        1,
        {"K": 64, "N": 32, "block_size": 32, "quant_type": 1, "transB": 0},
    ),
    ("CDist", [f(3, 8), f(5, 8)], 1, {}),
    ("GridSample", [f(1, 3, 8, 8), f(1, 4, 5, 2)], 1, {}),
    ("ExpandDims", [f(3, 8), i32(fill=-1)], 1, {}),
]


@pytest.mark.parametrize(("op", "operands", "count", "attrs"), CASES, ids=[case[0] for case in CASES])
def test_shapes_and_types(op, operands, count, attrs):
    domain, op = ("", op[1:]) if op.startswith(".") else ("com.microsoft", op)
    ours = node(f"{domain}.{op}", *holding(operands), outputs=count, **attrs)
    real = really_run(f"{domain}.{op}", operands, count, attrs, 9 if op in ("ImageScaler", "Crop") else 17)
    assert [(t.dtype, t.shape) for t in ours.outputs] == [(a.dtype.name, a.shape) for a in real]
    assert not work_of(ours).caveats
