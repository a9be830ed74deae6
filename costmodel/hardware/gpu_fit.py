"""What measurements say about a GPU beyond its datasheet: the terms of the GPU time model."""

from collections.abc import Mapping
from math import inf
from typing import Annotated, Literal, NamedTuple

from pydantic import AfterValidator, BaseModel, ConfigDict, Field

from costmodel.common.errors import suggest
from costmodel.hardware.gpu_migration import RETIRED


class Term(NamedTuple):
    #: Where a fit starts, and what it keeps if no measurement bears on the term.
    prior: float
    meaning: str
    #: How far architectures, and the cards of one architecture, are expected to differ: standard
    #: deviations of the logarithm. 0: they share one value.
    architecture_spread: float = 0.0
    card_spread: float = 0.0
    #: The same for the value of all GPUs, around the prior.
    prior_spread: float = 0.5
    #: The physical limit, which a fit does not pass.
    most: float = inf
    #: How far the machines that hold one card differ. The catalog keeps none of their values.
    machine_spread: float = 0.0


#: Cycles and bytes a cycle are those of one SM at the datasheet's clock.
TERMS: dict[str, Term] = {
    # Launching
    "launch_us": Term(2.0, "least time of a kernel", 0.15, 0.15),
    "stream_gap_us": Term(
        0.7, "further gap before a kernel that is not part of a CUDA graph", prior_spread=0.3
    ),
    "gemm_latency_us": Term(1.0, "filling and draining a matrix kernel's pipeline", 0.3, 0.3),
    "call_overhead_us": Term(18.0, "host time of one call besides issuing its kernels", machine_spread=0.5),
    "entry_us": Term(
        60.0, "a session's, engine's or compiled function's checks of its inputs", machine_spread=1.0
    ),
    "driver_issue_us": Term(4.0, "the driver's time to launch a kernel", prior_spread=0.2),
    "library_issue_us": Term(4.0, "cuBLAS's or cuDNN's time to choose a product's kernel"),
    "dispatch_us": Term(3.0, "PyTorch's time to parse a call, dispatch it and allocate its result"),
    "layer_dispatch_us": Term(10.0, "the further operators that it dispatches for a layer with parameters"),
    "python_us": Term(6.0, "the Python around a call: the model's own, or a compiler's"),
    "host_slowness": Term(
        1.0,
        "factor on the issue times of the machine that was measured",
        prior_spread=0.0,
        machine_spread=0.3,
    ),
    "staging_gb_s": Term(20.0, "rate at which the host copies an input from pageable memory to pinned"),
    "page_in_gb_s": Term(5.0, "the same for a result, whose pages it touches for the first time"),
    # Memory
    "dram_efficiency": Term(
        0.85, "share of the datasheet bandwidth that streaming reaches", 0.04, 0.05, most=0.95
    ),
    "ecc_cost": Term(0.1, "extra DRAM time where error correction shares the bandwidth"),
    "fabric_exponent": Term(0.4, "exponent by which an SM's links grow with its share of the DRAM bandwidth"),
    "matrix_dram_efficiency": Term(
        1.0, "a matrix kernel's DRAM rate over that of streaming", 0.08, 0.05, most=1.05
    ),
    "l2_bytes_per_cycle": Term(28.0, "L2 bandwidth", 0.2),
    "l2_activation_share": Term(
        0.6, "share of L2 in which activations last until they are read", 0.3, most=1.5
    ),
    "l2_weight_share": Term(0.2, "share of L2 in which weights last from run to run", 0.3),
    "overlap": Term(2.0, "on-chip and DRAM time join as a norm of order 1 plus this; 0 is their sum", 0.3),
    # Power
    "plain_core_watts": Term(2.5, "power of 128 float32 lanes for each GHz, at their peak", 0.25, 0.1),
    "tensor_core_watts": Term(1.6, "the same for tensor cores of 1024 FLOPs a cycle", 0.2, 0.15),
    "bfloat16_power": Term(0.9, "power in bfloat16 over that in float16", 0.0, 0.15),
    "tensor_width_power": Term(0.5, "exponent by which power grows with the tensor cores' width"),
    "dram_picojoules": Term(100.0, "energy to move a byte from or to DRAM", 0.2),
    "throttle": Term(0.8, "exponent by which the clock falls once demand passes the power limit"),
    # Matrix products
    "float32_efficiency": Term(
        0.95, "share of the peak in a GEMM's main loop, on plain cores", 0.06, 0.06, most=1.0
    ),
    "tensor_efficiency": Term(0.92, "the same on tensor cores", 0.06, 0.06, most=1.0),
    "float32_feed_bytes_per_cycle": Term(30.0, "rate at which operands reach plain cores", 0.3, 0.15),
    "tensor_feed_bytes_per_cycle": Term(45.0, "rate at which they reach tensor cores", 0.15, 0.15),
    "feed_width_exponent": Term(0.3, "exponent by which that rate grows with the tensor cores' width"),
    "float32_store_bytes_per_cycle": Term(25.0, "rate at which plain cores write a finished tile", 0.4),
    "tensor_store_bytes_per_cycle": Term(25.0, "rate at which tensor cores write it", 0.2, 0.2),
    "quantise_row_cycles": Term(200.0, "finding the scale of a row that is quantised to float8", 0.3),
    "step_cycles": Term(100.0, "least time of a step along k, where no other tile hides it", 0.3),
    "split_k_us": Term(2.0, "summing the parts of a product that is split along k", 0.3),
    "tlb_reach_mib": Term(256.0, "the memory whose pages the address cache holds; past it, loads wait", 0.7),
    "reuse_bytes": Term(
        200.0, "of outputs that share a DRAM read of an operand, over the root of the SMs", 0.4
    ),
    "unaligned_penalty": Term(0.8, "extra time on tensor cores where rows have no alignment", 0.3),
    "plain_unaligned_penalty": Term(0.15, "the same on plain cores, for a product with a bias", 0.6),
    # Convolutions
    "float32_conv_efficiency": Term(
        0.85, "an implicit GEMM's rate over a GEMM's, on plain cores", 0.15, 0.1, most=1.0
    ),
    "grouped_efficiency": Term(0.3, "the same for groups that run one by one, channels last"),
    "winograd_efficiency": Term(0.7, "share of the peak in fused Winograd F(2x2, 3x3)", 0.2, 0.15),
    "winograd_tile_cycles": Term(3000.0, "its transforms, for a block of 32 tiles and 32 filters", 0.4),
    "large_winograd_passes": Term(2.0, "passes over its transformed tensors", 0.3, 0.15),
    "depthwise_cycles": Term(0.15, "an output of a tuned depthwise convolution, channels last"),
    "depthwise_tap_cycles": Term(0.025, "each of its filter's taps"),
    "planar_depthwise_cycles": Term(0.4, "an output of any other depthwise convolution"),
    "planar_depthwise_tap_cycles": Term(0.05, "each of its filter's taps"),
    "wide_depthwise_tap_cycles": Term(0.3, "a tap, channels last, of a filter that no tuned kernel takes"),
    # Attention
    "score_cycles": Term(0.03, "the softmax of one attention score", 0.4),
    "attention_block_cycles": Term(3000.0, "starting and finishing a block of queries", 0.4),
    "attention_latency_us": Term(4.0, "filling and draining an attention kernel", 0.3, 0.2),
    "kv_cache_passes": Term(2.0, "passes over new keys and values to store them", 0.4),
    "kv_bytes_per_cycle": Term(30.0, "rate at which one SM streams keys and values", 0.3),
    "kv_split_us": Term(3.0, "joining the parts of attention that is split along the keys", 0.4),
    # Everything else
    "element_cycles": Term(0.1, "four bytes of a vectorised pointwise kernel"),
    "strided_cycles": Term(0.85, "an element of a broadcasting, strided or gathering kernel"),
    "special_cycles": Term(0.15, "an exp, erf, tanh or power", prior_spread=0.1),
    "generated_cycles": Term(0.15, "an element of a kernel that a compiler generated"),
    "generated_reduce_cycles": Term(0.3, "the same where it also reduces"),
    "cast_cycles": Term(0.4, "an element of a pointwise kernel that converts types"),
    "copy_cycles": Term(0.4, "an element of a concatenation or padding"),
    "transpose_cycles": Term(1.3, "an element of a copy that changes the innermost axis"),
    "batch_norm_cycles": Term(0.3, "an element of an inference BatchNorm"),
    "plane_cycles": Term(30.0, "starting on one channel's plane"),
    "pool_tap_cycles": Term(0.4, "an element of a pooling window, channels last"),
    "planar_pool_tap_cycles": Term(0.5, "the same, channels first"),
    "reduce_cycles": Term(0.3, "an element of a reduction"),
    "norm_cycles": Term(0.5, "an element of a normalisation", 0.3, 0.15),
    "norm_row_cycles": Term(300.0, "a row of a normalisation", 0.4),
    "softmax_cycles": Term(0.6, "an element of a softmax", 0.3, 0.15),
    "softmax_row_cycles": Term(800.0, "a row that does not fit in registers", 0.4),
    "rows_in_flight": Term(
        12.0, "a norm's or softmax's rows on an SM, which must stay in L2 to be read once", 0.5
    ),
}


