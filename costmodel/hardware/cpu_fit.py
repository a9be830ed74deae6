"""The `[fitted]` table of a CPU's spec: what `costmodel calibrate` measured, and under which conditions."""

from typing import Annotated, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
NonNegative = Annotated[float, Field(ge=0, allow_inf_nan=False)]


class CpuFit(BaseModel):
    """Unit costs of onnxruntime's kernels on one machine. docs/cpu.md explains each term."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    cpu: str
    #: With its version, as in "onnxruntime 1.23.0".
    runtime: str
    #: The default for estimates.
    threads: Annotated[int, Field(gt=0)]
    #: The count that the threading terms were measured at.
    scaling_threads: Annotated[int, Field(gt=0)] = 1
    #: The size at which data stops staying in the last cache, which other processes share.
    usable_l3_mib: Positive | None = None
    #: The mean gap between a probe's fastest and second fastest round, as a share of its time.
    noise: NonNegative = 0.0
    #: The share of all rounds that something else slowed down.
    disturbed_share: NonNegative = 0.0
    #: The share of the probes that there was time for.
    coverage: NonNegative = 1.0
    #: Factors on a predicted latency that bound the measured one.
    interval: tuple[Positive, Positive] | None = None
    #: PyTorch's time for an operator on one element, for `host_cpu`. None: it was not installed.
    dispatch_us: Positive | None = None
    #: Mean relative error on the synthetic kernels, by family.
    residuals: dict[str, NonNegative] = {}
    #: Nanoseconds for one unit of each term. A term that is left out takes its default.
    cost_ns: dict[str, NonNegative] = {}

    @model_validator(mode="after")
    def _interval_is_ordered(self) -> Self:
        if self.interval and self.interval[0] > self.interval[1]:
            raise ValueError("interval must be [low, high]")
        return self
