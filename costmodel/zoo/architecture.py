"""A decoder-only language model as data: a list of layers, each a few blocks round a residual stream."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from costmodel.zoo.quantization import UNQUANTISED, Precision

Activation = Literal["silu", "gelu", "gelu_tanh", "relu", "relu2"]
Norm = Literal["rms", "layer", "layer without bias"]


@dataclass(frozen=True)
class Attention:
    heads: int
    kv_heads: int
    head_size: int
    #: How far back it attends, and so how many tokens its cache keeps. None: all the way.
    window: int | None = None
    rotary: bool = True
    qkv_bias: bool = False
    output_bias: bool = False
    #: Queries and keys are normalised: each head, or all heads as one row.
    qk_norm: Literal["", "head", "head without weights", "row"] = ""
    #: A second projection of the queries' size gates the result.
    gated: bool = False
    #: Each head has a learnt score that takes weight from the keys.
    sinks: bool = False
    #: The values come from the keys' projection. Both are still cached, as they are normalised apart.
    values_from_keys: bool = False
    dropout: float = 0.0

    @property
    def cached_elements(self) -> int:
        """For each token."""
        return 2 * self.kv_heads * self.head_size


@dataclass(frozen=True)
class LatentAttention:
    """DeepSeek's: all heads' keys and values are expanded from one short vector, and only that is cached."""

    heads: int
    #: None: the queries are projected in one step.
    query_rank: int | None
    rank: int
    #: The parts of a key that are not rotated, and that are.
    plain_size: int
    rotary_size: int
    value_size: int
    bias: bool = False
    window: None = None

    @property
    def cached_elements(self) -> int:
        return self.rank + self.rotary_size


@dataclass(frozen=True)
class StateSpace:
    """A short convolution, then a recurrence whose state does not grow: Mamba-2, or a gated delta rule."""

    rule: Literal["mamba", "delta"]
    #: Each head's state is a [key_size, value_size] matrix. A group of heads shares its queries and keys.
    heads: int
    groups: int
    key_size: int
    value_size: int
    taps: int
    bias: bool = False
    conv_bias: bool = False

    @property
    def channels(self) -> int:
        """Those of the convolution: the queries, keys and values."""
        return 2 * self.groups * self.key_size + self.heads * self.value_size


@dataclass(frozen=True)
class Mlp:
    width: int
    activation: Activation = "silu"
    gated: bool = True
    bias: bool = False


@dataclass(frozen=True)
class Experts:
    count: int
    #: For each token.
    chosen: int
    each: Mlp
    #: Every token also goes through this one.
    shared: Mlp | None = None
    shared_gate: bool = False
    router_bias: bool = False
    #: Gemma 4's: the router and both branches have norms and scales of their own.
    normed_branches: bool = False


Part = Attention | LatentAttention | StateSpace | Mlp | Experts


@dataclass(frozen=True)
class Block:
    """stream += norm_after(part(norm_before(stream))). A norm is given by its module's name."""

    part: Part
    norm_before: str = ""
    norm_after: str = ""
    #: It reads the stream as the block before it did, or without a norm of its own what that one's part read.
    beside: bool = False


Layer = tuple[Block, ...]


@dataclass(frozen=True)
class Decoder:
    #: The config's `model_type`.
    family: str
    vocabulary: int
    width: int
    layers: tuple[Layer, ...]
    max_positions: int
    tied: bool
    norm: Norm = "rms"
    #: The rows of their table, if it has one.
    learnt_positions: int = 0
    head_bias: bool = False
    embedding_dropout: float = 0.0
    residual_dropout: float = 0.0
    #: The checkpoint's 16-bit type, and how it is quantised.
    half_dtype: str = "float16"
    stored: Precision = UNQUANTISED
    #: What a reader should know of how the config was taken.
    notes: tuple[str, ...] = ()

    def parts(self) -> list[Part]:
        return [block.part for layer in self.layers for block in layer]
