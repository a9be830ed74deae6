"""Work that the user states, by a rule or on an opaque node, costs about what the operator does."""

import networkx as nx
import pytest

import costmodel
from costmodel import CostModelError, OpCost
from tests.builders import Graph

PRODUCTS = [(4096, 4096, 4096), (1, 8192, 8192), (16384, 256, 1024)]
TARGETS = [("h100-sxm", "float16"), ("t4", "float32"), ("ryzen-5950x", "float32")]


def product(op, m, k, n, dtype):
    graph = Graph()
    graph.op("y", op, graph.input("x", m, k, dtype=dtype), graph.weight("w", k, n, dtype=dtype))
    return graph


def opaque(**amounts):
    graph = Graph()
    graph.add_node("work", **amounts)
    return graph


@pytest.mark.parametrize(("device", "dtype"), TARGETS)
@pytest.mark.parametrize(("m", "k", "n"), PRODUCTS)
def test_a_rule_and_an_opaque_node_cost_about_what_the_product_does(m, k, n, device, dtype):
    real = costmodel.estimate(product("MatMul", m, k, n, dtype), device)
    rules = {"Mine": lambda node: OpCost(macs=m * k * n, output_shapes=[(m, n)])}
    ruled = costmodel.estimate(product("Mine", m, k, n, dtype), device, rules=rules)
    stated = costmodel.estimate(opaque(macs=m * k * n, bytes=real.nodes.bytes["y"], dtype=dtype), device)
    for other in (ruled, stated):
        assert other.macs == real.macs
        assert 0.5 < other.latency_s / real.latency_s < 2


def test_opaque_work_that_writes_nothing_takes_time_on_a_cpu():
    graph = opaque(flops=2e12, bytes=8e6)
    roofline_s = costmodel.estimate(graph, "ryzen-5950x", runtime="plain").latency_s
    assert roofline_s <= costmodel.estimate(graph, "ryzen-5950x").latency_s < 2 * roofline_s


def test_stated_flops_in_a_type_that_the_card_lacks_are_marked():
    assert costmodel.estimate(opaque(flops=1e9, dtype="bfloat16"), "t4").inaccurate_nodes


def test_flops_must_include_the_macs():
    with pytest.raises(CostModelError, match="two for each of the 10 macs"):
        costmodel.estimate(opaque(macs=10, flops=10), "t4")


def layer(**of_product):
    graph = Graph()
    x = graph.op("a", "MatMul", graph.input("x", 64, 64), graph.weight("w", 64, 64))
    x = graph.op("b", "MatMul", graph.op("relu", "Relu", x), graph.weight("v", 64, 64))
    graph.op("last", "Relu", graph.op("biased", "Add", x, graph.weight("bias", 64)))
    graph.nodes["b"].update(of_product)
    return graph


@pytest.mark.parametrize(
    ("device", "options"),
    [
        ("ryzen-5950x", {}),
        ("ryzen-5950x", {"dtype": "int8"}),
        ("ryzen-5950x", {"dtype": "float16"}),
        ("t4", {"runtime": "plain"}),
        ("t4", {"runtime": "tensorrt"}),
        ("t4", {"runtime": "tensorrt", "dtype": "int8"}),
        ("l4", {"runtime": "pytorch", "dtype": "amp-float16"}),
        ("l4", {"runtime": "pytorch-compile", "dtype": "float16", "weight_dtype": "int4"}),
        ("l4", {"training": True}),
        ("t4", {"op_estimator": lambda cost, device: (1e-9, 0)}),
    ],
)
def test_an_operator_takes_its_stated_time_once_and_keeps_its_counts(device, options):
    est = costmodel.estimate(layer(time_s=2.0), device, **options)
    assert est.latency_s == pytest.approx(2.0, rel=1e-3) and est.interval_s is None
    assert est.nodes.time_s["b"] == pytest.approx(2.0, rel=1e-3) and est.nodes.macs["b"] >= 64**3


def test_a_graph_of_times_alone_is_scheduled():
    graph = nx.DiGraph([("load", "left"), ("load", "right"), ("left", "join"), ("right", "join")])
    nx.set_node_attributes(graph, {"load": 1, "left": 2, "right": 3, "join": 0}, "time_s")
    assert costmodel.estimate(graph, "t4", runtime="plain").latency_s == 6
    two = costmodel.Cluster({"a": "t4", "b": "t4"})
    assert costmodel.estimate(graph, two, runtime="plain", placement="auto").latency_s == pytest.approx(
        4, 1e-3
    )


@pytest.mark.parametrize("suffix", ["onnx", "graphml"])
def test_a_stated_time_is_saved(suffix, tmp_path):
    graph = layer(time_s=2.0)
    graph.add_node("wait", time_s=1.0)
    saved = costmodel.save_graph(graph, tmp_path / f"layer.{suffix}")
    assert costmodel.estimate(saved, "t4").latency_s == pytest.approx(3.0, rel=1e-3)


def test_an_estimated_time_on_a_node_is_not_taken_as_stated_until_it_is_edited():
    graph = costmodel.estimate(layer(time_s=2.0), "rpi4").cost_graph(into=layer(time_s=2.0))
    fresh = costmodel.estimate(layer(time_s=2.0), "t4")
    assert costmodel.estimate(graph, "t4").latency_s == fresh.latency_s
    graph.nodes["a"]["time_s"] = 1.0
    assert costmodel.estimate(graph, "t4").latency_s == pytest.approx(3.0, rel=1e-3)


@pytest.mark.parametrize(("node", "time_s"), [("b", -1), ("b", "3 ms"), ("b", float("nan")), ("w", 1.0)])
def test_a_time_that_means_nothing_is_refused(node, time_s):
    graph = layer()
    graph.nodes[node]["time_s"] = time_s
    with pytest.raises(CostModelError, match="time_s"):
        costmodel.estimate(graph, "t4")


def test_a_time_model_tells_equal_kernels_apart_by_name_and_op():
    def from_a_table(cost, device):
        return {"a": 1.0, "b": 10.0}.get(cost.name, 100.0 * (cost.op == "Relu")), 0.0

    est = costmodel.estimate(layer(), "t4", runtime="plain", op_estimator=from_a_table)
    assert est.nodes.time_s[["a", "b", "relu", "biased"]].tolist() == [1, 10, 100, 0]
