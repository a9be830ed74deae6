"""What the reports say agrees with the result, in whichever format."""

import json

import pytest

import costmodel
from costmodel import serving
from costmodel.reports.html.folding import MOST_BOXES, boxes_of, fold
from costmodel.reports.html.graph import graph_data
from costmodel.reports.overviews import charts_of, overview_of
from tests.builders import Graph
from tests.reports.results import SMALL_LLM, awkward_graph, result_of


def totals(result):
    return {breakdown.title: breakdown.total for breakdown in overview_of(result).breakdowns}


def charts(result):
    return {chart.title: chart for chart in charts_of(result)}


def trained(**options):
    graph = costmodel.zoo.causal_lm(SMALL_LLM, seq=128)
    return costmodel.estimate(graph, "h100-sxm", batch=8, dtype="bfloat16", training=True, **options)


@pytest.mark.parametrize(
    ("kind", "title", "figure"),
    [
        ("estimate", "Time by what bounds it", "latency_s"),
        ("simulation", "The mean request", "mean_s"),
        ("llm_estimate", "The whole answer", "total_time_s"),
        ("llm_estimate", "Memory", "peak_memory_bytes"),
        ("llm_simulation", "The mean request", "latency_s"),
        ("pipeline_estimate", "Time by part", "latency_s"),
    ],
)
def test_the_parts_of_a_bar_add_up(kind, title, figure):
    assert totals(result_of(kind))[title] == pytest.approx(getattr(result_of(kind), figure))


@pytest.mark.parametrize("kind", ["simulation", "plan", "pipeline_estimate"])
def test_inaccurate_nodes_stay_marked(kind):
    assert "no rule" in result_of(kind)._repr_html_()


@pytest.mark.parametrize("kind", ["simulation", "llm_estimate", "llm_simulation", "pipeline_estimate"])
def test_a_saved_report_has_the_same_charts_and_a_damaged_one_is_refused(kind, tmp_path):
    path = result_of(kind).report(tmp_path / "a.json")
    assert charts_of(costmodel.read_report(path)) == charts_of(result_of(kind)) != []
    path.write_text(json.dumps(json.loads(path.read_text()) | {"digest": {}}))
    with pytest.raises(costmodel.CostModelError, match="damaged"):
        costmodel.read_report(path)


def test_a_failure_comes_before_any_figure(tmp_path):
    config = tmp_path / "config.pbtxt"
    config.write_text("max_batch_size: 1")
    results = {
        "past capacity": serving.simulate(config, lambda size: 1.0, serving.Poisson(10, 2)),
        "Nothing meets": serving.plan(awkward_graph("batch"), "l4", 1, 1e-9, runtime="pytorch", dtype=[None]),
        "No deployment": serving.plan_llm(SMALL_LLM, "l4", rate=1, ttft_s=1e-9, time_per_token_s=1e-9),
    }
    for words, result in results.items():
        assert words in overview_of(result).warnings[0] and words in result._repr_html_()
        charts_of(result)


def test_the_flame_graph_and_the_peak_account_for_everything():
    est = costmodel.estimate("resnet50", "l4", batch=8)
    drawn, tables = charts(est), overview_of(est).tables
    assert sum(drawn["Time by module"].traces[0]["values"]) == pytest.approx(est.kernels["time_s"].sum())
    assert tables["By module"]["time_s"]["layer1"] == est.module_tree()["time_s"]["layer1"]
    assert tables["At the memory peak"]["bytes"].sum() == est.peak_memory_bytes - est.weight_bytes
    assert (
        drawn["Live at the memory peak"].traces[0]["picks"][0][0] == tables["At the memory peak"]["name"][0]
    )


def test_a_training_step_shows_its_phases_and_kinds_of_memory():
    step = trained()
    drawn = charts(step)
    assert totals(step)["Time by phase"] == pytest.approx(step.latency_s)
    assert [trace["name"] for trace in drawn["Timeline"].traces] == ["forward", "backward", "optimizer"]
    assert max(drawn["Memory over time"].traces[-1]["y"]) * 2**30 == pytest.approx(step.peak_memory_bytes)
    modules = [dict(view["facts"]).get("module", "") for view in graph_data(step)["views"]]
    assert {module.partition(".")[0] for module in modules} - {"optimizer"} == {"", "forward", "backward"}


def test_a_parallel_step_shows_each_stage():
    step = trained(parallel=costmodel.Parallel(dp=2, pp=2))
    drawn = charts(step)
    assert "communication" in [trace["name"] for trace in drawn["Timeline"].traces]
    stages = [
        sum(parts) * 2**30 for parts in zip(*(t["x"] for t in drawn["Memory by stage"].traces), strict=True)
    ]
    assert stages == pytest.approx(list(step.memory["peak_bytes"] + step.memory["reserve_bytes"]))


def test_a_sweep_has_a_chart_against_each_key_of_the_spec():
    spec = {"memory_bandwidth_gb_s": [100, 200], "memory_gib": [0.5, 2]}
    titles = charts(costmodel.sweep(awkward_graph(), "l4", spec=spec))
    assert sum(title.startswith("Latency against") for title in titles) == 2


def test_a_sweep_with_a_graph_that_takes_no_time_has_a_page(tmp_path):
    idle = Graph(name="idle")
    idle.op("same", "Identity", idle.input("x", 4))
    table = costmodel.sweep([idle, awkward_graph()], ["l4", "t4"], runtime="plain")
    assert table["latency_s"][0] == 0 and len(charts(table)["Throughput a second"].traces[0]["x"]) == 2
    assert "Cost against latency" in costmodel.write_report(table, tmp_path / "a.html").read_text()


def folded(modules):
    """A chain, with a node in each of the modules."""
    paths = {node: tuple(filter(None, module.split("."))) for node, module in enumerate(modules)}
    return fold(paths, [[node - 1] * bool(node) for node in paths], [1.0] * len(paths))


def test_loose_nodes_never_hide_the_modules_between_them():
    root = folded([*["enc"] * 50, *[""] * 60, *["flow"] * 50, *[""] * 3, *["dec"] * 50])
    assert [box.path for box in boxes_of(root)] == [("enc",), (), ("flow",), (), ("dec",)]


def test_a_module_that_is_entered_twice_makes_no_cycle():
    root = folded([*["head"] * 30, *["body"] * 30, *["head"] * 30])
    assert [box.path for box in boxes_of(root)] == [("head",), ("body",), ("head",)]


def test_every_node_is_in_one_box_and_no_view_is_crowded():
    parts, leaves = [folded([f"h.{node // 7}.{'ab'[node % 2]}" for node in range(5000)])], []
    for part in parts:
        boxes = boxes_of(part)
        assert len(boxes) <= MOST_BOXES
        parts += [box for box in boxes if box.children]
        leaves += [box.nodes[0] for box in boxes if not box.children]
    assert sorted(leaves) == list(range(5000))
