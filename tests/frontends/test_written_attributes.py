"""Nothing that a user wrote on a networkx graph is dropped in silence."""

import networkx as nx
import pytest

from costmodel import CostModelError, estimate, load
from tests.builders import ROUND, Graph


def layer():
    g = Graph()
    g.op("y", "MatMul", g.input("x", "batch", 8), g.weight("w", 8, 16))
    g.task("post", 1e-6, "y")
    return g


def seconds(graph):
    return estimate(graph, ROUND, batch=4).latency_s


@pytest.mark.parametrize(
    ("name", "data", "remedy"),
    [
        *(
            ("y", {key: 3}, "time_s")
            for key in ("time", "cost", "latency_ms", "Duration", "exec_time_us", "weight")
        ),
        ("post", {"latency": "3 ms"}, "time_s"),
        ("post", {"memory": 1e6}, "output_bytes"),
        ("post", {"peak_memory_mb": 1}, "output_bytes"),
        ("post", {"gflops": 2}, "flops"),
        ("post", {"attrs": {"flops": 3}}, "rules="),
        ("post", {"shape": ("batch", 4)}, "numbers"),
        ("post", {"shape": (4,), "output_bytes": 3}, "16 bytes"),
        ("post", {"outputs": ["a", "b"]}, "one output"),
        ("y", {"shape": (4, 17)}, r"make it \(4, 16\)"),
        ("y", {"shape": (64,)}, r"make it \(4, 16\)"),
        ("y", {"dtype": "float16"}, "Cast"),
        ("y", {"value": 3}, "attrs"),
        ("x", {"attrs": {"dtype": "float16"}}, "directly"),
        ("w", {"bytes": 1e6}, "shape"),
        ("w", {"inputs": ["x"]}, "no operator"),
    ],
)
def test_a_node_attribute_that_would_be_ignored_is_refused(name, data, remedy):
    g = layer()
    g.nodes[name].update(data)
    with pytest.raises(CostModelError, match=f"'{name}'.*{remedy}"):
        seconds(g)


@pytest.mark.parametrize(
    ("data", "remedy"),
    [
        *(({key: 1e6}, "output_bytes") for key in ("bytes", "weight", "size", "size_mb")),
        ({"shape": (4, 4)}, "shape"),
        ({"dtype": "float16"}, "output"),
        ({"latency_s": 1e-3}, "link_latency_s"),
        ({"port": 1}, "inputs"),
    ],
)
def test_an_edge_attribute_that_would_be_ignored_is_refused(data, remedy):
    g = layer()
    g.edges["y", "post"].update(data)
    with pytest.raises(CostModelError, match=f"'y' -> 'post'.*{remedy}"):
        seconds(g)


@pytest.mark.parametrize(
    ("key", "remedy"), [("batch_size", "batch="), ("dtype", "dtype="), ("opset", "opsets=")]
)
def test_a_graph_attribute_that_would_be_ignored_is_refused(key, remedy):
    g = layer()
    g.graph[key] = 8
    with pytest.raises(CostModelError, match=remedy):
        seconds(g)


def test_users_own_data_and_true_statements_change_nothing():
    g = layer()
    g.graph.update(author="me", version=3)
    g.nodes["y"].update(label="fc", pos=(0, 1), size=30, cost="high", timestamp=1.7e9, measured_time_s=1)
    g.nodes["y"].update(shape=("batch", 16), dtype="fp32")
    g.nodes["x"].update(color="red", attrs={}, inputs=[])
    g.edges["x", "y"].update(weight=1, label="activations", width=2)
    assert seconds(g) == seconds(layer())


def test_opaque_work_has_the_shape_that_it_states():
    g = layer()
    g.nodes["post"].update(shape=(2, 8), dtype="float16")
    g.op("z", "MatMul", "post", g.weight("v", 8, 3, dtype="float16"))
    assert estimate(g, ROUND, batch=4).tensors.loc["z", "shape"] == (2, 3)


def test_an_unknown_operator_has_the_shape_that_it_states():
    g = layer()
    g.nodes[g.op("z", "Mine", "y")].update(shape=("batch", 2), dtype="int8")
    assert tuple(estimate(g, ROUND, batch=4).tensors.loc["z", ["shape", "dtype"]]) == ((4, 2), "int8")


def test_parallel_edges_need_their_order():
    g = nx.MultiDiGraph([("x", "y"), ("x", "y")])
    g.add_node("x", op="Input", shape=("batch", 8))
    g.add_node("y", op="Concat", attrs={"axis": 1})
    with pytest.raises(CostModelError, match=r"parallel.*inputs"):
        seconds(g)
    g.nodes["y"]["inputs"] = ["x", "x"]
    assert estimate(g, ROUND, batch=4).tensors.loc["y", "shape"] == (4, 16)


@pytest.mark.parametrize("build", [layer, lambda: load("mobilenet_v2")])
def test_an_annotated_graph_can_be_estimated_again(build):
    g = build()
    first = estimate(g, ROUND, batch=4)
    again = estimate(first.cost_graph(into=g), ROUND, batch=4)
    assert (again.flops, again.latency_s) == (first.flops, pytest.approx(first.latency_s))
