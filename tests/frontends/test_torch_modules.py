"""Modules as users write them: wrappers, caches, code that reads values, and what autocast would do."""

import copy
import weakref
from dataclasses import dataclass

import pytest

import costmodel
from tests.builders import ROUND

torch = pytest.importorskip("torch", reason="needs the torch extra")
nn, F = torch.nn, torch.nn.functional
parametrizations = torch.nn.utils.parametrizations


class Around(nn.Module):
    """`function` gets this module and the inputs."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function, self.linear = function, nn.Linear(8, 8)
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *inputs):
        return self.function(self, *inputs)


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return 2 * x


@dataclass
class Pair:
    first: object
    second: object


def estimated(module, *inputs, device=ROUND, **options):
    return costmodel.estimate(costmodel.from_torch(module, inputs), device, **options)


def counted_macs(module, *inputs):
    from torch.utils.flop_counter import FlopCounterMode

    with FlopCounterMode(display=False) as counter:
        module.eval()(*inputs)
    return counter.get_total_flops() // 2


def checkpointed(m, x):
    from torch.utils.checkpoint import checkpoint

    return checkpoint(m.linear, x, use_reentrant=False)


def overlapping(m, x):
    chunks = x.view(torch.div(4, 2, rounding_mode="trunc"), 2, 8)
    return m.linear(chunks.as_strided((3, 2, 8), (8, 8, 1)))


def by_name(m, x):
    (chosen,) = torch.ones(1, dtype=torch.long)
    return m.experts[f"expert_{chosen}"](x)


MODULES = {
    "weight norm": lambda: parametrizations.weight_norm(nn.Linear(8, 8)),
    "spectral norm": lambda: parametrizations.spectral_norm(nn.Linear(8, 8)),
    "data parallel": lambda: nn.DataParallel(nn.Linear(8, 8)),
    "lazy": lambda: nn.LazyLinear(8),
    "scripted": lambda: torch.jit.script(nn.Sequential(nn.Linear(8, 8), nn.ReLU())),
    "fx": lambda: torch.fx.symbolic_trace(nn.Sequential(nn.Linear(8, 8), nn.ReLU())),
    "exported": lambda: torch.export.export(nn.Linear(8, 8), (torch.ones(4, 8),)).module(),
    "checkpointed": lambda: Around(checkpointed),
    "own function": lambda: Around(lambda m, x: m.linear(Doubled.apply(x))),
    "dataclass": lambda: Around(lambda m, x: Pair(m.linear(x), {"again": [x]})),
    "numpy": lambda: Around(lambda m, x: m.linear(torch.from_numpy(x.detach().numpy() * 2))),
    "moved to the GPU": lambda: Around(lambda m, x: m.linear(x.to("cuda") + torch.ones(8, device="cuda:0"))),
    "overlapping views": lambda: Around(overlapping),
    "a tensor in a name": lambda: Around(by_name, experts=nn.ModuleDict({"expert_1": nn.Linear(8, 8)})),
    "vmap": lambda: Around(lambda m, x: torch.vmap(m.linear)(x)),
    "inference mode": lambda: Around(torch.inference_mode()(lambda m, x: m.linear(x).relu_())),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", MODULES)
def test_a_linear_layer_is_found_however_it_is_wrapped(name):
    rows = {"overlapping views": 6, "spectral norm": 4 + 1 + 1 / 8}.get(name, 4)
    assert estimated(MODULES[name](), torch.ones(4, 8), runtime="pytorch").macs == rows * 64


def test_a_transformer_with_its_masks():
    module = nn.Transformer(16, 2, 1, 1, 32, batch_first=True)
    source, target = torch.ones(2, 6, 16), torch.ones(2, 4, 16)
    masks = {
        "tgt_mask": module.generate_square_subsequent_mask(4),
        "src_key_padding_mask": source[..., 0] < 0,
    }
    est = costmodel.estimate(costmodel.from_torch(module, (source, target), masks), ROUND)
    projections, attention = 2 * 256 * (6 * 8 + 4 * 8 + 4 * 2 + 6 * 2), 2 * 2 * 16 * (36 + 16 + 24)
    assert est.macs == projections + attention


def test_what_a_forward_pass_keeps_or_installs_is_undone():
    def remembering(m, x):
        m.calls.append(x)
        m.latest = m.linear(x)
        m.register_buffer("table", x + 1)
        m.linear.register_forward_hook(lambda *_: 1 / 0)
        return m.latest

    module = Around(remembering, calls=[])
    costmodel.from_torch(module, torch.ones(2, 8), dynamic_batch=True)
    assert (module.calls, hasattr(module, "latest"), list(module.buffers())) == ([], False, [])
    assert module.training and module.linear(torch.ones(8)).requires_grad


def test_a_layer_that_does_not_run_still_takes_memory():
    module = Around(lambda m, x: m.linear(x), spare=nn.Linear(100, 100, bias=False))
    est = estimated(module, torch.ones(1, 8), runtime="pytorch")
    assert (est.macs, est.parameters, est.weight_bytes) == (64, 10_072, 4 * 10_072)


def test_a_mask_follows_the_example_and_is_marked():
    module, x = (
        Around(lambda m, x: m.linear(x[x[:, 0] > 0])),
        torch.tensor([1.0, -1, 1, 1])[:, None].repeat(1, 8),
    )
    graph = costmodel.from_torch(module, x)
    est = costmodel.estimate(graph, ROUND)
    assert est.macs == 3 * 64 and "the examples' values" in str(est.inaccurate_nodes["linear/Gemm"])


def test_routed_experts_count_the_tokens_that_they_get():
    def routed(m, x):
        chosen, result = m.linear(x).topk(2).indices, torch.zeros_like(x)
        for number, expert in enumerate(m.experts):
            tokens = torch.where(chosen == number)[0]
            result.index_add_(0, tokens, expert(x[tokens]))
        return result

    module, x = Around(routed, experts=nn.ModuleList(nn.Linear(8, 8) for _ in range(8))), torch.randn(32, 8)
    graph = costmodel.from_torch(module, x, dynamic_batch=True)
    est = costmodel.estimate(graph, ROUND)
    assert est.macs == counted_macs(module, x) == 3 * 32 * 64 and "dealt evenly" in str(est.inaccurate_nodes)
    assert costmodel.estimate(graph, ROUND, batch=128).macs == 4 * est.macs


def test_scores_behind_a_threshold_lie_around_their_bias():
    module = Around(lambda m, x: x[m.linear(x).amax(1) > 0].sum(1))
    nn.init.constant_(module.linear.bias, -10)
    graph = costmodel.from_torch(module, torch.ones(50, 8))
    assert costmodel.estimate(graph, ROUND).tensors.loc[graph.graph["outputs"][0], "shape"] == (0,)


def test_a_cache_that_the_pass_fills_is_left_alone():
    def decode(m, x, cache):
        cache.first = torch.cat([cache.first, m.linear(x)], 1)
        return x @ cache.first.mT, cache

    cache = Pair(torch.ones(2, 5, 8), None)
    free = {"inputs_0": {0: "batch"}, "inputs_1": {"first": {0: "batch", 1: "past"}}}
    graph = costmodel.from_torch(Around(decode), (torch.ones(2, 1, 8), cache), dynamic_shapes=free)
    est = costmodel.estimate(graph, ROUND, batch=3, dims={"past": 99})
    assert est.macs == 3 * (64 + 800) and cache.first.shape == (2, 5, 8)
    assert (
        costmodel.sweep(graph, ROUND, batch=[1, 3], dims={"past": 99})["latency_s"].iloc[1] == est.latency_s
    )


def in_float32(m, x):
    y = m.linear(x)
    dtype = y.dtype
    return (y.to(torch.float32) * 2).to(dtype)


def without_autocast(m, x):
    with torch.autocast(x.device.type, enabled=False):
        return m.linear(x)


AUTOCAST = {
    "float": lambda m, x: m.linear(x).float(),
    "float and back": in_float32,
    "type_as": lambda m, x: x.type_as(m.linear(x)),
    "a weight in the activation's type": lambda m, x: (y := m.linear(x)) * m.linear.bias.to(y.dtype),
    "a weight of one element": lambda m, x: m.linear(x) * m.linear.bias[:1],
    "a weight without axes": lambda m, x: m.linear(x) * m.linear.bias[0],
    "turned off": without_autocast,
}


@pytest.mark.parametrize("name", AUTOCAST)
def test_a_trace_in_float32_gives_the_types_of_autocast(name):
    module, x = Around(AUTOCAST[name]), torch.ones(4, 8)
    with torch.autocast("cpu", torch.bfloat16):
        expected = str(module(x).dtype).removeprefix("torch.")
    graph = costmodel.from_torch(module, x)
    est = costmodel.estimate(graph, "l4", dtype="amp-bfloat16")
    assert est.tensors.loc[graph.graph["outputs"][0], "dtype"] == expected
    assert "Cast" not in str(list(costmodel.estimate(graph, "l4").kernels["op"]))


@pytest.mark.parametrize("suffix", [".onnx", ".graphml"])
def test_a_saved_trace_gives_the_same_estimates(tmp_path, suffix):
    def mixed(m, x, bags):
        y = in_float32(m, x).relu_()
        y[:, :2] = 0
        y = y[x[:, 0] > 0].cummax(0).values
        return without_autocast(m, y).mT.contiguous(), m.bag(bags), m.lstm(x[:, None])

    module = Around(mixed, bag=nn.EmbeddingBag(10, 4), lstm=nn.LSTM(8, 4), spare=nn.Linear(3, 3))
    graph = costmodel.from_torch(
        module, (torch.ones(4, 8), torch.ones(4, 3, dtype=torch.long)), dynamic_batch=True
    )
    before = copy.deepcopy(dict(graph.nodes(data="op")))
    loaded = costmodel.load(costmodel.save_graph(graph, tmp_path / f"model{suffix}"))
    assert dict(graph.nodes(data="op")) == before
    for options in (
        {},
        {"batch": 64, "dtype": "amp-float16"},
        {"runtime": "pytorch-compile"},
        {"training": True},
    ):
        first, second = (costmodel.estimate(each, "l4", **options) for each in (graph, loaded))
        assert first.to_dict() == second.to_dict()


def test_values_that_are_forgotten_are_freed_at_once(monkeypatch):
    from costmodel.frontends.pytorch import values

    made, alive, make = [], [], values._made_up

    def watched(*arguments):
        made.append(weakref.ref(tensor := make(*arguments)))
        alive.append(sum(each() is not None for each in made))
        return tensor

    monkeypatch.setattr(values, "_made_up", watched)
    monkeypatch.setattr(values, "_MOST_KEPT_ELEMENTS", 1 << 15)
    module = Around(lambda m, x: [m.linear(x).max().item() for _ in range(10)] and x + 1)
    costmodel.from_torch(module, torch.ones(4096, 8))
    assert len(made) == 10 and max(alive) <= 2
