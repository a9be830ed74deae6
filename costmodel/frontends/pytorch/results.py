"""What an ATen operator returns, without running it: each result's layout, and whose memory it shares."""

from collections.abc import Callable, Mapping
from functools import cache
from typing import Any, NamedTuple

import torch

from costmodel.frontends.pytorch.trace import Layout, Slot
from costmodel.ir.node import op_names

_META = torch.device("meta")
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd

_OF_FLOATS = op_names("add sub mul div relu gelu silu sigmoid hardswish hardsigmoid hardtanh leaky_relu tanh")


class Signature(NamedTuple):
    #: As `Recorded.name`.
    name: str
    parameters: tuple[str, ...]
    defaults: Mapping[str, Any]
    #: The parameters that it writes its results into.
    written: tuple[str, ...]
    #: PyTorch runs it as calls of other operators.
    is_composite: bool
    returns_list: bool


class Result(NamedTuple):
    """A view's offset counts from that of the operand."""

    layout: Layout
    #: The place, among the call's tensors, of the one that it is a view of.
    viewed: int | None = None


@cache
def signature_of(function: Any) -> Signature:
    schema = function._schema
    library, _, name = schema.name.partition("::")
    written = tuple(p.name for p in schema.arguments if p.alias_info and p.alias_info.is_write)
    name = name.strip("_").removeprefix("i" * bool(written)) if name.startswith("__") else name.rstrip("_")
    return Signature(
        name if library == "aten" else f"{library}.{name}",
        tuple(parameter.name for parameter in schema.arguments),
        {p.name: p.default_value for p in schema.arguments if p.has_default_value()},
        written,
        torch._C._dispatch_has_kernel(function.name()) and function.has_kernel_for_dispatch_key(_COMPOSITE),
        len(schema.returns) == 1 and schema.returns[0].type.kind() == "ListType",
    )


def decomposed(function: Any, args: Any, kwargs: Any) -> Any:
    """As eager mode does it. `function.decompose` would prefer the forms that the compiler uses."""
    return function._op_dk(_COMPOSITE, *args, **kwargs)


def layout_of(tensor: Any) -> Layout:
    return Layout(tensor.dtype, tuple(tensor.shape), tensor.stride(), tensor.storage_offset())


def called_with(
    function: Any, arguments: Mapping[str, Any], tensor_for: Callable[[Slot], Any], on: Any
) -> Any:
    """`function` on the device `on`, with a tensor in place of each Slot."""

    def given(name: str, value: Any) -> Any:
        # It does not call itself: that cycle would hold the tensors for as long as the collector is paused.
        if type(value) is list:
            return [tensor_for(item) if type(item) is Slot else item for item in value]
        if name == "device" or isinstance(value, torch.device):
            return on
        return tensor_for(value) if type(value) is Slot else None if name == "pin_memory" else value

    parameters = function._schema.arguments
    args = [given(p.name, arguments[p.name]) for p in parameters if not p.kwarg_only]
    return function(*args, **{p.name: given(p.name, arguments[p.name]) for p in parameters if p.kwarg_only})


def results_on_meta(function: Any, name: str, arguments: Mapping[str, Any]) -> Any:
    """As the operator returns them, with a Result for each tensor. Raises whatever PyTorch does."""
    if name in _AS_ON_A_GPU:
        return _AS_ON_A_GPU[name](function, arguments)
    return (name in _OF_FLOATS and _like_first(function, arguments)) or _on_meta(function, arguments)


def _like_first(function: Any, arguments: Mapping[str, Any]) -> Result | None:
    """The usual case of an elementwise operator, which the meta device works out slowly, in Python."""
    if type(arguments["self"]) is not Slot:
        return None
    first, *others = [given.layout for given in arguments.values() if type(given) is Slot]
    if "out" in arguments or not first.dtype.is_floating_point or first.extent - first.offset != first.size:
        return None
    for other in others:
        fits = all(size in (1, own) for size, own in zip(other.shape[::-1], first.shape[::-1], strict=False))
        if other.dtype != first.dtype or len(other.shape) > len(first.shape) or not fits:
            return None
    if 0 in first.strides or any(isinstance(given, complex) for given in arguments.values()):
        return None
    return Result(first._replace(offset=0), 0 if signature_of(function).written else None)


def _on_meta(function: Any, arguments: Mapping[str, Any]) -> Any:
    operands: list[Any] = []

    def on_meta(slot: Slot) -> Any:
        dtype, shape, strides, _ = slot.layout
        operands.append(torch.empty_strided(shape, strides, dtype=dtype, device=_META))
        return operands[-1]

    def described(returned: Any) -> Any:
        if isinstance(returned, tuple | list):
            return [described(item) for item in returned]
        if not isinstance(returned, torch.Tensor):
            return returned
        shared = (at for at, operand in enumerate(operands) if torch._C._is_alias_of(operand, returned))
        return Result(layout_of(returned), next(shared, None))

    return described(called_with(function, arguments, on_meta, _META))


