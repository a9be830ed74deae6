"""Making each call that an exporter spelled out one operator, so that it gets the gradient of that call."""

from math import prod
from typing import Any

from costmodel.ir.patterns import Match
from costmodel.ir.program import Program
from costmodel.ir.step import Step, Value, derived, made_constant
from costmodel.ops.fusion import operands_of
from costmodel.passes.composites import is_decomposed_sdpa
from costmodel.runtimes.gpu.calls import find_calls

#: An operator, its operands and its attributes.
_Call = tuple[str, list[Value | None], dict[str, Any]]
_OF_ONE_OPERAND = {
    "Gelu": "Gelu",
    "Silu": "Swish",
    "Mish": "Mish",
    "HardSwish": "HardSwish",
    "Rsqrt": "costmodel.Rsqrt",
}


def recognise_calls(program: Program) -> None:
    _join_unbinds(program)
    for name, found in list(find_calls(program, is_decomposed_sdpa)):
        # In a traced graph, arithmetic that the model's code spelled out stays as many calls.
        if len({call.id for step in found.steps if (call := program.calls.get(step.name))}) > 1:
            continue
        if not any(step.folded for step in found.steps) and (whole := _as_one_operator(program, name, found)):
            # The last of a traced call's nodes has what is known of the call.
            last = found.steps[-1]
            program.fuse(found.led_by("main"), *whole, last.name if program.calls else "", last.outputs)


def _join_unbinds(program: Program) -> None:
    """`unbind` comes as a cut for each part, but its gradient stacks theirs, and pads none with zeros."""
    siblings: dict[tuple[Value, int], list[Step]] = {}
    for step in program.steps_of("Gather" if program.calls else "Slice"):
        call, source = program.calls.get(step.name), step.input(0)
        axes = (step.attrs.get("axis", 0),) if call else step.ints(3, "axes") or ()
        if len(axes) == 1 and not step.is_static and (call is None or call.name == "unbind"):
            siblings.setdefault((source, axes[0] % len(source.tensor.shape)), []).append(step)
    for (source, axis), cuts in siblings.items():
        shape = source.tensor.shape
        if not 1 < len(cuts) == shape[axis] or {s.output.tensor.size * len(cuts) for s in cuts} != {
            prod(shape)
        }:
            continue
        parts = [derived(cut.output, "part", (*shape[:axis], 1, *shape[axis + 1 :])) for cut in cuts]
        program.add(cuts[0], "Split", f"{cuts[0].name}:parts", [source], parts, {"axis": axis}, False)
        for cut, part in zip(cuts, parts, strict=True):
            program.fuse([cut], "Reshape", [part])


def _as_one_operator(program: Program, name: str, found: Match) -> _Call | None:
    """None where its parts already have the call's gradient, as a product and its bias do."""
    if name in _OF_ONE_OPERAND:
        return _OF_ONE_OPERAND[name], [found.values["x"]], {}
    if name == "LayerNormalization":
        return _layer_norm(found)
    if name == "GroupNormalization":
        weights = [v for step in found.steps[-2:] for v in step.inputs if v and v.tensor.constant]
        groups = found.values["main"].tensor.shape[1]
        return name, [found.values["x"], *weights], {"num_groups": groups}
    return _attention(program, found) if name == "Attention" else None


def _layer_norm(found: Match) -> _Call | None:
    source, means = found.values["x"], found.values["mean"].tensor.shape
    shape = source.tensor.shape
    axis = next((axis for axis, size in enumerate(means) if size != shape[axis]), None)
    if axis is None or set(means[axis:]) != {1}:
        return None
    scale = found.values.get("scale") or made_constant("one", source.tensor.dtype, ())
    return "LayerNormalization", [source, scale, found.values.get("shift")], {"axis": axis}


def _attention(program: Program, found: Match) -> _Call | None:
    query, turned, value = (found.values[name] for name in ("query", "key", "value"))
    shapes = [operand.tensor.shape for operand in (query, turned, value)]
    if {len(shape) for shape in shapes} != {4} or len({shape[:2] for shape in shapes}) > 1:
        return None
    (*leading, size, keys), main = shapes[1], found.step("main")
    key = derived(turned, "keys", (*leading, keys, size))
    program.add(main, "Transpose", f"{main.name}:keys", [turned], [key], {"perm": (0, 1, 3, 2)}, False)
    masks = [v for v in operands_of(found.steps) if v not in (query, turned, value) and v.tensor.size > 1]
    return "Attention", [query, key, value, *masks[:1]], {}
