"""The `aot` runtime: what is folded, narrowed, fused and kept on the chip before the model ever runs."""

from typing import NamedTuple

from costmodel.hardware.spec import Device
from costmodel.ir.program import Program, rewrite
from costmodel.ir.step import Step, is_constant
from costmodel.ir.tensor import FLOATS
from costmodel.passes.composites import QUANTIZE
from costmodel.passes.folding import fold_and_quantise_weights
from costmodel.passes.spellings import einsum_as_matmul
from costmodel.passes.training.options import Trainer
from costmodel.runtimes.accelerator.integers import narrow_steps, store_narrow
from costmodel.runtimes.accelerator.on_chip import plan_memory
from costmodel.runtimes.built_ahead import (
    concatenate_in_place,
    joins_epilogue,
    read_stored_weights,
    store_viewed_outputs,
)
from costmodel.runtimes.gpu.calls import fuse_calls
from costmodel.runtimes.gpu.dispatch import VIEW, Style
from costmodel.runtimes.gpu.fusion import fuse_kernels, work_of
from costmodel.runtimes.gpu.layout import lay_out
from costmodel.runtimes.runtime import Runtime, Target
from costmodel.timing.model import Host


class Capabilities(NamedTuple):
    on_chip_bytes: int | None
    has_array: bool


Chip = Target[Capabilities]
#: The compiler picks one layout for the whole model, so no kernel changes it.
_ONE_LAYOUT = Style(channels_last=False, inputs_channels_last=False, engine=True)


def _lower(region: Program, target: Chip) -> None:
    model = region.whole or region
    if _is_one_operator(model) and not target.capabilities.has_array:
        for step in region.steps:
            step.work = target.work_of(step)
    else:
        _compile(region, narrow_steps_of(model, target), target)
    if capacity_bytes := target.capabilities.on_chip_bytes:
        plan_memory(region, capacity_bytes)


def _is_one_operator(model: Program) -> bool:
    """On a roofline, that asks for the operator's own cost, with its operands and results in memory."""
    operators = (step for step in model.steps if not (step.folded or step.inserted))
    return next(operators, None) is None or next(operators, None) is None


def narrow_steps_of(model: Program, target: Chip) -> dict[Step, str]:
    """Worked out once for all the regions of a model. Only the latest model is remembered."""
    known: tuple[Program, dict[Step, str]] | None = target.memo.get(narrow_steps)
    if known is None or known[0] is not model:
        known = target.memo[narrow_steps] = model, narrow_steps(model, target.work)
    return known[1]


def _compile(region: Program, narrow: dict[Step, str], target: Chip) -> None:
    _fold_batch_norm(region)
    for product in region.steps_of("Conv", "ConvTranspose", "MatMul", "Gemm"):
        read_stored_weights(region, product)
    store_narrow(region, narrow, target.work)
    einsum_as_matmul(region)
    fuse_calls(region, target, lambda found: True)
    lay_out(region, target, _ONE_LAYOUT)
    for step in region.steps:
        # One that reads floats at the border converts them as they arrive.
        if step.origin in narrow and work_of(step).dtype in FLOATS:
            step.work = work_of(step)._replace(dtype=narrow[step.origin], weight_dtype=None)
    _pad_by_addressing(region)
    _take_inputs_quantised(region)
    concatenate_in_place(region)
    store_viewed_outputs(region, target)
    fuse_kernels(region, target, joins_epilogue)


def folds_into(program: Program, norm: Step) -> Step | None:
    """The product whose weights take in a BatchNormalization."""
    if norm.op != "BatchNormalization" or len(norm.outputs) > 1 or not all(map(is_constant, norm.inputs[1:])):
        return None
    product = program.private_producer(norm.inputs[0], "Conv", "ConvTranspose", "Gemm")
    return product if product and is_constant(product.inputs[1]) else None


@rewrite("BatchNormalization")
def _fold_batch_norm(region: Program, norm: Step) -> None:
    if folds_into(region, norm):
        region.hand_back(norm, norm.input(0))


@rewrite("Pad")
def _pad_by_addressing(region: Program, pad: Step) -> None:
    """A window reads a constant border without its being stored."""
    windowed = region.sole_reader(pad.output, "Conv", "MaxPool", "AveragePool")
    if windowed and pad.attrs.get("mode", "constant") == "constant":
        pad.work, pad.elided = VIEW, True


@rewrite(QUANTIZE)
def _take_inputs_quantised(region: Program, step: Step) -> None:
    """A model that is compiled for 8 bits is handed its inputs in them."""
    if step.inserted and step.input(0) in region.inputs:
        step.work, step.elided = VIEW, True


def _capabilities(device: Device) -> Capabilities:
    on_chip_bytes = None if device.on_chip_mib is None else max(round(device.on_chip_mib * 2**20), 1)
    return Capabilities(on_chip_bytes, device.array is not None)


def _notes(device: Device) -> tuple[str, ...]:
    if device.kind == "accelerator":
        return ()
    return (f"aot stands for an accelerator's compiler, and is not validated on {device.name}.",)


AHEAD_OF_TIME = Runtime(
    "aot",
    _lower,
    capabilities=_capabilities,
    load=fold_and_quantise_weights,
    host=Host(),
    trainer=Trainer(),
    notes=_notes,
)
