"""What the families of rules share: default traffic, axes, and the cost of activations."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import zip_longest
from math import prod
from typing import Any, NamedTuple

from costmodel.common.caveats import Caveat, Reason
from costmodel.ir.node import Node
from costmodel.ir.tensor import BITS, Shape, Tensor, tensor
from costmodel.ir.work import Kind, Trait, Work


class Ops(NamedTuple):
    """Arithmetic for one element. Special ones are roots, exponentials and the like."""

    simple: int = 0
    special: int = 0

    def plus(self, other: "Ops") -> "Ops":
        return Ops(self.simple + other.simple, self.special + other.special)

    def times(self, count: int) -> "Ops":
        return Ops(self.simple * count, self.special * count)


NO_OPS = Ops()
ACTIVATIONS = {
    "Relu": Ops(1),
    "LeakyRelu": Ops(2),
    "PRelu": Ops(2),
    "ThresholdedRelu": Ops(2),
    "Clip": Ops(2),
    "HardSigmoid": Ops(4),
    "HardSwish": Ops(5),
    "Shrink": Ops(4),
    "Softsign": Ops(2, 1),
    "Sigmoid": Ops(2, 1),
    "Tanh": Ops(0, 1),
    "Elu": Ops(3, 1),
    "Selu": Ops(4, 1),
    "Celu": Ops(4, 1),
    "Swish": Ops(3, 1),
    "Gelu": Ops(4, 1),
    "Softplus": Ops(1, 2),
    "Mish": Ops(2, 3),
}
TANH_GELU = Ops(7, 1)
#: Maximum, subtraction, sum and scaling; the exponential.
SOFTMAX = Ops(4, 1)
#: Scale, round, add the zero point, saturate.
QUANTIZE = Ops(4)
DEQUANTIZE = Ops(2)


def work(
    node: Node,
    kind: Kind,
    ops: Ops = NO_OPS,
    *,
    partial: Mapping[int, int] | None = None,
    traits: Iterable[Trait] = (),
    **fields: Any,
) -> Work:
    """Work that does `ops` in all, writes every output once, and reads every operand once.

    `partial` gives the bytes read from operands that are not read whole. `fields` override the rest.
    """
    reads = [operand.bytes if operand else 0 for operand in node.inputs]
    for index, count in (partial or {}).items():
        if index < len(reads):
            reads[index] = count
    typed = next(filter(None, (*node.inputs, *node.outputs)), None)
    defaults: dict[str, Any] = {
        "dtype": typed.dtype if typed else "float32",
        "reads": tuple(reads),
        "writes": tuple(output.bytes for output in node.outputs),
        "simple_ops": ops.simple,
        "special_ops": ops.special,
        "elements": node.outputs[0].size if node.outputs else 0,
        "weight_bytes": constant_bytes(node.inputs, reads),
        "traits": frozenset(traits),
    }
    return Work(kind, **(defaults | fields))


def constant_bytes(operands: Sequence[Tensor | None], reads: Sequence[int]) -> int:
    return sum(read for operand, read in zip(operands, reads, strict=True) if operand and operand.constant)


def traits_where(conditions: Mapping[Trait, object]) -> list[Trait]:
    return [trait for trait, holds in conditions.items() if holds]


def first_only(node: Node, count: int) -> dict[int, int]:
    """`partial` reads for an operator whose other operands are only settings, such as a shape or axes."""
    return dict.fromkeys(range(1, len(node.inputs)), 0) | {0: count}


def bytes_of(elements: int, dtype: str) -> int:
    return (elements * BITS[dtype] + 7) // 8


def product_types(left: Tensor, right: Tensor) -> dict[str, Any]:
    """A product's `dtype`, that of its wider operand, and `weight_dtype` if the other is narrower."""
    wide, narrow = (right, left) if BITS[right.dtype] > BITS[left.dtype] else (left, right)
    return {
        # Signed or not, 8-bit products run on the same units.
        "dtype": "int8" if wide.dtype == "uint8" else wide.dtype,
        "weight_dtype": narrow.dtype if BITS[narrow.dtype] < BITS[wide.dtype] else None,
    }


