"""Matrix products: tiles, waves of them over the SMs, and splitting along k."""

from math import sqrt
from typing import NamedTuple

from costmodel.ir.work import Gemm
from costmodel.timing.gpu.card import Card, Unit
from costmodel.timing.gpu.launch import MICROSECOND, Demand, Number, Terms, least, overflow

#: The long side, the short side, and whether k may be split. The first is the libraries' usual one.
_TENSOR_TILES = (
    (128, 128, False),
    (256, 128, False),
    (128, 64, False),
    (192, 128, False),
    (64, 64, False),
    (64, 32, False),
    (16, 16, False),
    (128, 32, True),
    (128, 128, True),
    (64, 64, True),
    (32, 16, True),
)
_FLOAT8_TILES = ((128, 128, False), (256, 128, False), (128, 64, False), (64, 64, False), (64, 16, False))
_PLAIN_TILES = (
    (128, 128, False),
    (128, 64, False),
    (128, 64, True),
    (128, 32, True),
    (32, 32, True),
    (64, 64, False),
)
#: Only a few vectors go to a matrix-vector kernel.
_VECTOR_TILE, _MOST_VECTORS = (32, 2, True), 4
_LEAST_SPLIT_K = 256
_K_STEP = 32
_ALIGNMENT_BYTES = 16


