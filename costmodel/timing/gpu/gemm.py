"""Matrix products: tiles, waves of them over the SMs, and splitting along k."""

from math import inf, sqrt
from typing import NamedTuple

from costmodel.ir.work import Gemm
from costmodel.timing.gpu.card import MICROSECOND, Card, Cores, Number, element_bytes
from costmodel.timing.gpu.launch import Demand, overflow

#: By kind of kernel, the long and short sides of the tiles that run whole, and of those that may also be
#: split along k. The first is the libraries' usual one.
_TILES = {
    "tensor": (
        ((128, 128), (256, 128), (128, 64), (192, 128), (64, 64), (64, 32), (16, 16), (128, 32), (32, 16)),
        ((128, 32), (128, 128), (64, 64), (32, 16)),
    ),
    "float8": (((128, 128), (256, 128), (128, 64), (64, 64), (64, 16)), ()),
    "plain": (((128, 128), (128, 64), (64, 64), (128, 32), (32, 32)), ((128, 64), (128, 32), (32, 32))),
    "few vectors": (
        ((128, 128), (128, 64), (128, 32), (32, 32), (32, 2)),
        ((128, 64), (128, 32), (32, 32), (32, 2)),
    ),
}
#: For each tile its outputs, the operands that it loads at a step along k, and whether it may be split.
_TILE_SIZES = {
    name: [(float(long * short), float(long + short), (long, short) in split) for long, short in whole]
    for name, (whole, split) in _TILES.items()
}
#: Only so many vectors go to a matrix-vector kernel.
_MOST_VECTORS = 4
_LEAST_SPLIT_K = 256
_K_STEP = 32
_ALIGNMENT_BYTES = 16
#: A part of a split product writes its float32 sums, and they are read again.
_PARTIAL_SUM_BYTES = 8.0


