"""The kernels to time on a card: few, but such that each main term of the model decides some of them."""

from collections.abc import Iterator

from costmodel.calibration.gpu.kernel_graphs import (
    AttentionShape,
    ConvShape,
    GemmShape,
    KernelShape,
    VectorShape,
)
from costmodel.calibration.gpu.timing_tables import Row
from costmodel.hardware.spec import Device

_LARGEST_TENSOR_BYTES = 2**29
#: Several operands and a library's workspace must fit beside whatever else is on the card.
_MEMORY_SHARE = 1 / 24
_POINTWISE = ("add", "add_scalar", "relu", "gelu", "tanh")
#: Too small to keep a GPU busy, so that they show the host's time and the launch latency.
_TINY: tuple[KernelShape, ...] = (
    VectorShape("add", 8, 64),
    VectorShape("relu", 8, 64),
    VectorShape("layernorm", 8, 64),
    VectorShape("softmax", 8, 64),
    GemmShape("matmul", 16, 64, 64),
    GemmShape("bmm", 16, 16, 64, 4),
    GemmShape("linear", 16, 64, 64),
    ConvShape("conv", 16, 8, 8, 16, 3, 3, pad_h=1, pad_w=1),
    ConvShape("conv", 16, 8, 8, 16, 1, 1),
)


def kernel_list(device: Device) -> list[Row]:
    """Rows for `fit_card`, which lack only their `latency_us`."""
    narrow = [name for name in ("tf32", "float16", "bfloat16") if not device.peak(name, matrix=True).caveat]
    memory_bytes = device.memory_bytes or _LARGEST_TENSOR_BYTES / _MEMORY_SHARE
    elements = int(min(_LARGEST_TENSOR_BYTES, memory_bytes * _MEMORY_SHARE)) // 4
    rows = []
    for dtype in ("float32", *narrow):
        shapes = list(_products())
        if dtype in ("float32", "float16"):
            shapes += _vectors(elements)
            for timing in ("graph", "loop", "wall"):
                rows += [_row(shape, dtype, timing) for shape in _TINY]
        if dtype == "float16" and device.has_tensor_cores:
            shapes += _attentions()
        rows += [_row(shape, dtype, "graph") for shape in shapes]
        for layout in {"float16": ("nchw", "nhwc"), "bfloat16": ()}.get(dtype, ("nchw",)):
            rows += [_row(shape, dtype, "graph") | {"layout": layout} for shape in _convolutions()]
    return rows


def _row(shape: KernelShape, dtype: str, timing: str) -> Row:
    layout: Row = {"layout": "nchw"} if isinstance(shape, ConvShape) else {}
    return {"runtime": "pytorch", "timing": timing, "dtype": dtype, **shape._asdict(), **layout}


def _products() -> Iterator[KernelShape]:
    for m in (1, 16, 128, 1024, 4096):
        for n, k in ((768, 768), (3072, 768), (1024, 4096), (4096, 4096)):
            yield GemmShape("linear", m, n, k)
    yield from (GemmShape("matmul", 65536, n, k) for n, k in ((64, 64), (256, 64), (96, 384)))
    yield from (GemmShape("matmul", 2048, n, k) for n, k in ((1001, 1024), (1024, 1001)))
    for batch, length in ((12, 128), (96, 197), (64, 512)):
        yield GemmShape("bmm", length, length, 64, batch)
        yield GemmShape("bmm", length, 64, length, batch)


def _convolutions() -> Iterator[KernelShape]:
    for batch in (1, 32):
        yield ConvShape("conv", 3, 224, 224, 64, 7, 7, batch, 2, 2, 3, 3)
        for width, side in ((64, 56), (256, 14), (512, 7)):
            yield ConvShape("conv", width, side, side, 4 * width, 1, 1, batch)
            for stride, groups in ((1, 1), (2, 1), (1, width), (1, width // 8)):
                yield ConvShape("conv", width, side, side, width, 3, 3, batch, stride, stride, 1, 1, groups)
        yield ConvShape("conv", 192, 28, 28, 192, 7, 7, batch, pad_h=3, pad_w=3, groups=192)


def _attentions() -> Iterator[KernelShape]:
    for batch, length, size in ((1, 128, 64), (1, 2048, 128), (32, 197, 64), (8, 1024, 64), (4, 2048, 128)):
        for queries, causal in ((length, 0), (length, 1), (1, 0)):
            yield AttentionShape("attention", queries, length, 16, size, batch, 16, causal)


def _vectors(most_elements: int) -> Iterator[KernelShape]:
    for elements in (most_elements // 512, most_elements // 64, most_elements // 8, most_elements):
        yield from (VectorShape(op, max(elements // 1024, 1), 1024) for op in _POINTWISE)
        for op in ("softmax", "layernorm"):
            yield from (VectorShape(op, max(elements // cols, 1), cols) for cols in (128, 768, 4096))
