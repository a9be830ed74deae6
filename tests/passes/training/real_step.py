"""One real optimiser step of a PyTorch module on the CPU: its kernels, its multiply-adds and its memory."""

from collections import Counter
from itertools import accumulate
from math import prod
from typing import NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from costmodel import Training


class RealStep(NamedTuple):
    macs: int
    #: Parameters, state and inputs, and the most that PyTorch's allocator handed out on top of them.
    peak_bytes: int
    #: How often the backward pass dispatched each ATen operator that is not a view.
    backward_calls: Counter


def macs_of(name, args, result):
    """PyTorch's own counter misses the CPU's attention, and overcounts grouped convolutions' gradients."""
    if name in ("mm", "bmm", "addmm", "baddbmm"):
        return result.numel() * args[name in ("addmm", "baddbmm")].shape[-1]
    if name == "convolution":
        return (args[0] if args[6] else result).numel() * prod(args[1].shape[1:])
    if name == "convolution_backward":
        return (args[1] if args[7] else args[0]).numel() * prod(args[2].shape[1:]) * sum(args[10][:2])
    if name.startswith("_scaled_dot_product_flash_attention_for_cpu"):
        is_backward = name.endswith("backward")
        query, key, value = args[is_backward : is_backward + 3]
        scores = prod(query.shape[:-1]) * key.shape[-2]
        return scores * (query.shape[-1] * (1 + 2 * is_backward) + value.shape[-1] * (1 + is_backward))
    return 0


class Dispatched(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.macs, self.calls = 0, Counter()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        name = function.overloadpacket.__name__
        self.macs += macs_of(name, args, result)
        if not function.is_view and name != "_unsafe_view":
            self.calls[name] += 1
        return result


class Adapted(torch.nn.Module):
    """A linear layer with a LoRA adapter, in the arithmetic of the PEFT library."""

    def __init__(self, base, rank):
        super().__init__()
        self.base = base
        self.lora_A = torch.nn.Linear(base.in_features, rank, bias=False)
        self.lora_B = torch.nn.Linear(rank, base.out_features, bias=False)

    def forward(self, x):
        return self.base(x) + self.lora_B(self.lora_A(x)) * 2.0


def adapt(module, targets, rank):
    module.requires_grad_(False)
    for name, layer in list(module.named_modules()):
        if isinstance(layer, torch.nn.Linear) and name.rpartition(".")[2] in targets:
            module.set_submodule(name, Adapted(layer, rank))


def trained_as(mode, module, targets, rank):
    """Freeze or adapt `module`, and give the Training that says the same."""
    if mode == "half frozen":
        names = [name for name, _ in module.named_parameters()]
        training = Training(trainable=names[len(names) // 2 :])
        for name, weight in module.named_parameters():
            weight.requires_grad_(name in training.trainable)
        return training
    if mode == "LoRA":
        adapt(module, targets, rank)
        return Training(lora_rank=rank, lora_targets=targets)
    return Training()


def _loss(module, inputs):
    result = module(*inputs)
    result = getattr(result, "logits", result)
    if result.dim() > 3:
        return result.pow(2).mean()
    logits = result.flatten(0, -2)
    return torch.nn.functional.cross_entropy(logits, torch.zeros(len(logits), dtype=torch.int64))


def backward_calls(module, inputs):
    """Both passes' multiply-adds, and the calls of the backward pass."""
    with Dispatched() as forward:
        loss = _loss(module.train(), inputs)
    with Dispatched() as backward:
        loss.backward()
    return forward.macs + backward.macs, backward.calls


def real_step(module, inputs):
    """With AdamW. The memory is that of the second step, as the first has no state yet."""
    optimizer = torch.optim.AdamW([weight for weight in module.parameters() if weight.requires_grad])
    macs, calls = backward_calls(module, inputs)
    optimizer.step()
    optimizer.zero_grad()
    with torch.profiler.profile(profile_memory=True) as profile:
        _loss(module, inputs).backward()
        optimizer.step()
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    changes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    states = [value for state in optimizer.state.values() for value in state.values()]
    resident = sum(t.nbytes for t in (*module.parameters(), *module.buffers(), *states, *inputs))
    return RealStep(macs, resident + max(accumulate(changes)), calls)
