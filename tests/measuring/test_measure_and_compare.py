import pickle

import networkx as nx
import numpy as np
import onnx
import pytest

import costmodel
from costmodel.calibration.cpu.datasheet import host_device
from costmodel.measuring.session import Runnable
from tests.builders import info, model, node, stored
from tests.runtimes.onnxruntime.cases import CASES

pytest.importorskip("onnxruntime")
HOST = host_device("host")


def layer():
    graph = nx.DiGraph([("x", "mm"), ("w", "mm"), ("mm", "act")])
    graph.add_node("x", op="Input", shape=("batch", 64))
    graph.add_node("w", op="Weight", shape=(64, 32))
    graph.add_node("mm", op="MatMul", inputs=["x", "w"])
    graph.add_node("act", op="Softmax")
    return graph


def test_a_weight_free_graph_is_measured():
    run = costmodel.measure(layer(), batch=4, runs=3)
    assert list(run.kernels["op"]) == ["MatMul", "Softmax"] and run.shapes["act"] == (4, 32)
    assert len(run.run_times_s) == 3 and run.latency_s == min(run.run_times_s) and run.setup_s > 0


def test_a_file_whose_external_weights_are_gone_is_measured(tmp_path):
    path = tmp_path / "model.onnx"
    onnx.save(CASES["conv_residual"](), path, save_as_external_data=True, location="gone")
    (tmp_path / "gone").unlink()
    with pytest.warns(UserWarning, match="made-up weights"):
        run = costmodel.measure(path, runs=1, ranges=True)
    assert np.isfinite(run.ranges.select_dtypes(float)).all(axis=None)


def test_real_shapes_settle_sizes_that_depend_on_data():
    graph = model([node("NonZero", "x", "found"), node("Neg", "found", "y")], [info("x", [5])])
    graph.graph.output[0].type.tensor_type.elem_type = onnx.TensorProto.INT64
    run = costmodel.measure(graph, inputs={"x": np.array([0, 1, 0, 2, 0], "float32")}, runs=1)
    settled = costmodel.estimate(graph, HOST, shapes=run.shapes)
    assert costmodel.estimate(graph, HOST).inaccurate_nodes and not settled.inaccurate_nodes
    assert settled.tensors["shape"]["y"] == (1, 2)


def test_ranges_are_of_the_given_inputs():
    graph = model([node("Mul", "x,w", "y")], [info("x", [2])], weights=[stored("w", np.float32(3))])
    run = costmodel.measure(graph, inputs={"x": np.array([-1, 2], "float32")}, runs=1, ranges=True)
    assert (run.ranges.loc["y", "minimum"], run.ranges.loc["y", "maximum"]) == (-3, 6)


def test_a_graph_too_large_for_the_machine_is_refused_first():
    with pytest.raises(costmodel.CostModelError, match="memory"):
        costmodel.measure(layer(), batch=10**11)


@pytest.mark.parametrize("name", ["conv_residual", "spelt_out_block", "dynamically_quantized"])
def test_kernels_join_through_fusion_and_the_gap_adds_up(name):
    graph = CASES[name]()
    est, run = costmodel.estimate(graph, HOST, threads=1), costmodel.measure(graph, runs=2)
    comparison = costmodel.compare(est, run)
    assert comparison.matched_share == pytest.approx(1) and comparison.level == "node"
    assert comparison.error == pytest.approx(est.latency_s / run.latency_s - 1)
    assert sum(comparison.gap_parts_s.values()) == pytest.approx(comparison.gap_s)
    assert comparison.table["measured_s"].sum() == pytest.approx(run.kernel_sum_s)


@pytest.mark.parametrize(
    ("options", "cause"),
    [({"batch": 2}, "shapes"), ({"threads": 2}, "threads"), ({"runtime": "plain"}, "runtime")],
)
def test_unlike_settings_are_warned_of(options, cause):
    est = costmodel.estimate(layer(), "ryzen-5950x", **{"batch": 4, "threads": 1} | options)
    with pytest.warns(UserWarning, match=f"The {cause} differ"):
        costmodel.compare(est, costmodel.measure(layer(), batch=4, runs=1))


