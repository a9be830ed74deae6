"""Which executions the tensorrt backend replays as a CUDA graph, rather than launching each kernel."""

from collections.abc import Mapping
from typing import NamedTuple

from costmodel.common.errors import FileError
from costmodel.serving.triton.batch_times import Shapes
from costmodel.serving.triton.config import Message, ModelConfig

_SIZES_WITHOUT_A_SCHEDULER = (1, 2, 3, 4, 6, 8, 12, 16)


class CapturedGraph(NamedTuple):
    """It serves every execution between its two bounds, and always does the work of the upper one."""

    batch_size: int
    #: Empty: the shapes that the engine was optimised for.
    shapes: Shapes
    least_batch_size: int
    least_shapes: Shapes

    def serves(self, batch_size: int, dims: Mapping[str, tuple[int, ...]]) -> bool:
        least = dict(self.least_shapes)
        return self.least_batch_size <= batch_size <= self.batch_size and all(
            len(dims.get(name, ())) == len(most)
            and all(
                low <= size <= high for low, size, high in zip(least[name], dims[name], most, strict=True)
            )
            for name, most in self.shapes
        )


class CudaGraphs(NamedTuple):
    is_on: bool = False
    #: What is captured, or would be with `graphs: true`; the smallest first.
    captured: tuple[CapturedGraph, ...] = ()

    def serving(
        self, batch_size: int, dims: Mapping[str, tuple[int, ...]], shapes_vary: bool
    ) -> CapturedGraph | None:
        """Of requests that vary in shape, nobody knows which has the shape that the engine was built for."""
        usable = (graph for graph in self.captured if graph.shapes or not shapes_vary)
        return next((graph for graph in usable if graph.serves(batch_size, dims)), None)


def cuda_graphs_of(config: ModelConfig, is_on: bool) -> CudaGraphs:
    message, largest = config.message, config.largest_batch
    if any(tensor.is_shape_tensor for tensor in (*message.input, *message.output)):
        return CudaGraphs(is_on)
    if specs := message.optimization.cuda.graph_spec:
        graphs = [_listed(spec, config) for spec in specs] if is_on else []
        return CudaGraphs(is_on, tuple(sorted(graphs)))
    sizes = config.batching.preferred_sizes if config.batching else _SIZES_WITHOUT_A_SCHEDULER
    captured = sorted(size for size in {1, *sizes, largest} if size <= largest)
    return CudaGraphs(is_on, tuple(CapturedGraph(size, (), size, ()) for size in captured))


def _listed(spec: Message, config: ModelConfig) -> CapturedGraph:
    bound = spec.graph_lower_bound if spec.HasField("graph_lower_bound") else spec
    if not min(1, config.max_batch_size) <= bound.batch_size <= spec.batch_size <= config.max_batch_size:
        raise FileError(
            f"{config.source}: a graph_spec has batch_size {spec.batch_size} and lower bound "
            f"{bound.batch_size}. They must lie, in order, within max_batch_size ({config.max_batch_size})."
        )
    shapes, least = ({name: tuple(shape.dim) for name, shape in part.input.items()} for part in (spec, bound))
    for name, dims in shapes.items():
        if len(least.get(name, ())) != len(dims) or not dims:
            raise FileError(
                f"{config.source}: a graph_spec and its lower bound must give {name!r} dims of one rank."
            )
    return CapturedGraph(
        max(1, spec.batch_size),
        tuple(sorted(shapes.items())),
        max(1, bound.batch_size),
        tuple(sorted(least.items())),
    )
