"""Matrix products, and the kernels that are built from them."""

from costmodel.common.rounding import ceil_div
from costmodel.ir.work import Gemm, Routine, Trait, Work
from costmodel.timing.cpu.machine import (
    Amounts,
    Machine,
    Usage,
    await_weights,
    stream_weights,
    tiles,
)

#: The heights of the GEMM kernel's register tiles, by vector lanes. Each is two vectors wide.
_TILE_ROWS = {16: (12, 6, 3, 1), 8: (6, 3, 1)}
_NEON_TILE_ROWS = (4, 2, 1)
#: A tile with fewer rows has too few accumulators to hide the latency of a multiply-add.
_ROWS_THAT_FILL_THE_PIPELINE = 4
#: The second matrix is cut into strips, and the strips are taken a panel at a time.
_STRIP_COLUMNS = 16
PANEL_COLUMNS = 128
_PANEL_DEPTH = 128
_PREPACKED_PANEL_DEPTH = 256
#: Rows this many floats apart all fall into the same L1 set.
_ALIASING_STRIDE = 1024
_MACS_WORTH_A_THREAD = 64 * 1024
#: A product that fills every register tile and panel.
_FULL_BLOCK = Gemm(96, 256, 256)


def sgemm(amounts: Amounts, gemm: Gemm, machine: Machine, *, packing: str | None) -> None:
    """Count a float product. `packing` is the term for copying B into panels; None if that was done once."""
    m, n, k = gemm.m, gemm.n, gemm.k
    count = gemm.batch * gemm.steps
    amounts["gemm.call"] += count
    if n == 1 and packing == "gemm.packed_element":
        m, n, packing = 1, m, "gemm.transposed_element"
    if m == 1 and packing:
        amounts["gemv.mac"] += count * n * k
        amounts["gemv.row"] += count * (k if packing == "gemm.packed_element" else n)
        return
    strips = ceil_div(n, _STRIP_COLUMNS)
    panel = count * strips * _STRIP_COLUMNS * k
    amounts["gemm.mac"] += m * panel
    for rows, passes in tiles(m, _TILE_ROWS.get(machine.lanes, _NEON_TILE_ROWS)):
        amounts["gemm.panel_load"] += passes * panel
        amounts["gemm.idle_mac"] += passes * panel * max(_ROWS_THAT_FILL_THE_PIPELINE - rows, 0)
    if strips % 2 and machine.lanes == _STRIP_COLUMNS:
        amounts["gemm.half_tile_mac"] += m * panel / strips
    if k % _ALIASING_STRIDE == 0:
        amounts["gemm.aliased_mac"] += m * panel
    depth = _PANEL_DEPTH if packing else _PREPACKED_PANEL_DEPTH
    amounts["gemm.accumulated_element"] += count * m * strips * _STRIP_COLUMNS * ceil_div(k, depth)
    if packing:
        amounts[packing] += panel


def gemm_share(gemm: Gemm, machine: Machine) -> float:
    """Threads take whole products, or else split the longer side of the output."""
    worthwhile = gemm.m * gemm.n * gemm.k * gemm.batch // _MACS_WORTH_A_THREAD + 1
    threads = min(machine.threads, worthwhile)
    parts = ceil_div(threads, max(gemm.batch, 1))
    side = max(ceil_div(gemm.n, _STRIP_COLUMNS) if gemm.n > gemm.m else gemm.m, 1)
    if parts == 1:
        return machine.share(gemm.batch)
    return ceil_div(side, parts) / side * ceil_div(gemm.batch * parts, machine.threads) / gemm.batch


def _await_operands(usage: Usage, work: Work, machine: Machine, family: str) -> None:
    gemm = work.gemms[0]
    if gemm.m == 1:
        stream_weights(usage, work.weight_bytes, machine)
        return
    # Threads that split the rows each read all the weights.
    readers = 1 if gemm.n > gemm.m else 1 / usage.share
    await_weights(usage, family, work.weight_bytes * readers, machine)
    first, result = work.reads[0] / gemm.batch, 4 * gemm.m * gemm.n
    panels = ceil_div(gemm.n, PANEL_COLUMNS)
    reread = machine.past_l2((first + (result + 4 * gemm.k * gemm.n) / panels) * machine.threads / readers)
    usage.stalls["gemm.reread_byte"] += gemm.batch * first * panels * reread
    usage.stalls["gemm.l3_output_byte"] += gemm.batch * result * machine.past_l2(work.bytes)


