"""How a GPU's kernels differ in a training step from those that its model was fitted to."""

from collections.abc import Iterator

from costmodel.hardware.spec import Device
from costmodel.hardware.training_fit import TrainerFit, TrainingFit
from costmodel.ir.work import Exchange, Work
from costmodel.timing.gpu.terms import architecture_of, shipped_defaults, term_values
from costmodel.timing.model import Host, Timing

#: A real model's numbers switch nearly as many bits in bfloat16 as in float16.
_BFLOAT16_POWER = 0.95
_NOTED_ATTENTION_SHARE = 0.15


def term_factors(device: Device, fit: TrainingFit) -> tuple[tuple[str, float], ...]:
    """None for an architecture that no published run was on."""
    if (power := fit.tensor_power.get(architecture_of(device))) is None:
        return ()
    benchmarked = term_values(device, shipped_defaults())["bfloat16_power"]
    return ("tensor_core_watts", power), ("bfloat16_power", _BFLOAT16_POWER / benchmarked)


def retimed(
    work: Work, timing: Timing, device: Device, fit: TrainingFit, trainer: TrainerFit, host: Host
) -> Timing:
    if work.collective and timing.issue_s:
        is_sum = work.collective.exchange is Exchange.ALL_REDUCE
        issue_us = trainer.sum_issue_us if is_sum else trainer.resharding_issue_us
        return timing._replace(issue_s=issue_us * 1e-6 * (host.slowness or 1) or timing.issue_s)
    if work.attention and work.dtype in ("float16", "bfloat16"):
        efficiency = {**fit.attention_efficiency, **trainer.attention_efficiency}.get(
            architecture_of(device), 1.0
        )
        more_s = timing.compute_s * (1 / efficiency - 1)
        return timing._replace(time_s=timing.time_s + more_s, compute_s=timing.compute_s + more_s)
    return timing


def notes(device: Device, trainer: TrainerFit, attention_share: float) -> Iterator[str]:
    if attention_share > _NOTED_ATTENTION_SHARE and architecture_of(device) in trainer.attention_efficiency:
        yield (
            f"Attention takes {attention_share:.0%} of the kernels' time, at the rate of published runs "
            "with a Triton kernel of 2023. Newer kernels may be up to twice as fast."
        )
