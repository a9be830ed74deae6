"""Ensembles, by the rules of Triton's guide to them and of its ensemble scheduler."""

import json
import pickle

import pytest

import costmodel
from costmodel import CostModelError, serving
from costmodel.cli import main
from costmodel.serving.triton.config import schema
from tests.builders import ROUND, round_device
from tests.serving.triton.helpers import dense, one_second, replay, sequences

BATCHED = "dynamic_batching {}"
TIMES = {"decode": lambda n: 1.0, "classify": lambda n: 2.0, "segment": lambda n: 5.0}


def tensors(inputs="x", outputs="y", dims=1000):
    listed = [("input", inputs), ("output", outputs)]
    return " ".join(
        f'{role} {{ name: "{name}" data_type: TYPE_FP32 dims: [{dims}] }}'
        for role, names in listed
        for name in names
    )


def step(model, read, made, version=-1):
    maps = f'input_map {{ key: "x" value: "{read}" }} output_map {{ key: "y" value: "{made}" }}'
    return f'step {{ model_name: "{model}" model_version: {version} {maps} }}'


def ensemble(*steps, outputs="z", inside="", more="", dims=1000):
    scheduling = f"ensemble_scheduling {{ {inside} {' '.join(steps)} }}"
    return f'platform: "ensemble" max_batch_size: 4 {tensors("x", outputs, dims)} {scheduling} {more}'


def model(more="", max_batch_size=4, dims=1000):
    return f"max_batch_size: {max_batch_size} {tensors(dims=dims)} {more}"


FORK = step("segment", "a", "s"), step("classify", "a", "c"), step("decode", "x", "a")
CHAIN = step("decode", "x", "a"), step("classify", "a", "z")


@pytest.fixture
def repository(tmp_path):
    def write(whole, graph=None, **configs):
        for name, text in (dict.fromkeys(TIMES, model()) | configs | {"whole": whole}).items():
            (tmp_path / name / "1").mkdir(parents=True, exist_ok=True)
            (tmp_path / name / "config.pbtxt").write_text(text)
            if graph is not None:
                costmodel.save_graph(graph, tmp_path / name / "1" / "model.onnx")
        return tmp_path

    return write


def chained(path, workload, **options):
    times = {name: TIMES[name] for name in ("decode", "classify")}
    return serving.simulate_ensemble(path, times, workload, **options)


def latencies(run):
    return list(run.requests["latency_s"])


def test_branches_run_side_by_side_whatever_their_order_in_the_file(repository):
    run = serving.simulate_ensemble(repository(ensemble(*FORK, outputs="cs")), TIMES, replay([0, 0]))
    assert latencies(run) == [6, 11] and (run.bottleneck, run.capacity_per_s) == ("segment", 0.2)
    assert run.table["queue_s"].to_dict() == {"decode": 0.5, "segment": 2, "classify": 0.5}
    assert "Bottleneck   segment" in str(run) and "not validated" in run.notes[-1]


def test_each_model_batches_for_itself(repository):
    path = repository(ensemble(*CHAIN), classify=model(BATCHED))
    run = serving.simulate_ensemble(path, {"decode": one_second, "classify": lambda n: 5}, replay([0, 0, 0]))
    assert latencies(run) == [6, 11, 11]
    assert [run.stats(name).model["execution_count"] for name in ("decode", "classify")] == [3, 2]


@pytest.mark.parametrize("workload", [serving.Poisson(3, 40), serving.Concurrency(5, requests=50)])
def test_an_ensemble_of_one_model_is_that_model(repository, workload):
    own = model("dynamic_batching { max_queue_delay_microseconds: 50000 } instance_group { count: 2 }")
    path = repository(ensemble(step("decode", "x", "z")), decode=own)
    whole = serving.simulate_ensemble(path, {"decode": one_second}, workload, request_overhead_s=0.01)
    alone = serving.simulate(path / "decode", one_second, workload, request_overhead_s=0.01)
    assert latencies(whole) == pytest.approx(latencies(alone))
    assert whole.capacity_per_s == alone.capacity_per_s


def test_two_steps_of_one_model_share_its_queue(repository):
    path = repository(ensemble(step("decode", "x", "a"), step("decode", "a", "z")))
    run = serving.simulate_ensemble(path, {"decode": one_second}, replay([0, 0]))
    assert latencies(run) == [3, 4] and run.capacity_per_s == 0.5


