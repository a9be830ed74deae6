"""What each device of a replica holds: its weights, and the cache of each sequence."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from math import inf
from typing import NamedTuple

from costmodel.estimator.llm.step import BACK, FRONT, layer_of
from costmodel.ir.program import Program
from costmodel.zoo.architecture import Attention, Decoder, StateSpace


class CacheLayout(NamedTuple):
    """What one sequence keeps on one device."""

    #: Of recurrent layers, whatever its length.
    state_bytes: int
    #: Bytes a token, by the most tokens that those layers keep.
    by_window: Mapping[float, int]

    @property
    def token_bytes(self) -> int:
        return sum(self.by_window.values())

    def bytes_of(self, tokens: int) -> int:
        return self.state_bytes + int(sum(min(tokens, most) * each for most, each in self.by_window.items()))


class Stage(NamedTuple):
    """What one device of a pipeline's stage holds."""

    weight_bytes: int
    cache: CacheLayout


def stages_of(program: Program, model: Decoder, layers: Sequence[int], count: int) -> list[Stage]:
    """`program` is one rank's step, and `layers` says which of its layers stands for each of the model's."""
    weights: Counter[int] = Counter()
    for value in set(program.weights):
        weights[layer_of(value.name)] += value.tensor.bytes
    kept: dict[int, Counter[float]] = {layer: Counter() for layer in layers}
    for value in program.inputs:
        if (layer := layer_of(value.name)) >= 0:
            part, shape = model.layers[layer][0].part, value.tensor.shape
            if isinstance(part, StateSpace):
                kept[layer][0] += value.tensor.bytes // shape[0]
            else:
                window = part.window if isinstance(part, Attention) else None
                kept[layer][window or inf] += value.tensor.bytes // (shape[0] * shape[-2])
    stages = []
    for index in range(count):
        own = layers[len(layers) * index // count : len(layers) * (index + 1) // count]
        is_last = index == count - 1
        ends = [FRONT] * (index == 0 or (is_last and model.tied)) + [BACK] * is_last
        cache = sum((kept[layer] for layer in own), Counter[float]())
        stages.append(
            Stage(sum(weights[part] for part in (*own, *ends)), CacheLayout(cache.pop(0, 0), cache))
        )
    return stages
