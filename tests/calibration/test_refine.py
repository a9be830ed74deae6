import json
import pickle

import onnx
import pytest

import costmodel
from costmodel.cli import main
from costmodel.hardware.cpu_fit import CpuFit
from costmodel.profiles.kernel_times import TimedKernel, kernel_table
from costmodel.timing.cpu.model import costs_ns
from tests.builders import Graph, round_device
from tests.measuring.test_measure_and_compare import product

CPU = costmodel.device("ryzen-5950x")


def network(width, rows=64, layers=6):
    graph = Graph(name=f"net{width}")
    x, inner = graph.input("x", rows, width), width
    for layer in range(layers):
        outer = width * (1 + layer % 3) + 16 * layer
        x = graph.op(f"fc{layer}", "MatMul", x, graph.weight(f"w{layer}", inner, outer))
        x, inner = graph.op(f"softmax{layer}", "Softmax", x), outer
    return graph


def profile_on(truth, graph, added_s=0.0, stalled=None, **options):
    """What a profiler that adds `added_s` to each kernel would record, if the device were `truth`."""
    est = costmodel.estimate(graph, truth, **options)
    kernels = [
        TimedKernel(row.name, (row.time_s + added_s) * (30 if row.name == stalled else 1), row.op, row.nodes)
        for row in est.rows("kernels")
    ]
    return costmodel.Profile(
        name=est.name,
        source="csv",
        kernels=kernel_table(kernels),
        latency_s=est.latency_s,
        threads=est.threads,
    )


def comparisons(spec, truth, widths=(64, 192, 400), profiling=None, **options):
    return [
        costmodel.compare(
            costmodel.estimate(graph, spec, **options),
            profile_on(truth, graph, **(profiling or {}), **options),
        )
        for graph in map(network, widths)
    ]


def error(spec, truth, graph, **options):
    predicted_s, true_s = (costmodel.estimate(graph, each, **options).latency_s for each in (spec, truth))
    return abs(predicted_s / true_s - 1)


def slowed(prefix, factor):
    costs = {term: cost * factor for term, cost in costs_ns(CPU).items() if term.startswith(prefix)}
    return CPU.replace(fitted=CpuFit(cpu="x", runtime="onnxruntime", threads=1, cost_ns=costs))


@pytest.fixture(scope="module")
def refined_cpu():
    truth = slowed("softmax.", 3)
    return costmodel.refine(CPU, comparisons(CPU, truth, threads=1)), truth


def test_it_finds_the_kernels_that_are_slow_and_says_so(refined_cpu):
    better, truth = refined_cpu
    other = network(96, rows=900)
    assert error(CPU, truth, other, threads=1) > 0.15 and error(better, truth, other, threads=1) < 0.04
    record = better.refined
    assert next(iter(record.changes)) == "softmax.element"
    assert record.changes["softmax.element"] == pytest.approx(3, rel=0.2)
    assert (
        record.left_out_kernel_error < record.kernel_error_before / 3 and record.left_out_model_error < 0.05
    )
    assert "softmax.element" in str(record) and record.models == ("net64", "net192", "net400")


def test_the_result_is_an_ordinary_spec(refined_cpu, tmp_path):
    better, _ = refined_cpu
    assert costmodel.device(better.save(tmp_path / "mine.toml")) == better and better.datasheet() == CPU
    est = costmodel.estimate(network(64), better)
    assert est.threads == 1 and est.interval_s and not any("uncalibrated" in note for note in est.notes)
    other = costmodel.estimate(network(64), better, runtime="pytorch")
    assert any("refined under onnxruntime" in note for note in other.notes)


def test_the_measured_cpu_s_own_vectors_and_caches_replace_those_of_a_wrong_datasheet():
    facts = {key: getattr(CPU, key) for key in ("vector_bits", "isa", "l2_mib", "l3_mib")}
    wrong, truth = (
        costmodel.device("rpi5"),
        CPU.replace(clock_mhz=2400, cores=4, peak_tflops={"float32": 0.2}),
    )
    profile = profile_on(truth, "mobilenet_v2", threads=1)
    profile.cpu = facts
    found = costmodel.compare(costmodel.estimate("mobilenet_v2", wrong, threads=1), profile)
    better = costmodel.refine(wrong, found)
    assert (
        better.refined.corrected == ("vector_bits", "isa", "l3_mib", "peak_tflops") and better.isa == CPU.isa
    )
    assert better.refined.model_error_before == pytest.approx(abs(found.error), rel=0.02)
    assert "l3_mib" in str(better.refined) and error(better, truth, "resnet50", threads=1) < 0.05

    elsewhere = costmodel.Profile(**vars(profile) | {"cpu": facts | {"l2_mib": 2.0}})
    with pytest.raises(costmodel.CostModelError, match="Refine each alone"):
        costmodel.refine(wrong, [found, costmodel.compare(found._results[0], elsewhere)])


def test_a_right_spec_stays_as_it_is():
    better = costmodel.refine(CPU, comparisons(CPU, CPU, threads=1))
    assert error(better, CPU, "resnet50", threads=1) < 0.02


def test_kernels_that_were_not_measured_follow_the_machine():
    truth = slowed("", 2)
    assert (
        error(costmodel.refine(CPU, comparisons(CPU, truth, threads=1)), truth, "resnet50", threads=1) < 0.2
    )


