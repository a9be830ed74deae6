"""The results that have reports, and for each the overview that every format shows."""

import re
from pkgutil import resolve_name
from typing import NamedTuple, TypeAlias

import pandas as pd

from costmodel.common.errors import OptionError
from costmodel.common.rendering import Reported
from costmodel.reports.drawing import Chart
from costmodel.reports.overviews.parts import Overview
from costmodel.reports.record import Record

#: A DataFrame is a sweep's table.
Result: TypeAlias = Reported | pd.DataFrame
_SWEEP_COLUMNS = ("graph", "device", "latency_s")


class Kind(NamedTuple):
    #: The name of the result's class.
    result: str
    #: Functions, as "module:name" in this package and in `reports.html`. Each is loaded on first use.
    overview: str
    charts: str = ""
    #: The attribute that a spreadsheet gets.
    table: str = "table"
    #: Those functions take the result itself, which a saved report restores. Otherwise they take a Record.
    restored: bool = False
    #: A function of `reports.digests`, which gives a Record what its `to_dict()` lacks.
    digest: str = ""


#: By the name that a saved report has under "report".
KINDS = {
    "estimate": Kind("Estimate", "estimate:estimate_overview", "run_charts:run_charts", "nodes", True),
    "profile": Kind("Profile", "profile:profile_overview", "run_charts:run_charts", "kernels", True),
    "comparison": Kind(
        "Comparison", "profile:comparison_overview", "comparison_charts:comparison_charts", restored=True
    ),
    "sweep": Kind("DataFrame", "sweep:sweep_overview", "sweep_charts:sweep_charts", restored=True),
    "advice": Kind("Advice", "advice:advice_overview"),
    "training_plan": Kind(
        "TrainingPlan",
        "training_plan:training_plan_overview",
        "plan_charts:training_charts",
        digest="of_training_plan",
    ),
    "simulation": Kind(
        "Simulation", "serving:simulation_overview", "load_charts:load_charts", digest="of_simulation"
    ),
    "ensemble_simulation": Kind(
        "EnsembleSimulation", "serving:ensemble_overview", "load_charts:load_charts", digest="of_ensemble"
    ),
    "plan": Kind("Plan", "serving:plan_overview", "plan_charts:triton_charts"),
    "llm_estimate": Kind(
        "LlmEstimate", "llm:generation_overview", "part_charts:generation_charts", digest="of_generation"
    ),
    "llm_simulation": Kind(
        "LlmSimulation", "llm:simulation_overview", "load_charts:load_charts", digest="of_llm_simulation"
    ),
    "llm_plan": Kind("LlmPlan", "llm:plan_overview", "plan_charts:llm_charts"),
    "pipeline_estimate": Kind(
        "PipelineEstimate", "pipeline:pipeline_overview", "part_charts:operator_charts", digest="of_pipeline"
    ),
    "budget": Kind("Budget", "changes:budget_overview"),
}
_PLAIN = Kind("", "plain:plain_overview")


def kind_of(result: object) -> str:
    if isinstance(result, Record):
        return result.kind
    if isinstance(result, pd.DataFrame) and (absent := [c for c in _SWEEP_COLUMNS if c not in result]):
        raise OptionError(f"This table lacks {', '.join(absent)}. Pass a sweep's table, with those columns.")
    if not isinstance(result, Reported | pd.DataFrame):
        raise OptionError(
            "A report is of an estimate, a profile, a comparison, advice, a plan, a simulation or a sweep's "
            f"table, not of {result!r:.60}."
        )
    names = [ancestor.__name__ for ancestor in type(result).__mro__]
    own = re.sub(r"(?<=.)(?=[A-Z])", "_", names[0]).lower()
    return next((name for name, kind in KINDS.items() if kind.result in names), own)


def kind_named(name: str) -> Kind:
    return KINDS.get(name, _PLAIN)


def shown_form(result: Result) -> Result:
    """What the formats draw on: the result, or the record that a saved report would hold of it."""
    name = kind_of(result)
    if isinstance(result, pd.DataFrame | Record) or kind_named(name).restored:
        return result
    digest = kind_named(name).digest
    more = resolve_name(f"costmodel.reports.digests:{digest}")(result) if digest else {}
    return Record(name, result.to_dict(), str(result), more)  # type: ignore[attr-defined]


def charts_of(result: Result) -> list[Chart]:
    home = kind_named(kind_of(result)).charts
    return list(resolve_name(f"costmodel.reports.html.{home}")(shown_form(result))) if home else []


def overview_of(result: Result) -> Overview:
    function = resolve_name(f"{__name__}.{kind_named(kind_of(result)).overview}")
    overview: Overview = function(shown_form(result))
    return overview
