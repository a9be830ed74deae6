from pathlib import Path

import pytest

import costmodel
from costmodel.calibration.gpu.kernel_graphs import GemmShape, VectorShape, graph_of
from costmodel.hardware.cpu_fit import CpuFit

CPU = costmodel.device("ryzen-5950x")


def latency_s(shape, device=CPU, threads=1, **options):
    return costmodel.estimate(graph_of(shape, "float32"), device, threads=threads, **options).latency_s


@pytest.mark.parametrize("name", costmodel.devices().query("kind == 'cpu'").index)
def test_a_catalog_cpu_is_uncalibrated_and_near_its_peak_on_a_large_product(name):
    spec = costmodel.device(name)
    est = costmodel.estimate(graph_of(GemmShape("matmul", 2048, 2048, 2048), "float32"), spec)
    assert est.runtime == "onnxruntime" and est.interval_s is None and "uncalibrated" in est.notes[0]
    assert 0.4 < est.flops / est.latency_s / spec.peak("float32", True).flops_per_s <= 1


def test_threads_speed_up_large_kernels_only():
    large, small = GemmShape("matmul", 1024, 1024, 1024), VectorShape("add", 4, 64)
    assert 3 < latency_s(large) / latency_s(large, threads=4) <= 4.05
    assert latency_s(small, threads=4) >= latency_s(small)


def test_many_threads_of_a_catalog_cpu_are_noted_as_extrapolated():
    one, all_cores = (str(costmodel.estimate("mobilenet_v2", CPU, threads=n).notes) for n in (1, None))
    assert "extrapolated" not in one and "16 threads is extrapolated" in all_cores


def test_an_element_costs_more_once_it_leaves_the_caches():
    cached, spilled = (latency_s(VectorShape("add", rows, 1024)) / rows for rows in (512, 65536))
    assert spilled > 1.2 * cached


def test_narrow_weights_speed_up_a_matrix_vector_product():
    shape = GemmShape("matmul", 1, 8192, 8192)
    assert latency_s(shape, dtype="int8") < latency_s(shape) / 2


def test_a_misspelt_term_is_an_error():
    spec = CPU.replace(fitted=CpuFit(cpu="x", runtime="onnxruntime", threads=1, cost_ns={"gemm.mak": 1.0}))
    with pytest.raises(costmodel.CostModelError, match=r"gemm\.mac"):
        costmodel.estimate("resnet50", spec)


@pytest.mark.parametrize(
    ("model", "then_s"), [("resnet50", 0.0819), ("mobilenet_v2", 0.00728), ("bert_base", 0.244)]
)
def test_a_calibration_of_format_1_predicts_what_it_did(model, then_s):
    stored = Path(__file__).parents[1] / "stored/format-1/calibrated-cpu.toml"
    assert costmodel.estimate(model, stored).latency_s == pytest.approx(then_s, rel=0.05)


def test_several_threads_widen_the_slow_side_of_the_interval():
    calibrated = Path(__file__).parents[1] / "stored/format-1/calibrated-cpu.toml"
    one, two = (costmodel.estimate("resnet50", calibrated, threads=threads) for threads in (1, 2))
    factors = [[end / est.latency_s for end in est.interval_s] for est in (one, two)]
    assert factors[1] == pytest.approx([factors[0][0], factors[0][1] * 1.23])
