"""One rank's program, on models whose counts can be checked by hand."""

from collections import Counter

import pytest

import costmodel
from costmodel import Cluster, CostModelError, Parallel, zoo
from costmodel.passes.sharding.rank import shard
from tests.builders import Graph

ROWS, WIDTH, HIDDEN = 2 * 512, 64, 256
LLAMA = {
    "model_type": "llama",
    "hidden_size": 512,
    "intermediate_size": 2048,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "num_hidden_layers": 4,
    "vocab_size": 4001,
    "max_position_embeddings": 256,
}
MIXTRAL = LLAMA | {"model_type": "mixtral", "num_local_experts": 8, "num_experts_per_tok": 2}


def mlp(activation="Relu"):
    g = Graph()
    x = g.input("x", 2, 512, WIDTH)
    up = g.op("up", "MatMul", x, g.weight("w_up", WIDTH, HIDDEN))
    hidden = g.op("act", activation, g.op("biased", "Add", up, g.weight("b", HIDDEN)))
    g.op("y", "Add", x, g.op("down", "MatMul", hidden, g.weight("w_down", HIDDEN, WIDTH)))
    return g


def sharded(graph, training=False, **layout):
    program = costmodel.Estimator("h100").program(graph).fork()
    shard(program, Parallel(**layout), training)
    return program.freeze()


def shapes(program):
    return {value.name: value.tensor.shape for value in (*program.weights, *program.inputs)}


def collectives(program):
    return Counter(step.op_name for step in program.steps if "All" in step.op or "Scatter" in step.op)


def test_a_block_is_split_by_columns_then_rows_and_joined_once():
    program = sharded(mlp(), training=True, tp=2)
    assert [shapes(program)[name] for name in ("w_up", "b", "w_down")] == [(64, 128), (128,), (128, 64)]
    steps = ["Share", "MatMul", "Add", "Relu", "MatMul", "AllReduce", "Add"]
    assert [step.op_name for step in program.steps] == steps


@pytest.mark.parametrize("attention", ["flash", "eager"])
def test_few_key_heads_are_copied_and_the_vocabulary_is_padded(attention):
    program = sharded(zoo.causal_lm(LLAMA, seq=128, attention=attention), tp=4)
    held = shapes(program)
    assert held["model.layers.0.self_attn.q_proj.weight"] == (512, 2 * 64)
    assert held["model.layers.0.self_attn.k_proj.weight"] == (512, 64)
    assert held["model.embed_tokens.weight"] == (1001, 512)
    assert collectives(program) == {"AllReduce": 2 * 4 + 1, "AllGather": 1}
    assert program.outputs[0].tensor.shape == (1, 128, 4001)


@pytest.mark.parametrize("bits", [16, 4])
def test_a_decoders_cache_is_split_with_its_heads(bits):
    graph = zoo.decoder(LLAMA, past=99, weight_bits=bits)
    assert shapes(sharded(graph, tp=2))["past_key_values.0.key"] == (1, 1, 100, 64)
    whole, half = (costmodel.estimate(graph, "h100", parallel=Parallel(tp=tp)) for tp in (1, 2))
    assert half.kernels.macs.sum() == pytest.approx(whole.macs / 2, rel=1e-3)
    assert (half.macs, half.parameters) == (whole.macs, whole.parameters)


def test_queries_keys_and_values_that_are_cut_up_together_are_split_by_heads():
    g = Graph()
    fused = g.op("fused", "MatMul", g.input("x", 2, 16, WIDTH), g.weight("w_qkv", WIDTH, 3 * WIDTH))
    cut = g.op("cut", "Reshape", fused, g.constant("by_heads", [2, 16, 3, 4, 16]))
    turned = g.op("turned", "Transpose", cut, perm=[2, 0, 3, 1, 4])
    parts = [g.op(f"part{i}", "Gather", turned, g.constant(f"index{i}", i)) for i in range(3)]
    mixed = g.op("back", "Transpose", g.op("mixed", "Attention", *parts), perm=[0, 2, 1, 3])
    joined = g.op("joined", "Reshape", mixed, g.constant("flat", [2, 16, WIDTH]))
    g.op("y", "MatMul", joined, g.weight("w_out", WIDTH, WIDTH))
    program = sharded(g, tp=2)
    assert (shapes(program)["w_qkv"], shapes(program)["w_out"]) == ((64, 96), (32, 64))
    assert collectives(program) == {"AllReduce": 1}


