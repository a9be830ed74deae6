"""Views, copies and look-ups."""

from typing import Any

from costmodel.ir.node import Node
from costmodel.measuring.pytorch.calls.table import (
    Call,
    known_ints,
    known_number,
    last_axis_first,
    optional_ints,
    translates,
)


@translates("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Identity", "Dropout")
def reshape(torch: Any, node: Node) -> Call:
    shape = node.outputs[0].shape
    return lambda x, *_: x.reshape(shape)


@translates("Expand")
def expand(torch: Any, node: Node) -> Call:
    shape = node.outputs[0].shape
    return lambda x, _: x.expand(shape)


@translates("Tile")
def tile(torch: Any, node: Node) -> Call:
    repeats = known_ints(node, 1)
    return lambda x, _: x.repeat(repeats)


@translates("Transpose")
def transpose(torch: Any, node: Node) -> Call:
    order = node.attrs.get("perm", tuple(reversed(range(len(node.input(0).shape)))))
    return lambda x: x.permute(order)


@translates("Concat")
def concat(torch: Any, node: Node) -> Call:
    return lambda *parts: torch.cat(parts, node.attrs["axis"])


@translates("Split")
def split(torch: Any, node: Node) -> Call:
    axis = node.attrs.get("axis", 0)
    sizes = [part.shape[axis] for part in node.outputs]
    return lambda x, *_: x.split(sizes, axis)


@translates("Slice")
def slice_(torch: Any, node: Node) -> Call:
    starts, ends = known_ints(node, 1, "starts"), known_ints(node, 2, "ends")
    axes = optional_ints(node, 3, "axes", tuple(range(len(starts))))
    steps = optional_ints(node, 4, "steps", (1,) * len(starts))
    index = [slice(None)] * len(node.input(0).shape)
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        index[axis] = slice(*slice(start, end, step).indices(node.input(0).shape[axis]))
    return lambda x, *_: x[tuple(index)]


@translates("Gather")
def gather(torch: Any, node: Node) -> Call:
    table, indices = node.input(0), node.input(1)
    axis = node.attrs.get("axis", 0) % len(table.shape)
    if not indices.shape and indices.value is not None:
        position = int(indices.value)
        return lambda x, _: x.select(axis, position)
    if len(table.shape) == 2 and axis == 0:
        return lambda x, rows: torch.nn.functional.embedding(rows, x)
    return lambda x, chosen: x[(slice(None),) * axis + (chosen,)]


@translates("Pad")
def pad(torch: Any, node: Node) -> Call:
    widths = last_axis_first(known_ints(node, 1, "pads"))
    if node.attrs.get("mode", "constant") == "constant":
        filling = known_number(node, 2, "value")
        return lambda x, *_: torch.nn.functional.pad(x, widths, value=filling)
    mode = {"edge": "replicate", "wrap": "circular"}.get(node.attrs["mode"], "reflect")
    return lambda x, *_: torch.nn.functional.pad(x, widths[:-4], mode)


@translates("Resize", "Upsample")
def resize(torch: Any, node: Node) -> Call:
    size, mode = node.outputs[0].shape[2:], node.attrs.get("mode", "nearest")
    if mode != "nearest":
        mode = {2: "bi", 3: "tri"}.get(len(size), "") + mode
    return lambda x, *_: torch.nn.functional.interpolate(x, size, mode=mode)


@translates("GatherElements")
def gather_elements(torch: Any, node: Node) -> Call:
    return lambda x, chosen: torch.gather(x, node.attrs.get("axis", 0), chosen.long())


@translates("GatherND")
def gather_points(torch: Any, node: Node) -> Call:
    if node.attrs.get("batch_dims"):
        raise ValueError("PyTorch's indexing has no batch dimensions")
    return lambda x, points: x[points.unbind(-1)]


@translates("DepthToSpace", "SpaceToDepth")
def shuffle(torch: Any, node: Node) -> Call:
    """Either order of the channels costs the same."""
    function = torch.pixel_shuffle if node.op == "DepthToSpace" else torch.pixel_unshuffle
    return lambda x: function(x, node.attrs["blocksize"])
