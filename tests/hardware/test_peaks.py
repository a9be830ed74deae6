import pytest

import costmodel
from costmodel.common.caveats import Reason
from costmodel.hardware.catalog import catalog
from costmodel.ir.tensor import CODES


def minimal(**peak_tflops):
    return costmodel.Device(name="npu", kind="accelerator", memory_bandwidth_gb_s=10, peak_tflops=peak_tflops)


@pytest.mark.parametrize(
    ("name", "dtype", "runs_in", "tflops", "marked"),
    [
        ("h100-sxm", "float8e5m2", "float8", 1978, False),
        ("a100-sxm4-80gb", "float8e4m3fn", "float16", 312, True),
        ("a100-sxm4-80gb", "float64", "float64", 19.49 / 2, False),
        ("t4", "bfloat16", "float32", 8.14, True),
        ("t4", "tf32", "float32", 8.14, True),
        ("t4", "uint8", "int8", 130, False),
        ("gtx-1080ti", "float16", "float32", 11.34, True),
        ("p100-pcie-16gb", "int8", "float16", 19, True),
        ("m40", "int8", "float32", 6.84, True),
        ("mi100", "float32", "float32", 46.1, False),
        ("ryzen-5950x", "float16", "float32", 1.7408, True),
        ("ryzen-5950x", "int8", "int8", 2 * 1.7408, False),
        ("rpi5", "int8", "int8", 4 * 0.1536, False),
    ],
)
def test_matrix_arithmetic_falls_back_as_the_hardware_would(name, dtype, runs_in, tflops, marked):
    peak = costmodel.device(name).peak(dtype, matrix=True)
    assert (peak.dtype, peak.flops_per_s) == (runs_in, pytest.approx(tflops * 1e12))
    assert (peak.caveat and peak.caveat.reason) == (Reason.UNSUPPORTED_DTYPE if marked else None)


def test_compute_capability_decides():
    older = costmodel.device("l4").replace(compute_capability=7.5)
    assert "compute capability 7.5" in older.peak("bfloat16", matrix=True).caveat.detail
    sparse = costmodel.device("l4").replace(peak_tflops={"float32": 30, "float16": 120})
    assert sparse.peak("bfloat16", matrix=True) == (120e12, "bfloat16", None)
    assert sparse.peak("float8e4m3fn", matrix=True) == (240e12, "float8", None)


def test_vector_work_does_not_get_the_tensor_cores():
    assert costmodel.device("h100-sxm").peak("float16", matrix=False).flops_per_s == pytest.approx(66.9e12)
    assert costmodel.device("mi100").peak("float32", matrix=False).flops_per_s == pytest.approx(23.1e12)
    assert minimal(float32=2, float16=8).peak("float16", matrix=False).flops_per_s == 8e12


@pytest.mark.parametrize("spec", [minimal(float32=1), minimal(int8=1), minimal(float32_matrix=1), *catalog()])
def test_every_type_has_a_rate_and_vector_work_is_never_marked(spec):
    for dtype in [*CODES, "tf32"]:
        assert spec.peak(dtype, matrix=True).flops_per_s > 0
        assert spec.peak(dtype, matrix=False).caveat is None


def test_a_missing_peak_says_how_to_add_it():
    assert "[peak_tflops]" in minimal(float32=1).peak("float16", matrix=True).caveat.fix
