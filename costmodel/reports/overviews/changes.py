"""What a report says about two versions of a model, and about a budget. It is short enough for a review."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from costmodel.common.units import count, percent, seconds, signed, size
from costmodel.profiles.comparison import Comparison
from costmodel.reports.overviews.parts import Fact, Overview
from costmodel.reports.record import Record
from costmodel.reports.text.changes import changed_modules, notable
from costmodel.reports.text.profile import described, matched_levels

_NOTABLE = 0.005


def diff_overview(comparison: Comparison) -> Overview:
    after, before = described(comparison.subject), described(comparison.reference)
    guesses = [note for note in comparison.notes if "guessed size" in note]
    nodes = comparison.table.rename(columns={"level": "matched_by"}).replace(
        {"matched_by": {"": "unmatched"}}
    )
    return Overview(
        title=f"{comparison.subject.name}: {_verdict(comparison)}",
        conditions=after if after == before else f"{after}, against {before}",
        warnings=guesses,
        facts=list(_facts(comparison)),
        notes=[note for note in comparison.notes if note not in guesses],
        tables={
            "Changes by module": changed_modules(comparison),
            "Changes by operator": notable(comparison.by_op(), comparison),
        },
        details={
            "Every module": comparison.by_module(),
            "By input shape": comparison.by_shape(),
            "Every node": nodes.sort_values("gap_s", key=lambda gaps: -gaps.abs(), kind="stable"),
        },
    )


def _verdict(comparison: Comparison) -> str:
    change = comparison.error
    if not abs(change) >= _NOTABLE:
        return "as fast as the baseline" if comparison.measured_s else "against a baseline"
    return f"{abs(change):.1%} {'more' if change > 0 else 'less'} time than the baseline"


def _facts(comparison: Comparison) -> Iterator[Fact]:
    after, before = comparison.subject, comparison.reference
    for label, new, old, spell in (
        ("Latency", after.latency_s, before.latency_s, seconds),
        ("Peak memory", after.peak_memory_bytes, before.peak_memory_bytes, size),
        ("MACs", after.macs, before.macs, count),
        ("Parameters", after.parameters, before.parameters, count),
    ):
        if new is not None and old is not None:
            yield Fact(label, spell(new), _change(new, old, spell))
    between_s = comparison.gap_parts_s["between_kernels"]
    if abs(between_s) > _NOTABLE * comparison.measured_s:
        yield Fact("Outside the nodes", signed(seconds(between_s)), "waiting for the host, or overlap")
    detail = f"of the baseline's time: {matched_levels(comparison)}".removesuffix(": ")
    yield Fact("Matched", percent(comparison.matched_share), detail)


def _change(new: float, old: float, spell: Callable[[float], str]) -> str:
    if new == old:
        return "unchanged"
    return f"was {spell(old)}" + (f", {new / old - 1:+.1%}" if old else "")


def budget_overview(budget: Record) -> Overview:
    checks = budget.to_dict()["table"]
    verdicts = [
        Fact(
            f"{c['budget'].capitalize()} budget",
            "kept" if c["passed"] else "broken",
            c["message"],
            not c["passed"],
        )
        for c in checks
    ]
    broken = sum(not check["passed"] for check in checks)
    title = f"{budget.name} on {budget.device_name}: " + (
        f"{broken} of {len(checks)} budgets broken" if broken else "within budget"
    )
    if budget.comparison:
        diff = diff_overview(Comparison.from_dict(budget.comparison))
        return replace(diff, title=title, warnings=budget.warnings, facts=[*verdicts, *diff.facts])
    facts = [Fact("Latency", seconds(budget.latency_s)), Fact("Peak memory", size(budget.peak_memory_bytes))]
    if budget.inaccurate_share:
        facts.append(Fact("Inaccurate", percent(budget.inaccurate_share), "of the time", alarm=True))
    return Overview(
        title=title,
        conditions=budget.conditions,
        warnings=budget.warnings,
        facts=[*verdicts, *facts],
        notes=budget.notes,
    )
