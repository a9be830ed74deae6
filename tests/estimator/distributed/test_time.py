"""The time of a step over several devices, against the closed forms that the scheduler is never told."""

from itertools import pairwise

import pytest

import costmodel
from costmodel import Cluster, Parallel, Training, zoo
from costmodel.estimator.distributed import timetable
from tests.estimator.distributed.jobs import IDEAL, LAYER_PARAMETERS, LAYERS, llama, mixtral, step, tower

NO_OPTIMIZER = Training("none", micro_batch=1)
#: Reducing the tower's gradients takes about as long as half a backward pass.
SLOW_LINKS = IDEAL.replace(link_gb_s=1e-3)
LAYOUTS = [
    {"dp": 4, "zero": 3},
    {"tp": 2, "pp": 2, "dp": 2, "zero": 1, "sequence_parallel": True},
    {"pp": 2, "virtual_stages": 2},
    {"cp": 2, "dp": 2, "zero": 2},
]


def communication_s(estimate):
    return estimate.time_by_phase_s["communication"]


@pytest.mark.parametrize(
    ("pp", "virtual", "micro_batches"), [(2, 1, 2), (4, 1, 3), (4, 1, 64), (8, 1, 29), (4, 2, 8), (2, 4, 64)]
)
def test_the_bubble_is_that_of_the_closed_form(pp, virtual, micro_batches):
    whole = step(tower(), batch=micro_batches, training=NO_OPTIMIZER)
    piped = step(tower(), batch=micro_batches, training=NO_OPTIMIZER, pp=pp, virtual_stages=virtual)
    working_s, share = whole.latency_s / pp, (pp - 1) / (virtual * micro_batches)
    assert piped.latency_s == pytest.approx(working_s * (1 + share), rel=0.005)
    assert piped.time_by_phase_s["bubble"] == pytest.approx(working_s * share, rel=0.02)


@pytest.mark.parametrize("layout", [*LAYOUTS, {"pp": 4, "dp": 2, "zero": 3}])
def test_scheduling_a_few_rounds_gives_what_scheduling_all_would(layout, monkeypatch):
    few = step(llama(), "h100", batch=64, runtime="megatron", **layout)
    monkeypatch.setattr(timetable, "_ROUNDS", 100)
    every = step(llama(), "h100", batch=64, runtime="megatron", **layout)
    assert len(few.timeline) < len(every.timeline)
    assert few.latency_s == pytest.approx(every.latency_s, rel=0.002)
    assert few.peak_memory_bytes == every.peak_memory_bytes


@pytest.mark.parametrize("layout", LAYOUTS)
def test_counts_are_the_whole_models_and_the_parts_add_up(layout):
    whole, split = (step(llama(), "h100", runtime="megatron", **given) for given in ({}, layout))
    assert (split.parameters, split.trained_parameters) == (whole.parameters, whole.trained_parameters)
    assert split.macs == pytest.approx(whole.macs, rel=1e-6)
    assert split.mfu * split.latency_s * split.parallel.devices == pytest.approx(whole.mfu * whole.latency_s)
    assert split.samples_per_s == pytest.approx(16 / split.latency_s)
    assert sum(split.time_by_phase_s.values()) == pytest.approx(split.latency_s)
    assert sum(split.time_by_bound_s.values()) == pytest.approx(split.latency_s)
    assert sum(split.memory_by_kind_bytes.values()) == split.peak_memory_bytes


@pytest.mark.parametrize("layout", [{"tp": 4}, {"tp": 4, "sequence_parallel": True}, {"cp": 4}, {"dp": 4}])
def test_with_free_links_four_devices_take_a_quarter(layout):
    whole, split = (step(llama(), training=NO_OPTIMIZER, **given) for given in ({}, layout))
    assert split.latency_s == pytest.approx(whole.latency_s / 4, rel=0.02)


def test_without_overlap_the_gradients_take_a_rings_time():
    shown = step(tower(), SLOW_LINKS, batch=4, dp=4, overlap_dp=False)
    wire_s = 2 * (3 / 4) * 2 * LAYERS * LAYER_PARAMETERS / (SLOW_LINKS.link_gb_s * 1e9)
    assert wire_s < communication_s(shown) < 1.6 * wire_s


def test_overlap_hides_all_but_the_last_bucket():
    links = IDEAL.replace(link_gb_s=1e-3)
    shown, hidden = (step(tower(4096), links, batch=4, dp=4, overlap_dp=given) for given in (False, True))
    assert communication_s(hidden) == pytest.approx(communication_s(shown) / LAYERS, rel=0.02)
    assert shown.latency_s - hidden.latency_s == pytest.approx(
        communication_s(shown) - communication_s(hidden)
    )


