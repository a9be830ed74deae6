import json

import pytest

import costmodel
from costmodel import CostModelError, Part, estimate, estimate_pipeline
from tests.builders import ROUND, Graph, round_device

ARRAY = round_device(array=(64, 64), peak_tflops={"float32": 1}, on_chip_mib=0.01)


def encoder():
    g = Graph(name="encoder")
    g.op("mm", "MatMul", g.input("x", "batch", "frames", 64), g.weight("w", 64, 64))
    return g


def decoder(past="past"):
    g = Graph(name="decoder")
    query = g.op("query", "MatMul", g.input("token", "batch", 1, 64), g.weight("w", 64, 64))
    g.op("scores", "MatMul", query, g.input("keys", "batch", 64, past))
    return g


@pytest.mark.parametrize("device", [ROUND, ARRAY, "l4"])
@pytest.mark.parametrize("pasts", [range(1, 141), range(300, 0, -17), [5, 200, 5, 90], range(9, 10)])
def test_it_is_the_sum_of_its_runs_estimated_one_by_one(device, pasts):
    parts = [encoder(), Part(decoder(), dims={"past": pasts})]
    whole = estimate_pipeline(parts, device, batch=2, dims={"frames": 100})
    first = estimate(encoder(), device, batch=2, dims={"frames": 100})
    estimator, step = costmodel.Estimator(device, batch=2), decoder()
    steps = [estimator.estimate(step, dims={"past": past}) for past in pasts]
    total_s = first.latency_s + sum(step.latency_s for step in steps)
    assert whole.latency_s == pytest.approx(total_s, rel=0.005)
    assert whole.macs == first.macs + sum(step.macs for step in steps)
    assert list(whole.table["runs"]) == [1, len(pasts)] and whole.table["share"].sum() == pytest.approx(1)
    assert whole.table["share"]["encoder"] == pytest.approx(first.latency_s / total_s, rel=0.005)
    assert list(whole.table.loc["decoder", ["first_run_s", "last_run_s"]]) == [
        steps[0].latency_s,
        steps[-1].latency_s,
    ]


def test_a_function_gives_each_runs_graph_and_is_asked_for_few_unless_exact():
    asked = []

    def step(run):
        asked.append(run)
        return decoder(1000 + run)

    sampled = estimate_pipeline([Part(step, 200)], ROUND, batch=1)
    assert len(asked) < 30
    exact = estimate_pipeline([Part(step, 200)], ROUND, batch=1, exact=True)
    assert set(asked) == set(range(200)) and sampled.latency_s == pytest.approx(exact.latency_s, rel=0.005)


def test_equal_runs_take_one_estimate_however_many():
    once = estimate(decoder(8), ROUND, batch=1)
    many = estimate_pipeline([Part(decoder(8), 10**12, name="sampler")], ROUND, batch=1, exact=True)
    assert many.latency_s == pytest.approx(1e12 * once.latency_s) and many.macs == 10**12 * once.macs


def test_all_weights_stay_loaded_but_shared_ones_count_once():
    weights, step = 4 * 64 * 64, decoder(8)
    activations = estimate(step, ROUND, batch=1).peak_memory_bytes - weights
    small = round_device(memory_gib=1.5 * weights / 2**30)
    apart = estimate_pipeline([step, decoder(8)], small, batch=1)
    assert (apart.peak_memory_bytes, apart.fits) == (2 * weights + activations, False)
    for parts in ([step, step], [step, Part(decoder(8), weights_of="decoder")]):
        shared = estimate_pipeline(parts, small, batch=1)
        assert (shared.weight_bytes, shared.peak_memory_bytes, shared.fits) == (
            weights,
            weights + activations,
            True,
        )
    elsewhere = estimate_pipeline([step, Part(decoder(8), device=small.replace(name="b"))], small, batch=1)
    assert elsewhere.fits and list(elsewhere.table["device"]) == ["round", "b"]


def test_a_parts_options_replace_the_pipelines():
    whole = estimate_pipeline([decoder(8), Part(decoder(8), batch=4)], ROUND, batch=1)
    assert whole.table["macs"]["decoder_2"] == 4 * whole.table["macs"]["decoder"]


def test_marks_reach_the_text_and_the_report(tmp_path):
    whole = estimate_pipeline([encoder(), Part(decoder(8), 3)], ROUND, batch=1)
    assert list(whole.inaccurate_nodes) == ["encoder/mm"]
    assert whole.inaccurate_share == pytest.approx(whole.table["share"]["encoder"])
    assert str(whole).startswith("encoder: This rests on a guessed size")
    saved = json.loads(whole.report(tmp_path / "whole.json").read_text())
    assert saved["latency_s"] == whole.latency_s and saved["table"][1]["runs"] == 3


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: [Part(decoder(), 3, dims={"past": range(4)})], "4 from dims.* and 3 from repeats"),
        (lambda: [Part(decoder(), dims={"past": range(0)})], "1 or more"),
        (lambda: [Part(decoder)], "needs repeats="),
        (lambda: [Part(decoder(), dims={"psat": [1, 2]})], "Part 'decoder'.*Did you mean 'past'"),
        (lambda: [Part(decoder(), dims={"past": [1, "2"]})], "whole number"),
        (lambda: [Part(decoder(), weights_of="encoder")], "weights_of"),
        (lambda: [Part(decoder(), dtyp="int8")], "Did you mean 'dtype'"),
        (decoder, "list of graphs and Parts"),
    ],
)
def test_a_wrong_part_is_refused(make, message):
    with pytest.raises(CostModelError, match=message):
        estimate_pipeline(make(), ROUND)


def test_a_dimension_that_no_part_has_is_refused():
    with pytest.raises(CostModelError, match=r"no part has a dimension 'frame'\. Did you mean 'frames'"):
        estimate_pipeline([encoder(), decoder()], ROUND, dims={"frame": 3})
