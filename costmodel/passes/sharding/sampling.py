"""Keeping one of each kind of layer, as equal layers cost the same."""

from collections.abc import Collection, Hashable, Sequence
from dataclasses import replace
from typing import NamedTuple

from costmodel.ir.program import Program
from costmodel.ir.step import Step, Value


class Sampled(NamedTuple):
    #: Without the layers that repeat an earlier one.
    program: Program
    #: For each of the model's layers, the one that stands for it.
    standing: list[int]
    #: By name, the weights that several layers read, with those layers.
    shared: dict[str, set[int]]


def one_of_each_layer(program: Program, layer_count: int, *marked: Collection[str]) -> Sampled:
    """Its layers must be numbered. Each of `marked` names weights that are set apart, as trained ones are."""
    layers: list[list[Step]] = [[] for _ in range(layer_count + 2)]
    readers: dict[Value | None, set[int]] = {value: {-1} for value in program.kept}
    for step in program.steps:
        layers[step.layer].append(step)
        for value in (*step.inputs, *step.after):
            readers.setdefault(value, set()).add(step.layer)
    firsts: dict[Hashable, int] = {}
    standing, bypassed = [], dict[Value, Value]()
    dropped_weights: set[Value] = set()
    follows_marked = False
    for number, steps in enumerate(layers):
        layer = _Layer(number, steps, readers, marked)
        first = firsts.setdefault((follows_marked, layer.form), number) if layer.can_be_bypassed() else number
        standing.append(first)
        follows_marked = follows_marked or any(v.name in names for v in layer.read for names in marked)
        if first != number:
            bypassed.update(zip(layer.given, [bypassed.get(v, v) for v in layer.taken], strict=True))
            dropped_weights.update(layer.own)
    kept = [step for step in program.steps if standing[step.layer] == step.layer]
    sample = replace(program, _steps=kept, weights=[w for w in program.weights if w not in dropped_weights])
    sample.sources = {name: value for name, value in sample.sources.items() if value not in dropped_weights}
    present = {value for step in kept for value in (*step.inputs, *step.outputs)}
    sample.values = {name: value for name, value in sample.values.items() if value in present}
    sample = sample.fork()
    sample.substitute(bypassed)
    shared = {w.name: readers[w] for w in sample.weights if len(readers.get(w, ())) > 1}
    return Sampled(sample.freeze(), standing, shared)


class _Layer:
    def __init__(
        self,
        number: int,
        steps: Sequence[Step],
        readers: dict[Value | None, set[int]],
        marked: Sequence[Collection[str]],
    ) -> None:
        made = {value: place for place, value in enumerate(v for step in steps for v in step.outputs)}
        #: What it reads and does not make.
        self.read = [
            v for v in dict.fromkeys(v for step in steps for v in step.inputs) if v and v not in made
        ]
        alone = [v for v in self.read if max(readers[v]) == number and min(readers[v]) >= number - 1]
        #: The activations that only it reads of earlier layers, and those that it hands on.
        self.taken = [value for value in alone if not value.tensor.constant]
        self.given = [value for value in made if not readers.get(value, set()) <= {number}]
        self.own = [value for value in alone if value.tensor.constant and len(readers[value]) == 1]
        self.own += [value for value in made if value.tensor.constant]
        self._handed_to = {reader for value in self.given for reader in readers[value]} - {number}
        self._number = number
        names: dict[Value | None, Hashable] = dict.fromkeys(self.taken, "taken")
        names |= {value: tuple([value.name in chosen for chosen in marked]) for value in self.own}
        names.update(made.items())
        #: Equal for layers that do the same.
        self.form = tuple([(s.node, s.repeats, *[names.get(v, v) for v in s.inputs]) for s in steps])

    def can_be_bypassed(self) -> bool:
        alike = [value.tensor for value in self.taken] == [value.tensor for value in self.given]
        return alike and self._handed_to == {self._number + 1}
