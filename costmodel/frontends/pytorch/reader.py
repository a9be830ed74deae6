"""A PyTorch module as a graph, from a record of what its forward pass dispatches."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from costmodel.common.errors import GraphError
from costmodel.common.extras import require
from costmodel.frontends.pytorch.borrowing import Arguments, as_arguments, unwrapped

if TYPE_CHECKING:
    import networkx as nx


def from_torch(
    module: Any,
    example_args: Any = (),
    example_kwargs: Mapping[str, Any] | None = None,
    *,
    dynamic_batch: bool = False,
    dynamic_shapes: Any = None,
) -> nx.DiGraph[str]:
    """The graph of `module(*example_args, **example_kwargs)` in eval mode. Weights may be on the meta device.

    `dynamic_batch` names the inputs' leading dimension "batch". `dynamic_shapes` frees any others, in the
    form that `torch.export` takes. A free dimension defaults to its size in the example.
    """
    torch = require("torch", "torch")
    # These import torch themselves.
    from costmodel.frontends.pytorch.examples import Examples
    from costmodel.frontends.pytorch.sampling import graph_of

    if not isinstance(module, torch.nn.Module):
        raise GraphError(f"from_torch takes a torch.nn.Module, not {type(module).__name__}.")
    if dynamic_batch and dynamic_shapes is not None:
        raise GraphError("Give dynamic_batch or dynamic_shapes, not both.")
    call = as_arguments(example_args, example_kwargs)
    module = _ready(torch, module, call)
    examples = Examples(module, call)
    if dynamic_batch:
        examples.free_batch()
    elif dynamic_shapes is not None:
        collected = hasattr(dynamic_shapes, "dynamic_shapes")  # a ShapesCollection
        examples.free_shapes(dynamic_shapes.dynamic_shapes(module, *call) if collected else dynamic_shapes)
    return graph_of(module, examples)


def _ready(torch: Any, module: Any, call: Arguments) -> Any:
    """What one device runs. A lazy module has no shapes until it has run, so a copy of it is run."""
    module = unwrapped(module)
    while isinstance(module, torch.nn.DataParallel | torch.nn.parallel.DistributedDataParallel):
        module = unwrapped(module.module)
    if not any(map(torch.nn.parameter.is_lazy, [*module.parameters(), *module.buffers()])):
        return module
    module = copy.deepcopy(module).eval()
    try:
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            module(*call[0], **call[1])
    except Exception as error:  # The user's forward() may raise anything.
        raise GraphError(
            f"{type(module).__name__} is lazy, and does not run on the examples: {error}"
        ) from error
    return module
