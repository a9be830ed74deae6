"""Fused attention: blocks of queries that each stream over the keys and values they can see."""

from typing import NamedTuple

from costmodel.ir.work import Attention
from costmodel.timing.gpu.card import MICROSECOND, Card, Cores, Number, element_bytes
from costmodel.timing.gpu.launch import Algorithm, Demand, slower
from costmodel.timing.rounding import ceil_div, round_up

_QUERY_BLOCK = 128
_LEAST_QUERY_BLOCK = 16
_KEY_BLOCK = 64
_HEAD_MULTIPLE = 32
_LEAST_SPLIT_KEYS = 128


class BlockedAttention(NamedTuple):
    blocks: Number
    #: The queries in a block.
    rows: Number
    keys: Number
    #: The keys that an average block skips because they come after its queries.
    skipped: Number
    #: Into how many parts the keys may be split, to fill idle SMs.
    most_parts: Number
    #: A key and its value: their elements, the same padded for the cores, and their bytes.
    width: Number
    padded_width: Number
    key_bytes: Number
    #: 1 or 0: a KV cache is in use; and the bytes that are added to it.
    cached: Number
    new_bytes: Number

    def demand(self, card: Card) -> Demand:
        terms, rows, most = card.terms, self.rows, card.most
        parts = most(card.least(card.sms // self.blocks, self.most_parts), 1.0)
        longest = round_up(ceil_div(self.keys, parts), _KEY_BLOCK)
        mean, waves = longest - self.skipped / parts, self.blocks * parts / card.sms
        # The keys that the busiest SM meets. Uneven blocks fill each other's gaps; even ones run in waves.
        uneven, even = most(waves * mean + (longest - mean) / 2, longest), ceil_div(waves, 1.0) * longest
        keys = even + (self.skipped > 0) * (uneven - even)

        peak_s = 2 * keys * rows * self.padded_width * card.sms / card.flops_per_s
        math_s = peak_s / (card.efficiency * terms["attention_efficiency"])
        softmax_s = keys * rows * card.cycle_s * terms["score_cycles"]
        loading_s = keys * self.key_bytes * card.cycle_s / (terms["kv_bytes_per_cycle"] * card.fabric)
        starts = most(waves, 1.0) * (rows / _QUERY_BLOCK * self.padded_width / 256) ** 0.5
        latency_us = (
            terms["attention_latency_us"]
            + terms["kv_split_us"] * (parts > 1)
            + terms["kv_cache_latency_us"] * self.cached
        )
        return (
            latency_us * MICROSECOND + self.new_bytes * card.byte_s * terms["kv_cache_passes"],
            slower(math_s + softmax_s, loading_s) + starts * card.cycle_s * terms["attention_block_cycles"],
            2 * self.blocks * parts * mean * rows * self.width / card.flops_per_s,
            0.0,
        )


def attention_algorithms(cores: Cores, shape: Attention) -> tuple[Algorithm, ...]:
    batch, heads, kv_heads, q_len, kv_len, head_size, value_size, causal = shape
    decoding = q_len < _LEAST_QUERY_BLOCK
    # In decoding, the heads that share keys are rows of one block.
    queries, groups = (q_len * ceil_div(heads, kv_heads), kv_heads) if decoding else (q_len, heads)
    rows = min(_QUERY_BLOCK, round_up(queries, _LEAST_QUERY_BLOCK if decoding else _KEY_BLOCK))
    key_bytes = (head_size + value_size) * element_bytes(cores.dtype)
    cached = causal or q_len == 1
    whole = BlockedAttention(
        float(batch * groups * ceil_div(queries, rows)),
        float(rows),
        float(kv_len),
        max(0, min(q_len, kv_len) - rows) / 2 if causal else 0.0,
        1.0,
        float(head_size + value_size),
        float(round_up(head_size, _HEAD_MULTIPLE) + round_up(value_size, _HEAD_MULTIPLE)),
        key_bytes,
        float(cached),
        cached * batch * kv_heads * q_len * key_bytes,
    )
    return (whole, whole._replace(most_parts=float(kv_len // _LEAST_SPLIT_KEYS))) if decoding else (whole,)
