"""The stages of a training step: each one's layers, its traffic with its replicas, and its memory."""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

from costmodel.estimator.distributed.sample import Holding, Sample
from costmodel.estimator.layout import Layout
from costmodel.ir.step import Role
from costmodel.ir.work import Collective, Exchange
from costmodel.passes.sharding.experts import peers_of
from costmodel.passes.sharding.stages import chunks_of, even_chunks
from costmodel.passes.training.options import Trainer
from costmodel.schedule.pipelines import Turn
from costmodel.timing.collectives import collective_s

#: The dense weights and the experts, which have fewer replicas under expert parallelism.
Holdings = tuple[Holding, Holding]
#: FSDP holds the gathered weights of the running layer and of the next, and as many whole gradients.
_LAYERS_IN_FLIGHT = 2
#: A smaller gain is not worth the memory that it costs the first stages.
_WORTH_BALANCING = 0.05


class Replicas:
    """The devices that hold the same weights. Context ranks are among them."""

    def __init__(self, layout: Layout, trainer: Trainer) -> None:
        parallel, self._cluster = layout.parallel, layout.cluster
        ranks, peers = parallel.dp * parallel.cp, peers_of(parallel)
        self._groups = ((ranks, parallel.tp), (ranks // peers, parallel.tp * peers))
        self.zero = parallel.zero if ranks > 1 else 0
        self.exist = ranks > 1
        #: Whether their traffic has a stream of its own.
        usual = parallel.zero >= trainer.overlaps_from_zero
        self.overlap = self.exist and (usual if parallel.overlap_dp is None else parallel.overlap_dp)
        self._exchange_s = cache(self._exchange_s)  # type: ignore[method-assign]

    def share(self, amounts: Sequence[int], from_zero: int) -> int:
        """Of something that ZeRO divides from that stage on."""
        parts = zip(amounts, self._groups, strict=True)
        return sum(-(-amount // ranks) if self.zero >= from_zero else amount for amount, (ranks, _) in parts)

    def reduce_s(self, gradient_bytes: Sequence[int]) -> float:
        exchange = Exchange.REDUCE_SCATTER if self.zero else Exchange.ALL_REDUCE
        return self._exchange_s(exchange, tuple(gradient_bytes))

    def gather_s(self, held: Holdings) -> float:
        """Below ZeRO 3, only the weights that the optimiser changed."""
        sizes = tuple(part.weight_bytes if self.zero == 3 else part.trained_bytes for part in held)
        return self._exchange_s(Exchange.ALL_GATHER, sizes) if self.zero else 0.0

    def _exchange_s(self, exchange: Exchange, sizes: tuple[int, ...]) -> float:
        parts = zip(sizes, self._groups, strict=True)
        return sum(
            collective_s(Collective(exchange, size, *group), self._cluster) for size, group in parts if size
        )


class Peak(NamedTuple):
    by_kind: dict[str, int]
    #: The pass in which it is reached. None: the optimiser's step.
    turn: Turn | None

    @property
    def bytes(self) -> int:
        return sum(self.by_kind.values())


class Stage:
    def __init__(self, name: str, chunks: dict[int, range], sample: Sample, replicas: Replicas) -> None:
        self.name, self.chunks = name, chunks
        self._sample, self._replicas = sample, replicas
        self.held = sample.holdings([layer for chunk in chunks.values() for layer in chunk])
        dense, experts = zip(*self.held.values(), strict=True)
        self.total: Holdings = (Holding.sum(dense), Holding.sum(experts))
        #: The parameters that it updates, over those of the sample.
        self.optimizer_scale = replicas.share([part.trained for part in self.total], 1) / sample.trained
        self._passes = {
            (chunk, back): self._growth(chunk, back) for chunk in chunks for back in (False, True)
        }

    def saved_bytes(self, chunk: int) -> int:
        """What one micro-batch's forward pass through a chunk leaves for its backward pass."""
        return self._passes[chunk, False][0][0]

    @property
    def gathered_bytes(self) -> int:
        """In one micro-batch's forward pass."""
        return sum(self._sample.segment(layer, False).gathered_bytes for layer in self.held)

    def peak(self, turns: Sequence[Turn]) -> Peak:
        sample, share = self._sample, self._replicas.share
        resident, gradient_bytes = sample.resident_bytes, share([p.gradient_bytes for p in self.total], 2)
        # Otherwise each gradient comes into being in the backward pass, and is counted there.
        stays = bool(resident[Role.GRADIENT]) or self._replicas.zero >= 2
        at_rest = {
            "weights": share([part.weight_bytes for part in self.total], 3),
            "gradients": gradient_bytes * stays,
            "optimizer": round(resident[Role.STATE] * self.optimizer_scale),
            "activations": resident[Role.ACTIVATION],
        }
        saved, made, highest, reached = 0, 0, (0, 0), None
        for turn in turns:
            kept, top = self._passes[turn.chunk, turn.backward]
            live = (saved + top[0], 0 if stays else made + top[1])
            if sum(live) > sum(highest):
                highest, reached = live, turn
            saved += self.saved_bytes(turn.chunk) * (-1 if turn.backward else 1)
            made += kept[1]
        in_a_pass = at_rest | {
            "weights": at_rest["weights"] + self._in_flight("weight_bytes", 3),
            "gradients": at_rest["gradients"] + highest[1] + self._in_flight("gradient_bytes", 2),
            "activations": at_rest["activations"] + highest[0],
        }
        scratch = round(sum(sample.optimizer.peak) * self.optimizer_scale)
        updating = at_rest | {"gradients": gradient_bytes, "optimizer": at_rest["optimizer"] + scratch}
        return max(Peak(in_a_pass, reached), Peak(updating, None), key=lambda peak: peak.bytes)

    def _in_flight(self, field: str, from_zero: int) -> int:
        if self._replicas.zero < from_zero:
            return 0
        sizes = sorted(sum(getattr(part, field) for part in held) for held in self.held.values())
        return sum(sizes[-_LAYERS_IN_FLIGHT:])

    def _growth(self, chunk: int, backward: bool) -> tuple[tuple[int, int], tuple[int, int]]:
        """Of the activations and the gradients in one pass: by its end, and at its peak."""
        kept = top = (0, 0)
        for layer in self.chunks[chunk][:: -1 if backward else 1]:
            segment = self._sample.segment(layer, backward)
            top = max(top, (kept[0] + segment.peak[0], kept[1] + segment.peak[1]), key=sum)
            kept = (kept[0] + segment.kept[0], kept[1] + segment.kept[1])
        return kept, top


def stages_of(sample: Sample, layout: Layout, replicas: Replicas) -> list[Stage]:
    parallel = layout.parallel
    chunks = even_chunks(len(sample.standing) - 2, parallel)
    if parallel.balance_stages and parallel.pp > 1 and parallel.virtual_stages == 1:
        chunks = _balanced(sample, chunks)
    return [
        Stage(name, dict(list(enumerate(chunks))[index :: parallel.pp]), sample, replicas)
        for index, name in enumerate(layout.stage_names)
    ]


def _balanced(sample: Sample, even: list[range]) -> list[range]:
    """The last stage has the output layer, so it hands layers to the others if that shortens the longest."""
    passes = [
        [sample.segment(layer, back) for back in (False, True)] for layer in range(len(sample.standing))
    ]
    costs_s = [sum(part.device_s for part in both) for both in passes]

    def longest_s(chunks: list[range]) -> float:
        return max(sum(costs_s[chunk.start : chunk.stop]) for chunk in chunks)

    others, each = len(even) - 1, (len(costs_s) - 2) // len(even)
    choices = [even]
    for handed in range(1, each + 1):
        # The later stages take the odd ones, as they have fewer micro-batches in flight.
        counts = [each + (handed + index) // others for index in range(others)]
        choices.append(chunks_of([*counts, each - handed]))
    best = min(choices, key=longest_s)
    return best if longest_s(best) < (1 - _WORTH_BALANCING) * longest_s(even) else even