def _packing(work: Work) -> str | None:
    if Trait.PREPACKED in work.traits:
        return None
    return "gemm.transposed_element" if Trait.TRANSPOSED_B in work.traits else "gemm.packed_element"


def float_product(usage: Usage, work: Work, machine: Machine) -> None:
    usage.share = gemm_share(work.gemms[0], machine)
    for gemm in work.gemms:
        sgemm(usage.compute, gemm, machine, packing=_packing(work))
    usage.serial["gemm.epilogue_op"] += work.simple_ops + work.special_ops
    if work.routine is Routine.EINSUM:
        # It transposes its operands to suit a plain product, and the result back.
        usage.serial["einsum.element"] += work.bytes / 4
    _await_operands(usage, work, machine, "gemm")


def igemm(amounts: Amounts, gemm: Gemm, work: Work) -> None:
    """Count an 8-bit product. Unsigned weights miss the instructions that multiply bytes directly."""
    count = gemm.batch * gemm.steps
    panel = count * ceil_div(gemm.n, _STRIP_COLUMNS) * _STRIP_COLUMNS * ceil_div(gemm.k, 4) * 4
    amounts["int8.unsigned_mac" if Trait.UNSIGNED_WEIGHTS in work.traits else "int8.mac"] += gemm.m * panel
    amounts["int8.panel_load"] += ceil_div(gemm.m, 6) * panel
    amounts["int8.input_element"] += count * gemm.m * gemm.k * ceil_div(gemm.n, 256)
    amounts["int8.output_element"] += count * gemm.m * gemm.n
    amounts["gemm.call"] += count
    if work.weight_bytes < gemm.n * gemm.k:
        amounts["int8.packed_element"] += panel


def integer_product(usage: Usage, work: Work, machine: Machine) -> None:
    usage.share = gemm_share(work.gemms[0], machine)
    for gemm in work.gemms:
        igemm(usage.compute, gemm, work)
        if Trait.DYNAMIC_QUANTIZATION in work.traits:
            usage.compute["dynamic_quantize.element"] += gemm.batch * gemm.m * gemm.k
    _await_operands(usage, work, machine, "int8")