def test_zero_3_moves_half_as_much_again_and_does_so_for_each_micro_batch():
    def moved_s(zero, batch):
        return communication_s(step(tower(), SLOW_LINKS, batch, dp=4, zero=zero, overlap_dp=False))

    assert moved_s(1, 4) == pytest.approx(moved_s(0, 4), rel=0.01) == moved_s(0, 8)
    assert moved_s(3, 4) == pytest.approx(1.5 * moved_s(0, 4), rel=0.01)
    assert moved_s(3, 8) == pytest.approx(2 * moved_s(3, 4), rel=0.01)


def test_tensor_traffic_hides_beside_its_products():
    layout = {"tp": 4, "sequence_parallel": True, "runtime": "megatron"}
    shown, hidden = (step(llama(), SLOW_LINKS, overlap_tp=given, **layout) for given in (False, True))
    assert 0 < communication_s(hidden) < 0.6 * communication_s(shown)
    assert hidden.time_by_phase_s["forward"] == pytest.approx(shown.time_by_phase_s["forward"])


def test_spread_experts_send_tokens_and_have_fewer_replicas():
    copied, spread = (step(mixtral(), SLOW_LINKS, dp=4, ep=ep, overlap_dp=False) for ep in (1, 4))
    assert [kernel.op for kernel in spread.rows("kernels")].count("AllToAll") == 4
    assert spread.macs == pytest.approx(copied.macs, rel=1e-6)
    replicas = f"{IDEAL.name}:replicas"
    assert spread.lanes.busy_s[replicas] < copied.lanes.busy_s[replicas] / 10


def test_small_shards_wait_for_the_host():
    few, many = (step(llama(), "h100", runtime="megatron", tp=tp) for tp in (2, 8))
    assert many.host_wait_s > many.latency_s / 2
    assert many.latency_s > few.latency_s


def test_a_slow_network_shows_only_across_nodes():
    def latency_s(count, network_gb_s):
        return step(llama(), Cluster.of("h100", count, 8, network_gb_s)).latency_s

    assert latency_s(8, 1) == latency_s(8, 400)
    assert latency_s(16, 1) > 2 * latency_s(16, 400)


def test_the_last_stage_hands_layers_on_unless_told_not_to():
    wide = llama(vocab_size=32768, num_hidden_layers=8)
    balanced, even = (step(wide, pp=2, balance_stages=given) for given in (True, False))
    assert balanced.latency_s < 0.85 * even.latency_s
    assert any("The stages have 6, 2 layers" in note for note in balanced.notes)
    assert not any("stages have" in note for note in even.notes)


@pytest.mark.parametrize("zero", [0, 3])
def test_replicas_train_any_graph(zero):
    graph = zoo.resnet50()
    alone = costmodel.estimate(graph, "a100-sxm4-80gb", batch=128, training=True)
    layout = Parallel(dp=8, zero=zero)
    eight = costmodel.estimate(graph, "a100-sxm4-80gb", batch=1024, training=True, parallel=layout)
    assert eight.macs == pytest.approx(8 * alone.macs)
    assert eight.latency_s == pytest.approx(alone.latency_s, rel=0.05)
    assert eight.memory_by_kind_bytes["activations"] == pytest.approx(
        alone.memory_by_kind_bytes["activations"], rel=0.03
    )


def test_the_work_of_estimating_grows_with_neither_replicas_nor_micro_batches():
    layout = {"runtime": "megatron", "tp": 2, "pp": 2, "zero": 1}
    small, large = step(llama(), "h100", 16, dp=2, **layout), step(llama(), "h100", 2**24, dp=4096, **layout)
    assert (len(large.timeline), len(large.kernels)) == (len(small.timeline), len(small.kernels))


def test_the_timeline_has_a_lane_for_each_stage_stream_and_link():
    estimate = step(tower(), SLOW_LINKS, batch=32, pp=2, dp=2, zero=1)
    lanes = dict(list(estimate.timeline.groupby("lane")))
    streams = {"stage 0:replicas", "stage 1:replicas", "stage 0->stage 1", "stage 1->stage 0"}
    assert set(lanes) == set(estimate.lanes.index) == {"stage 0", "stage 1", *streams}
    assert set(lanes["stage 0:replicas"].kind) == {"gather weights", "reduce gradients"}
    last = [name.split(",")[0] for name in lanes["stage 1"].name]
    assert list(dict.fromkeys(last))[:4] == ["forward 1", "backward 1", "forward 2", "backward 2"]
    assert {"10 more micro-batches", "backward 16", "optimizer"} <= set(last)
    for spans in lanes.values():
        assert all(a.end_s <= b.start_s + 1e-9 for a, b in pairwise(spans.itertuples()))
    assert estimate.timeline.end_s.max() == pytest.approx(estimate.latency_s)


def test_a_mixtures_sequences_split_like_any_others():
    whole, split = (step(mixtral(), training=NO_OPTIMIZER, **given) for given in ({}, {"cp": 4, "ep": 4}))
    assert split.macs == pytest.approx(whole.macs, rel=1e-6)
    assert split.latency_s == pytest.approx(whole.latency_s / 4, rel=0.02)
