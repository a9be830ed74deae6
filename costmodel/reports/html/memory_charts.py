"""Charts of an estimate's memory: how it goes over time, and what fills it at the peak."""

from collections import Counter
from collections.abc import Iterator

from costmodel.common.units import plural, seconds, size
from costmodel.estimator.peak_tensors import peak_tensors
from costmodel.estimator.result import Estimate
from costmodel.reports.drawing import (
    INK,
    MOST_MARKS,
    Chart,
    Json,
    axis,
    byte_unit,
    colours_of,
    hover,
    layout,
    limit_line,
    name_axis,
    plain,
    stacked_bars,
    time_axis,
)
from costmodel.reports.timeline import live_bytes

_MOST_TENSORS = 12
_HEIGHT = 380
_STACKED = ("weights", "optimizer", "gradients", "activations")

Curve = list[tuple[float, int]]


def memory_charts(estimate: Estimate) -> Iterator[Chart]:
    if not estimate.rows("buffers"):
        return
    if estimate.rows("timeline"):
        yield _by_stage(estimate)
        return
    if estimate.training and len(estimate.rows("memory")) == 1:
        yield _by_kind(estimate)
    else:
        yield _by_device(estimate)
    yield from _at_the_peak(estimate)


def _by_device(estimate: Estimate) -> Chart:
    devices, curves = estimate.rows("memory"), live_bytes(estimate)
    unit, scale = byte_unit(max(device.activation_bytes for device in devices))
    traces = [
        _area(name, colour, _thinned(curves[name]), scale)
        | {"fill": "tozeroy" if len(devices) < 3 else "none"}
        for name, colour in colours_of(curves).items()
    ]
    fullest = max(devices, key=lambda device: device.activation_bytes)
    held = "besides the weights" if estimate.training else "live activations"
    caption = f"{size(estimate.weight_bytes)} of weights stay in memory throughout, and are not drawn."
    figure = _layout(estimate, f"{held} ({unit})", fullest.peak_s, fullest.activation_bytes, scale)
    return Chart("Memory over time", caption, traces, figure | {"showlegend": len(devices) > 1})


def _by_kind(estimate: Estimate) -> Chart:
    """Each area reaches up to the sum of its kind and those below it."""
    device = estimate.rows("memory")[0]
    unit, scale = byte_unit(device.peak_bytes)
    traces = []
    for place, (kind, colour) in enumerate(colours_of(_STACKED).items()):
        curve = [(0.0, 0), *live_bytes(estimate, _STACKED[: place + 1])[device.name]]
        curve = [
            (time_s, held + device.weight_bytes) for time_s, held in curve if time_s < estimate.latency_s
        ]
        curve = [*curve, (estimate.latency_s, curve[-1][1])] if curve else []
        traces.append(_area(kind, colour, _thinned(curve), scale) | {"fill": "tonexty"})
    figure = _layout(estimate, f"memory ({unit})", device.peak_s, device.peak_bytes, scale)
    caption = "The forward pass saves activations, and the backward pass frees them as it makes gradients."
    return Chart("Memory over time", caption, traces, figure)


def _by_stage(estimate: Estimate) -> Chart:
    stages, bars = estimate.rows("memory"), []
    for stage in stages:
        held = Counter({"weights": stage.weight_bytes})
        for buffer in estimate.rows("buffers"):
            held[buffer.kind] += buffer.bytes * (buffer.device == stage.name and buffer.kind != "activations")
        held["activations"] = stage.peak_bytes - held.total()
        bars.append({**held, "runtime and slack": stage.reserve_bytes})
    return memory_bars("Memory by stage", [stage.name for stage in stages], bars, stages[0].capacity_bytes)


def memory_bars(
    title: str, names: list[str], bars: list[dict[str, int]], capacity_bytes: int | None
) -> Chart:
    unit, scale = byte_unit(max(sum(bar.values()) for bar in bars))
    scaled = [{kind: held / scale for kind, held in bar.items()} for bar in bars]
    traces = stacked_bars(scaled, colours_of(bars[0]), lambda held: size(held * scale))
    figure = layout(axis(unit), name_axis(names), 100 + 26 * len(bars), barmode="stack")
    caption = "One device at its peak."
    if capacity_bytes:
        figure["shapes"] = [limit_line(capacity_bytes / scale)]
        caption += f" The dashed line is the {size(capacity_bytes)} that it offers."
    return Chart(title, caption, traces, figure, wide=True)


def _area(name: str, colour: str, curve: Curve, scale: int) -> Json:
    return {
        "type": "scatter",
        "mode": "lines",
        "name": plain(name),
        "x": [time_s for time_s, _ in curve],
        "y": [held / scale for _, held in curve],
        "line": {"shape": "hv", "width": 1.2, "color": colour},
        "fillcolor": f"{colour}40",
        "hoverinfo": "text",
        "hovertext": [f"{size(held)} at {seconds(time_s)}" for time_s, held in curve],
    }


def _layout(estimate: Estimate, title: str, peak_s: float, peak_bytes: int, scale: int) -> Json:
    peak = {"x": peak_s, "y": peak_bytes / scale, "text": f"peak {size(peak_bytes)}", "arrowcolor": INK}
    peak |= {"ax": 50 if peak_s < estimate.latency_s / 2 else -50, "ay": -16, "arrowwidth": 1}
    heights = axis(title, range=[0, 1.15 * (peak_bytes / scale or 1)])
    return layout(time_axis("time", range=[0, estimate.latency_s]), heights, _HEIGHT, annotations=[peak])


def _thinned(curve: Curve) -> Curve:
    """A long curve keeps the highest and the lowest point of each stretch."""
    if len(curve) <= MOST_MARKS:
        return curve
    length = 2 * len(curve) // MOST_MARKS
    stretches = [curve[start : start + length] for start in range(0, len(curve), length)]
    extremes = {pick(points, key=lambda point: point[1]) for points in stretches for pick in (min, max)}
    return sorted({curve[0], *extremes, curve[-1]})


def _at_the_peak(estimate: Estimate) -> Iterator[Chart]:
    devices = estimate.rows("memory")
    fullest = max(devices, key=lambda device: device.peak_bytes).name
    live = [tensor for tensor in peak_tensors(estimate) if tensor.device == fullest]
    shown, rest = live[:_MOST_TENSORS], live[_MOST_TENSORS:]
    if not shown:
        return
    unit, scale = byte_unit(shown[0].bytes)
    trace = {
        "type": "bar",
        "orientation": "h",
        "y": list(range(len(shown))),
        "x": [tensor.bytes / scale for tensor in shown],
        "width": 0.7,
        "marker": {"color": [colours_of([tensor.kind])[tensor.kind] for tensor in shown]},
        "text": [size(tensor.bytes) for tensor in shown],
        "textangle": 0,
        "hoverinfo": "text",
        "hovertext": [
            hover(
                t.name, t.shape and f"{t.dtype}{list(t.shape)}", t.last_reader and f"held for {t.last_reader}"
            )
            for t in shown
        ],
        "picks": [(tensor.name, (tensor.node, tensor.last_reader)) for tensor in shown],
    }
    names = name_axis([tensor.name for tensor in shown], range=[max(len(shown), 6) - 0.5, -0.5])
    caption = f"{plural(len(live), 'tensor')} beside the weights{f' on {fullest}' * (len(devices) > 1)}."
    if rest:
        caption += f" The {len(rest):,} that are not drawn hold {size(sum(t.bytes for t in rest))}."
    figure = layout(axis(unit), names, _HEIGHT, showlegend=False)
    yield Chart("Live at the memory peak", caption, [trace], figure)
