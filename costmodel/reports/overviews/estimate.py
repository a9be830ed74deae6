"""What a report says about an Estimate."""

from collections.abc import Iterator

import pandas as pd

from costmodel.common.units import count, percent, plural, seconds, size
from costmodel.estimator.kernel_tables import NO_MODULE
from costmodel.estimator.result import Estimate
from costmodel.profiles.profile import Profile
from costmodel.reports.overviews.parts import Fact, Overview
from costmodel.reports.text import estimate as estimate_text
from costmodel.reports.text.flags import as_flags
from costmodel.reports.text.tables import TITLES, shared_table

NODES = "Nodes"
_NODE_COLUMNS = ["op", "module", "time_s", "share", "bound", "macs", "bytes", "output_shapes", "inaccurate"]


def estimate_overview(estimate: Estimate) -> Overview:
    nodes = nodes_with_shares(estimate)[_NODE_COLUMNS].sort_values("time_s", ascending=False, kind="stable")
    return Overview(
        title=estimate_text.title(estimate),
        conditions=estimate_text.conditions(estimate),
        warnings=_with_flags(estimate),
        facts=list(_estimate_facts(estimate)),
        notes=estimate_text.further_notes(estimate),
        problems={"Why nodes are inaccurate": _causes(estimate)} if estimate.inaccurate_nodes else {},
        tables=shared_tables(estimate) | {NODES: nodes},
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


def shared_tables(result: Estimate | Profile) -> dict[str, pd.DataFrame]:
    """Without those that would say nothing, for lack of shapes or modules."""
    tables = {name: shared_table(result, name) for name in TITLES if name != "tree"}
    if not tables["shape"]["input_shapes"].map(len).any():
        del tables["shape"]
    if set(tables["module"].index) <= {NO_MODULE}:
        del tables["module"]
    return {TITLES[name]: table for name, table in tables.items()}
