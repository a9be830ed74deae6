import warnings

import pytest

import costmodel
from costmodel.common.errors import CostModelError
from costmodel.measuring.pytorch.bench import Bench
from costmodel.profiles.profile import MeasurementWarning
from tests.builders import Graph

torch = pytest.importorskip("torch", reason="needs the torch extra")
nn = torch.nn
QUICK = {"runs": 2, "warmup": 0, "threads": 1}


def network():
    return nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten(), nn.Linear(288, 4))


def mlp(rows="batch", activation="Relu"):
    g = Graph()
    product = g.op("mm", "MatMul", g.input("x", rows, 16), g.weight("w", 16, 32))
    g.op("act", activation, g.op("bias", "Add", product, g.weight("b", 32)))
    return g


def test_a_graph_runs_as_the_calls_of_a_module():
    run = costmodel.measure(mlp(), runtime="pytorch", batch=4, **QUICK)
    kernels = run.kernels.set_index("op")["nodes"]
    assert (kernels["aten::linear"], kernels["aten::relu"]) == (("mm", "bias"), ("act",))
    assert (run.runtime, run.threads, run.dims, run.shapes["act"]) == ("pytorch", 1, {"batch": 4}, (4, 32))
    assert len(run.run_times_s) == 2 and run.latency_s == min(run.run_times_s)


def test_a_module_s_kernels_name_the_nodes_of_from_torch():
    module, x = network(), torch.randn(2, 3, 8, 8)
    run = costmodel.measure(module, example_args=x, **QUICK)
    graph = costmodel.from_torch(module, x)
    ops = {row.op: [graph.nodes[name]["op"] for name in row.nodes] for row in run.kernels.itertuples()}
    assert (ops["aten::conv2d"], ops["aten::batch_norm"]) == (["Conv"], ["BatchNormalization"])
    est = costmodel.estimate(graph, "ryzen-5950x", runtime="pytorch", threads=1)
    assert costmodel.compare(est, run).matched_share > 0.9


def test_a_fused_layer_stays_fused_and_covers_its_parts():
    layer = nn.Sequential(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True))
    x = torch.randn(2, 4, 16)
    kernels = costmodel.measure(layer, example_args=x, **QUICK).kernels
    (nodes,) = kernels[kernels["op"] == "aten::_transformer_encoder_layer_fwd"]["nodes"]
    assert any("Attention" in name for name in nodes)


@pytest.mark.parametrize(
    ("place", "options", "seen"),
    [
        ("cpu", {"dtype": "bf16"}, (torch.bfloat16, False)),
        ("meta", {"dtype": "amp-bfloat16", "layout": "channels_last"}, (torch.bfloat16, True)),
    ],
)
def test_what_ifs_apply_and_nothing_stays_changed(place, options, seen):
    with torch.device(place):
        module, x = network(), torch.zeros(2, 3, 8, 8)
    results = []
    module[0].register_forward_hook(lambda part, args, result: results.append(result))

    def state():
        weights = [(id(weight), weight.dtype, weight.device) for weight in module.parameters()]
        return weights, module.training, torch.get_num_threads(), torch.backends.cudnn.conv.fp32_precision

    before = state()
    run = costmodel.measure(module, example_args=(x,), **options, **QUICK)
    assert (results[-1].dtype, results[-1].is_contiguous(memory_format=torch.channels_last)) == seen
    assert results[-1].isfinite().all() and "bfloat16" in run.dtype
    assert state() == before and not module[1].num_batches_tracked.is_floating_point()


def test_a_compiled_module_is_measured_as_one():
    module = torch.compile(nn.Linear(8, 4), backend="eager")
    run = costmodel.measure(module, example_args=torch.zeros(2, 8), **QUICK)
    assert run.runtime == "pytorch-compile" and all(run.kernels["nodes"])


def test_a_module_that_cannot_be_traced_is_still_timed():
    class Branching(nn.Module):
        def forward(self, x):
            if type(x) is not torch.Tensor:
                raise TypeError("only plain tensors")
            return x.relu()

    with pytest.warns(MeasurementWarning, match="no nodes"):
        run = costmodel.measure(Branching(), example_args=torch.ones(4), **QUICK)
    assert "aten::relu" in set(run.kernels["op"])


