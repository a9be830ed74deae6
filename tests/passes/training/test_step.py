"""A training step of an MLP and of small transformers, whose counts can be checked by hand."""

import json
import pickle

import pytest

import costmodel
from costmodel import CostModelError, OpCost, Training, zoo
from tests.builders import Graph

BATCH, LENGTH, WIDTH, HIDDEN = 4, 256, 64, 256
ROWS = BATCH * LENGTH
PRODUCT = ROWS * WIDTH * HIDDEN
BLOCK_PARAMETERS = 2 * WIDTH * HIDDEN + HIDDEN
GPT = {"model_type": "gpt2", "n_layer": 2, "n_embd": 256, "n_head": 4, "n_positions": 128, "vocab_size": 512}


def mlp(activation="Relu", blocks=2):
    g = Graph()
    x = g.input("x", "batch", LENGTH, WIDTH)
    for i in range(blocks):
        up = g.op(f"up{i}", "MatMul", x, g.weight(f"blocks.{i}.up.weight", WIDTH, HIDDEN))
        biased = g.op(f"biased{i}", "Add", up, g.weight(f"blocks.{i}.up.bias", HIDDEN))
        hidden = g.op(f"act{i}", activation, biased)
        down = g.op(f"down{i}", "MatMul", hidden, g.weight(f"blocks.{i}.down.weight", HIDDEN, WIDTH))
        x = g.op(f"y{i}", "Add", x, down)
    return g


def step(graph=None, device="l4", batch=BATCH, options=None, **training):
    return costmodel.estimate(
        graph or mlp(), device, batch=batch, training=Training(**training), **(options or {})
    )


def held(estimate, kind):
    """All that is ever held of a kind, at the peak or not."""
    return sum(row.bytes for row in estimate.rows("buffers") if row.kind == kind)


def saved_bytes(estimate):
    """The activations that the forward pass leaves for the backward pass."""
    border_s = min(k.end_s for k in estimate.rows("kernels") if k.phase != "forward")
    rows = [row for row in estimate.rows("buffers") if row.kind == "activations"]
    last_s = max(k.end_s for k in estimate.rows("kernels") if k.phase == "forward")
    return sum(row.bytes for row in rows if row.start_s < last_s and row.end_s > border_s)


@pytest.mark.parametrize("runtime", ["plain", "pytorch", "pytorch-compile", "megatron"])
def test_a_product_has_two_gradients_unless_its_input_needs_none(runtime):
    est = step(options={"runtime": runtime, "dtype": "float16"})
    assert est.macs == est.kernels.macs.sum() == (3 * 4 - 1) * PRODUCT
    assert est.trained_parameters == est.parameters == 2 * BLOCK_PARAMETERS
    assert not est.inaccurate_nodes
    assert list(dict.fromkeys(est.kernels.phase)) == ["forward", "backward", "optimizer"]
    assert sum(est.time_by_phase_s.values()) == pytest.approx(est.latency_s)
    assert sum(est.memory_by_kind_bytes.values()) == est.peak_memory_bytes


def test_each_block_saves_its_input_and_its_activations_result():
    assert saved_bytes(step(mlp(blocks=5))) - saved_bytes(step(mlp(blocks=4))) == 4 * ROWS * (WIDTH + HIDDEN)
    # A GELU's slope needs its operand too.
    assert saved_bytes(step(mlp("Gelu"))) - saved_bytes(step()) == 2 * 4 * ROWS * HIDDEN


def test_a_frozen_weight_has_no_gradient_and_nothing_before_it_is_differentiated():
    last = step(trainable="blocks.1")
    assert last.macs == (4 + 3) * PRODUCT
    assert held(last, "gradients") == 4 * last.trained_parameters == 4 * BLOCK_PARAMETERS
    assert step(trainable=["blocks.0.up.w*"]).macs == (4 + 4) * PRODUCT
    assert step(trainable=["bias"]).trained_parameters == 2 * HIDDEN


def test_lora_trains_two_thin_matrices_beside_each_target():
    est = step(lora_rank=4, lora_targets="up")
    thin = ROWS * 4 * (WIDTH + HIDDEN)
    assert est.trained_parameters == 2 * 4 * (WIDTH + HIDDEN)
    assert est.macs == (4 + 3) * PRODUCT + 2 * 3 * thin - ROWS * 4 * WIDTH
    assert step(lora_rank=4).trained_parameters == 4 * 4 * (WIDTH + HIDDEN)
    assert step(lora_rank=4, lora_targets="up", trainable="bias").trained_parameters == (
        est.trained_parameters + 2 * HIDDEN
    )


def test_adapters_stay_in_floats_beside_quantised_weights():
    options = {"dtype": "bfloat16", "weight_dtype": "int4"}
    est = step(lora_rank=4, options=options)
    assert held(est, "gradients") == 2 * est.trained_parameters
    assert est.weight_bytes < est.parameters
    with pytest.raises(CostModelError, match="only frozen weights can be quantised"):
        step(options=options)


