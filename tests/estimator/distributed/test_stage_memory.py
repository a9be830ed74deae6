"""What the fullest device holds under each split."""

import pytest

from costmodel import Training, device, zoo
from costmodel.reports.timeline import live_bytes
from tests.estimator.distributed.jobs import (
    LAYER_PARAMETERS,
    LAYERS,
    LENGTH,
    WIDTH,
    llama,
    mixtral,
    step,
    tower,
)

PARAMETERS = LAYERS * LAYER_PARAMETERS
#: What a layer of the tower saves of a micro-batch: its input.
SAVED_BYTES = 2 * LENGTH * WIDTH


@pytest.mark.parametrize(
    ("zero", "weights", "gradients", "optimizer"),
    [(0, 2, 2, 12), (1, 2, 2, 12 / 4), (2, 2, 2 / 4 + 4 / LAYERS, 12 / 4), (3, 1, 1, 12 / 4)],
)
def test_each_stage_of_zero_divides_one_more_kind(zero, weights, gradients, optimizer):
    """From stage 2, two layers' whole gradients are in flight, and in stage 3 their weights too."""
    held = step(tower(), training=Training(micro_batch=2, fused_optimizer=True), dp=4, zero=zero)
    per_parameter = [
        held.memory_by_kind_bytes[kind] / PARAMETERS for kind in ("weights", "gradients", "optimizer")
    ]
    assert per_parameter == pytest.approx([weights, gradients, optimizer], rel=0.01)


@pytest.mark.parametrize("recompute", ["none", "full"])
@pytest.mark.parametrize("runtime", ["pytorch", "megatron"])
def test_a_replica_holds_what_one_device_does(runtime, recompute):
    training = Training(recompute=recompute, micro_batch=4)
    alone, two = (
        step(llama(), "h100", 8, training, runtime),
        step(llama(), "h100", 16, training, runtime, dp=2),
    )
    assert two.peak_memory_bytes == pytest.approx(alone.peak_memory_bytes, rel=0.01)


def test_a_stage_keeps_a_micro_batch_for_each_stage_behind_it():
    peaks = step(tower(), training=Training("none", micro_batch=1), pp=4).memory.peak_bytes
    assert peaks["stage 1"] - peaks["stage 2"] == 2 * SAVED_BYTES


def test_interleaving_keeps_more_in_flight():
    """A share of (p - 1) / (p v) of a micro-batch's pass through the whole model."""
    training = Training("none", micro_batch=1)
    plain, interleaved = (step(tower(), training=training, pp=4, virtual_stages=v) for v in (1, 2))
    more = interleaved.memory.peak_bytes["stage 1"] - plain.memory.peak_bytes["stage 1"]
    assert more == pytest.approx(3 / 8 * LAYERS * SAVED_BYTES, rel=0.01)


def test_memory_stays_level_while_the_unscheduled_micro_batches_run():
    estimate = step(tower(), batch=64, pp=4)
    steady = next(row for row in estimate.rows("timeline") if row.kind == "steady")
    for curve in live_bytes(estimate).values():
        midway = [held for time_s, held in curve if time_s < (steady.start_s + steady.end_s) / 2][-1]
        assert midway == max(held for _, held in curve)


def test_tensor_sequence_and_context_parallelism_divide_the_activations():
    def held(**layout):
        return step(llama(1024), batch=8, training=Training(micro_batch=4), runtime="megatron", **layout)

    whole, tensors, context = (held(**given).memory_by_kind_bytes for given in ({}, {"tp": 4}, {"cp": 4}))
    sequences = held(tp=4, sequence_parallel=True).memory_by_kind_bytes
    assert tensors["weights"] == pytest.approx(whole["weights"] / 4, rel=0.01)
    assert context["weights"] == pytest.approx(whole["weights"], rel=1e-4)
    assert 0.35 < tensors["activations"] / whole["activations"] < 0.5
    for split in (sequences, context):
        assert split["activations"] == pytest.approx(whole["activations"] / 4, rel=0.1)


@pytest.mark.parametrize(
    ("layout", "recompute", "bytes_each"),
    [
        ({"tp": 4}, "none", 10 + 24 / 4 + 5 * 8 / 4),
        ({"tp": 4, "sequence_parallel": True}, "none", (34 + 5 * 8) / 4),
        ({"tp": 4, "sequence_parallel": True}, "selective", 34 / 4),
        ({"tp": 4}, "full", 2),
    ],
)
def test_a_layer_saves_what_korthikanti_et_al_work_out(layout, recompute, bytes_each):
    """For each element of its input. With as many tokens as features, their a s / h is the 8 heads."""

    def held(layers):
        sizes = {"n_layer": layers, "n_embd": 512, "n_head": 8, "n_positions": 512, "vocab_size": 512}
        dropouts = {"attn_pdrop": 0.1, "resid_pdrop": 0.1, "activation_function": "gelu"}
        graph = zoo.causal_lm({"model_type": "gpt2", **sizes, **dropouts}, seq=512, attention="eager")
        training = Training(recompute=recompute, micro_batch=16)
        return step(graph, "h100", 16, training, "megatron", **layout).memory_by_kind_bytes["activations"]

    assert (held(4) - held(3)) / (16 * 512 * 512) == pytest.approx(bytes_each, rel=0.02)


def test_expert_parallelism_divides_the_experts_alone():
    copied, spread = (step(mixtral(), dp=4, ep=ep).memory_by_kind_bytes["weights"] for ep in (1, 4))
    experts = 4 * 8 * 3 * 512 * 2048
    assert copied - spread == 2 * experts * 3 // 4


def test_the_cache_is_given_up_before_a_step_is_said_not_to_fit():
    def on(card):
        return step(llama(1024), card, 128, Training(micro_batch=64), "megatron", dp=2)

    ample = on(card := device("h100"))
    assert ample.reserved_memory_bytes > 1.3 * ample.peak_memory_bytes
    needed_gib = (ample.peak_memory_bytes + ample.memory.reserve_bytes.iloc[0]) / 2**30
    tight, short = (
        on(card.replace(memory_gib=needed_gib * k, usable_memory_share=1.0)) for k in (1.01, 0.99)
    )
    assert (tight.fits, short.fits) == (True, False)
    assert tight.reserved_memory_bytes < ample.reserved_memory_bytes
    assert [any("gives up blocks" in note for note in e.notes) for e in (ample, tight)] == [False, True]


def test_a_fused_loss_keeps_no_float32_logits():
    wide = llama(vocab_size=32768)
    usual, fused = (
        step(wide, training=Training(micro_batch=8, loss=loss), batch=32, dp=2).peak_memory_bytes
        for loss in (None, "fused-cross-entropy")
    )
    assert usual - fused == pytest.approx((12 - 2) * 8 * 256 * 32768, rel=0.1)
