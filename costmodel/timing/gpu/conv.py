"""Convolutions: implicit GEMM, Winograd and depthwise kernels, and the layout changes around them."""

from math import prod
from typing import NamedTuple

from costmodel.ir.work import Conv, Gemm
from costmodel.timing.gpu.card import Card, Unit
from costmodel.timing.gpu.gemm import TiledGemm, ceil_div, round_up, tiled_gemm
from costmodel.timing.gpu.launch import MICROSECOND, Algorithm, Demand, Number, Terms, overflow
from costmodel.timing.gpu.streaming import Streaming

#: Tensor-core kernels compute narrow groups side by side, as one block-diagonal product this wide.
_MERGED_GROUP_WIDTH = 32
#: The kernels for a network's first layer pad its few channels to this.
_IMAGE_CHANNELS = 4


class ImplicitGemm(NamedTuple):
    gemm: TiledGemm
    #: The library prepares indices or filters in a kernel of its own, unless the layout suits it.
    prepared: bool

    def demand(self, terms: Terms) -> Demand:
        demand = self.gemm.demand(terms)
        if not self.prepared:
            return demand
        return demand._replace(latency_s=demand.latency_s + terms["conv_latency_us"] * MICROSECOND)


class Winograd(NamedTuple):
    """F(2x2, 3x3) in one kernel, after one that transforms the filters."""

    math_s: Number
    blocks_s: Number
    filter_s: Number

    def demand(self, terms: Terms) -> Demand:
        chip_s = self.math_s / terms["winograd_efficiency"] + self.blocks_s * terms["winograd_tile_cycles"]
        latency_s = terms["conv_latency_us"] * MICROSECOND + self.filter_s / terms["dram_efficiency"]
        return Demand(latency_s, chip_s, self.math_s)


class LargeWinograd(NamedTuple):
    """F(4x4, 3x3): three transforms through memory, around 36 matrix products."""

    math_s: Number
    transformed_s: Number

    def demand(self, terms: Terms) -> Demand:
        transforms_s = self.transformed_s * terms["large_winograd_passes"] / terms["dram_efficiency"]
        latency_s = 3 * terms["conv_latency_us"] * MICROSECOND + transforms_s
        return Demand(latency_s, self.math_s / terms["large_winograd_efficiency"], self.math_s)


def _winograds(card: Card, unit: Unit, conv: Conv) -> tuple[Winograd, LargeWinograd]:
    height, width = conv.output
    filters = conv.in_channels * conv.out_channels
    size = unit.element_bytes

    # A block is 8 x 16 outputs of one image, or small images side by side, for 32 filters.
    patches = ceil_div(conv.batch * round_up(height, 4) * round_up(width, 4), 128)
    waves = ceil_div(patches * ceil_div(conv.out_channels, 32), card.sms)
    block_flops = 2 * 16 * 32 * 32 * round_up(conv.in_channels, 8)
    fused = Winograd(
        waves * block_flops * card.sms / unit.flops_per_s,
        waves * card.cycle_s,
        25 * filters * size * card.byte_s,
    )

    tiles = conv.batch * ceil_div(height, 4) * ceil_div(width, 4)
    flops = 2 * 36 * round_up(tiles, 64) * round_up(conv.out_channels, 64) * (conv.in_channels + 16)
    transformed = 36 * size * (tiles * (conv.in_channels + conv.out_channels) + filters / 2)
    return fused, LargeWinograd(flops / unit.flops_per_s, transformed * card.byte_s)


def _merges_groups(conv: Conv) -> bool:
    """Only square groups that tile the merged width have such a kernel."""
    width = conv.in_channels // conv.groups
    return conv.in_channels == conv.out_channels and _MERGED_GROUP_WIDTH % width == 0


def _implicit_gemm(unit: Unit, conv: Conv) -> Gemm:
    groups = conv.groups
    inputs, outputs = conv.in_channels // groups, conv.out_channels // groups
    if unit.tensor:
        merged = min(groups, _MERGED_GROUP_WIDTH // inputs) if _merges_groups(conv) else 1
        groups, inputs, outputs = ceil_div(groups, merged), inputs * merged, outputs * merged
        inputs = round_up(
            inputs, _IMAGE_CHANNELS if inputs <= _IMAGE_CHANNELS else int(16 / unit.element_bytes)
        )
    taps = prod(conv.kernel)
    if conv.transposed:
        # Each output meets only the taps that its phase of the stride selects.
        taps = prod(map(ceil_div, conv.kernel, conv.strides))
    return Gemm(conv.batch * prod(conv.output), outputs, inputs * taps, groups)


def is_depthwise(conv: Conv) -> bool:
    return conv.groups > 1 and conv.groups == conv.in_channels


def depthwise(card: Card, conv: Conv, channels_last: bool) -> Streaming:
    outputs = conv.batch * conv.out_channels * prod(conv.output)
    taps = (
        conv.batch
        * conv.out_channels
        * prod(conv.input if conv.transposed else conv.output)
        * prod(conv.kernel)
    )
    prefix = "" if channels_last else "planar_"
    return Streaming(
        (f"{prefix}depthwise_cycles", f"{prefix}depthwise_tap_cycles"),
        (outputs * card.shared_cycle_s, taps * card.shared_cycle_s),
    )


def dense_algorithms(
    card: Card, unit: Unit, conv: Conv, output_bytes: float, channels_last: bool
) -> tuple[Algorithm, ...]:
    efficiencies: tuple[str, ...] = ("tensor_conv_efficiency" if unit.tensor else "float32_conv_efficiency",)
    if conv.groups > 1:
        by_width = "merged_groups_efficiency" if _merges_groups(conv) else "grouped_efficiency"
        efficiencies += (by_width if channels_last else "planar_grouped_efficiency",)
    gemm = tiled_gemm(card, unit, _implicit_gemm(unit, conv), output_bytes, convolution=efficiencies)
    direct = ImplicitGemm(gemm, prepared=not channels_last)
    plain_3x3 = conv.kernel == (3, 3) and conv.strides == conv.dilations == (1, 1) and conv.groups == 1
    return (direct, *_winograds(card, unit, conv)) if plain_3x3 and not unit.tensor else (direct,)


class LayoutChange(NamedTuple):
    """Tensor cores want channels last, so cuDNN transposes an NCHW convolution's operands and result."""

    passes: str
    operands_s: Number
    fill: Number

    def demand(self, terms: Terms) -> Demand:
        # L2 is about four times as fast as DRAM.
        missed = 0.25 + 0.75 * overflow(self.fill / terms["l2_activation_share"])
        return Demand(
            terms["launch_us"] * MICROSECOND, 0.0, 0.0, self.operands_s * terms[self.passes] * missed
        )


def layout_change(card: Card, conv: Conv, operand_bytes: int) -> LayoutChange | None:
    """None for a 1x1 convolution of aligned planes, which is a plain batched GEMM in either layout."""
    pointwise = prod(conv.kernel) == prod(conv.strides) == conv.groups == 1
    if pointwise and (prod(conv.input) % 8 == 0 or prod(conv.input) == 1):
        return None
    passes = "pointwise_layout_passes" if pointwise else "layout_passes"
    return LayoutChange(passes, operand_bytes * card.byte_s, operand_bytes / card.l2_bytes)
