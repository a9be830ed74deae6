"""The config.pbtxt of a plan: the user's or one made from the graph, with the searched settings in it."""

import copy
from dataclasses import replace
from typing import NamedTuple

from costmodel.ir.program import Value
from costmodel.serving.triton.backends import backend_of
from costmodel.serving.triton.config import ModelConfig, config_of, schema
from costmodel.serving.triton.estimated_times import BatchLatency
from costmodel.serving.triton.signature import TRITON_TYPES


class Choice(NamedTuple):
    max_batch_size: int
    queue_delay_s: float
    instances: int  # on each device


def config_from_graph(latency: BatchLatency) -> ModelConfig:
    """The tensors are listed at the sizes that were planned for, or not at all if one cannot be."""
    batches = latency.takes_batches
    sample_batch = 3 if batches else 1
    program = latency.program(sample_batch)
    message = schema().ModelConfig(
        backend=backend_of(latency.estimate(1).runtime), max_batch_size=sample_batch if batches else 0
    )
    values = [*program.inputs, *program.outputs]
    if all(_can_be_listed(value, sample_batch if batches else None) for value in values):
        for entries, listed in ((message.input, program.inputs), (message.output, program.outputs)):
            for value in dict.fromkeys(listed):
                dims = value.tensor.shape[batches:]
                entry = entries.add(name=value.name, data_type=TRITON_TYPES[value.tensor.dtype])
                entry.dims.extend(dims or [1])
                if not dims:  # Triton has no scalars on the wire
                    entry.reshape.SetInParent()
    # No name is written, so that the file loads from a folder of any name.
    return replace(config_of(message, "The planned config"), name=program.name)


def _can_be_listed(value: Value, batch: int | None) -> bool:
    shape = value.tensor.shape
    is_known = value.tensor.dtype in TRITON_TYPES and all(shape) and not value.guesses
    return is_known and (batch is None or shape[:1] == (batch,))


def with_choice(base: ModelConfig, choice: Choice, on_cpu: bool, gpus: int) -> ModelConfig:
    """All else stays as in `base`, queue policies too. Its preferred sizes would undo the choice, and go."""
    message = copy.deepcopy(base.message)
    if base.max_batch_size:
        message.max_batch_size = choice.max_batch_size
        message.dynamic_batching.SetInParent()
        message.dynamic_batching.ClearField("preferred_batch_size")
        message.dynamic_batching.max_queue_delay_microseconds = round(choice.queue_delay_s * 1e6)
    message.ClearField("instance_group")
    message.instance_group.add(
        count=choice.instances, kind="KIND_CPU" if on_cpu else "KIND_GPU", gpus=[] if on_cpu else range(gpus)
    )
    return replace(config_of(message, base.source), name=base.name, version=base.version)
