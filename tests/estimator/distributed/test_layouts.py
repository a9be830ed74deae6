"""Layouts that are refused, and how far the others are to be trusted."""

import json
import pickle

import pytest

import costmodel
from costmodel import Cluster, CostModelError, Estimate, Parallel, Training
from tests.estimator.distributed.jobs import IDEAL, llama, mixtral, step, tower


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"dp": 3}, "dp=3 does not divide the batch of 16"),
        ({"dp": 2, "training": Training(micro_batch=3)}, "micro_batch=3 does not divide"),
        ({"pp": 3}, "pp=3 does not divide the model's 4 layers"),
        ({"pp": 2, "virtual_stages": 4}, "virtual_stages=4 does not divide the model's 4 layers"),
        ({"pp": 2, "virtual_stages": 2, "batch": 3}, "multiple of pp=2 micro-batches, not 3"),
        ({"tp": 3}, "tp=3"),
        ({"cp": 3}, "cp=3 does not divide the 256 tokens"),
        ({"cp": 16}, "16 ranks do not divide its 8 heads"),
        ({"dp": 2, "ep": 2}, "ep=2 needs a mixture of experts"),
        ({"tp": 2, "device": Cluster.of(IDEAL, 8)}, "2 devices, but the cluster has 8"),
        ({"dp": 2, "device": Cluster({"a": "l4", "b": "t4"})}, "identical devices"),
        ({"dp": 2, "runtime": "tensorrt", "device": "l4"}, "'tensorrt' does not train"),
        ({"zero": 4}, "zero must be a whole number from 0 to 3"),
        ({"virtual_stages": 2}, "needs a pipeline"),
    ],
)
def test_a_layout_that_does_not_divide_is_refused_by_name(options, cause):
    with pytest.raises(CostModelError, match=cause):
        step(llama(), **options)


@pytest.mark.parametrize(("layout", "cause"), [({"tp": 2}, "tp=2.*Conv.*Use dp"), ({"cp": 2}, "cp=2 needs")])
def test_a_convolutional_network_is_not_split_within_its_layers(layout, cause):
    with pytest.raises(CostModelError, match=cause):
        costmodel.estimate("resnet50", "h100", training=True, parallel=Parallel(**layout))


def test_a_cluster_without_a_layout_is_replicas():
    estimate = step(tower(), Cluster.of(IDEAL, 4))
    assert estimate.parallel == Parallel(dp=4)
    assert estimate.latency_s == step(tower(), dp=4).latency_s


def test_a_step_like_the_published_ones_has_an_interval():
    estimate = step(llama(), "h100", runtime="megatron", tp=2, pp=2)
    low_s, high_s = estimate.interval_s
    assert low_s < estimate.latency_s / 1.1 < estimate.latency_s * 1.1 < high_s


@pytest.mark.parametrize(
    ("graph", "options", "unlike"),
    [
        (mixtral, {}, "a model other than a dense transformer"),
        (tower, {}, "a model other than a dense transformer"),
        (llama, {"device": "l4"}, "devices like l4"),
        (llama, {"dtype": "float32"}, "products in this precision"),
        (llama, {"training": Training(lora_rank=4)}, "frozen parameters"),
        (llama, {"tp": 2}, "such a layout under pytorch"),
    ],
)
def test_any_other_says_why_it_has_none(graph, options, unlike):
    estimate = step(graph(), **{"device": "h100", "dp": 2} | options)
    assert estimate.interval_s is None
    assert any(f"has {unlike}, so there is no interval" in note for note in estimate.notes)


def test_an_old_attention_kernels_rate_is_named_where_it_matters():
    def is_noted(graph, runtime):
        return any("Triton kernel" in note for note in step(graph, "h100", dp=2, runtime=runtime).notes)

    assert [
        is_noted(llama(1024), "pytorch"),
        is_noted(llama(1024), "megatron"),
        is_noted(llama(intermediate_size=2**18), "pytorch"),
    ] == [
        True,
        False,
        False,
    ]


def test_a_step_survives_saving():
    estimate = step(llama(), "h100", runtime="megatron", tp=2, pp=2, dp=2, zero=1)
    saved = Estimate.from_dict(json.loads(json.dumps(estimate.to_dict())))
    for restored in (saved, pickle.loads(pickle.dumps(estimate))):
        assert restored.parallel == estimate.parallel
        assert restored.timeline.equals(estimate.timeline)
        assert str(restored) == str(estimate)
    assert all(part in str(estimate) for part in ("8 x h100-sxm", "dp=2, tp=2, pp=2, zero=1", "bubble"))
