"""Matching two lists of kernels: by node, then by op and shape, then by op."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from networkx.utils import UnionFind

from costmodel.estimator.kernel_tables import UNKNOWN_OP
from costmodel.estimator.result import Estimate
from costmodel.ir.tensor import Shape
from costmodel.profiles.kernel_names import SUBGRAPH_OPS, family, stems
from costmodel.profiles.profile import Profile

#: Runtimes drop, move and duplicate these, so two kernels can list one without sharing any work.
_SHIFTING_OPS = frozenset(
    {"Cast", "Dropout", "Expand", "Flatten", "Identity", "Reshape", "Slice", "Squeeze", "Transpose"}
    | {"Unsqueeze", "DequantizeLinear", "DynamicQuantizeLinear", "QuantizeLinear"}
)


@dataclass(frozen=True, eq=False)
class Entry:
    """A kernel of either side."""

    name: str
    op: str
    #: What it is compared as when names and nodes do not help.
    family: str
    time_s: float
    #: Empty where they are not known.
    nodes: tuple[str, ...]
    inserted: bool
    #: How many runs of an op it holds; 0 for a second kernel of the same run.
    calls: int
    input_shapes: tuple[Shape, ...]
    output_shapes: tuple[Shape, ...]


def predicted_entries(estimate: Estimate) -> list[Entry]:
    """Waiting for the host lies between kernels, as a profiler sees it."""
    entries = [_entry(row, estimate._running_s(row), row.nodes) for row in estimate.rows("kernels")]
    if estimate.runtime != "onnxruntime":
        return entries
    # An If that is decided has no kernel of its own, but the profiler times it round those of its branch.
    holders = [node for node in estimate.rows("nodes") if node.op in SUBGRAPH_OPS and not node.kernel]
    return entries + [Entry(n.name, n.op, family(n.op), 0.0, (n.name,), False, 1, (), ()) for n in holders]


def measured_entries(profile: Profile, estimate: Estimate | None = None) -> list[Entry]:
    """With `estimate`, each kernel's nodes are those of its graph, found by name where need be."""
    rows: Iterable[Any] = profile.kernels.itertuples()
    if estimate is None:
        # Two runs of one model name their kernels alike.
        return [_entry(row, row.time_s, row.nodes or _own_name(row)) for row in rows]
    names = _Names(estimate)
    return [_entry(row, row.time_s, names.nodes_of(row)) for row in rows]


def _own_name(row: Any) -> tuple[str, ...]:
    """Nothing for a row that is the total of an op, or a PyTorch kernel, whose name many calls share."""
    return () if row.name == row.op or "::" in row.op or row.name.startswith(f"{row.op} ") else (row.name,)


def _entry(row: Any, time_s: float, nodes: tuple[str, ...]) -> Entry:
    return Entry(
        name=row.name,
        op=row.op,
        family=family(row.op),
        time_s=time_s,
        nodes=nodes,
        inserted=row.inserted,
        calls=0 if row.inserted and "::" in row.op else row.repeats,
        input_shapes=row.input_shapes,
        output_shapes=row.output_shapes,
    )


class _Names:
    """Profilers name a kernel after a node, after a tensor, or as the runtime's own rewrite did."""

    def __init__(self, estimate: Estimate) -> None:
        kernels = [kernel for kernel in estimate.rows("kernels") if not kernel.inserted]
        self._nodes = {node.name for node in estimate.rows("nodes") if node.op not in ("Input", "Weight")}
        self._kernels = {(kernel.name, family(kernel.op)): kernel.nodes for kernel in kernels}
        self._tensors = {name: kernel.nodes for kernel in kernels for name in kernel.outputs}

    def nodes_of(self, row: Any) -> tuple[str, ...]:
        if known := tuple(name for name in row.nodes if name in self._nodes):
            return known
        for stem in (stem for name in _own_name(row) for stem in stems(name)):
            if (stem, family(row.op)) in self._kernels:
                return tuple(self._kernels[stem, family(row.op)])
            if stem in self._nodes:
                return (stem,)
            if stem in self._tensors:
                return tuple(self._tensors[stem])
        return ()


class Group(NamedTuple):
    """Kernels that do the same work. With one side empty it is unmatched, and `level` is ""."""

    predicted: list[Entry]
    measured: list[Entry]
    level: str


Key = Callable[[Entry], Hashable | None]


def _by_shapes(inputs: int, outputs: int) -> Key:
    def key(entry: Entry) -> Hashable | None:
        if (inputs and not entry.input_shapes) or (outputs and not entry.output_shapes):
            return None
        return entry.family, entry.input_shapes[:inputs], entry.output_shapes[:outputs]

    return key