def test_steps_may_ask_for_different_versions(repository):
    path = repository(ensemble(step("decode", "x", "a"), step("decode", "a", "z", version=1)))
    (path / "decode" / "2").mkdir()
    run = serving.simulate_ensemble(path, {"decode": one_second, "decode:1": lambda n: 3}, replay([0]))
    assert latencies(run) == [4]


def test_an_inner_ensemble_answers_once_all_of_its_steps_have(repository):
    inner = ensemble(*FORK, outputs="ys").replace('"c"', '"y"')
    path = repository(ensemble(step("inner", "x", "a"), step("decode", "a", "z")), inner=inner)
    assert latencies(serving.simulate_ensemble(path, TIMES, replay([0]))) == [7]


def test_a_step_inherits_the_requests_priority(repository):
    levels = model("dynamic_batching { priority_levels: 2 default_priority_level: 2 }")
    workload = replay([0, 0.1, 0.2], priority=[0, 0, 1], batch_size=4)
    run = chained(repository(ensemble(*CHAIN), decode=levels), workload)
    assert latencies(run) == pytest.approx([3, 6.9, 4.8])


def test_an_error_waits_for_the_steps_that_are_under_way(repository):
    short = model("dynamic_batching { default_queue_policy { max_queue_size: 1 } }")
    path = repository(ensemble(*FORK, outputs="cs"), segment=short)
    run = serving.simulate_ensemble(path, TIMES, replay([0, 0, 0, 0], batch_size=[4, 4, 4, 5]))
    assert list(run.requests["outcome"]) == ["ok", "ok", "queue_full", "too_large"]
    assert latencies(run) == [6, 11, 7, 0]


@pytest.mark.parametrize(("cached", "hit_s", "capacity_per_s"), [("whole", 0, 0.75), ("decode", 2, 0.5)])
def test_the_ensemble_and_its_models_may_each_cache(repository, cached, hit_s, capacity_per_s):
    on = {cached: "response_cache { enable: true }"}
    path = repository(ensemble(*CHAIN, more=on.get("whole", "")), decode=model(on.get("decode", "")))
    run = chained(path, replay([0, 10, 20], key=["a", "b", "a"]))
    assert latencies(run) == [3, 3, hit_s] and run.capacity_per_s == pytest.approx(capacity_per_s)
    assert latencies(chained(path, replay([0, 10], key="a"), cache_entries=0)) == [3, 3]


def test_a_limit_on_requests_in_flight_keeps_batches_small(repository):
    if "max_inflight_requests" not in schema().ModelEnsembling.DESCRIPTOR.fields_by_name:
        pytest.skip("needs a newer tritonclient")
    path = repository(ensemble(*CHAIN, inside="max_inflight_requests: 1"), classify=model(BATCHED))
    run = chained(path, replay([0, 0, 0]))
    assert latencies(run) == [3, 5, 7] and run.capacity_per_s == 0.5


def test_estimated_models_take_turns_on_their_device(repository):
    path = repository(ensemble(*FORK, outputs="cs"), dense())
    run = serving.simulate_ensemble(path, None, replay([0]), device=ROUND, include_transfers=False)
    each_s = costmodel.estimate(dense(), ROUND, batch=1).latency_s
    assert latencies(run) == pytest.approx([3 * each_s])
    assert (run.bottleneck, run.capacity_per_s) == (
        "decode + segment + classify",
        pytest.approx(1 / 3 / each_s),
    )
    with pytest.raises(CostModelError, match="GiB together"):
        serving.simulate_ensemble(path, None, replay([0]), device=round_device(memory_gib=0.008))


def test_a_model_on_the_cpu_is_spared_the_cards_options(repository):
    path = repository(ensemble(*CHAIN), dense(), decode=model("instance_group { kind: KIND_CPU }"))
    options = {"device": "l4", "runtime": "tensorrt", "dtype": "float16"}
    run = serving.simulate_ensemble(path, None, replay([0]), cpu="rpi5", threads=2, **options)
    assert list(run.table["device"]) == ["rpi5", "l4"]
    with pytest.raises(CostModelError, match="Name the server's CPU with cpu="):
        serving.simulate_ensemble(path, None, replay([0]), **options)


