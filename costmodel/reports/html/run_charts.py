"""Charts of one run: its schedule and its roofline, beside its modules and its memory."""

from collections.abc import Iterator, Sequence
from itertools import chain, groupby
from math import sqrt

from costmodel.common.units import count, percent, plural, seconds
from costmodel.estimator.kernel_tables import UNKNOWN_OP
from costmodel.estimator.result import Estimate
from costmodel.hardware.spec import Device
from costmodel.profiles.profile import Profile
from costmodel.reports.drawing import (
    DASHES,
    EDGE,
    INK,
    MOST_MARKS,
    OTHER,
    Chart,
    Colours,
    Json,
    colours_of,
    hover,
    layout,
    log_axis,
    name_axis,
    plain,
    time_axis,
)
from costmodel.reports.html.flame_graph import flame_graph
from costmodel.reports.html.memory_charts import memory_charts
from costmodel.reports.timeline import Span, spans

_LEFT_OUT = "more micro-batches like these"
_COMPUTING = ("forward", "backward", "recompute", "optimizer")


def run_charts(result: Estimate | Profile) -> Iterator[Chart]:
    if not result.kernels["time_s"].any():
        return
    colours = Colours(result.by_op()["time_s"].to_dict())
    yield _schedule(result, colours)
    yield from flame_graph(result)
    if isinstance(result, Estimate):
        yield from memory_charts(result)
    yield from _roofline(result, colours)


def _schedule(result: Estimate | Profile, colours: Colours) -> Chart:
    lanes: dict[str, list[Span]] = {}
    for span in spans(result):
        lanes.setdefault(span.lane, []).append(span._replace(op=span.op or UNKNOWN_OP))
    length_s = max(span.end_s for lane in lanes.values() for span in lane) or 1.0
    bars = [(row, span) for row, lane in enumerate(lanes.values()) for span in _merged(lane, length_s)]
    is_training = isinstance(result, Estimate) and result.training is not None
    series = [_phase(span) if is_training else colours.series(span.op) for _, span in bars]
    traces = [
        {
            "type": "bar",
            "orientation": "h",
            "name": plain(name),
            "y": [row for row, _ in own],
            "base": [span.start_s for _, span in own],
            "x": [span.end_s - span.start_s for _, span in own],
            "width": 0.7,
            "marker": {"color": EDGE if name == _LEFT_OUT else colour, "line": {"width": 0}},
            "hoverinfo": "text",
            "hovertext": [
                hover(span.name, f"{span.op}, {seconds(span.end_s - span.start_s)}") for _, span in own
            ],
            "picks": [(span.name, span.nodes) for _, span in own],
        }
        for name, colour in (colours_of(series) if is_training else colours.by_series).items()
        if (own := [bar for bar, its in zip(bars, series, strict=True) if its == name])
    ]
    times = time_axis("", range=[0, length_s])
    height = 70 + (40 if len(lanes) < 5 else 22) * len(lanes)
    figure = layout(times, name_axis(list(lanes)), height, barmode="overlay")
    return Chart("Timeline", _schedule_caption(result), traces, figure, wide=True)


def _phase(span: Span) -> str:
    if span.phase == "steady":
        return _LEFT_OUT
    return span.phase if span.phase in _COMPUTING else "communication"


def _schedule_caption(result: Estimate | Profile) -> str:
    zoom = "Drag to zoom, and double-click to go back."
    if not isinstance(result, Estimate):
        return f"Where the source gives no start times, the kernels stand end to end. {zoom}"
    if result.rows("timeline"):
        return f"One device of each stage, with the streams that it communicates on. A gap is idle. {zoom}"
    busy = ", ".join(f"{lane.name} {percent(lane.utilisation)}" for lane in result.rows("lanes"))
    host = " A host lane shows the time to issue each kernel." * any(
        k.issue_s for k in result.rows("kernels")
    )
    return f"Busy: {busy}.{host} {zoom}"