def test_a_kernel_that_was_not_predicted_is_a_visible_row(tmp_path):
    path = tmp_path / "times.csv"
    path.write_text("name,time_us\nmm,50\nact,25\nmystery,25\n")
    comparison = costmodel.compare(costmodel.estimate(layer(), "l4", batch=4), costmodel.read_profile(path))
    assert comparison.matched_share == pytest.approx(0.75) and comparison.basis == "kernels"
    assert comparison.gap_parts_s["unmatched_kernels"] == pytest.approx(-25e-6)


def test_two_estimates_give_a_speed_up_and_a_row_a_node():
    half, full = (costmodel.estimate("resnet50", "l4", batch=32, dtype=dtype) for dtype in ("float16", None))
    comparison = costmodel.compare(half, full)
    assert comparison.speedup == full.latency_s / half.latency_s
    assert comparison.memory_change_bytes == half.peak_memory_bytes - full.peak_memory_bytes
    assert list(comparison.table.index) == list(full.nodes.index)


def product(dtype="float32", width=64, rows=4, activation="Relu"):
    nodes = [node("MatMul", "x,w", "p"), node(activation, "p", "y")]
    graph = model(nodes, [info("x", [rows, 64])], weights=[stored("w", np.ones((64, width), dtype))])
    for end in (*graph.graph.input, *graph.graph.output):
        end.type.tensor_type.elem_type = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    return graph


@pytest.mark.parametrize(
    ("other", "cause"),
    [
        ({"dtype": "float16"}, "precision"),
        ({"width": 32}, "parameters"),
        ({"rows": 8}, "shapes"),
        ({"activation": "Tanh"}, "operators"),
    ],
)
@pytest.mark.parametrize("kinds", ["ee", "em", "mm"])
def test_another_model_is_warned_of(kinds, other, cause):
    def result(kind, graph):
        return costmodel.estimate(graph, HOST, threads=1) if kind == "e" else costmodel.measure(graph, runs=1)

    pair = result(kinds[0], product()), result(kinds[1], product(**other))
    with pytest.warns(UserWarning) as warned:
        costmodel.compare(*pair)
    assert any(f"The {cause} differ" in str(each.message) for each in warned)


@pytest.mark.filterwarnings("error:The .* differ")
@pytest.mark.parametrize("name", ["conv_residual", "spelt_out_block", "dynamically_quantized"])
def test_the_same_model_is_not(name):
    graph = CASES[name]()
    est = costmodel.estimate(graph, HOST, threads=1)
    for other in (costmodel.measure(graph, runs=1), costmodel.estimate(graph, "l4", runtime="tensorrt")):
        assert not [note for note in costmodel.compare(est, other).notes if " differ" in note]


def test_more_threads_than_processors_are_warned_of(monkeypatch):
    monkeypatch.setattr("costmodel.measuring.api.usable_processors", lambda: 1)
    with pytest.warns(UserWarning, match="2 threads shared"):
        assert "2 threads shared" in costmodel.measure(product(), threads=2, runs=1).notes[0]


@pytest.mark.parametrize("part", ["real_shapes", "trace_origins", "value_ranges"])
def test_a_later_failure_keeps_the_timings(part, monkeypatch):
    def full_disk(*_):
        raise OSError("No space left on device")

    monkeypatch.setattr(f"costmodel.measuring.onnxruntime.timing.{part}", full_disk)
    with pytest.warns(UserWarning, match="was timed, but.*No space"):
        run = costmodel.measure(product(), runs=3, ranges=True)
    assert len(run.run_times_s) == 3 and "Latency" in str(run)


def test_a_provider_that_compiles_is_not_asked_to_save_its_graph(monkeypatch):
    monkeypatch.setattr("costmodel.measuring.onnxruntime.timing._RUN_NODE_BY_NODE", ())
    opened, open_session = [], Runnable.open
    monkeypatch.setattr(Runnable, "open", lambda *args, **kw: opened.append(kw) or open_session(*args, **kw))
    assert not costmodel.measure(product(), runs=1).kernels.empty
    assert not any("optimized_model_filepath" in settings for settings in opened)


def test_results_can_be_pickled():
    run = costmodel.measure(product(), runs=1, ranges=True)
    for result in (run, costmodel.compare(costmodel.estimate(product(), HOST, threads=1), run)):
        assert pickle.loads(pickle.dumps(result)).to_dict() == result.to_dict()
