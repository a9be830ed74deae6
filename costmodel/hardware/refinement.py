"""The `[refined]` table of a spec: what `refine` learnt from, what it changed, and how well that held."""

from math import log
from typing import Annotated

from pydantic import AfterValidator, BaseModel, ConfigDict, Field

from costmodel.common.errors import suggest
from costmodel.hardware.cpu_fit import NonNegative
from costmodel.ir.work import Kind

#: A depthwise convolution has too little reuse to run like any other.
DEPTHWISE = "depthwise"
KINDS_OF_WORK = (*(str(kind) for kind in Kind if kind is not Kind.VIEW), DEPTHWISE)
_MOST_SHOWN = 12


def _known_kinds(shares: dict[str, float]) -> dict[str, float]:
    for kind in shares:
        if kind not in KINDS_OF_WORK:
            raise ValueError(f"unknown kind of work {kind!r}. {suggest(kind, KINDS_OF_WORK)}")
    return shares


Factor = Annotated[float, Field(ge=1e-9, le=1e9)]
Efficiencies = Annotated[dict[str, Factor], AfterValidator(_known_kinds)]


class Refinement(BaseModel):
    """docs/measuring.md describes every field. An error is a share, and None where it cannot be told."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    #: What was measured, and how many distinct kernels that had.
    models: tuple[str, ...] = ()
    runtimes: tuple[str, ...] = ()
    kernels: Annotated[int, Field(ge=0)] = 0
    #: The kernels' gaps over their time: with the old values, and where the fit had not seen the kernel.
    kernel_error_before: NonNegative | None = None
    left_out_kernel_error: NonNegative | None = None
    #: The same for whole models, as a mean.
    model_error_before: NonNegative | None = None
    left_out_model_error: NonNegative | None = None
    #: Each term that bears on the measurements and moved: its new value over its old, the weightiest first.
    changes: dict[str, Factor] = {}
    #: The keys of the spec that the measured CPU itself contradicted, and which now say what it did.
    corrected: tuple[str, ...] = ()
    #: For a device without a kernel model: the share of its peak and its bandwidth that each kind reaches.
    compute_efficiency: Efficiencies = {}
    memory_efficiency: Efficiencies = {}
    launch_us: NonNegative | None = None

    @property
    def has_efficiencies(self) -> bool:
        return bool(self.compute_efficiency or self.memory_efficiency or self.launch_us)

    @property
    def source(self) -> str:
        models = ", ".join(self.models[:_MOST_SHOWN]) + ", and more" * (len(self.models) > _MOST_SHOWN)
        return f"{self.kernels} distinct kernel(s) of {models} under {', '.join(self.runtimes)}"

    def __str__(self) -> str:
        errors = {
            "Kernels": (self.kernel_error_before, self.left_out_kernel_error),
            "Models": (self.model_error_before, self.left_out_model_error),
        }
        lines = [f"Refined on {self.source}.", "", f"{'Error':<9}{'before':>8}{'left out of the fit':>22}"]
        lines += [
            f"{what:<9}{_share(before):>8}{_share(after):>22}" for what, (before, after) in errors.items()
        ]
        if self.corrected:
            lines += ["", f"Taken from the measured CPU: {', '.join(self.corrected)}."]
        shown = list(self.changes.items())[:_MOST_SHOWN]
        width = max((len(term) for term, _ in shown), default=0)
        lines += ["", "Changed, the weightiest first:" if shown else "No term changed."]
        lines += [f"  {term:<{width}}  x {factor:.3g}" for term, factor in shown]
        if rest := list(self.changes.values())[_MOST_SHOWN:]:
            lines.append(f"  and {len(rest)} more, the furthest x {max(rest, key=lambda f: abs(log(f))):.3g}")
        return "\n".join(lines)


def _share(error: float | None) -> str:
    return "-" if error is None else f"{error:.1%}"
