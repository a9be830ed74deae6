"""PyTorch's operators, each traced and really run: shapes, types, MACs, kernels and free batches."""

import pytest

import costmodel

torch = pytest.importorskip("torch", reason="needs the torch extra")
nn, F = torch.nn, torch.nn.functional


def ones(x, *shape):
    return x.new_ones(shape)


def indices(*shape):
    return torch.zeros(shape, dtype=torch.long)


def assigned(x):
    y = torch.zeros_like(x)
    y[:, :2] = x[:, 2:]
    y[:, 2] += 1
    y[:, :, indices(3)] = 2.0
    return y * 2


#: Each takes a float32 tensor of [batch, 4, 6, 8].
CALLS = {
    "activations": lambda x: [
        f(x) for f in (F.relu6, F.gelu, F.silu, F.mish, F.elu, F.softplus, F.hardswish)
    ],
    "gates": lambda x: [F.glu(x), F.prelu(x, ones(x, 4)), F.hardsigmoid(x), F.leaky_relu(x), F.softsign(x)],
    "scalars": lambda x: [
        1 - x,
        2 / x,
        x**2,
        2**x,
        x // 2,
        x % 2,
        x.add(x, alpha=2),
        x.clamp(min=0),
        x.rsqrt(),
    ],
    "promotion": lambda x: [x.long() * 0.5, x.half() + x, (x > 0) * x, x.int() / 2, (x > 0) + (x < 1)],
    "logic": lambda x: [(x != 0) & ~(x >= 1) | x.isnan(), x.long() & 1, x.long() > 0.5, (x > 0) <= (x < 1)],
    "selection": lambda x: [
        torch.where(x > 0, x, 0),
        x.masked_fill(x > 0, -1e9),
        torch.max(x, x),
        x.clamp(x, x),
    ],
    "others of each element": lambda x: [
        x.log1p(),
        x.lerp(x, 0.5),
        x.atan2(x),
        x.nan_to_num(),
        x.addcmul(x, x),
    ],
    "reductions": lambda x: [
        x.sum(),
        x.mean((2, 3)),
        x.amax(1, True),
        (x > 0).sum(1),
        (x > 0).any(),
        x.norm(dim=1),
    ],
    "extremes": lambda x: [*x.max(1), x.min(), x.argmax(), x.argmin(1), *x.topk(2), *x.sort(1), x.argsort()],
    "spreads": lambda x: [x.var(1), x.std(), *torch.var_mean(x, (2, 3)), x.logsumexp(1), F.normalize(x)],
    "scans": lambda x: [x.cumsum(1), (x > 0).cumsum(1), x.cumprod(2)],
    "softmax": lambda x: [x.softmax(1), x.log_softmax(-1), x.half().softmax(-1, dtype=torch.float32)],
    "products": lambda x: [
        x @ x.mT,
        x @ ones(x, 8),
        torch.einsum("bcij,bdij->bcd", x, x),
        F.linear(x, ones(x, 3, 8)),
    ],
    "sums of products": lambda x: [
        torch.baddbmm(ones(x, 6), x[:, 0], x[:, 0].mT),
        torch.addmm(ones(x, 8), x[:, 0, 0], ones(x, 8, 8)),
    ],
    "convolutions": lambda x: [
        F.conv2d(x, ones(x, 4, 1, 3, 3), ones(x, 4), padding="same", groups=4),
        F.conv1d(x[:, :, 0], ones(x, 2, 4, 3), stride=2),
        F.conv3d(x[:, None], ones(x, 2, 1, 2, 2, 2)),
        F.conv_transpose2d(x, ones(x, 4, 2, 3, 3), stride=2, output_padding=1),
    ],
    "norms": lambda x: [
        F.layer_norm(x, (6, 8)),
        F.rms_norm(x, (8,)),
        F.group_norm(x, 2),
        F.instance_norm(x),
        F.batch_norm(x, None, None, training=True),
        F.local_response_norm(x, 2),
    ],
    "pools": lambda x: [
        F.max_pool2d(x, 3, 2, 1, ceil_mode=True),
        F.avg_pool2d(x, 2),
        F.avg_pool1d(x[:, 0], 2),
        F.max_pool1d(x[:, 0], 2),
        *F.max_pool2d(x, 2, return_indices=True),
    ],
    "adaptive pools": lambda x: (
        [F.adaptive_avg_pool2d(x, size) for size in (1, (3, 4), 5)] + [F.adaptive_max_pool2d(x, 1)]
    ),
    "resizing": lambda x: [
        F.interpolate(x, scale_factor=1.5, mode=m) for m in ("nearest", "bilinear", "bicubic", "area")
    ],
    "sampling": lambda x: [
        F.grid_sample(x, x[..., :2], align_corners=False),
        F.interpolate(x, 3, mode="bilinear", antialias=True),
    ],
    "views": lambda x: [
        x.flatten(1),
        x.permute(0, 2, 3, 1),
        x[:, 1, ::2, -3:],
        x.unflatten(3, (2, 4)),
        x.movedim(1, 3),
        x[:, :1].expand_as(x),
        x[:, :1].squeeze(1),
        *x.unbind(1),
        *x.chunk(3, 3),
        x.unfold(3, 2, 2),
        x.diagonal(0, 1, 2),
    ],
    "copies": lambda x: [
        x.mT.contiguous(),
        x.clone(),
        x.repeat(1, 2, 1, 1),
        x.repeat_interleave(2, 1),
        x.flip(2),
        x.roll((1, 2), (2, 3)),
        x.roll(1),
        x.tril(),
        torch.stack([x, x], 1),
        torch.cat([x, x.new_empty(0)], 1),
    ],
    "padding": lambda x: [
        F.pad(x, (1, 2, 0, 1), mode) for mode in ("constant", "reflect", "replicate", "circular")
    ],
    "rearranging": lambda x: [
        F.pixel_shuffle(x, 2),
        F.pixel_unshuffle(x, 2),
        F.fold(F.unfold(x, 2), (6, 8), 2),
        F.channel_shuffle(x, 2),
    ],
    "fills": lambda x: [
        torch.zeros(len(x), 3),
        torch.full_like(x, 2),
        torch.arange(len(x)),
        torch.arange(0, 1, 0.3),
        torch.randn_like(x),
        torch.eye(len(x)),
        torch.tensor([1.0, 2.0]),
    ],
    "indexing": lambda x: [
        x[:, [0, 2]],
        x[:, indices(3), indices(3)],
        x.gather(1, x.long() * 0),
        x.index_select(2, indices(5)),
        F.embedding(x.long() * 0, ones(x, 3, 5)),
        F.one_hot(x.long() * 0, 3),
    ],
    "scattering": lambda x: [
        x.scatter(1, x.long() * 0, 1.0),
        x.scatter_add(1, x.long() * 0, x),
        x.index_add(1, indices(4), x),
    ],
    "assigning": assigned,
    "spectra": lambda x: [
        torch.fft.irfft(torch.fft.rfft(x) * 2),
        torch.view_as_real(torch.fft.fft2(x)),
        torch.fft.fft(x).abs(),
    ],
    "losses": lambda x: [F.cross_entropy(x, x[:, 0].long() * 0), F.mse_loss(x, x), F.cosine_similarity(x, x)],
}


