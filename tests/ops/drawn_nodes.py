"""Seeded random nodes of operators whose output shapes take arithmetic: (op, operands, outputs, attrs)."""

import numpy as np


def ones(*shape, dtype="float32"):
    return np.ones(shape, dtype)


def ints(values):
    return np.array(values, "int64")


def some(draw, count, low, high):
    return [draw.randint(low, high) for _ in range(count)]


def window(draw, rank, dilated=True):
    kernel = some(draw, rank, 1, 4)
    attrs = {"kernel_shape": kernel, "strides": some(draw, rank, 1, 4)}
    if draw.random() < 0.3:
        attrs["auto_pad"] = draw.choice(["SAME_UPPER", "SAME_LOWER", "VALID"])
    else:
        attrs["pads"] = [draw.randrange(size) for size in kernel * 2]
    if dilated and draw.random() < 0.4:
        attrs["dilations"] = some(draw, rank, 1, 3)
    return attrs


def pool(draw, opset):
    op, rank = draw.choice(["MaxPool", "AveragePool", "LpPool"]), draw.randint(1, 3)
    attrs = window(draw, rank, opset >= {"MaxPool": 10, "AveragePool": 19, "LpPool": 18}[op])
    if opset >= (18 if op == "LpPool" else 10):
        attrs["ceil_mode"] = draw.randint(0, 1)
    if attrs.get("auto_pad", "").startswith("SAME"):
        # onnxruntime pads as if there were no dilation, against the standard, which we follow.
        attrs.pop("dilations", None)
    outputs = draw.randint(1, 2) if op == "MaxPool" and opset >= 8 else 1
    return op, [ones(2, 3, *some(draw, rank, 1, 12))], outputs, attrs


def convolution(draw, opset):
    rank, groups = draw.randint(1, 3), draw.randint(1, 2)
    attrs = window(draw, rank) | {"group": groups}
    image, filters = (2, 2 * groups, *some(draw, rank, 1, 12)), (3 * groups, 2, *attrs["kernel_shape"])
    if opset >= 10 and draw.random() < 0.3:
        return "ConvInteger", [ones(*image, dtype="uint8"), ones(*filters, dtype="uint8")], 1, attrs
    return "Conv", [ones(*image), ones(*filters)], 1, attrs


def transposed_convolution(draw, opset):
    rank, groups = draw.randint(1, 3), draw.randint(1, 2)
    attrs, space = window(draw, rank) | {"group": groups}, some(draw, rank, 1, 8)
    if draw.random() < 0.4:
        attrs["output_padding"] = [draw.randrange(stride) for stride in attrs["strides"]]
    if draw.random() < 0.3:
        attrs["output_shape"] = [
            size * s - draw.randint(0, 1) for size, s in zip(space, attrs["strides"], strict=True)
        ]
    operands = [ones(2, 2 * groups, *space), ones(2 * groups, 3, *attrs["kernel_shape"])]
    return "ConvTranspose", operands, 1, attrs


def resize(draw, opset):
    image, attrs = ones(1, 2, *some(draw, 2, 1, 60)), {"mode": draw.choice(["nearest", "linear"])}
    factors = [0.1, 0.3, 1 / 3, 0.5, 0.6, 0.7, 0.9, 1, 1.1, 1.3, 1.5, 5 / 3, 1.7, 2, 2.3]
    scales = np.array([1, 1, *draw.choices(factors, k=2)], "float32")
    if opset < 9:
        return "Upsample", [image], 1, attrs | {"scales": scales.tolist()}
    if opset < 11:
        return "Upsample" if opset == 9 else "Resize", [image, scales], 1, attrs
    sizes, region = ints([1, 2, *some(draw, 2, 1, 60)]), ones(0)
    if opset >= 18 and draw.random() < 0.6:
        scales, sizes = scales[2:], sizes[2:]
        attrs["axes"] = draw.choice([[2, 3], [3, 2]])
        attrs["keep_aspect_ratio_policy"] = draw.choice(["stretch", "not_larger", "not_smaller"])
    elif draw.random() < 0.2:
        region = np.array([0, 0, 0.25, 0, 1, 1, 0.75, 0.5], "float32")
        attrs["coordinate_transformation_mode"] = "tf_crop_and_resize"
    if draw.random() < 0.5:
        attrs.pop("keep_aspect_ratio_policy", None)
        return "Resize", [image, region, scales], 1, attrs
    return "Resize", [image, region, ones(0) if opset < 13 else None, sizes], 1, attrs


