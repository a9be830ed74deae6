"""The results that have reports, and what a report says about each, whatever its format.

The answer comes first, then what qualifies it, then tables. All text is plain: each format escapes it.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import pandas as pd

from costmodel.common.errors import OptionError
from costmodel.estimator.kernel_tables import NO_MODULE
from costmodel.estimator.result import Estimate
from costmodel.hardware.spec import Device
from costmodel.profiles.comparison import Comparison, Side
from costmodel.profiles.profile import Profile
from costmodel.profiles.side_by_side import side_of
from costmodel.reports.cells import cell
from costmodel.reports.text import estimate as estimate_text
from costmodel.reports.text import sweep as sweep_text
from costmodel.reports.text.flags import as_flags
from costmodel.reports.text.profile import described
from costmodel.reports.text.tables import TITLES, shared_table
from costmodel.reports.units import count, percent, plural, seconds, signed, size

#: A DataFrame is a sweep's table.
Result: TypeAlias = Estimate | Profile | Comparison | pd.DataFrame
_TYPES = {"estimate": Estimate, "profile": Profile, "comparison": Comparison, "sweep": pd.DataFrame}
KINDS = tuple(_TYPES)
_SWEEP_COLUMNS = ("graph", "device", "latency_s")
NODES, POINTS = "Nodes", "Points"
_NODE_COLUMNS = ["op", "module", "time_s", "share", "bound", "macs", "bytes", "output_shapes", "inaccurate"]
#: Lists of names, too long for a cell.
_LEFT_OUT = ["nodes", "kernels", "reference_kernels"]
_LEVELS = {"node": "node", "shape": "operator and shape", "op": "operator"}
#: A fact's label, its column, whether the least is best, and its unit.
_BESTS = (
    ("Lowest latency", "latency_s", True, ""),
    ("Highest throughput", "throughput_per_s", False, " a second"),
    ("Lowest cost", "cost_per_million", True, " a million"),
)


class Fact(NamedTuple):
    label: str
    value: str
    detail: str = ""
    #: Something that the reader must not miss.
    alarm: bool = False


@dataclass(kw_only=True)
class Overview:
    title: str
    conditions: str = ""
    #: What the reader must know before any figure.
    warnings: Sequence[str] = ()
    facts: Sequence[Fact]
    notes: Sequence[str] = ()
    #: Shown with the facts, by title.
    problems: dict[str, pd.DataFrame]
    #: By title, the most telling first.
    tables: dict[str, pd.DataFrame]


def kind_of(result: object) -> str:
    if isinstance(result, pd.DataFrame) and (absent := [c for c in _SWEEP_COLUMNS if c not in result]):
        raise OptionError(f"This table lacks {', '.join(absent)}. Pass a sweep's table, with those columns.")
    for kind, result_type in _TYPES.items():
        if isinstance(result, result_type):
            return kind
    raise OptionError(
        f"A report is of an Estimate, a Profile, a Comparison or a sweep's table, not of {result!r:.60}."
    )


def overview_of(result: Result) -> Overview:
    match result:
        case Estimate():
            return estimate_overview(result)
        case Profile():
            return profile_overview(result)
        case Comparison():
            return comparison_overview(result)
    return sweep_overview(result)


def estimate_overview(estimate: Estimate) -> Overview:
    nodes = nodes_with_shares(estimate)[_NODE_COLUMNS].sort_values("time_s", ascending=False, kind="stable")
    return Overview(
        title=estimate_text.title(estimate),
        conditions=estimate_text.conditions(estimate),
        warnings=_with_flags(estimate),
        facts=list(_estimate_facts(estimate)),
        notes=estimate_text.further_notes(estimate),
        problems={"Why nodes are inaccurate": _causes(estimate)} if estimate.inaccurate_nodes else {},
        tables=_shared_tables(estimate) | {NODES: nodes},
    )


def _with_flags(estimate: Estimate) -> list[str]:
    """A file does not know whether its reader works in Python or on the command line."""
    warnings, guess = estimate_text.warnings(estimate), estimate.guessed_size
    if guess and (flag := _flag_form(guess.fix)):
        warnings[0] += f" On the command line: {flag}"
    return warnings


def nodes_with_shares(estimate: Estimate) -> pd.DataFrame:
    times_s = estimate.nodes["time_s"]
    return estimate.nodes.assign(share=times_s / (times_s.sum() or 1.0))


def _estimate_facts(estimate: Estimate) -> Iterator[Fact]:
    band = estimate_text.likely(estimate)
    proviso = ", if the guesses below are right" * bool(band and estimate.inaccurate_nodes)
    lacking = "at the guessed size" if estimate.guessed_size else "no validated interval"
    yield Fact("Latency", seconds(estimate.latency_s), band + proviso or lacking)
    yield Fact("Bottleneck", estimate.bottleneck, estimate_text.bounds(estimate))
    devices = estimate.rows("memory")
    for device in devices:
        label = "Peak memory" + f" on {device.name}" * (len(devices) > 1)
        detail = f"{estimate_text.memory_parts(device)}; {estimate_text.memory_verdict(estimate, device)}"
        if len(devices) == 1 and (reserved := estimate_text.reserved_memory(estimate)):
            detail += f"; {reserved} reserved"
        alarm = device.fits is False or estimate.near_memory_limit
        yield Fact(label, size(device.peak_bytes), detail, alarm)
    work = f"{count(estimate.flops)} FLOPs, {count(estimate.parameters)} parameters"
    yield Fact("Work", f"{count(estimate.macs)} MACs", work)
    nodes = f"{len(estimate.inaccurate_nodes):,} of {plural(len(estimate.nodes), 'node')}"
    if estimate.inaccurate_nodes:
        yield Fact("Inaccurate", percent(estimate.inaccurate_share), f"of the time, in {nodes}", alarm=True)
    else:
        yield Fact("Inaccurate", "none", nodes)


def _causes(estimate: Estimate) -> pd.DataFrame:
    rows = [
        (c.reason, c.detail, c.fix, _flag_form(c.fix), c.share, len(c.nodes), c.nodes[0])
        for c in sorted(estimate.rows("caveats"), key=lambda cause: -cause.share)
    ]
    return pd.DataFrame(
        rows, columns=["reason", "assumed", "fix", "as_flags", "share", "nodes", "first_node"]
    )


def _flag_form(fix: str) -> str:
    """Empty where the command line has no other words for it."""
    spelt = as_flags(fix)
    return spelt if spelt.count("--") > fix.count("--") else ""


def profile_overview(profile: Profile) -> Overview:
    where = f" on {profile.device_name}" if profile.device_name else ""
    return Overview(
        title=f"{profile.name}{where}, measured",
        conditions=estimate_text.conditions(side_of(profile)),
        facts=list(_profile_facts(profile)),
        notes=profile.notes,
        problems={},
        tables=_shared_tables(profile) | ({} if profile.ranges is None else {"Ranges": profile.ranges}),
    )


def _profile_facts(profile: Profile) -> Iterator[Fact]:
    if profile.latency_s is None:
        yield Fact("Latency", "unknown", "the source has no end-to-end time")
    elif len(profile.run_times_s) > 1 and (spread := profile.spread_s):
        runs = f"{len(profile.run_times_s)} runs, from {seconds(spread[0])} to {seconds(spread[1])}"
        yield Fact("Latency", seconds(profile.latency_s), runs)
    else:
        yield Fact("Latency", seconds(profile.latency_s), "end to end")
    yield Fact(
        "Kernel time", seconds(profile.kernel_sum_s), f"the sum of {plural(len(profile.kernels), 'kernel')}"
    )
    if profile.setup_s is not None:
        yield Fact("Set-up", seconds(profile.setup_s), "once, to load and optimise the model")
    if profile.memory_growth_bytes is not None:
        yield Fact("Memory", size(profile.memory_growth_bytes), "growth of the process")


def _shared_tables(result: Estimate | Profile) -> dict[str, pd.DataFrame]:
    """Without those that would say nothing, for lack of shapes or modules."""
    tables = {name: shared_table(result, name) for name in TITLES}
    if not tables["shape"]["input_shapes"].map(len).any():
        del tables["shape"]
    if set(tables["module"].index) <= {NO_MODULE}:
        del tables["module"]
    return {TITLES[name]: table for name, table in tables.items()}


def comparison_overview(comparison: Comparison) -> Overview:
    rows = comparison.table.drop(columns=_LEFT_OUT, errors="ignore").rename(columns={"level": "matched_by"})
    rows["matched_by"] = rows["matched_by"].replace("", "unmatched")
    guesses = [note for note in comparison.notes if "guessed size" in note]
    against = "predicted against measured" if comparison.kind == "prediction" else "against a baseline"
    return Overview(
        title=f"{comparison.subject.name}, {against}",
        conditions="" if comparison.basis == "latency" else "sums of kernels, for lack of an end-to-end time",
        warnings=guesses,
        facts=list(_comparison_facts(comparison)),
        notes=[note for note in comparison.notes if note not in guesses],
        problems={},
        tables={
            "Gaps by operator": comparison.by_op(),
            "Gaps by input shape": comparison.by_shape(),
            "All rows": rows.sort_values("gap_s", key=lambda gaps: -gaps.abs(), kind="stable"),
        },
    )


def side_labels(comparison: Comparison) -> tuple[str, str]:
    return ("Predicted", "Measured") if comparison.kind == "prediction" else ("This", "Baseline")


def _comparison_facts(comparison: Comparison) -> Iterator[Fact]:
    subject, reference = comparison.subject, comparison.reference
    labels = side_labels(comparison)
    yield Fact(labels[0], seconds(comparison.predicted_s), described(subject))
    yield Fact(labels[1], seconds(comparison.measured_s), described(reference))
    if comparison.kind == "prediction":
        yield _error(comparison, subject)
        parts = (
            f"{part.replace('_', ' ')} {signed(seconds(s))}" for part, s in comparison.gap_parts_s.items()
        )
        yield Fact("Gap", signed(seconds(comparison.gap_s)), ", ".join(parts))
    else:
        speedup = f"{comparison.speedup:.2f}x" if comparison.predicted_s else "unknown"
        yield Fact("Speedup", speedup, f"{signed(seconds(comparison.gap_s))} a run")
    if subject.peak_memory_bytes is not None and reference.peak_memory_bytes is not None:
        change = signed(size(subject.peak_memory_bytes - reference.peak_memory_bytes))
        yield Fact(
            "Peak memory",
            change,
            f"{size(subject.peak_memory_bytes)} against {size(reference.peak_memory_bytes)}",
        )
    levels = [f"{percent(share)} by {_LEVELS[level]}" for level, share in comparison.share_by_level.items()]
    detail = f"of {labels[1].lower()} kernel time" + f": {', '.join(levels)}" * bool(levels)
    yield Fact("Matched", f"{comparison.matched_share:.1%}", detail, alarm=comparison.matched_share < 0.9)


def _error(comparison: Comparison, subject: Side) -> Fact:
    error = f"{comparison.error:+.1%}" if comparison.measured_s else "unknown"
    if comparison.within_interval is None or subject.interval_s is None:
        return Fact("Error", error, "of the measured time")
    where, band = "inside" if comparison.within_interval else "outside", map(seconds, subject.interval_s)
    detail = f"measured {where} the likely {' to '.join(band)}"
    return Fact("Error", error, detail, alarm=not comparison.within_interval)


def sweep_overview(table: pd.DataFrame) -> Overview:
    graphs, devices = (list(map(str, table[column].unique())) for column in ("graph", "device"))
    failed = table["latency_s"].isna()
    shown = [*sweep_text.varied(table), *({"error"} & set(table))]
    numbered, notes = sweep_text.with_numbered_notes(table)
    conditions = [plural(len(table), "point"), *map(str, sweep_text.settings(table))]
    return Overview(
        title=f"Sweep of {_named(graphs, 'graph')} on {_named(devices, 'device')}",
        conditions=", ".join(filter(None, conditions)),
        warnings=sweep_text.warnings(table),
        facts=list(_sweep_facts(table)),
        notes=[f"{number}. {note}" if number else note for number, note in notes],
        problems={"Points that failed": table.loc[failed, shown]} if failed.any() else {},
        tables={POINTS: numbered},
    )


def _named(names: Sequence[str], noun: str) -> str:
    return names[0] if len(names) == 1 else plural(len(names), noun)


def _sweep_facts(table: pd.DataFrame) -> Iterator[Fact]:
    contenders = table[sweep_text.is_contender(table)]
    for label, column, least, unit in _BESTS:
        usable = contenders[contenders[column].notna()] if column in table else table.head(0)
        if not usable.empty:
            best = usable.sort_values(column, ascending=least, kind="stable").head(1)
            point, unsure = best.to_dict("records")[0], bool(sweep_text.is_inaccurate(best).any())
            detail = sweep_text.point_name(point, sweep_text.varied(table))
            detail += "; has inaccurate nodes" * unsure
            yield Fact(label, cell(column, point[column]) + unit, detail, alarm=unsure)
    for label, marked, detail in (
        ("Cannot run", sweep_text.column_is(table, "can_run", False), "in that runtime on that device"),
        ("Too large", sweep_text.does_not_fit(table), "for the device's memory"),
        ("Near the limit", sweep_text.column_is(table, "near_memory_limit", True), "of the device's memory"),
        ("Inaccurate", sweep_text.is_inaccurate(table), "with inaccurate nodes"),
        ("Failed", table["latency_s"].isna(), "with an error"),
    ):
        if marked.any():
            yield Fact(label, plural(int(marked.sum()), "point"), detail, alarm=True)


def device_overview(device: Device) -> Overview:
    conditions = [
        device.kind,
        device.architecture,
        device.compute_capability and f"compute capability {device.compute_capability}",
        device.sms and f"{device.sms} SMs",
        device.cores and plural(device.cores, "core"),
        device.clock_mhz and f"{device.clock_mhz:.0f} MHz",
        device.vector_bits and f"{device.vector_bits}-bit vectors",
        device.power_w and f"{device.power_w:g} W",
    ]
    facts = [
        Fact("Memory", size(device.memory_bytes) if device.memory_bytes else "not given"),
        Fact("Bandwidth", f"{count(device.bandwidth_bytes_s)}B/s"),
        Fact("Fitted values", "none of its own" if device.fitted is None else "its own"),
    ]
    peaks = pd.DataFrame({"dtype": list(device.peak_tflops), "peak_flops_per_s": device.peak_tflops.values()})
    peaks["peak_flops_per_s"] *= 1e12
    # The intensity above which a kernel is bound by compute, not memory.
    peaks["FLOPs a byte at the ridge"] = peaks["peak_flops_per_s"] / device.bandwidth_bytes_s
    return Overview(
        title=f"{device.name}: {device.title}" if device.title else device.name,
        conditions=", ".join(map(str, filter(None, conditions))),
        facts=facts,
        notes=[*filter(None, [device.notes]), *(f"Checked against {s.title}." for s in device.sources)],
        problems={},
        tables={"Peaks": peaks},
    )