def test_an_unbound_dimension_is_a_warning():
    with pytest.warns(MeasurementWarning, match="batch"):
        costmodel.measure(mlp(), runtime="pytorch", **QUICK)


@pytest.mark.parametrize(
    ("graph", "options", "message"),
    [
        (mlp(2), {"device": "cuda:99"}, "There is no cuda:99"),
        (mlp(2), {"device": "mps"}, "'cuda', 'cuda:N' or 'cpu'"),
        (mlp(2), {"dtype": "int8"}, "cannot run a model in int8"),
        (mlp(2), {"example_args": (1,)}, "Examples are for"),
        (mlp(2, "Hardmax"), {}, "Node 'act' .*no translation"),
        (nn.ReLU(), {"batch": 2}, "Leave out batch"),
        (nn.Linear(4, 4), {"example_args": torch.zeros(3)}, "does not run on cpu"),
    ],
)
def test_mistakes_are_named(graph, options, message):
    with pytest.raises(CostModelError, match=message):
        costmodel.measure(graph, runtime="pytorch", **options)


@pytest.mark.parametrize("dtype", [None, "float32", "tf32"])
def test_a_model_may_use_the_older_tf32_flags(dtype):
    seen = set()

    class Flagged(nn.Module):
        def forward(self, x):
            seen.add((torch.backends.cudnn.allow_tf32, torch.get_float32_matmul_precision()))
            with torch.backends.cudnn.flags(enabled=False):
                return x + 1

    def flags():
        backends = torch.backends
        newer = backends.cuda.matmul, backends.mkldnn.matmul, backends.cudnn.conv, backends.cudnn.rnn
        return (
            backends.cudnn.allow_tf32,
            torch.get_float32_matmul_precision(),
            [each.fp32_precision for each in newer],
        )

    before = flags()
    with Bench("cpu", dtype).settings():
        Flagged()(torch.ones(1))
    assert seen == {{None: before[:2], "float32": (False, "highest"), "tf32": (True, "high")}[dtype]}
    assert flags() == before
    assert costmodel.measure(Flagged(), example_args=torch.ones(2), dtype=dtype, **QUICK).latency_s > 0


def test_a_failing_profiler_keeps_the_timings(monkeypatch):
    monkeypatch.setattr(Bench, "trace", lambda *_: 1 / 0)
    with pytest.warns(MeasurementWarning, match="was timed, but its kernels"):
        assert len(costmodel.measure(mlp(), runtime="pytorch", batch=4, **QUICK).run_times_s) == 2


@pytest.mark.parametrize(
    ("batch", "dtype", "layers", "cause"),
    [
        (2, "float32", 1, None),
        (4, "float32", 1, "shapes"),
        (2, "bfloat16", 1, "precision"),
        (2, "float32", 3, "operators"),
    ],
)
def test_a_trace_of_another_model_is_warned_of(batch, dtype, layers, cause, tmp_path):
    module = nn.Sequential(*(nn.Conv2d(3, 3, 1) for _ in range(layers - 1)), *network()).eval()
    module, x = module.to(getattr(torch, dtype)), torch.ones(batch, 3, 8, 8, dtype=getattr(torch, dtype))
    with torch.no_grad(), torch.profiler.profile(record_shapes=True) as profiler:
        module(x)
    profiler.export_chrome_trace(str(tmp_path / "trace.json"))
    graph = costmodel.from_torch(network().eval(), torch.ones(2, 3, 8, 8))
    est = costmodel.estimate(graph, "ryzen-5950x", runtime="pytorch")
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        costmodel.compare(est, costmodel.read_profile(tmp_path / "trace.json"))
    # Whether extra layers are warned of in further ways depends on the time that they happened to take.
    causes = [str(each.message).split()[1] for each in warned]
    assert cause in causes if layers > 1 else causes == ([cause] if cause else [])