def test_sequence_parallelism_halves_what_lies_between_blocks():
    program = sharded(zoo.causal_lm(LLAMA, seq=128), training=True, tp=2, sequence_parallel=True)
    assert collectives(program) == {"ReduceScatter": 9, "AllGather": 9}
    assert {step.output.tensor.shape for step in program.steps_of("RMSNormalization")} == {(1, 64, 512)}


def test_context_parallelism_trades_tokens_for_heads_around_attention():
    program = sharded(zoo.causal_lm(LLAMA, seq=128), cp=2)
    assert {step.input(0).tensor.shape for step in program.steps_of("Attention")} == {(1, 4, 128, 64)}
    assert {step.output.tensor.shape[1] for step in program.steps_of("MatMul")} == {64}
    assert collectives(program) == {"AllToAll": 4 * 4}


@pytest.mark.parametrize(
    ("layout", "held", "joins"),
    [
        ({"tp": 2}, (8, 1024, 512), {"AllReduce": 9}),
        ({"tp": 2, "ep": 2}, (4, 2048, 512), {"AllReduce": 9}),
        ({"dp": 4, "ep": 4}, (2, 2048, 512), {"AllToAll": 8}),
    ],
)
def test_experts_are_split_or_spread_and_each_rank_does_its_share(layout, held, joins):
    graph = zoo.causal_lm(MIXTRAL, seq=128)
    program = sharded(graph, training=True, **layout)
    assert shapes(program)["model.layers.0.mlp.experts.down_proj"] == held
    assert collectives(program) == joins
    est = costmodel.estimate(graph, "h100", parallel=Parallel(**layout))
    assert est.kernels.macs.sum() == pytest.approx(est.macs / est.parallel.devices, rel=0.01)


def test_a_pipeline_has_a_lane_and_a_memory_for_each_stage():
    graph = zoo.decoder(LLAMA)
    whole, piped = (
        costmodel.estimate(graph, "h100"),
        costmodel.estimate(graph, "h100", parallel=Parallel(pp=2)),
    )
    assert list(piped.memory.index) == ["stage 0", "stage 1"]
    assert piped.memory.weight_bytes.max() == pytest.approx(whole.weight_bytes / 2, rel=0.01)
    assert piped.lanes.busy_s["stage 0->stage 1"] > 0


def test_replicas_share_the_batch():
    replicas = costmodel.estimate("resnet50", Cluster.of("l4", 4), batch=32)
    one = costmodel.estimate("resnet50", "l4", batch=8)
    assert (replicas.latency_s, replicas.macs) == (one.latency_s, 4 * one.macs)
    assert (replicas.parallel, replicas.device_name) == (Parallel(dp=4), "4 x l4")
    assert type(replicas).from_dict(replicas.to_dict()).parallel == Parallel(dp=4)


@pytest.mark.parametrize(
    ("graph", "layout", "cause"),
    [
        (mlp("Softmax"), {"tp": 2}, "'act': its Softmax needs whole operands"),
        (mlp(), {"tp": 3}, "3 ranks do not divide its 256"),
        ("bert_base", {"tp": 8}, "8 ranks do not divide its 12 heads"),
        ("resnet50", {"tp": 2}, "its Conv needs whole operands"),
        ("bert_base", {"pp": 5}, "pp=5 does not divide the model's 12 layers"),
        ("bert_base", {"dp": 3}, "dp=3 does not divide the batch of 2"),
        ("bert_base", {"cp": 2}, "attention as one fused node"),
        ("bert_base", {"dp": 2, "ep": 2}, "needs a mixture of experts"),
        ("bert_base", {"dp": 2, "zero": 1}, "needs training="),
    ],
)
def test_what_cannot_be_split_is_refused_by_name(graph, layout, cause):
    with pytest.raises(CostModelError, match=cause):
        costmodel.estimate(graph, "h100", batch=2, parallel=Parallel(**layout))