class TiledGemm(NamedTuple):
    #: A key of `_TILES`, and how many of each of those tiles cover the result.
    tile_set: str
    counts: tuple[Number, ...]
    #: Terms that multiply the main loop's efficiency, and terms that add to the latency.
    efficiencies: tuple[str, ...]
    latencies: tuple[str, ...]
    k: Number
    flops: Number
    #: Of an element.
    operand_bytes: Number
    output_bytes: Number
    #: 1 or 0.
    batched: Number
    dequantised: Number
    #: From 0 to 1.
    unaligned: Number
    row_kib: Number
    #: Reading both operands again for every output, and the size of the operand that L2 would have to keep.
    reread_bytes: Number
    kept_bytes: Number

    def demand(self, card: Card) -> Demand:
        terms = card.terms
        usual_s, chip_s = self._tilings_s(card)
        if card.cores.tensor:
            chip_s = chip_s * (1.0 + terms["unaligned_penalty"] * self.unaligned)
        else:
            chip_s = chip_s + (usual_s - chip_s) * self.batched * card.least(terms["batched_wide_tile"], 1.0)
            long_rows = overflow(self.row_kib / terms["long_row_kib"])
            chip_s = chip_s * (1.0 + terms["long_row_penalty"] * long_rows)
            chip_s = chip_s * terms["batched_slowness"] ** self.batched
        missed_s = self.reread_bytes * overflow(self.kept_bytes / card.l2_bytes) * card.byte_s
        latency_us = terms["gemm_latency_us"]
        for name in self.latencies:
            latency_us = latency_us + terms[name]
        reread_s = missed_s / card.sms**0.5 / card.reuse
        return latency_us * MICROSECOND, chip_s, self.flops / card.flops_per_s, reread_s

    def _tilings_s(self, card: Card) -> tuple[Number, Number]:
        """The busiest SM's time with the usual tile, and with the fastest."""
        terms, sms, least, most, is_scalar = card.terms, card.sms, card.least, card.most, card.is_scalar
        k, most_parts = self.k, self.k / _LEAST_SPLIT_K
        efficiency = card.efficiency / (1.0 + terms["dequantise_penalty"] * self.dequantised)
        for name in self.efficiencies:
            efficiency = efficiency * terms[name]
        # One SM's time for a multiply-add, to load an operand, and for a step that nothing hides.
        mac_s, operand_s = 2.0 * sms / card.flops_per_s / efficiency, self.operand_bytes * card.feed_byte_s
        order, tail_wave = terms["loop_overlap"], terms["tail_wave"]
        step_power, root = (card.cycle_s / _K_STEP * terms["step_cycles"]) ** order, 1.0 / order
        start_s, split_s = card.cycle_s * terms["tile_cycles"], terms["split_k_us"] * MICROSECOND
        output_s, partial_s = self.output_bytes * card.store_byte_s, _PARTIAL_SUM_BYTES * card.store_byte_s

        def tiling_s(blocks: Number, waves: Number, depth: Number, storing_s: Number) -> Number:
            loop_s = depth * ((waves * math_s) ** order + (waves * feed_s) ** order + step_power) ** root
            # The time that SMs idle in the last wave, over the rest.
            idle = -(-blocks // sms) / waves - 1.0
            return (loop_s + waves * (storing_s + start_s)) * (1.0 + tail_wave * idle)

        usual_s, fastest_s, sizes = None, inf, _TILE_SIZES[self.tile_set]
        for tiles, (outputs, operands, may_split) in zip(self.counts, sizes, strict=True):
            math_s, feed_s, storing_s = outputs * mac_s, operands * operand_s, outputs * output_s
            waves = most(tiles / sms, 1.0)
            if not is_scalar or waves * (most(math_s, feed_s) * k + storing_s) < fastest_s:
                fastest_s = least(tiling_s(tiles, waves, k, storing_s), fastest_s)
            usual_s = fastest_s if usual_s is None else usual_s
            # Splitting helps only to fill idle SMs. With one part it is the same tiling at a higher cost.
            if may_split and (
                not is_scalar or (2.0 * tiles <= sms and most_parts > 1.0 and split_s < fastest_s)
            ):
                parts = most(least(sms // tiles, most_parts), 1.0)
                parted_s = tiling_s(tiles * parts, waves, k / parts, outputs * partial_s)
                fastest_s = least(parted_s + split_s, fastest_s)
        return usual_s, fastest_s


class ShapelessGemm(NamedTuple):
    """Arithmetic that the user stated: a main loop that fills every SM, as nothing tells of its tiles."""

    flops: Number

    def demand(self, card: Card) -> Demand:
        math_s = self.flops / card.flops_per_s
        return 0.0, math_s / card.efficiency, math_s, 0.0


def _unaligned(length: int, size: float) -> float:
    """0 where rows can be loaded 16 bytes at a time, up to 1 where they come element by element."""
    whole = _ALIGNMENT_BYTES / size
    return sqrt(max(0.0, (whole / (length & -length) - 1) / (whole - 1)))


def _tile_set(cores: Cores, gemm: Gemm, plain: bool) -> str:
    """The scaled products of float8 inference have few kernels. Its convolutions have those of any type."""
    if cores.dtype == "float8" and plain:
        return "float8"
    return "tensor" if cores.tensor else "few vectors" if min(gemm.m, gemm.n) <= _MOST_VECTORS else "plain"


def tiled_gemm(
    cores: Cores,
    gemm: Gemm,
    output_bytes: float,
    weight_element_bytes: float | None = None,
    convolution: tuple[str, ...] = (),
    latencies: tuple[str, ...] = (),
) -> TiledGemm:
    """`output_bytes` is an element's. A `convolution` names its efficiencies, and has padded its rows."""
    m, n, k, batch, _ = gemm
    size, plain = element_bytes(cores.dtype), not convolution
    tile_set = _tile_set(cores, gemm, plain)
    weight_size = min(size, weight_element_bytes or size)
    counts = [
        float(batch * min((-m // long) * (-n // short), (-m // short) * (-n // long)))
        for long, short in _TILES[tile_set][0]
    ]
    return TiledGemm(
        tile_set,
        tuple(counts),
        (*convolution, "eight_bit_efficiency") if size <= 1 else convolution,
        (*latencies, "eight_bit_latency_us") if size <= 1 else latencies,
        float(k),
        2.0 * m * n * k * batch,
        (size * m + weight_size * n) / (m + n),
        output_bytes,
        float(plain and batch > 1 and min(m, n) > 16),
        float(weight_size < size),
        max(_unaligned(k, size), _unaligned(n, size) / 2) if plain and cores.tensor and m > 1 else 0.0,
        k * size / 1024 if plain else 0.0,
        m * n * k * batch * size if plain else 0.0,
        min(m, n) * k * size,
    )
