import json
import re

import pytest

from costmodel import CostModelError, serving
from tests.serving.triton.helpers import RECORDINGS, config, one_second, replay

CACHE = RECORDINGS / "probe_cache"


def cache_probe():
    return serving.simulate(CACHE, lambda n: 0.2 + 0.004 * n, serving.Replay(CACHE / "requests.csv"))


def shape_of(value):
    if isinstance(value, dict):
        return [(key, shape_of(inner)) for key, inner in value.items()]
    return [shape_of(inner) for inner in value] if isinstance(value, list) else type(value)


def written(tmp_path, data):
    path = tmp_path / "stats.json"
    path.write_text("\ufeff" + json.dumps(data, indent=1).replace("\n", "\r\n"), encoding="utf-8")
    return path


def test_stats_have_the_shape_of_a_real_servers():
    real = json.loads((CACHE / "stats.json").read_text())
    assert shape_of(json.loads(json.dumps(cache_probe().stats()))) == shape_of(real)
    assert serving.read_stats(CACHE / "stats.json") == real


def test_every_request_is_charged_its_whole_batch_and_refusals_are_counted_nowhere():
    limited = config("default_queue_policy { max_queue_size: 2 }")
    model = serving.simulate(limited, one_second, replay([0, 0.5, 0.5, 0.5])).stats().model
    assert model["inference_stats"]["compute_infer"] == {"count": 3, "ns": 3_000_000_000}
    assert model["inference_stats"]["queue"] == {"count": 3, "ns": 1_000_000_000}
    assert model["inference_stats"]["fail"] == {"count": 0, "ns": 0}
    assert model["batch_stats"][1]["compute_infer"] == {"count": 1, "ns": 1_000_000_000}
    assert model["last_inference"] == 2000


def test_prediction_beside_measurement():
    table = cache_probe().compare(CACHE / "stats.json")
    assert list(table.loc["cache_hit_count"]) == [2, 2, 0]
    assert abs(table.error["success_mean_s"]) < 0.02
    assert "fail_count" not in table.index


def test_prometheus_has_every_per_model_metric_of_a_real_server():
    from prometheus_client.parser import text_string_to_metric_families

    def series(text):
        return {line.rpartition(" ")[0] for line in text.splitlines() if 'model="sleep"' in line}

    real, ours = (RECORDINGS / "formats" / "metrics.prom").read_text(), cache_probe().prometheus()
    assert series(ours) == series(real)
    assert set(re.findall("# TYPE .*", ours)) <= set(re.findall("# TYPE .*", real))
    values = {family.name: family.samples[0].value for family in text_string_to_metric_families(ours)}
    assert (values["nv_inference_count"], values["nv_cache_num_hits_per_model"]) == (4, 2)
    assert values["nv_inference_compute_infer_duration_us"] == 616_000


def test_prometheus_cuts_each_request_down_to_microseconds():
    text = serving.simulate(config(), lambda n: 1.9e-6, replay([0, 1, 2])).prometheus()
    assert 'nv_inference_compute_infer_duration_us{model="m",version="1"} 3.0' in text


def test_batch_times_from_batch_stats(tmp_path):
    run = serving.simulate(config(), lambda n: 1 + n / 2, replay([0, 9], batch_size=[2, 4]))
    stats = serving.read_stats(written(tmp_path, run.stats()))
    assert [stats.batch_latency()(n) for n in (1, 2, 3, 4, 8)] == pytest.approx([1.5, 2, 2.5, 3, 5])
    assert "extrapolated" not in str(serving.simulate(config(), stats, replay([0], batch_size=[3])))
    assert "extrapolated" in str(serving.simulate(config(), stats, replay([0], batch_size=[8])))


def test_grpc_json_of_several_models(tmp_path):
    def entry(name, version, count):
        return {"name": name, "version": version, "inferenceStats": {"success": {"count": count, "ns": "9"}}}

    path = written(
        tmp_path, {"modelStats": [entry("a", "10", "3"), entry("a", "9", "4"), entry("b", "1", "5")]}
    )
    assert serving.read_stats(path, model="a").summary()["success_count"] == 3
    assert serving.read_stats(path, model="a", version=9).summary()["success_count"] == 4
    with pytest.raises(CostModelError, match="several models"):
        serving.read_stats(path)
    with pytest.raises(CostModelError, match="no batch_stats"):
        serving.read_stats(path, model="b").batch_latency()


@pytest.mark.parametrize("data", [[], {"error": "unknown model"}, {"model_stats": [{"name": "m"}]}])
def test_other_json_is_refused(tmp_path, data):
    with pytest.raises(CostModelError, match="not Triton's statistics"):
        serving.read_stats(written(tmp_path, data))
