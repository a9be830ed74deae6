"""Properties that any sound fit has. The times themselves are checked in benchmarks/gpu_accuracy.py."""

import pytest

import costmodel
from costmodel.calibration.gpu.kernel_graphs import (
    AttentionShape,
    ConvShape,
    GemmShape,
    VectorShape,
    graph_of,
)

GPUS = list(costmodel.devices().query("kind == 'gpu'").index)


def kernel(shape, device="a100-sxm4-80gb", dtype="float16"):
    return costmodel.estimate(
        graph_of(shape, dtype), device, runtime="tensorrt", dtype=dtype, cuda_graph=True
    )


@pytest.mark.parametrize(
    ("shape", "bound"),
    [
        (GemmShape("matmul", 8192, 8192, 8192), "compute"),
        (GemmShape("matmul", 1, 8192, 8192), "memory"),
        (GemmShape("matmul", 8, 8, 8), "launch"),
        (VectorShape("add", 16384, 8192), "memory"),
        (AttentionShape("attention", 1, 8192, 32, 128, 32), "memory"),
        (AttentionShape("attention", 4096, 4096, 32, 128), "compute"),
        (ConvShape("conv", 256, 56, 56, 256, 3, 3, 64), "compute"),
    ],
)
def test_a_kernel_says_what_bounds_it(shape, bound):
    assert kernel(shape, "h100-sxm").bottleneck == bound


@pytest.mark.parametrize("name", GPUS)
def test_no_card_beats_its_datasheet_or_falls_far_below_it(name):
    spec, product = costmodel.device(name), kernel(GemmShape("matmul", 8192, 8192, 4096), name, "float32")
    most = 1.2 if spec.boosts_past_clock else 1
    assert 0.25 < product.flops / product.latency_s / spec.peak("float32", True).flops_per_s <= most
    copy = kernel(VectorShape("relu", 32768, 8192), name, "float32")
    assert 0.5 < copy.nodes["bytes"].sum() / copy.latency_s / spec.bandwidth_bytes_s <= 1


def test_unaligned_rows_are_slower_on_tensor_cores():
    aligned, odd = (kernel(GemmShape("matmul", 4096, 4096, k), "rtx-3090").latency_s for k in (1024, 1023))
    assert odd > 1.1 * aligned


def test_causal_attention_skips_about_half():
    full, causal = (kernel(AttentionShape("attention", 8192, 8192, 32, 128, causal=c)) for c in (0, 1))
    assert 0.45 < causal.latency_s / full.latency_s < 0.65


def test_a_power_limit_slows_dense_arithmetic():
    card, shape = costmodel.device("l4"), GemmShape("matmul", 8192, 8192, 8192)
    assert kernel(shape, card).latency_s > 1.3 * kernel(shape, card.replace(power_w=1000.0)).latency_s


@pytest.mark.parametrize("name", ["rtx-4090", "h100-sxm"])
def test_a_card_without_data_has_a_wider_interval(name):
    card = costmodel.device(name)
    fitted, bare = (costmodel.estimate("resnet50", spec, batch=256) for spec in (card, card.datasheet()))
    assert bare.interval_s[1] / bare.latency_s > fitted.interval_s[1] / fitted.latency_s > 1
    assert any("no measurements" in note for note in bare.notes) and not fitted.notes


@pytest.mark.parametrize("name", ["a100-sxm4-80gb", "h100-sxm", "t4"])
def test_a_large_16_bit_gelu_is_bound_by_memory_as_a_relu_is(name):
    gelu, relu = (kernel(VectorShape(op, 8192, 8192), name).latency_s for op in ("gelu", "relu"))
    assert gelu < 1.2 * relu
