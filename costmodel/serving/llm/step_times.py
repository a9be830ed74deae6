"""The time of a step with any mix of requests, interpolated between estimates of uniform steps.

A step is its dense layers, which see only the number of tokens; attention, for each prompt's chunk and for
the running requests together; and the logits with the host's part, which see only the number of sequences.
"""

from bisect import bisect_left
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from costmodel.estimator.llm.deployment import Deployment
from costmodel.estimator.llm.step import Step
from costmodel.estimator.tasks import KernelTask
from costmodel.runtimes.engines.step_parts import MIXERS

#: A piece of a prompt: its tokens, and those of the request that are cached already.
Chunk = tuple[int, int]
#: Seconds, or in a fit a vector of them by term.
Time = Any

_DOUBLINGS = [2**power for power in range(64)]
#: A product's time rises in steps as it fills waves of tiles, so these lie closer where that shows.
_TOKENS = sorted({2, 16, 64, *_DOUBLINGS[7:], *(3 * size for size in _DOUBLINGS[7:11])})
_SEQUENCES = sorted({*_DOUBLINGS, 48, 96, 192})
_CONTEXTS = [0, *_DOUBLINGS[8:]]
_PASTS = [0, *_DOUBLINGS[11::2]]
#: With more lengths than this in a workload, none is worth an estimate of its own.
_MOST_EXACT = 4


class Parts(NamedTuple):
    dense: Time
    attention: Time
    logits: Time
    #: The host's time to launch it all, which passes beside the rest.
    launching: Time


class StepTimes:
    def __init__(self, deployment: Deployment, lengths: Collection[int] = (), lone_context: int = 0) -> None:
        """Prompts of these `lengths`, if they are few, are estimated and not interpolated.

        Where all requests are alike, one that runs alone is priced at `lone_context`, its middle.
        """
        self._deployment, self._lone_context = deployment, lone_context
        self._exact = frozenset(lengths if len(lengths) <= _MOST_EXACT else ())
        engine = deployment.engine
        # Past the largest CUDA graph, the time jumps.
        tokens, sequences = (engine.captured_tokens, engine.captured_sequences) if engine else (0, 0)
        self._tokens = sorted({*_TOKENS, *self._exact - {1}, *[tokens + 1] * bool(tokens)})
        self._sequences = sorted({*_SEQUENCES, sequences + 1})
        self._parts: dict[tuple[int, int, int], Parts] = {}
        self._decoding: dict[tuple[int, int], Parts] = {}
        self._reading: dict[Chunk, Parts] = {}

    def time_s(self, decoding: int, context: float, chunks: Sequence[Chunk] = ()) -> float:
        """Of a step that adds a token to `decoding` requests with a mean `context`, and reads `chunks`."""
        if not decoding and len(chunks) == 1 and chunks[0][0] in self._exact and not chunks[0][1]:
            return self._deployment.step(1, *chunks[0]).time_s
        if decoding == 1 and not chunks and self._lone_context:
            return self._deployment.step(1, 1, self._lone_context).time_s
        busy_s, launching_s = self.busy_and_launching(decoding, context, chunks)
        return float(busy_s if busy_s > launching_s else launching_s)

    def busy_and_launching(self, decoding: int, context: float, chunks: Sequence[Chunk]) -> tuple[Time, Time]:
        place = bisect_left(_CONTEXTS, context, 1)
        shorter, longer = _CONTEXTS[place - 1], _CONTEXTS[place]
        share = (context - shorter) / (longer - shorter)
        if not chunks:
            low, high = self._decode(decoding, shorter), self._decode(decoding, longer)
            low_s, high_s = low.dense + low.attention + low.logits, high.dense + high.attention + high.logits
            return low_s + (high_s - low_s) * share, low.launching
        whole = self._read(decoding + sum([tokens for tokens, _ in chunks]), 0)
        logits = self._decode(decoding + len(chunks), longer if decoding else 0).logits
        # The chunks share one kernel, and so its latency.
        attention = sum([self._read(*chunk).attention for chunk in chunks])
        attention = attention - (len(chunks) - 1) * self._at(1, self._tokens[0], 0).attention
        if decoding:
            low, high = self._decode(decoding, shorter), self._decode(decoding, longer)
            attention = attention + low.attention + (high.attention - low.attention) * share
        return whole.dense + attention + logits, whole.launching

    def _decode(self, sequences: int, context: int) -> Parts:
        if (found := self._decoding.get((sequences, context))) is None:
            points = _around(self._sequences, sequences)
            found = _blend([(self._at(count, 1, context), weight) for count, weight in points])
            self._decoding[sequences, context] = found
        return found

    def _read(self, tokens: int, past: int) -> Parts:
        if (found := self._reading.get((tokens, past))) is None:
            # Attention grows with the square of the length, so it is the time a token that is interpolated.
            length = max(tokens, self._tokens[0])
            points = [
                (self._at(1, seq, before), first * second, length / seq)
                for seq, first in _around(self._tokens if not past else _DOUBLINGS[1::2], length)
                for before, second in _around(_PASTS, past)
            ]
            scaled = [(parts._replace(attention=parts.attention * ratio), w) for parts, w, ratio in points]
            found = self._reading[tokens, past] = _blend(scaled)
        return found

    def _at(self, batch: int, seq: int, past: int) -> Parts:
        if (key := (batch, seq, past)) not in self._parts:
            self._parts[key] = self.parts_of(self._deployment.step(*key))
        return self._parts[key]

    def parts_of(self, step: Step) -> Parts:
        times_s = [step.pipeline_s, 0.0, 0.0]
        for task, count in step.tasks:
            times_s[part_of(task)] += task.duration_s * count
        launching_s = sum([task.issue_s * count for task, count in step.tasks])
        # Where the host holds the device up, the step's own schedule says by how much.
        return Parts._make([*times_s, step.time_s if launching_s > sum(times_s) else launching_s])


def part_of(task: KernelTask) -> int:
    """Its place in Parts. Rotating is for each token, but transformers' copy of the cache is not."""
    main = task.kernel.steps[0]
    if main.op in MIXERS and (not task.kernel.inserted or task.kernel.work.workspace_bytes):
        return 1
    return 2 if main.module == "lm_head" else 0


def _around(grid: Sequence[int], size: int) -> list[tuple[int, float]]:
    """The points beside `size`, with their weights."""
    place = bisect_left(grid, size)
    if grid[place] == size:
        return [(size, 1.0)]
    share = (size - grid[place - 1]) / (grid[place] - grid[place - 1])
    return [(grid[place - 1], 1 - share), (grid[place], share)]


def _blend(points: list[tuple[Parts, float]]) -> Parts:
    return Parts(*[sum([parts[index] * weight for parts, weight in points]) for index in range(4)])
