"""Convolutions and pools: on the blocked layout, or unfolded into a matrix product."""

from functools import lru_cache
from math import prod
from typing import NamedTuple

from costmodel.common.rounding import ceil_div
from costmodel.ir.work import Conv, Gemm, Routine, Trait, Work
from costmodel.timing.cpu.machine import (
    Machine,
    Usage,
    activation_bytes,
    activation_misses,
    await_weights,
    stream_weights,
    tiles,
)
from costmodel.timing.cpu.products import PANEL_COLUMNS, gemm_share, igemm, sgemm

#: A register tile is up to this many blocks of filters, by a few outputs of a row.
_FILTER_BLOCKS = 4
_TILE_OUTPUTS = {16: (6, 3, 2, 1)}
_NARROW_TILE_OUTPUTS = (3, 2, 1)
#: Two multiply-add units with a latency of four cycles need this many independent sums.
_ACCUMULATORS_THAT_FILL_THE_PIPELINE = 8
#: The pointwise kernel sums this many input channels before it stores.
_POINTWISE_CHANNELS = 128
_MOST_TAPS_COUNTED = 128
_WINOGRAD_TILES = (2, 4, 6)
#: Fetching a weight takes about as long as multiplying it by this many rows.
_ROWS_A_WEIGHT_COSTS = 8
#: A planar pool has vector loops up to this window and this stride along a row.
_WIDEST_VECTOR_POOL, _LONGEST_VECTOR_STRIDE = 32, 2


class _Axis(NamedTuple):
    """The outputs along one axis: those whose window lies inside the input, and those at the padding."""

    inner: int
    edge: int
    #: Taps that fall inside the input, summed over the edge outputs.
    edge_taps: float
    kernel: int

    @property
    def taps(self) -> float:
        return self.inner * self.kernel + self.edge_taps


@lru_cache(maxsize=1024)
def _axis(conv: Conv, axis: int) -> _Axis:
    kernel, stride, dilation = conv.kernel[axis], conv.strides[axis], conv.dilations[axis]
    outputs = conv.output[axis]
    padding = max((outputs - 1) * stride + (kernel - 1) * dilation + 1 - conv.input[axis], 0)
    before = padding // 2
    edge = min(ceil_div(before, stride) + ceil_div(padding - before, stride), outputs)
    # A long window is judged by some of its taps, evenly spread.
    sampled = range(0, kernel, ceil_div(kernel, _MOST_TAPS_COUNTED) or 1)
    lost = 0
    for tap in sampled if edge else ():
        offset = tap * dilation - before
        first, end = (
            max(ceil_div(-offset, stride), 0),
            min(ceil_div(conv.input[axis] - offset, stride), outputs),
        )
        lost += outputs - max(end - first, 0)
    return _Axis(outputs - edge, edge, max(edge * kernel - lost * kernel / (len(sampled) or 1), edge), kernel)


@lru_cache(maxsize=1024)
def _rows(conv: Conv) -> tuple[int, float]:
    """The output's rows over the batch, and the kernel rows that they meet inside the input."""
    outer = range(len(conv.output) - 1)
    return conv.batch * prod(conv.output[:-1]), conv.batch * prod(_axis(conv, axis).taps for axis in outer)


def _count_tiles(
    usage: Usage, family: str, machine: Machine, filter_blocks: int, outputs: int, depth: float
) -> None:
    """`depth` times over, one input channel and tap is added to a run of `outputs` of every filter."""
    depth *= machine.lanes
    loads, idle = _loads_and_idle_macs(filter_blocks, outputs, machine.lanes)
    usage.compute[f"{family}.mac"] += depth * filter_blocks * outputs
    usage.compute[f"{family}.operand_load"] += depth * loads
    usage.compute[f"{family}.idle_mac"] += depth * idle


@lru_cache(maxsize=1024)
def _loads_and_idle_macs(filter_blocks: int, outputs: int, lanes: int) -> tuple[int, int]:
    """Of the register tiles that cover a run of `outputs` of every filter."""
    loads = idle = 0
    for blocks, sets in tiles(filter_blocks, tuple(range(_FILTER_BLOCKS, 0, -1))):
        for width, count in tiles(outputs, _TILE_OUTPUTS.get(lanes, _NARROW_TILE_OUTPUTS)):
            loads += sets * count * (blocks + width)
            idle += sets * count * max(_ACCUMULATORS_THAT_FILL_THE_PIPELINE - blocks * width, 0)
    return loads, idle


