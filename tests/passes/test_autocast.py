"""Against PyTorch's own CUDA autocast, which runs on fake tensors without a card."""

import pytest

import costmodel

torch = pytest.importorskip("torch", reason="needs the torch extra")
F = torch.nn.functional

#: Each takes `h`, the half-precision result of a product, and `x`, which is float32; both are [2, 4, 8, 8].
CALLS = {
    "linear": lambda h, x: F.linear(x, torch.ones(8, 8, device=x.device), torch.ones(8, device=x.device)),
    "conv": lambda h, x: F.conv2d(x, x),
    "attention": lambda h, x: F.scaled_dot_product_attention(x, h, x),
    "gelu": lambda h, x: F.gelu(h),
    "silu": lambda h, x: F.silu(h),
    "scaled": lambda h, x: h * 0.5,
    "residual": lambda h, x: h + x,
    "cat": lambda h, x: torch.cat([h, x]),
    "softmax": lambda h, x: h.softmax(-1),
    "log_softmax": lambda h, x: h.log_softmax(-1),
    "layer_norm": lambda h, x: F.layer_norm(h, (8,)),
    "rms_norm": lambda h, x: F.rms_norm(h, (8,)),
    "group_norm": lambda h, x: F.group_norm(h, 2),
    "instance_norm": lambda h, x: F.instance_norm(h),
    "mean": lambda h, x: h.mean(-1),
    "sum": lambda h, x: h.sum(-1),
    "cumsum": lambda h, x: h.cumsum(-1),
    "exp": lambda h, x: h.exp(),
    "pow": lambda h, x: h.pow(2),
    "sqrt": lambda h, x: h.sqrt(),
    "rsqrt": lambda h, x: h.rsqrt(),
    "softplus": lambda h, x: F.softplus(h),
    "pool": lambda h, x: F.max_pool2d(h, 2),
    "upsample": lambda h, x: F.interpolate(h, scale_factor=2),
    "pad": lambda h, x: F.pad(h, (1, 1)),
    "clamp": lambda h, x: h.clamp(0, 6),
}


class Calls(torch.nn.Module):
    def forward(self, x):
        h = x @ x
        return [call(h, x) for call in CALLS.values()]


@pytest.fixture(scope="module")
def graph():
    return costmodel.from_torch(Calls(), torch.zeros(2, 4, 8, 8))


def autocast_types(half):
    usual = torch.get_autocast_dtype("cuda")
    # torch.autocast itself declines without a card.
    torch.set_autocast_enabled("cuda", True)
    torch.set_autocast_dtype("cuda", getattr(torch, half))
    try:
        with torch._subclasses.FakeTensorMode(), torch.no_grad():
            results = Calls()(torch.zeros(2, 4, 8, 8, device="cuda"))
    finally:
        torch.set_autocast_enabled("cuda", False)
        torch.set_autocast_dtype("cuda", usual)
    return [str(result.dtype).removeprefix("torch.") for result in results]


@pytest.mark.parametrize("half", ["float16", "bfloat16"])
def test_each_result_has_the_type_that_pytorch_gives_it(graph, half):
    ours = costmodel.estimate(graph, "h100-sxm", dtype=f"amp-{half}").tensors.loc[
        graph.graph["outputs"], "dtype"
    ]
    assert dict(zip(CALLS, ours, strict=True)) == dict(zip(CALLS, autocast_types(half), strict=True))
