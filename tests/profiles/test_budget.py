import json
from pathlib import Path

import onnx
import pytest

import costmodel
from costmodel.cli import main
from costmodel.profiles.budget import check_budget
from tests.builders import info, model, node, round_device, stored

pytestmark = pytest.mark.filterwarnings("ignore::costmodel.profiles.profile.MeasurementWarning")


def export(widths, first_number=0):
    """As an exporter writes it: numbered nodes, and weights that are named after their modules."""
    nodes, weights, value = [], [], "x"
    for layer, width in enumerate(widths):
        for part, shape in (("up", (64, width)), ("down", (width, 64))):
            weights.append(stored(f"layers.{layer}.{part}.weight", shape))
            name = f"node_{first_number + len(nodes)}"
            nodes.append(node("MatMul", f"{value},{weights[-1].name}", name, name))
            value = name
    return model(nodes, [info("x", ["batch", 64])], [value], weights)


def estimated(*arguments, **options):
    return costmodel.estimate(export(*arguments), "rpi5", **{"batch": 64, **options})


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(export([64, 64, 64]), "old.onnx")
    onnx.save(export([64, 256, 256], first_number=1), "new.onnx")


def run(name, *flags):
    return main(["estimate", name, "-d", "rpi5", "--batch", "64", *map(str, flags)])


def test_renumbered_nodes_are_matched_by_module():
    new, old = estimated([64, 256, 64], 1), estimated([64, 64, 64])
    comparison = costmodel.compare(new, old)
    assert comparison.share_by_level == {"module": 1.0}
    assert comparison.table.loc["node_3", "baseline_name"] == "node_2"
    gaps_s = comparison.by_module()["gap_s"]
    assert set(gaps_s.index[:2]) == {"layers.1.up", "layers.1.down"}
    assert gaps_s.sum() == pytest.approx(new.latency_s - old.latency_s)


def test_a_removed_node_keeps_its_row_when_another_takes_its_name():
    table = costmodel.compare(estimated([64], 2), estimated([64, 128])).table
    assert table.index.is_unique and table.loc["node_2 (baseline)", "level"] == ""


def test_each_limit_says_by_how_much():
    estimate = costmodel.estimate(export([64]), "l4", batch=1)
    budget = check_budget(
        estimate, max_latency_s=estimate.latency_s / 1.25, max_memory_gib=1, require_fit=True
    )
    assert not budget and budget.table["passed"].tolist() == [False, True, True]
    assert "(25.0%) over" in str(budget)
    assert check_budget(estimate, max_latency_s=estimate.latency_s, baseline=estimate, max_slowdown=1)


def test_what_does_not_fit_breaks_the_budget_and_an_unknown_size_is_refused():
    graph = export([64])
    assert not check_budget(costmodel.estimate(graph, round_device(memory_gib=1e-6)), require_fit=True)
    with pytest.raises(costmodel.CostModelError, match="memory_gib"):
        check_budget(costmodel.estimate(graph, round_device()), require_fit=True)


def test_a_baseline_of_another_batch_or_version_is_flagged(capsys):
    assert "batch was 128 and is 64" in str(
        check_budget(estimated([64]), baseline=estimated([64], batch=128))
    )
    saved = estimated([64, 64, 64]).report("old.json")
    saved.write_text(json.dumps(json.loads(saved.read_text()) | {"costmodel_version": "0.0.1"}))
    assert run("old.onnx", "--baseline", saved) == 0
    assert "saved by costmodel 0.0.1" in capsys.readouterr().out


@pytest.mark.parametrize("baseline", ["old.json", "old.onnx"])
def test_a_slower_model_exits_1_and_still_writes_its_reports(baseline, capsys):
    assert run("old.onnx", "--report", "old.json") == 0
    assert run("new.onnx", "--baseline", baseline, "--max-slowdown", 9) == 0
    assert run("new.onnx", "--baseline", baseline, "--report", "diff.md", "--report", "new.json") == 1
    assert "over the limit of 1.05 times" in capsys.readouterr().err
    assert r"| layers.\*.up | 2 |" in Path("diff.md").read_text()
    assert costmodel.read_report("new.json").latency_s == estimated([64, 256, 256]).latency_s


def test_json_holds_the_verdicts(capsys):
    assert run("old.onnx", "--max-memory-gib", 1e-9, "--json") == 1
    assert json.loads(capsys.readouterr().out)["budget"]["passed"] is False


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--max-slowdown", 1.1], "--baseline"),
        (["--max-latency-s", 0], "--max-latency-s"),
        (["--max-memory-gib", "nan"], "--max-memory-gib"),
        (["--baseline", "absent.json"], "absent.json"),
    ],
)
def test_a_mistake_is_no_broken_budget(flags, cause, capsys):
    assert run("old.onnx", *flags) == 2
    assert cause in capsys.readouterr().err


def test_each_side_says_all_of_how_it_was_estimated():
    step, run = (costmodel.estimate(export([64]), "l4", batch=8, training=on) for on in (True, None))
    this, baseline = str(costmodel.compare(step, run)).splitlines()[1:3]
    assert "training with adamw" in this and "training" not in baseline