def dense(dtype: Any, shape: tuple[int, ...], order: tuple[int, ...] | None = None) -> Result:
    """New memory, with the axes of `order` from outermost to innermost."""
    strides, step = [0] * len(shape), 1
    for axis in reversed(order or range(len(shape))):
        strides[axis], step = step, step * max(shape[axis], 1)
    return Result(Layout(dtype, shape, tuple(strides)))


def is_channels_last(layout: Layout) -> bool:
    shape, strides = layout.shape, layout.strides
    return len(shape) in (4, 5) and strides[1] == 1 < shape[1] and strides[-1] >= shape[1]


def _in_format_of(*names: str) -> Callable[[Any, Mapping[str, Any]], Result]:
    """For the kernels that keep channels last, of which the meta device knows nothing."""

    def result(function: Any, arguments: Mapping[str, Any]) -> Result:
        dtype, shape, *_ = _on_meta(function, arguments).layout
        last = any(is_channels_last(arguments[name].layout) for name in names)
        return dense(dtype, shape, (0, *range(2, len(shape)), 1) if last else None)

    return result


def _normalised(function: Any, arguments: Mapping[str, Any]) -> Result:
    """Asking the meta device would run the norm's dozen parts."""
    source = arguments["input"].layout
    if "normalized_shape" in arguments:
        fits = list(source.shape[-len(arguments["normalized_shape"]) :]) == list(
            arguments["normalized_shape"]
        )
        return dense(source.dtype, source.shape) if fits else _on_meta(function, arguments)
    stored = [arguments.get(name) for name in ("weight", "running_mean")]
    if any(slot and slot.layout.shape != source.shape[1:2] for slot in stored):
        raise RuntimeError(f"a norm's weights do not fit the channels of {list(source.shape)}")
    last = "running_mean" in arguments and is_channels_last(source)
    return dense(source.dtype, source.shape, (0, *range(2, len(source.shape)), 1) if last else None)


def _attended(function: Any, arguments: Mapping[str, Any]) -> Result:
    """The fused kernels write [batch, position, head, size]."""
    query, key, value = (arguments[name].layout for name in ("query", "key", "value"))
    if len(query.shape) == len(key.shape) == 4 and query.shape[::3] == key.shape[::3]:
        return dense(query.dtype, (*query.shape[:3], value.shape[-1]), (0, 2, 1, 3))
    return dense(query.dtype, _on_meta(function, arguments).layout.shape)


def _recurred(function: Any, arguments: Mapping[str, Any]) -> list[Result]:
    """The meta device would go through the time steps one by one."""
    source = (arguments.get("input") or arguments["data"]).layout
    states = arguments["hx"] if type(arguments["hx"]) is list else [arguments["hx"]]
    shape = (*source.shape[:-1], states[0].layout.shape[-1] * (1 + arguments["bidirectional"]))
    result = dense(source.dtype, shape, (1, 0, 2) if arguments.get("batch_first") else None)
    return [result, *(dense(source.dtype, state.layout.shape) for state in states)]


def _grouped(function: Any, arguments: Mapping[str, Any]) -> Result:
    """The meta device takes only the types of one GPU kernel."""
    left, right, offsets = arguments["self"].layout, arguments["mat2"].layout, arguments["offs"]
    rows_and_columns = (left.shape[-2], right.shape[-1])
    if len(left.shape) != len(right.shape):
        return dense(left.dtype, rows_and_columns)
    return dense(left.dtype, (offsets.layout.size if offsets else left.shape[0], *rows_and_columns))


def _bagged(function: Any, arguments: Mapping[str, Any]) -> list[Result]:
    """The sums, and what a backward pass would need: each index's bag, the bags' sizes, the largest."""
    table, bags = arguments["weight"].layout, arguments["offsets"].layout
    count = bags.size - bool(arguments["include_last_offset"])
    indices = [dense(bags.dtype, (size,)) for size in (arguments["indices"].layout.size, bags.size, 0)]
    return [dense(table.dtype, (count, table.shape[1])), *indices]


_AS_ON_A_GPU: dict[str, Callable[[Any, Mapping[str, Any]], Any]] = {
    "convolution": _in_format_of("input", "weight"),
    **dict.fromkeys(("batch_norm", "group_norm", "instance_norm", "layer_norm", "rms_norm"), _normalised),
    "scaled_dot_product_attention": _attended,
    **dict.fromkeys(("lstm", "gru", "rnn_tanh", "rnn_relu"), _recurred),
    "_grouped_mm": _grouped,
    "embedding_bag": _bagged,
}
