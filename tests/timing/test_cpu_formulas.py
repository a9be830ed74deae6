"""Each formula on a CPU of round numbers, with every cost zero but those in question."""

import math

import pytest

import costmodel
from costmodel.hardware.cluster import Link
from costmodel.hardware.cpu_fit import CpuFit
from costmodel.ir.work import Gemm, Kind, Routine, Trait, Work
from costmodel.timing.cpu.counting import usage_of
from costmodel.timing.cpu.machine import MIB, Machine, cycled_bytes
from costmodel.timing.cpu.model import CpuModel, costs_ns
from costmodel.timing.link import transfer_time
from costmodel.timing.model import Conditions, Host
from costmodel.timing.roofline import Roofline
from tests.timing.kernels import attention, convolution, loop, product

#: Vectors of 8 floats, so a product's register tiles have 6, 3 or 1 rows.
CPU = costmodel.Device(
    name="round",
    kind="cpu",
    cores=4,
    clock_mhz=1000,
    vector_bits=256,
    l2_mib=1,
    memory_bandwidth_gb_s=1e9,
    peak_tflops={"float32": 0.1},
)
PACKED = frozenset([Trait.PREPACKED])


def ns(work, costs, threads=1, resident_bytes=0, **facts):
    cost_ns = dict.fromkeys(costs_ns(CPU), 0.0) | costs
    fit = CpuFit(cpu="round", runtime="none", threads=1, usable_l3_mib=16, cost_ns=cost_ns)
    model = CpuModel(CPU.replace(fitted=fit, **facts), Conditions(Host(), True, threads, resident_bytes))
    return pytest.approx(1e9 * model.time(work).time_s, rel=1e-4)


