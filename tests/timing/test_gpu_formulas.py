"""Each formula on a card of round numbers, with every cost off but the one in question."""

import pytest

import costmodel
from costmodel.common.caveats import Reason
from costmodel.hardware.gpu_fit import TERMS, GpuFit
from costmodel.ir.work import Gemm, Kind, Trait, Work
from costmodel.timing.gpu.attention import AttentionKernel, attention_kernel
from costmodel.timing.gpu.model import GpuModel
from costmodel.timing.model import Conditions, Host
from tests.timing.kernels import attention, convolution, loop, product

#: A cycle is 1 ns. In one, an SM does 128 float32 or 512 float16 multiply-adds, and DRAM moves 800 bytes.
CARD = costmodel.Device(
    name="round",
    kind="gpu",
    compute_capability="8.0",
    sms=100,
    clock_mhz=1000,
    l2_mib=1e-6,
    memory_bandwidth_gb_s=800,
    peak_tflops={"float32": 25.6, "tf32": 51.2, "float16": 102.4, "int8": 204.8},
)
#: For formulas of the chip alone.
FAST_MEMORY = {"memory_bandwidth_gb_s": 1e12}
NONE, ENDLESS = 1e-6, 1e6


def ideal(name):
    if name.endswith(("_per_cycle", "reuse_bytes", "_reach_mib")):
        return ENDLESS
    return 1.0 if name.endswith(("_efficiency", "_share", "_slowness")) else NONE


IDEAL = {name: ideal(name) for name in TERMS} | {"overlap": 3.0, "throttle": 1.0}


def timing(work, facts=FAST_MEMORY, host=Host(), resident_bytes=0, **terms):  # noqa: B008
    card = CARD.replace(**facts, fitted=GpuFit(values=IDEAL | {k: float(v) for k, v in terms.items()}))
    return GpuModel(card, Conditions(host, resident_bytes=resident_bytes)).time(work)


def us(*arguments, **options):
    return pytest.approx(1e6 * timing(*arguments, **options).time_s, rel=2e-3)


