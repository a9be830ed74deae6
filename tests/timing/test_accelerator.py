"""The arrays' formulas, by hand. The chip's 8 x 16 cells at 1 GHz take a nanosecond a cycle."""

import pytest

from costmodel import CostModelError, Device, device
from costmodel.ir.work import Gemm, Kind, Trait, Work
from costmodel.timing.accelerator import AcceleratorModel

CHIP = Device(
    name="npu",
    kind="accelerator",
    memory_bandwidth_gb_s=1,
    clock_mhz=1000,
    array=(8, 16),
    peak_tflops={"int8": 0.256, "float16": 0.128},
)


def cycles(product, dtype="int8", chip=CHIP, **fields):
    return AcceleratorModel(chip).time(Work(Kind.GEMM, dtype, gemms=(product,), **fields)).time_s * 1e9


@pytest.mark.parametrize(
    ("product", "changes", "expected"),
    [
        # 3 x 2 tiles of weights, each 8 cycles to load, 100 rows, and 22 to fill and drain.
        (Gemm(100, 17, 20), {}, 6 * (8 + 100 + 22)),
        # 13 x 2 tiles of results, each 20 terms.
        (Gemm(100, 17, 20), {"dataflow": "output-stationary"}, 26 * (20 + 22)),
        (Gemm(100, 17, 20), {"arrays": 3}, 2 * (8 + 100 + 22)),
        # One tile, whose rows four arrays share.
        (Gemm(100, 16, 8), {"arrays": 4}, 8 + 25 + 22),
        # Depthwise 3 x 3: each of 32 channels has two tiles, and one column of them.
        (Gemm(100, 1, 9, batch=32), {}, 64 * (8 + 100 + 22)),
        (Gemm(1, 16, 8, steps=5), {"arrays": 5}, 5 * (8 + 1 + 22)),
        (Gemm(0, 16, 8), {}, 0),
        (Gemm(100, 17, 20), {"clock_mhz": None}, 6 * (8 + 100 + 22)),
    ],
)
def test_cycles(product, changes, expected):
    assert cycles(product, chip=CHIP.replace(**changes)) == pytest.approx(expected)


def test_a_type_with_half_the_peak_takes_twice_the_cycles():
    assert cycles(Gemm(100, 17, 20), "float16") == pytest.approx(2 * 780)


@pytest.mark.parametrize(("peak", "expected"), [(100, 780), (0.064, 4 * 780)])
def test_where_the_peak_and_the_arrays_disagree_the_lower_holds_and_a_note_says_so(peak, expected):
    chip = CHIP.replace(peak_tflops={"int8": peak})
    assert cycles(Gemm(100, 17, 20), chip=chip) == pytest.approx(expected)
    assert "reach 0.256 TFLOPS" in AcceleratorModel(chip).notes[-1]
    assert len(AcceleratorModel(CHIP).notes) == 1


def test_stated_work_has_no_shape_to_tile():
    assert cycles(Gemm(1, 1, 128_000), traits=frozenset({Trait.OPAQUE})) == pytest.approx(1000)


def test_vector_work_runs_beside_the_arrays_and_the_launch_before_both():
    chip = CHIP.replace(vector_tflops=0.001, launch_us=2)
    assert cycles(Gemm(100, 17, 20), chip=chip, simple_ops=500) == pytest.approx(2000 + 780)
    assert cycles(Gemm(100, 17, 20), chip=chip, simple_ops=900) == pytest.approx(2000 + 900)
    assert AcceleratorModel(chip).time(Work(Kind.COPY, "int8", (10,), (10,))).bound == "launch"
    assert AcceleratorModel(chip).time(Work(Kind.VIEW, "int8")).time_s == 0


def test_peaks_follow_the_arrays_unless_they_are_given(tmp_path):
    larger = CHIP.replace(arrays=2, array=[16, 16], clock_mhz=500, dataflow="Output_Stationary")
    assert larger.peak_tflops == {"int8": 0.512, "float16": 0.256} and larger.array_tflops == 0.512
    assert CHIP.replace(arrays=2, peak_tflops={"int8": 1}).peak_tflops == {"int8": 1}
    assert device(
        larger.replace(operators=["Conv"]).save(tmp_path / "npu.toml")
    ).datasheet() == larger.replace(operators=("Conv",))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"array": 32}, r"rows and columns, such as \[32, 64\]"),
        ({"array": [32, 0]}, "greater than 0"),
        ({"dataflow": "row-stationary"}, "'weight-stationary' or 'output-stationary'"),
        ({"launch_us": float("nan")}, "launch_us"),
        ({"operators": []}, "Leave it out"),
        ({"operators": "Conv"}, "operators"),
        ({"kind": "gpu"}, "Only kind = \"accelerator\" has 'array'"),
    ],
)
def test_a_wrong_key_is_refused(changes, message):
    with pytest.raises(CostModelError, match=message):
        CHIP.replace(**changes)
