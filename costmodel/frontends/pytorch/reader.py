"""A PyTorch module as a graph, through PyTorch's own ONNX exporter."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from itertools import chain
from textwrap import shorten
from typing import TYPE_CHECKING, Any

from costmodel.common.errors import GraphError
from costmodel.common.extras import require
from costmodel.frontends.onnx_reader import from_onnx
from costmodel.frontends.pytorch.borrowing import (
    Arguments,
    as_arguments,
    borrowed,
    map_tensors,
    tensors_in,
    unwrapped,
)
from costmodel.frontends.pytorch.exporter import export, root_cause

if TYPE_CHECKING:
    import networkx as nx

_BATCH = "batch"
#: What to do about an export error whose text holds the key.
_REMEDIES = {
    "data-dependent": "Its Python code depends on a tensor's values: use torch.cond, or export one path.",
    "static shape": "Its code fixes a size that was to be free: mend that, or leave the size fixed.",
}
_USUAL_REMEDY = "Check that the examples fit forward(), and that torch.export can trace it."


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
    form that `torch.onnx.export` takes. A free dimension defaults to its size in the example.
    """
    torch = require("torch", "torch")
    require("onnxscript", "torch")
    if not isinstance(module, torch.nn.Module):
        raise GraphError(f"from_torch takes a torch.nn.Module, not {type(module).__name__}.")
    if isinstance(module, torch.jit.ScriptModule):
        raise GraphError("PyTorch's exporter does not take TorchScript. Give the module that was scripted.")
    if dynamic_batch and dynamic_shapes is not None:
        raise GraphError("Give dynamic_batch or dynamic_shapes, not both.")
    module, call = unwrapped(module), as_arguments(example_args, example_kwargs)
    name, examples = type(module).__name__, tensors_in(call)
    if dynamic_batch and not any(example.dim() for example in examples):
        raise GraphError("dynamic_batch needs an example tensor that has a leading dimension.")
    try:
        model = _traced(module, call, dynamic_batch, dynamic_shapes)
    except Exception as error:  # The user's forward() may raise anything.
        raise _export_error(name, root_cause(error)) from error
    graph = from_onnx(require("onnx_ir", "torch").to_proto(model))
    sizes = _example_sizes(model, examples)
    if dynamic_batch and _BATCH not in sizes:
        raise GraphError(f"{name} fixes its batch size. Leave out dynamic_batch.")
    graph.graph.update(name=name, origin="torch", default_dims=sizes)
    return graph


def _traced(module: Any, call: Arguments, dynamic_batch: bool, dynamic_shapes: Any) -> Any:
    stored = chain(module.parameters(), module.buffers(), tensors_in(call))
    device = next((tensor.device for tensor in stored if not tensor.is_meta), "cpu")
    on_device = _faking(device)
    shapes = require("torch", "torch").export.ShapesCollection()
    call = _with_free_batch(call, on_device, shapes) if dynamic_batch else map_tensors(on_device, call)
    with borrowed(module, lambda tensor: on_device(tensor) if tensor.is_meta else tensor):
        return export(module, call, shapes.dynamic_shapes(module, *call) if dynamic_batch else dynamic_shapes)


def _faking(device: Any) -> Callable[[Any], Any]:
    """Unlike a meta tensor, a fake one on a real device mixes with those that forward() makes."""
    torch = require("torch", "torch")
    shapes = require("torch.fx.experimental.symbolic_shapes", "torch").ShapeEnv()
    mode = torch._subclasses.FakeTensorMode(allow_non_fake_inputs=True, shape_env=shapes, static_shapes=True)

    def on_device(tensor: Any) -> Any:
        if not tensor.is_meta:
            return tensor.to(device)
        with mode:
            return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device)

    return on_device


def _with_free_batch(call: Arguments, on_device: Callable[[Any], Any], shapes: Any) -> Any:
    """Frees the leading dimension of each input that shares the first one's, and notes that in `shapes`."""
    size = next(example.shape[0] for example in tensors_in(call) if example.dim())

    def freed(example: Any) -> Any:
        if example.shape[:1] != (size,):
            return on_device(example)
        # The tracer takes a size of 1 for a constant.
        example = on_device(example.repeat_interleave(2, 0) if size == 1 else example.clone())
        shapes[example] = {0: _BATCH}
        return example

    return map_tensors(freed, call)


def _export_error(name: str, cause: BaseException) -> GraphError:
    remedy = next((remedy for key, remedy in _REMEDIES.items() if key in str(cause)), _USUAL_REMEDY)
    text = shorten(str(cause), 240, placeholder=" ...")
    return GraphError(f"PyTorch cannot export {name} ({type(cause).__name__}: {text}). {remedy}")


def _example_sizes(model: Any, examples: list[Any]) -> dict[str, int]:
    inputs = [value for value in model.graph.inputs if value.shape is not None]
    return {
        dim.value: size
        for value, example in zip(inputs, examples, strict=False)
        for dim, size in zip(value.shape, example.shape, strict=False)
        if not isinstance(dim, int)
    }
