"""Work counts, worked by hand or taken from outside."""

import pytest

from costmodel.common.caveats import Reason
from costmodel.ir.work import Attention, Conv, Gemm, Kind
from costmodel.ops.registry import work_of
from tests.ops.nodes import data, known, node, weight, work

SAME = {"auto_pad": "SAME_UPPER"}
POOL = {"kernel_shape": (3, 3), "strides": (2, 2), **SAME}


@pytest.mark.parametrize(
    ("op", "operands", "attrs", "compute_ns", "memory_ns"),
    [
        ("Conv", [data(16, 48, 19, 19), weight(256, 48, 5, 5)], SAME, 354_877_440, 825_242),
        ("Conv", [data(16, 48, 19, 19), weight(144, 1, 5, 5)], {"group": 48, **SAME}, 4_158_720, None),
        ("Add", [data(1, 1, 10, 1000), weight(1000)], {}, 1_000, 8_400),
        ("MaxPool", [data(10, 384, 20, 20)], POOL, 307_200, 768_000),
        ("AveragePool", [data(10, 384, 20, 20)], POOL, 345_600, 768_000),
        ("BatchNormalization", [data(10, 96, 20, 20), *[weight(96)] * 4], {}, 76_800, 307_354),
    ],
)
def test_grapplers_values_at_10_gops_and_10_gb_s(op, operands, attrs, compute_ns, memory_ns):
    counted = work(op, *operands, **attrs)
    assert counted.flops == 10 * compute_ns
    assert memory_ns in (None, -(-counted.bytes // 10))


@pytest.mark.parametrize(
    ("left", "right", "gemm"),
    [
        ((4, 8), (8, 16), Gemm(4, 16, 8)),
        ((2, 3, 4, 8), (8, 16), Gemm(24, 16, 8)),
        ((2, 3, 4, 8), (1, 1, 8, 16), Gemm(24, 16, 8)),
        ((2, 1, 4, 8), (5, 8, 16), Gemm(4, 16, 8, batch=10)),
        ((4, 8), (8,), Gemm(4, 1, 8)),
        ((8,), (3, 8, 16), Gemm(1, 16, 8, batch=3)),
        ((8,), (8,), Gemm(1, 1, 8)),
        ((0, 8), (8, 16), Gemm(0, 16, 8)),
    ],
)
def test_matmul_of_every_rank(left, right, gemm):
    assert work("MatMul", data(*left), data(*right)).gemms == (gemm,)


def test_gemm_follows_its_transposes_and_counts_its_bias_apart():
    counted = work("Gemm", data(8, 4), weight(16, 8), weight(16), transA=1, transB=1)
    assert (counted.gemms, counted.simple_ops) == ((Gemm(4, 16, 8),), 64)
    assert counted.traits == {"bias", "transposed_a", "transposed_b"}
    assert counted.weight_bytes == 4 * (128 + 16)


def test_counts_stay_exact_past_64_bits():
    side = 2**31 + 1
    assert work("MatMul", data(side, side), data(side, side)).macs == side**3


@pytest.mark.parametrize(
    ("equation", "shapes", "macs"),
    [
        ("ij,jk->ik", [(3, 4), (4, 5)], 60),
        ("ij, jk", [(3, 4), (4, 5)], 60),
        ("...qd,...kd->...qk", [(2, 3, 4, 8), (2, 3, 5, 8)], 960),
        ("...qd,...kd->...qk", [(2, 3, 4, 8), (2, 1, 5, 8)], 960),
        ("i,j->ij", [(3,), (4,)], 12),
        ("ij,jk,kl->il", [(3, 4), (4, 5), (5, 6)], 60 + 90),
        ("ij,ij->ij", [(3, 4), (3, 4)], 0),
        ("ij->ji", [(3, 4)], 0),
    ],
)
def test_einsum(equation, shapes, macs):
    assert work("Einsum", *(data(*shape) for shape in shapes), equation=equation).macs == macs


def test_a_grouped_convolution_is_a_batch_of_implicit_gemms():
    counted = work("Conv", data(2, 8, 10, 10), weight(12, 2, 3, 3), weight(12), group=4, strides=(2, 2))
    assert counted.conv == Conv(2, 8, 12, 4, (10, 10), (4, 4), (3, 3), (2, 2), (1, 1))
    assert counted.gemms == (Gemm(32, 3, 18, batch=4),)
    assert counted.simple_ops == 2 * 12 * 16


def test_a_transposed_convolution_follows_its_input():
    counted = work("ConvTranspose", data(1, 4, 5, 5), weight(4, 8, 4, 4), strides=(2, 2))
    assert counted.macs == 25 * 4 * 8 * 16


@pytest.mark.parametrize(("op", "gates"), [("RNN", 1), ("GRU", 3), ("LSTM", 4)])
@pytest.mark.parametrize(("layout", "shape"), [(0, (7, 3, 10)), (1, (3, 7, 10))])
def test_recurrences_repeat_only_the_state_product(op, gates, layout, shape):
    weights = weight(2, gates * 20, 10), weight(2, gates * 20, 20)
    counted = work(op, data(*shape), *weights, hidden_size=20, direction="bidirectional", layout=layout)
    assert counted.gemms == (Gemm(21, gates * 20, 10, 2), Gemm(3, gates * 20, 20, 2, steps=7))


def test_attention_counts_the_cached_past():
    query, key, past = data(2, 8, 3, 16), data(2, 2, 3, 16), data(2, 2, 10, 16)
    counted = work("Attention", query, key, key, None, past, past, outputs=3, is_causal=1)
    assert counted.attention == Attention(2, 8, 2, 3, 13, 16, 16, causal=True)
    assert counted.macs == 2 * (2 * 8 * 3 * 13 * 16)


def group_query(cached, total, **attrs):
    past = data(1, 2, cached, 16)
    operands = data(1, 1, 192), None, None, past, past, data(1, dtype="int32"), known(total, "int32")
    return work(
        "com.microsoft.GroupQueryAttention", *operands, outputs=3, num_heads=8, kv_num_heads=2, **attrs
    )


def test_a_growing_cache_is_copied_and_a_preallocated_one_is_not():
    token = 2 * 16 * 4
    grown, shared = group_query(100, 101), group_query(4096, 101)
    assert grown.macs == shared.macs == 2 * 8 * 101 * 16
    assert (grown.reads[3], grown.writes[1]) == (100 * token, 101 * token)
    assert (shared.reads[3], shared.writes[1]) == (100 * token, token)


def test_a_sliding_window_bounds_the_keys():
    assert group_query(4096, 1000, local_window_size=64).attention.kv_len == 64


def test_a_prompt_much_longer_than_the_window_is_marked():
    def prefill(tokens):
        x = data(1, 2, tokens, 8)
        return work("Attention", x, x, x, is_causal=1, left_window_size=63)

    assert (prefill(128).caveats, prefill(129).caveats[0].reason) == ((), Reason.APPROXIMATE_WORK)


def test_a_preallocated_cache_is_full_and_marked_until_its_length_is_known():
    def step(filled):
        new, past = data(1, 1, 32), data(1, 4, 100, 8)
        operands = new, new, new, None, None, None, past, past, filled
        return work("com.microsoft.MultiHeadAttention", *operands, outputs=3, num_heads=4)

    told, untold = step(known([9], "int32")), step(data(1, dtype="int32"))
    assert (told.attention.kv_len, told.reads[6], told.writes[1], told.caveats) == (10, 9 * 128, 128, ())
    assert untold.attention.kv_len == 100
    assert "values=" in untold.caveats[0].fix


def test_packed_attention_projects_only_the_real_tokens():
    offsets = data(2, 8, dtype="int32"), data(3, dtype="int32")
    full, ragged = (
        work("com.microsoft.PackedAttention", data(n, 32), weight(32, 96), weight(96), *offsets, num_heads=4)
        for n in (16, 10)
    )
    assert (full.macs, full.caveats) == (16 * 32 * 96 + 2 * (2 * 8 * 8 * 32), ())
    assert (full.macs - ragged.macs, len(ragged.caveats)) == (6 * 32 * 96, 1)


@pytest.mark.parametrize(
    ("op", "operands", "attrs", "shape"),
    [
        ("RemovePadding", [data(2, 8, 4), known([3, 8], "int32")], {}, (11, 4)),
        ("RestorePadding", [data(11, 4), data(2, 8, dtype="int32")], {}, (2, 8, 4)),
        ("RelativePositionBias", [weight(32, 6), known(5), known(7)], {}, (1, 6, 5, 7)),
        ("QLinearReduceMean", [data(2, 3, 4, dtype="uint8")], {"axes": (-2,), "keepdims": 0}, (2, 4)),
        (
            "PackedMultiHeadAttention",
            [data(16, 4, 3, 8), *[None] * 3, data(2, 8)],
            {"num_heads": 4},
            (16, 32),
        ),
    ],
)
def test_shapes_of_operators_that_onnxruntime_cannot_run_on_a_cpu(op, operands, attrs, shape):
    built = node(f"com.microsoft.{op}", *operands, **attrs)
    assert (built.output_shapes, work_of(built).caveats) == ((shape,), ())


def test_a_blocked_convolution_takes_channels_padded_for_avx512():
    counted = work("com.microsoft.nchwc.Conv", data(1, 24, 4, 4), weight(16, 32, 1, 1))
    assert counted.macs == 16 * 16 * 32


def test_packed_weights_have_their_true_size():
    packed, scales = weight(64, 4, 16, dtype="uint8"), weight(64, 4)
    counted = work("com.microsoft.MatMulNBits", data(2, 3, 128), packed, scales, K=128, N=64, block_size=32)
    assert (counted.gemms, counted.weight_dtype) == ((Gemm(6, 64, 128),), "int4")
    assert counted.weight_bytes == 128 * 64 // 2 + 64 * 4 * 4


def test_integer_products_run_in_int8():
    counted = work("MatMulInteger", data(4, 8, dtype="uint8"), weight(8, 16, dtype="int8"))
    assert (counted.dtype, counted.weight_dtype, counted.macs) == ("int8", None, 512)


def test_experts_do_exact_macs_and_one_token_reads_only_its_own():
    experts = weight(8, 32, 16), None, weight(8, 16, 32)
    one, many = (work("com.microsoft.MoE", data(n, 16), data(n, 8), *experts, k=2) for n in (1, 11))
    assert (one.macs, many.macs) == (2 * 1024, 22 * 1024)
    assert (one.weight_bytes, many.weight_bytes) == (2 * 4096, 8 * 4096)
    assert (one.caveats, many.caveats[0].reason) == ((), Reason.APPROXIMATE_WORK)


@pytest.mark.parametrize(
    ("op", "more", "attrs"),
    [("Reshape", [known([-1])], {}), ("Flatten", [], {}), ("Dropout", [], {}), ("Cast", [], {"to": 1})],
)
def test_views_cost_nothing(op, more, attrs):
    counted = work(op, data(4, 5, 6), *more, **attrs)
    assert (counted.kind, counted.bytes, counted.flops) == (Kind.VIEW, 0, 0)


def test_gather_and_slice_read_what_they_output():
    gathered = work("Gather", weight(30_000, 64), data(2, 5, dtype="int64"))
    assert (gathered.reads, gathered.writes, gathered.row) == ((2560, 80), (2560,), 64)
    cut = work("Slice", data(4, 100, 8), known([0]), known([10]), known([1]))
    assert (cut.bytes, cut.row) == (2 * 1280, 80)


@pytest.mark.parametrize(
    ("other", "row", "traits"),
    [
        ((2, 8, 5, 5), 0, set()),
        ((), 0, {"scalar"}),
        ((8, 1, 1), 25, {"broadcast"}),
        ((5,), 5, {"broadcast"}),
        ((1, 8, 5, 5), 200, {"broadcast"}),
    ],
)
def test_broadcast_runs(other, row, traits):
    counted = work("Mul", data(2, 8, 5, 5), data(*other))
    assert (counted.row, counted.traits) == (row, traits)


@pytest.mark.parametrize(("perm", "row"), [((0, 2, 1, 3), 16), ((0, 1, 3, 2), 1), ((1, 0, 2, 3), 512)])
def test_transpose_runs(perm, row):
    assert work("Transpose", data(1, 4, 8, 16), perm=perm).row == row


def test_old_opsets_keep_their_meaning():
    x = data(2, 3, 4)
    assert (work("Softmax", x, opset=11).row, work("Softmax", x, opset=13).row) == (12, 4)
    assert work("ReduceMean", x, axes=(1,), opset=11) == work("ReduceMean", x, axes=(-2,), opset=11)
    assert "strided" in work("ReduceMean", x, axes=(1,), opset=11).traits
    assert work("Slice", x, starts=(0,), ends=(1,), axes=(0,), opset=9).bytes == 96
    assert work("Upsample", data(1, 1, 2, 2), scales=(1.0, 1.0, 2.0, 2.0), opset=7).writes == (64,)


@pytest.mark.parametrize(
    "op", ["Relu", "Softmax", "ReduceSum", "Transpose", "GlobalAveragePool", "LpNormalization"]
)
def test_empty_tensors_need_no_arithmetic(op):
    assert work(op, data(0, 3, 4, 4)).flops == 0


@pytest.mark.parametrize(
    ("op", "operands", "attrs", "message"),
    [
        ("Conv", [data(1, 32, 32, 3), weight(8, 3, 3, 3)], {}, r"channels-last.*\[1, 3, 32, 32\]"),
        ("Conv", [data(1, 4, 8, 8), weight(8, 3, 3, 3)], {}, "4 channels"),
        ("Conv", [data(1, 3, 8, 8), weight(8, 3, 3, 3), weight(4)], {}, "bias"),
        ("com.microsoft.FusedGemm", [data(4, 8), weight(8, 16), weight(5)], {}, "bias"),
        ("Reshape", [data(2, 6), known([1, 6])], {}, "elements|incompatible"),
        ("BatchNormalization", [data(1, 4, 2, 2), *[weight(3)] * 4], {}, "3"),
        ("LayerNormalization", [data(2, 8), weight(4)], {}, "scale"),
        ("LSTM", [data(5, 1, 9), weight(1, 16, 8), weight(1, 16, 4)], {"hidden_size": 4}, "9 input features"),
        ("Einsum", [data(3, 4), data(5, 6)], {"equation": "ij,jk->ik"}, "4|5"),
    ],
)
def test_contradictions_are_refused(op, operands, attrs, message):
    with pytest.raises(ValueError, match=message):
        work(op, *operands, **attrs)


def test_sequences_that_grow_from_one_keep_their_own_members():
    def appended(held, size):
        return node("SequenceInsert", held, data(size)).outputs[0]

    start = appended(node("SequenceEmpty").outputs[0], 1)
    left, right = appended(appended(start, 2), 3), appended(start, 4)
    assert [[member.size for member in held.items] for held in (start, left, right)] == [
        [1],
        [1, 2, 3],
        [1, 4],
    ]
    assert (left.bytes, node("SequenceAt", right, known(-1)).output_shapes) == (24, ((4,),))
