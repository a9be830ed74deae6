"""What a kernel has to do, in terms that need neither an operator's name nor a device."""

from collections.abc import Callable, Sequence
from enum import StrEnum
from typing import NamedTuple

from costmodel.common.caveats import Caveat


class Kind(StrEnum):
    """The access and arithmetic pattern, which is what time models tell kernels apart by."""

    GEMM = "gemm"
    CONV = "conv"
    ATTENTION = "attention"
    RECURRENT = "recurrent"
    ELEMENTWISE = "elementwise"
    NORM = "norm"
    SOFTMAX = "softmax"
    REDUCE = "reduce"
    POOL = "pool"
    RESIZE = "resize"
    TRANSPOSE = "transpose"
    GATHER = "gather"
    COPY = "copy"
    VIEW = "view"
    OTHER = "other"


class Gemm(NamedTuple):
    """C[m, n] = A[m, k] x B[k, n], `batch` times side by side, and all that `steps` times in sequence."""

    m: int
    n: int
    k: int
    batch: int = 1
    steps: int = 1

    @property
    def macs(self) -> int:
        return self.m * self.n * self.k * self.batch * self.steps


class Conv(NamedTuple):
    """A convolution's geometry. Channels are totals over the groups; the tuples are spatial."""

    batch: int
    in_channels: int
    out_channels: int
    groups: int
    input: tuple[int, ...]
    output: tuple[int, ...]
    kernel: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    transposed: bool = False


class Attention(NamedTuple):
    """Fused attention. `kv_len` includes the cached past."""

    batch: int
    heads: int
    kv_heads: int
    q_len: int
    kv_len: int
    head_size: int
    value_size: int
    causal: bool = False


class Work(NamedTuple):
    """Hashable by value: equal work is timed once."""

    kind: Kind
    #: The type that the arithmetic runs in: a tensor dtype, or "tf32".
    dtype: str
    #: Bytes read from each operand and written to each output, by position; 0 for a left-out one.
    reads: tuple[int, ...] = ()
    writes: tuple[int, ...] = ()
    #: Every matrix product, those of `conv` (implicit GEMM) and `attention` (dense) included.
    gemms: tuple[Gemm, ...] = ()
    #: Arithmetic besides the products: adds, multiplies and compares; and exp, erf, tanh and the like.
    simple_ops: int = 0
    special_ops: int = 0
    #: The elements that the kernel loops over: its output's, or for a reduction its input's.
    elements: int = 0
    #: The inner loop's length in elements: the reduced extent of a norm, softmax or reduction, a pool's
    #: window, or the run that stays contiguous in a copy, gather, transpose or broadcast. 0: all of it.
    row: int = 0
    #: The part of `reads` that is weights, and their type where it is narrower than `dtype`.
    weight_bytes: int = 0
    weight_dtype: str | None = None
    conv: Conv | None = None
    attention: Attention | None = None
    #: The first output may overwrite an operand of its own size. (A VIEW always aliases operand 0.)
    in_place: bool = False
    #: Scratch memory, live only while the kernel runs.
    workspace_bytes: int = 0
    #: How the kernel is implemented, such as "broadcast" or "channels_last". Rules and runtimes set them.
    traits: frozenset[str] = frozenset()
    caveats: tuple[Caveat, ...] = ()

    @property
    def macs(self) -> int:
        return sum(gemm.macs for gemm in self.gemms)

    @property
    def flops(self) -> int:
        return 2 * self.macs + self.simple_ops + self.special_ops

    @property
    def matrix_flops(self) -> int:
        """The arithmetic that may run on matrix units. All that a user states may."""
        return self.flops if "opaque" in self.traits else 2 * self.macs

    @property
    def bytes(self) -> int:
        return sum(self.reads) + sum(self.writes)


class OpCost(NamedTuple):
    """One operator's cost, as a user's rule returns it and a user's time model receives it."""

    macs: int = 0
    #: All arithmetic, two for each MAC included. None: 2 x macs.
    flops: int | None = None
    #: All memory traffic. None: every operand and output once.
    bytes: int | None = None
    #: Needed where the operator's output shapes cannot be inferred.
    output_shapes: Sequence[Sequence[int]] | None = None
    #: The type that the arithmetic runs in. None: that of the first operand.
    dtype: str | None = None


#: A user's rule takes a `Node`.
UserRule = Callable[..., OpCost]
