"""What a kernel has to do, in terms that need neither an operator's name nor a device."""

from collections.abc import Callable, Sequence
from enum import StrEnum, auto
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
    COLLECTIVE = "collective"
    OTHER = "other"


class Trait(StrEnum):
    """How a kernel is implemented. Work rules and runtimes set them, and time models read them."""

    #: The user gave the amounts, and all the arithmetic may run on matrix units.
    OPAQUE = auto()
    #: An operand is stretched along some axes; `row` is the run between changes of pattern.
    BROADCAST = auto()
    #: An operand is a single number.
    SCALAR = auto()
    #: An affine map with a pair of numbers a channel: inference batch norm.
    PER_CHANNEL = auto()
    #: Changes the element type: a cast, quantising or dequantising.
    CAST = auto()
    #: Adds a bias; adds a second tensor of the output's size, which is its last operand.
    BIAS = auto()
    RESIDUAL = auto()
    #: Ends with a fused activation; and that is a Relu, which needs no pass of its own.
    ACTIVATION = auto()
    RELU = auto()
    #: A product's left operand is stored [k, m]; its right one [n, k].
    TRANSPOSED_A = auto()
    TRANSPOSED_B = auto()
    #: Reads integers and rescales the result; first finds the range of a float operand and quantises it.
    QUANTIZED = auto()
    DYNAMIC_QUANTIZATION = auto()
    #: Packed weights that may be multiplied in int8; an 8-bit product whose second matrix is unsigned.
    INT8_COMPUTE = auto()
    UNSIGNED_WEIGHTS = auto()
    #: Quantises each row with a scale that it first finds for that row, as float8 inference does.
    ROW_SCALED = auto()
    #: A float16 product that also accumulates in float16, which doubles a GeForce card's rate.
    HALF_ACCUMULATE = auto()
    #: The second matrix was packed into the GEMM kernel's panels when the model was loaded.
    PREPACKED = auto()
    #: Images are NHWC; or in blocks of channels, with channels and bytes padded. With neither they are NCHW.
    CHANNELS_LAST = auto()
    NCHWC = auto()
    #: A change from the blocked layout; with both, to it.
    REORDER = auto()
    TO_BLOCKED = auto()
    #: Convolution kernels made for few input channels, for 1x1 filters, and for one filter a channel.
    NCHW_INPUT = auto()
    POINTWISE = auto()
    DEPTHWISE = auto()
    #: A convolution that first unfolds its input into a buffer.
    IM2COL = auto()
    #: A 3x3 convolution that multiplies transformed tiles, with fewer multiplications and larger weights.
    WINOGRAD = auto()
    #: A norm without the mean.
    RMS = auto()
    #: A pool or reduction that compares instead of adding.
    MAX = auto()
    #: A pool whose window is the image: a reduction over space.
    WHOLE_IMAGE = auto()
    #: A pool that loads 16 bytes of channels at a time.
    VECTORISED = auto()
    #: Runs over axes that are not the innermost, or computes an index for each element.
    STRIDED = auto()
    #: How a resize samples.
    NEAREST = auto()
    LINEAR = auto()
    CUBIC = auto()
    #: What a fused attention does besides its products.
    MASK = auto()
    ROTARY = auto()
    KV_CACHE = auto()
    #: Writes through indices; writes without reading; sorts, or selects the largest.
    SCATTER = auto()
    FILL = auto()
    SORT = auto()
    #: Written by a compiler for these shapes and strides.
    GENERATED = auto()
    #: Fused attention's backward pass; the gradient of a convolution's filters. Each has the forward sizes.
    BACKWARD = auto()
    #: The gradient of a convolution's image, with the sizes of the convolution that gives it.
    IMAGE_GRADIENT = auto()
    #: A batch norm's sums over the batch; the sums down the rows for a layer norm's scale and shift.
    CHANNEL_SUMS = auto()
    COLUMN_SUMS = auto()
    #: Runs on the calling thread alone.
    SERIAL = auto()
    #: Walks across rows that lie a large power of two apart, and so compete for the same sets of a cache.
    ALIASING = auto()
    #: A grouped product of experts.
    ROUTED = auto()
    #: In a step that a serving engine cannot replay as a CUDA graph.
    UNCAPTURED = auto()
    #: No kernel, but the host's work: between two steps of `elements` sequences on `row` ranks; for a layer.
    SCHEDULING = auto()
    LAYER_CALL = auto()
    #: An all-reduce in which the ranks read each other's memory, where their links allow it.
    PEER_MEMORY = auto()


