"""What the networks are put together from."""

from itertools import pairwise

import torch
from torch import nn


class Net(nn.Module):
    """`forward(net, *inputs)` over named parts."""

    def __init__(self, forward, **parts):
        super().__init__()
        self.run = forward
        for name, part in parts.items():
            setattr(self, name, nn.ModuleList(part) if isinstance(part, list) else part)

    def forward(self, *inputs):
        return self.run(self, *inputs)


def residual(*layers):
    return Net(lambda net, x: x + net.body(x), body=nn.Sequential(*layers))


def step(function):
    return Net(lambda _, x: function(x))


def states(recurrence):
    """A recurrence that returns only its states."""
    return Net(lambda net, x: net.cell(x)[0], cell=recurrence)


def mlp(*widths):
    layers = (part for pair in pairwise(widths) for part in (nn.Linear(*pair), nn.ReLU()))
    return nn.Sequential(*layers)


def conv(rank, inner, outer, kernel, stride=1, dilation=1, groups=1, then=nn.ReLU):
    """A convolution that keeps the size, with a batch norm and an activation."""
    kernel = (kernel,) * rank if isinstance(kernel, int) else kernel
    padding = [dilation * (size // 2) for size in kernel]
    layer = getattr(nn, f"Conv{rank}d")(inner, outer, kernel, stride, padding, dilation, groups)
    return nn.Sequential(layer, getattr(nn, f"BatchNorm{rank}d")(outer), then())


def unet(down, up, head, pool):
    def forward(net, x):
        skips = []
        for block in net.down:
            skips.append(x := block(pool(x) if skips else x))
        for (grow, block), skip in zip(net.up, skips[-2::-1], strict=True):
            x = block(torch.cat([grow(x), skip], 1))
        return net.head(x)

    return Net(forward, down=down, up=[nn.ModuleList(pair) for pair in up], head=head)


def tokens(*shape, below=1000):
    return torch.randint(below, shape)


def hugging_face(architecture, config, *inputs, **settings):
    """A transformers model with random weights, which takes `inputs` by position and returns one tensor."""
    import transformers

    model = getattr(transformers, architecture)(getattr(transformers, config)(use_cache=False, **settings))
    return Net(lambda net, *given: net.model(**dict(zip(inputs, given, strict=True)))[0], model=model)
