from collections import Counter

import pytest

import costmodel
from costmodel.common.errors import GraphError
from tests.builders import ROUND

torch = pytest.importorskip("torch", reason="needs the torch extra")
nn, F = torch.nn, torch.nn.functional


class Lambda(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.linear = function, nn.Linear(8, 8)

    def forward(self, x):
        return self.function(self.linear, x)


class Decoder(nn.Module):
    def __init__(self, width=64):
        super().__init__()
        self.embed, self.norm = nn.Embedding(100, width), nn.RMSNorm(width)
        self.qkv, self.head = nn.Linear(width, 2 * width), nn.Linear(width, 100, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, ids, *, causal):
        parts = self.qkv(self.norm(self.embed(ids))).chunk(4, -1)
        q, k, v = (x.unflatten(-1, (-1, 16)).transpose(1, 2) for x in (torch.cat(parts[:2], -1), *parts[2:]))
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=True)
        return {"logits": self.head(mixed.transpose(1, 2).flatten(2))}


def convolutions():
    return nn.Sequential(nn.ZeroPad2d(1), nn.Conv2d(3, 8, 3, bias=False), nn.BatchNorm2d(8), nn.Dropout())


def ops(graph):
    return Counter(op for _, op in graph.nodes(data="op"))


def test_the_kernels_are_those_of_eager_mode_and_the_module_is_untouched():
    module = convolutions()
    module[0].eval()
    before = {name: tensor.clone() for name, tensor in module.state_dict().items()}
    est = costmodel.estimate(costmodel.from_torch(module, torch.randn(2, 3, 8, 8)), "l4")
    assert list(est.kernels["op"]) == ["Pad", "Conv", "BatchNormalization"]
    assert (est.macs, est.parameters) == (2 * 8 * 8 * 8 * 27, 8 * 27 + 4 * 8)
    assert [part.training for part in module] == [False, True, True, True]
    assert all(torch.equal(tensor, before[name]) for name, tensor in module.state_dict().items())


def test_a_huge_module_on_the_meta_device():
    with torch.device("meta"):
        module = Decoder(65536).bfloat16()
    graph = costmodel.from_torch(module, (torch.zeros(1, 8, dtype=torch.long),), {"causal": True})
    est = costmodel.estimate(graph, "h100-sxm")
    assert est.parameters == sum(weight.numel() for weight in module.parameters())
    assert est.weight_bytes == pytest.approx(2 * est.parameters)
    assert (ops(graph)["Attention"], ops(graph)["RMSNormalization"], ops(graph)["Softmax"]) == (1, 1, 0)
    assert not est.inaccurate_nodes
    assert all(weight.is_meta for weight in module.parameters()) and module.head.weight is module.embed.weight


def test_macs_agree_with_pytorch_s_counter():
    from torch.utils.flop_counter import FlopCounterMode

    with torch.device("meta"):
        module, ids = Decoder(), torch.zeros(3, 10, dtype=torch.long)
    with FlopCounterMode(display=False) as counter:
        module(ids, causal=False)
    graph = costmodel.from_torch(module, ids, {"causal": False})
    assert 2 * costmodel.estimate(graph, ROUND).macs == counter.get_total_flops()
    assert {"embed", "norm", "qkv", "head"} <= {module for _, module in graph.nodes(data="module")}


def test_a_meta_module_may_make_tensors_of_its_own():
    with torch.device("meta"):
        module = Lambda(lambda linear, x: linear(x) + torch.arange(8))
    assert costmodel.estimate(costmodel.from_torch(module, torch.zeros(2, 8)), ROUND).macs == 128


@pytest.mark.parametrize("place", ["cpu", "meta"])
def test_a_dynamic_batch_from_an_example_of_one(place):
    with torch.device(place):
        graph = costmodel.from_torch(convolutions(), torch.zeros(1, 3, 8, 8), dynamic_batch=True)
    one, many = costmodel.estimate(graph, ROUND), costmodel.estimate(graph, ROUND, dims={"batch": 32})
    assert (one.dims, one.inaccurate_nodes, many.macs) == ({"batch": 1}, {}, 32 * one.macs)


def test_other_dimensions_can_be_free():
    graph = costmodel.from_torch(nn.Linear(8, 4), torch.zeros(2, 5, 8), dynamic_shapes=({1: "seq"},))
    assert [costmodel.estimate(graph, ROUND, dims=dims).macs for dims in ({}, {"seq": 50})] == [320, 3200]


def test_a_repeated_call_counts_twice():
    graph = costmodel.from_torch(Lambda(lambda linear, x: linear(x) + linear(x)), torch.zeros(2, 8))
    est = costmodel.estimate(graph, ROUND)
    assert (est.macs, est.parameters) == (256, 72)


@pytest.mark.parametrize("leading", [(3,), (2, 3, 4)])
def test_attention_with_any_leading_axes_stays_fused(leading):
    mask = torch.ones(5, 5, dtype=torch.bool)
    module = Lambda(lambda _, x: F.scaled_dot_product_attention(x, x, x, attn_mask=mask))
    x = torch.zeros(*leading, 5, 8)
    graph = costmodel.from_torch(module, x)
    est = costmodel.estimate(graph, ROUND)
    assert (ops(graph)["Attention"], est.macs) == (1, 2 * 5 * x.numel())
    assert est.tensors.loc[graph.graph["outputs"][0], "shape"] == x.shape


def test_an_operator_that_onnx_lacks_is_kept_and_marked():
    module = Lambda(lambda linear, x: linear(torch.cummax(x, 0).values))
    graph = costmodel.from_torch(module, torch.zeros(2, 8))
    est = costmodel.estimate(graph, ROUND)
    assert est.macs == 128 and "no rule: aten.cummax" in str(est.inaccurate_nodes)


def test_a_compiled_module_is_its_original():
    graph = costmodel.from_torch(torch.compile(nn.Linear(8, 4), backend="eager"), torch.zeros(2, 8))
    assert (graph.graph["name"], costmodel.estimate(graph, ROUND).macs) == ("Linear", 64)


@pytest.mark.parametrize(
    ("module", "options", "message"),
    [
        (torch.relu, {}, "takes a torch.nn.Module"),
        (nn.Linear(4, 4), {}, "Cannot trace Linear.*examples fit forward"),
        (Lambda(lambda _, x: x.view(2, 8)), {"dynamic_batch": True}, "fixes"),
        (nn.ReLU(), {"dynamic_batch": True, "dynamic_shapes": ({0: "n"},)}, "not both"),
    ],
)
def test_mistakes_are_named(module, options, message, capsys):
    with pytest.raises(GraphError, match=message):
        costmodel.from_torch(module, torch.zeros(2, 8), **options)
    assert capsys.readouterr() == ("", "")