def moving(size, weights=0):
    return Work(Kind.ELEMENTWISE, "float32", (size // 2,), (size // 2,), weight_bytes=weights)


def test_a_tiny_kernel_takes_its_launch_and_a_view_nothing():
    assert us(moving(8), launch_us=3) == 3 and timing(moving(8), launch_us=3).bound == "launch"
    assert timing(Work(Kind.VIEW, "float32"), launch_us=3)[:4] == (0, 0, 0, "none")


def test_bytes_pass_at_the_reached_share_of_the_bandwidth():
    work = moving(80_000_000)
    assert us(work, {}) == 100 and timing(work, {}).bound == "memory"
    assert us(work, {}, dram_efficiency=0.8) == 125
    assert us(work, {"inline_ecc": True}, ecc_cost=0.1) == 110


def test_half_of_what_just_fills_l2_misses_it():
    size, facts = 80_000_000, {"l2_mib": 80_000_000 / 2**20}
    assert us(moving(size), facts) == 50
    assert us(moving(size), {"l2_mib": 1e6}, l2_bytes_per_cycle=40) == 20


def test_weights_stay_in_l2_unless_the_rest_of_the_model_pushes_them_out():
    work, facts = moving(8_000_000, weights=8_000_000), {"l2_mib": 1000}
    assert timing(work, facts).time_s < 1e-9 and us(work, facts, resident_bytes=10**12) == 10


def test_two_equally_busy_resources_stall_each_other():
    work = moving(80_000_000)._replace(elements=10**7)
    assert us(work, {}, element_cycles=1) == 100 * 2**0.25


@pytest.mark.parametrize(
    ("kind", "traits", "term"),
    [
        (Kind.ELEMENTWISE, [], "element_cycles"),
        (Kind.ELEMENTWISE, [Trait.BROADCAST], "strided_cycles"),
        (Kind.ELEMENTWISE, [Trait.CAST], "cast_cycles"),
        (Kind.ELEMENTWISE, [Trait.PER_CHANNEL], "batch_norm_cycles"),
        (Kind.ELEMENTWISE, [Trait.PER_CHANNEL, Trait.CHANNELS_LAST], "batch_norm_cycles"),
        (Kind.COPY, [], "copy_cycles"),
        (Kind.COPY, [Trait.FILL], "element_cycles"),
        (Kind.GATHER, [], "strided_cycles"),
        (Kind.POOL, [], "planar_pool_tap_cycles"),
        (Kind.POOL, [Trait.WHOLE_IMAGE], "reduce_cycles"),
        (Kind.REDUCE, [], "reduce_cycles"),
        (Kind.NORM, [], "norm_cycles"),
        (Kind.NORM, [Trait.RMS], "norm_cycles"),
        (Kind.SOFTMAX, [], "softmax_cycles"),
    ],
)
def test_each_loop_pays_its_own_cycles_an_element(kind, traits, term):
    assert us(loop(kind, 0, traits=traits)("float32", 10_000, 1024), **{term: 2}) == 204.8


def test_a_card_that_boosts_runs_its_cycles_faster():
    work = loop(Kind.ELEMENTWISE, 0)("float32", 10_000, 1000)
    assert us(work, FAST_MEMORY | {"boosts_past_clock": True}, element_cycles=1) == 100 / 1.11


def test_a_row_goes_to_one_sm_and_a_short_softmax_pads_it():
    norm, softmax = loop(Kind.NORM, 0), loop(Kind.SOFTMAX, 0)
    assert [us(norm("float32", rows, 5000), norm_cycles=1) for rows in (1, 100, 200)] == [5, 5, 10]
    assert us(softmax("float32", 1000, 513), softmax_cycles=1) == 10.24


def test_rows_that_leave_l2_are_read_again():
    norm, softmax = (loop(kind, 0)("float32", 1000, 10_000) for kind in (Kind.NORM, Kind.SOFTMAX))
    assert us(norm, {}, rows_in_flight=1) == 150 and us(softmax, {}, rows_in_flight=1) == 200


def test_a_generated_loop_is_the_librarys_unless_it_must_compute_indices():
    plain = loop(Kind.REDUCE, 0, traits=[Trait.GENERATED])("float32", 10_000, 1000)
    stretching = plain._replace(reads=(*plain.reads, 4000))
    written_out_norm = stretching._replace(writes=plain.reads)
    terms = {"reduce_cycles": 1, "norm_cycles": 2, "generated_reduce_cycles": 3}
    assert [us(work, **terms) for work in (plain, written_out_norm, stretching)] == [100, 200, 300]


def test_a_product_that_fills_the_card_runs_at_its_peak_times_the_efficiency():
    """1280 x 1280 is one tile of 128 x 128 for each SM, and a step along k takes it 32 or 128 cycles."""
    assert us(product("float16", 1, 1280, 1280, 1000)) == 32
    assert us(product("float32", 1, 1280, 1280, 1000), float32_efficiency=0.8) == 160
    assert us(product("int8", 1, 1280, 1280, 1000), gemm_latency_us=3) == 16 + 3


def test_stated_arithmetic_runs_as_a_full_main_loop():
    work = Work(Kind.OTHER, "float16", simple_ops=1024 * 10**8, traits=frozenset([Trait.OPAQUE]))
    assert us(work, tensor_efficiency=0.5) == 2000


def test_a_last_wave_takes_as_long_as_a_full_one():
    """A product of 16 x 16 is one tile, at half a cycle a step."""
    assert [us(product("float16", tiles, 16, 16, 20_000)) for tiles in (100, 101, 200)] == [10, 20, 20]


def test_a_tile_alone_on_its_sm_waits_for_each_step():
    """A step is 64 bytes deep, so TF32 takes twice as many as float16."""
    work = product("float16", 1, 16, 16, 256)
    assert [us(work._replace(dtype=dtype), step_cycles=1000) for dtype in ("float16", "tf32")] == [8, 16]


def test_a_matrix_vector_product_is_bound_by_its_weights():
    size = 2 * 4096 * 4096
    work = product("float16", 1, 1, 4096, 4096)._replace(weight_bytes=size)
    assert us(work, {}) == 1e6 * work.bytes / 800e9 and timing(work, {}).bound == "memory"


def test_long_rows_outrun_the_address_cache():
    """A wave reads 2,560 rows of 4,096 bytes: 10 MiB. At its reach, half of the loads miss."""
    assert us(product("float32", 1, 1280, 1280, 1024), tlb_reach_mib=10) == 131.072 * 1.5


def test_a_kernel_follows_sooner_in_a_cuda_graph():
    hosts = Host(issue_share=1.0), Host(replays=True)
    assert [us(moving(8), host=host, launch_us=2, stream_gap_us=1) for host in hosts] == [3, 2]


def test_plain_cores_sum_float16_at_the_float32_rate():
    facts = FAST_MEMORY | {"compute_capability": "6.0", "peak_tflops": {"float32": 25.6, "float16": 51.2}}
    assert us(product("float16", 1, 1280, 1280, 1000), facts) == 128


def test_operands_reach_an_sm_at_a_limited_rate():
    """The tile's 32 operands of a step are 64 bytes."""
    assert us(product("float16", 100, 16, 16, 1000), tensor_feed_bytes_per_cycle=4) == 16


def test_a_tile_is_stored():
    work = product("float16", 100, 16, 16, 16)
    assert us(work, tensor_store_bytes_per_cycle=0.128) == 4 + 0.008


def test_a_deep_product_is_split_over_idle_sms_where_that_pays():
    """Whole, one SM takes half a cycle a step. Split 100 ways, the least tile is twice as large."""
    work = product("float16", 1, 16, 16, 100_000)
    assert us(work, split_k_us=2) == 1 + 2 and us(work, split_k_us=80) == 50


def test_odd_rows_pay_the_whole_penalty_for_alignment():
    assert us(product("float16", 1, 1280, 1280, 1001), unaligned_penalty=0.5) == 32.032 * 1.5


def test_narrow_weights_are_unpacked_in_the_main_loop():
    work = product("float16", 1, 1280, 1280, 1000)._replace(weight_dtype="int4")
    assert us(work) == 32 * 1.2
    plain = product("float32", 1, 1280, 1280, 1000)
    fed_slowly = {"float32_feed_bytes_per_cycle": 4}
    assert (
        timing(plain._replace(weight_dtype="int8"), **fed_slowly).time_s >= timing(plain, **fed_slowly).time_s
    )


def test_the_clock_falls_with_the_power_that_is_missing():
    """The cores would draw 400 W, four times the limit."""
    work = product("float16", 1, 1280, 1280, 1000)
    assert us(work, FAST_MEMORY | {"power_w": 100}, tensor_core_watts=4, throttle=0.5) == 64


def test_a_recurrence_launches_at_every_step():
    work = Work(Kind.RECURRENT, "float32", (64,), (64,), (Gemm(1, 4, 4, steps=10),))
    assert us(work, launch_us=50) == 500


def test_a_convolution_is_an_implicit_product():
    """12,800 pixels by 128 filters are 100 tiles, and k is 9 x 64."""
    last, planar = (
        convolution(3)("float16", 2, 80, 64, 128),
        convolution(3, traits=())("float16", 2, 80, 64, 128),
    )
    assert us(last, launch_us=1) == 576 * 0.032 + 1
    # Three more kernels change the layouts, and one prepares indices.
    assert us(planar, launch_us=1) == 576 * 0.032 + 1 + 3 + 1


def test_a_planar_convolution_on_tensor_cores_changes_layout():
    last, planar = (convolution(3, traits=t)("float16", 2, 80, 64, 128) for t in ([Trait.CHANNELS_LAST], ()))
    more_s = timing(planar, {}).time_s - timing(last, {}).time_s
    assert more_s == pytest.approx(2 * planar.bytes / 800e9, rel=2e-3)


def test_winograd_takes_16_multiplies_for_36_or_36_for_144():
    work, direct_us = convolution(3)("float32", 2, 80, 64, 128), 576 * 0.128
    assert us(work, winograd_efficiency=NONE) == direct_us
    assert us(work, {"memory_bandwidth_gb_s": 1e6}, large_winograd_passes=ENDLESS) == direct_us * 16 / 36
    padding = 832 / 800 * 80 / 64
    assert us(work) == direct_us * 36 / 144 * padding


def test_a_depthwise_convolution_pays_for_outputs_and_taps():
    work = convolution(3, depthwise=True)("float16", 1, 100, 200)
    assert us(work, depthwise_cycles=1, depthwise_tap_cycles=1) == 20 + 180


def test_a_depthwise_convolution_without_a_tuned_kernel_takes_a_general_loop():
    odd, wide = (convolution(side, depthwise=True)("float16", 1, 100, n) for side, n in ((3, 100), (9, 200)))
    assert us(odd, planar_depthwise_tap_cycles=1) == 90 and us(wide, wide_depthwise_tap_cycles=1) == 1620
    assert us(odd.with_traits(Trait.PREPACKED), depthwise_tap_cycles=1) == 90


def test_a_card_at_its_power_limit_slows_its_pointwise_kernels_too():
    """The loop would draw 400 W, four times the limit."""
    work = loop(Kind.ELEMENTWISE, 0)("float32", 10_000, 1000)
    assert (
        us(work, FAST_MEMORY | {"power_w": 100}, element_cycles=1, plain_core_watts=16, throttle=0.5) == 200
    )


def test_attention_runs_a_block_of_queries_on_each_sm():
    """A key costs a block of 128 queries 32 cycles of products, and 128 scores."""
    work = attention()("float16", 100, 128, 1024, 64)
    assert us(work) == 32.768 and us(work, score_cycles=0.25, attention_latency_us=4) == 2 * 32.768 + 4
    assert us(attention()("float16", 101, 128, 1024, 64)) == 2 * 32.768


def test_causal_attention_skips_the_keys_after_a_block():
    """Eight waves of blocks that see 576 keys on average, and half the gap to the longest."""
    work = attention(causal=True)("float16", 100, 1024, 0, 64)
    assert us(work) == (8 * 576 + 224) * 0.032


def test_only_attention_with_a_cache_pays_to_write_it():
    bare, cached = (
        attention(True, traits)("float16", 100, 128, 896, 64) for traits in ([], [Trait.KV_CACHE])
    )
    assert us(bare, launch_us=5) == 32.768 + 5 and us(cached, launch_us=5) == 32.768 + 10


def test_decoding_splits_the_keys_over_idle_sms():
    """Ten heads, ten parts each, of 1,024 keys at 4 cycles."""
    assert us(attention()("float16", 10, 1, 10_240, 64), kv_split_us=2) == 4.096 + 2


def test_the_memory_efficient_kernel_stages_its_scores_and_loads_the_mask():
    """Two waves of 64 queries. For each key they load 256 bytes, and 128 of the mask."""
    work = attention(traits=[Trait.MASK])("float16", 100, 128, 1024, 64)
    assert us(work) == 32.768 * (1 + 0.17 / 0.25)
    assert us(work, kv_bytes_per_cycle=1) == 2 * 1.024 * 384


def test_float32_attention_is_three_products_in_tf32():
    assert us(attention()("float32", 100, 128, 1024, 64)) == 32.768 * (2 * 3 + 0.17 / 0.25)


def test_unfused_attention_passes_its_scores_through_memory_four_times():
    work = attention(traits=[Trait.MASK])("float16", 100, 1000, 1000, 4)
    assert timing(work, {}).memory_s == pytest.approx((4 * 4e8 + work.bytes) / 800e9, rel=2e-3)


FLASH, EFFICIENT, UNFUSED = AttentionKernel


@pytest.mark.parametrize(
    ("card", "dtype", "keys", "width", "masked", "kernel", "marked"),
    [
        ("a100", "float16", 2048, 64, False, FLASH, False),
        ("a100", "bfloat16", 2048, 256, False, FLASH, False),
        ("a100", "float16", 2048, 36, False, FLASH, False),
        ("a100", "float16", 384, 64, True, EFFICIENT, False),
        ("a100", "float16", 2048, 64, True, EFFICIENT, True),
        ("a100", "float16", 384, 36, True, UNFUSED, True),
        ("a100", "float16", 384, 512, False, EFFICIENT, True),
        ("a100", "float32", 384, 64, False, EFFICIENT, False),
        ("a100", "float32", 2048, 64, False, EFFICIENT, True),
        ("a100", "float64", 384, 64, False, UNFUSED, True),
        ("h100-sxm", "float16", 384, 64, True, FLASH, False),
        ("h100-sxm", "float16", 2048, 64, True, FLASH, True),
        ("t4", "float16", 384, 64, True, EFFICIENT, False),
        ("t4", "float16", 2048, 64, False, EFFICIENT, True),
        ("t4", "bfloat16", 384, 64, False, UNFUSED, True),
        ("p100-pcie-16gb", "float16", 384, 64, False, EFFICIENT, True),
    ],
)
def test_attention_runs_the_kernel_that_can_and_is_marked_where_nothing_checks_it(
    card, dtype, keys, width, masked, kernel, marked
):
    work, device = (
        attention(traits=[Trait.MASK] * masked)(dtype, 16, keys, keys, width),
        costmodel.device(card),
    )
    caveats = GpuModel(device, Conditions(Host())).time(work).caveats
    assert attention_kernel(work, device) is kernel
    assert any(caveat.reason is Reason.APPROXIMATE_WORK for caveat in caveats) == marked


def test_the_memory_efficient_kernel_takes_about_twice_flashs_time_on_an_a100():
    """As the FlashAttention-2 paper reports. Values of another width keep flash from running."""
    model, work = (
        GpuModel(costmodel.device("a100"), Conditions(Host())),
        attention()("float16", 128, 4096, 4096, 64),
    )
    other = work._replace(attention=work.attention._replace(value_size=56))
    assert 1.7 < model.time(other).time_s / model.time(work).time_s < 2.3


def test_the_host_issues_each_kernel_at_its_own_cost():
    def issue_us(work, host):
        terms = {"driver_issue_us": 1, "library_issue_us": 2, "dispatch_us": 10, "layer_dispatch_us": 20}
        return pytest.approx(
            1e6 * timing(work, host=host, python_us=100, host_slowness=2, **terms).issue_s / 2
        )

    works = moving(8), convolution(1)("float32", 1, 8, 8), Work(Kind.VIEW, "float32")
    assert [issue_us(work, Host(1.0, interprets=True)) for work in works] == [111, 135, 10]
    assert [issue_us(work, Host(1.0, guards=True)) for work in works] == [101, 135, 0]
    assert [issue_us(work, Host(1.0)) for work in works] == [1, 5, 0]
    assert [issue_us(work, Host(1.0, prepared=True)) for work in works] == [1, 1, 0]
    assert [issue_us(work, Host(replays=True)) for work in works] == [0, 0, 0]
