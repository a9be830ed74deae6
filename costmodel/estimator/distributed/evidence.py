"""What published runs say of a training step over several devices: its band, or why it has none."""

from collections.abc import Iterator

from costmodel.common.caveats import GUESSED_SIZES
from costmodel.estimator.distributed.training_run import ParallelStep
from costmodel.timing.gpu.terms import architecture_of

#: The published runs have next to no time in marked nodes.
_MOST_MARKED_SHARE = 0.1
#: Two published trainers take 3.1 and 4.5 ms to issue a layer.
_HOST_SPREAD = 1.4


def interval_s(step: ParallelStep) -> tuple[float, float] | None:
    fit = step.setups[0].training_fit
    is_guessed = any(caveat.reason in GUESSED_SIZES for found in step.caveats.values() for caveat in found)
    if not fit or is_guessed or any(_unlike(step)) or step.share_of(step.caveats) > _MOST_MARKED_SHARE:
        return None
    working_s, wait_s = step.latency_s - step.host_wait_s, step.host_wait_s
    return (working_s + wait_s / _HOST_SPREAD) / fit.spread, (working_s + wait_s * _HOST_SPREAD) * fit.spread


def notes(step: ParallelStep) -> Iterator[str]:
    if unlike := list(_unlike(step)):
        yield f"None of the runs that were checked has {' or '.join(unlike)}, so there is no interval."
    if len(set(step.layers_by_stage)) > 1:
        yield (
            f"The stages have {', '.join(map(str, step.layers_by_stage))} layers, as the last also has the "
            "output layer. Megatron-LM splits evenly unless told otherwise; so does balance_stages=False."
        )
    if step.needs_its_cache_freed:
        yield "It fits only if the allocator gives up blocks that it has cached. Some such runs have failed."


def _unlike(step: ParallelStep) -> Iterator[str]:
    setup = step.setups[0]
    fit, layout, training = setup.training_fit, setup.layout, setup.settings.training
    assert layout and training
    parallel, runtime, device = layout.parallel, setup.runtime.name, setup.device
    works = [task.kernel.work for task in step.order]
    if not fit or architecture_of(device) not in fit.tensor_power or not layout.cluster.is_direct(8, 1):
        yield f"devices like {device.name}"
    if runtime != "megatron" and (runtime != "pytorch" or parallel.devices > parallel.dp):
        yield f"such a layout under {runtime}"
    if setup.cuda_graph:
        yield "CUDA graphs"
    if setup.settings.weight_dtype or max(works, key=lambda work: work.macs).dtype not in (
        "float16",
        "bfloat16",
    ):
        yield "products in this precision"
    if training.lora_rank or training.trainable is not None:
        yield "frozen parameters"
    if not step.is_a_dense_transformer:
        yield "a model other than a dense transformer"