def stated(usage: Usage, work: Work, machine: Machine) -> None:
    """Arithmetic that the user gave has no shape, so it runs as so many full blocks of a product."""
    block = Usage().compute
    if work.dtype in ("int8", "uint8"):
        igemm(block, _FULL_BLOCK, work._replace(weight_bytes=_FULL_BLOCK.n * _FULL_BLOCK.k))
    else:
        sgemm(block, _FULL_BLOCK, machine, packing=None)
    for term, amount in block.items():
        usage.compute[term] += amount * work.flops / (2 * _FULL_BLOCK.macs)
    worthwhile = max(work.flops // 2, work.bytes) // _MACS_WORTH_A_THREAD + 1
    usage.share = 1 / min(machine.threads, worthwhile)
    stream_weights(usage, work.weight_bytes, machine)


def block_quantized_product(usage: Usage, work: Work, machine: Machine) -> None:
    """Narrow weights are unpacked on the fly: to bytes for an 8-bit product, or to floats."""
    gemm = work.gemms[0]
    weights = gemm.n * gemm.k
    usage.share = machine.share(ceil_div(gemm.n, _STRIP_COLUMNS))
    if Trait.INT8_COMPUTE in work.traits:
        usage.serial["nbits.quantized_element"] += gemm.batch * gemm.m * gemm.k
        usage.compute["nbits.int8_gemv_mac" if gemm.m == 1 else "nbits.int8_mac"] += gemm.macs
        usage.compute["nbits.int8_unpacked_weight"] += weights * (gemm.m > 1)
        usage.compute["nbits.output_element"] += gemm.batch * gemm.m * gemm.n
    elif work.weight_dtype not in ("int4", "uint4"):
        usage.compute["nbits.dequantized_weight"] += weights
        sgemm(usage.compute, gemm, machine, packing="gemm.transposed_element")
    elif gemm.m == 1:
        usage.compute["nbits.float_gemv_mac"] += gemm.macs
        usage.compute["nbits.output_element"] += gemm.batch * gemm.n
    else:
        usage.compute["nbits.float_unpacked_weight"] += weights * ceil_div(gemm.m, 128) * gemm.batch
        usage.compute["nbits.float_mac"] += gemm.macs
    await_weights(usage, "nbits", work.weight_bytes, machine)


def _by_weights(amounts: Amounts, gemm: Gemm, work: Work, machine: Machine) -> None:
    """Only a plain RNN's were not packed when the model was loaded."""
    if Trait.QUANTIZED in work.traits:
        igemm(amounts, gemm, work)
    else:
        sgemm(
            amounts, gemm, machine, packing="gemm.transposed_element" if work.routine is Routine.RNN else None
        )


def _apart(usage: Usage, gemm: Gemm, work: Work, machine: Machine, share: float) -> None:
    """A product in a phase of its own, which the threads split otherwise and which hides no traffic."""
    amounts = Usage().compute
    _by_weights(amounts, gemm, work, machine)
    for term, amount in amounts.items():
        usage.serial[term] += amount * share


def attention(usage: Usage, work: Work, machine: Machine) -> None:
    """Each head is a thread's task: two products with a softmax between. Projections come before them."""
    shape = work.attention
    assert shape is not None
    heads = shape.batch * shape.heads
    usage.share = machine.share(heads)
    scores = Gemm(shape.q_len, shape.kv_len, shape.head_size, heads)
    mixing = Gemm(shape.q_len, shape.value_size, shape.kv_len, heads)
    sgemm(usage.compute, scores, machine, packing="gemm.transposed_element")
    sgemm(usage.compute, mixing, machine, packing="gemm.packed_element")
    for projection in work.gemms[:-2]:
        # Each head's queries, keys and values are three tasks.
        _apart(usage, projection, work, machine, machine.share(3 * heads))
        await_weights(usage, "gemm", work.weight_bytes, machine)
    routine = work.routine or Routine.ATTENTION
    score_count = heads * shape.q_len * shape.kv_len
    usage.compute[f"{routine}.score"] += score_count
    usage.compute[f"{routine}.element"] += heads * shape.q_len * shape.head_size
    usage.compute["softmax.row"] += heads * shape.q_len
    usage.stalls["attention.l3_score"] += score_count * machine.past_l2(4 * score_count)
    if Trait.MASK in work.traits:
        usage.compute["attention.masked_score"] += score_count
    usage.overhead["attention.setup"] += 1
    # The cache is an input and an output of the whole model, so it is as cold as the weights.
    cache_bytes = sum(work.writes[1:])
    usage.stalls["attention.cache_byte"] += cache_bytes
    usage.stalls["attention.cold_cache_byte"] += cache_bytes * machine.past_l3(machine.resident_bytes)


def recurrent(usage: Usage, work: Work, machine: Machine) -> None:
    """The hidden state's product is repeated at each step, with its weights wherever they fit."""
    last = work.gemms[-1]
    usage.share = gemm_share(last, machine)
    for gemm in work.gemms:
        if gemm.steps == 1 < gemm.m and gemm is not last:
            # The inputs of all steps are projected first.
            _apart(usage, gemm, work, machine, gemm_share(gemm, machine))
        else:
            _by_weights(usage.compute, gemm, work, machine)
        _reuse_weights(usage, gemm, gemm.n * gemm.k * (1 if Trait.QUANTIZED in work.traits else 4), machine)
    cell = work.routine if work.routine in (Routine.GRU, Routine.RNN) else "recurrent"
    usage.serial[f"{cell}.gate_op"] += work.special_ops
    usage.overhead["recurrent.setup"] += 1


def _reuse_weights(usage: Usage, gemm: Gemm, size: int, machine: Machine) -> None:
    """The first step finds them where the model's weights are, and the others where `size` bytes fit."""
    if gemm.m == 1:
        stream_weights(usage, size * gemm.batch, machine)
    else:
        await_weights(usage, "gemm", size * gemm.batch, machine)
    reread = size * gemm.batch * (gemm.steps - 1)
    usage.streaming["memory.l2_byte"] += reread
    usage.streaming["memory.l3_read_byte"] += reread * machine.past_l2(size)
    usage.streaming["memory.dram_byte"] += reread * machine.past_l3(size)
