"""What whole runs of language models say about each serving engine: the terms of its steps' times."""

from collections.abc import Mapping
from functools import cache
from typing import Annotated, Literal, NamedTuple

from pydantic import BaseModel, ConfigDict, Field

from costmodel.hardware.catalog import SPECS_FOLDER
from costmodel.hardware.spec_file import read_model

ENGINES_FILE = SPECS_FOLDER / "defaults/engines.toml"


class EngineTerm(NamedTuple):
    prior: float
    meaning: str
    #: How far the engines are expected to differ: a standard deviation of the logarithm. 0: they share it.
    spread: float = 0.0


#: A name that ends in _us is time of the reference host. The others multiply what the kernel model says.
ENGINE_TERMS = {
    "step_us": EngineTerm(500.0, "scheduling a step and preparing its inputs, while the GPU waits", 1.0),
    "sequence_us": EngineTerm(10.0, "the same for each sequence, with its sampling and its new token", 1.0),
    "workers_us": EngineTerm(200.0, "handing a step to the other ranks", 1.0),
    "launch_us": EngineTerm(30.0, "the Python and the launch of a kernel that is in no CUDA graph", 0.7),
    "layer_us": EngineTerm(300.0, "the Python of a layer's modules in transformers, besides its operators"),
    "weight_streaming": EngineTerm(1.0, "products that are bound by reading their weights", 0.05),
    "products": EngineTerm(1.0, "16-bit products that are bound by arithmetic, under sustained load", 0.1),
    "eight_bit_products": EngineTerm(1.0, "the same in 8 bits, with the scaling of their results", 0.1),
    "four_bit_products": EngineTerm(1.0, "the same in 4 bits, with a scale for each block"),
    "widening_products": EngineTerm(1.0, "products whose weights are unpacked as they are read", 0.1),
    "expert_products": EngineTerm(1.0, "grouped products of experts, with their uneven loads", 0.15),
    "prompt_attention": EngineTerm(1.0, "attention over a prompt", 0.1),
    "cache_attention": EngineTerm(1.0, "attention of one token over pages of the cache", 0.2),
    "small_kernels": EngineTerm(1.0, "norms, activations, rotations and routing", 0.3),
    "collectives": EngineTerm(1.0, "exchanges between ranks, with their wait for the slowest", 0.3),
}
Figure = Literal["total_time", "time_per_token", "time_to_first_token", "throughput"]


class EngineFit(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    data: str = ""
    #: The factors, up and down, that held 88% of the runs of models that were left out of the fit.
    spreads: Mapping[Figure, Annotated[float, Field(ge=1)]]
    engines: Mapping[str, Mapping[str, Annotated[float, Field(gt=0)]]]


@cache
def shipped_fit() -> EngineFit:
    return read_model(EngineFit, ENGINES_FILE)


@cache
def engine_terms(engine: str) -> Mapping[str, float]:
    return {name: term.prior for name, term in ENGINE_TERMS.items()} | dict(
        shipped_fit().engines.get(engine, {})
    )
