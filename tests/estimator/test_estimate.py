import copy
import json
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor

import networkx as nx
import numpy as np
import pytest

import costmodel
from costmodel import CostModelError, Estimate, Estimator, OpCost, estimate
from costmodel.common import cache
from costmodel.estimator.sources import checked_graph_of
from tests.builders import ROUND, Graph


def mlp(rows="batch"):
    g = Graph()
    g.op("relu", "Relu", g.op("mm", "MatMul", g.input("x", rows, 8), g.weight("w", 8, 16)))
    return g


def with_custom_op():
    g = mlp(4)
    g.op("after", "Relu", g.op("custom", "Mystery", "relu"))
    return g


def test_the_graph_of_the_manual():
    g = nx.DiGraph()
    g.add_node("x", op="Input", shape=("batch", 1024), dtype="float16")
    g.add_node("w", op="Weight", shape=(1024, 4096), dtype="float16")
    g.add_node("mm", op="MatMul", inputs=["x", "w"])
    g.add_node("post", flops=2e9, bytes=8e6)
    g.add_edges_from([("x", "mm"), ("w", "mm"), ("mm", "post")])
    before = copy.deepcopy(g)
    est = estimate(g, "h100-sxm", dims={"batch": 8})
    assert nx.utils.graphs_equal(g, before)
    assert (est.macs, est.flops) == (8 * 1024 * 4096, 2 * 8 * 1024 * 4096 + 2 * 10**9)
    assert (est.parameters, est.weight_bytes, est.fits) == (1024 * 4096, 2 * 1024 * 4096, True)
    assert tuple(est.tensors.loc["mm"]) == ((8, 4096), "float16", 8 * 4096 * 2)
    assert set(est.nodes.index) == set(g)
    assert est.interval_s is None and not est.inaccurate_nodes


def test_an_unbound_dimension_counts_as_one_and_marks_what_follows():
    est = estimate(mlp(), ROUND)
    assert (est.macs, list(est.inaccurate_nodes), est.inaccurate_share) == (128, ["mm", "relu"], 1)
    assert "2 of 4 nodes are inaccurate" in str(est)
    assert "dims={'batch': N}" in str(est)
    for option in ({"batch": 3}, {"dims": {"batch": 3}}, {"shapes": {"x": (3, 8)}}):
        bound = estimate(mlp(), ROUND, strict=True, **option)
        assert (bound.macs, bound.dims) == (3 * 128, {"batch": 3})


def test_strict_raises_with_the_fix():
    with pytest.raises(CostModelError, match=r"'mm'.*dims="):
        estimate(mlp(), ROUND, strict=True)


def test_a_mismatch_is_an_error_unless_a_guess_may_be_to_blame():
    g = mlp()
    g.nodes["x"]["shape"] = ("batch", 9)
    with pytest.raises(CostModelError, match="'mm'"):
        estimate(g, ROUND)
    g.nodes["x"]["shape"] = (2, "features")
    assert "dims={'features': N}" in estimate(g, ROUND).inaccurate_nodes["mm"][0]


def test_an_op_without_a_rule_is_charged_its_bytes():
    est = estimate(with_custom_op(), ROUND)
    assert est.nodes.loc["custom", "bytes"] == 2 * 4 * 16 * 4
    assert list(est.inaccurate_nodes) == ["custom", "after"]
    assert any("rules=" in reason for reason in est.inaccurate_nodes["custom"])


def test_a_users_rule_gives_work_and_shapes():
    def mystery(node):
        rows, width = node.input_shapes[0]
        return OpCost(macs=rows * width, bytes=1000, output_shapes=[(rows, 2)])

    est = estimate(with_custom_op(), ROUND, rules={"Mystery": mystery}, strict=True)
    assert tuple(est.nodes.loc["custom", ["macs", "flops", "bytes"]]) == (64, 128, 1000)
    assert est.tensors.loc["after", "shape"] == (4, 2)


@pytest.mark.parametrize("device", ["l4", "ryzen-5950x", ROUND])
def test_a_users_rule_overrides_a_built_in_one_for_that_call(device):
    estimator = Estimator(device)
    changed = estimator.estimate(mlp(4), rules={"MatMul": lambda node: OpCost(macs=10**12)})
    plain = estimator.estimate(mlp(4))
    assert (changed.macs, plain.macs) == (10**12, 512)
    assert changed.latency_s > 100 * plain.latency_s