class Routine(StrEnum):
    """A CPU kernel's inner loop. Operators that share one cost the same for each element."""

    ARITHMETIC = auto()
    ATTENTION = auto()
    BATCH_NORM = auto()
    BIAS_GELU = auto()
    BLEND = auto()
    BLOCK_GATHER = auto()
    BLOCKED_RESIZE = auto()
    BLOCKED_RESIZE_LINEAR = auto()
    BRANCH = auto()
    CONCAT = auto()
    CONVERT = auto()
    CONVERT_SCALAR = auto()
    COPY = auto()
    CUMULATE = auto()
    DEQUANTIZE = auto()
    DIVIDE = auto()
    DYNAMIC_QUANTIZE = auto()
    EINSUM = auto()
    ELU = auto()
    ERF = auto()
    ERRATIC_BRANCH = auto()
    EXP = auto()
    EXPAND = auto()
    FAST_GELU = auto()
    FOURIER = auto()
    GATHER = auto()
    GELU = auto()
    GLOBAL_POOL = auto()
    GRID_SAMPLE = auto()
    GROUP_QUERY_ATTENTION = auto()
    GRU = auto()
    HARD_SWISH = auto()
    INSTANCE_NORM = auto()
    INT8_ARITHMETIC = auto()
    INT8_LOOKUP = auto()
    LAYER_NORM = auto()
    LOG = auto()
    LRN = auto()
    MULTI_HEAD_ATTENTION = auto()
    PAD = auto()
    POWER = auto()
    PROJECTED_ATTENTION = auto()
    QUANTIZE = auto()
    QUICK_GELU = auto()
    REDUCE = auto()
    REDUCE_COLUMNS = auto()
    REDUCE_SCALAR = auto()
    REORDER_INPUT = auto()
    REORDER_OUTPUT = auto()
    RESIZE_CUBIC = auto()
    RESIZE_LINEAR = auto()
    RESIZE_NEAREST = auto()
    RESIZE_REPEAT = auto()
    RESIZE_TRILINEAR = auto()
    RESIZE_VOLUME = auto()
    RMS_NORM = auto()
    RNN = auto()
    ROTARY = auto()
    SCALAR = auto()
    SCALAR_POOL = auto()
    SCATTER = auto()
    SELECT = auto()
    SHUFFLE_PIXELS = auto()
    SIGMOID = auto()
    SKIP_LAYER_NORM = auto()
    SKIP_RMS_NORM = auto()
    SLICE = auto()
    SOFTMAX = auto()
    SOFTPLUS = auto()
    SQUARE = auto()
    STRIDED_SLICE = auto()
    STRIDED_SOFTMAX = auto()
    TOP_K = auto()
    TRANSPOSE = auto()
    TRANSPOSE_BLOCKS = auto()
    TRANSPOSE_ELEMENTS = auto()
    TRANSPOSE_ROWS = auto()
    TRIGONOMETRIC = auto()
    WHERE = auto()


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


class Exchange(StrEnum):
    ALL_REDUCE = auto()
    ALL_GATHER = auto()
    REDUCE_SCATTER = auto()
    ALL_TO_ALL = auto()


class Collective(NamedTuple):
    """An exchange between `ranks` devices, each `stride` devices from the next."""

    exchange: Exchange
    #: Of the larger of one rank's operand and result.
    bytes: int
    ranks: int
    stride: int = 1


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
    traits: frozenset[Trait] = frozenset()
    #: None: the usual loop of its kind.
    routine: Routine | None = None
    caveats: tuple[Caveat, ...] = ()
    collective: Collective | None = None
    #: The time that the user gave it, which no time model is asked for.
    time_s: float | None = None

    @property
    def macs(self) -> int:
        return sum([gemm.macs for gemm in self.gemms]) if self.gemms else 0

    @property
    def flops(self) -> int:
        return 2 * self.macs + self.simple_ops + self.special_ops

    @property
    def matrix_flops(self) -> int:
        """The arithmetic that may run on matrix units. All that a user states may."""
        return self.flops if Trait.OPAQUE in self.traits else 2 * self.macs

    @property
    def bytes(self) -> int:
        return sum(self.reads) + sum(self.writes)

    def with_traits(self, *traits: Trait) -> "Work":
        return self._replace(traits=self.traits.union(traits))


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
    #: For a time model: the kernel's operator and name, as in `Estimate.kernels`. A rule leaves them out.
    op: str | None = None
    name: str | None = None


#: A user's rule takes a `Node`.
UserRule = Callable[..., OpCost]
