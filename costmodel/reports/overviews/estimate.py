"""What a report says about an Estimate."""

from collections.abc import Iterator

import pandas as pd

from costmodel.common.units import count, percent, plural, seconds, size
from costmodel.estimator.kernel_tables import NO_MODULE
from costmodel.estimator.peak_tensors import PeakTensor, peak_tensors
from costmodel.estimator.result import Estimate
from costmodel.estimator.result_rows import CaveatRow, MemoryRow
from costmodel.profiles.profile import Profile
from costmodel.reports.overviews.parts import Breakdown, Fact, Overview
from costmodel.reports.overviews.training import PHASES, SAMPLED, phase_breakdown, phase_table, training_facts
from costmodel.reports.text import estimate as estimate_text
from costmodel.reports.text.flags import as_flags
from costmodel.reports.text.tables import TITLES, shared_table

NODES, CAUSES, PEAK = "Nodes", "Why nodes are inaccurate", "At the memory peak"
_NODE_COLUMNS = ["op", "module", "time_s", "share", "bound", "macs", "bytes", "output_shapes", "inaccurate"]


def estimate_overview(estimate: Estimate) -> Overview:
    nodes = nodes_with_shares(estimate)[_NODE_COLUMNS].sort_values("time_s", ascending=False, kind="stable")
    return Overview(
        title=estimate_text.title(estimate),
        conditions=estimate_text.conditions(estimate),
        warnings=warnings_with_flags(estimate),
        facts=list(_estimate_facts(estimate)),
        breakdowns=[_time_breakdown(estimate), _memory_breakdown(estimate)],
        notes=[*estimate_text.further_notes(estimate), *[SAMPLED] * bool(estimate.rows("timeline"))],
        problems={CAUSES: cause_table(estimate)} if estimate.inaccurate_nodes else {},
        tables=shared_tables(estimate) | {NODES: nodes} | _memory_tables(estimate),
        details=({PHASES: phase_table(estimate)} if estimate.training else {})
        | ({"Lanes": estimate.lanes} if len(estimate.rows("lanes")) > 1 else {}),
    )


def _time_breakdown(estimate: Estimate) -> Breakdown:
    if estimate.training:
        return phase_breakdown(estimate)
    return Breakdown("Time by what bounds it", estimate.time_by_bound_s, seconds)


def _memory_breakdown(estimate: Estimate) -> Breakdown:
    devices = estimate.rows("memory")
    device = _fullest(devices)
    kinds = {"weights": device.weight_bytes, "activations": device.activation_bytes}
    held = (estimate.memory_by_kind_bytes or kinds) | {"runtime and slack": device.reserve_bytes}
    return Breakdown("Memory" + f" on {device.name}" * (len(devices) > 1), held, size, device.capacity_bytes)


def _fullest(devices: list[MemoryRow]) -> MemoryRow:
    """One that overflows comes before a larger one that does not."""
    return max(devices, key=lambda device: (device.fits is False, device.peak_bytes))


def _memory_tables(estimate: Estimate) -> dict[str, pd.DataFrame]:
    tensors = pd.DataFrame(peak_tensors(estimate), columns=list(PeakTensor._fields))
    if not estimate.training:
        del tensors["kind"]
    if len(estimate.rows("memory")) == 1:
        return {} if tensors.empty else {PEAK: tensors.drop(columns="device")}
    devices = estimate.memory.drop(columns="peak_s")
    if estimate.training:
        devices = devices.rename(columns={"activation_bytes": "other_bytes"})
    return {PEAK: tensors, "Memory by stage" if estimate.parallel else "Memory by device": devices}


def warnings_with_flags(estimate: Estimate) -> list[str]:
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
    yield Fact(
        "One step" if estimate.training else "Latency", seconds(estimate.latency_s), band + proviso or lacking
    )
    yield Fact("Bottleneck", estimate.bottleneck, estimate_text.bounds(estimate))
    devices = estimate.rows("memory")
    for device in [_fullest(devices)] if estimate.parallel else devices:
        label = "Peak memory" + f" on {device.name}" * (len(devices) > 1 and not estimate.parallel)
        detail = estimate_text.memory_verdict(estimate, device)
        if len(devices) > 1 and not estimate.parallel:
            detail = f"{estimate_text.memory_parts(device)}; {detail}"
        if len(devices) == 1 and (reserved := estimate_text.reserved_memory(estimate)):
            detail += f"; {reserved} reserved"
        alarm = device.fits is False or estimate.near_memory_limit
        yield Fact(label, size(device.peak_bytes), detail, alarm)
    if estimate.training:
        yield from training_facts(estimate)
    else:
        work = f"{count(estimate.flops)} FLOPs, {count(estimate.parameters)} parameters"
        yield Fact("Work", f"{count(estimate.macs)} MACs", work)
    nodes = f"{len(estimate.inaccurate_nodes):,} of {plural(len(estimate.nodes), 'node')}"
    if estimate.inaccurate_nodes:
        yield Fact("Inaccurate", percent(estimate.inaccurate_share), f"of the time, in {nodes}", alarm=True)
    else:
        yield Fact("Inaccurate", "none", nodes)


def ranked_causes(estimate: Estimate) -> list[CaveatRow]:
    return sorted(estimate.rows("caveats"), key=lambda cause: -cause.share)


def cause_table(estimate: Estimate) -> pd.DataFrame:
    rows = [
        (c.reason, c.detail, c.fix, _flag_form(c.fix), c.share, len(c.nodes), c.nodes[0])
        for c in ranked_causes(estimate)
    ]
    return pd.DataFrame(
        rows, columns=["reason", "assumed", "fix", "as_flags", "share", "nodes", "first_node"]
    )


def _flag_form(fix: str) -> str:
    """Empty where the command line has no other words for it."""
    spelt = as_flags(fix)
    return spelt if spelt.count("--") > fix.count("--") else ""


def shared_tables(result: Estimate | Profile) -> dict[str, pd.DataFrame]:
    """Without those that would say nothing, for lack of shapes or modules."""
    tables = {name: shared_table(result, name) for name in TITLES if name != "tree"}
    if not tables["shape"]["input_shapes"].map(len).any():
        del tables["shape"]
    if set(tables["module"].index) <= {NO_MODULE}:
        del tables["module"]
    else:
        tree = shared_table(result, "tree").sort_values(["time_s", "depth"], ascending=[False, True])
        tables["module"] = tree.drop(columns="depth")
    return {TITLES[name]: table for name, table in tables.items()}
