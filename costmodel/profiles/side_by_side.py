"""`compare`: two results side by side."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Sequence
from math import nan
from typing import TYPE_CHECKING, Any

from costmodel.common.errors import OptionError
from costmodel.common.rendering import render
from costmodel.estimator.result import Estimate
from costmodel.profiles.comparison import TIME_COLUMNS, Comparison, Side, kind_of_sides, with_gaps
from costmodel.profiles.differences import differences
from costmodel.profiles.kernel_matching import (
    Entry,
    Group,
    match_kernels,
    measured_entries,
    predicted_entries,
)
from costmodel.profiles.node_matching import match_nodes
from costmodel.profiles.profile import MeasurementWarning, Profile

if TYPE_CHECKING:
    import pandas as pd

#: The sum of kernels over the end-to-end time, from which on it is worth a note.
_INFLATED = 1.1


def compare(subject: Estimate | Profile, reference: Estimate | Profile) -> Comparison:
    """An estimate against a profile (in either order), or an estimate or a profile against a baseline."""
    for given in (subject, reference):
        if not isinstance(given, Estimate | Profile):
            raise OptionError(
                f"compare takes what estimate, measure or read_profile return, not {given!r:.60}."
            )
    if isinstance(subject, Profile) and isinstance(reference, Estimate):
        subject, reference = reference, subject
    sides = side_of(subject), side_of(reference)
    kind = kind_of_sides(*sides)
    groups: list[Group] = []
    if isinstance(reference, Estimate):
        assert isinstance(subject, Estimate)
        table = _node_table(subject, reference)
    else:
        groups = _matched(subject, reference)
        table = _kernel_table(groups, kind)
    doubts = differences(subject, reference, groups)
    for doubt in doubts:
        warnings.warn(doubt, MeasurementWarning, stacklevel=2)
    comparison = Comparison(subject=sides[0], reference=sides[1], table=table)
    comparison.notes = tuple(dict.fromkeys((*doubts, *_notes(comparison, subject, reference))))
    if isinstance(subject, Estimate) and isinstance(reference, Profile):
        comparison._results = subject, reference
    return comparison


def _matched(subject: Estimate | Profile, reference: Profile) -> list[Group]:
    if isinstance(subject, Profile):
        return match_kernels(measured_entries(subject), measured_entries(reference), {})
    ops = {node.name: node.op for node in subject.rows("nodes")}
    return match_kernels(predicted_entries(subject), measured_entries(reference, subject), ops)


def side_of(result: Estimate | Profile) -> Side:
    if isinstance(result, Profile):
        kernel_sum_s, source, interval_s, peak_bytes = result.kernel_sum_s, result.source, None, None
    else:
        kernel_sum_s = sum(map(result._running_s, result.rows("kernels")))
        source, interval_s, peak_bytes = "estimate", result.interval_s, result.peak_memory_bytes
    return Side(
        result.name,
        source,
        result.device_name,
        result.runtime,
        result.dtype,
        result.weight_dtype if isinstance(result, Estimate) else None,
        result.layout,
        result.threads,
        result.dims,
        result.latency_s,
        kernel_sum_s,
        interval_s,
        peak_bytes,
        *(
            (result.macs, result.parameters, render("text.estimate.conditions", result))
            if isinstance(result, Estimate)
            else ()
        ),
    )


def _kernel_table(groups: Sequence[Group], kind: str) -> pd.DataFrame:
    import pandas as pd

    columns = ["name", "op", "level", *TIME_COLUMNS[kind], "nodes", "input_shapes", "output_shapes"]
    rows = [_group_row(group) for group in groups if group.measured or _total_s(group.predicted)]
    return with_gaps(pd.DataFrame(rows, columns=[*columns, "kernels", "reference_kernels"]), kind)


def _group_row(group: Group) -> tuple[Any, ...]:
    """Named after its longest kernel. The subject's has the graph's own op, where a profile's may not."""
    main = max(group.predicted or group.measured, key=lambda entry: entry.time_s)
    count = max(len(group.predicted), len(group.measured))
    name = main.name if count == 1 else f"{main.name} and {count - 1} more"
    nodes = dict.fromkeys(node for entry in (main, *group.predicted, *group.measured) for node in entry.nodes)
    shapes = ((), ()) if group.level == "op" else (main.input_shapes, main.output_shapes)
    return (
        f"every {main.op}" if group.level == "op" and count > 1 else name,
        main.op,
        group.level,
        _total_s(group.predicted),
        _total_s(group.measured),
        tuple(nodes),
        *shapes,
        tuple(entry.name for entry in group.predicted),
        tuple(entry.name for entry in group.measured),
    )


def _total_s(entries: Sequence[Entry]) -> float:
    return sum(entry.time_s for entry in entries) if entries else nan


def _node_table(subject: Estimate, baseline: Estimate) -> pd.DataFrame:
    import pandas as pd

    nodes = subject.rows("nodes")
    names = {node.name for node in nodes}
    rows = [
        (
            node.name + " (baseline)" * (after is None and node.name in names),
            node.op,
            level,
            *(side.time_s if side else nan for side in (after, before)),
            *(side.bound if side else "" for side in (after, before)),
            node.input_shapes,
            node.module,
            before.name if before and after and before.name != after.name else "",
        )
        for after, before, level in match_nodes(nodes, baseline.rows("nodes"))
        if (node := after or before)
    ]
    columns = ["name", "op", "level", *TIME_COLUMNS["estimates"], "bound", "baseline_bound", "input_shapes"]
    columns += ["module", "baseline_name"]
    return with_gaps(pd.DataFrame(rows, columns=columns).set_index("name"), "estimates")


def _notes(comparison: Comparison, *results: Estimate | Profile) -> Iterator[str]:
    if comparison.basis == "kernels":
        yield "A profile has no end-to-end time, so the sums of kernel times are compared."
    if any(isinstance(result, Profile) and result.kernels.empty for result in results):
        yield "A profile lists no kernels, so only the end-to-end times are compared."
    reference = comparison.reference
    inflation = reference.kernel_sum_s / reference.latency_s if reference.latency_s else 1.0
    if comparison.kind == "prediction" and inflation > _INFLATED:
        yield (
            f"The measured kernels add up to {inflation:.0%} of the run, as profiling slows them down. "
            "That lowers each row's error, and is given back between kernels."
        )
    for result in results:
        if isinstance(result, Estimate) and result.inaccurate_nodes:
            yield f"Inaccurate nodes take {result.inaccurate_share:.0%} of the estimate of {result.name}."
        yield from result.notes