def match_kernels(
    predicted: Sequence[Entry], measured: Sequence[Entry], node_ops: Mapping[str, str]
) -> list[Group]:
    """Every kernel of both sides, in exactly one group. Groups come in the measured order."""
    matcher = _Matcher(predicted, measured)
    matcher.pair(lambda entry: (entry.family, entry.nodes[0]) if entry.nodes else None, "node")
    matcher.pair_by_any_node()
    matcher.share_work(lambda node: node_ops.get(node) not in _SHIFTING_OPS)
    matcher.pair(_by_shapes(1, 1), "shape")
    matcher.attach_fused()
    for inputs, outputs in ((1, 1), (2, 0), (1, 0), (0, 1)):
        matcher.pool(_by_shapes(inputs, outputs), "shape", same_calls=True)
    matcher.pool(lambda entry: None if entry.family == UNKNOWN_OP else entry.family, "op", same_calls=False)
    return matcher.groups()


def _index(
    entries: Iterable[Entry], keys: Callable[[Entry], Iterable[Hashable]]
) -> dict[Hashable, list[Entry]]:
    found: dict[Hashable, list[Entry]] = {}
    for entry in entries:
        for key in keys(entry):
            if key is not None:
                found.setdefault(key, []).append(entry)
    return found


def _own_work(entry: Entry) -> tuple[str, ...]:
    return () if entry.inserted else entry.nodes


class _Matcher:
    def __init__(self, predicted: Sequence[Entry], measured: Sequence[Entry]) -> None:
        self.predicted, self.measured = predicted, measured
        self.sets: UnionFind[Entry] = UnionFind()
        self.levels: dict[Entry, str] = {}

    def _link(self, entries: Sequence[Entry], level: str) -> None:
        self.sets.union(*entries)
        for entry in entries:
            self.levels.setdefault(entry, level)

    def _free(self, side: Sequence[Entry]) -> list[Entry]:
        return [entry for entry in side if entry not in self.levels]

    def share_work(self, counts: Callable[[str], bool]) -> None:
        """Where the sides fuse differently, all the kernels that compute one node belong together."""
        predicted, paired = _index(self.predicted, _own_work), set(self.levels)
        for node, measured in _index(self.measured, _own_work).items():
            if node in predicted and counts(str(node)) and not paired.issuperset(predicted[node] + measured):
                self._link(predicted[node] + measured, "node")

    def pair(self, key: Key, level: str) -> None:
        """One to one, in run order, for kernels whose nodes are known."""
        predicted = _index(self._free(self.predicted), lambda entry: [key(entry)])
        traced = [entry for entry in self._free(self.measured) if entry.nodes]
        for found, measured in _index(traced, lambda entry: [key(entry)]).items():
            for both in zip(predicted.get(found, ()), measured, strict=False):
                self._link(both, level)

    def pair_by_any_node(self) -> None:
        predicted = _index(self._free(self.predicted), lambda entry: entry.nodes)
        for entry in self._free(self.measured):
            alike = (other for node in entry.nodes for other in self._free(predicted.get(node, ())))
            if partner := next((other for other in alike if other.family == entry.family), None):
                self._link([partner, entry], "node")

    def attach_fused(self) -> None:
        """A kernel that the other side has no match for joins the one that it was fused into there."""
        for side, other_side in ((self.measured, self.predicted), (self.predicted, self.measured)):
            owners = _index(other_side, _own_work)
            for entry in self._free(side):
                if owner := next((owners[node][0] for node in _own_work(entry) if node in owners), None):
                    self._link([owner, entry], "node")

    def pool(self, key: Key, level: str, same_calls: bool) -> None:
        """Many to many, for measured kernels whose nodes are not known."""
        predicted = _index(self._free(self.predicted), lambda entry: [key(entry)])
        untraced = [entry for entry in self._free(self.measured) if not entry.nodes]
        for found, measured in _index(untraced, lambda entry: [key(entry)]).items():
            calls = [sum(entry.calls for entry in side) for side in (predicted.get(found, ()), measured)]
            if found in predicted and (not same_calls or calls[0] == calls[1]):
                self._link(predicted[found] + measured, level)

    def groups(self) -> list[Group]:
        groups: dict[Hashable, Group] = {}
        for side, entries in (("measured", self.measured), ("predicted", self.predicted)):
            for entry in entries:
                group = groups.setdefault(self.sets[entry], Group([], [], self.levels.get(entry, "")))
                getattr(group, side).append(entry)
        return list(groups.values())