@pytest.mark.parametrize(
    ("training", "options", "each"),
    [
        ({}, {"dtype": "bfloat16"}, (2, 2, 12)),
        ({"master_weights": False, "fused_optimizer": True}, {"dtype": "bfloat16"}, (2, 2, 4)),
        ({"gradient_dtype": "float32"}, {"dtype": "bfloat16"}, (2, 4, 12)),
        ({}, {"dtype": "bfloat16", "runtime": "megatron"}, (2, 4, 12)),
        ({"gradient_dtype": "weights"}, {"dtype": "bfloat16", "runtime": "megatron"}, (2, 2, 12)),
        ({"fused_optimizer": True}, {"dtype": "amp-bfloat16"}, (4, 4, 8)),
        # torch.optim's Adam takes the root of all its variances at once.
        ({}, {}, (4, 4, 12)),
        ({"optimizer": "sgd"}, {}, (4, 4, 4)),
        ({"optimizer": "lion", "fused_optimizer": True}, {"dtype": "float16"}, (2, 2, 8)),
        ({"optimizer": "none"}, {"dtype": "float16"}, (2, 2, 0)),
    ],
)
def test_bytes_for_each_parameter(training, options, each):
    est = step(options=options, **training)
    found = est.weight_bytes, held(est, "gradients"), held(est, "optimizer")
    assert found == tuple(size * est.parameters for size in each)


def test_a_fused_optimizer_passes_over_memory_once():
    def moved(**training):
        kernels = step(**training).kernels
        return kernels.bytes[kernels.phase == "optimizer"].sum() / (4 * 2 * BLOCK_PARAMETERS)

    assert (moved(fused_optimizer=True), moved(), moved(optimizer="sgd")) == (7, 20, 8)
    assert moved(fused_optimizer=True, clip_gradients=True) == 7 + 3


def test_micro_batches_repeat_the_passes_and_keep_the_gradients():
    one, whole, split = step(batch=1), step(), step(micro_batch=1)
    assert (split.macs, split.micro_batches, split.dims) == (whole.macs, BATCH, {"batch": BATCH})
    assert saved_bytes(split) == saved_bytes(one)
    assert split.memory_by_kind_bytes["gradients"] == 4 * split.parameters
    assert split.time_by_phase_s["forward"] == pytest.approx(BATCH * one.time_by_phase_s["forward"], rel=0.2)
    repeats = split.kernels.groupby("op").repeats.max()
    assert (repeats["AccumulateGrad"], repeats["ForeachLerp"]) == (BATCH - 1, 1)
    assert split.samples_per_s == BATCH / split.latency_s


@pytest.mark.parametrize("given", [{"dims": {"batch": BATCH}}, {"shapes": {"x": (BATCH, LENGTH, WIDTH)}}])
def test_the_batch_may_be_given_in_any_way(given):
    assert step(batch=None, options=given, micro_batch=2).latency_s == step(micro_batch=2).latency_s


def test_without_a_batch_the_step_is_one_micro_batch():
    assert step(batch=None, micro_batch=2).latency_s == step(batch=2).latency_s


def test_full_recomputation_keeps_each_layers_input_and_runs_it_again():
    kept, again = (step(mlp(blocks=4), recompute=how) for how in ("none", "full"))
    assert again.macs == kept.macs + 8 * PRODUCT
    assert again.mfu * again.latency_s == pytest.approx(kept.mfu * kept.latency_s)
    assert saved_bytes(step(mlp(blocks=5), recompute="full")) - saved_bytes(again) == 4 * ROWS * WIDTH
    assert again.peak_memory_bytes < kept.peak_memory_bytes
    assert again.time_by_phase_s["recompute"] > 0 == kept.time_by_phase_s["recompute"]


@pytest.mark.parametrize(
    ("recompute", "of_scores", "of_rows"), [("none", 5, 34), ("selective", 0, 34), ("full", 0, 2)]
)
def test_a_gpt_layer_saves_what_korthikanti_et_al_count(recompute, of_scores, of_rows):
    def saved(layers):
        graph = zoo.causal_lm({**GPT, "n_layer": layers}, seq=128, attention="eager")
        return saved_bytes(
            step(graph, recompute=recompute, options={"dtype": "float16", "runtime": "megatron"})
        )

    counted = 128 * BATCH * (of_rows * 256 + of_scores * 4 * 128)
    assert saved(3) - saved(2) == pytest.approx(counted, rel=0.005)


def test_fused_attention_scores_again_which_the_utilisation_leaves_out():
    flash, eager = (
        step(zoo.causal_lm(GPT, seq=128, attention=how), options={"dtype": "float16"})
        for how in ("flash", "eager")
    )
    assert flash.macs - eager.macs == 2 * BATCH * 128 * 128 * 256
    peak = costmodel.device("l4").peak_tflops["float16"] * 1e12
    for est in (flash, eager):
        assert est.mfu == pytest.approx(2 * eager.macs / est.latency_s / peak)


