"""The `dtype` and `weight_dtype` what-ifs, applied to a program before a runtime lowers it."""

from costmodel.hardware.spec import Device
from costmodel.ir.program import Program
from costmodel.runtimes.attention_pattern import attention_ending_at
from costmodel.runtimes.precision.autocast import Autocast
from costmodel.runtimes.precision.quantising import FORMATS, Quantised, narrow_weights
from costmodel.runtimes.precision.rewriting import Memo, Policy, Rewriter, Uniform, before_conversion

__all__ = ["DTYPES", "WEIGHT_DTYPES", "before_conversion", "in_one_type", "retype"]

DTYPES = ("float32", "tf32", "float16", "bfloat16", "float8", "int8", "amp-float16", "amp-bfloat16")
WEIGHT_DTYPES = tuple(FORMATS)


def retype(
    program: Program, dtype: str | None, weight_dtype: str | None, device: Device, memo: Memo
) -> Program:
    """A copy of `program` in another precision. Shapes, names and operators stay as they are."""
    if dtype is None and weight_dtype is None:
        return program
    narrow = narrow_weights(program, dtype if dtype in ("int8", "float8") else None, weight_dtype)
    return Rewriter(_policy(program, dtype, device), narrow, memo).rewrite(program)


def in_one_type(program: Program, float_type: str | None) -> Program:
    """`program` with every float tensor in `float_type`, as after a module's `to(dtype)`."""
    return program if float_type is None else Rewriter(Uniform(float_type), {}, {}).rewrite(program)


def _policy(program: Program, dtype: str | None, device: Device) -> Policy:
    if dtype is None:
        return Uniform(None)
    if dtype.startswith("amp-"):
        return Autocast(dtype.removeprefix("amp-"))
    if dtype in ("int8", "float8"):
        attention = frozenset(step for last in program.steps for step in attention_ending_at(last))
        return Quantised(FORMATS[dtype].dtype, _usual_float(device), attention)
    return Uniform("float32" if dtype == "tf32" else dtype)


def _usual_float(device: Device) -> str:
    """The type of everything around the quantised products."""
    if device.kind != "cpu":
        for dtype in ("float16", "bfloat16"):
            if device.peak(dtype, matrix=True).caveat is None:
                return dtype
    return "float32"
