"""Fused attention: blocks of queries that each stream over the keys and values they can see."""

from enum import Enum, auto
from typing import NamedTuple

from costmodel.common.caveats import Caveat, Reason
from costmodel.common.rounding import ceil_div, round_up
from costmodel.hardware.gpu_facts import gpu_facts
from costmodel.hardware.spec import Device
from costmodel.ir.work import Gemm, Kind, Trait, Work
from costmodel.timing.gpu.card import MICROSECOND, Card, Cores, Number, element_bytes
from costmodel.timing.gpu.launch import Algorithm, Demand, slower

_FACTS = gpu_facts().attention
#: The major compute capabilities on which cuDNN's flash kernel, which takes a mask, comes first.
_CUDNN_FIRST = (9, 10)


class AttentionKernel(Enum):
    FLASH = auto()
    #: Smaller blocks, whose scores pass through shared memory, and no special form for decoding.
    MEMORY_EFFICIENT = auto()
    #: Two products and a softmax, with all the scores in memory between them.
    UNFUSED = auto()


def attention_kernel(work: Work, device: Device) -> AttentionKernel | None:
    """As PyTorch's `select_sdp_backend` chooses. None for work that is not attention."""
    if (shape := work.attention) is None:
        return None
    capability, size = device.cuda_capability, element_bytes(work.dtype)
    if size > 4 or (work.dtype == "bfloat16" and capability and capability < (8, 0)):
        return AttentionKernel.UNFUSED
    if capability is None:  # On ROCm one kernel serves both.
        return AttentionKernel.FLASH
    widest = _FACTS.widest_cached_head if Trait.KV_CACHE in work.traits else _FACTS.widest_head
    plain = Trait.MASK not in work.traits and shape.head_size == shape.value_size
    suits = max(shape.head_size, shape.value_size) <= widest and (plain or capability[0] in _CUDNN_FIRST)
    if capability >= (8, 0) and size <= 2 and suits:
        return AttentionKernel.FLASH
    on_tensor_cores = capability >= (8, 0) or (capability >= (7, 0) and size <= 2)
    multiple = 16 / max(size, 2) if on_tensor_cores else 1
    is_aligned = shape.head_size % multiple == shape.value_size % multiple == 0
    return AttentionKernel.MEMORY_EFFICIENT if is_aligned else AttentionKernel.UNFUSED


