"""What qualifies a figure reaches the reader in every format."""

import json
from html import unescape

import pytest

import costmodel
from costmodel.cli import main
from tests.builders import Graph, round_device


def free_graph():
    graph = Graph(name="free")
    graph.op("y", "MatMul", graph.input("x", "seq", 256), graph.weight("w", 256, 256))
    return graph


def shown(result, form, folder):
    if form in ("text", "notebook"):
        return str(result) if form == "text" else unescape(result._repr_html_())
    if form == "html":
        pytest.importorskip("plotly")
        pytest.importorskip("pygraphviz")
    text = costmodel.write_report(result, folder / f"a.{form}").read_text()
    return unescape(text.partition("<body>")[2].partition("<script")[0]) if form == "html" else text


FORMS = ["text", "notebook", "md", "html", "dot", "pbtxt", "trace.json"]


@pytest.mark.parametrize("form", FORMS)
def test_a_guessed_size_comes_before_the_latency(form, tmp_path):
    estimate = costmodel.estimate(free_graph(), "l4")
    text = shown(estimate, form, tmp_path)
    assert text.index("guessed size") < text.index("dims={'seq'") < text.index(" us") and "likely" not in text
    assert "guessed" not in shown(costmodel.estimate(free_graph(), "l4", dims={"seq": 8}), form, tmp_path)


@pytest.mark.parametrize("form", ["md", "html"])
def test_a_sweep_says_it_first_too(form, tmp_path):
    text = shown(costmodel.sweep(free_graph(), ["l4", "t4"]), form, tmp_path)
    assert text.index("2 of 2 points rest on a guessed size") < text.index("Inaccurate")


@pytest.mark.parametrize("form", FORMS)
def test_a_result_near_the_memory_limit_says_so(form, tmp_path):
    peak_gib = costmodel.estimate(free_graph(), round_device(), dims={"seq": 8}).peak_memory_bytes / 2**30
    for room, is_near in ((1.01, True), (2, False)):
        estimate = costmodel.estimate(free_graph(), round_device(memory_gib=room * peak_gib), dims={"seq": 8})
        assert ("of the limit" in " ".join(shown(estimate, form, tmp_path).split())) == is_near


@pytest.mark.parametrize(
    ("flags", "conditions"),
    [
        ("", "pytorch, no CUDA graph, TF32 convolutions"),
        ("--cuda-graph --dtype float32", "pytorch, CUDA graph, float32, TF32 off"),
        ("--runtime tensorrt --no-cuda-graph", "tensorrt, no CUDA graph, TF32"),
    ],
)
def test_the_conditions_say_how_it_was_launched(flags, conditions, capsys):
    assert main(f"estimate mobilenet_v2 -d l4 {flags}".split()) == 0
    printed = capsys.readouterr().out
    assert f"({conditions}, batch=1)" in printed and "usable of 24 GiB" in printed


def test_sweep_takes_the_cuda_graph_flag(capsys):
    for flag, replayed in (("--cuda-graph", True), ("--no-cuda-graph", False)):
        assert main(["sweep", "mobilenet_v2", "-d", "l4", "--json", flag]) == 0
        (row,) = json.loads(capsys.readouterr().out)
        estimate = costmodel.estimate("mobilenet_v2", "l4", cuda_graph=replayed)
        assert (row["cuda_graph"], row["latency_s"]) == (replayed, estimate.latency_s)
