"""The flags of a layout, and the functions that take `parallel=` beside `estimate`."""

import json

import pytest

import costmodel
from costmodel import Cluster, CostModelError, Parallel, Training, serving
from costmodel.cli import main
from tests.builders import Graph
from tests.estimator.distributed.jobs import LLAMA, llama
from tests.passes.training.test_step import mlp


@pytest.fixture
def config(tmp_path):
    (path := tmp_path / "config.json").write_text(json.dumps(LLAMA))
    return str(path)


def printed(capsys, *words):
    assert main([word for text in words for word in text.split()] + ["--json"]) == 0
    return json.loads(capsys.readouterr().out)


def test_each_flag_sets_its_field(config, capsys):
    flags = "--devices 16 --tp 2 --pp 2 --cp 2 --zero 1 --virtual-stages 2 --sequence-parallel --overlap-tp"
    flags += " --no-overlap-dp --no-balance-stages --per-node 4 --network-gb-s 10"
    found = printed(capsys, "estimate", config, "-d h100 --batch 8 --micro-batch 1 --dim seq=256", flags)
    switches = {"sequence_parallel": True, "overlap_tp": True, "overlap_dp": False, "balance_stages": False}
    layout = Parallel(dp=2, tp=2, pp=2, cp=2, zero=1, virtual_stages=2, **switches)
    assert Parallel(**found["parallel"]) == layout
    options = {"batch": 8, "training": Training(micro_batch=1), "parallel": layout}
    assert (
        found["latency_s"] == costmodel.estimate(llama(), Cluster.of("h100", 16, 4, 10), **options).latency_s
    )


def test_a_sweep_puts_each_layout_on_a_cluster_of_its_size(capsys):
    rows = printed(capsys, "sweep bert_base -d l4 --batch 8 --devices 1,4 --tp 1,2 --price l4=3.6")
    assert [(row["device"], row["parallel"]) for row in rows] == [
        ("l4", "Parallel()"),
        ("4 x l4", "Parallel(dp=4)"),
        ("4 x l4", "Parallel(dp=2, tp=2)"),
    ]
    assert rows[1]["cost_per_million"] == pytest.approx(4 * 1000 * rows[1]["latency_s"] / 8)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--devices 6 --tp 4", "--devices 6 cannot be laid out as --tp 4"),
        ("--devices 8 --dp 2 --tp 2", "--devices 8 cannot be laid out as --dp 2 --tp 2"),
        ("--tp 2,4", "take a list of layouts"),
        ("--tp two", "--tp needs a whole number"),
        ("--tp 0", "must be a whole number from 1"),
        ("--dp 2 --batch 2 --zero 1", "needs"),
        ("--dp 2 --fallback rpi5", "cannot be given with --fallback"),
    ],
)
def test_a_mistake_is_named(flags, message, capsys):
    assert main(["estimate", "bert_base", "-d", "l4", *flags.split()]) != 0
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("training", [False, True])
def test_a_sweep_counts_the_samples_and_the_price_of_every_replica(training):
    fixed = Graph()
    fixed.op("y", "MatMul", fixed.input("x", 1, 64), fixed.weight("w", 64, 64))
    options = {"parallel": Parallel(dp=4), "prices": {"l4": 3.6}, "training": training}
    for graph, given, samples in [
        (mlp(), {"batch": 8}, 8),
        (mlp(), {"dims": {"batch": 8}}, 8),
        (mlp(), {"shapes": {"x": (2, 256, 64)}}, 8),
        (fixed, {}, 4),
    ]:
        table = costmodel.sweep(graph, ["l4", Cluster.of("l4", 4)], **options, **given)
        assert list(table.device) == ["l4", "4 x l4"]
        assert list(table.inferences) == [samples] * 2
        assert list(table.cost_per_million) == pytest.approx([4 * 1000 * table.latency_s[0] / samples] * 2)


def test_the_largest_batch_is_one_that_the_layout_divides():
    alone = costmodel.max_batch(mlp(), "l4")
    assert costmodel.max_batch(mlp(), Cluster.of("l4", 3)) == 3 * alone
    layout, training = Parallel(dp=3, pp=2, virtual_stages=2), Training(micro_batch=2)
    found = costmodel.max_batch(llama(), "h100", latency_s=0.1, parallel=layout, training=training)
    assert found > 0 and found % 12 == 0
    assert found.estimate.dims["batch"] == found


def test_a_triton_instance_takes_no_layout():
    with pytest.raises(CostModelError, match="one device"):
        serving.batch_latency(mlp(), "l4", parallel=Parallel(tp=2))
