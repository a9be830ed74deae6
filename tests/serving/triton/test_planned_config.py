"""What a plan writes does what it priced."""

import pickle
import random

import onnx
import pytest

from costmodel import serving
from tests import builders
from tests.builders import ROUND
from tests.serving.triton.helpers import RECORDINGS, config, dense, replay

GIVEN = [
    None,
    None,
    'backend: "onnxruntime" max_batch_size: 8',
    'platform: "onnxruntime_onnx"',
    'platform: "tensorrt_plan" max_batch_size: 64 optimization { cuda { graphs: true } }',
    'backend: "pytorch" max_batch_size: 4 dynamic_batching { preferred_batch_size: 2 }',
    'backend: "python" max_batch_size: 4',
    """backend: "onnxruntime" max_batch_size: 8 optimization { execution_accelerators {
        gpu_execution_accelerator { name: "tensorrt" parameters { key: "precision_mode" value: "FP16" } } } }
        parameters { key: "intra_op_thread_count" value { string_value: "16" } }""",
]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    nodes = [builders.node("MatMul", "x,w", "h"), builders.node("Relu", "h", "y")]
    saved = builders.model(
        nodes, [builders.info("x", ["n", 64, 256])], weights=[builders.stored("w", (256, 256))]
    )
    onnx.save(saved, path := tmp_path_factory.mktemp("planned") / "model.onnx")
    return path


def plan(model, device, given=None, **options):
    options = {"batch_sizes": 4, "queue_delays_s": 0, "instances": 1, **options}
    return serving.plan(model, device, 300, 0.5, config=given and serving.parse_config(given), **options)


@pytest.mark.parametrize("seed", range(30))
def test_the_written_config_alone_gives_the_plans_figures(seed, model, tmp_path):
    rng = random.Random(seed)
    device, given = rng.choice(["l4", "h100-sxm", "epyc-7742"]), rng.choice(GIVEN)
    choices = {"batch_sizes": [1, 5, 32], "instances": [1, 2], "queue_delays_s": [0, 0.004]}
    if device == "epyc-7742":
        choices |= {"runtime": ["onnxruntime", "pytorch", "plain"], "threads": [None, 1, 4]}
    else:
        choices |= {"runtime": [None, "onnxruntime", "tensorrt", "pytorch", "pytorch-compile"]}
        choices |= {"dtype": [None, "float32", "fp16", "bfloat16"], "weight_dtype": [None, None, "int8"]}
    found = plan(model, device, given, **{name: rng.choice(values) for name, values in choices.items()})

    written = found.write_config(tmp_path)
    again = serving.simulate(written, serving.batch_latency(model, device), found.simulation().workload)
    best = found.best
    assert (again.p50_s, again.p99_s, again.conditions) == (best.p50_s, best.p99_s, best.conditions)
    assert again.instances == best.instances * best.devices // best.servers
    assert "asked for" not in str(found)


@pytest.mark.parametrize("given", [None, "max_batch_size: 8"])
def test_an_onnx_file_goes_to_the_backend_that_loads_it(model, given):
    found = plan(model, "l4", given)
    assert (found.config().backend, found.simulation().conditions.split(",")[0]) == ("onnxruntime",) * 2


def test_tensorrt_under_the_onnxruntime_backend_is_its_accelerator(model):
    text = plan(model, "l4", GIVEN[2], runtime="tensorrt", dtype="float16").config().to_pbtxt()
    assert all(word in text for word in ('backend: "onnxruntime"', 'name: "tensorrt"', '"FP16"'))


def test_the_file_that_a_backend_needs_is_named(model, tmp_path):
    found = plan(model, "l4", runtime="tensorrt", dtype="float16")
    for text in (str(found), found.write_config(tmp_path).read_text()):
        assert "model.plan: build that engine in float16, for batches of 1 to 4" in text


def test_the_threads_that_were_priced_are_written(model):
    for threads, written in ((4, "4"), (None, "64")):
        parameters = plan(model, "epyc-7742", threads=threads).config().message.parameters
        assert parameters["intra_op_thread_count"].string_value == written


def test_a_given_config_stays_loadable_and_what_changed_is_said(model):
    given = """backend: "tensorrt" max_batch_size: 64 model_warmup { name: "w" batch_size: 64 }
        instance_group { count: 3 profile: "1" }
        optimization { cuda { graphs: true graph_spec [{ batch_size: 2 }, { batch_size: 64 }] } }"""
    found = plan(model, "l4", given)
    message = found.config().message
    assert message.model_warmup[0].batch_size == 4 and list(message.instance_group[0].profile) == ["1"]
    assert [spec.batch_size for spec in message.optimization.cuda.graph_spec] == [2]
    assert "replaces the given one's max_batch_size" in str(found)


def test_results_can_be_pickled(model):
    def copied(item):
        return pickle.loads(pickle.dumps(item))

    found, served = plan(model, "l4", runtime="tensorrt"), config("", more='input { name: "x" dims: 1000 }')
    assert copied(served) == served
    assert str(copied(found)) == str(found) and copied(found).config() == found.config()
    for latency in (serving.batch_latency(model, "l4"), serving.batch_latency(dense(), ROUND, config=served)):
        before = latency(3)
        assert copied(latency)(3) == before
    stats = serving.read_stats(RECORDINGS / "probe_grow" / "stats.json")
    assert copied(stats) == stats
    for workload in (replay([0, 1]), serving.Concurrency(2, 1), serving.Poisson(5, 2)):
        result = serving.simulate(served, lambda size: 0.1, workload)
        again = copied(result)
        assert again.to_dict() == result.to_dict() and again.requests.equals(result.requests)
        assert again.prometheus() == result.prometheus()
