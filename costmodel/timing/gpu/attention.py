"""Fused attention: blocks of queries that each stream over the keys and values they can see."""

from typing import NamedTuple

from costmodel.ir.work import Attention
from costmodel.timing.gpu.card import Card, Unit
from costmodel.timing.gpu.gemm import ceil_div, round_up
from costmodel.timing.gpu.launch import MICROSECOND, Algorithm, Demand, Number, Terms, slower

_QUERY_BLOCK = 128
_LEAST_QUERY_BLOCK = 16
_KEY_BLOCK = 64
_HEAD_MULTIPLE = 32
_LEAST_SPLIT_KEYS = 128


class FlashAttention(NamedTuple):
    """As the busiest SM sees it. Times are at the peak, or at one cycle an item."""

    tensor: bool
    math_s: Number
    scores_s: Number
    kv_s: Number
    blocks_s: Number
    #: 1 or 0: the keys are split over SMs; a KV cache is in use.
    split: Number
    cached: Number
    #: One pass over the new keys and values, at the datasheet's bandwidth.
    new_kv_s: Number
    useful_s: Number
    fabric: Number

    def demand(self, terms: Terms) -> Demand:
        efficiency = terms["tensor_efficiency" if self.tensor else "float32_efficiency"]
        math_s = (
            self.math_s / (efficiency * terms["attention_efficiency"]) + self.scores_s * terms["score_cycles"]
        )
        chip_s = slower(
            math_s, self.kv_s / (terms["kv_bytes_per_cycle"] * self.fabric ** terms["fabric_exponent"])
        )
        latency_us = (
            terms["attention_latency_us"]
            + terms["kv_split_us"] * self.split
            + terms["kv_cache_latency_us"] * self.cached
        )
        return Demand(
            latency_us * MICROSECOND + self.new_kv_s * terms["kv_cache_passes"],
            chip_s + self.blocks_s * terms["attention_block_cycles"],
            self.useful_s,
        )


def _flash(card: Card, unit: Unit, shape: Attention, split: bool) -> FlashAttention:
    batch, heads, kv_heads, q_len, kv_len, head_size, value_size, causal = shape
    decoding = q_len < _LEAST_QUERY_BLOCK
    # In decoding, the heads that share keys are rows of one block.
    rows, groups = (q_len * ceil_div(heads, kv_heads), kv_heads) if decoding else (q_len, heads)
    block_rows = min(_QUERY_BLOCK, round_up(rows, _LEAST_QUERY_BLOCK if decoding else _KEY_BLOCK))
    blocks = batch * groups * ceil_div(rows, block_rows)
    parts = max(1, min(card.sms // blocks, kv_len // _LEAST_SPLIT_KEYS)) if split else 1
    longest = round_up(ceil_div(kv_len, parts), _KEY_BLOCK)
    mean = longest - max(0, min(q_len, kv_len) - block_rows) / 2 / parts if causal else longest
    waves = blocks * parts / card.sms
    # Uneven blocks fill each other's gaps; even ones run in whole waves.
    keys = max(waves * mean + (longest - mean) / 2, longest) if mean < longest else -(-waves // 1) * longest
    width = round_up(head_size, _HEAD_MULTIPLE) + round_up(value_size, _HEAD_MULTIPLE)
    row_bytes = (head_size + value_size) * unit.element_bytes
    cached = causal or q_len == 1
    return FlashAttention(
        unit.tensor,
        2 * keys * block_rows * width * card.sms / unit.flops_per_s,
        keys * block_rows * card.cycle_s,
        keys * row_bytes * card.cycle_s,
        max(waves, 1.0) * card.cycle_s * (block_rows / _QUERY_BLOCK * width / 256) ** 0.5,
        float(parts > 1),
        float(cached),
        cached * batch * kv_heads * q_len * row_bytes * card.byte_s,
        2 * blocks * parts * mean * block_rows * (head_size + value_size) / unit.flops_per_s,
        card.fabric,
    )


def attention_algorithms(card: Card, unit: Unit, shape: Attention) -> tuple[Algorithm, ...]:
    whole = _flash(card, unit, shape, split=False)
    return (whole, _flash(card, unit, shape, split=True)) if shape.q_len < _LEAST_QUERY_BLOCK else (whole,)
