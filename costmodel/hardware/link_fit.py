"""What measurements say about the links between GPUs: the terms of a collective's time."""

from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field

_Term = Annotated[float, Field(ge=0, le=1e6)]


class LinkFit(BaseModel):
    """The links inside a node. docs/clusters.md gives the formula."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    #: Starting a collective's kernel on every rank.
    launch_us: _Term
    #: One step of a ring, from a rank to the next.
    hop_us: _Term
    #: Handing over one chunk of a large message. Chunks are pipelined, so it counts under a root.
    chunk_us: _Term
    #: The share of the link's rate that a pair of ranks reaches.
    efficiency: Annotated[float, Field(ge=1e-6, le=1)]
    #: The rate goes with ranks to this power: more ranks use more of a switch, and crowd a bus.
    ranks_exponent: Annotated[float, Field(ge=-4, le=1)]
    #: The rate of an all-reduce over a ring's, where the switch does the adding.
    switch_reduce_gain: Annotated[float, Field(ge=0.5, le=4)] = 1.0


class NetworkFit(BaseModel):
    """The network between nodes."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    hop_us: _Term
    efficiency: Annotated[float, Field(ge=1e-6, le=1)]


class LinkDefaults(BaseModel):
    """The values for cards without their own."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    data: str = ""
    #: The host's time to issue a collective, over that for a pointwise kernel.
    issue_kernels: _Term
    #: NCCL's buffers and connections, for each group that a device belongs to.
    group_mib: _Term
    #: NVLink and its like, and PCIe.
    direct: LinkFit
    host: LinkFit
    network: NetworkFit
