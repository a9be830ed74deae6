"""What published training runs say beyond single kernels."""

from collections.abc import Mapping
from functools import cache
from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field

from costmodel.hardware.catalog import SPECS_FOLDER
from costmodel.hardware.spec_file import read_model

DEFAULTS_FILE = "defaults/training.toml"

_Factor = Annotated[float, Field(ge=0.01, le=100)]
_Amount = Annotated[float, Field(ge=0, le=1e6)]


class TrainerFit(BaseModel):
    """One runtime's."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    #: Its host's time for a kernel over eager PyTorch's: it wraps each in modules and autograd functions.
    issue_factor: _Factor = 1.0
    #: The host's time for an all-reduce, and for any other exchange, which manages buffers too. 0: PyTorch's.
    sum_issue_us: _Amount = 0.0
    resharding_issue_us: _Amount = 0.0
    #: At each collective all wait for the slowest host. This share more for each doubling of those ranks.
    straggling: _Amount = 0.0
    #: The share of a layer's host time that the device does not hide, as the host stalls now and then.
    exposed_issue: _Amount = 0.0
    #: For each pass in a pipeline, the time to receive its input and to send its result.
    handover_us: _Amount = 0.0
    #: Where its published runs had an older attention kernel than the others'.
    attention_efficiency: Mapping[str, _Factor] = {}
    #: What its allocator comes to hold besides the peak while there is room, as a share of what it has freed
    #: in blocks that serve little else: the weights' first copies, the activations and the gathered tokens.
    cached_share: _Amount = 0.0
    #: The share of the activations that it cannot give up when memory runs short.
    stranded_share: _Amount = 0.0


class TrainingFit(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    data: str = ""
    #: By architecture: the tensor cores' power on a real model's numbers, minute after minute, over that in
    #: a kernel's benchmark.
    tensor_power: Mapping[str, _Factor] = {}
    #: By architecture: the rate of fused attention in training over that of the serving engines' kernels.
    attention_efficiency: Mapping[str, _Factor] = {}
    trainers: Mapping[str, TrainerFit] = {}
    #: The time that kernels lose to a collective that runs beside them, as a share of the overlap. Assumed.
    contention: _Amount
    #: The factor, up and down, that held 88% of the steps whose model's size was left out of the fit.
    spread: _Factor


@cache
def shipped_fit() -> TrainingFit:
    return read_model(TrainingFit, SPECS_FOLDER / DEFAULTS_FILE)
