import json

import pandas as pd
import pytest

from costmodel import serving
from costmodel.cli import main
from tests.serving.triton.helpers import RECORDINGS

PROBE = RECORDINGS / "probe_grow"
STATS = str(PROBE / "stats.json")
MEASURED = ["serving", "simulate", str(PROBE), "--batch-stats", STATS]


def test_a_planned_config_can_be_simulated(tmp_path, capsys):
    path, model = str(tmp_path / "план config.pbtxt"), ["-d", "l4", "--dtype", "float16", "--rate", "50"]
    goal = ["--p99-s", "0.1", "--price", "L4=0.8", "--runtime", "tensorrt", "--write-config", path]
    assert main(["serving", "plan", "mobilenet_v2", *model, *goal]) == 0
    out, err = capsys.readouterr()
    assert "Cheapest" in out and "1 x l4" in out and "Wrote" in err
    assert main(["serving", "simulate", path, "--model", "mobilenet_v2", *model, "--json"]) == 0
    data = json.loads(capsys.readouterr().out)
    assert data["conditions"] == "tensorrt, float16" and data["p99_s"] < 0.1
    assert data["stats"]["model_stats"][0]["inference_count"] == data["outcomes"]["ok"]


def test_a_plan_that_fails_writes_no_config(tmp_path, capsys):
    command = ["serving", "plan", "mobilenet_v2", "-d", "l4", "--rate", "1", "--p99-s", "1e-6"]
    assert main([*command, "--write-config", str(tmp_path)]) == 2
    assert "Nearest: 1 x l4" in capsys.readouterr().out and not list(tmp_path.iterdir())


def test_a_replay_beside_its_server(tmp_path, capsys):
    files = [f"--write-{name}={tmp_path / name}" for name in ("requests", "stats", "metrics")]
    assert main([*MEASURED, "--replay", str(PROBE / "requests.csv"), "--compare", STATS, *files]) == 0
    count = serving.read_stats(STATS).model["execution_count"]
    assert f"execution count {count} {count}" in " ".join(capsys.readouterr().out.split())
    assert serving.read_stats(tmp_path / "stats").model["execution_count"] == count
    assert pd.read_csv(tmp_path / "requests").batch_id.nunique() == count
    assert "nv_inference_exec_count" in (tmp_path / "metrics").read_text()


def test_an_output_is_checked_first_and_never_replaces_an_input(tmp_path, capsys):
    text = (PROBE / "config.pbtxt").read_text()
    (tmp_path / "config.pbtxt").write_text(text)
    simulate = ["serving", "simulate", str(tmp_path), "--batch-stats", STATS, "--rate", "1"]
    plan = ["serving", "plan", "mobilenet_v2", "-d", "l4", "--rate", "1", "--p99-s", "1"]
    assert main([*simulate, "--write-stats", str(tmp_path / "config.pbtxt")]) == 2
    assert main([*simulate, "--write-stats", str(tmp_path / "absent" / "stats.json")]) == 2
    assert main([*plan, "--write-config", str(tmp_path)]) == 2
    assert not capsys.readouterr().out and (tmp_path / "config.pbtxt").read_text() == text


def test_clients_and_stats(capsys):
    assert main([*MEASURED, "--clients", "4", "--duration-s", "5"]) == main(["serving", "stats", STATS]) == 0
    out = capsys.readouterr().out
    assert "p99" in out and "queue mean" in out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (MEASURED, "exactly one of --rate, --clients, --replay"),
        ([*MEASURED, "--rate", "1", "--clients", "1"], "exactly one of --rate"),
        ([*MEASURED, "--rate", "1", "-d", "l4"], "exactly one of --device"),
        ([*MEASURED, "--rate", "nan"], "rate must be"),
        ([*MEASURED, "--rate", "1e9"], "limit"),
        ([*MEASURED, "--rate", "1", "--dtype", "int8"], "do not apply"),
        (["serving", "simulate", str(PROBE), "--rate", "1", "-d", "l4"], "Name the model's graph"),
        (["serving", "simulate", "absent.pbtxt", "--rate", "1", "-d", "l4"], "absent.pbtxt"),
    ],
)
def test_mistakes_are_one_line(arguments, message, capsys):
    assert main(arguments) == 2
    out, err = capsys.readouterr()
    assert not out and message in err and err.count("\n") == 1


def test_a_plan_takes_lists_and_both_commands_write_reports(tmp_path, capsys):
    plan = ["serving", "plan", "mobilenet_v2", "-d", "l4", "--rate", "1", "--p99-s", "1", "--json"]
    ways = ["--dtype", "float16,stored", "--runtime", "tensorrt,pytorch"]
    assert main([*plan, *ways, "--report", str(tmp_path / "plan.json")]) == 0
    best = json.loads(capsys.readouterr().out)["best"]
    assert (best["runtime"], best["dtype"]) == ("tensorrt", "float16")
    assert main([*MEASURED, "--clients", "4", "--report", str(tmp_path / "run.json")]) == 0
    printed = capsys.readouterr().out
    assert main(["report", str(tmp_path / "run.json")]) == 0 and capsys.readouterr().out == printed
    assert main(["report", str(tmp_path / "plan.json")]) == 0 and "1 x l4" in capsys.readouterr().out
    assert main([*plan, "--report", str(tmp_path / "plan.dot")]) == 2 and not capsys.readouterr().out