def test_a_requests_length_reaches_each_model_and_is_padded(repository):
    free = model(dims="-1, 1000")
    path = repository(ensemble(*CHAIN, dims="-1, 1000"), sequences(), decode=free, classify=free)
    options = {"device": ROUND, "include_transfers": False}
    for pad_to, tokens in ((None, 10), (16, 16)):
        run = serving.simulate_ensemble(path, None, replay([0], shape="10"), pad_to=pad_to, **options)
        assert latencies(run) == pytest.approx([2 * tokens * 2e-4])
    run = serving.simulate_ensemble(path, None, replay([0]), dims={"seq": 5}, **options)
    assert latencies(run) == pytest.approx([2e-3])
    with pytest.raises(CostModelError, match="no model that is estimated has 'sq'"):
        serving.simulate_ensemble(path, None, replay([0]), dims={"sq": 5}, **options)


@pytest.mark.parametrize(
    ("whole", "configs", "message"),
    [
        (model(), {}, "no ensemble_scheduling"),
        (ensemble(step("decod", "x", "z")), {}, "calls 'decod'.* Did you mean 'decode'"),
        (ensemble(step("../decode", "x", "z")), {}, "lacks"),
        (ensemble(step("decode", "z", "a"), CHAIN[1]), {}, "waits for 'z'"),
        (ensemble(*CHAIN, step("segment", "x", "z")), {}, "'z' has two sources"),
        (ensemble(*CHAIN, outputs="zw"), {}, "no step makes the output 'w'"),
        (ensemble(*CHAIN, step("segment", "x", "s")), {}, "nothing reads the tensor 's'"),
        (ensemble(step("whole", "x", "z")), {}, "a step of itself"),
        (ensemble(*CHAIN, more="instance_group {}"), {}, "has no instance_group"),
        (ensemble(*CHAIN), {"decode": model(max_batch_size=2)}, "'decode' takes at most 2"),
        (ensemble(*CHAIN), {"decode": model(tensors("m", ""))}, "leaves out its input 'm'"),
        (ensemble(*CHAIN), {"decode": model().replace('"y"', '"out"')}, "has no tensor 'y'"),
        (ensemble(*CHAIN), {"classify": model(dims=7)}, r"'a' is TYPE_FP32 \[-1, 1000\] to 'decode', but"),
        (ensemble(*CHAIN), {"decode": model().replace("FP32", "FP16")}, "but TYPE_FP16"),
        (ensemble(*CHAIN), {"decode": model("sequence_batching {}")}, "sequence_batching is not modelled"),
        (ensemble(*CHAIN * 200), {}, "at most 256 steps"),
    ],
    ids=range(16),
)
def test_what_triton_would_not_load_is_refused(repository, whole, configs, message):
    with pytest.raises(CostModelError, match=message):
        chained(repository(whole, **configs) / "whole", replay([0]))


def test_a_model_without_batches_may_spell_the_batch_out(repository):
    path = repository(ensemble(*CHAIN), decode=model(max_batch_size=0, dims="-1, 1000"))
    assert latencies(chained(path, replay([0], batch_size=3))) == [3]


def test_a_run_past_the_limit_is_refused_before_it_starts(repository):
    with pytest.raises(CostModelError, match="requests"):
        chained(repository(ensemble(*CHAIN)), serving.Concurrency(4, 1e8))


def test_it_is_saved_and_pickled(repository, tmp_path):
    run = chained(repository(ensemble(*CHAIN)), replay([0, 1]))
    assert str(pickle.loads(pickle.dumps(run))) == str(
        costmodel.read_report(run.report(tmp_path / "run.json"))
    )


def test_the_command_mixes_stated_measured_and_estimated_times(repository, capsys):
    path = repository(ensemble(*FORK, outputs="cs"), dense())
    stats = serving.simulate(path / "segment", lambda n: 0.5, replay([0])).stats()
    (path / "stats.json").write_text(json.dumps(stats))
    command = ["serving", "ensemble", str(path), "--clients", "1", "--requests", "2"]
    command += ["--latency-s", "decode=0.1+0.2", "--batch-stats", f"segment={path / 'stats.json'}"]
    assert main([*command, "-d", "l4", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["mean_s"] == pytest.approx(0.8)
    assert main(command) == 2
    assert "classify has no batch times. Give them in --latency-s, or --device" in capsys.readouterr().err
