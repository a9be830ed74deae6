import json

import onnx
import pytest

import costmodel
from costmodel import serving
from costmodel.common.errors import DeviceError, FileError, InaccurateError, OptionError
from tests import builders
from tests.builders import ROUND, round_device
from tests.serving.triton.helpers import config, dense, replay, sequences, with_unknown_op

LINKED = round_device(host_link_gb_s=0.004)  # a sample of 4000 bytes takes 1 ms
X = 'input { name: "x" data_type: TYPE_FP32 dims: 1000 } '
Y = 'output { name: "y" data_type: TYPE_FP32 dims: 1000 } '


def lone_request(latency, more="", max_batch_size=8):
    return serving.simulate(config("", max_batch_size, more), latency, replay([0]))


@pytest.mark.parametrize("size", [1, 3, 8])
def test_a_batch_takes_its_estimate_and_its_copies(size):
    latency = serving.batch_latency(dense(), LINKED)
    copy_in_s, infer_s, copy_out_s = latency.phases(size)
    assert infer_s == costmodel.estimate(dense(), LINKED, batch=size).latency_s
    assert copy_in_s == copy_out_s == pytest.approx(size * 1e-3, rel=0.02)
    whole = costmodel.estimate(dense(), LINKED, batch=size, include_transfers=True)
    assert latency(size) == pytest.approx(whole.latency_s)
    assert serving.batch_latency(dense(), LINKED, include_transfers=False)(size) == infer_s


def test_copies_are_the_input_and_output_statistics():
    latency = serving.batch_latency(dense(), LINKED)
    stats = lone_request(latency).stats().summary()
    phases = [stats[f"compute_{phase}_mean_s"] for phase in ("input", "infer", "output")]
    assert phases == pytest.approx(list(latency.phases(1)), rel=1e-5)


def test_tensors_cross_in_the_configs_type_and_only_listed_outputs_return():
    graph = dense()
    graph.op("other", "Relu", "x")
    half = serving.batch_latency(graph, LINKED.replace(peak_tflops={"float16": 1}), dtype="float16")
    assert half.phases(8)[::2] == pytest.approx((4e-3, 8e-3), rel=0.02)
    assert half.for_config(config(more=X + Y)).phases(8)[::2] == pytest.approx((8e-3, 8e-3), rel=0.02)


TENSORRT_PROVIDER = """backend: "onnxruntime" optimization { execution_accelerators {
    gpu_execution_accelerator { name: "tensorrt" parameters { key: "precision_mode" value: "FP16" } } } }"""


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ('platform: "tensorrt_plan"', {"runtime": "tensorrt"}),
        ('backend: "onnxruntime"', {"runtime": "onnxruntime"}),
        ('platform: "pytorch_libtorch"', {"runtime": "pytorch"}),
        (TENSORRT_PROVIDER, {"runtime": "tensorrt", "dtype": "float16"}),
    ],
)
def test_the_backend_picks_the_runtime(text, options):
    result = lone_request(serving.batch_latency(dense(), "l4"), text)
    assert result.conditions == ", ".join(options.values())
    assert result.mean_s == pytest.approx(serving.batch_latency(dense(), "l4", **options)(1))
    assert "backend is" not in str(result)


def test_a_runtime_that_is_not_the_backends_is_noted():
    asked = lone_request(serving.batch_latency(dense(), ROUND, runtime="plain"), 'backend: "tensorrt"')
    assert asked.conditions == "plain" and "plain runtime was asked for" in str(asked)
    assert "not modelled" in str(lone_request(serving.batch_latency(dense(), ROUND), 'backend: "openvino"'))


@pytest.mark.parametrize("length", ["seq", None])
def test_the_configs_dims_bind_the_graph(length):
    latency = serving.batch_latency(sequences(length), ROUND)
    result = lone_request(latency, 'input { name: "x" dims: [50, 1000] }')
    assert result.mean_s == pytest.approx(0.01) and not result.inaccurate_nodes
    assert lone_request(latency, 'input { name: "x" dims: [-1, 1000] }').inaccurate_nodes


def test_dims_and_shapes_settle_what_the_config_leaves_free():
    for options in ({"dims": {"seq": 50}}, {"shapes": {"x": (1, 50, 1000)}}):
        latency = serving.batch_latency(sequences(), ROUND, **options)
        assert latency(4) == pytest.approx(0.04)
        assert lone_request(latency, 'input { name: "x" dims: [-1, 1000] }').mean_s == pytest.approx(0.01)
        with pytest.raises(FileError, match="60"):
            lone_request(latency, 'input { name: "x" dims: [60, 1000] }')


def test_without_batching_the_dims_hold_every_axis():
    latency = serving.batch_latency(dense(), ROUND)
    assert lone_request(latency, 'input { name: "x" dims: [50, 1000] }', 0).mean_s == pytest.approx(0.01)


def test_a_batch_that_is_not_the_first_axis_is_not_tritons():
    with pytest.raises(OptionError, match="first dimension"):
        lone_request(serving.batch_latency(sequences("batch", first="time"), ROUND, dims={"time": 5}))


