"""The commands and flags for those who design a chip."""

import json

import pytest

import costmodel
from costmodel import Cluster, Part
from costmodel.cli import main
from tests.builders import Graph, round_device

NPU = round_device(name="npu", operators=["MatMul"], peak_tflops={"float32": 1})
BOARD = Cluster({"npu": NPU, "cpu": "rpi5"})


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    NPU.save("npu.toml")
    g = Graph(name="step")
    first = g.op("first", "MatMul", g.input("x", "past", 100), g.weight("w", 100, 100))
    g.op("second", "MatMul", g.op("erf", "Erf", first), "w")
    costmodel.save_graph(g, "step.onnx")
    costmodel.save_graph(g, "step,v=2.onnx")


@pytest.fixture
def printed(capsys):
    def run(line, status=0):
        assert main(line.split()) == status
        out, err = capsys.readouterr()
        return err if status else json.loads(out) if "--json" in line else out

    return run


@pytest.mark.parametrize(
    ("flags", "placement"),
    [("", {"*": "npu"}), ("--place sec*=cpu", {"*": "npu", "sec*": "cpu"}), ("--place auto", "auto")],
)
def test_fallback_and_place_stand_for_a_cluster(printed, flags, placement):
    expected_s = costmodel.estimate("step.onnx", BOARD, dims={"past": 64}, placement=placement).latency_s
    line = f"step.onnx -d npu.toml --dim past=64 --fallback rpi5 {flags} --json"
    assert printed(f"estimate {line}")["latency_s"] == expected_s
    assert printed(f"sweep {line}")[0]["latency_s"] == expected_s
    assert printed(f"pipeline {line}")["latency_s"] == expected_s


def test_a_pipelines_parts_grow_and_repeat(printed):
    parts = [Part("step.onnx", 3, dims={"past": 9}, name="a"), Part("step.onnx", dims={"past": range(1, 41)})]
    line = "pipeline step.onnx,repeats=3,past=9,name=a step.onnx,past=1..40 -d t4"
    assert printed(f"{line} --json") == costmodel.estimate_pipeline(parts, "t4").to_dict()
    assert printed(f"{line} --report p.json") == printed("report p.json")
    assert "step" in printed("pipeline step,v=2.onnx -d t4 --dim past=1")


def test_size_prints_the_value_and_writes_the_spec(printed):
    sized = costmodel.size_device(
        "step.onnx", BOARD, "memory_bandwidth_gb_s", latency_s=1e-3, dims={"past": 8}, placement={"*": "npu"}
    ).devices["npu"]
    line = "-d npu.toml --fallback rpi5 --key memory_bandwidth_gb_s --latency-s 0.001"
    text = printed(f"size step.onnx --dim past=8 {line} -o sized.toml")
    assert text.startswith(f"memory_bandwidth_gb_s = {sized.memory_bandwidth_gb_s:g} meets")
    assert costmodel.device("sized.toml") == sized
    assert (
        printed(f"size step.onnx,past=8,repeats=2 {line} --json")["value"] > 2 * sized.memory_bandwidth_gb_s
    )


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("estimate step.onnx -d t4 --fallback rpi5", "whose kind is accelerator"),
        ("estimate step.onnx -d npu.toml --place auto", "Name that with --fallback"),
        ("estimate step.onnx -d npu.toml --fallback rpi5 --place erf=gpu", "which the cluster lacks"),
        ("pipeline step.onnx,past=9..1 -d t4", "smaller one first"),
        ("pipeline step.onnx,past=1..4,repeats=3 -d t4", "one number of runs"),
        (
            "size step.onnx -d npu.toml --key launch_us --latency-s 1e-9 -o sized.toml",
            "No value of launch_us",
        ),
    ],
)
def test_mistakes_are_named(printed, line, message):
    assert message in printed(line, 2)


def test_a_server_prints_what_padding_costs(printed, tmp_path):
    pytest.importorskip("tritonclient")
    (tmp_path / "config.pbtxt").write_text("max_batch_size: 4 dynamic_batching {}")
    (tmp_path / "requests.csv").write_text("send_s,seq_len\n0,16\n1,48\n")
    line = "serving simulate config.pbtxt --model bert_base -d l4 --replay requests.csv --pad-to 64,128"
    assert "Padding      50% of the elements" in printed(line)
