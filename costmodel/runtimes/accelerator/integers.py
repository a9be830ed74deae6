"""Which steps of a quantised model a compiler runs in 8 bits throughout, and storing their results so."""

from collections.abc import Callable

from costmodel.ir.node import Node
from costmodel.ir.program import Program
from costmodel.ir.step import Step, Value
from costmodel.ir.tensor import FLOATS, tensor
from costmodel.ir.work import Kind, Work
from costmodel.passes.composites import ATTENTION, DEQUANTIZE, QUANTIZE, integers_behind
from costmodel.passes.spellings import composites_in

WorkOf = Callable[[Node], Work]
_CONVERSIONS = (QUANTIZE, DEQUANTIZE)
#: These may turn out to be views, which cannot change a type.
_MOVING = (Kind.VIEW, Kind.TRANSPOSE, Kind.COPY)


def narrow_steps(model: Program, work_of: WorkOf) -> dict[Step, str]:
    """The steps that are written in floats but run in a narrow type, with that type.

    Under an 8-bit `dtype`, that is all but the products which it leaves in floats. In a model with
    quantisers of its own, it is what lies between a DequantizeLinear and a QuantizeLinear.
    """
    quantisers = [step for step in model.steps_of(QUANTIZE) if not step.folded]
    steps = [step for step in model.steps if not step.folded and step.op not in _CONVERSIONS]
    if asked := next((step.output.tensor.dtype for step in quantisers if step.inserted), None):
        attention = {step for found in composites_in(model, ATTENTION) for step in found}
        return {
            step: asked
            for step in steps
            if step not in attention and not _multiplies_floats(model, step, work_of)
        }
    return _between_quantisers(model, steps, work_of) if quantisers else {}


def _multiplies_floats(model: Program, step: Step, work_of: WorkOf) -> bool:
    work = work_of(step.node)
    is_dequantised = len(step.inputs) > 1 and all(integers_behind(model, v) for v in step.inputs[:2])
    return bool(work.matrix_flops) and work.dtype in FLOATS and not is_dequantised


def _between_quantisers(model: Program, steps: list[Step], work_of: WorkOf) -> dict[Step, str]:
    found: dict[Step, str] = {}

    def narrow_type(value: Value) -> str | None:
        maker = model.producer(value)
        if maker is None:
            return None
        return maker.input(0).tensor.dtype if maker.op == DEQUANTIZE else found.get(maker)

    for step in steps:
        types = [narrow_type(v) for v in step.inputs if v and _is_float_activation(v)]
        if types and types[0] and all(types) and not _multiplies_floats(model, step, work_of):
            found[step] = types[0]
    for step in reversed(list(found)):
        results = [value for value in step.outputs if value.tensor.dtype in FLOATS]
        readers = [reader for value in results for reader in model.readers(value)]
        stays_narrow = all(reader.op == QUANTIZE or reader in found for reader in readers)
        # A product rescales its sums as it stores them, to whatever type.
        if not (stays_narrow and model.kept.isdisjoint(results)) and not work_of(step.node).gemms:
            del found[step]
    return found


def store_narrow(region: Program, narrow: dict[Step, str], work_of: WorkOf) -> None:
    """Only the conversions at the region's border, and around what stays in floats, are left."""
    steps = region.steps
    movers = {
        step for step in steps if step.origin in narrow and step.inputs and work_of(step.node).kind in _MOVING
    }
    wide = set(region.kept)
    for step in reversed(steps):
        is_narrow = step.origin in narrow or step.op == QUANTIZE
        if not is_narrow or (step in movers and not wide.isdisjoint(step.outputs)):
            wide.update(filter(None, step.inputs))
    for step in steps:
        if step.op == DEQUANTIZE:
            slots = region.slots(step.output)
            _read_undequantised(region, step, [slot for slot in slots if slot[0].origin in narrow])
        elif step.op == QUANTIZE and step.input(0).tensor.dtype not in FLOATS:
            if not region.bypass(step, step.input(0)):
                region.hand_back(step, step.input(0))
        elif step.origin in narrow and not (step in movers and _is_float_activation(step.input(0))):
            for value in step.outputs:
                if value not in wide and _is_float_activation(value) and not value.alias:
                    _retype(region, step, value, narrow[step.origin])


def _is_float_activation(value: Value) -> bool:
    return value.tensor.dtype in FLOATS and not value.tensor.constant and value.tensor.items is None


def _read_undequantised(region: Program, dequantize: Step, slots: list[tuple[Step, int]]) -> None:
    for reader, slot in slots:
        region.set_input(reader, slot, dequantize.input(0))
    if slots:
        region.release(dequantize, slots[0][0])


def _retype(region: Program, step: Step, value: Value, dtype: str) -> None:
    new = Value(value.name, tensor(dtype, value.tensor.shape), value.guesses)
    region.redirect(value, new)
    region.set_outputs(step, [new if output is value else output for output in step.outputs])
