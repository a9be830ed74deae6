import random

import pytest

import costmodel
from costmodel import Cluster, CostModelError, Part, estimate, estimate_pipeline, size_device
from costmodel.hardware.spec_keys import changed
from tests.builders import ROUND, Graph
from tests.runtimes.test_accelerator import block, products, random_chip


def stated(flops=1e6, size=1e6):
    g = Graph(name="work")
    g.add_node("only", flops=flops, bytes=size)
    return g


def test_the_least_that_suffices_by_hand():
    assert size_device(stated(), ROUND, "memory_bandwidth_gb_s", latency_s=1e-3) == ROUND.replace(
        memory_bandwidth_gb_s=1
    )
    assert size_device(stated(), ROUND, "peak_tflops.fp32", runs_per_s=300).peak_tflops == {"float32": 3e-4}
    assert size_device(stated(), ROUND, "launch_us", latency_s=3.005e-4).launch_us == 200
    needed_gib = estimate(block(), ROUND).peak_memory_bytes / 2**30
    assert needed_gib <= size_device(block(), ROUND, "memory_gib").memory_gib <= 1.01 * needed_gib


@pytest.mark.parametrize("key", ["memory_bandwidth_gb_s", "on_chip_mib", "peak_tflops.float32", "arrays"])
@pytest.mark.parametrize("seed", range(6))
def test_it_meets_the_limit_and_with_three_percent_less_it_does_not(seed, key):
    draw = random.Random(seed)
    graph, chip = products(*(draw.randint(8, 300) for _ in range(4))), random_chip(draw).replace(overlap=0.0)
    few, many = (1, 16) if key == "arrays" else (1e-4, 10)
    slow_s, fast_s = (estimate(graph, changed(chip, {key: value})).latency_s for value in (few, many))
    limit_s = draw.uniform(fast_s, slow_s)
    sized = size_device(graph, chip, key, latency_s=limit_s)
    value = sized.peak_tflops["float32"] if "." in key else getattr(sized, key)
    less = changed(chip, {key: value - 1 if key == "arrays" else 0.97 * value})
    assert estimate(graph, sized).latency_s <= limit_s < estimate(graph, less).latency_s


@pytest.mark.parametrize(
    ("chip", "key", "limits", "message"),
    [
        (ROUND, "memory_bandwidth_gb_s", {"latency_s": 5e-5}, r"takes 0\.0001 s.* bound by compute"),
        (ROUND, "peak_tflops.float32", {"runs_per_s": 2e4}, r"makes 1e\+04 runs a second.* bound by memory"),
        (ROUND.replace(launch_us=900), "memory_bandwidth_gb_s", {"latency_s": 5e-4}, "bound by launch"),
        (ROUND, "on_chip_mib", {"latency_s": 1}, "on_chip_mib does not bound this model"),
        (ROUND, "on_chip_mib", {}, "Give latency_s or runs_per_s"),
        (ROUND, "dataflow", {"latency_s": 1}, "no amount that can be sized"),
        (ROUND, "bandwidth", {"latency_s": 1}, "no key 'bandwidth'"),
        (ROUND, "arrays", {"latency_s": -1}, "positive number"),
    ],
)
def test_where_nothing_suffices_it_says_why(chip, key, limits, message):
    with pytest.raises(CostModelError, match=message):
        size_device(stated(), chip, key, **limits)


def test_a_model_that_does_not_fit_is_bound_by_that():
    with pytest.raises(CostModelError, match="does not fit in memory"):
        size_device(block(), ROUND.replace(memory_gib=1e-6), "memory_bandwidth_gb_s", latency_s=1)


def test_a_cluster_comes_back_with_its_accelerator_sized_or_names_what_falls_back():
    board = Cluster(
        {"cpu": "rpi5", "npu": ROUND.replace(operators=["Conv", "Relu"], peak_tflops={"float32": 1})}
    )
    sized = size_device(block(), board, "memory_bandwidth_gb_s", latency_s=1e-3, placement={"*": "npu"})
    assert 0.98e-3 < estimate(block(), sized, placement={"*": "npu"}).latency_s <= 1e-3
    with pytest.raises(CostModelError, match="These fall back to the CPU: MaxPool"):
        size_device(block(), board, "memory_bandwidth_gb_s", latency_s=1e-6, placement={"*": "npu"})


def test_a_pipeline_is_sized_as_a_whole():
    parts = [stated(), Part(stated(size=3e6), 3)]
    sized = size_device(parts, ROUND, "memory_bandwidth_gb_s", latency_s=0.00501)
    assert sized.memory_bandwidth_gb_s == 2 and estimate_pipeline(parts, sized).latency_s == pytest.approx(
        0.005
    )


def test_a_size_that_rests_on_inaccurate_nodes_comes_with_a_warning():
    with pytest.warns(UserWarning, match="lacks the operator MaxPool"):
        size_device(block(), ROUND.replace(operators=["Conv", "Relu"]), "memory_bandwidth_gb_s", latency_s=1)


@pytest.mark.parametrize(("name", "key"), [("rpi5", "cores"), ("t4", "sms"), ("rpi5", "clock_mhz")])
def test_a_chips_peaks_follow_its_cores_and_its_clock(name, key):
    graph, chip = products(1024, 1024, rows=4096), costmodel.device(name).replace(power_w=None)
    sized = size_device(graph, chip, key, latency_s=0.7 * estimate(graph, chip).latency_s)
    scale = getattr(sized, key) / getattr(chip, key)
    assert 1.2 < scale < 2.5
    assert sized.peak_tflops["float32"] == pytest.approx(scale * chip.peak_tflops["float32"])


def test_a_peak_that_the_arrays_cannot_reach_is_explained():
    chip = ROUND.replace(array=(8, 8), clock_mhz=100)
    with pytest.raises(CostModelError, match="size arrays or clock_mhz"):
        size_device(products(256, 256), chip, "peak_tflops.float32", latency_s=1e-3)
