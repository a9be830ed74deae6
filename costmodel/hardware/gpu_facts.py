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


class Cards(_Table):
    usual_clock_mhz: float
    usual_l2_kib_an_sm: float
    plain_flops_a_cycle: float
    tensor_flops_a_cycle: float
    dram_bytes_a_cycle: float
    loop_power_share: float
    usual_dram_power_share: float
    cache_sharpness: float
    activations_displace: float
    boosted_clock: dict[str, float]


class Tiles(_Table):
    whole: tuple[tuple[int, int], ...]
    split: tuple[tuple[int, int], ...] = ()
    turn: bool = True


class Products(_Table):
    most_vectors: int
    least_split_k: float
    k_step: float
    alignment_bytes: int
    wave_rows: float
    dequantise_share: float
    tiles: dict[str, Tiles]


class Convolutions(_Table):
    merged_group_width: int
    image_channels: int
    channel_blocks: dict[int, int]
    widest_depthwise: int


class Attention(_Table):
    query_block: int
    least_query_block: int
    key_block: int
    head_multiple: int
    least_split_keys: int
    widest_head: int
    widest_cached_head: int
    checked_keys: int
    checked_head: int
    staged_score_cycles: float


class Loops(_Table):
    short_softmax: int
    sector_bytes: int


class GpuFacts(_Table):
    reference_host: ReferenceHost
    cards: Cards
    products: Products
    convolutions: Convolutions
    attention: Attention
    loops: Loops


@cache
def gpu_facts() -> GpuFacts:
    return read_model(GpuFacts, SPECS_FOLDER / "defaults/gpu_facts.toml")