def test_a_fixed_batch_is_served_one_at_a_time_or_refused():
    latency = serving.batch_latency(dense(batch=50), ROUND)
    assert lone_request(latency, max_batch_size=0).mean_s == pytest.approx(0.01)
    with pytest.raises(OptionError, match="dynamic batch"):
        lone_request(latency)
    with pytest.raises(FileError, match="fixed at 50"):
        lone_request(latency, X)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('input { name: "xx" dims: 1000 }', "no input 'xx'. Did you mean 'x'"),
        (X + 'input { name: "mask" dims: 1 optional: true }', "no input 'mask'"),
        ('input { name: "w" dims: 1000 optional: true }', "needs the input 'x'"),
        ('input { name: "x" dims: 999 }', r"dims \[999\]"),
        ('input { name: "x" dims: [1, 1000] }', "leave out the batch"),
        ('input { name: "x" data_type: TYPE_INT64 dims: 1000 }', "TYPE_INT64, but the graph's is TYPE_FP32"),
        ('output { name: "yy" dims: 1000 }', "no output 'yy'. Did you mean 'y'"),
        ('output { name: "y" dims: 10 }', r"output 'y' has dims \[10\]"),
    ],
)
def test_the_config_is_checked_against_the_graph(text, message):
    with pytest.raises(FileError, match=message):
        lone_request(serving.batch_latency(dense(), ROUND), text)


def test_the_pytorch_backend_names_tensors_by_position():
    text = 'backend: "pytorch" input { name: "INPUT__0" dims: [50, 1000] } '
    text += 'output { name: "O__0" dims: [-1, -1] }'
    assert lone_request(serving.batch_latency(sequences(), ROUND, runtime="plain"), text).mean_s == 0.01


def test_a_model_folder_gives_graph_and_config(tmp_path):
    for version, features in (("1", 10), ("2", 20)):
        (tmp_path / version).mkdir()
        nodes, weights = [builders.node("MatMul", "x,w", "y")], [builders.stored("w", (4, features))]
        saved = builders.model(nodes, [builders.info("x", ["n", 4])], weights=weights)
        onnx.save(saved, tmp_path / version / "model.onnx")
    text = 'max_batch_size: 4 output { name: "y" dims: -1 label_filename: "labels.txt" }'
    (tmp_path / "config.pbtxt").write_text(text)
    (tmp_path / "labels.txt").write_text("label\n" * 20)
    assert serving.batch_latency(tmp_path, ROUND).estimate(2).macs == 2 * 4 * 20
    assert (
        serving.batch_latency(serving.read_config(tmp_path, version=1), ROUND).estimate(2).macs == 2 * 4 * 10
    )
    assert serving.batch_latency(tmp_path, "l4").estimate(1).runtime == "onnxruntime"


def test_instances_on_one_device_take_turns_and_overlap_their_copies():
    latency, text = serving.batch_latency(dense(), LINKED), "instance_group { count: 2 }"
    copy_s, infer_s, _ = latency.phases(1)
    shared = serving.simulate(config(more=text), latency, replay([0, 0]))
    assert list(shared.requests.latency_s) == pytest.approx([latency(1), latency(1) + max(copy_s, infer_s)])
    assert shared.capacity_per_s == pytest.approx(2 / latency(1)) and "not validated" in str(shared)

    compute_only = serving.batch_latency(dense(), ROUND)
    for times, gpus, second in ((compute_only, 1, 2), (compute_only, 2, 1), (compute_only.__call__, 1, 1)):
        result = serving.simulate(config(more=text), times, replay([0, 0]), gpus=gpus)
        assert result.requests.latency_s.max() == pytest.approx(second * compute_only(1))


def test_a_cpu_runs_as_many_instances_at_once_as_it_has_cores_for():
    cpu = round_device(kind="cpu", cores=4)
    threads = 'parameters { key: "intra_op_thread_count" value { string_value: "2" } }'
    text = f'backend: "onnxruntime" instance_group {{ count: 3 }} {threads}'
    latency = serving.batch_latency(dense(), cpu)
    first, second, third = serving.simulate(config(more=text), latency, replay([0] * 3)).requests.latency_s
    assert first == second == pytest.approx(third / 2)


def test_instances_must_fit_in_memory():
    latency = serving.batch_latency(dense(), round_device(memory_gib=0.01))
    assert latency.memory_bytes(8, instances=2) == 2 * (4_000_000 + 2 * 8 * 4000)
    assert lone_request(latency, "instance_group { count: 2 }").instances == 2
    with pytest.raises(DeviceError, match="does not fit"):
        lone_request(latency, "instance_group [{ count: 2 }, { count: 1 passive: true }]")


def test_compute_capability_and_kind_decide_whether_it_loads():
    def run(device, more="", **options):
        latency = serving.batch_latency(dense(), device, runtime="plain")
        return serving.simulate(config(more=more), latency, replay([0]), **options)

    assert "24.11" in str(run("v100-sxm2")) and "24.11" not in str(run("t4", min_compute_capability=7.5))
    assert run("m40", min_compute_capability=5.2).instances == run("mi210").instances == 1
    with pytest.raises(DeviceError, match=r"compute capability 5\.2"):
        run("m40")
    with pytest.raises(DeviceError, match="KIND_CPU"):
        run("t4", "instance_group { kind: KIND_CPU }")


def test_inaccurate_nodes_stay_marked():
    latency = serving.batch_latency(with_unknown_op(), ROUND)
    result = lone_request(latency)
    assert list(result.inaccurate_nodes) == ["mystery"] and result.inaccurate_share > 0
    assert "with inaccurate nodes" in str(result) and "mystery: no rule" in str(result)
    assert "mystery" in json.loads(json.dumps(result.to_dict()))["inaccurate_nodes"]
    assert "1 inaccurate node" in repr(latency)
    assert "inaccurate" not in str(lone_request(serving.batch_latency(dense(), ROUND)))
    with pytest.raises(InaccurateError):
        lone_request(serving.batch_latency(with_unknown_op(), ROUND, strict=True))


@pytest.mark.parametrize(
    ("options", "message"), [({"batch": 8}, "varies"), ({"dtyp": "int8"}, "Did you mean 'dtype'")]
)
def test_bad_options_are_refused_at_once(options, message):
    with pytest.raises(OptionError, match=message):
        serving.batch_latency(dense(), ROUND, **options)