def test_an_operator_without_a_gradient_rule_is_marked():
    est = step(mlp("Hardmax"))
    assert {(row.reason, len(row.nodes)) for row in est.rows("caveats")} == {("no gradient rule", 2)}
    assert "Hardmax" in est.caveats.detail[0]
    with pytest.raises(CostModelError, match="no gradient rule"):
        step(mlp("Hardmax"), options={"strict": True})


def test_a_users_rule_prices_the_gradient_too_and_is_marked():
    est = step(options={"rules": {"Relu": lambda node: OpCost(macs=10**9)}})
    assert est.macs == step().macs + 4 * 10**9
    assert set(est.caveats.reason) == {"no gradient rule"}


def test_a_scalar_output_is_the_models_own_loss():
    graph = mlp()
    graph.op("loss", "ReduceMean", "y1", keepdims=0)
    assert "LogSoftmax" in set(step().kernels.op) - set(step(graph).kernels.op)
    assert "LogSoftmax" not in set(step(loss="mean-square").kernels.op)


def test_a_cpu_trains_under_pytorch():
    assert step(device="rpi5").runtime == "pytorch"


def test_the_step_is_saved_whole():
    est = step(micro_batch=2, trainable=["blocks.1"])
    data = json.loads(json.dumps(est.to_dict()))
    assert data["training"]["trainable"] == ["blocks.1"]
    for restored in (costmodel.Estimate.from_dict(data), pickle.loads(pickle.dumps(est))):
        assert restored.training == est.training
        assert restored.to_dict() == est.to_dict()
        assert str(restored) == str(est)


def test_inference_has_no_figures_of_training():
    est = costmodel.estimate(mlp(), "l4", batch=BATCH, training=False)
    assert (est.training, est.mfu, est.time_by_phase_s, est.memory_by_kind_bytes) == (None,) * 4


def test_an_estimator_tells_steps_and_inference_apart():
    estimator, graph = costmodel.Estimator("l4", batch=BATCH), mlp()
    for training in (None, True, Training("sgd"), Training(micro_batch=2), None):
        fresh = costmodel.estimate(graph, "l4", batch=BATCH, training=training)
        assert estimator.estimate(graph, training=training).to_dict() == fresh.to_dict()


@pytest.mark.parametrize(
    ("training", "options", "cause"),
    [
        ({"optimizer": "adamm"}, {}, "Did you mean 'adam"),
        ({"recompute": True}, {}, "Unknown recompute True"),
        ({"micro_batch": 0}, {}, "micro_batch must be a whole number"),
        ({"micro_batch": 3}, {}, "micro_batch=3 does not divide a device's batch of 4"),
        ({"master_weights": "no"}, {}, "master_weights must be True or False"),
        ({"trainable": "block.1"}, {}, "'block.1' matches no parameter"),
        ({"trainable": []}, {}, "no parameter to train"),
        ({"trainable": [3]}, {}, "trainable must be a pattern"),
        ({"lora_targets": "up"}, {}, "needs a lora_rank"),
        ({"lora_rank": 2, "lora_targets": "dwon"}, {}, "matches no linear layer .* 'down'"),
        ({}, {"runtime": "tensorrt"}, "'tensorrt' does not train"),
        ({}, {"dtype": "int8"}, "'int8' is not modelled"),
    ],
)
def test_what_cannot_be_trained_is_refused_with_its_cause(training, options, cause):
    with pytest.raises(CostModelError, match=cause):
        step(options=options, **training)


def test_quantised_weights_are_said_to_stay_frozen():
    g = Graph()
    packed = g.op("w", "DequantizeLinear", g.weight("q", 64, 64, dtype="int8"), g.constant("scale", 0.5))
    first = g.op("first", "MatMul", g.input("x", "batch", 64), g.weight("floats", 64, 64))
    g.op("y", "MatMul", first, packed)
    assert step(g).trained_parameters == 64 * 64
    assert any(note.startswith("50% of the parameters are stored quantised") for note in step(g).notes)
    assert not any("quantised" in note for note in step(g, lora_rank=2).notes)


def test_a_fused_norm_of_a_sum_trains_all_that_its_parts_do():
    g = Graph()
    x = g.input("x", "batch", 8, 64)
    branch, vectors = g.op("branch", "MatMul", x, g.weight("w", 64, 64)), [g.weight(n, 64) for n in "abc"]
    g.op("y", "SkipLayerNormalization", x, branch, *vectors, domain="com.microsoft")
    est = step(g)
    assert (est.trained_parameters, est.inaccurate_nodes) == (64 * 64 + 3 * 64, {})


def test_a_step_with_latent_attention_draws_no_tokens():
    sizes = {"hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 128}
    sizes |= {"intermediate_size": 128, "first_k_dense_replace": 1, "q_lora_rank": 16, "kv_lora_rank": 16}
    sizes |= {"qk_nope_head_dim": 16, "qk_rope_head_dim": 16, "v_head_dim": 16}
    est = step(zoo.causal_lm({"model_type": "deepseek_v3", **sizes}, seq=16))
    assert est.trained_parameters == est.parameters
    assert "Generate" not in set(est.kernels.op)
