"""Which axes of a graph's inputs count inferences. Being the first axis is no evidence of that."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from costmodel.binding.dimensions import batch_axis
from costmodel.frontends.checked_graph import CheckedGraph, Definition, Dimension

_SHORT_NAMES = ("b", "bs", "bsz")
#: ONNX defines their first operand as [batch, channels, ...].
_CONVOLUTIONS = ("Conv", "ConvInteger", "QLinearConv", "ConvTranspose", "FusedConv")
#: What a model may do to an image first, leaving its axes where they are.
_KEEPING_AXES = frozenset(
    {
        *("Identity", "Cast", "Add", "Sub", "Mul", "Div", "Clip", "Relu", "Pad", "Resize"),
        *("BatchNormalization", "QuantizeLinear", "DequantizeLinear", "DynamicQuantizeLinear"),
    }
)


class Batch(NamedTuple):
    """What one run does."""

    #: None where a run may hold several, and nothing says along which axis.
    inferences: int | None
    #: Every other size. Runs that are equal in it do the same job, a different number of times.
    job: Hashable


class BatchAxes:
    def __init__(self, checked: CheckedGraph) -> None:
        #: Each input's shape, as the graph declares it.
        self.declared = {s.tensor: s.shape or () for s in checked.sources if s.op == "Input"}
        named = {
            name: axis
            for name, shape in self.declared.items()
            for axis, dimension in enumerate(shape)
            if _is_called_batch(dimension)
        }
        #: The batch axis of each input whose dimension is called so, or else of each image.
        self.known = named or dict.fromkeys(_convolved_inputs(checked, self.declared), 0)

    def of_run(self, options: Mapping[str, Any], dims: Mapping[str, int]) -> Batch:
        """`dims` are the sizes that the estimate with these options gave the named dimensions."""
        shapes = {name: self._shape(name, options, dims) for name in self.declared}
        axes, size = self.known, options.get("batch")
        if size is not None:
            axes = {name: batch_axis(shape) or 0 for name, shape in self.declared.items()}
        sizes = {shapes[name][axis] for name, axis in axes.items() if axis < len(shapes[name])}
        if size is None and len(sizes) == 1:
            (size,) = sizes
        if size is None and sizes != {None}:
            is_single = all(shape[:1] in ((), (1,)) for shape in shapes.values())
            return Batch(1 if is_single else None, (tuple(shapes.items()), frozenset(dims.items())))
        names = {name for tensor, axis in axes.items() for name in self.declared[tensor][axis:][:1]}
        others = tuple(
            tuple(length for axis, length in enumerate(shape) if (axis, length) != (axes.get(name, 0), size))
            for name, shape in shapes.items()
        )
        job = others, frozenset(item for item in dims.items() if item[0] not in names or item[1] != size)
        # A dimension that nothing binds is estimated as 1.
        return Batch(int(size) if size is not None and not isinstance(size, str) else 1, job)

    def _shape(self, name: str, options: Mapping[str, Any], dims: Mapping[str, int]) -> tuple[Dimension, ...]:
        declared = self.declared[name]
        if (given := (options.get("shapes") or {}).get(name)) is not None:
            return tuple(map(int, given))
        value = (options.get("values") or {}).get(name)
        if value is not None and None in declared and np.ndim(value) == len(declared):
            return tuple(np.shape(value))
        shape = [dims.get(size, size) if isinstance(size, str) else size for size in declared]
        if options.get("batch") is not None and shape and shape[0] is None and batch_axis(declared) == 0:
            shape[0] = options["batch"]
        return tuple(shape)


def _is_called_batch(dimension: Dimension) -> bool:
    if not isinstance(dimension, str) or any(sign in dimension for sign in "+*"):
        return False
    return "batch" in dimension.lower() or dimension.lower() in _SHORT_NAMES


def _convolved_inputs(checked: CheckedGraph, declared: Mapping[str, Sequence[Dimension]]) -> list[str]:
    """The inputs whose first axis is still the first when a convolution reads them."""
    ranks = {source.tensor: len(source.shape or ()) for source in checked.sources}
    origins = {name: name for name, shape in declared.items() if len(shape) > 2}
    found = []
    for node in checked.definitions:
        if (origin := next((origins[name] for name in node.inputs[:2] if name in origins), None)) is None:
            continue
        op, attrs = node.operator.op, node.operator.attrs
        if op in _CONVOLUTIONS and node.inputs[0] in origins:
            # Broadcasting may have put an axis in front, as when [3, H, W] meets a mean of [1, 3, 1, 1].
            if _convolution_rank(node, ranks) in (None, ranks[origin]):
                found.append(origins[node.inputs[0]])
        elif op in _KEEPING_AXES or (op == "Transpose" and tuple(attrs.get("perm", ()))[:1] == (0,)):
            origins[node.outputs[0]] = origin
    return found


def _convolution_rank(node: Definition, ranks: Mapping[str, int]) -> int | None:
    if window := node.operator.attrs.get("kernel_shape"):
        return len(window) + 2
    return max((ranks.get(name, 0) for name in node.inputs[1:]), default=0) or None
