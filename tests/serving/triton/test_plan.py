import json
import math

import pytest

from costmodel import serving
from costmodel.common.errors import OptionError
from costmodel.serving.triton.estimated_times import BatchLatency
from tests.builders import Graph, round_device
from tests.serving.triton.helpers import config, dense, with_unknown_op

# A batch of n takes max(4, 0.2 n) ms on the first, so 5000 samples a second at best; a quarter on the second.
SLOW = round_device(name="slow", memory_bandwidth_gb_s=1)
FAST = round_device(name="fast", memory_bandwidth_gb_s=4, peak_tflops={"float32": 0.04})


@pytest.fixture(scope="module")
def plan():
    return serving.plan(dense(), [SLOW, FAST], rate=10_000, p99_s=0.02)


def test_devices_are_ranked_by_how_many_it_takes(plan):
    assert plan.table[["device", "devices", "meets"]].values.tolist() == [
        ["fast", 1, True],
        ["slow", 3, True],
    ]
    assert (plan.table.p99_s <= 0.02).all() and (plan.table.load <= 0.9).all()
    assert plan.best.device == "fast" and "1 x fast" in str(plan)
    assert plan.trials.max_batch_size.nunique() > 1 and plan.trials.queue_delay_s.nunique() > 1
    assert json.loads(json.dumps(plan.to_dict(), allow_nan=False))["best"]["devices"] == 1


@pytest.mark.parametrize("device", [FAST, SLOW], ids=["fast", "slow"])
def test_the_written_config_meets_the_limit_on_other_traffic(plan, device, tmp_path):
    written = serving.read_config(plan.write_config(tmp_path, device.name))
    assert [(x.name, x.data_type, x.dims) for x in written.inputs] == [("x", "TYPE_FP32", (1000,))]
    result = serving.simulate(written, serving.batch_latency(dense(), device), serving.Poisson(10_000, 3, 99))
    assert result.p99_s <= 0.02 and not result.past_capacity


def test_prices_change_the_ranking():
    def ranked(prices):
        return serving.plan(dense(), [FAST, SLOW], 10_000, 0.02, prices, batch_sizes=32, queue_delays_s=0)

    assert ranked({"Slow": 1, "fast": 5}).table.cost_per_hour.tolist() == [3, 5]
    assert ranked({"slow": 100}).best.device == "slow" and "No price" in str(ranked({"slow": 100}))


def test_a_tighter_limit_takes_more_devices_than_the_load_alone():
    def devices(p99_s):
        return serving.plan(dense(), SLOW, 500, p99_s, batch_sizes=1, instances=1).best.devices

    assert devices(0.1) == 3 < devices(0.0045)


def test_past_one_server_the_traffic_is_split():
    found = serving.plan(dense(), SLOW, 2000, 0.1, batch_sizes=1, gpus_per_server=4)
    assert (found.best.devices, found.best.servers) == (9, 3)
    assert found.config().instance_groups[0].gpus == (0, 1, 2)
    assert found.simulation().load == pytest.approx(8 / 9, rel=0.03)


def test_a_second_instance_is_used_only_where_it_saves_a_device():
    linked = SLOW.replace(host_link_gb_s=0.002)  # the copies take as long as the inference
    assert serving.plan(dense(), linked, 50, 0.1, batch_sizes=1).best.instances == 1
    busy = serving.plan(dense(), linked, 180, 0.1, batch_sizes=1)
    assert (busy.best.devices, busy.best.instances) == (1, 2) and "not validated" in str(busy)


def test_a_slow_estimate_would_take_more_devices(monkeypatch):
    doubts = BatchLatency.doubts
    monkeypatch.setattr(BatchLatency, "doubts", lambda *given: doubts(*given)._replace(band=(0.5, 2.0)))
    found = serving.plan(dense(), SLOW, 400, 0.2, batch_sizes=1)
    assert (found.best.devices, found.best.devices_if_slow) == (2, 4)
    assert "if slow" in str(found) and "0.50 to 2.00 times" in str(found.simulation())


def test_when_nothing_meets_the_limit_the_nearest_is_named(tmp_path):
    missed = serving.plan(dense(), [SLOW, FAST], 100, 1e-4)
    assert missed.best is None and not missed.table.meets.any()
    assert missed.table.p99_s.tolist() == pytest.approx([0.001, 0.004], rel=0.02)
    assert "Nothing meets" in str(missed) and "x fast" in str(missed) and "do not help" in str(missed)
    with pytest.raises(OptionError, match=r"nearest.*'fast'"):
        missed.write_config(tmp_path / "config.pbtxt")
    assert not list(tmp_path.iterdir())
    assert "DOES NOT MEET" in missed.write_config(tmp_path, "fast").read_text()


def test_too_few_devices_are_said_to_be_the_cause():
    missed = serving.plan(dense(), SLOW, 20_000, 0.05, max_devices=2)
    assert missed.best is None and missed.rows[0].load == pytest.approx(2)
    assert "max_devices" in str(missed)


