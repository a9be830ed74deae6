"""One rank's program: each split in turn."""

from costmodel.hardware.parallel import Parallel
from costmodel.ir.program import Program
from costmodel.passes.sharding.experts import split_experts
from costmodel.passes.sharding.sequences import split_between_blocks, split_context
from costmodel.passes.sharding.splitting import Group
from costmodel.passes.sharding.tensors import merge_sums, split_tensors


def shard(program: Program, parallel: Parallel, training: bool = False) -> None:
    """In training the outputs stay split, as the loss is taken over their parts."""
    tp, between_blocks = parallel.tp, parallel.sequence_parallel and parallel.tp > 1
    if parallel.cp > 1:
        split_context(program, Group(parallel.cp, tp))
    if tp > 1:
        split_tensors(program, tp, training or between_blocks, joins_outputs=not training)
    if tp > 1 or parallel.ep > 1:
        split_experts(program, parallel, training or between_blocks)
        merge_sums(program)
    if between_blocks:
        split_between_blocks(program, Group(tp), joins_outputs=not training)