@pytest.mark.parametrize(
    "answer", [5, OpCost(macs=-1), OpCost(flops=float("nan")), OpCost(4, 4), OpCost(output_shapes=(4, 2))]
)
def test_a_rules_bad_answer_names_the_node(answer):
    with pytest.raises(CostModelError, match="'custom'"):
        estimate(with_custom_op(), ROUND, rules={"Mystery": lambda node: answer})


def test_the_users_own_time_model():
    est = estimate(mlp(4), ROUND, runtime="plain", op_estimator=lambda cost, device: (cost.macs, 2.0))
    assert list(est.kernels["time_s"]) == [512, 2]
    with pytest.raises(CostModelError, match="op_estimator"):
        estimate(mlp(4), ROUND, op_estimator=lambda cost, device: (-1, 0))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dim": {}}, "Did you mean 'dims'"),
        ({"dims": {"bach": 2}}, "Did you mean 'batch'"),
        ({"dims": {"batch": -2}}, "whole number"),
        ({"dims": {"batch": 2.5}}, "whole number"),
        ({"dims": {"batch": 2}, "batch": 3}, "contradicts"),
        ({"batch": 0}, "batch"),
        ({"shapes": {"mmm": (1, 16)}}, "Did you mean 'mm'"),
        ({"shapes": {"x": (1, 2, 8)}}, "form"),
        ({"values": {"x": "yes"}}, "number"),
        ({"outputs": ["rellu"]}, "Did you mean 'relu'"),
        ({"outputs": []}, "empty"),
        ({"dtype": "flaot16"}, "Did you mean 'float16'"),
        ({"runtime": "tensor-rt"}, "Did you mean 'tensorrt'"),
        ({"policy": "first"}, "first-ready"),
        ({"threads": 0}, "threads"),
        ({"rules": {"Relu": 1}}, "function"),
    ],
)
def test_bad_options_name_the_cause(options, message):
    with pytest.raises(CostModelError, match=message):
        estimate(mlp(), ROUND, **options)


@pytest.mark.parametrize(
    ("source", "message"),
    [("resnet5", "Did you mean 'resnet50'"), ("no/model.onnx", "no file"), (".", "folder"), (3, "not a int")],
)
def test_bad_graph_sources(source, message):
    with pytest.raises(CostModelError, match=message):
        estimate(source, ROUND)


def test_an_existing_file_wins_over_a_zoo_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "resnet50").write_bytes(b"")
    with pytest.raises(CostModelError, match="empty"):
        estimate("resnet50", ROUND)


def test_an_edit_is_seen_by_the_same_estimator():
    g, estimator = mlp(), Estimator(ROUND, batch=2)
    first = estimator.estimate(g)
    g.nodes["w"]["shape"] = (8, 32)
    second = estimator.estimate(g)
    assert second.to_dict() == estimate(g, ROUND, batch=2).to_dict()
    assert (first.tensors.loc["relu", "shape"], second.tensors.loc["relu", "shape"]) == ((2, 16), (2, 32))


EDITS = [
    lambda g: g.nodes["relu"].update(op="Softmax", attrs={"axis": 0}),
    lambda g: g.nodes["relu"]["attrs"].update(axis=1),
    lambda g: g.op("extra", "Add", "mm", "relu"),
    lambda g: g.nodes["extra"]["inputs"].__setitem__(0, "relu"),
    lambda g: g.nodes["mm"].update(outputs=["renamed"]),
    lambda g: g.nodes["w"].update(value=np.zeros((8, 16), "float32")),
    lambda g: g.op("flat", "Reshape", "extra", g.constant("target", np.array([4, -1]))),
    lambda g: g.nodes["target"]["value"].__setitem__(0, 8),
    lambda g: g.task("opaque", 1),
    lambda g: g.add_edge("flat", "opaque"),
    lambda g: g.remove_node("flat"),
]


