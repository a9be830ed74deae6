"""What an accelerator lacks. The CPU is a roofline too, ten times as slow, behind a link of 1 GB/s."""

import random

import pytest

import costmodel
from costmodel import Cluster, CostModelError, estimate
from tests.builders import ROUND, Graph, round_device
from tests.generated import random_model

CPU = round_device(name="host", kind="cpu", memory_bandwidth_gb_s=1, peak_tflops={"float32": 1, "float16": 1})
NPU = round_device(name="npu", peak_tflops={"float32": 10}, operators=["matmul"])
ON_NPU = {"placement": {"*": "npu"}}


def board(npu=NPU):
    return Cluster({"cpu": CPU, "npu": npu}, link_gb_s=1, link_latency_s=0)


def model():
    """The results are 4,000 bytes."""
    g = Graph()
    first = g.op("first", "MatMul", g.input("x", 10, 100), g.weight("w", 100, 100))
    turned = g.op("turned", "Reshape", g.op("erf", "Erf", first), g.constant("shape", [1, 10, 100]))
    g.op("second", "MatMul", turned, "w")
    return g


def test_an_operator_falls_back_with_its_transfers_and_is_named_with_its_cost(tmp_path):
    est = estimate(model(), board(), runtime="plain", **ON_NPU)
    assert list(est.nodes["device"][["first", "erf", "turned", "second"]]) == ["npu", "cpu", "cpu", "npu"]
    assert est.latency_s == pytest.approx(2 * 4.8e-6 + 8e-6 + 2 * 4e-6) and not est.inaccurate_nodes
    assert est.fallbacks[["op", "device", "to", "reason"]].values.tolist() == [
        ["Erf", "npu", "cpu", "operator"],
        ["Reshape", "npu", "cpu", "view"],
    ]
    assert list(est.fallbacks[["time_s", "transfer_s"]].sum()) == pytest.approx([8e-6, 8e-6])
    assert "npu lacks the operator of 1 node" in str(est) and "1 Erf (12" in str(est)
    assert costmodel.read_report(est.report(tmp_path / "cost.json")).fallbacks.equals(est.fallbacks)


def test_a_type_falls_back_too():
    halves = round_device(name="npu", peak_tflops={"float16": 10})
    assert set(estimate(model(), board(halves), **ON_NPU).fallbacks["reason"]) == {"type", "view"}
    assert estimate(model(), board(halves), dtype="float16", **ON_NPU).fallbacks.empty


@pytest.mark.parametrize("device", [NPU, Cluster({"npu": NPU, "other": NPU})])
def test_with_no_cpu_it_is_marked_even_inside_a_fused_kernel(device):
    options = ON_NPU if isinstance(device, Cluster) else {}
    est = estimate(model(), device, **options)
    assert list(est.inaccurate_nodes) == ["erf"] and est.fallbacks.empty
    assert "cannot run as it is: npu lacks the operator Erf" in str(est)
    with pytest.raises(CostModelError, match="strict"):
        estimate(model(), device, strict=True, **options)


def test_what_the_compiler_folds_or_recognises_needs_no_listing():
    convolutions = ["Conv", "Relu", "Add", "MaxPool", "GlobalAveragePool", "Gemm"]
    integer = round_device(peak_tflops={"int8": 4}, operators=convolutions)
    assert estimate("resnet50", board(integer), dtype="int8", **ON_NPU).fallbacks.empty
    g = model()
    g.op("silu", "Mul", g.op("gate", "Sigmoid", "second"), "second")
    assert list(estimate(g, NPU.replace(operators=["MatMul", "Erf", "Silu"])).inaccurate_nodes) == []
    assert list(estimate(g, NPU.replace(operators=["MatMul", "Erf"])).inaccurate_nodes) == ["gate", "silu"]


def test_the_floats_around_int8_are_the_accelerators_even_beside_a_cpu():
    mixed = round_device(peak_tflops={"int8": 4, "float16": 2})
    est = estimate("bert_base", board(mixed), dtype="int8", placement={"*": "npu", "pooler*": "cpu"})
    assert est.fallbacks.empty and set(est.kernels["device"]) == {"cpu", "npu"}


def test_what_falls_back_from_an_int8_model_runs_as_the_cpu_would_run_it():
    g = model()
    g.op("gelu", "Gelu", "second")
    npu = NPU.replace(peak_tflops={"int8": 4, "float16": 2}, operators=["MatMul", "Erf"])
    kernels = estimate(g, Cluster({"cpu": "rpi5", "npu": npu}), dtype="int8", **ON_NPU).kernels
    on_cpu = kernels[kernels["lane"] == "cpu"]
    assert list(on_cpu["op"]) == ["Cast", "Gelu", "Cast"] and on_cpu["dtype"].iloc[1] == "float32"


def test_a_misspelt_operator_is_pointed_out():
    notes = estimate(model(), NPU.replace(operators=["MatMull"])).notes
    assert any("'MatMull', which is no built-in operator. Did you mean 'MatMul'" in note for note in notes)


def test_auto_keeps_an_accelerator_from_what_it_lacks():
    slow = round_device(name="slow", memory_bandwidth_gb_s=0.1)
    est = estimate(model(), Cluster({"npu": NPU, "slow": slow}), placement="auto")
    assert est.nodes["device"]["erf"] == "slow" and not est.inaccurate_nodes


@pytest.mark.parametrize("seed", range(10))
def test_auto_is_never_worse_than_the_best_device_that_runs_it_alone(seed):
    draw, graph = random.Random(seed), random_model(seed)
    npu = round_device(
        name="npu",
        array=(16, 16),
        on_chip_mib=0.05,
        launch_us=draw.choice([0, 5]),
        memory_gib=draw.choice([1e-7, 1]),
        operators=draw.choice([None, ["Conv", "MatMul", "Relu"]]),
        peak_tflops={"int8": 2, "float16": 1, "float32": 1},
    )
    devices, dtype = {"cpu": "rpi5", "npu": npu, "gpu": "t4"}, draw.choice([None, "int8"])
    alone = [estimate(graph, device, dtype=dtype) for device in devices.values()]
    best_s = min(
        e.latency_s for e in alone if e.fits is not False and "npu lacks" not in str(e.inaccurate_nodes)
    )
    together = estimate(graph, Cluster(devices), dtype=dtype, placement="auto")
    assert together.fits is not False and together.latency_s <= best_s * (1 + 1e-9)


def test_runs_follow_one_another_at_the_pace_of_the_busiest_lane():
    g = Graph()
    g.task("c", 1, g.task("b", 3, g.task("a", 1)))
    pair = Cluster({"a": ROUND, "b": ROUND}, link_latency_s=0)
    est = estimate(g, pair, placement={"*": "a", "b": "b"})
    assert (est.latency_s, est.runs_per_s, est.to_dict()["runs_per_s"]) == pytest.approx((5, 1 / 3, 1 / 3))
    for device in (ROUND, "rpi5"):
        alone = estimate(model(), device)
        assert alone.runs_per_s == pytest.approx(1 / alone.latency_s)
    launched = estimate(model(), "t4")
    assert 1 <= launched.runs_per_s * launched.latency_s < 2
