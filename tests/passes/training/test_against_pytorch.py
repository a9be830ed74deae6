"""Our backward pass beside the one that PyTorch really runs on the CPU."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

import costmodel

torch = pytest.importorskip("torch")
nn, F = torch.nn, torch.nn.functional

from tests.passes.training.real_step import backward_calls, real_step, trained_as  # noqa: E402


class Block(nn.Module):
    def __init__(self, width=64):
        super().__init__()
        self.norm, self.qkv, self.proj = (
            nn.LayerNorm(width),
            nn.Linear(width, 3 * width),
            nn.Linear(width, width),
        )
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))

    def forward(self, x):
        heads = self.qkv(self.norm(x)).unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4).unbind()
        x = x + self.proj(F.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up, self.proj = nn.Linear(64, 256), nn.Linear(64, 256), nn.Linear(256, 64)

    def forward(self, x):
        x = x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)
        mixed = (x @ x.transpose(1, 2)).softmax(-1) @ x
        return self.proj(F.dropout(F.silu(self.gate(mixed)) * self.up(x), 0.1)).tanh()


def transformer():
    layers = nn.Sequential(nn.Embedding(256, 64), Block(), Block(), nn.Linear(64, 256))
    return layers, (torch.randint(256, (8, 128)),)


def gated():
    return nn.Sequential(nn.Linear(64, 64), Gated(), Gated()), (torch.randn(8, 128, 64),)


def convolutional():
    stem = [nn.Conv2d(3, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU(inplace=True), nn.MaxPool2d(2)]
    body = [nn.Conv2d(16, 16, 3, groups=16), nn.GroupNorm(4, 16), nn.Hardswish(), nn.AvgPool2d(2)]
    head = [nn.Conv2d(16, 32, 1, stride=2), nn.Sigmoid(), nn.AdaptiveAvgPool2d(1), nn.Flatten()]
    return nn.Sequential(*stem, *body, *head, nn.Linear(32, 10)), (torch.randn(8, 3, 64, 64),)


#: Each of PyTorch's calls as the kernels that we give it.
OURS = {
    **dict.fromkeys(("mm", "bmm"), "MatMulBackward"),
    # Squares and their slopes are products.
    **dict.fromkeys(("mul", "pow"), "Mul"),
    **dict.fromkeys(("nll_loss_backward", "embedding_dense_backward"), "Zeros AddInto"),
    "ones_like": "Zeros",
    "sum": "ReduceSum",
    "add": "Add",
    "div": "MeanBackward",
    "stack": "Concat",
    "clone": "Reshape",
    "_softmax_backward_data": "SoftmaxBackward",
    "_log_softmax_backward_data": "LogSoftmaxBackward",
    "_scaled_dot_product_flash_attention_for_cpu_backward": "AttentionBackward",
    "native_layer_norm_backward": "LayerNormalizationBackward ScaleAndShiftBackward",
    "native_group_norm_backward": "GroupNormalizationBackward ScaleAndShiftBackward",
    "native_batch_norm_backward": "BatchNormalizationBackward ScaleAndShiftBackward",
    "convolution_backward": "ConvDataBackward ConvFilterBackward ReduceSum",
    "avg_pool2d_backward": "AveragePoolBackward",
    "max_pool2d_with_indices_backward": "MaxPoolBackward",
    "threshold_backward": "ReluBackward",
    "gelu_backward": "GeluBackward",
    "silu_backward": "SwishBackward",
    "tanh_backward": "TanhBackward",
    "sigmoid_backward": "SigmoidBackward",
    "hardswish_backward": "HardSwishBackward",
}


@pytest.mark.parametrize("build", [transformer, gated, convolutional])
def test_the_backward_kernels_are_those_that_pytorch_dispatches(build):
    module, inputs = build()
    est = costmodel.estimate(costmodel.from_torch(module, inputs), "rpi5", training=True)
    ran = [row.op for row in est.rows("kernels") if row.phase == "backward" and row.time_s]
    # On a CPU, dropout's gradient is a product with its noise.
    ours = Counter({"DropoutBackward": "Mul", "Accumulate": "Add"}.get(op, op) for op in ran)
    real = Counter(op for call in backward_calls(module, inputs)[1].elements() for op in OURS[call].split())
    # The image needs no gradient.
    assert ours == real - Counter(["ConvDataBackward"])


@pytest.mark.parametrize("trained", ["whole", "half frozen", "LoRA"])
@pytest.mark.parametrize("build", [transformer, gated, convolutional])
def test_the_multiply_adds_and_the_peak_are_those_of_a_real_step(build, trained):
    module, inputs = build()
    graph = costmodel.from_torch(module, inputs)
    training = trained_as(trained, module, ["12" if build is convolutional else "proj"], 4)
    est = costmodel.estimate(graph, "rpi5", threads=torch.get_num_threads(), training=training)
    real = real_step(module, inputs)
    assert est.macs == real.macs
    assert est.peak_memory_bytes == pytest.approx(real.peak_bytes, rel=0.05)


@pytest.mark.parametrize("name", ["LeakyReLU", "ELU", "SELU", "CELU", "SiLU", "ReLU6", "Hardswish", "Mish"])
def test_an_activation_in_place_keeps_what_pytorch_keeps(name):
    layers = [part for _ in range(4) for part in (nn.Linear(32, 32), getattr(nn, name)(inplace=True))]
    module, inputs = nn.Sequential(*layers, nn.Linear(32, 2)), (torch.randn(2048, 32),)
    est = costmodel.estimate(costmodel.from_torch(module, inputs), "rpi5", training=True)
    assert est.peak_memory_bytes == pytest.approx(real_step(module, inputs).peak_bytes, rel=0.05)


def test_a_frozen_convolution_peaks_with_the_copies_that_onednn_makes():
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 4)]
    module = nn.Sequential(nn.Conv2d(16, 32, 3).requires_grad_(False), *head)
    inputs = (torch.randn(8, 16, 64, 64),)
    est = costmodel.estimate(costmodel.from_torch(module, inputs), "rpi5", training=True)
    assert est.peak_memory_bytes == pytest.approx(real_step(module, inputs).peak_bytes, rel=0.05)


def test_a_named_model_is_planned_on_a_worker():
    pytest.importorskip("timm")
    with ThreadPoolExecutor(1) as pool:
        plan = costmodel.plan_training("timm:test_resnet", "l4", batch=2, executor=pool)
    assert set(plan.table.micro_batch) == {1, 2}
