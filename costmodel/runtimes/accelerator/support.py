"""What an accelerator cannot run: operators that its spec does not list, and types without a peak."""

from collections.abc import Iterator
from typing import Any

from costmodel.common.caveats import Caveat
from costmodel.common.errors import suggest
from costmodel.hardware.spec import Device
from costmodel.ir.node import op_names
from costmodel.ir.program import Program
from costmodel.ir.step import Step
from costmodel.ir.tensor import FLOATS
from costmodel.ir.work import Kind, Trait
from costmodel.ops.registry import RULES
from costmodel.passes.composites import DEQUANTIZE, QUANTIZE
from costmodel.runtimes.accelerator.compiler import AHEAD_OF_TIME, folds_into, narrow_steps_of
from costmodel.runtimes.gpu.calls import find_calls
from costmodel.runtimes.runtime import Runtime, Target, cannot_run

#: Stated work has no operator, and a loop's body is judged node by node.
_NOT_OPERATORS = op_names("Opaque If Loop Scan SequenceMap")
#: What the compiler recognises in its parts, besides the operators that have a rule.
_COMPOSITES = ("Silu", "Rsqrt")


def refusals(
    model: Program, device: Device, runtime: Runtime[Any], target: Target[Any]
) -> dict[Step, Caveat]:
    """Each of the model's steps that the device lacks, with the mark that it gets if it has to stay there."""
    compiles = runtime is AHEAD_OF_TIME
    narrow = narrow_steps_of(model, target) if compiles else {}
    listed = None if device.operators is None else {name.casefold() for name in device.operators}
    absorbed = set(_absorbed(model)) if compiles else set()
    parts = set(_parts_of_listed(model, listed)) if compiles and listed else set()
    found: dict[Step, Caveat] = {}
    for step in model.steps:
        if step.folded or step.inserted or step in absorbed:
            continue
        work = target.in_arithmetic_type(target.work(step.node))
        if work.kind is Kind.VIEW:
            continue
        dtype, names = narrow.get(step, work.dtype), {step.op.casefold(), step.op_name.casefold()}
        # Indices and masks need no arithmetic units, and a cast is how a type gets onto the chip.
        computes = work.matrix_flops or (work.flops and dtype in FLOATS and Trait.CAST not in work.traits)
        is_listed = listed is None or step in parts or not listed.isdisjoint(names)
        if not is_listed and step.op not in _NOT_OPERATORS:
            fix = f"add {step.op_name} to its operators, or put it in a Cluster with a CPU"
            found[step] = cannot_run(f"{device.name} lacks the operator {step.op_name}", fix)
        elif computes and (caveat := device.peak(dtype, matrix=True).caveat):
            found[step] = caveat
    return found


def _absorbed(model: Program) -> Iterator[Step]:
    """What a compiler leaves no operator for."""
    yield from model.steps_of(QUANTIZE, DEQUANTIZE)
    yield from (step for step in model.steps_of("BatchNormalization") if folds_into(model, step))


def _parts_of_listed(model: Program, listed: set[str]) -> Iterator[Step]:
    """A chip that has Gelu also has it where an exporter spelt it out."""
    for op, found in find_calls(model, lambda _: "attention" in listed):
        if op.casefold() in listed:
            yield from found.steps


def spec_notes(device: Device, runtime: Runtime[Any]) -> Iterator[str]:
    """The keys that this runtime leaves out, and each listed operator that may be a slip."""
    keys = ("on_chip_mib",) if runtime.host else ("array", "vector_tflops", "on_chip_mib", "launch_us")
    if runtime is not AHEAD_OF_TIME and (unused := [key for key in keys if getattr(device, key)]):
        yield f"{runtime.name} leaves out the {', '.join(unused)} of {device.name}; aot models them all."
    known = [*(op.rpartition(".")[2] for op in RULES), *RULES, *_COMPOSITES]
    folded = {name.casefold() for name in known}
    for name in device.operators or ():
        if name.casefold() not in folded:
            yield f"{device.name} lists {name!r}, which is no built-in operator. {suggest(name, known)}"
