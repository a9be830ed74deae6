import json

import numpy as np
import onnx
import pytest

import costmodel
from costmodel.cli import main
from tests.measuring.test_measure_and_compare import product


@pytest.fixture(autouse=True)
def models(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(product(), "small.onnx")
    onnx.save(product(width=4096), "wide.onnx")


def test_two_models_are_two_estimates_and_the_second_is_the_baseline(capsys):
    assert main(["compare", "small.onnx", "wide.onnx", "-d", "rpi5", "--json"]) == 0
    printed = capsys.readouterr()
    small, wide = (costmodel.estimate(name, "rpi5").latency_s for name in ("small.onnx", "wide.onnx"))
    assert json.loads(printed.out)["speedup"] == pytest.approx(wide / small)
    assert "The parameters differ" in printed.err


def test_a_spec_s_threads_are_lowered_to_the_machine_s(capsys, monkeypatch):
    monkeypatch.setattr("costmodel.measuring.this_machine.usable_processors", lambda: 1)
    assert main(["compare", "small.onnx", "-d", "epyc-7742", "--runs", "1", "--json"]) == 0
    printed = capsys.readouterr()
    assert [json.loads(printed.out)[side]["threads"] for side in ("subject", "reference")] == [1, 1]
    assert "64 threads and this machine 1" in printed.err


def test_a_table_that_fails_keeps_the_timings(capsys, monkeypatch):
    def refuse(*_):
        raise costmodel.CostModelError("No such table.")

    monkeypatch.setattr("costmodel.reports.text.tables.table_text", refuse)
    assert main(["measure", "small.onnx", "--runs", "1", "--table", "op"]) != 0
    assert "Latency" in capsys.readouterr().out


@pytest.mark.parametrize(
    "command",
    ["profile p.csv", "compare small.onnx p.csv -d l4", "measure small.onnx --runs 1 --inputs p.csv"],
)
def test_an_input_is_never_overwritten(command, tmp_path, capsys):
    table = tmp_path / "p.csv"
    with table.open("wb") as file:
        np.savez(file, x=np.ones((4, 64), "float32")) if "--inputs" in command else file.write(
            b"name,ms\np,1\n"
        )
    before = table.read_bytes()
    assert main([*command.split(), "--report", "p.csv"]) != 0
    assert table.read_bytes() == before and "input" in capsys.readouterr().err
