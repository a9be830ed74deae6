"""Binding onnxruntime's generation operators, which hold a decoder as a subgraph.

The prompt or the encoder runs once. The decoder is then a loop's body, with its cache at the mean length.
onnxruntime fixes the names of the subgraphs' inputs, so they are fed by name.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from costmodel.binding.scope import merged_guesses
from costmodel.binding.subgraphs import Bound, Parent, scalar_of
from costmodel.common.caveats import Caveat, Reason
from costmodel.frontends.checked_graph import CheckedGraph, Source
from costmodel.ir.node import Node
from costmodel.ir.step import Value
from costmodel.ir.stored_tensors import known_tensor
from costmodel.ir.tensor import Shape, Tensor, tensor

#: Positions among the operands of the two beam searches.
_BEAMS, _RETURNED, _FORCED_IDS, _KEPT_HEADS = 3, 4, 10, 12


class _Search(NamedTuple):
    batch: int
    beams: int
    returned: int
    #: The tokens that each sequence starts with, and ends with.
    start: int
    end: int
    #: Operands whose values had to be assumed, with what was assumed.
    assumed: dict[str, int]


def _operand(parent: Parent, index: int) -> Value | None:
    is_there = index < 2 or parent.operator.op.endswith("BeamSearch")
    return next(iter(parent.operands[index:]), None) if is_there else None


def _search_of(parent: Parent, has_encoder: bool) -> _Search:
    prompt, forced, assumed = _operand(parent, 0), _operand(parent, _FORCED_IDS), {}
    if prompt is None or len(prompt.tensor.shape) < 2 or _operand(parent, 1) is None:
        raise parent.error("it needs a batch of prompts, and max_length")

    def setting(index: int, default: int) -> int:
        operand = _operand(parent, index)
        known = scalar_of(operand)
        if operand and known is None:
            assumed[operand.name] = default
        if known is not None and known < 1:
            raise parent.error(f"its operand {index} must be 1 or more, not {known}")
        return known or default

    start = (forced.tensor.shape[-1] if forced else 1) if has_encoder else prompt.tensor.shape[1]
    end = setting(1, start + 2)
    if end <= start:
        raise parent.error(f"max_length is {end}, but its sequences start with {start} tokens")
    return _Search(prompt.tensor.shape[0], setting(_BEAMS, 1), setting(_RETURNED, 1), start, end, assumed)


def _inputs(body: CheckedGraph) -> list[Source]:
    sources = {source.tensor: source for source in body.sources}
    return [sources[name] for name in body.inputs]


def _decoder_feeds(
    parent: Parent, body: CheckedGraph, search: _Search, tokens: int, past: int, encoded: Mapping[str, Tensor]
) -> list[Tensor]:
    """What a decoder takes for `tokens` new tokens after `past` earlier ones."""
    rows = search.batch * search.beams
    places = search.end if "past_sequence_length" in body.inputs else past
    numbers = {"past_sequence_length": past, "beam_width": search.beams}
    shapes: dict[str, Shape] = {
        **{name: (rows, *held.shape[1:]) for name, held in encoded.items() if "self" not in name},
        "input_ids": (rows, tokens),
        "position_ids": (rows, tokens),
        "attention_mask": (rows, past + tokens),
        "cache_indirection": (search.batch, search.beams, search.end),
    }
    feeds = []
    for source in _inputs(body):
        name, declared = source.tensor, source.shape or ()
        if name in numbers:
            feeds.append(known_tensor(source.dtype, np.array([numbers[name]], source.dtype), False))
        elif shape := shapes.get(name.replace("past", "present")):
            feeds.append(tensor(source.dtype, shape))
        elif name.startswith("past") and len(declared) in (4, 5):
            heads, _, size = declared[-3:]
            if not (isinstance(heads, int) and isinstance(size, int)):
                raise parent.error(
                    f"its cache {name!r} must declare its heads and their size, not {declared}"
                )
            feeds.append(tensor(source.dtype, (2, rows, heads, places, size)[-len(declared) :]))
        else:
            raise parent.error(f"its decoder takes {name!r}, which onnxruntime does not feed")
    return feeds


def _encoder_feeds(body: CheckedGraph, search: _Search, prompt: Tensor) -> list[Tensor]:
    shapes = {"decoder_input_ids": (search.batch, search.start), "encoder_attention_mask": prompt.shape[:2]}
    return [tensor(source.dtype, shapes.get(source.tensor, prompt.shape)) for source in _inputs(body)]


def _run(parent: Parent, part: str, body: CheckedGraph, inputs: list[Value], gates: list[Value]) -> Bound:
    """Each run has a name of its own, since one subgraph may serve two."""
    inner = replace(parent, definition=replace(parent.definition, name=f"{parent.definition.name}/{part}"))
    return inner.bind(body, inputs, gates, tensor_prefix=f"{inner.name}/")


def _handed_over(parent: Parent, first: Bound, decoder: CheckedGraph, feeds: list[Tensor]) -> list[Value]:
    """A step that makes the decoder's inputs from the first run's results, so that they take memory."""
    name, shared = f"{parent.definition.name}/feeds", parent.operator
    definition = replace(parent.definition, name=name, outputs=tuple(f"{name}/{n}" for n in decoder.inputs))
    operands = tuple(value.tensor for value in first.outputs)
    attrs = {"stacked_bytes": sum(operand.bytes for operand in operands[1:])}
    node = Node(shared.op, shared.domain, shared.opset, attrs, operands, tuple(feeds))
    guesses = merged_guesses(first.outputs, parent.scope.guesses)
    step = parent.binder.add_step(
        parent.scope, definition, node, [*first.outputs], guesses, None, shared.qualified
    )
    return list(step.outputs)


def _decode(parent: Parent, first: Bound, shares_weights: bool, feeds: list[Tensor]) -> Bound:
    decoder = parent.body("decoder")
    inputs = _handed_over(parent, first, decoder, feeds)
    if shares_weights:
        names = [source.tensor for source in decoder.sources if source.op == "Weight"]
        stored = {n: value for n in names if (value := first.trace.values.get(f"{parent.name}/prompt/{n}"))}
        sources = [source for source in decoder.sources if source.op != "Weight"]
        decoder = replace(decoder, sources=sources, inputs=[*decoder.inputs, *stored])
        inputs = [*inputs, *stored.values()]
    bound = _run(parent, "decoder", decoder, inputs, first.outputs[:1])
    if shares_weights:
        bound.trace.weights.clear()
    return Bound(bound.trace, bound.outputs + inputs[: len(feeds)])


def _results(parent: Parent, search: _Search, logits: Tensor, encoded: Mapping[str, Tensor]) -> list[Tensor]:
    batch, beams, returned, start, end, _ = search
    stated = parent.operator.attrs.get("vocab_size", -1)
    words = stated if stated > 0 else logits.shape[-1]
    if not parent.operator.op.endswith("BeamSearch"):
        return [tensor("int32", (batch, end)), tensor(logits.dtype, (batch, words))]
    results = [
        tensor("int32", (batch, returned, end)),
        tensor(logits.dtype, (batch, returned)),
        tensor(logits.dtype, (end - start, batch, beams, words)),
    ]
    if keys := [held.shape for name, held in encoded.items() if "key_cross" in name]:
        kept = _operand(parent, _KEPT_HEADS)
        heads = kept.tensor.shape[0] if kept else len(keys) * keys[0][1]
        results += [
            tensor("float32", (batch, returned, heads, end - start, keys[0][2])),
            tensor(logits.dtype, (batch,)),
        ]
    return results


def _doubt(parent: Parent, search: _Search, past: int) -> Caveat:
    detail = f"{parent.name!r} is charged {search.end - search.start:,} new tokens, with no early end"
    detail += f" and the cache at its mean length of {past:,}"
    if not search.assumed:
        return Caveat(
            Reason.APPROXIMATE_WORK, detail, "give the length that you expect as max_length in values="
        )
    detail += ", taking " + " and ".join(f"{name!r} as {value}" for name, value in search.assumed.items())
    fix = "values={" + ", ".join(f"{name!r}: N" for name in search.assumed) + "}"
    return Caveat(Reason.UNKNOWN_TRIP_COUNT, detail, fix)


def bind_generation(parent: Parent) -> None:
    decoder, bodies = parent.body("decoder"), parent.definition.bodies or {}
    encoder = bodies.get("encoder")
    search, given = _search_of(parent, encoder is not None), [value for value in parent.operands if value]
    opening = encoder or bodies.get("init_decoder", decoder)
    if not (opening.outputs and decoder.outputs and decoder.inputs):
        raise parent.error("its subgraphs must take tokens and return logits")
    if encoder:
        feeds = _encoder_feeds(encoder, search, given[0].tensor)
    else:
        feeds = _decoder_feeds(parent, opening, search, search.start, 0, {})
    part = "encoder" if encoder else "prompt"
    inputs = [
        Value(f"{parent.name}/{part}/{name}", feed) for name, feed in zip(opening.inputs, feeds, strict=True)
    ]
    first = _run(parent, part, opening, inputs, given)
    named = zip((*opening.inputs, *opening.outputs), (*inputs, *first.outputs), strict=True)
    encoded = {name: value.tensor for name, value in named} if encoder else {}

    # An encoder that gives no logits leaves the first token to the decoder too.
    first_past = search.start - ("logits" not in opening.outputs)
    trips, past = search.end - 1 - first_past, (first_past + search.end - 1) // 2
    doubt, in_doubt = _doubt(parent, search, past), bool(search.assumed)
    if not trips:
        parent.close(first, _results(parent, search, first.outputs[0].tensor, encoded), 1, doubt, in_doubt)
        return
    parent.scope.trace.absorb(first.trace, f"{parent.name}/")
    # An encoder's decoder is given the whole sequence each time, unless it declares one token.
    whole = encoder is not None and (_inputs(decoder)[0].shape or ())[1:] != (1,)
    feeds = _decoder_feeds(parent, decoder, search, past + 1 if whole else 1, past, encoded)
    bound = _decode(parent, first, opening is decoder, feeds)
    logits, *presents = (value.tensor for value in bound.outputs[: len(decoder.outputs)])
    # After each token the scores are ranked, and beams take over the caches of those that they continue.
    reorders = search.beams > 1 and "cache_indirection" not in decoder.inputs
    moved = logits.bytes + sum(present.bytes for present in presents) * reorders
    parent.close(bound, _results(parent, search, logits, encoded), trips, doubt, in_doubt, moved * trips)
