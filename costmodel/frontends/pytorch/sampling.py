"""Tracing a module at as many sizes as its free dimensions need."""

from collections.abc import Mapping
from textwrap import shorten
from typing import Any

import networkx as nx

from costmodel.common.errors import CostModelError, GraphError
from costmodel.frontends.pytorch.assembly import assembled
from costmodel.frontends.pytorch.drafting import Drafts
from costmodel.frontends.pytorch.examples import Examples
from costmodel.frontends.pytorch.free_sizes import Size, Unfit, first_difference, sizes_in
from costmodel.frontends.pytorch.tracing import drafted

_DROPOUT_SETTINGS = ("attention_dropout", "attn_dropout", "attn_drop", "dropout_prob", "dropout")


class FixedSizeError(GraphError):
    """A dimension that was to be free is not."""


def graph_of(module: Any, examples: Examples) -> "nx.DiGraph[str]":
    name = type(module).__name__
    # At a size of 1 a squeeze or a broadcast does what it does at no other.
    sizes = {dimension: max(size, 2) for dimension, size in examples.sizes.items()}
    try:
        first = _drafted(module, examples, sizes)
    except GraphError as error:
        if sizes == examples.sizes:
            raise
        _drafted(module, examples, examples.sizes)
        raise _fixed(name, [d for d in sizes if sizes[d] != examples.sizes[d]], str(error)) from error
    fitted = _fitted(module, examples, sizes, first) if sizes else {}
    graph = assembled(first, list(map(examples.declared_shape, examples.tensors)), fitted)
    graph.graph.update(name=name, default_dims=dict(examples.sizes))
    _note_attention_dropout(graph, module)
    return graph


def _note_attention_dropout(graph: "nx.DiGraph[str]", module: Any) -> None:
    """Attention modules pass on a rate of 0 in eval mode. Their own is where the usual libraries keep it."""
    called = [data for _, data in graph.nodes(data=True) if "call" in data]
    unsure = [
        d for d in called if d["op"] == "Attention" or (d["op"], d["call"]["name"]) == ("Identity", "dropout")
    ]
    owners = dict(module.named_modules()) if unsure else {}
    for data in unsure:
        settings = [getattr(owners.get(data["module"]), name, None) for name in _DROPOUT_SETTINGS]
        rates = [rate for each in settings if isinstance(rate := getattr(each, "p", each), float)]
        if rates and rates[0]:
            data["call"]["drops"] = True


def _drafted(module: Any, examples: Examples, sizes: Mapping[str, int]) -> Drafts:
    try:
        return drafted(module, examples, sizes)
    except CostModelError:
        raise
    except Exception as error:  # The user's forward() may raise anything.
        cause = f"{type(error).__name__}: {shorten(str(error), 240, placeholder=' ...')}"
        raise GraphError(
            f"Cannot trace {type(module).__name__} ({cause}). Check that the examples fit forward()."
        ) from error


def _other_sizes(size: int) -> list[tuple[int, int]]:
    """Pairs to try. Far and uneven ones tell formulas apart best; a model may want multiples, or less."""
    pairs = [(2 * size + 1, 3 * size + 5), (2 * size, 3 * size), (size // 2 + 1, size // 4 + 2)]
    pairs += [(size // 2, 3 * size // 4), (size + 1, size + 2), (size - 1, size - 2)]
    return [pair for pair in pairs if min(pair) > 1 and len({size, *pair}) == 3]


def _fitted(
    module: Any, examples: Examples, sizes: dict[str, int], first: Drafts
) -> dict[tuple[int, int], list[Size]]:
    """Each dimension changes alone in one trace, and all change in the last."""
    name, traces, last = type(module).__name__, [first], {}

    def attempt(changes: Mapping[str, int]) -> str | None:
        try:
            other = _drafted(module, examples, {**sizes, **changes})
        except GraphError as error:
            return str(error).partition(". Check that")[0]
        if (difference := first_difference(first, other)) is None:
            traces.append(other)
        return difference

    for dimension, size in sizes.items():
        causes = []
        for changed, last[dimension] in _other_sizes(size):
            if (cause := attempt({dimension: changed})) is None:
                break
            causes.append(cause)
        else:
            raise _fixed(name, [dimension], causes[0])
    if len(sizes) == 1:
        try:
            return sizes_in(traces, only_multiples=True)
        except Unfit:
            pass
    # Sizes that are equal in the examples must not be so in every trace.
    nearer = {dimension: max(size - 1 - index, 2) for index, (dimension, size) in enumerate(sizes.items())}
    if (cause := attempt(last)) and (nearer == sizes or attempt(nearer)):
        raise _fixed(name, list(sizes), cause)
    try:
        return sizes_in(traces, only_multiples=False)
    except Unfit as unfit:
        raise _fixed(name, list(sizes), str(unfit)) from None


def _fixed(name: str, dimensions: list[str], cause: str) -> FixedSizeError:
    listed = " or ".join(map(repr, dimensions))
    return FixedSizeError(
        f"{name} fixes the size of {listed}: {cause.rstrip('.')}. Leave it fixed, and trace at each size."
    )
