"""What the GPU model takes as given. defaults/gpu_facts.toml holds the values, each with its meaning."""

from functools import cache

from pydantic import BaseModel, ConfigDict

from costmodel.hardware.catalog import SPECS_FOLDER
from costmodel.hardware.spec_file import read_model


class _Table(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class ReferenceHost(_Table):
    dispatch_us: float
    clock_mhz: float


class GpuFacts(_Table):
    reference_host: ReferenceHost


@cache
def gpu_facts() -> GpuFacts:
    return read_model(GpuFacts, SPECS_FOLDER / "defaults/gpu_facts.toml")
