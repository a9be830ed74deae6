"""plan_training, on a small transformer and on cards whose memory is cut until it matters."""

import json
import pickle
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import pandas as pd
import pytest

import costmodel
from costmodel import Cluster, CostModelError, Parallel, Training, plan_training, zoo
from costmodel.cli import main
from costmodel.planning.layouts.search import SplitSearch
from tests.builders import Graph
from tests.passes.training.test_step import mlp

LLAMA = {"model_type": "llama", "num_hidden_layers": 4, "hidden_size": 4096, "intermediate_size": 14336}
LLAMA |= {"num_attention_heads": 32, "num_key_value_heads": 2, "vocab_size": 1024}
GRAPH = zoo.causal_lm(LLAMA, seq=1024)
JOB = {"batch": 8, "dtype": "bfloat16", "runtime": "megatron"}


def pod(memory_gib, count=4, **topology):
    spec = costmodel.device("a100").to_dict() | {"memory_gib": memory_gib}
    return Cluster.of(costmodel.Device(**spec), count, **topology)


@cache
def tight_plan():
    return plan_training(GRAPH, pod(8), tokens=1e9, price=2.0, **JOB)


def test_each_row_is_an_estimate_that_fits_and_the_fastest_is_first():
    plan = tight_plan()
    table = plan.table
    assert table.latency_s.is_monotonic_increasing
    assert (table.dp * table.tp * table.pp * table.cp == 4).all()
    for row in (0, len(table) - 1):
        step = costmodel.estimate(GRAPH, pod(8), **plan.options(row))
        assert step.fits
        assert (step.latency_s, step.peak_memory_bytes) == (
            table.latency_s[row],
            table.peak_memory_bytes[row],
        )
        assert (step.parallel.tp, step.training.micro_batch) == (table.tp[row], table.micro_batch[row])
    assert plan.estimate().latency_s == table.latency_s[0]


def test_the_search_finds_what_trying_everything_does():
    everything = {"zero": range(4), "micro_batch": [1, 2, 4, 8], "recompute": ["none", "full"]}
    everything |= {"virtual_stages": [1, 2], "sequence_parallel": [False, True], "tp": [1, 2]}
    whole, plan = plan_training(GRAPH, pod(8), **JOB, **everything), tight_plan()
    assert plan.table.latency_s[0] <= whole.table.latency_s[0]
    assert 2 * (len(plan.table) + len(plan.rejected)) < len(whole.table) + len(whole.rejected)


def test_days_and_cost_are_those_of_whole_steps():
    plan = tight_plan()
    best = plan.table.iloc[0]
    assert plan.steps == 122_071  # 1e9 tokens, 8 x 1024 at a time
    assert best.days == pytest.approx(plan.steps * best.latency_s / 86400)
    assert best.cost == pytest.approx(best.days * 24 * 4 * 2.0)
    assert best.tokens_per_s == pytest.approx(8 * 1024 / best.latency_s)
    by_samples = plan_training(mlp(), "l4", batch=4, samples=9)
    assert by_samples.steps == 3
    assert not {"cost", "tokens_per_s"} & set(by_samples.table)


def test_each_rejected_layout_has_its_reason():
    rejected = tight_plan().rejected
    assert rejected.reason.str.len().gt(0).all()
    nearest = rejected.iloc[0]
    assert nearest.excess_bytes == rejected.excess_bytes.min() > 0
    assert nearest.reason.startswith("It needs ")
    odd = plan_training(
        zoo.causal_lm(LLAMA | {"num_hidden_layers": 3}, seq=64), pod(80), **JOB | {"batch": 2}
    )
    reasons = odd.rejected.set_index(["dp", "tp", "pp"]).reason
    assert reasons[4, 1, 1] == "dp=4 does not divide the batch of 2."
    assert reasons[2, 1, 2] == "pp=2 does not divide the model's 3 layers."


def test_memory_is_bought_only_where_it_runs_out():
    job = {"batch": 32, "dtype": "bfloat16", "runtime": "megatron", "dp": 4, "micro_batch": 8}
    roomy, tight = (plan_training(GRAPH, pod(gib), **job).table for gib in (80, 10))
    assert set(roomy.recompute) == {"none"} and set(roomy.zero) == {0, 1}
    assert set(tight.recompute) == {"full"} and tight.zero.min() > 0
    assert plan_training(GRAPH, pod(10), recompute="none", **job).table.empty
    assert set(plan_training(GRAPH, pod(80), training=Training(recompute="full"), **job).table.recompute) == {
        "full"
    }


def test_when_nothing_fits_the_nearest_is_named_after_a_wider_search():
    plan = plan_training(GRAPH, pod(2, per_node=2), **JOB)
    assert plan.table.empty and {4} <= set(plan.rejected.tp) & set(plan.rejected.cp)
    assert str(plan).startswith("No layout fits.") and "too much" in str(plan)
    with pytest.raises(CostModelError, match="No layout fits"):
        plan.options()