def moving(size, weights=0):
    return Work(Kind.COPY, "float32", (size // 2,), (size // 2,), weight_bytes=weights)


def test_every_kernel_has_an_overhead_of_its_kind():
    costs = {"kernel.view": 100, "kernel.loop": 200, "kernel.product": 300}
    works = Work(Kind.VIEW, "float32"), moving(1000), product("float32", 1, 8, 8, 8)
    assert [ns(work, costs) for work in works] == [100, 200, 300]


def test_a_loop_pays_for_elements_and_rows():
    costs = {"softmax.element": 2, "softmax.row": 50}
    assert ns(loop(Kind.SOFTMAX, 4, 1)("float32", 10, 100), costs) == 2000 + 500


def test_arithmetic_without_a_loop_of_its_own_pays_for_operations():
    costs = {"arithmetic.element": 1, "sigmoid.element": 10}
    assert ns(loop(Kind.ELEMENTWISE, 3, 1)("float32", 1, 1000), costs) == 3000 + 10_000


def test_misses_begin_at_half_a_cache_and_are_complete_at_one_and_a_half():
    costs = {"memory.l3_read_byte": 1, "memory.l3_write_byte": 1}
    per_byte = [ns(moving(size), costs).expected / size for size in (MIB // 2, MIB, 3 * MIB // 2)]
    assert per_byte == pytest.approx([0, 0.5, 1], abs=1e-4)
    assert ns(moving(16 * MIB), {"memory.dram_byte": 1}) == 8 * MIB


def test_a_few_threads_reach_only_the_near_part_of_a_large_l3():
    chiplets = CPU.replace(cores=64, l3_mib=256)
    assert [Machine.of(chiplets, threads, 0).l3_bytes / MIB for threads in (1, 64)] == [0.6 * 32, 0.6 * 256]


def test_all_the_weights_decide_where_one_kernels_are():
    work, costs = moving(2000, weights=1000), {"memory.dram_byte": 1}
    assert (
        ns(work, costs, resident_bytes=MIB).expected < 1e-3
        and ns(work, costs, resident_bytes=99 * MIB) == 1000
    )


def test_the_memory_channels_bound_many_threads():
    assert ns(moving(10**8), {}, threads=4, memory_bandwidth_gb_s=10) == 10**7


def test_arithmetic_hides_streaming():
    work = loop(Kind.SOFTMAX, 4, 1)("float32", 1, 1000)
    assert ns(work, {"softmax.element": 8, "memory.l2_byte": 1}) == 8000 * 2**0.25


def test_threads_share_a_loop_only_in_tasks_that_are_worth_a_fork():
    costs, softmax = {"softmax.element": 1, "threads.fork": 500}, loop(Kind.SOFTMAX, 4, 1)
    times = [ns(softmax("float32", rows, 8192), costs, threads=4) for rows in (1, 2, 8)]
    assert times == [8192, 8192 + 500, 2 * 8192 + 500]


def test_a_product_pads_its_columns_to_strips_of_16():
    assert ns(product("float32", 1, 6, 17, 100), {"gemm.mac": 1}) == 6 * 32 * 100


def test_each_register_tile_loads_the_panel_and_a_short_one_idles():
    """Ten rows are tiles of 6, 3 and 1, which lack 0, 1 and 3 of the 4 rows that fill the pipeline."""
    work = product("float32", 1, 10, 16, 100)
    assert ns(work, {"gemm.panel_load": 1}) == 3 * 1600 and ns(work, {"gemm.idle_mac": 1}) == 4 * 1600


def test_weights_that_were_packed_at_load_are_not_packed_again():
    work, costs = product("float32", 1, 6, 16, 100), {"gemm.packed_element": 1, "gemm.call": 5}
    assert ns(work, costs) == 1605 and ns(work._replace(traits=PACKED), costs) == 5


def test_one_row_is_a_matrix_vector_product():
    assert ns(product("float32", 1, 1, 100, 100), {"gemv.mac": 2, "gemm.mac": 1}) == 20_000


def test_the_busiest_thread_sets_the_time_of_a_batch_of_products():
    assert ns(product("float32", 5, 96, 96, 100), {"gemm.mac": 1}, threads=4) == 2 * 96 * 96 * 100


def test_other_floats_follow_their_peak():
    assert ns(product("float64", 1, 6, 16, 100), {"gemm.mac": 1}) == 2 * 9600


def test_an_integer_product_pads_its_depth_to_four():
    assert ns(product("int8", 1, 6, 16, 97), {"int8.mac": 1}) == 6 * 16 * 100


def test_narrow_weights_are_unpacked_once_for_128_rows():
    work = product("float32", 1, 129, 16, 100)._replace(weight_dtype="int4")
    assert ns(work, {"nbits.float_unpacked_weight": 1}) == 2 * 1600


def test_stated_arithmetic_runs_as_full_blocks_of_a_product():
    work = Work(Kind.OTHER, "float32", simple_ops=2 * 10**9, traits=frozenset([Trait.OPAQUE]))
    assert ns(work, {"gemm.mac": 1, "gemm.idle_mac": 1}, threads=4) == 10**9 / 4


def test_a_blocked_convolution_skips_the_taps_in_the_padding():
    """Along each side of 10, a window of 3 has 28 taps inside the image."""
    work = convolution(3, traits=[Trait.NCHWC])("float32", 1, 10, 8, 16)
    assert ns(work, {"direct.mac": 1}) == 28 * 28 * 8 * 16


def test_a_pointwise_convolution_pads_its_filters_to_blocks():
    work = convolution(1, traits=[Trait.NCHWC, Trait.POINTWISE])("float32", 1, 10, 8, 9)
    assert ns(work, {"pointwise.mac": 1}) == 100 * 8 * 16


def test_a_depthwise_convolution_has_slower_edges():
    work = convolution(3, True, [Trait.NCHWC, Trait.DEPTHWISE])("float32", 1, 10, 8)
    assert ns(work, {"depthwise.tap": 1, "depthwise.edge_tap": 10}) == 8 * 28 * 3 * (8 + 10 * 2)


def test_a_planar_convolution_is_unfolded_into_a_product():
    work = convolution(3, traits=[])("float32", 1, 8, 10, 6)
    assert ns(work, {"im2col.element": 1}) == 64 * 90 and ns(work, {"gemm.mac": 1}) == 6 * 64 * 90


def test_winograd_takes_the_tile_that_saves_most_once_its_weights_are_paid_for():
    """60 x 60 outputs are 100 tiles of 6 x 6, with 64 products each. 8 x 8 take tiles of 2 x 2, with 16."""
    large, small = (convolution(3, traits=[Trait.WINOGRAD])("float32", 1, side, 16) for side in (60, 8))
    assert (
        ns(large, {"gemm.mac": 1}) == 100 * 64 * 16 * 16 and ns(large, {"winograd.element": 1}) == 6400 * 32
    )
    assert ns(small, {"gemm.dram_weight_byte": 1}, resident_bytes=99 * MIB) == 16 * 4 * 16 * 16


def test_attention_s_projections_are_three_tasks_a_head():
    work = attention()("float32", 1, 96, 96, 16)
    work = work._replace(gemms=(Gemm(96, 48, 16), *work.gemms))
    assert ns(work, {"gemm.mac": 1}, threads=4) == 96 * 96 * 32 + 96 * 48 * 16 / 3


def test_a_head_of_attention_is_one_threads_task():
    work, costs = attention()("float32", 2, 96, 96, 16), {"gemm.mac": 1, "attention.score": 8}
    assert ns(work, costs, threads=4) == 96 * 96 * (2 * 16 + 8)


def test_a_recurrence_reads_its_weights_at_every_step():
    work = Work(Kind.RECURRENT, "float32", gemms=(Gemm(1, 16, 100, steps=11),))
    assert ns(work, {"memory.l2_byte": 1}) == 11 * 4 * 1600


def test_a_recurrence_too_large_for_l2_streams_from_l3_after_its_inputs_are_projected():
    """2 MiB of hidden weights are read again at 10 of 11 steps. Nothing overlaps the projection."""
    gemms = Gemm(11, 1024, 100), Gemm(1, 1024, 512, steps=11)
    work = Work(Kind.RECURRENT, "float32", gemms=gemms, special_ops=7000, routine=Routine.GRU)
    assert ns(work, {"memory.l3_read_byte": 1}) == 10 * 2 * MIB
    projecting = work._replace(gemms=(gemms[0], gemms[1]._replace(k=0)))
    assert (
        ns(projecting, {"gemm.mac": 1, "gru.gate_op": 2, "recurrent.gate_op": 9}) == 11 * 1024 * 100 + 14_000
    )


def test_a_column_of_outputs_leaves_the_register_tiles_idle():
    """4 blocks of filters by 1 output fill 4 of the 8 sums that the pipeline holds; by 3 outputs, all."""
    work = convolution(1, traits=[Trait.NCHWC])("float32", 1, 1, 8, 32)
    column, row = (
        work._replace(conv=work.conv._replace(input=space, output=space)) for space in ((30, 1), (1, 30))
    )
    assert (
        ns(column, {"direct.idle_mac": 1}) == 30 * 8 * 4 * 8 and ns(row, {"direct.idle_mac": 1}).expected < 1
    )


def test_a_dilated_signal_is_padded_an_element_at_a_time():
    """With taps 10 apart, the first and the last of 3 each hang over the end for 10 outputs."""
    work = convolution(3, True, [])("float32", 1, 1, 5)
    line = {"input": (1, 100), "output": (1, 100), "kernel": (1, 3), "dilations": (1, 10)}
    work = work._replace(conv=work.conv._replace(**line))
    assert ns(work, {"im2col.padded_element": 1}) == 5 * 20 and ns(work, {"gemv.mac": 1}) == 5 * 300


def test_planar_filters_too_large_for_l2_are_read_again_for_each_panel():
    """256 pixels are two panels, and the filters take 4 MiB."""
    work = convolution(1, traits=[])("float32", 1, 16, 1024, 1024)
    assert ns(work, {"planar.reread_byte": 1}) == 4 * MIB
    two_pixels = convolution(1, traits=[])("float32", 2, 1, 1024, 1024)
    assert ns(two_pixels, {"planar.reread_byte": 9, "memory.l3_read_byte": 1}) == 4 * MIB


def test_each_row_of_a_table_is_a_miss_once_the_model_outgrows_the_cache():
    work = Work(Kind.GATHER, "float32", (4000, 800), (4000,), elements=1000, row=10, weight_bytes=4000)
    work, costs = work._replace(routine=Routine.GATHER), {"gather.l3_row": 10, "gather.dram_row": 50}
    assert [ns(work, costs, resident_bytes=size * MIB) for size in (4, 99)] == [1000, 6000]


def test_only_the_weights_that_a_run_reads_compete_with_its_largest_tensors():
    works = [moving(2000, weights=100), moving(600, weights=100)]
    assert cycled_bytes(works, stored_bytes=10**9) == 200 + 1900
    assert cycled_bytes(works, stored_bytes=100) == 100 + 1900


def test_top_k_sifts_the_elements_that_enter_its_heap():
    """4 of 64: those that enter number 4 (1 + ln 16), and each sinks through two levels."""
    work = Work(Kind.REDUCE, "float32", (256,), (16, 32), elements=64, row=64, routine=Routine.TOP_K)
    assert ns(work, {"top_k.sifted_element": 1}) == 4 * (1 + math.log(16)) * 2


def test_each_matrix_of_a_stack_is_summed_by_a_call():
    work = Work(
        Kind.REDUCE, "float32", (4 * 600,), (4 * 60,), elements=600, row=3, routine=Routine.REDUCE_COLUMNS
    )
    assert ns(work, {"reduce_columns.matrix": 100, "reduce_columns.row": 1}) == 20 * 100 + 200


def test_an_earlier_calibration_takes_new_terms_at_its_own_speed_unless_it_has_counted_them():
    usual, new = costs_ns(CPU), ("branch.element", "top_k.row")
    old = {term: 3 * cost for term, cost in usual.items() if term not in new}
    fit = CpuFit(cpu="round", runtime="none", threads=1, cost_ns=old, residuals={"gemm": 0.1})
    costs = costs_ns(CPU.replace(fitted=fit))
    assert [costs[term] for term in new] == pytest.approx([3 * usual[new[0]], 0])


@pytest.mark.parametrize("threads", [1, 4])
def test_the_fit_sums_the_time_that_an_estimate_does(threads):
    costs, machine = costs_ns(CPU), Machine.of(CPU, threads, 10**8)
    for work in (product("float32", 1, 300, 700, 500), loop(Kind.NORM, 7)("float32", 5000, 768)):
        usage = usage_of(work, machine, costs)
        summed = sum(amount * costs[term] for term, amount in usage.exposed_amounts(costs))
        assert summed == pytest.approx(usage.times_ns(costs)[0], rel=1e-12)


@pytest.mark.parametrize(("overlap", "time_s"), [(1.0, 2.0), (0.5, 2.5), (0.0, 3.0)])
def test_a_roofline_hides_a_share_of_the_shorter_term(overlap, time_s):
    device = CPU.replace(memory_bandwidth_gb_s=1, overlap=overlap)
    timing = Roofline(device, Conditions(None)).time(moving(10**9)._replace(simple_ops=2 * 10**11))
    assert timing[:4] == (pytest.approx(time_s), pytest.approx(2), pytest.approx(1), "compute")


def test_a_transfer_is_a_latency_and_its_bytes():
    assert transfer_time(Link(1e9, 5e-6), 10_000).time_s == pytest.approx(15e-6)