def share(table: Tensor, elements: int) -> int:
    """The bytes behind so many of a tensor's elements, a quantised one's scales included."""
    return -(-table.bytes * elements // table.size) if table.size else 0


def fused_activation(node: Node) -> Ops:
    """The cost of the activation that a fused contrib operator names."""
    name = node.attrs.get("activation") or "NONE"
    others = {"NONE": NO_OPS, "GELU": TANH_GELU, "Softmax": SOFTMAX}
    return (ACTIVATIONS | others).get(name, Ops(1))


def axis_of(node: Node, default: int) -> int:
    """The `axis` attribute, counted from the front of the first operand."""
    return checked_axis(node.attrs.get("axis", default), node.input(0).shape)


def checked_axis(axis: int, shape: Shape) -> int:
    rank = max(len(shape), 1)
    if not -rank <= axis < rank:
        raise ValueError(f"axis {axis} is outside a tensor of shape {list(shape)}")
    return axis % rank


def extent(shape: Shape, axis: int) -> int:
    """One axis's size; a scalar counts as one element."""
    return shape[axis] if shape else 1


def contiguous_run(whole: Shape, part: Shape) -> int:
    """The elements that stay together when `part` is cut from, or put into, `whole`."""
    differing = [axis for axis, (a, b) in enumerate(zip(whole, part, strict=False)) if a != b]
    return prod(part[differing[-1] if differing else 0 :])


def log2_ceil(count: int) -> int:
    return max(count - 1, 0).bit_length()


def rough(node: Node, why: str) -> tuple[Caveat, ...]:
    """The caveat of a count that shapes alone do not settle."""
    fix = f"rules={{{node.op!r}: lambda node: OpCost(...)}}"
    return (Caveat(Reason.APPROXIMATE_WORK, f"{node.op} {why}", fix),)


def unless_known(node: Node, operand: int, name: str, assumption: str) -> tuple[Caveat, ...]:
    """The caveat of a count that follows the value of an optional operand, where that value is data."""
    steering = node.optional(operand)
    if steering is None or steering.value is not None:
        return ()
    return (Caveat(Reason.APPROXIMATE_WORK, f"{node.op} {assumption}", f"give its {name} tensor in values="),)


def same_shape(node: Node) -> Sequence[Tensor]:
    """The shape rule of an operator whose output is like its first operand."""
    source = node.input(0)
    return [tensor(source.dtype, source.shape)]


def contrib(names: str) -> list[str]:
    """onnxruntime's own operators, from names with spaces between them."""
    return [f"com.microsoft.{name}" for name in names.split()]


def most_kept(node: Node, limit: int | None = None) -> tuple[Shape, int]:
    """The most that can be kept of operand 0 along `axis`, or of its flattened form."""
    x = node.input(0)
    sizes, axis = (list(x.shape), node.attrs["axis"]) if "axis" in node.attrs else ([x.size], 0)
    sizes[axis] = sizes[axis] if limit is None else min(sizes[axis], limit)
    return tuple(sizes), sizes[axis]


def broadcast(*shapes: Shape) -> Shape:
    """numpy's rule, without its limit on the number of elements."""
    result = []
    for sizes in zip_longest(*map(reversed, shapes), fillvalue=1):
        stretched = set(sizes) - {1}
        if len(stretched) > 1:
            raise ValueError(f"shapes {' and '.join(str(list(shape)) for shape in shapes)} do not broadcast")
        result.append(stretched.pop() if stretched else 1)
    return tuple(reversed(result))


def carried_state(node: Node, shape: Shape) -> Tensor:
    """Like the past state in operand 3. Without one it is `shape`, for each kept position."""
    if past := node.optional(3):
        return tensor(past.dtype, past.shape)
    window = node.attrs.get("state_window", 0)
    return tensor(node.input(0).dtype, (window, *shape) if window else shape)
