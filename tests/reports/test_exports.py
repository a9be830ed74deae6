import csv
import json
import os

import pandas as pd
import pytest

import costmodel
from costmodel.reports.overviews import KINDS
from tests.reports.results import NAMES, awkward_graph, result_of

EST = costmodel.estimate(awkward_graph(), "l4")


@pytest.mark.parametrize("kind", KINDS)
def test_json_opens_whole(kind, tmp_path):
    result = result_of(kind)
    opened = costmodel.read_report(costmodel.write_report(result, tmp_path / "a.json"))
    if kind == "sweep":
        pd.testing.assert_frame_equal(opened, result)
    else:
        assert opened.to_dict() == result.to_dict() and str(opened) == str(result)


def test_a_newer_report_is_refused(tmp_path):
    path = EST.report(tmp_path / "a.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format": 99}))
    with pytest.raises(costmodel.CostModelError, match="newer"):
        costmodel.read_report(path)


def test_the_trace_has_a_slice_for_each_kernel(tmp_path):
    events = json.loads(EST.report(tmp_path / "a.trace.json").read_text())["traceEvents"]
    slices = [event for event in events if event["ph"] == "X"]
    assert {event["name"] for event in slices} == set(NAMES)
    assert max(event["ts"] + event["dur"] for event in slices) == pytest.approx(1e6 * EST.latency_s, abs=0.01)


def test_the_cost_graph_parses_with_tensorflows_schema(tmp_path):
    schema = pytest.importorskip("tensorboard.compat.proto.cost_graph_pb2")
    from google.protobuf import text_format

    parsed = text_format.Parse(EST.report(tmp_path / "a.pbtxt").read_text(), schema.CostGraphDef())
    first, second, third = (next(node for node in parsed.node if node.name == name) for name in NAMES)
    assert second.inaccurate and not first.inaccurate
    assert third.input_info[0].preceding_node == second.id
    assert (first.output_info[0].size, first.output_info[0].alias_input_port) == (64 * 256 * 4, -1)


def test_graphviz_reads_the_dot_file(tmp_path):
    graph = pytest.importorskip("pygraphviz").AGraph(str(EST.report(tmp_path / "a.dot")))
    assert (len(graph), graph.number_of_edges()) == (len(EST.nodes), len(EST.edges))


@pytest.mark.parametrize("kind", KINDS)
def test_names_stay_text(kind, tmp_path):
    result = result_of(kind)
    with costmodel.write_report(result, tmp_path / "a.csv").open(encoding="utf-8-sig", newline="") as file:
        assert not any(cell.startswith("=") for row in csv.reader(file) for cell in row)
    from markdown_it import MarkdownIt

    text = costmodel.write_report(result, tmp_path / "a.md").read_text()
    shown = [MarkdownIt().enable("table").render(text), result._repr_html_()]
    assert not any(tag in html for html in shown for tag in ("<img", "<b>model", "<i>", "<a "))


def test_a_failed_write_leaves_the_old_file(tmp_path, monkeypatch):
    path = tmp_path / "a.json"
    path.write_text("old")

    def full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "replace", full)
    with pytest.raises(costmodel.CostModelError, match="No space"):
        EST.report(path)
    assert path.read_text() == "old" and list(tmp_path.iterdir()) == [path]


def test_an_unknown_suffix_lists_the_formats(tmp_path):
    with pytest.raises(costmodel.CostModelError, match=r"\.html"):
        EST.report(tmp_path / "a.pdf")


def test_a_saved_sweep_keeps_its_failures_and_its_order_when_keys_are_sorted(tmp_path):
    table = costmodel.sweep([awkward_graph(), "absent.onnx"], "l4", shapes={"x": [(1, 256), (2, 256)]})
    table.attrs["interrupted"] = True
    path = costmodel.write_report(table, tmp_path / "a.json")
    data = json.loads(path.read_text())
    path.write_text(json.dumps(data, sort_keys=True))
    opened = costmodel.read_report(path)
    pd.testing.assert_frame_equal(opened, table)
    assert opened["fits"].tolist() == [True, True, None, None]
    text = costmodel.write_report(opened.convert_dtypes(), tmp_path / "a.md").read_text()
    assert "interrupted" in text and r"\[2, 256\]" in text
    data["points"][0]["pareto"] = "false"
    path.write_text(json.dumps(data))
    with pytest.raises(costmodel.CostModelError, match="pareto"):
        costmodel.read_report(path)