def test_experts_are_spread():
    config = LLAMA | {"model_type": "mixtral", "num_local_experts": 2, "num_experts_per_tok": 1}
    plan = plan_training(zoo.causal_lm(config, seq=64), pod(80), tp=1, pp=1, micro_batch=2, **JOB)
    assert set(plan.table.ep) == {1, 2}
    assert "do not divide its 2 experts" in plan.rejected.set_index("ep").reason[4]


def test_a_graph_with_a_fixed_batch_is_one_micro_batch():
    g = Graph()
    g.op("y", "MatMul", g.input("x", 4, 64), g.weight("w", 64, 64))
    plan = plan_training(g, Cluster.of("l4", 2), batch=16, dp=2)
    assert set(plan.table.micro_batch) == {4}
    assert plan.estimate().micro_batches == 2


def test_a_given_shape_is_of_one_sample_whatever_its_batch():
    plans = [plan_training(mlp(), "l4", batch=4, shapes={"x": (n, 32, 64)}).table for n in (1, 4)]
    pd.testing.assert_frame_equal(*plans)
    assert set(plans[0].micro_batch) == {1, 2, 4}


def test_an_executor_gives_the_same_plan_under_a_bar(capsys):
    with ThreadPoolExecutor(2) as pool:
        plan = plan_training(GRAPH, pod(8), tokens=1e9, price=2.0, executor=pool, progress=True, **JOB)
    assert plan.to_dict() == tight_plan().to_dict()
    assert "6/6" in capsys.readouterr().err


def test_an_interrupted_plan_keeps_what_was_found(monkeypatch):
    run = SplitSearch.run

    def first_only(job, evaluator):
        if job.row:
            raise KeyboardInterrupt
        return run(job, evaluator)

    monkeypatch.setattr(SplitSearch, "run", first_only)
    with pytest.warns(UserWarning, match="Interrupted"):
        plan = plan_training(mlp(), Cluster.of("l4", 2), batch=4)
    assert set(plan.table.dp) == {2} and "was interrupted" in str(plan)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"tokens": 100}, "Give samples="),
        ({"tokens": 1, "samples": 1}, "not both"),
        ({"samples": float("nan")}, "positive number"),
        ({"price": "2"}, "0 or more"),
        ({"tp": 3}, "takes the cluster's 2 device"),
        ({"zero": [1, 4]}, "from 0 to 3"),
        ({"pp": []}, "empty list"),
        ({"parallel": Parallel(dp=2)}, "chooses the layout"),
        ({"dtpye": "float16"}, "dtype"),
        ({"training": Training(trainable="nothing")}, "matches no parameter"),
        ({"runtime": "tensorrt"}, "does not train"),
    ],
)
def test_a_wrong_argument_is_an_error_and_not_a_plan(arguments, message):
    with pytest.raises(CostModelError, match=message):
        plan_training(mlp(), Cluster.of("l4", 2), batch=4, **arguments)


@pytest.mark.parametrize("suffix", [".md", ".csv", ".html"])
def test_a_saved_plan_gives_the_same_reports(tmp_path, suffix):
    plan = tight_plan()
    saved = costmodel.read_report(plan.report(tmp_path / "plan.json"))
    assert str(saved) == str(plan)
    assert saved.table.latency_s.tolist() == plan.table.latency_s.tolist()
    first, second = (
        costmodel.write_report(p, tmp_path / f"{n}{suffix}") for n, p in enumerate((plan, saved))
    )
    assert "micro" in first.read_text()
    assert suffix == ".html" or first.read_text() == second.read_text()


def test_a_pickled_plan_can_still_estimate():
    plan = pickle.loads(pickle.dumps(tight_plan()))
    assert plan.to_dict() == tight_plan().to_dict()
    assert plan.estimate(1).latency_s == plan.table.latency_s[1]


def test_the_command_takes_a_config(tmp_path, capsys):
    (config := tmp_path / "config.json").write_text(json.dumps(LLAMA))
    flags = "-d a100 --devices 4 --batch 8 --seq 1024 --dtype bfloat16 --tp 1,2 --pp 1 --optimizer sgd"
    assert main(["train", str(tmp_path), *flags.split(), "--tokens", "1B", "--json"]) == 0
    plan = json.loads(capsys.readouterr().out)
    assert (plan["steps"], plan["training"]["optimizer"]) == (122_071, "sgd")
    assert {(row["tp"], row["pp"]) for row in plan["table"]} == {(1, 1), (2, 1)}
    assert main(["train", str(config), "-d", "t4", "--batch", "64", "--micro-batch", "64"]) == 1
    assert "No layout fits" in capsys.readouterr().out
    assert main(["estimate", str(config), "-d", "a100", "--training", "--dim", "seq=64"]) == 0
