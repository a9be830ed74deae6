"""Operands and attributes that change the work: used where they are known, and marked where they are not."""

import numpy as np
import pytest

from costmodel.ir.node import Node
from costmodel.ir.work import Attention, Gemm
from costmodel.ops.registry import work_of
from tests.ops.nodes import data, holding, known, node, really_run, weight, work

MS = "com.microsoft."
GROUPED = {"num_heads": 4, "kv_num_heads": 2}


def lengths(*values):
    return known(values, "int32")


def unknown(*shape):
    return data(*shape, dtype="int32")


def fixes(counted):
    return " ".join(caveat.fix for caveat in counted.caveats)


def test_attention_over_a_preallocated_cache_costs_the_keys_in_use():
    def attend(places, *in_use):
        cache = data(2, 4, places, 16)
        return work("Attention", data(2, 4, 1, 16), cache, cache, None, None, None, *in_use, opset=24)

    used, exact = attend(8192, known([100, 156])), attend(128)
    assert (used.attention, used.flops, used.bytes - 16, used.caveats) == (
        exact.attention,
        exact.flops,
        exact.bytes,
        (),
    )
    guessed = attend(8192, data(2, dtype="int64"))
    assert guessed.attention.kv_len == 8192
    assert "nonpad_kv_seqlen" in fixes(guessed)


@pytest.mark.parametrize(
    ("queries", "attrs", "keys", "marked"),
    [
        (1, {"left_window_size": 9}, 1000, False),
        (1, {"right_window_size": 9}, 10, False),
        (1000, {"left_window_size": 9, "right_window_size": 9}, 1000, True),
        (1000, {"left_window_size": 9, "is_causal": 1}, 1000, True),
        (1000, {"left_window_size": 900, "is_causal": 1}, 1000, False),
    ],
)
def test_attention_windows_on_both_sides(queries, attrs, keys, marked):
    counted = work("Attention", data(1, 4, queries, 16), *[data(1, 4, 1000, 16)] * 2, **attrs)
    assert (counted.attention.kv_len, bool(counted.caveats)) == (keys, marked)


def test_group_query_attention_follows_each_sequences_length():
    def attend(seqlens, *rest):
        cache = data(2, 2, 4096, 16)
        operands = data(2, 1, 128), None, None, cache, cache, seqlens, known(4096, "int32"), *rest
        return work(MS + "GroupQueryAttention", *operands, outputs=3, **GROUPED)

    assert attend(lengths(99, 299)).attention.kv_len == 200
    assert not attend(unknown(2)).caveats
    assert "seqlens_k" in fixes(attend(unknown(2), *[None] * 9, unknown(2)))
    normed = attend(unknown(2), *[None] * 7, weight(16), weight(16))
    assert normed.simple_ops - attend(unknown(2)).simple_ops == 4 * 2 * 6 * 16


def test_one_shared_cache_is_read_as_far_as_it_is_filled():
    operands = data(1, 1, 32), weight(32, 96), weight(96), None, data(2, 1, 4, 4096, 8), None, lengths(10)
    counted = work(MS + "Attention", *operands, outputs=2, num_heads=4, past_present_share_buffer=1)
    assert (counted.reads[4], counted.writes[1]) == (10 * 256, 256)


def test_packed_sequences_cost_their_own_lengths():
    def attend(starts):
        return work(
            MS + "PackedMultiHeadAttention", *[data(40, 32)] * 3, None, unknown(2, 30), starts, num_heads=4
        )

    assert (attend(lengths(0, 10, 40)).macs, attend(lengths(0, 10, 40)).caveats) == (2 * 32 * (100 + 900), ())
    assert "cumulative_sequence_length" in fixes(attend(unknown(3)))


def test_a_recurrence_stops_with_its_longest_sequence():
    def recur(given):
        return work("LSTM", data(100, 2, 8), weight(1, 16, 8), weight(1, 16, 4), None, given, hidden_size=4)

    assert [recur(given).gemms[1].steps for given in (None, lengths(7, 3), unknown(2))] == [100, 7, 100]
    assert [fixes(recur(given)) != "" for given in (None, lengths(7, 3), unknown(2))] == [False, False, True]


def test_settings_that_are_data_are_marked():
    assert "training_mode" in fixes(work("Dropout", data(8), None, data(dtype="bool")))
    assert "axis" in fixes(work("CumSum", data(8, 8), data(dtype="int64")))
    operands = data(1, 64), weight(8, 2, 16, dtype="uint8"), weight(8, 2), None, weight(64, dtype="int32")
    assert "g_idx" in work(MS + "MatMulNBits", *operands, K=64, N=8, block_size=32).caveats[0].detail


