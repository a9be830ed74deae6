"""The band around a predicted latency."""

from collections.abc import Iterable
from typing import NamedTuple

from costmodel.estimator.run import Run
from costmodel.timing.model import TimeModel

#: The host time of one and the same call differs about this much between the machines of the public tables.
_HOST_SPREAD = 1.7
_HOST_BOUND_SHARE = 0.25
_HOST_BOUND = (
    "The GPU waits for the host to issue kernels, so the latency depends on your CPU. That part is fitted "
    "to single calls, and not validated on whole models. 'costmodel calibrate --device cuda' measures it."
)


class Certainty(NamedTuple):
    interval_s: tuple[float, float] | None
    notes: tuple[str, ...] = ()


def certainty(run: Run, models: Iterable[TimeModel]) -> Certainty:
    """The devices' validation errors, widened where a slower or faster host would show."""
    latency_s = run.latency_s
    issuing_s = max([task.issued_s for task in run.order if task.issue_s], default=0.0)
    waiting_s = min(sum([task.wait_s for task in run.order]), latency_s) if issuing_s else 0.0
    notes = (_HOST_BOUND,) if waiting_s > _HOST_BOUND_SHARE * latency_s else ()
    bands = [model.interval(setup.evidence) for model, setup in zip(models, run.setups, strict=True)]
    if not all(bands):
        return Certainty(None, notes)
    factors = [factor for band in bands for factor in band or ()]
    low_s, high_s = latency_s * min(factors), latency_s * max(factors)
    with_fast_host_s = max((latency_s - waiting_s) * min(factors), issuing_s / _HOST_SPREAD)
    return Certainty((min(low_s, with_fast_host_s), max(high_s, issuing_s * _HOST_SPREAD)), notes)
