"""The eager kernels of a traced graph, against the operators that PyTorch dispatches in a real run."""

import pytest

import costmodel

torch = pytest.importorskip("torch", reason="needs the torch extra")
nn, F = torch.nn, torch.nn.functional


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(
            nn.Conv2d(8, 16, 3, padding=1, bias=False),
            nn.BatchNorm2d(16),
            nn.ReLU(inplace=True),
            nn.Conv2d(16, 8, 1, bias=False),
            nn.SiLU(),
        )

    def forward(self, x):
        y = self.body(x)
        y += x
        y = y * y.mean((2, 3), keepdim=True).sigmoid()
        return F.max_pool2d(torch.cat([x, y], 1), 2).flatten(1).clone()


class Block(nn.Module):
    def __init__(self, attend):
        super().__init__()
        self.norm, self.qkv, self.out = nn.LayerNorm(32), nn.Linear(32, 96), nn.Linear(32, 32)
        self.attend = attend

    def forward(self, x):
        q, k, v = self.qkv(self.norm(x)).unflatten(2, (3, 4, 8)).permute(2, 0, 3, 1, 4).unbind(0)
        return x + F.gelu(self.out(self.attend(q, k, v).transpose(1, 2).reshape(x.shape)))


def by_hand(q, k, v):
    return ((q @ k.mT) * 0.3).softmax(-1) @ v


class Shifted(nn.Module):
    def forward(self, x):
        y = torch.zeros_like(x)
        y[:, 1:] = x[:, :-1]
        y = y.permute(0, 2, 1).contiguous().masked_fill(x[:, :1].mT > 0, 0)
        return F.pad(y, (1, 1)).double().float().sum(1)


MODELS = {
    "residual": lambda: (Residual(), torch.ones(2, 8, 12, 12)),
    "fused attention": lambda: (Block(F.scaled_dot_product_attention), torch.ones(2, 10, 32)),
    "attention by hand": lambda: (Block(by_hand), torch.ones(2, 10, 32)),
    "copies": lambda: (Shifted(), torch.ones(2, 10, 32)),
}


def dispatched(module, x):
    """The bytes of the main result of each operator that writes one."""
    from torch.utils._python_dispatch import TorchDispatchMode

    written = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            if not (function.is_view or "empty" in function.name() or "_unsafe_view" in function.name()):
                written.append((result[0] if isinstance(result, tuple) else result).nbytes)
            return result

    with torch.no_grad(), Watch():
        module.eval()(x)
    return written


def kernels_of(module, x, **options):
    run = costmodel.estimate(costmodel.from_torch(module, x), "l4", **options)._run
    return [kernel for kernel in run.lowered.kernels if not kernel.elided]


@pytest.mark.parametrize("name", MODELS)
def test_each_operator_that_writes_is_one_kernel(name):
    module, x = MODELS[name]()
    ours, theirs = [k.outputs[0].tensor.bytes for k in kernels_of(module, x)], dispatched(module, x)
    assert ours == theirs


class Attend(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x, x, x)


@pytest.mark.parametrize("leading", [(6,), (2, 3), (1, 2, 3)])
def test_attention_is_fused_where_pytorch_fuses_it(leading):
    module, x = Attend(F.scaled_dot_product_attention), torch.ones(*leading, 256, 16)
    with torch.profiler.profile() as profile:
        module(x)
    is_fused = not any("math" in event.name for event in profile.events())
    est = costmodel.estimate(costmodel.from_torch(module, x), "l4", dtype="float16")
    scores_bytes = 4 * 6 * 256 * 256
    assert est.macs == 2 * 256 * x.numel() and not est.inaccurate_nodes
    assert (len(est.kernels) == 1, est.peak_memory_bytes < 2 * scores_bytes) == (is_fused, is_fused)


@pytest.mark.parametrize(
    ("scaled", "is_fused"),
    [
        (lambda scores, mask: scores * 0.3, True),
        (lambda scores, mask: scores / 3 + mask, True),
        (lambda scores, mask: scores * 0.3 + mask, False),
        (lambda scores, mask: scores * mask, False),
    ],
)
def test_the_compiler_fuses_attention_only_in_the_forms_that_it_knows(scaled, is_fused):
    module = Attend(lambda q, k, v: scaled(q @ k.mT, q[..., :1]).softmax(-1) @ v)
    kernels = kernels_of(module, torch.ones(2, 3, 64, 16), dtype="float16", runtime="pytorch-compile")
    assert any(kernel.work.attention for kernel in kernels) == is_fused


@pytest.mark.parametrize(("parts", "count"), [(8, 1), (9, 2)])
def test_the_compiler_stores_a_concatenation_of_many_tensors(parts, count):
    module = Attend(lambda x, *_: torch.cat([x] * parts).relu())
    assert len(kernels_of(module, torch.ones(4, 4), runtime="pytorch-compile")) == count