def test_neither_the_profiler_s_overhead_nor_a_stalled_kernel_is_learnt():
    profiling = {"added_s": 8e-6, "stalled": "softmax2"}
    with pytest.warns(UserWarning, match="machine was idle"):
        better = costmodel.refine(CPU, comparisons(CPU, CPU, (32, 192, 400), profiling=profiling, threads=1))
    assert error(better, CPU, network(16, rows=2), threads=1) < 0.25  # 8 us a kernel would be 700%
    assert error(better, CPU, network(96, rows=900), threads=1) < 0.05


def test_the_measured_threads_count_whatever_was_estimated():
    with pytest.warns(UserWarning, match="threads differ"):
        found = costmodel.compare(
            costmodel.estimate(network(400), CPU), profile_on(CPU, network(400), threads=1)
        )
    assert error(costmodel.refine(CPU, found), CPU, network(300), threads=1) < 0.03


def test_a_bare_roofline_gets_efficiencies_and_a_launch_cost():
    bare = round_device(peak_tflops={"float32": 1})
    shares = {"compute_efficiency": {"gemm": 0.1}, "memory_efficiency": {"gemm": 0.8, "softmax": 0.25}}
    truth = bare.replace(refined={**shares, "launch_us": 20})
    softmax = Graph()
    softmax.op("y", "Softmax", softmax.input("x", 1000, 10))
    # 80 kB at a quarter of 10 GB/s, and the launch.
    assert costmodel.estimate(softmax, truth).latency_s == pytest.approx(32e-6 + 20e-6)
    better = costmodel.refine(bare, comparisons(bare, truth, (8, 64, 400), runtime="plain"), name="board")
    assert better.name == "board" and better.refined.launch_us == pytest.approx(20, rel=0.2)
    assert better.refined.compute_efficiency["gemm"] == pytest.approx(0.1, rel=0.1)
    assert error(better, truth, network(96, rows=900), runtime="plain") < 0.05


def test_a_gpu_learns_its_host_from_the_latency_and_its_memory_from_the_kernels():
    card = costmodel.device("t4")
    truth = card.replace(memory_bandwidth_gb_s=card.memory_bandwidth_gb_s * 0.7)
    found = [
        costmodel.compare(costmodel.estimate(graph, card), profile_on(truth, graph, host_cpu=2.0))
        for graph in (network(64), network(128, rows=40_000), network(256, rows=9000))
    ]
    better = costmodel.refine(card, found)
    for graph in (network(32, rows=4, layers=9), network(96, rows=100_000)):
        true_s = costmodel.estimate(graph, truth, host_cpu=2.0).latency_s
        assert costmodel.estimate(graph, card).latency_s < 0.95 * true_s
        assert costmodel.estimate(graph, better).latency_s == pytest.approx(true_s, rel=0.07)


def test_a_latency_alone_is_learnt_but_unchecked():
    est = costmodel.estimate(network(64), CPU, threads=1)
    timed = costmodel.Profile(name="log", source="csv", kernels=kernel_table([]), latency_s=2 * est.latency_s)
    with pytest.warns(UserWarning, match="unchecked"):
        better = costmodel.refine(CPU, costmodel.compare(est, timed))
    again = costmodel.estimate(network(64), better)
    assert again.latency_s == pytest.approx(timed.latency_s, rel=0.02) and again.interval_s is None


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_what_would_teach_wrong_times_is_refused():
    est, right = costmodel.estimate(network(64), CPU, threads=1), profile_on(CPU, network(64), threads=1)

    def with_profile(**changes):
        return costmodel.compare(est, costmodel.Profile(**vars(right) | changes))

    in_milliseconds = right.kernels.assign(time_s=right.kernels["time_s"] * 1e3)
    wrong = {
        "at least one": [],
        "takes what compare": [est],
        "two estimates": [costmodel.compare(est, est)],
        "was saved": [costmodel.Comparison.from_dict(with_profile().to_dict())],
        "or pickled": [pickle.loads(pickle.dumps(with_profile()))],
        "other kernels": [costmodel.compare(costmodel.estimate(network(64), "t4"), right)],
        "shapes differ": [with_profile(shapes={"x": (8, 64)})],
        "runtime='pytorch'": [with_profile(runtime="pytorch")],
        "unit": [with_profile(kernels=in_milliseconds)],
        "share no terms": [
            with_profile(),
            costmodel.compare(costmodel.estimate(network(64), CPU, runtime="plain"), right),
        ],
    }
    for message, given in wrong.items():
        with pytest.raises(costmodel.CostModelError, match=message):
            costmodel.refine(CPU, given)


def test_the_command_measures_or_reads_profiles(tmp_path, monkeypatch, capsys):
    pytest.importorskip("onnxruntime")
    monkeypatch.chdir(tmp_path)
    onnx.save(product(), "model.onnx")
    common = ["refine", "model.onnx", "-d", "ryzen-5950x", "--threads", "1", "-o", "mine.toml"]
    assert main([*common, "--runs", "2"]) == 0
    assert "Refined on" in capsys.readouterr().out and costmodel.device("mine.toml").refined.kernels

    est = costmodel.estimate("model.onnx", CPU, threads=1)
    rows = [f"{row.name},{row.op},{3e6 * row.time_s}" for row in est.rows("kernels")]
    (tmp_path / "times.csv").write_text("\n".join(["name,op,time_us", *rows]))
    assert main([*common, "--profile", "times.csv", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["refined"]["changes"]
    assert (
        costmodel.estimate("model.onnx", "mine.toml").kernels["time_s"].sum()
        > 2.5 * est.kernels["time_s"].sum()
    )
    assert main([*common, "--profile", "times.csv", "--profile", "times.csv"]) == 2