def attention_caveats(work: Work, kernel: AttentionKernel, cores: Cores) -> tuple[Caveat, ...]:
    """Single kernels were measured only as flash in 16 bits, without a mask. Whole models check others."""
    shape, masked, is_wide = work.attention, Trait.MASK in work.traits, element_bytes(work.dtype) > 2
    assert shape
    kind = "in float32" if is_wide else "with a mask" if masked else "without a flash kernel"
    if kernel is AttentionKernel.UNFUSED:
        case = "that no fused kernel takes, priced as two products and a softmax"
    elif not (cores.tensor or is_wide):
        case = "without tensor cores"
    elif kernel is AttentionKernel.FLASH and not (masked or is_wide):
        return ()
    elif max(shape.head_size, shape.value_size) > _FACTS.checked_head:
        case = f"{kind} and with heads above {_FACTS.checked_head}"
    elif shape.kv_len > _FACTS.checked_keys:
        case = f"{kind} over more than {_FACTS.checked_keys} keys"
    else:
        return ()
    fix = 'dtype="float16" without a mask on compute capability 8.0 or later, or measure it'
    return (Caveat(Reason.APPROXIMATE_WORK, f"no measurement checks the time of attention {case}", fix),)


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
    #: What a score loads of a mask, and 1 or 0: it passes through shared memory.
    mask_bytes: Number
    staged: Number
    #: 1 or 0: a KV cache is in use; and the bytes that are added to it.
    cached: Number
    new_bytes: Number

    def demand(self, card: Card) -> Demand:
        terms, rows, most = card.terms, self.rows, card.most
        parts = most(card.least(card.sms // self.blocks, self.most_parts), 1.0)
        longest = round_up(ceil_div(self.keys, parts), _FACTS.key_block)
        mean, waves = longest - self.skipped / parts, self.blocks * parts / card.sms
        # The keys that the busiest SM meets. Uneven blocks fill each other's gaps; even ones run in waves.
        uneven, even = most(waves * mean + (longest - mean) / 2, longest), ceil_div(waves, 1.0) * longest
        keys = even + (self.skipped > 0) * (uneven - even)

        flops = 2 * keys * rows * self.padded_width * card.sms
        # A product that is made of several in TF32 is not taken to beat its own type's peak.
        rate = card.least(card.attention_flops_per_s * card.efficiency, card.flops_per_s)
        score_cycles = terms["score_cycles"] + _FACTS.staged_score_cycles * self.staged
        working_s = flops / rate + keys * rows * card.cycle_s * score_cycles
        loaded_bytes = keys * (self.key_bytes + rows * self.mask_bytes)
        loading_s = loaded_bytes * card.cycle_s / (terms["kv_bytes_per_cycle"] * card.fabric)
        starts = most(waves, 1.0) * (rows / _FACTS.query_block * self.padded_width / 256) ** 0.5
        latency_us = terms["attention_latency_us"] + terms["kv_split_us"] * (parts > 1)
        caching_s = self.cached * card.launch_s + self.new_bytes * card.byte_s * terms["kv_cache_passes"]
        return (
            latency_us * MICROSECOND + caching_s,
            slower(working_s, loading_s) + starts * card.cycle_s * terms["attention_block_cycles"],
            2 * self.blocks * parts * mean * rows * self.width / card.flops_per_s,
            0.0,
        )


def attention_algorithms(work: Work, kernel: AttentionKernel, cores: Cores) -> tuple[Algorithm, ...]:
    assert work.attention
    batch, heads, kv_heads, q_len, kv_len, head_size, value_size, causal = work.attention
    flash, size = kernel is AttentionKernel.FLASH, element_bytes(cores.dtype)
    # In decoding, the heads that share keys are rows of one block.
    decoding = flash and q_len < _FACTS.least_query_block
    queries, groups = (q_len * ceil_div(heads, kv_heads), kv_heads) if decoding else (q_len, heads)
    block = _FACTS.query_block if flash else _FACTS.query_block // 2
    rows = min(block, round_up(queries, _FACTS.least_query_block if decoding else block // 2))
    key_bytes, cached = (head_size + value_size) * size, Trait.KV_CACHE in work.traits
    whole = BlockedAttention(
        blocks=float(batch * groups * ceil_div(queries, rows)),
        rows=float(rows),
        keys=float(kv_len),
        skipped=max(0, min(q_len, kv_len) - rows) / 2 if causal else 0.0,
        most_parts=1.0,
        width=float(head_size + value_size),
        padded_width=float(
            round_up(head_size, _FACTS.head_multiple) + round_up(value_size, _FACTS.head_multiple)
        ),
        key_bytes=key_bytes,
        # A block loads its whole tile of the mask, even where that is one row stretched.
        mask_bytes=size * min(queries / rows, 1.0) if Trait.MASK in work.traits else 0.0,
        staged=float(not flash),
        cached=float(cached),
        new_bytes=cached * batch * kv_heads * q_len * key_bytes,
    )
    return (
        (whole, whole._replace(most_parts=float(kv_len // _FACTS.least_split_keys))) if decoding else (whole,)
    )


def unfused_steps(work: Work, traffic_bytes: int) -> list[Work]:
    """The scores are kept in float32 at least. The two products share the operands' `traffic_bytes`."""
    assert work.attention
    batch, heads, _, q_len, kv_len, head_size, value_size, _ = work.attention
    scores = batch * heads * q_len * kv_len
    wide = "float64" if work.dtype == "float64" else "float32"
    stored, half = int(scores * element_bytes(wide)), traffic_bytes // 2
    result = min(int(batch * heads * q_len * value_size * element_bytes(wide)), half)
    scoring = Gemm(q_len, kv_len, head_size, batch * heads)
    mixing = Gemm(q_len, value_size, kv_len, batch * heads)
    return [
        Work(Kind.GEMM, work.dtype, (half,), (stored,), (scoring,)),
        Work(Kind.SOFTMAX, wide, (stored,), (stored,), (), work.simple_ops, work.special_ops, scores, kv_len),
        Work(Kind.GEMM, work.dtype, (stored, half - result), (result,), (mixing,)),
    ]
