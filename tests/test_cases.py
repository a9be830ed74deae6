"""Small files of the kinds that trip estimators, with their right answers, under every runtime."""

import json
from pathlib import Path

import pytest

import costmodel

FOLDER = Path(__file__).parent / "cases"
EXPECTED = json.loads((FOLDER / "expected.json").read_text())
TARGETS = [("l4", name) for name in ("plain", "pytorch", "pytorch-compile", "tensorrt", "onnxruntime")]


@pytest.mark.parametrize(("device", "runtime"), [*TARGETS, ("ryzen-5950x", None)])
@pytest.mark.parametrize("case", [name for name, answer in EXPECTED.items() if "error" not in answer])
def test_counts_and_marks(case, device, runtime):
    answer = EXPECTED[case]
    est = costmodel.estimate(FOLDER / f"{case}.onnx", device, runtime=runtime)
    assert est.macs == answer["macs"]
    assert est.parameters == answer.get("parameters", est.parameters)
    # The CUDA provider and TensorRT have no kernel for dynamic quantisation, which their estimates must say.
    missing = ("CUDA provider leaves", "TensorRT cannot build")
    marked = [name for name, why in est.inaccurate_nodes.items() if not any(m in why[0] for m in missing)]
    assert marked == ([answer["inaccurate"]] if "inaccurate" in answer else [])
    assert est.latency_s > 0
    assert est.nodes["time_s"].sum() == pytest.approx(est.kernels["time_s"].sum())


@pytest.mark.parametrize("case", [name for name, answer in EXPECTED.items() if "error" in answer])
def test_errors_name_the_cause(case):
    with pytest.raises(costmodel.CostModelError) as raised:
        costmodel.estimate(FOLDER / f"{case}.onnx", "l4")
    assert all(word in str(raised.value).lower() for word in EXPECTED[case]["error"])
