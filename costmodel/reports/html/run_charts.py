"""Charts of one run: its schedule, its roofline and its memory."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from math import sqrt

from costmodel.common.units import count, percent, plural, seconds, size
from costmodel.estimator.kernel_tables import UNKNOWN_OP
from costmodel.estimator.result import Estimate
from costmodel.hardware.spec import Device
from costmodel.profiles.profile import Profile
from costmodel.reports.drawing import (
    INK,
    OTHER,
    SERIES,
    Chart,
    Colours,
    Json,
    axis,
    hover,
    layout,
    log_axis,
    plain,
    time_axis,
)
from costmodel.reports.timeline import Span, live_bytes, spans

#: Of bars in a lane, or points in a curve: more than a screen has pixels for.
_MOST_MARKS = 1500
_DASHES = ("solid", "dash", "dot", "dashdot")


def run_charts(result: Estimate | Profile) -> Iterator[Chart]:
    if not result.kernels["time_s"].any():
        return
    colours = Colours(result.by_op()["time_s"].to_dict())
    yield _schedule(result, colours)
    yield from _roofline(result, colours)
    if isinstance(result, Estimate) and result.rows("buffers"):
        yield _memory(result)


def _schedule(result: Estimate | Profile, colours: Colours) -> Chart:
    lanes: dict[str, list[Span]] = {}
    for span in spans(result):
        lanes.setdefault(span.lane, []).append(span._replace(op=span.op or UNKNOWN_OP))
    length_s = max(span.end_s for lane in lanes.values() for span in lane) or 1.0
    bars = [(row, span) for row, lane in enumerate(lanes.values()) for span in _merged(lane, length_s)]
    traces = [
        {
            "type": "bar",
            "orientation": "h",
            "name": plain(series),
            "y": [row for row, _ in own],
            "base": [span.start_s for _, span in own],
            "x": [span.end_s - span.start_s for _, span in own],
            "width": 0.7,
            "marker": {"color": colour},
            "hoverinfo": "text",
            "hovertext": [
                hover(span.name, f"{span.op}, {seconds(span.end_s - span.start_s)}") for _, span in own
            ],
        }
        for series, colour in colours.by_series.items()
        if (own := [(row, span) for row, span in bars if colours.series(span.op) == series])
    ]
    rows = axis("", tickvals=list(range(len(lanes))), ticktext=list(map(plain, lanes)), autorange="reversed")
    rows |= {"showgrid": False, "fixedrange": True, "ticklabelstandoff": 6}
    times = time_axis("time", range=[0, length_s])
    figure = layout(times, rows, height=100 + 44 * len(lanes), barmode="overlay")
    return Chart("Schedule", _schedule_caption(result), traces, figure, wide=True)


def _schedule_caption(result: Estimate | Profile) -> str:
    zoom = "Drag to zoom, and double-click to go back."
    if not isinstance(result, Estimate):
        return f"Where the source gives no start times, the kernels stand end to end. {zoom}"
    busy = ", ".join(f"{lane.name} {percent(lane.utilisation)}" for lane in result.rows("lanes"))
    host = " A host lane shows the time to issue each kernel." * any(
        k.issue_s for k in result.rows("kernels")
    )
    return f"Busy: {busy}.{host} {zoom}"


def _merged(lane: Sequence[Span], length_s: float) -> Iterator[Span]:
    """In a crowded lane, short neighbours become one bar, coloured as the longest of them."""
    slot_s = length_s / _MOST_MARKS

    def slot(span: Span) -> object:
        is_short = len(lane) > _MOST_MARKS and span.end_s - span.start_s < slot_s
        return span.start_s // slot_s if is_short else span

    for _, group in groupby(sorted(lane, key=lambda span: span.start_s), key=slot):
        members = list(group)
        longest = max(members, key=lambda span: span.end_s - span.start_s)
        name = longest.name + f" and {len(members) - 1} more" * (len(members) > 1)
        yield longest._replace(name=name, start_s=members[0].start_s, end_s=members[-1].end_s)


def _roofline(result: Estimate | Profile, colours: Colours) -> Iterator[Chart]:
    kernels = result.kernels.astype({"flops": float, "bytes": float})
    kernels = kernels[(kernels["flops"] > 0) & (kernels["bytes"] > 0) & (kernels["time_s"] > 0)]
    if kernels.empty:
        return
    alike = kernels.groupby(["op", "flops", "bytes", "device"], as_index=False).agg(
        name=("name", "first"), kernels=("name", "size"), time_s=("time_s", "sum")
    )
    points = alike.nlargest(_MOST_MARKS, "time_s").to_dict("records")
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
    yield Chart("Roofline", caption, traces, layout(x_axis, log_axis("achieved FLOP/s"), height=400))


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
                "line": {"color": INK, "width": 1.5, "dash": _DASHES[drawn % len(_DASHES)]},
                "hoverinfo": "text",
                "hovertext": hover(label, f"{count(rate)} FLOP/s, {count(bandwidth)} B/s"),
            }
            drawn += 1


def _memory(estimate: Estimate) -> Chart:
    devices, curves = estimate.rows("memory"), live_bytes(estimate)
    largest = max(device.activation_bytes for device in devices)
    power = min(max(largest.bit_length() - 1, 0) // 10, 4)
    unit, scale = ("B", "KiB", "MiB", "GiB", "TiB")[power], 1024**power
    traces: list[Json] = []
    for index, device in enumerate(devices):
        curve = _thinned(curves[device.name])
        traces.append(
            {
                "type": "scatter",
                "mode": "lines",
                "name": plain(device.name),
                "x": [time_s for time_s, _ in curve],
                "y": [held / scale for _, held in curve],
                "line": {"shape": "hv", "width": 1.2, "color": SERIES[index % len(SERIES)]},
                "fill": "tozeroy",
                "fillcolor": SERIES[index % len(SERIES)] + "26",
                "hoverinfo": "text",
                "hovertext": [f"{size(held)} at {seconds(time_s)}" for time_s, held in curve],
            }
        )
    peaks = [
        {"x": d.peak_s, "y": d.activation_bytes / scale, "text": f"peak {size(d.activation_bytes)}"}
        | {"ax": 50 if d.peak_s < estimate.latency_s / 2 else -50, "ay": -16, "arrowwidth": 1}
        for d in devices
        if d.activation_bytes
    ]
    heights = axis(f"live activations ({unit})", range=[0, 1.15 * (largest / scale or 1)])
    times = time_axis("time", range=[0, estimate.latency_s])
    figure = layout(times, heights, height=400, annotations=peaks, showlegend=len(devices) > 1)
    caption = f"Activations only: {size(estimate.weight_bytes)} of weights stay in memory throughout."
    return Chart("Memory over time", caption, traces, figure)


def _thinned(curve: list[tuple[float, int]]) -> list[tuple[float, int]]:
    """A long curve keeps the highest and the lowest point of each stretch."""
    if len(curve) <= _MOST_MARKS:
        return curve
    length = 2 * len(curve) // _MOST_MARKS
    stretches = [curve[start : start + length] for start in range(0, len(curve), length)]
    extremes = {pick(points, key=lambda point: point[1]) for points in stretches for pick in (min, max)}
    return sorted({curve[0], *extremes, curve[-1]})
