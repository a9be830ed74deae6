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
    "step_us": EngineTerm(500.0, "scheduling a step and preparing its inputs, while the GPU waits", 0.7),
    "sequence_us": EngineTerm(10.0, "the same for each sequence, with its new token", 1.0),
    "workers_us": EngineTerm(200.0, "handing a step to the other ranks", 0.7),
    "launch_us": EngineTerm(30.0, "the Python and the launch of a kernel that is in no CUDA graph", 0.3),
    "layer_us": EngineTerm(300.0, "the Python of a layer's modules in transformers, besides its operators"),
    "weight_streaming": EngineTerm(1.0, "reading the weights of a product with few rows", 0.05),
    "expert_streaming": EngineTerm(1.0, "reading experts, of which skewed routing touches fewer", 0.15),
    "expert_products": EngineTerm(1.0, "grouped products with many rows, whose loads are uneven", 0.15),
    "prompt_attention": EngineTerm(1.0, "attention over a prompt", 0.1),
    "cache_attention": EngineTerm(1.0, "reading the cache page by page", 0.2),
    "collective_latency": EngineTerm(1.0, "small exchanges between ranks, which engines fuse", 0.3),
    "collectives": EngineTerm(1.0, "large exchanges, with their wait for the slowest rank", 0.3),
}
Figure = Literal["total_time", "time_per_token", "time_to_first_token", "throughput", "generate"]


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
