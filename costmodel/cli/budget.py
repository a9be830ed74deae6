"""The flags of `costmodel estimate` that fail a build."""

from __future__ import annotations

import json
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

import typer

from costmodel.cli import common
from costmodel.common.errors import OptionError

if TYPE_CHECKING:
    from collections.abc import Callable

    from costmodel.estimator.result import Estimate

MaxLatency = Annotated[float | None, typer.Option(help="Exit 1 if the latency is above this.")]
MaxMemory = Annotated[float | None, typer.Option(help="Exit 1 if the peak memory is above this.")]
RequireFit = Annotated[bool, typer.Option("--require-fit", help="Exit 1 if it does not fit in memory.")]
Baseline = Annotated[
    str | None, typer.Option(help="An estimate that was saved as .json, or a model, to be no slower than.")
]
MaxSlowdown = Annotated[
    float | None, typer.Option(help="Exit 1 above this many times the baseline's latency. Default: 1.05.")
]
_BROKEN = 1


class Limits(NamedTuple):
    max_latency_s: float | None
    max_memory_gib: float | None
    require_fit: bool
    baseline: str | None
    max_slowdown: float | None

    @property
    def are_given(self) -> bool:
        return self.require_fit or any(limit is not None for limit in self._replace(require_fit=None))  # type: ignore[arg-type]


def enforce(
    limits: Limits, estimate: Callable[[Any], Estimate], model: Any, text_of: Callable[[Estimate], str],
    as_json: bool, reports: list[str] | None,
) -> None:  # fmt: skip
    """Print the estimate and the verdicts. A Markdown report gets the verdicts and the diff."""
    from costmodel.profiles.budget import check_budget, check_limits
    from costmodel.reports.export import is_markdown, write_report

    check_limits(
        limits.max_latency_s, limits.max_memory_gib, limits.max_slowdown, limits.baseline is not None
    )
    baseline, doubts = (None, ()) if limits.baseline is None else _baseline(limits.baseline, estimate)
    result = estimate(model)
    asked: dict[str, Any] = limits._asdict() | {"baseline": baseline}
    budget = check_budget(result, **asked)
    budget.warnings += doubts
    writers = {path: partial(write_report, budget if is_markdown(path) else result) for path in reports or ()}
    with common.then_saved(writers):  # type: ignore[arg-type]
        if as_json:
            verdicts = {name: budget.to_dict()[name] for name in ("passed", "warnings", "table")}
            print(json.dumps(result.to_dict() | {"budget": verdicts}))
        else:
            print(f"{text_of(result)}\n\n{budget}")
    if not budget.passed:
        broken = [check.message for check in budget.checks if not check.passed]
        typer.echo(f"costmodel: over budget. {' '.join(broken)}", err=True)
        raise typer.Exit(_BROKEN)


def _baseline(path: str, estimate: Callable[[Any], Estimate]) -> tuple[Estimate, tuple[str, ...]]:
    """With what makes it a doubtful one."""
    from costmodel import __version__
    from costmodel.estimator.result import Estimate
    from costmodel.reports.saved import read_versioned

    if Path(path).suffix.lower() != ".json":
        return estimate(path), ()
    saved, version = read_versioned(path)
    if not isinstance(saved, Estimate):
        raise OptionError(
            f"{path} is not the report of an estimate. Save one with: costmodel estimate --report"
        )
    stale = (
        f"The baseline was saved by costmodel {version}, and this is {__version__}, which may predict "
        "otherwise for the same model. Save it again, or give the old model as the baseline."
    )
    return saved, (stale,) * (version != __version__)