def sliced(draw, opset):
    data, axes = ones(*some(draw, 3, 0, 7)), [a - draw.choice([0, 3]) for a in draw.sample(range(3), 2)]
    edges = [*range(-9, 10), 2**63 - 1, -(2**63), 2**31 - 1]
    starts, ends = draw.choices(edges, k=2), draw.choices(edges, k=2)
    if opset < 10:
        return "Slice", [data], 1, {"starts": starts, "ends": ends, "axes": [axis % 3 for axis in axes]}
    steps = draw.choices([1, 1, 2, 3, -1, -2], k=2)
    return "Slice", [data, *map(ints, (starts, ends, axes, steps))], 1, {}


def padded(draw, opset):
    data, pads = ones(*some(draw, 3, 3, 7)), some(draw, 6, -1, 2)
    attrs = {"mode": draw.choice(["constant", "reflect", "edge"])}
    if opset < 11:
        return "Pad", [data], 1, attrs | {"pads": pads}
    if opset >= 18 and draw.random() < 0.5:
        return "Pad", [data, ints(pads[:4]), None, ints([draw.choice([-1, 1]), 0])], 1, attrs
    return "Pad", [data, ints(pads)], 1, attrs


def split(draw, opset):
    parts, attrs = some(draw, draw.randint(1, 4), 0, 4), {"axis": draw.choice([1, -1])}
    data = ones(2, sum(parts))
    if draw.random() < 0.5:
        return "Split", [data], len(parts), attrs | ({"num_outputs": len(parts)} if opset >= 18 else {})
    if opset < 13:
        return "Split", [data], len(parts), attrs | {"split": parts}
    return "Split", [data, ints(parts)], len(parts), attrs


def along_axes(draw, opset):
    op = draw.choice(["ReduceSum", "ReduceMean", "ReduceMax", "Squeeze", "Unsqueeze"])
    data = ones(*some(draw, 3, 1, 2))
    axes = [
        axis - 3 * (opset >= 11 and draw.random() < 0.5) for axis in draw.sample(range(3), draw.randint(0, 2))
    ]
    attrs = {"keepdims": draw.randint(0, 1)} if op.startswith("Reduce") else {}
    if opset < (18 if op in ("ReduceMean", "ReduceMax") else 13):
        return op, [data], 1, attrs | ({"axes": axes} if axes else {})
    if attrs:
        attrs["noop_with_empty_axes"] = draw.randint(0, 1)
    return op, [data, ints(axes)] if axes or draw.random() < 0.5 else [data], 1, attrs


def counted(draw, opset):
    dtype = draw.choice(["int64", "float32"])
    unit = 1 if dtype == "int64" else draw.choice([0.1, 0.3, 1])
    numbers = [*some(draw, 2, -20, 20), draw.choice([-3, -1, 1, 2, 7])]
    return "Range", [np.array(number * unit, dtype) for number in numbers], 1, {}


def contracted(draw, opset):
    size = dict(zip("abcd", some(draw, 4, 2, 5), strict=True))
    terms = ["".join(draw.sample("abcd", draw.randint(1, 3))) for _ in range(draw.randint(1, 3))]
    used = sorted(set("".join(terms)))
    output = draw.choice(["", "->" + "".join(draw.sample(used, draw.randint(0, len(used))))])
    operands = [ones(*(draw.choice([1, size[label], size[label]]) for label in term)) for term in terms]
    return "Einsum", operands, 1, {"equation": ",".join(terms) + output}


def unpooled(draw, opset):
    attrs, shape = window(draw, 2, dilated=False), (1, 2, *some(draw, 2, 2, 6))
    attrs.pop("auto_pad", None)
    return "MaxUnpool", [ones(*shape), np.zeros(shape, "int64")], 1, attrs


def transformed(draw, opset):
    signal, attrs = ones(2, draw.randint(8, 30), 1), {"onesided": draw.randint(0, 1)}
    length = ints(draw.randint(2, 8))
    if draw.random() < 0.5:
        return "STFT", [signal, ints(draw.randint(1, 5)), None, length], 1, attrs
    return "DFT", [signal, length][: draw.randint(1, 2)], 1, attrs


#: Each drawer, and the first opset that has its operators.
DRAWERS = {
    **dict.fromkeys(
        [pool, convolution, transposed_convolution, resize, sliced, padded, split, along_axes], 7
    ),
    unpooled: 9,
    counted: 11,
    contracted: 12,
    transformed: 17,
}
