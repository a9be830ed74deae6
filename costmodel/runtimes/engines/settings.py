"""How the engines differ: in kernels, in CUDA graphs, in their schedulers' defaults and in where they run."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from costmodel.hardware.spec import Device

#: The targets of AMD's that vLLM's installation guide lists. Its MI300 and MI350 are SGLang's too.
_ROCM = ("gfx90a", "gfx942", "gfx950", "gfx1100", "gfx1101", "gfx1200", "gfx1201")
NO_LIMIT = 2**31 - 1


class Scheduling(NamedTuple):
    """What goes into a step. docs/language-models.md says where each default was read."""

    #: From the device and the model's context length.
    batched_tokens: Callable[[Device, int], int]
    sequences: Callable[[Device], int]
    #: A step holds prompts beside the running requests' tokens. Otherwise prompts go first, and alone.
    mixes: bool = False
    splits_prompts: bool = False
    #: Requests join a batch that is under way.
    is_continuous: bool = True
    #: A step is scheduled while the one before it runs, so a new request waits one step more.
    plans_ahead: bool = False
    #: Of its answer, the share for which there must be room in the cache before a request starts.
    reserved_share: float = 0.0
    #: Of the card's memory for weights and cache, or else of what the weights leave, for the cache.
    memory_share: float = 1.0
    share_is_of_free: bool = False
    #: The activations must fit in that share too.
    share_holds_activations: bool = True


class Engine(NamedTuple):
    name: str
    scheduling: Scheduling
    #: The most tokens of a step that is replayed as a CUDA graph: of a decode step, and of any other.
    captured_sequences: int
    captured_tokens: int
    #: A norm or an activation also rounds its result for the product that follows.
    fuses_quantising: bool
    least_capability: tuple[int, int]
    rocm_targets: tuple[str, ...] = ()

    def runs_on(self, device: Device) -> bool:
        if device.kind != "gpu":
            return False
        if device.cuda_capability:
            return device.cuda_capability >= self.least_capability
        return device.compute_capability in self.rocm_targets


def _always(limit: int, *_: object) -> int:
    return limit


def _by_size(small: int, large: int, device: Device, *_: object) -> int:
    """vLLM raises its limits from 70 GiB on, but not for the A100."""
    return large if (device.memory_gib or 0) >= 70 and device.cuda_capability != (8, 0) else small


def _whole_context(device: Device, context: int) -> int:
    return max(context, 2048)


def _sglang_chunk(device: Device, context: int) -> int:
    by_memory = ((35, 2048), (60, 4096), (160, 8192))
    return next((tokens for gib, tokens in by_memory if (device.memory_gib or 0) < gib), 16384)


#: A runtime that is no engine runs a batch from its prompts to its last token, as `generate` does.
WHOLE_BATCHES = Scheduling(
    partial(_always, NO_LIMIT), partial(_always, 256), is_continuous=False, reserved_share=1.0
)

ENGINES = {
    engine.name: engine
    for engine in (
        Engine(
            "vllm",
            Scheduling(
                partial(_by_size, 2048, 8192),
                partial(_by_size, 256, 1024),
                mixes=True,
                splits_prompts=True,
                plans_ahead=True,
                memory_share=0.9,
            ),
            captured_sequences=512,
            captured_tokens=512,
            fuses_quantising=True,
            least_capability=(7, 5),
            rocm_targets=_ROCM,
        ),
        Engine(
            "vllm-v0",
            Scheduling(_whole_context, partial(_always, 256), memory_share=0.9),
            captured_sequences=256,
            captured_tokens=0,
            fuses_quantising=False,
            least_capability=(7, 0),
            rocm_targets=_ROCM[:2],
        ),
        Engine(
            "sglang",
            Scheduling(
                _sglang_chunk,
                partial(_always, 2048),
                splits_prompts=True,
                plans_ahead=True,
                reserved_share=0.4,
                memory_share=0.86,
                share_holds_activations=False,
            ),
            captured_sequences=512,
            captured_tokens=0,
            fuses_quantising=False,
            least_capability=(7, 5),
            rocm_targets=_ROCM[1:3],
        ),
        Engine(
            "tensorrt-llm",
            Scheduling(
                partial(_always, 8192),
                partial(_always, 2048),
                mixes=True,
                plans_ahead=True,
                reserved_share=1.0,
                memory_share=0.9,
                share_is_of_free=True,
            ),
            captured_sequences=128,
            captured_tokens=0,
            fuses_quantising=True,
            least_capability=(8, 0),
        ),
    )
}
DEFAULT_ENGINE = "vllm"
