"""Each command once, as a user would type it."""

import io
import json
from contextlib import redirect_stdout

import onnx
import pytest

import costmodel
from costmodel.cli import main
from tests.runtimes.onnxruntime.cases import CASES
from tests.zoo.test_zoo import CONFIG


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    onnx.save(CASES["conv_residual"](), "моя модель.onnx")

    def printed(*arguments):
        assert main(arguments) == 0, capsys.readouterr().err
        return capsys.readouterr().out

    return printed


def test_a_saved_report_prints_as_the_estimate_did(run):
    first = run("estimate", "моя модель.onnx", "-d", "l4", "--table", "order", "--report", "a.json")
    assert "allocations" in first and run("report", "a.json", "--table", "order") == first


def test_every_command_gives_a_fix_as_a_flag(run):
    text = "g (float[batch, n] x) => (float[batch, n] y) { y = Relu(x) }"
    onnx.save(onnx.helper.make_model(onnx.parser.parse_graph(text)), "free.onnx")
    for command in [
        "estimate free.onnx -d l4 --batch 2 --report a.json",
        "report a.json",
        "sweep free.onnx -d l4 --batch 1,2",
    ]:
        printed = run(*command.split())
        assert "--dim n=N" in printed and "dims=" not in printed
    assert "dims={'n': N}" in run("estimate", "free.onnx", "-d", "l4", "--json")
    bound = run("estimate", "free.onnx", "-d", "l4", "--dim", "n=2", "--batch", "2")
    assert "batch=2" in bound and "--dim" not in bound


def test_a_name_that_the_output_cannot_hold_is_escaped(run):
    with redirect_stdout(io.TextIOWrapper(io.BytesIO(), encoding="cp1252")) as output:
        run("estimate", "моя модель.onnx", "-d", "l4")
    output.seek(0)
    assert output.readline().startswith(r"\u043c\u043e\u044f ")


def test_measure_then_compare(run):
    pytest.importorskip("onnxruntime")
    measured = json.loads(run("measure", "моя модель.onnx", "--runs", "2", "--json", "--report", "run.json"))
    command = ["compare", "моя модель.onnx", "-d", "ryzen-5950x", "--threads", "1", "--profile", "run.json"]
    assert json.loads(run(*command, "--json"))["measured_s"] == measured["latency_s"]


def test_sweep_gives_one_table_with_or_without_jobs(run):
    command = ["sweep", "resnet50", "-d", "t4", "-d", "l4", "--batch", "1,8", "--price", "l4=0.8", "--json"]
    assert run(*command, "--jobs", "2") == run(*command)


def test_llm(run, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    assert "Time to first token" in run("llm", "config.json", "-d", "l4", "--weight-bits", "4")
    assert json.loads(run("llm", "config.json", "-d", "l4", "--json"))["parameters"] == 134_515_008


def test_a_printed_spec_is_utf8_whatever_the_locale(run, tmp_path):
    spec = costmodel.device("l4").replace(notes="Zoë's карта")
    with open("printed.toml", "w", encoding="cp1252") as output, redirect_stdout(output):
        run("devices", str(spec.save(tmp_path / "mine.toml")))
    assert costmodel.device("printed.toml") == spec
