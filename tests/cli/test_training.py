"""The training flags, and the functions that take `training=` beside `estimate`."""

import json

import pytest

import costmodel
from costmodel import CostModelError, Training
from costmodel.cli import main
from costmodel.estimator.sources import save_graph
from tests.passes.training.test_step import mlp


@pytest.fixture
def model(tmp_path):
    save_graph(mlp(), path := str(tmp_path / "mlp.onnx"))
    return path


def test_each_flag_sets_its_field(model, capsys):
    flags = "--optimizer lion --recompute full --micro-batch 2 --no-master-weights --trainable bias,blocks.1"
    flags += " --lora-rank 4 --lora-targets up --loss sum --fused-optimizer --clip-gradients"
    assert main(["estimate", model, "-d", "l4", "--batch", "4", "--json", *flags.split()]) == 0
    wanted = Training("lion", "full", 2, False, ["bias", "blocks.1"], 4, ["up"], "sum", True, True)
    assert json.loads(capsys.readouterr().out)["training"] == wanted.to_dict()


def test_the_summary_says_where_time_and_memory_go(model, capsys):
    assert main(["estimate", model, "-d", "l4", "--batch", "4", "--micro-batch", "2"]) == 0
    text = capsys.readouterr().out
    for part in ("training with adamw, micro-batches of 2", "backward ", "MFU", " gradients + ", " trained"):
        assert part in text


def test_only_a_sweep_takes_lists(model, capsys):
    flags = [model, "-d", "l4", "--batch", "4", "--recompute", "none,full"]
    assert main(["sweep", *flags, "--json"]) == 0
    rows = json.loads(capsys.readouterr().out)
    assert [row["training"] for row in rows] == ["adamw", "adamw, full recomputation"]
    assert main(["estimate", *flags]) != 0
    assert "Only 'costmodel sweep'" in capsys.readouterr().err


def test_the_largest_batch_of_a_step():
    graph, training = mlp(), Training(micro_batch=8)
    assert costmodel.max_batch(graph, "l4", training=True) < costmodel.max_batch(graph, "l4")
    assert costmodel.max_batch(graph, "l4", training=training, latency_s=0.01) % 8 == 0
    with pytest.raises(CostModelError, match="memory does not limit the batch"):
        costmodel.max_batch(graph, "l4", training=training)
