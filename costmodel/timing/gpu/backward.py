"""Backward kernels that no forward kernel is like: fused attention's, and a convolution's filter gradient."""

from collections.abc import Callable

from costmodel.ir.work import Trait, Work
from costmodel.timing.gpu.launch import Launch

#: Five products for the forward kernel's two, at the five sixths of its rate that FlashAttention's authors
#: report: about as long as three forward kernels.
_ATTENTION_PASSES = 3


def backward_launches(
    work: Work, forward: Callable[[Work], list[tuple[Launch, int]]]
) -> list[tuple[Launch, int]]:
    """`forward` plans a forward kernel."""
    like = work._replace(traits=work.traits - {Trait.BACKWARD})
    if work.attention is None:
        return forward(like)
    one_pass = like._replace(
        gemms=work.gemms[:1],
        reads=tuple(read // _ATTENTION_PASSES for read in work.reads),
        writes=tuple(written // _ATTENTION_PASSES for written in work.writes),
    )
    return [(launch, repeats * _ATTENTION_PASSES) for launch, repeats in forward(one_pass)]
