"""What published training steps say of the kernels that only training runs."""

from functools import cache
from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field

from costmodel.hardware.catalog import SPECS_FOLDER
from costmodel.hardware.spec_file import read_model

DEFAULTS_FILE = "defaults/backward.toml"

_Cycles = Annotated[float, Field(gt=0, le=1e3)]


class BackwardFit(BaseModel):
    """Each is in one SM's cycles."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    data: str = ""
    #: For an element, in a planar batch norm's sums, whose kernel has one block for each channel.
    channel_sum_cycles: _Cycles
    #: For an element, in the gradients of a layer norm's scale and shift, with a block for a warp of columns.
    column_sum_cycles: _Cycles
    #: For a tap, in the gradient of a depthwise convolution's image. It visits those that a stride skips too.
    depthwise_tap_cycles: _Cycles


@cache
def shipped_fit() -> BackwardFit:
    return read_model(BackwardFit, SPECS_FOLDER / DEFAULTS_FILE)
