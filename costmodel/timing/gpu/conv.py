"""Convolutions: implicit GEMM, Winograd and depthwise kernels, and the layout changes around them."""

from math import prod
from typing import NamedTuple

from costmodel.common.rounding import ceil_div, round_up
from costmodel.hardware.gpu_facts import gpu_facts
from costmodel.ir.work import Conv, Gemm, Trait, Work
from costmodel.timing.gpu.card import Card, Cores, Number, element_bytes
from costmodel.timing.gpu.gemm import implicit_gemm, unalignment
from costmodel.timing.gpu.launch import Algorithm, Demand, Launch
from costmodel.timing.gpu.streaming import Streaming

_FACTS = gpu_facts().convolutions


class Winograd(NamedTuple):
    """F(2x2, 3x3) in one kernel, after one that transforms the filters."""

    blocks: Number
    block_flops: Number
    filter_bytes: Number
    #: 1 or 0: a kernel first transforms the filters.
    transforms: Number

    def demand(self, card: Card) -> Demand:
        terms, waves = card.terms, ceil_div(self.blocks, card.sms)
        math_s = waves * self.block_flops * card.sms / card.flops_per_s
        chip_s = math_s / terms["winograd_efficiency"] + waves * card.cycle_s * terms["winograd_tile_cycles"]
        filter_s = self.filter_bytes * card.byte_s / terms["dram_efficiency"]
        return card.launch_s * self.transforms + filter_s, chip_s, math_s, 0.0


class LargeWinograd(NamedTuple):
    """F(4x4, 3x3): three transforms through memory, around 36 matrix products."""

    flops: Number
    transformed_bytes: Number

    def demand(self, card: Card) -> Demand:
        terms, math_s = card.terms, self.flops / card.flops_per_s
        pass_s = self.transformed_bytes * card.byte_s / terms["dram_efficiency"]
        latency_s = 3 * card.launch_s + pass_s * terms["large_winograd_passes"]
        return latency_s, math_s / terms["winograd_efficiency"], math_s, 0.0


def is_depthwise(conv: Conv) -> bool:
    return conv.groups > 1 and conv.groups == conv.in_channels


def depthwise(conv: Conv, traits: frozenset[Trait], size: float) -> Streaming:
    """cuDNN's tuned kernels want channels last, aligned, and a small filter. Others take a general loop."""
    is_aligned = Trait.PREPACKED in traits or not unalignment(conv.in_channels, size)
    channels_last, planes = Trait.CHANNELS_LAST in traits, conv.batch * conv.out_channels
    taps = planes * prod(conv.input if conv.transposed else conv.output) * prod(conv.kernel)
    if (
        channels_last
        and len(conv.kernel) > 1
        and max(conv.kernel) > _FACTS.widest_depthwise
        and Trait.PREPACKED not in traits
    ):
        return Streaming((("wide_depthwise_tap_cycles", taps),))
    prefix, outputs = "" if channels_last and is_aligned else "planar_", planes * prod(conv.output)
    return Streaming(((f"{prefix}depthwise_cycles", outputs), (f"{prefix}depthwise_tap_cycles", taps)))


def dense_algorithms(
    cores: Cores, conv: Conv, output_bytes: float, traits: frozenset[Trait]
) -> tuple[Algorithm, ...]:
    """An engine has packed the filters ahead: padded, transformed and with their indices."""
    channels_last, is_packed = Trait.CHANNELS_LAST in traits, Trait.PREPACKED in traits
    efficiencies: tuple[str, ...] = () if cores.tensor else ("float32_conv_efficiency",)
    is_narrow = conv.groups > 1 and conv.in_channels // conv.groups < _FACTS.merged_group_width
    if channels_last and is_narrow and not (_merges_groups(conv) or is_packed):
        efficiencies += ("grouped_efficiency",)
    # The library prepares indices in a kernel of its own, unless the layout suits it or there is one tap.
    preludes = int(not (channels_last or is_packed) and prod(conv.kernel) > 1)
    direct = implicit_gemm(cores, _as_product(cores, conv), output_bytes, efficiencies, preludes)
    if cores.tensor:
        return (direct if is_packed else direct._replace(unaligned=_unaligned(cores, conv, channels_last)),)
    plain_3x3 = conv.kernel == (3, 3) and conv.strides == conv.dilations == (1, 1) and conv.groups == 1
    return (direct, *_winograds(cores, conv, is_packed)) if plain_3x3 else (direct,)