def _known_terms(values: dict[str, float]) -> dict[str, float]:
    for name in values:
        if name not in TERMS and name not in RETIRED:
            raise ValueError(f"unknown term {name!r}. {suggest(name, TERMS)}")
    return values


# The bounds keep the time model's powers finite.
TermValues = Annotated[
    Mapping[str, Annotated[float, Field(ge=1e-6, le=1e6, strict=True)]], AfterValidator(_known_terms)
]


class GpuFit(BaseModel):
    """One card's own values. A term that is left out has its architecture's."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    #: The measurements behind the values, and how many of them were kernels and whole models.
    data: str = ""
    rows: int = Field(default=0, ge=0)
    model_rows: int = Field(default=0, ge=0)
    #: Of the fit on its owner's timings, as a share.
    median_error: float | None = Field(default=None, ge=0)
    values: TermValues = {}


Spread = Annotated[float, Field(ge=1)]


class Spreads(BaseModel):
    """The factors, up and down, that held 88% of the whole models that were left out of a fit."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    measured_card: Spread
    datasheet_card: Spread
    #: On the kernels of an engine, a session or a CUDA graph, which whole sources were left out for.
    engine: Spread
    #: On the host's time, down and up: without `host_cpu`, and with it set from another model.
    unknown_host: tuple[Spread, Spread]
    known_host: tuple[Spread, Spread]


class GpuDefaults(BaseModel):
    """The values for cards without their own."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    format: Literal[1] = 1
    data: str = ""
    spreads: Spreads | None = None
    generic: TermValues = {}
    eras: Mapping[str, TermValues] = {}
    architectures: Mapping[str, TermValues] = {}
