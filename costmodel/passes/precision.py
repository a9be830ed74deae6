"""The `dtype` and `weight_dtype` what-ifs. Shapes, names and operators stay as they are."""

from costmodel.common.cache import Table
from costmodel.hardware.spec import Device
from costmodel.ir.program import Program
from costmodel.passes.autocast import Autocast
from costmodel.passes.quantising import FORMATS, Quantised, narrow_weights
from costmodel.passes.retyping import Policy, Retyping, Uniform

DTYPES = ("float32", "tf32", "float16", "bfloat16", "float8", "int8", "amp-float16", "amp-bfloat16")
EIGHT_BITS = ("int8", "float8")
WEIGHT_DTYPES = tuple(FORMATS)


def retype(
    program: Program, dtype: str | None, weight_dtype: str | None, usual_float: str, memo: Table
) -> None:
    """`usual_float` is the type of everything around 8-bit products."""
    narrow = narrow_weights(program, dtype if dtype in EIGHT_BITS else None, weight_dtype)
    Retyping(_policy(program, dtype, usual_float), narrow, memo)(program)


def in_one_type(program: Program, float_type: str | None) -> Program:
    """A copy with every float tensor in `float_type`, as after a module's `to(dtype)`."""
    fork = program.fork()
    Retyping(Uniform(float_type), {}, {})(fork)
    return fork.freeze()


def usual_float_of(device: Device) -> str:
    if device.kind != "cpu":
        for dtype in ("float16", "bfloat16"):
            if device.peak(dtype, matrix=True).caveat is None:
                return dtype
    return "float32"


def _policy(program: Program, dtype: str | None, usual_float: str) -> Policy:
    if dtype is None:
        return Uniform(None)
    if dtype.startswith("amp-"):
        return Autocast(program, dtype.removeprefix("amp-"))
    if dtype in EIGHT_BITS:
        return Quantised(program, FORMATS[dtype].dtype, usual_float)
    return Uniform("float32" if dtype == "tf32" else dtype)