def test_every_kind_of_edit_in_place_is_seen():
    g, estimator = mlp(2), Estimator(ROUND)
    before = estimator.estimate(g).to_dict()
    for index, edit in enumerate(EDITS):
        edit(g)
        after = estimator.estimate(g).to_dict()
        assert after == estimate(g, ROUND).to_dict()
        assert after != before or index in (1, 5)
        before = after
    g.remove_node("mm")
    with pytest.raises(CostModelError, match="'mm' is no node"):
        estimator.estimate(g)


def test_the_cache_is_bounded(monkeypatch):
    monkeypatch.setattr(cache, "_MOST_ENTRIES", 1000)
    monkeypatch.setattr(cache, "_MOST_ITEMS", 1000)
    estimator = Estimator(ROUND)
    assert [estimator.estimate(mlp(), batch=n).macs for n in range(1, 200)] == list(range(128, 25600, 128))
    assert len(estimator._cache.table("shapes")) < 100
    assert len(estimator._cache._results) < 12


def test_an_estimate_survives_json_and_pickle():
    est = estimate(with_custom_op(), "l4", dtype="float16", include_transfers=True)
    for again in (Estimate.from_dict(json.loads(json.dumps(est.to_dict()))), pickle.loads(pickle.dumps(est))):
        assert again.to_dict() == est.to_dict()
        assert str(again) == str(est)
        assert again.kernels.equals(est.kernels)


def test_the_cost_graph_carries_the_columns_and_can_be_updated():
    graph = estimate(mlp(), ROUND, batch=1).cost_graph()
    assert set(graph.edges) == set(mlp().edges)
    graph.nodes["mm"]["mine"] = "kept"
    est = estimate(mlp(), ROUND, batch=4)
    assert est.cost_graph(into=graph) is graph
    columns = est.nodes.loc["mm"].to_dict()
    assert graph.nodes["mm"] == {**columns, "estimated_time_s": columns["time_s"], "mine": "kept"}


def test_counts_past_64_bits_stay_exact():
    g = Graph()
    g.op("mm", "MatMul", g.input("x", 2**30 + 1, 2**30), g.weight("w", 2**30, 2**30))
    for device in (ROUND, "l4", "ryzen-5950x"):
        est = estimate(g, device)
        assert est.macs == est.nodes["macs"].sum() == 2**90 + 2**60


def test_an_empty_graph_and_empty_tensors_take_no_time():
    assert estimate(nx.DiGraph(), ROUND).latency_s == 0
    est = estimate(mlp(), ROUND, dims={"batch": 0})
    assert (est.macs, est.tensors.loc["relu", "shape"]) == (0, (0, 16))


@pytest.mark.parametrize("runtime", ["onnxruntime", "pytorch", "pytorch-compile", "tensorrt"])
def test_work_and_tensors_do_not_depend_on_the_runtime(runtime):
    graph = costmodel.load("mobilenet_v2")
    plain, other = (estimate(graph, "l4", runtime=name) for name in ("plain", runtime))
    assert (other.macs, other.parameters) == (plain.macs, plain.parameters)
    assert other.tensors.equals(plain.tensors)
    assert other.nodes["time_s"].sum() == pytest.approx(other.kernels["time_s"].sum())


def test_threads_may_share_an_estimator():
    def chain(length):
        g = Graph()
        last = g.input("x", "batch", 16)
        for index in range(length):
            last = g.op(f"n{index}", "Relu" if index % 2 else "Tanh", last)
        return g

    graphs, estimator = [chain(length) for length in (20, 30, 40, 50)], Estimator("l4", dtype="float16")
    calls = [(graphs[index % 4], index % 7 + 1) for index in range(200)]
    expected = {
        call: estimate(call[0], "l4", batch=call[1], dtype="float16").to_dict() for call in set(calls)
    }
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as pool:
            found = list(pool.map(lambda call: estimator.estimate(call[0], batch=call[1]).to_dict(), calls))
    finally:
        sys.setswitchinterval(interval)
    assert found == [expected[call] for call in calls]


def test_like_devices_share_their_kernels():
    checked, first = checked_graph_of(mlp()), Estimator("l4", dtype="float16")
    runs = [estimator.estimate(checked, batch=4)._run for estimator in (first, first.on("h100-sxm"))]
    assert runs[0].lowered is runs[1].lowered and runs[0].latency_s != runs[1].latency_s