def _merged(lane: Sequence[Span], length_s: float) -> Iterator[Span]:
    """In a crowded lane, short neighbours become one bar, coloured as the longest of them."""
    slot_s = length_s / MOST_MARKS

    def slot(span: Span) -> object:
        is_short = len(lane) > MOST_MARKS and span.end_s - span.start_s < slot_s
        return span.start_s // slot_s if is_short else span

    for _, group in groupby(sorted(lane, key=lambda span: span.start_s), key=slot):
        members = list(group)
        longest = max(members, key=lambda span: span.end_s - span.start_s)
        name = longest.name + f" and {len(members) - 1} more" * (len(members) > 1)
        nodes = tuple(node for span in members for node in span.nodes)
        yield longest._replace(name=name, start_s=members[0].start_s, end_s=members[-1].end_s, nodes=nodes)


def _roofline(result: Estimate | Profile, colours: Colours) -> Iterator[Chart]:
    kernels = result.kernels.astype({"flops": float, "bytes": float})
    kernels = kernels[(kernels["flops"] > 0) & (kernels["bytes"] > 0) & (kernels["time_s"] > 0)]
    if kernels.empty:
        return
    alike = kernels.groupby(["op", "flops", "bytes", "device"], as_index=False).agg(
        name=("name", "first"), kernels=("name", "size"), time_s=("time_s", "sum"), nodes=("nodes", list)
    )
    points = alike.nlargest(MOST_MARKS, "time_s").to_dict("records")
    longest_s = points[0]["time_s"]
    for point in points:
        point["x"], point["y"] = (
            point["flops"] / point["bytes"],
            point["flops"] * point["kernels"] / point["time_s"],
        )
    traces: list[Json] = [
        {
            "type": "scatter",
            "mode": "markers",
            "name": plain(series),
            "x": [p["x"] for p in own],
            "y": [p["y"] for p in own],
            "marker": {
                "color": colour,
                "opacity": 0.75,
                "line": {"width": 0},
                "size": [6 + 20 * sqrt(p["time_s"] / longest_s) for p in own],
            },
            "hoverinfo": "text",
            "hovertext": [
                hover(
                    p["name"],
                    f"{plural(p['kernels'], p['op'] + ' kernel')}, {seconds(p['time_s'])}",
                    f"{count(p['y'])} FLOP/s at {p['x']:.3g} FLOPs a byte",
                )
                for p in own
            ],
            "picks": [(f"{p['op']} like {p['name']}", chain.from_iterable(p["nodes"])) for p in own],
        }
        for series, colour in colours.by_series.items()
        if (own := [p for p in points if colours.series(p["op"] or OTHER) == series])
    ]
    caption = "A circle stands for kernels of the same work, and grows with their time."
    if isinstance(result, Estimate):
        intensities = [point["x"] for point in points]
        traces += _roofs(result, min(intensities) / 2, max(intensities) * 2)
        caption += (
            " A roof is the spec's bandwidth and peak; data that stays in cache can lie above its slope."
        )
    x_axis = log_axis("FLOPs a byte", tickformat=",~g")
    yield Chart("Roofline", caption, traces, layout(x_axis, log_axis("achieved FLOP/s"), height=380))


def _roofs(estimate: Estimate, least: float, most: float) -> Iterator[Json]:
    """For each device, the peak of each type that its matrix kernels use; without any, its vector peak."""
    drawn = 0
    for name, spec in estimate.specs.items():
        device = Device(**spec)
        own = [kernel for kernel in estimate.rows("kernels") if kernel.device == name and kernel.flops]
        matrix = [kernel for kernel in own if kernel.macs]
        peaks = {device.peak(dtype, bool(matrix))[:2] for dtype in {kernel.dtype for kernel in matrix or own}}
        used = min(estimate.threads / device.cores, 1.0) if estimate.threads and device.cores else 1.0
        for whole_rate, dtype in sorted(peaks, reverse=True):
            rate, bandwidth = whole_rate * used, device.bandwidth_bytes_s
            ridge = rate / bandwidth
            xs = [min(least, ridge / 2), ridge, max(most, ridge * 2)]
            label = f"{name} " * (len(estimate.specs) > 1) + f"{dtype} roof"
            yield {
                "type": "scatter",
                "mode": "lines",
                "name": plain(label),
                "x": xs,
                "y": [min(rate, x * bandwidth) for x in xs],
                "line": {"color": INK, "width": 1.5, "dash": DASHES[drawn % len(DASHES)]},
                "hoverinfo": "text",
                "hovertext": hover(label, f"{count(rate)} FLOP/s, {count(bandwidth)} B/s"),
            }
            drawn += 1