def _direct(usage: Usage, work: Work, conv: Conv, machine: Machine) -> None:
    family = "stem" if Trait.NCHW_INPUT in work.traits else "direct"
    channels = conv.in_channels // conv.groups
    blocks = ceil_div(conv.out_channels // conv.groups, machine.lanes)
    sets = ceil_div(blocks, _FILTER_BLOCKS)
    (rows, kernel_rows), columns = _rows(conv), _axis(conv, -1)
    depth = conv.groups * channels * kernel_rows
    _count_tiles(usage, family, machine, blocks, columns.inner, depth * columns.kernel)
    _count_tiles(usage, family, machine, blocks, 1, depth * columns.edge_taps)
    passes = channels if family == "stem" else ceil_div(channels, machine.lanes)
    usage.compute[f"{family}.accumulated_element"] += passes * rows * conv.output[-1] * conv.out_channels
    usage.compute["direct.row"] += passes * rows * sets * conv.groups
    usage.share = machine.share(rows * sets * conv.groups)
    # Each block of input channels is a pass over the whole output of a set of filters.
    set_bytes = 4 * prod(conv.output) * min(blocks, _FILTER_BLOCKS) * machine.lanes
    if family == "direct":
        spilled = machine.past_l2(1.25 * set_bytes * min(sets, machine.threads))
        usage.stalls["direct.spilled_byte"] += passes * sum(work.writes) * spilled
    missed = activation_misses(machine, activation_bytes(work))
    usage.stalls["direct.l3_byte"] += (work.reads[0] * sets + sum(work.writes)) * missed
    await_weights(usage, "direct", work.weight_bytes, machine)


def _pointwise(usage: Usage, work: Work, conv: Conv, machine: Machine) -> None:
    channels = conv.in_channels // conv.groups
    blocks = ceil_div(conv.out_channels // conv.groups, machine.lanes)
    sets = ceil_div(blocks, _FILTER_BLOCKS)
    pixels = prod(conv.output)
    run = pixels if conv.input == conv.output else conv.output[-1]
    _count_tiles(usage, "pointwise", machine, blocks, run, conv.batch * conv.in_channels * pixels / run)
    passes = ceil_div(channels, _POINTWISE_CHANNELS)
    usage.compute["pointwise.accumulated_element"] += passes * conv.batch * pixels * conv.out_channels
    usage.share = machine.share(conv.batch * conv.groups * sets * conv.output[0])
    # Each set of filters reads the whole image again.
    image_bytes, written = 4 * pixels * channels, sum(work.writes)
    set_bytes = 4 * (pixels + channels) * min(blocks, _FILTER_BLOCKS) * machine.lanes
    reread = (sets - 1) * machine.past_l2((image_bytes + set_bytes) * machine.threads)
    missed = activation_misses(machine, activation_bytes(work))
    usage.stalls["pointwise.l3_input_byte"] += conv.batch * conv.groups * image_bytes * (reread + missed)
    usage.stalls["pointwise.l3_output_byte"] += written * missed
    if Trait.RESIDUAL in work.traits:
        usage.stalls["pointwise.summed_byte"] += written * missed
    if pixels == 1:
        stream_weights(usage, work.weight_bytes, machine)
    else:
        await_weights(usage, "pointwise", work.weight_bytes, machine)


def _sliding_window(usage: Usage, family: str, conv: Conv, machine: Machine) -> None:
    """A block of channels at a time, each with a window of its own: depthwise convolutions and pools."""
    blocks = ceil_div(conv.out_channels, machine.lanes)
    channels = blocks * machine.lanes
    (rows, kernel_rows), columns = _rows(conv), _axis(conv, -1)
    usage.compute[f"{family}.tap"] += channels * kernel_rows * columns.inner * columns.kernel
    usage.compute[f"{family}.edge_tap"] += channels * kernel_rows * columns.edge * columns.kernel
    usage.compute[f"{family}.element"] += channels * rows * conv.output[-1]
    usage.compute[f"{family}.row"] += blocks * rows
    usage.share = machine.share(blocks * rows)


def _unfolded(usage: Usage, work: Work, conv: Conv, machine: Machine) -> None:
    pixels, depth = prod(conv.output), conv.in_channels // conv.groups * prod(conv.kernel)
    images = conv.batch * conv.groups
    gemm = Gemm(conv.out_channels // conv.groups, pixels, depth, images)
    sgemm(usage.compute, gemm, machine, packing="gemm.packed_element")
    usage.compute["im2col.output_element"] += images * gemm.m * pixels
    if prod(conv.kernel) > 1 or conv.input != conv.output:
        term = "im2col.element" if conv.strides[-1] == 1 else "im2col.strided_element"
        usage.compute[term] += images * depth * pixels
        # The copy starts anew at each row of outputs and at each panel, and pads an element at a time.
        usage.compute["im2col.row"] += images * depth * (prod(conv.output[:-1]) + pixels // PANEL_COLUMNS)
        columns = _axis(conv, -1)
        padded = columns.edge * columns.kernel - columns.edge_taps
        usage.compute["im2col.padded_element"] += conv.in_channels * _rows(conv)[1] * padded
    usage.share = gemm_share(gemm, machine)
    _await_planes(usage, work, gemm, machine, written=sum(work.writes))


def _await_planes(usage: Usage, work: Work, gemm: Gemm, machine: Machine, written: int) -> None:
    """The image is the product's second matrix, so each panel writes a short piece of every channel's plane.

    Prefetchers do not follow that. The filters are read again for every panel, and for every image.
    """
    assert work.conv is not None
    missed = activation_misses(machine, work.reads[0] + written)
    usage.stalls["planar.l3_output_byte"] += written * missed
    passes = work.conv.batch * ceil_div(gemm.n, PANEL_COLUMNS)
    filter_bytes = 4 * gemm.m * gemm.k
    reread = work.conv.groups * filter_bytes * (passes - 1) * machine.past_l2(filter_bytes * machine.threads)
    if gemm.n == 1:
        # A matrix-vector product reads its filters straight through.
        usage.streaming["memory.l3_read_byte"] += reread
    else:
        usage.stalls["planar.reread_byte"] += reread
    await_weights(usage, "planar", work.weight_bytes, machine)


def _transposed(usage: Usage, work: Work, conv: Conv, machine: Machine) -> None:
    """A product into a buffer of patches, which one thread then adds into the output."""
    patch = conv.out_channels // conv.groups * prod(conv.kernel)
    gemm = Gemm(patch, prod(conv.input), conv.in_channels // conv.groups, conv.batch * conv.groups)
    sgemm(usage.compute, gemm, machine, packing="gemm.packed_element")
    usage.share = gemm_share(gemm._replace(batch=1), machine)
    patches = gemm.batch * gemm.m * gemm.n
    usage.serial["col2im.element" if len(conv.input) <= 2 else "scalar.element"] += patches
    usage.serial["col2im.l3_element"] += patches * machine.past_l2(4 * gemm.m * gemm.n * machine.threads)
    usage.serial["col2im.output_element"] += conv.batch * conv.out_channels * prod(conv.output)
    _await_planes(usage, work, gemm, machine, written=4 * patches)


def _winograd(usage: Usage, work: Work, conv: Conv, machine: Machine) -> None:
    """A tile of t x t outputs takes (t + 2)^2 products. Larger tiles save more, but have larger weights."""

    def product(side: int) -> Gemm:
        tile_count = conv.batch * prod(ceil_div(size, side) for size in conv.output)
        return Gemm(tile_count, conv.out_channels, conv.in_channels, (side + 2) ** 2)

    gemm = min(map(product, _WINOGRAD_TILES), key=lambda gemm: gemm.batch * (gemm.m + _ROWS_A_WEIGHT_COSTS))
    sgemm(usage.compute, gemm, machine, packing=None)
    usage.compute["winograd.element"] += gemm.batch * gemm.m * (gemm.n + gemm.k)
    usage.share = machine.share(gemm.batch)
    await_weights(usage, "gemm", work.weight_bytes * gemm.batch / prod(conv.kernel), machine)


def float_convolution(usage: Usage, work: Work, machine: Machine) -> None:
    conv = work.conv
    assert conv is not None
    if conv.transposed:
        _transposed(usage, work, conv, machine)
    elif Trait.WINOGRAD in work.traits:
        _winograd(usage, work, conv, machine)
    elif Trait.NCHWC not in work.traits:
        _unfolded(usage, work, conv, machine)
    elif Trait.DEPTHWISE in work.traits:
        _sliding_window(usage, "depthwise", conv, machine)
        size = activation_bytes(work)
        usage.stalls["depthwise.l3_byte"] += size * activation_misses(machine, size)
        stream_weights(usage, work.weight_bytes, machine)
    elif Trait.POINTWISE in work.traits:
        _pointwise(usage, work, conv, machine)
    else:
        _direct(usage, work, conv, machine)
    # Relu is applied in registers. Any other activation is a second pass over the output.
    if Trait.ACTIVATION in work.traits and Trait.RELU not in work.traits:
        term = "activation.special_element" if work.special_ops else "activation.element"
        usage.compute[term] += conv.batch * conv.out_channels * prod(conv.output)


def integer_convolution(usage: Usage, work: Work, machine: Machine) -> None:
    conv = work.conv
    assert conv is not None
    pixels, taps = conv.batch * prod(conv.output), prod(conv.kernel)
    filters, depth = conv.out_channels // conv.groups, conv.in_channels // conv.groups * taps
    usage.share = machine.share(pixels // 16)
    if Trait.CHANNELS_LAST not in work.traits:
        gemm = Gemm(filters, prod(conv.output), depth, conv.batch * conv.groups)
        igemm(usage.compute, gemm, work._replace(weight_bytes=0))
        usage.share = gemm_share(gemm._replace(batch=1), machine)
        usage.serial["int8_conv.planar_element"] += pixels * conv.in_channels * taps * (taps > 1)
    elif Trait.DEPTHWISE in work.traits:
        usage.compute["int8_conv.depthwise_mac"] += pixels * conv.out_channels * taps
        usage.compute["int8_conv.depthwise_element"] += pixels * conv.out_channels
        usage.compute["int8_conv.tap"] += pixels * taps
    else:
        usage.compute["int8_conv.mac"] += pixels * conv.groups * ceil_div(filters, 16) * 16 * depth
        usage.compute["int8_conv.input_element"] += pixels * conv.groups * depth
        usage.compute["int8_conv.element"] += pixels * conv.out_channels
        usage.compute["int8_conv.tap"] += pixels * conv.groups * taps * (taps > 1)
    await_weights(usage, "int8", work.weight_bytes, machine)


def pool(usage: Usage, work: Work, machine: Machine) -> None:
    conv = work.conv
    assert conv is not None
    planes = conv.batch * conv.out_channels
    if Trait.NCHWC in work.traits and prod(conv.output) == 1:
        usage.compute["pool.global_element"] += planes * prod(conv.input)
        usage.share = machine.share(planes // machine.lanes)
    elif Trait.NCHWC in work.traits:
        _sliding_window(usage, "pool", conv, machine)
    else:
        outputs = planes * prod(conv.output)
        taps, family = outputs * prod(conv.kernel), "planar_pool"
        if Trait.CHANNELS_LAST in work.traits:
            family, term = "int8_pool", "int8_pool.tap"
        elif work.routine:
            term = "scalar_pool.tap" if work.routine is Routine.SCALAR_POOL else f"{work.routine}.element"
        elif _has_vector_loop(conv):
            # A row of windows is first reduced down its columns, and then along the row.
            columns = planes * prod(conv.output[:-1]) * conv.input[-1] * prod(conv.kernel[:-1])
            term, taps = "planar_pool.tap", columns + outputs * conv.kernel[-1]
        else:
            term = "planar_pool.scalar_tap"
        usage.compute[term] += taps
        usage.compute[f"{family}.element"] += outputs
        usage.share = machine.share(planes)


def _has_vector_loop(conv: Conv) -> bool:
    narrow = conv.kernel[-1] <= _WIDEST_VECTOR_POOL and conv.strides[-1] <= _LONGEST_VECTOR_STRIDE
    return narrow and prod(conv.input[:-1]) > 1