class Calls(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


@pytest.mark.parametrize("name", CALLS)
def test_a_trace_at_one_batch_gives_pytorch_s_results_at_another(name):
    from torch.utils.flop_counter import FlopCounterMode

    module = Calls(CALLS[name])
    graph = costmodel.from_torch(module, torch.ones(1, 4, 6, 8), dynamic_batch=True)
    with FlopCounterMode(display=False) as counter:
        results = torch.utils._pytree.tree_leaves(module(torch.ones(7, 4, 6, 8)))
    for runtime in ("pytorch", "pytorch-compile", "onnxruntime"):
        est = costmodel.estimate(graph, "ryzen-5950x", runtime=runtime, batch=7)
        ours = est.tensors.loc[graph.graph["outputs"]]
        assert list(ours["shape"]) == [tuple(result.shape) for result in results]
        assert list(ours["dtype"]) == [str(result.dtype).removeprefix("torch.") for result in results]
        assert not [why for reasons in est.inaccurate_nodes.values() for why in reasons if "dtype" not in why]
        # PyTorch's counter leaves out a product with a vector.
        assert 2 * est.macs == counter.get_total_flops() + 2 * 7 * 4 * 6 * 8 * (name == "products")
    assert costmodel.estimate(graph, "l4", dtype="amp-float16", batch=7).macs == est.macs
