"""What a backend fills in, and that each setting is modelled or named."""

import pytest

from costmodel import estimate, serving
from costmodel.common.errors import FileError
from costmodel.serving.triton.config import schema
from tests.builders import ROUND, round_device
from tests.serving.triton.helpers import config, dense, memberships, one_second, replay

X, Y = 'input { name: "x" dims: 1000 } ', 'output { name: "y" dims: 1000 } '
CPU = round_device(kind="cpu", cores=8)


def parameter(key, value):
    return f'parameters {{ key: "{key}" value {{ string_value: "{value}" }} }}'


def accelerator(name, kind="gpu", **parameters):
    listed = " ".join(f'parameters {{ key: "{key}" value: "{value}" }}' for key, value in parameters.items())
    inner = f'{kind}_execution_accelerator {{ name: "{name}" {listed} }}'
    return f"optimization {{ execution_accelerators {{ {inner} }} }}"


def served(text, device, backend="onnxruntime", **options):
    latency = serving.batch_latency(dense(), device, **options)
    return serving.simulate(config("", more=f'backend: "{backend}" {text}'), latency, replay([0]))


@pytest.mark.parametrize(
    ("text", "batches"),
    [
        ('backend: "tensorrt"', True),
        (f'platform: "tensorrt_plan" {X} {Y}', True),
        ('backend: "onnxruntime"', True),
        (f'backend: "onnxruntime" {X}', True),
        (f'backend: "onnxruntime" {X} {Y}', False),
        ('backend: "pytorch"', False),
        ('backend: "python"', False),
    ],
)
def test_auto_complete_turns_batching_on(text, batches):
    workload = replay([0, 0.1, 0.2])
    result = serving.simulate(config(more=text), one_second, workload)
    assert memberships(result.requests) == ([[0], [1, 2]] if batches else [[0], [1], [2]])
    assert ("auto-complete adds" in str(result)) == batches
    assert serving.simulate(config(more=text), one_second, workload, auto_complete=False).mean_batch_size == 1


def test_auto_complete_gives_a_model_that_batches_a_size():
    def run(backend, graph):
        bare = serving.parse_config(f'backend: "{backend}"')
        return serving.simulate(bare, serving.batch_latency(graph, "l4"), replay([0] * 9))

    assert run("onnxruntime", dense()).batches.batch_size.max() == 4
    assert run("onnxruntime", dense(batch=1)).batches.batch_size.max() == 1
    assert "Set max_batch_size" in str(run("tensorrt", dense()))


@pytest.mark.parametrize(
    ("backend", "text", "device", "options"),
    [
        (
            "onnxruntime",
            accelerator("tensorrt", precision_mode="bf16"),
            "l4",
            {"runtime": "tensorrt", "dtype": "bfloat16"},
        ),
        ("onnxruntime", accelerator("tensorrt", trt_engine_cache_enable=1), "l4", {"runtime": "tensorrt"}),
        (
            "onnxruntime",
            accelerator("cuda", use_tf32=0),
            "l4",
            {"runtime": "onnxruntime", "dtype": "float32"},
        ),
        ("onnxruntime", parameter("intra_op_thread_count", 2), CPU, {"threads": 2}),
        ("onnxruntime", parameter("execution_mode", 0) + parameter("inter_op_thread_count", 2), CPU, {}),
        ("pytorch", parameter("INTRA_OP_THREAD_COUNT", 2), CPU, {"runtime": "pytorch", "threads": 2}),
        ("pytorch", 'runtime: "model.py"', "l4", {"runtime": "pytorch-compile"}),
    ],
)
def test_a_setting_becomes_an_option(backend, text, device, options):
    result, plain = served(text, device, backend), serving.batch_latency(dense(), device, **options)
    assert (result.mean_s, result.conditions) == (pytest.approx(plain(1)), plain.conditions())
    assert "Not modelled" not in str(result)


@pytest.mark.parametrize(
    ("text", "name"),
    [
        ("optimization { graph { level: 2 } }", "optimization.graph.level = 2"),
        ("optimization { priority: PRIORITY_MIN }", "PRIORITY_MIN"),
        ("optimization { cuda { graphs: true } }", "cuda.graphs"),
        ("optimization { input_pinned_memory { enable: false } }", "input_pinned_memory.enable = false"),
        ("optimization { eager_batching: true }", "eager_batching"),
        (accelerator("openvino", "cpu"), "openvino"),
        (accelerator("tensorrt", trt_sparsity_enable=1), "trt_sparsity_enable"),
        (accelerator("tensorrt", trt_cuda_graph_enable=1), "trt_cuda_graph_enable"),
        (parameter("execution_mode", 1), "execution_mode"),
        (parameter("gpu_mem_limit", 1000), "gpu_mem_limit"),
        ('instance_group { profile: "1" }', "profile"),
        ("instance_group { secondary_devices { kind: KIND_NVDLA } }", "secondary_devices"),
        ('model_operations { op_library_filename: "ops.so" }', "op_library_filename"),
    ],
)
def test_a_setting_that_is_not_modelled_is_named(text, name):
    estimated = served(text, "l4")
    assert name in " ".join(estimated.notes) and estimated.batch_time_band is None
    assert name in str(serving.simulate(config(more=text), one_second, replay([0])))


def test_every_switch_of_the_optimization_schema_is_named():
    def switches(descriptor, path=()):
        for field in descriptor.fields:
            if field.type == field.TYPE_BOOL and field.name != "enable":
                yield (*path, field.name)
            elif field.message_type:
                yield from switches(field.message_type, (*path, field.name))

    paths = list(switches(schema().ModelOptimizationPolicy.DESCRIPTOR, ("optimization",)))
    assert len(paths) >= 4
    for path in paths:
        text = " { ".join(path) + ": true" + " }" * (len(path) - 1)
        assert ".".join(path) in str(served(text, "l4"))


def test_an_option_that_overrides_a_setting_is_noted():
    result = served(parameter("intra_op_thread_count", 2), CPU, threads=4)
    assert "sets threads to 2, but 4 was asked for" in str(result)


@pytest.mark.parametrize(
    ("text", "device", "message"),
    [
        (accelerator("tensorrt", precision_mode="HALF"), "l4", "precision_mode is 'HALF'"),
        (parameter("intra_op_thread_count", "four"), CPU, "intra_op_thread_count is 'four'"),
    ],
)
def test_a_value_that_triton_would_refuse_is_refused(text, device, message):
    with pytest.raises(FileError, match=message):
        served(text, device)


def test_what_requests_ask_for_in_vain_is_noted():
    workload = replay([0], priority=[2], timeout_s=[1])
    result = serving.simulate(config(""), serving.batch_latency(dense(), ROUND), workload)
    assert "priorities" in str(result) and "timeouts" in str(result)


@pytest.mark.parametrize(
    ("graphs", "asked", "replayed"), [("true", None, True), ("false", None, False), ("false", True, True)]
)
def test_a_captured_batch_is_replayed_as_a_cuda_graph(graphs, asked, replayed):
    text = f"optimization {{ cuda {{ graphs: {graphs} }} }}"
    result = served(text, "l4", "tensorrt", cuda_graph=asked, include_transfers=False)
    times_s = [
        estimate(dense(), "l4", batch=1, runtime="tensorrt", cuda_graph=on).latency_s for on in (False, True)
    ]
    assert times_s[0] != times_s[1] and result.mean_s == pytest.approx(times_s[replayed])
