"""Matrix products: tiles, waves of them over the SMs, and splitting along k."""

from math import inf, sqrt
from typing import NamedTuple

from costmodel.hardware.gpu_facts import gpu_facts
from costmodel.ir.work import Gemm
from costmodel.timing.gpu.card import MICROSECOND, Card, Cores, Number, element_bytes
from costmodel.timing.gpu.launch import Demand, overflow

_FACTS = gpu_facts().products
#: For each tile its outputs, the operands that it loads at a step along k, and whether it may be split.
_TILE_SIZES = {
    name: [
        (float(long * short), float(long + short), (long, short) in tiles.split)
        for long, short in tiles.whole
    ]
    for name, tiles in _FACTS.tiles.items()
}
#: A part of a split product writes its float32 sums, and they are read again.
_PARTIAL_SUM_BYTES = 8.0


class TiledGemm(NamedTuple):
    #: A key of `_TILE_SIZES`, and how many of each of those tiles cover the result.
    tile_set: str
    counts: tuple[Number, ...]
    #: Terms that multiply the main loop's efficiency.
    efficiencies: tuple[str, ...]
    k: Number
    flops: Number
    #: Of an element.
    operand_bytes: Number
    output_bytes: Number
    #: 1 or 0.
    dequantised: Number
    #: From 0 to 1.
    unaligned: Number
    #: Reading both operands again for every output, and the size of the operand that L2 would have to keep.
    reread_bytes: Number
    kept_bytes: Number
    #: Of both operands. Each runs along k, so long ones lie on pages of their own.
    rows: Number
    #: Small kernels that run before this one.
    preludes: Number

    def demand(self, card: Card) -> Demand:
        terms = card.terms
        penalty = terms["unaligned_penalty" if card.cores.tensor else "plain_unaligned_penalty"]
        chip_s = self._fastest_s(card) * (1.0 + penalty * self.unaligned)
        if not card.cores.tensor:
            rows_in_flight = card.least(self.rows, _FACTS.wave_rows * card.sms**0.5)
            spanned_mib = rows_in_flight * self.k * self.operand_bytes / 2**20
            chip_s = chip_s * (1.0 + overflow(spanned_mib / terms["tlb_reach_mib"]))
        missed_s = self.reread_bytes * overflow(self.kept_bytes / card.l2_bytes) * card.byte_s
        reread_s = missed_s * self.operand_bytes / (card.sms**0.5 * terms["reuse_bytes"])
        latency_s = terms["gemm_latency_us"] * MICROSECOND + self.preludes * card.launch_s
        return latency_s, chip_s, self.flops / card.flops_per_s, reread_s

    def _fastest_s(self, card: Card) -> Number:
        """The busiest SM's time with the best tile."""
        terms, sms, least, most, is_scalar = card.terms, card.sms, card.least, card.most, card.is_scalar
        k, most_parts = self.k, self.k / _FACTS.least_split_k
        efficiency = card.efficiency / (1.0 + _FACTS.dequantise_share * self.dequantised)
        for name in self.efficiencies:
            efficiency = efficiency * terms[name]
        # One SM's time for a multiply-add, to load an operand, and for a step that nothing hides.
        mac_s, operand_s = 2.0 * sms / card.flops_per_s / efficiency, self.operand_bytes * card.feed_byte_s
        step_power = (
            card.cycle_s
            / _FACTS.k_step
            * (element_bytes(card.cores.dtype) / 2 if card.cores.tensor else 1)
            * terms["step_cycles"]
        ) ** 4
        split_s = terms["split_k_us"] * MICROSECOND
        output_s, partial_s = self.output_bytes * card.store_byte_s, _PARTIAL_SUM_BYTES * card.store_byte_s

        fastest_s, sizes = inf, _TILE_SIZES[self.tile_set]
        for tiles, (outputs, operands, may_split) in zip(self.counts, sizes, strict=True):
            # Arithmetic, loads and latency join as `slower` joins two times.
            busy_power = (outputs * mac_s) ** 4 + (operands * operand_s) ** 4
            waves = -(-tiles // sms)
            loop_s = k * (waves**4 * busy_power + step_power) ** 0.25
            fastest_s = least(loop_s + waves * outputs * output_s, fastest_s)
            # Splitting helps only to fill idle SMs. With one part it is the same tiling at a higher cost.
            if may_split and (not is_scalar or (2.0 * tiles <= sms and most_parts > 1.0)):
                parts = most(least(sms // tiles, most_parts), 1.0)
                fastest_s = least(loop_s / parts + waves * outputs * partial_s + split_s, fastest_s)
        return fastest_s


class ShapelessGemm(NamedTuple):
    """Arithmetic that the user stated: a main loop that fills every SM, as nothing tells of its tiles."""

    flops: Number

    def demand(self, card: Card) -> Demand:
        math_s = self.flops / card.flops_per_s
        return 0.0, math_s / card.efficiency, math_s, 0.0


def unalignment(length: int, size: float) -> float:
    """0 where rows can be loaded 16 bytes at a time, up to 1 where they come element by element."""
    whole = _FACTS.alignment_bytes / size
    return sqrt(max(0.0, (whole / (length & -length) - 1) / (whole - 1)))


def _tile_set(cores: Cores, gemm: Gemm, has_bias: bool) -> str:
    """Which of the library's kernels can run a matrix product."""
    if cores.tensor:
        return "float8" if cores.dtype == "float8" else "tensor"
    (major, minor), vectors = cores.capability, min(gemm.m, gemm.n)
    if gemm.batch > 1 and vectors > 1 and f"batched-{major}" in _TILE_SIZES:
        return f"batched-{major}"
    if vectors <= _FACTS.most_vectors:
        return "few-vectors"
    return biased if has_bias and (biased := f"biased-{major}{minor}") in _TILE_SIZES else "plain"


def _counts(gemm: Gemm, tile_set: str) -> tuple[float, ...]:
    tiles, counts = _FACTS.tiles[tile_set], []
    for long, short in tiles.whole:
        count = (-gemm.m // short) * (-gemm.n // long)
        counts.append(min(count, (-gemm.m // long) * (-gemm.n // short)) if tiles.turn else count)
    return tuple([float(gemm.batch * count) for count in counts])


def tiled_gemm(
    cores: Cores, gemm: Gemm, output_bytes: float, weight_element_bytes: float | None, has_bias: bool
) -> TiledGemm:
    """`output_bytes` is an element's."""
    m, n, k, batch, _ = gemm
    size, tile_set = element_bytes(cores.dtype), _tile_set(cores, gemm, has_bias)
    weight_size = min(size, weight_element_bytes or size)
    # Plain cores widen the weights on their way to shared memory, and tensor-core kernels in registers.
    fed_size = weight_size if cores.tensor or tile_set == "few-vectors" else size
    return TiledGemm(
        tile_set,
        _counts(gemm, tile_set),
        efficiencies=(),
        k=float(k),
        flops=2.0 * m * n * k * batch,
        operand_bytes=(size * m + fed_size * n) / (m + n),
        output_bytes=output_bytes,
        dequantised=float(weight_size < size),
        unaligned=max(unalignment(k, size), unalignment(n, size) / 2)
        if (cores.tensor or has_bias) and m > 1
        else 0.0,
        reread_bytes=m * n * k * batch * size,
        kept_bytes=min(m, n) * k * size,
        rows=float(m + n),
        # A float8 product first gathers its scales.
        preludes=float(tile_set == "float8"),
    )


def implicit_gemm(
    cores: Cores, gemm: Gemm, output_bytes: float, efficiencies: tuple[str, ...], preludes: int
) -> TiledGemm:
    """A convolution's product. It has padded its rows, and its operands are far smaller than the matrices."""
    tile_set = "convolution" if cores.tensor else "plain-convolution"
    return TiledGemm(
        tile_set,
        _counts(gemm, tile_set),
        efficiencies,
        k=float(gemm.k),
        flops=2.0 * gemm.macs,
        operand_bytes=element_bytes(cores.dtype),
        output_bytes=output_bytes,
        dequantised=0.0,
        unaligned=0.0,
        reread_bytes=0.0,
        kept_bytes=0.0,
        rows=0.0,
        preludes=float(preludes),
    )