def layout_changes(conv: Conv, work: Work) -> list[Launch]:
    """Tensor cores want channels last, so cuDNN transposes a planar image, the filters and the result.

    A 1x1 convolution needs none: it is a batch of plain products in either layout.
    """
    if prod(conv.kernel) == prod(conv.strides) == conv.groups == 1:
        return []
    return [Launch((Streaming(()),), 2.0 * size) for size in (*work.reads[:2], *work.writes[:1])]


def _unaligned(cores: Cores, conv: Conv, channels_last: bool) -> float:
    """The rows of a planar 1x1 convolution are its planes. Those of any other are its channels."""
    size, inputs = element_bytes(cores.dtype), conv.in_channels // conv.groups
    if not channels_last and prod(conv.kernel) == prod(conv.strides) == conv.groups == 1:
        return unalignment(prod(conv.input), size) if prod(conv.input) > 1 else 0.0
    if inputs <= _FACTS.image_channels or _merges_groups(conv):
        return 0.0
    return max(unalignment(inputs, size), unalignment(conv.out_channels // conv.groups, size))


def _merges_groups(conv: Conv) -> bool:
    """Only square groups that tile the merged width have such a kernel."""
    width = conv.in_channels // conv.groups
    return conv.in_channels == conv.out_channels and _FACTS.merged_group_width % width == 0


def _as_product(cores: Cores, conv: Conv) -> Gemm:
    groups = conv.groups
    inputs, outputs = conv.in_channels // groups, conv.out_channels // groups
    if cores.tensor:
        merged = min(groups, _FACTS.merged_group_width // inputs) if _merges_groups(conv) else 1
        groups, inputs, outputs = ceil_div(groups, merged), inputs * merged, outputs * merged
        inputs = round_up(
            inputs,
            _FACTS.image_channels
            if inputs <= _FACTS.image_channels
            else _FACTS.channel_blocks[min(int(8 * element_bytes(cores.dtype)), 32)],
        )
    taps = prod(conv.kernel)
    if conv.transposed:
        # Each output meets only the taps that its phase of the stride selects.
        taps = prod(map(ceil_div, conv.kernel, conv.strides))
    return Gemm(conv.batch * prod(conv.output), outputs, inputs * taps, groups)


def _winograds(cores: Cores, conv: Conv, is_packed: bool) -> tuple[Winograd, LargeWinograd]:
    height, width = conv.output
    filters, size = conv.in_channels * conv.out_channels, element_bytes(cores.dtype)

    # A block is 8 x 16 outputs of one image, or small images side by side, for 32 filters.
    patches = ceil_div(conv.batch * round_up(height, 4) * round_up(width, 4), 128)
    block_flops = 2.0 * 16 * 32 * 32 * round_up(conv.in_channels, 8)
    # A transformed filter has 16 values for 9. Unless it was packed, it is written and then read.
    filter_bytes = (16 - 9 if is_packed else 25) * filters * size
    fused = Winograd(
        float(patches * ceil_div(conv.out_channels, 32)), block_flops, filter_bytes, float(not is_packed)
    )

    tiles = conv.batch * ceil_div(height, 4) * ceil_div(width, 4)
    flops = 2.0 * 36 * round_up(tiles, 64) * round_up(conv.out_channels, 64) * (conv.in_channels + 16)
    transformed_bytes = 36 * size * (tiles * (conv.in_channels + conv.out_channels) + filters / 2)
    return fused, LargeWinograd(flops, transformed_bytes)
