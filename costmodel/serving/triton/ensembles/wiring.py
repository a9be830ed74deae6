"""What Triton requires of the tensors that join an ensemble's steps, before it loads the ensemble."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from costmodel.common.errors import suggest
from costmodel.serving.triton.config import Message, enum_name


class _Use(NamedTuple):
    """One model's idea of a tensor."""

    model: str
    data_type: str
    dims: tuple[int, ...]
    with_batch: tuple[int, ...]


def faults(ensemble: Message, models: Sequence[Message]) -> Iterator[str]:
    """`models` has each step's config. One that lists no tensors is completed by the server, and passes."""
    steps = ensemble.ensemble_scheduling.step
    if ensemble.instance_group:
        yield "an ensemble has no instance_group; its models do"
    uses = {}
    for tensor in (*ensemble.input, *ensemble.output):
        dims = tensor.reshape.shape if tensor.HasField("reshape") else tensor.dims
        uses[tensor.name] = _use("the ensemble", ensemble, tensor, dims)
    for step, model in zip(steps, models, strict=True):
        name = repr(step.model_name)
        yield from _mapping_faults(name, step, model, ensemble.max_batch_size)
        for mapped, tensors in ((step.input_map, model.input), (step.output_map, model.output)):
            for tensor in (tensor for tensor in tensors if tensor.name in mapped):
                own = _use(name, model, tensor, tensor.dims)
                if not _agree(first := uses.setdefault(mapped[tensor.name], own), own):
                    yield f"the tensor {mapped[tensor.name]!r} is {_described(first)}, but {_described(own)}"
    read = {tensor.name for tensor in ensemble.output}.union(*(step.input_map.values() for step in steps))
    made = [
        *(t.name for t in ensemble.input),
        *(t for step in steps for t in sorted(step.output_map.values())),
    ]
    yield from (f"nothing reads the tensor {name!r}" for name in made if name not in read)


def _mapping_faults(name: str, step: Message, model: Message, max_batch_size: int) -> Iterator[str]:
    if 0 < model.max_batch_size < max_batch_size:
        yield f"max_batch_size is {max_batch_size}, but {name} takes at most {model.max_batch_size}"
    if not (step.input_map and step.output_map):
        yield f"the step of {name} needs both an input_map and an output_map"
    for mapped, tensors in ((step.input_map, model.input), (step.output_map, model.output)):
        known = [tensor.name for tensor in tensors]
        for key in sorted(mapped):
            if known and key not in known:
                yield f"{name} has no tensor {key!r}. {suggest(key, known)}"
    for tensor in model.input:
        if tensor.name not in step.input_map and not tensor.optional:
            yield f"the input_map of {name} leaves out its input {tensor.name!r}"


def _use(name: str, model: Message, tensor: Message, dims: Sequence[int]) -> _Use:
    return _Use(
        name, enum_name(tensor, "data_type"), tuple(dims), (-1,) * (model.max_batch_size > 0) + (*dims,)
    )


def _agree(first: _Use, second: _Use) -> bool:
    """A model without batches may spell the batch out, as a leading -1."""

    def match(left: tuple[int, ...], right: tuple[int, ...]) -> bool:
        return len(left) == len(right) and all(
            a == b or -1 in (a, b) for a, b in zip(left, right, strict=True)
        )

    same_shape = match(first.dims, second.dims) or match(first.with_batch, second.with_batch)
    return first.data_type == second.data_type and same_shape


def _described(use: _Use) -> str:
    return f"{use.data_type} {list(use.with_batch)} to {use.model}"
