"""Matching the nodes of two versions of a model. Exporters number their nodes, so one edit renames many."""

from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

from costmodel.estimator.result_rows import NodeRow


class Pair(NamedTuple):
    """With one side None it is unmatched, and `level` is ""."""

    after: NodeRow | None
    before: NodeRow | None
    level: str


#: In turn, the most certain first. A key of None matches nothing.
_KEYS: tuple[tuple[str, Callable[[NodeRow], Hashable]], ...] = (
    ("node", lambda n: (n.name, n.op, n.module, n.input_shapes)),
    ("module", lambda n: (n.module, n.op, n.input_shapes) if n.module else None),
    ("node", lambda n: (n.name, n.op, n.module)),
    ("module", lambda n: (n.module, n.op) if n.module else None),
    ("shape", lambda n: (n.op, n.input_shapes, n.output_shapes)),
    ("node", lambda n: (n.name, n.op)),
    ("node", lambda n: (n.name, n.module)),
)


def match_nodes(after: Sequence[NodeRow], before: Sequence[NodeRow]) -> list[Pair]:
    """The baseline's nodes in their order, then the new ones. Equal keys pair up in the graphs' order."""
    partners: dict[str, tuple[NodeRow, str]] = {}
    unmatched = list(after)
    for level, key in _KEYS:
        waiting: dict[Hashable, deque[NodeRow]] = defaultdict(deque)
        for node in before:
            if node.name not in partners and (found := key(node)) is not None:
                waiting[found].append(node)
        nodes, unmatched = unmatched, []
        for node in nodes:
            if alike := waiting.get(key(node)):
                partners[alike.popleft().name] = node, level
            else:
                unmatched.append(node)
    pairs = [(node, partners.get(node.name, (None, ""))) for node in before]
    return [Pair(new, old, level) for old, (new, level) in pairs] + [Pair(new, None, "") for new in unmatched]
