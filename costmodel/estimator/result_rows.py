"""The rows of an Estimate's tables. Times, counts and bytes are totals over a row's repeats."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from costmodel.ir.tensor import Shape

if TYPE_CHECKING:
    import pandas as pd


class NodeRow(NamedTuple):
    name: str
    op: str
    device: str
    #: The kernel that does its work; "" where it is folded or dropped.
    kernel: str
    macs: int
    flops: int
    #: Its traffic as a kernel of its own, whatever it is fused with.
    bytes: int
    compute_time_s: float
    memory_time_s: float
    #: Its share of its kernels, and all of the casts, reorders and transfers made for it.
    time_s: float
    start_s: float
    end_s: float
    bound: str
    inaccurate: bool
    input_shapes: tuple[Shape, ...]
    output_shapes: tuple[Shape, ...]
    repeats: int
    module: str
    #: Tensor names, as in `tensors`.
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]


class KernelRow(NamedTuple):
    name: str
    op: str
    nodes: tuple[str, ...]
    lane: str
    repeats: int
    start_s: float
    end_s: float
    time_s: float
    bound: str
    device: str
    inserted: bool
    compute_time_s: float
    memory_time_s: float
    #: From `start_s`, when its turn comes, its lane waits this long for the host. It is no part of `time_s`.
    wait_s: float
    #: The host's time to issue it, which ends at `issued_s`.
    issue_s: float
    issued_s: float
    macs: int
    flops: int
    bytes: int
    dtype: str
    input_shapes: tuple[Shape, ...]
    output_shapes: tuple[Shape, ...]
    outputs: tuple[str, ...]
    module: str
    kernel_shape: Shape
    strides: Shape
    pads: Shape
    dilations: Shape
    #: The pool's block that holds its first result; None where that is not pooled.
    buffer_id: int | None
    #: In a training step also "backward", "recompute" or "optimizer".
    phase: str = "forward"


class TensorRow(NamedTuple):
    name: str
    shape: Shape
    dtype: str
    bytes: int


class LaneRow(NamedTuple):
    name: str
    #: "device", "link" or "host".
    kind: str
    busy_s: float
    utilisation: float


class SpanRow(NamedTuple):
    """One job of a training step over several devices: a pass, an exchange or an update."""

    name: str
    kind: str
    lane: str
    start_s: float
    end_s: float


class MemoryRow(NamedTuple):
    """One device."""

    name: str
    #: What the driver offers.
    capacity_bytes: int | None
    weight_bytes: int
    activation_bytes: int
    peak_bytes: int
    #: The runtime's context and its allocator's slack.
    reserve_bytes: int
    fits: bool | None
    #: When the activations are at their peak.
    peak_s: float


class PoolRow(NamedTuple):
    """One device's best-fit pool."""

    name: str
    allocations: int
    hits: int
    bytes: int


class BufferRow(NamedTuple):
    """Named after the first tensor that it holds."""

    name: str
    device: str
    bytes: int
    start_s: float
    end_s: float
    buffer_id: int | None
    live_at_peak: bool
    #: In a training step also "gradients" or "optimizer".
    kind: str = "activations"


class CaveatRow(NamedTuple):
    """One cause of doubt, with every node that it reaches."""

    reason: str
    detail: str
    fix: str
    nodes: tuple[str, ...]
    share: float


def frame(rows: Sequence[Any], row_type: Any, indexed: bool) -> pd.DataFrame:
    """With `indexed`, the names are the index rather than a column."""
    import pandas as pd

    columns = list(zip(*rows, strict=True)) or [()] * len(row_type._fields)
    data = {
        field: pd.Series(column, dtype=_dtype(row_type.__annotations__[field].__forward_arg__, column))
        for field, column in zip(row_type._fields, columns, strict=True)
    }
    table = pd.DataFrame(data)
    return table.set_index("name") if indexed else table


def _dtype(annotation: str, column: Sequence[Any]) -> Any:
    if annotation == "int":
        # Python's ints where a sum would wrap around in 64 bits.
        return "int64" if sum(column) < 2**63 else object
    return {"float": float, "bool": bool, "str": str}.get(annotation, object)
