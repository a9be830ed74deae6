"""What happens when: the spans on each lane, the live bytes, and both in the Trace Event format."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Container, Iterator
from itertools import accumulate, starmap
from typing import TYPE_CHECKING, Any, NamedTuple

from costmodel.estimator.lowering import HOST
from costmodel.estimator.result import Estimate
from costmodel.reports.text.estimate import heading_lines, warnings

if TYPE_CHECKING:
    from costmodel.profiles.profile import Profile


class Span(NamedTuple):
    lane: str
    name: str
    op: str
    start_s: float
    end_s: float
    nodes: tuple[str, ...]
    repeats: int
    #: Of a training step.
    phase: str = ""


def spans(result: Estimate | Profile) -> Iterator[Span]:
    """Every kernel, then the host's time to issue each, where it has a lane of its own."""
    if not isinstance(result, Estimate):
        yield from starmap(Span, result.kernels[list(Span._fields[:-1])].itertuples(index=False))
        return
    if jobs := result.rows("timeline"):
        yield from (
            Span(job.lane, job.name, job.kind, job.start_s, job.end_s, (), 1, job.kind) for job in jobs
        )
        return
    for k in result.rows("kernels"):
        # The lane is idle while it waits for the host.
        yield Span(
            k.lane, k.name, k.op, min(k.start_s + k.wait_s, k.end_s), k.end_s, k.nodes, k.repeats, k.phase
        )
    for k in result.rows("kernels"):
        if k.issue_s:
            yield Span(
                f"{k.lane}:{HOST}",
                k.name,
                k.op,
                k.issued_s - k.issue_s,
                k.issued_s,
                k.nodes,
                k.repeats,
                k.phase,
            )


def live_bytes(estimate: Estimate, kinds: Container[str] | None = None) -> dict[str, list[tuple[float, int]]]:
    """For each device, (time, bytes from then on) at every change. The weights are left out."""
    changes: dict[str, Counter[float]] = {device.name: Counter() for device in estimate.rows("memory")}
    for buffer in estimate.rows("buffers"):
        if kinds is None or buffer.kind in kinds:
            changes[buffer.device][buffer.start_s] += buffer.bytes
            changes[buffer.device][buffer.end_s] -= buffer.bytes
    curves = {}
    for device, change in changes.items():
        times_s = sorted(change)
        curves[device] = list(zip(times_s, accumulate(change[s] for s in times_s), strict=True))
    return curves


def trace(result: Estimate | Profile) -> str:
    predicted = isinstance(result, Estimate)
    doubts = result.inaccurate_nodes if isinstance(result, Estimate) else {}
    lanes: dict[str, int] = {}
    ends_ns: dict[str, int] = {}
    events: list[dict[str, Any]] = []
    for span in sorted(spans(result), key=lambda span: (span.start_s, span.end_s)):
        # Perfetto counts whole nanoseconds, and a slice must not reach into the next by rounding.
        start_ns = max(round(span.start_s * 1e9), ends_ns.get(span.lane, 0))
        end_ns = ends_ns[span.lane] = max(round(span.end_s * 1e9), start_ns)
        details: dict[str, Any] = {"op": span.op, "nodes": list(span.nodes), "repeats": span.repeats}
        if reasons := [reason for node in span.nodes for reason in doubts.get(node, ())]:
            details["inaccurate"] = list(dict.fromkeys(reasons))
        thread = lanes.setdefault(span.lane, len(lanes) + 1)
        times = {"ts": start_ns / 1000, "dur": (end_ns - start_ns) / 1000}
        events.append(_event("X", span.name, details, thread) | times | {"cat": span.op or "kernel"})
    for device, curve in live_bytes(result).items() if isinstance(result, Estimate) else ():
        events += [
            _event("C", f"{device} activations", {"bytes": held}) | {"ts": round(time_s * 1e6, 3)}
            for time_s, held in curve
        ]
    title = f"{result.name} ({'predicted' if predicted else 'measured'})"
    names = [_event("M", "process_name", {"name": title})]
    said = heading_lines(result) if isinstance(result, Estimate) else list(result.notes)
    if isinstance(result, Estimate) and (first := warnings(result)):
        names.append(_event("M", "process_labels", {"labels": " ".join(first)}))
    names += [_event("M", "thread_name", {"name": lane}, thread) for lane, thread in lanes.items()]
    return (
        json.dumps({"otherData": {"notes": said}, "traceEvents": names + events, "displayTimeUnit": "ns"})
        + "\n"
    )


def _event(phase: str, name: str, details: dict[str, Any], thread: int = 0) -> dict[str, Any]:
    return {"ph": phase, "name": name, "pid": 1, "tid": thread, "args": details}