def test_known_routing_reads_only_the_chosen_experts():
    counted = work_of(
        Node(
            "GroupedMatMul",
            "",
            29,
            {},
            (data(4, 8), weight(10, 8, 16), known([[3], [3], [3], [5]])),
            (data(4, 1, 16),),
        )
    )
    assert (set(counted.gemms), counted.reads[1], counted.caveats) == (
        {Gemm(3, 16, 8), Gemm(1, 16, 8)},
        1024,
        (),
    )


@pytest.mark.parametrize(
    ("bits", "attrs", "dtype"),
    [
        (3, {"expert_weight_bits": 3}, "int4"),
        (8, {"quant_type": "fp8"}, "float8e4m3fn"),
        (4, {"quant_type": "fp4"}, "float4e2m1"),
    ],
)
def test_quantised_experts_have_their_logical_size(bits, attrs, dtype):
    up, down = weight(4, 128, 64 * bits // 8, dtype="uint8"), weight(4, 64, 128 * bits // 8, dtype="uint8")
    counted = work(MS + "QMoE", data(1, 64), data(1, 4), up, None, None, down, **attrs)
    assert (counted.macs, counted.weight_dtype) == (2 * 64 * 128, dtype)


def test_an_activation_of_none_is_none():
    assert work(MS + "GemmFloat8", data(4, 8), weight(8, 4), activation="NONE").simple_ops == 0


def paged(tokens, starts, pasts, **attrs):
    pool = data(1000, 256, 2, 16)
    operands = data(tokens, 64), data(tokens, 32), data(tokens, 32), pool, pool, starts, pasts, unknown(2, 4)
    return work(MS + "PagedAttention", *operands, outputs=3, **GROUPED, **attrs)


def test_paged_attention_touches_its_sequences_not_the_pool():
    counted = paged(2, unknown(3), lengths(99, 299))
    assert (counted.attention, counted.caveats) == (Attention(2, 4, 2, 1, 200, 16, 16, True), ())
    assert (counted.reads[3:5], counted.writes) == ((398 * 128,) * 2, (512, 256, 256))
    assert paged(2, unknown(3), lengths(99, 299), local_window_size=50).attention.kv_len == 50
    assert paged(40, lengths(0, 10, 40), lengths(0, 0)).macs == 2 * 64 * (100 + 900)


def test_paged_attention_without_lengths_fills_its_table_and_is_marked():
    counted = paged(40, unknown(3), unknown(2))
    assert counted.attention.kv_len == 1024
    assert "past_seqlens" in fixes(counted)
    assert "cumulative_sequence_length" in fixes(counted)


def test_block_sparse_attention_costs_the_blocks_that_its_mask_keeps():
    pytest.importorskip("onnxruntime")
    cache, attrs = np.ones((1, 2, 64, 16), "float32"), {**GROUPED, "sparse_block_size": 16}
    mask = np.array([[0, 1, 3, 5, 7]], "int32"), np.array([[0, 0, 1, 1, 2, 2, 3]], "int32")
    arrays = [np.ones((1, 1, 128), "float32"), None, None, cache, cache, *mask, np.int32(64), np.int32([64])]
    arrays = [a if a is None else np.array(a) for a in arrays]
    operands, real = holding(arrays), really_run(MS + "SparseAttention", arrays, 3, attrs, 17, {1: 3, 2: 4})
    sparse = node(MS + "SparseAttention", *operands, outputs=3, **attrs)
    assert sparse.output_shapes == tuple(array.shape for array in real)
    assert (work_of(sparse).attention.kv_len, work_of(sparse).caveats) == (32, ())
    guessed = work(
        MS + "SparseAttention", *operands[:5], unknown(1, 5), unknown(1, 7), unknown(), unknown(1), **attrs
    )
    assert (guessed.attention.kv_len, len(guessed.caveats)) == (64, 2)


def test_a_warping_path_is_within_its_bound():
    pytest.importorskip("onnxruntime")
    costs = np.random.default_rng(0).random((5, 9), "float32")
    (path,) = really_run(MS + "DynamicTimeWarping", [costs], 1, {}, 17)
    ours = node(MS + "DynamicTimeWarping", data(5, 9))
    assert (ours.outputs[0].dtype, ours.output_shapes, work_of(ours).flops) == (
        path.dtype.name,
        ((2, 13),),
        135,
    )
    assert path.shape[1] <= 13


def half(*shape):
    return data(*shape, dtype="float16")


def packed(*shape, dtype="uint8"):
    return weight(*shape, dtype=dtype)


S, I8 = weight(), data(2, 8, 64, dtype="int8")
W8 = packed(64, 64, dtype="int8")
NBITS = [packed(32, 2, 16), weight(32, 2), None]
#: Operators that have no kernel on a CPU: their operands, attributes, outputs and MACs, from their schemas.
WITHOUT_CPU_KERNEL = [
    (
        "MatMulBlockQuantizedFp4Weight",
        [half(2, 3, 64), packed(10, 32), packed(10, 4), S],
        {},
        [(2, 3, 10)],
        3840,
    ),
    (
        "MatMulBlockQuantizedFp8Weight",
        [half(6, 64), packed(10, 64, dtype="float8e4m3fn"), weight(10, 1), S],
        {},
        [(6, 10)],
        3840,
    ),
    (
        "MatMulNBitsMlp",
        [half(3, 64), None, None, *NBITS * 2],
        {"K": 64, "N": 32},
        [(3, 32), (3, 64)],
        3 * 64 * 64,
    ),
    (
        "MatMulNBitsQkv",
        [half(3, 64), None, weight(64), *NBITS * 3],
        {"K": 64, "Nq": 32, "Nkv": 32},
        [(3, 32)] * 3,
        3 * 64 * 96,
    ),
    ("QOrderedMatMul", [I8, S, packed(64, 10, dtype="int8"), S, S], {"order_B": 0}, [(2, 8, 10)], 10240),
    (
        "QOrderedAttention",
        [I8, *[S] * 4, W8, W8, W8, *[S] * 9],
        {"num_heads": 4},
        [(2, 8, 64)],
        16 * 64 * (192 + 16),
    ),
    ("QOrderedGelu", [I8, S, S], {}, [(2, 8, 64)], 0),
    ("QOrderedLayerNormalization", [I8, S, weight(64), weight(64), S], {}, [(2, 8, 64)], 0),
    ("QuantizeWithOrder", [half(8, 64), S], {}, [(8, 64)], 0),
    ("DequantizeWithOrder", [I8, S], {"to": 10}, [(2, 8, 64)], 0),
    (
        "LongformerAttention",
        [
            half(1, 16, 8),
            weight(8, 24),
            weight(24),
            half(1, 16),
            weight(8, 24),
            weight(24),
            known([[0] * 16], "int32"),
        ],
        {"num_heads": 2, "window": 2},
        [(1, 16, 8)],
        16 * 8 * (24 + 2 * 5),
    ),
    (
        "GatedRelativePositionBias",
        [half(2, 5, 32), weight(32), half(1, 4, 5, 5), weight(8, 8)],
        {"num_heads": 4},
        [(2, 4, 5, 5)],
        0,
    ),
    ("GemmaRotaryEmbedding", [data(2, 5, 8), *[half(2, 4, 5, 8)] * 4], {}, [(2, 4, 5, 8)] * 2, 0),
    ("GatedAdd", [half(3, 8), half(3, 8), half(3, 16), weight(16, 1)], {}, [(3, 8)], 0),
    ("SwiGLU", [half(3, 16)], {}, [(3, 8)], 0),
    ("BiasDropout", [half(3, 8), weight(8), half(3, 8)], {}, [(3, 8)] * 2, 0),
    ("Rfft", [data(3, 16)], {}, [(3, 9, 2)], 0),
    ("Irfft", [data(3, 9, 2)], {}, [(3, 16)], 0),
    ("ComplexMul", [data(3, 9, 2), data(9, 2)], {}, [(3, 9, 2)], 0),
]


@pytest.mark.parametrize(
    ("op", "operands", "attrs", "shapes", "macs"),
    WITHOUT_CPU_KERNEL,
    ids=[case[0] for case in WITHOUT_CPU_KERNEL],
)
def test_contrib_operators_that_run_only_on_a_gpu(op, operands, attrs, shapes, macs):
    built = node(MS + op, *operands, outputs=len(shapes), **attrs)
    counted = work_of(built)
    assert (list(built.output_shapes), counted.macs, counted.caveats) == (shapes, macs, ())
    assert counted.flops > 0