def test_a_device_that_cannot_load_the_model_is_a_row():
    tiny = FAST.replace(name="tiny", memory_gib=0.001)
    found = serving.plan(dense(), [tiny, "m40", SLOW], 10, 0.1, runtime="plain")
    assert found.table.meets.tolist() == [True, False, False]
    assert "does not fit" in str(found) and "compute capability" in str(found)
    assert "Nothing meets" in str(serving.plan(dense(), tiny, 10, 0.1))
    with pytest.raises(OptionError, match="does not fit"):
        found.config("tiny")


def test_a_given_config_keeps_all_but_the_searched_settings():
    base = config("preferred_batch_size: 2 default_queue_policy { max_queue_size: 500 }", 2)
    planned = serving.plan(dense(), SLOW, 3000, 0.05, config=base).config()
    assert (planned.name, planned.batching.default_policy.max_size) == ("m", 500)
    assert planned.batching.preferred_sizes == (planned.max_batch_size,) and planned.max_batch_size >= 16
    assert base.message.max_batch_size == 2


def test_requests_that_are_turned_away_count_as_late():
    base = config("default_queue_policy { max_queue_size: 1 }")
    found = serving.plan(dense(), SLOW, 150, 0.1, config=base, instances=1)
    assert found.best.devices > 1 and math.inf in found.trials.p99_s.tolist()


def test_graphs_without_a_batch_are_planned_one_request_at_a_time():
    opaque = Graph()
    opaque.task("work", 0.004)
    for graph in (opaque, dense(batch=1)):
        found = serving.plan(graph, SLOW, 400, 0.1)
        assert (found.best.devices, found.config().max_batch_size) == (2, 0)


def test_a_cpu_is_a_server_of_its_own():
    cpu = SLOW.replace(kind="cpu")
    found = serving.plan(dense(), cpu, 400, 0.2, batch_sizes=1, runtime="plain")
    assert found.best.devices == found.best.servers > 1
    assert found.config().instance_groups[0].kind == "cpu"


def test_the_runtime_names_the_backend():
    assert serving.plan(dense(), "l4", 10, 1, runtime="tensorrt").config().backend == "tensorrt"


def test_inaccurate_nodes_stay_marked(tmp_path):
    found = serving.plan(with_unknown_op(), FAST, 10, 0.1)
    assert found.best.inaccurate_share > 0 and list(found.to_dict()["inaccurate_nodes"]) == ["mystery"]
    assert "mystery: no rule" in str(found)
    assert "with inaccurate nodes" in found.write_config(tmp_path).read_text()


@pytest.mark.parametrize(
    "change",
    [
        {"rate": 0},
        {"rate": math.nan},
        {"p99_s": -1},
        {"devices": []},
        {"devices": [SLOW, FAST.replace(name="slow")]},
        {"prices": {"slwo": 1}},
        {"prices": {"slow": -1}},
        {"max_load": 90},
        {"batch_sizes": [0]},
        {"instances": []},
        {"graph": dense(batch=1), "request_size": 2},
    ],
)
def test_bad_arguments_are_refused(change):
    with pytest.raises(OptionError):
        serving.plan(**({"graph": dense(), "devices": SLOW, "rate": 10, "p99_s": 0.1} | change))


def test_runtime_and_precision_are_searched_and_must_save_a_device(tmp_path):
    wide = Graph()
    wide.op("product", "MatMul", wide.input("x", "batch", 2048, 2048), wide.weight("w", 2048, 8192))
    wide.op("mean", "ReduceMean", "product", wide.constant("axes", [1]))
    search = {"batch_sizes": 4, "queue_delays_s": 0, "instances": 1}
    busy = serving.plan(wide, "l4", 2000, 0.2, **search)
    assert busy.best.dtype == "float16" and set(busy.alternatives.runtime) == {"pytorch", "tensorrt"}
    stored = serving.plan(wide, "l4", 2000, 0.2, dtype=[None], **search)
    assert busy.best.devices < stored.best.devices and len(busy.table) == 1 < len(busy.alternatives)
    assert f"As stored, it takes {stored.best.devices} x l4" in busy.notes[0]
    written = serving.read_config(busy.write_config(tmp_path))
    again = serving.simulate(written, serving.batch_latency(wide, "l4"), busy.simulation().workload)
    assert again.p99_s == busy.best.p99_s
    idle = serving.plan(wide, "l4", 1, 0.2, **search)
    assert (idle.best.runtime, idle.best.dtype) == ("pytorch", None)


def test_threads_are_searched_on_a_cpu():
    found = serving.plan(dense(), "rpi5", 20_000, 0.05, batch_sizes=1)
    fixed = [serving.plan(dense(), "rpi5", 20_000, 0.05, batch_sizes=1, threads=n).best for n in (1, 2, 4)]
    assert found.best.devices == min(row.devices for row in fixed)
    parameters = found.config().message.parameters
    assert parameters["intra_op_thread_count"].string_value == str(found.best.threads)
