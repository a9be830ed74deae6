"""A config's inputs and outputs, checked against the graph. Their dims give the graph its sizes."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

from costmodel.binding.dimensions import batch_axis
from costmodel.common.errors import FileError, suggest
from costmodel.frontends.checked_graph import CheckedGraph, Dimension, Source
from costmodel.ir.program import Program
from costmodel.serving.triton.config import ModelConfig, TensorConfig

TRITON_TYPES = {
    **{name: f"TYPE_{name.upper()}" for name in ("bool", "string")},
    **{f"{sign}int{bits}": f"TYPE_{sign.upper()}INT{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)},
    **{f"float{bits}": f"TYPE_FP{bits}" for bits in (16, 32, 64)},
    "bfloat16": "TYPE_BF16",
}
DTYPES = {triton: dtype for dtype, triton in TRITON_TYPES.items()}
# The PyTorch backend names tensors by position, as in INPUT__0.
_BY_POSITION = re.compile(r".*__(\d{1,6})")


def leads_with_batch(source: Source) -> bool:
    """Triton batches along the first axis, so that one must be free, and no other be called the batch."""
    return source.op == "Input" and batch_axis(source.shape or ()) == 0


class Signature:
    """`inputs` maps the graph's tensor names to the config's entries for them."""

    def __init__(self, config: ModelConfig, checked: CheckedGraph) -> None:
        self._config, self._checked = config, checked
        self._sources = {source.tensor: source for source in checked.sources}
        # An optional input may override a stored weight.
        stored = [tensor.name for tensor in config.inputs if tensor.optional and tensor.name in self._sources]
        self.inputs = self._matched("input", config.inputs, [*checked.inputs, *stored])
        made_by_triton = {name for entry in config.message.batch_input for name in entry.target_name}
        #: The ragged inputs that the graph takes as Triton gives them: one flat tensor for a whole batch.
        self.joined = frozenset(
            tensor.name
            for name, tensor in self.inputs.items()
            if tensor.ragged and config.max_batch_size and len(self._sources[name].shape or ()) == 1
        )
        #: The inputs whose shape has no batch axis before it.
        self.unbatched = self.joined | made_by_triton
        for name in checked.inputs if config.inputs else ():
            if name not in self.inputs and name not in made_by_triton:
                raise self._error(f"the graph needs the input {name!r}, which is not listed. Add it")

    def bind(
        self, dims: Mapping[str, int], shapes: Mapping[str, Sequence[int]]
    ) -> tuple[CheckedGraph, dict[str, int]]:
        """The graph with its unnamed sizes filled in, and `dims` with the named ones added."""
        sizes, sources = dict(dims), dict(self._sources)
        for name, tensor in self.inputs.items():
            if tensor.name in self.joined:
                continue
            if name in shapes:  # the caller resizes it, so the config is held against that
                lead = (None,) if leads_with_batch(sources[name]) else ()
                self._shape(replace(sources[name], shape=(*lead, *shapes[name][len(lead) :])), tensor, sizes)
            elif sources[name].op == "Input":
                sources[name] = replace(sources[name], shape=self._shape(sources[name], tensor, sizes))
        return replace(self._checked, sources=list(sources.values())), sizes

    def check_types(self, program: Program) -> None:
        for name, tensor in (self.inputs | self.outputs(program)).items():
            if (value := program.values.get(name)) is None:
                continue
            stored = TRITON_TYPES.get(value.tensor.dtype, tensor.data_type)
            if tensor.data_type in DTYPES and tensor.data_type != stored and not value.guesses:
                raise self._error(
                    f"{tensor.name!r} is {tensor.data_type}, but the graph's is {stored}. "
                    "Change data_type, or pass dtype for a what-if"
                )

    def outputs(self, program: Program) -> dict[str, TensorConfig]:
        """As `inputs`, once checked. A size that rests on a guess proves nothing, and is left alone."""
        values = {value.name: value for value in program.outputs}
        outputs = self._matched("output", self._config.outputs, list(values))
        for name, tensor in outputs.items():
            value = values[name]
            if value.guesses or self.joined:
                continue
            shape = value.tensor.shape[bool(self._config.max_batch_size) :]
            fits = len(shape) == len(tensor.dims) and all(map(_agree, tensor.dims, shape))
            if not fits:
                raise self._mismatch("output", tensor, value.tensor.shape)
        return outputs

    def _matched(
        self, role: str, tensors: Sequence[TensorConfig], names: Sequence[str]
    ) -> dict[str, TensorConfig]:
        matched, known = {}, set(names)
        for tensor in tensors:
            position = _BY_POSITION.fullmatch(tensor.name) if self._config.backend == "pytorch" else None
            if tensor.name in known:
                matched[tensor.name] = tensor
            elif position and int(position[1]) < len(names):
                matched[names[int(position[1])]] = tensor
            else:
                source = self._config.source
                raise FileError(
                    f"{source}: the graph has no {role} {tensor.name!r}. {suggest(tensor.name, names)}"
                )
        return matched

    def _shape(self, source: Source, tensor: TensorConfig, sizes: dict[str, int]) -> tuple[Dimension, ...]:
        largest = self._config.max_batch_size
        wanted = (-1, *tensor.dims) if largest else tensor.dims
        declared = (None,) * len(wanted) if source.shape is None else source.shape
        if len(declared) != len(wanted) or not all(map(_agree, wanted, declared)):
            raise self._mismatch("input", tensor, declared)
        if largest and isinstance(declared[0], int) and not declared[0] == largest == 1:
            raise self._error(
                f"max_batch_size is {largest}, but the first dimension of the graph's input {tensor.name!r} "
                f"is fixed at {declared[0]}. Export it with a dynamic batch, or set max_batch_size to 0"
            )
        for name, size in zip(declared, wanted, strict=True):
            if isinstance(name, str) and size != -1 and sizes.setdefault(name, size) != size:
                raise self._error(
                    f"input {tensor.name!r} makes the dimension {name!r} {size}, but dims or another input "
                    f"makes it {sizes[name]}. Make them agree"
                )
        return tuple(s if d is None and s != -1 else d for d, s in zip(declared, wanted, strict=True))

    def _mismatch(self, role: str, tensor: TensorConfig, shape: Sequence[Dimension]) -> FileError:
        batch = "leave out" if self._config.max_batch_size else "include"
        return self._error(
            f"{role} {tensor.name!r} has dims {list(tensor.dims)}, but the graph's shape is {list(shape)}. "
            f"Mend the dims; with max_batch_size {self._config.max_batch_size} they {batch} the batch"
        )

    def _error(self, problem: str) -> FileError:
        return FileError(f"{self._config.source}: {problem}.")


def _agree(configured: int, dimension: Dimension) -> bool:
    return configured == -1 or not isinstance(dimension, int) or configured == dimension