def ceil_div(numerator: int, denominator: int) -> int:
    return -(-numerator // denominator)


def round_up(size: int, multiple: int) -> int:
    return ceil_div(size, multiple) * multiple


class Tiling(NamedTuple):
    """One choice of tile, as the busiest SM sees it. Times are at the peak, or at one byte a cycle."""

    math_s: Number
    feed_s: Number
    store_s: Number
    #: One cycle for each tile, and for each step along k that nothing hides.
    start_s: Number
    step_s: Number
    #: The time that SMs idle in the last wave, over the rest.
    tail: Number
    #: 1 where k is split.
    split: Number


def _tiling(
    card: Card, unit: Unit, gemm: Gemm, tile: tuple[int, int, bool], sizes: tuple[float, float]
) -> Tiling:
    long_side, short_side, may_split = tile
    operand_bytes, output_bytes = sizes
    m, n, k, batch, _ = gemm
    tiles = batch * min(-(-m // long_side) * -(-n // short_side), -(-m // short_side) * -(-n // long_side))
    parts = max(1, min(card.sms // tiles, k // _LEAST_SPLIT_K)) if may_split else 1
    blocks = tiles * parts
    waves = max(blocks / card.sms, 1.0)
    depth = k / parts
    area, busy_cycle_s = long_side * short_side, waves * card.cycle_s
    return Tiling(
        waves * 2 * area * depth * card.sms / unit.flops_per_s,
        (long_side + short_side) * depth * operand_bytes * busy_cycle_s,
        area * (output_bytes if parts == 1 else 8) * busy_cycle_s,
        busy_cycle_s,
        depth / _K_STEP * card.cycle_s,
        -(-blocks // card.sms) / waves - 1,
        float(parts > 1),
    )


class TiledGemm(NamedTuple):
    tensor: bool
    #: Terms that multiply the main loop's efficiency.
    efficiencies: tuple[str, ...]
    tilings: tuple[Tiling, ...]
    #: 1 or 0.
    batched: Number
    dequantised: Number
    #: From 0 to 1.
    unaligned: Number
    row_kib: Number
    #: Reading both operands again for every output, as far as they miss L2.
    reread_s: Number
    useful_s: Number
    fabric: Number
    width: Number

    def demand(self, terms: Terms) -> Demand:
        cores = "tensor" if self.tensor else "float32"
        efficiency = terms[f"{cores}_efficiency"] / (1 + terms["dequantise_penalty"] * self.dequantised)
        for name in self.efficiencies:
            efficiency = efficiency * terms[name]
        links = self.fabric ** terms["fabric_exponent"] * self.width ** terms["feed_width_exponent"]
        feed = terms[f"{cores}_feed_bytes_per_cycle"] * links
        store = terms[f"{cores}_store_bytes_per_cycle"] * links
        start, step, tail = terms["tile_cycles"], terms["step_cycles"], terms["tail_wave"]
        split_s = terms["split_k_us"] * MICROSECOND
        times = []
        order = terms["loop_overlap"]
        for tiling in self.tilings:
            math_s, feed_s, step_s = tiling.math_s / efficiency, tiling.feed_s / feed, tiling.step_s * step
            loop_s = (math_s**order + feed_s**order + step_s**order) ** (1 / order)
            tile_s = loop_s + tiling.store_s / store + tiling.start_s * start
            times.append(tile_s * (1 + tail * tiling.tail) + split_s * tiling.split)
        chip_s = times[0]
        for time_s in times[1:]:
            chip_s = least(chip_s, time_s)
        if self.tensor:
            chip_s = chip_s * (1 + terms["unaligned_penalty"] * self.unaligned)
        else:
            chip_s = chip_s + (times[0] - chip_s) * self.batched * least(terms["batched_wide_tile"], 1.0)
            long_rows = overflow(self.row_kib / terms["long_row_kib"])
            chip_s = chip_s * (1 + terms["long_row_penalty"] * long_rows)
            chip_s = chip_s * terms["batched_slowness"] ** self.batched
        reread_s = self.reread_s / terms[f"{cores}_reuse"]
        latency_us = terms["gemm_latency_us"] + terms["eight_bit_latency_us"] * (
            "eight_bit_efficiency" in self.efficiencies
        )
        return Demand(latency_us * MICROSECOND, chip_s, self.useful_s, reread_s)


class ShapelessGemm(NamedTuple):
    """Arithmetic that the user stated: a main loop that fills every SM, as nothing tells of its tiles."""

    tensor: bool
    math_s: Number

    def demand(self, terms: Terms) -> Demand:
        efficiency = terms["tensor_efficiency" if self.tensor else "float32_efficiency"]
        return Demand(0.0, self.math_s / efficiency, self.math_s)


def _unaligned(length: int, element_bytes: float) -> float:
    """0 where rows can be loaded 16 bytes at a time, up to 1 where they come element by element."""
    whole = _ALIGNMENT_BYTES / element_bytes
    return sqrt(max(0.0, (whole / (length & -length) - 1) / (whole - 1)))


def tiled_gemm(
    card: Card,
    unit: Unit,
    gemm: Gemm,
    output_bytes: float,
    weight_element_bytes: float | None = None,
    convolution: tuple[str, ...] | None = None,
) -> TiledGemm:
    """`output_bytes` is an element's. A `convolution` names its efficiencies, and has padded its rows."""
    m, n, k, batch, _ = gemm
    size = unit.element_bytes
    weight_size = min(size, weight_element_bytes or size)
    efficiencies = (convolution or ()) + (("eight_bit_efficiency",) if size <= 1 else ())
    sizes = ((size * m + weight_size * n) / (m + n), output_bytes)
    tiles: tuple[tuple[int, int, bool], ...]
    tiles = _FLOAT8_TILES if unit.dtype == "float8" else _TENSOR_TILES if unit.tensor else _PLAIN_TILES
    if not unit.tensor and min(m, n) <= _MOST_VECTORS:
        tiles = (*tiles[:-1], _VECTOR_TILE)
    macs = m * n * k * batch
    plain = convolution is None
    return TiledGemm(
        unit.tensor,
        efficiencies,
        tuple([_tiling(card, unit, gemm, tile, sizes) for tile in tiles]),
        float(plain and batch > 1 and min(m, n) > 16),
        float(weight_size < size),
        max(_unaligned(k, size), _unaligned(n, size) / 2) if plain and unit.tensor and m > 1 else 0.0,
        k * size / 1024 if plain else 0.0,
        macs * size * card.byte_s / card.sms**0.5 * overflow(min(m, n) * k * size / card.l2_bytes)
        if plain
        else 0.0,
        2 * macs / unit.flops_per_s,
        card.fabric,
        max(unit.width, 1.0),
    )
