"""What a sweep's page needs to rank its points at prices and within limits that the reader types."""

from dataclasses import fields
from math import inf
from typing import Any

import pandas as pd

from costmodel.common.units import count, printable, seconds, size
from costmodel.estimator.options import Options
from costmodel.hardware.parallel import Parallel
from costmodel.hardware.spec import Device
from costmodel.passes.training.options import Training
from costmodel.reports.drawing import Json, colours_of, hover, layout, log_axis, plain
from costmodel.reports.html.sweep_charts import symbols
from costmodel.reports.text.sweep import is_contender, is_inaccurate, point_name, varied

#: Settings that say how a job is run. Any other, such as a length, makes it another job.
_WAYS = {
    *Options.__annotations__,
    *Device.model_fields,
    *(f.name for c in (Parallel, Training) for f in fields(c)),
} - {"training"}


def chooser_data(sweep: pd.DataFrame) -> Json | None:
    """None for a table that has no choice to offer, or was cut down."""
    figures = sweep.reindex(columns=["latency_s", "throughput_per_s", "peak_memory_bytes"]).astype(float)
    table = sweep[(figures.ge(0) & figures.lt(inf)).all(axis=1) & figures["throughput_per_s"].gt(0)]
    if len(table) < 2:
        return None
    keys, records = varied(table), table.to_dict("records")
    devices = colours_of(map(str, table["device"]))
    places = {
        key: _places([point_name(point, [key]) for point in records]) for key in keys if key != "device"
    }
    marks = zip(records, symbols(table), is_contender(table), is_inaccurate(table), strict=True)
    return {
        "devices": [
            {"name": printable(name), "legend": plain(name), "colour": colour, "price": _price(table, name)}
            for name, colour in devices.items()
        ],
        "filters": [
            {
                "name": printable(key),
                "values": [text.removeprefix(f"{key} ") for text in values],
                "first": -1 if key.partition(".")[0] in _WAYS or "batch" in key.lower() else 0,
            }
            for key, values in places.items()
        ],
        "points": [
            _point(point, keys, unsure)
            | {"device": list(devices).index(str(point["device"])), "symbol": symbol, "contends": contends}
            | {"settings": [values[point_name(point, [key])] for key, values in places.items()]}
            for point, symbol, contends, unsure in marks
        ],
        "layout": layout(log_axis("latency", "s"), log_axis(""), height=400),
    }


def _places(names: list[str]) -> dict[str, int]:
    return {name: place for place, name in enumerate(dict.fromkeys(names))}


def _price(table: pd.DataFrame, device: str) -> float | None:
    """The one that the costs were worked out with."""
    own = table[table["device"].map(str) == device].reindex(columns=["cost_per_million", "throughput_per_s"])
    prices = (own.astype(float).prod(axis=1, skipna=False) * 3600 / 1e6).dropna()
    return float(f"{prices.iloc[0]:.10g}") if len(prices) else None


def _point(point: dict[Any, Any], keys: list[str], is_unsure: bool) -> Json:
    latency_s, rate, memory = (
        float(point[c]) for c in ("latency_s", "throughput_per_s", "peak_memory_bytes")
    )
    name = point_name(point, keys)
    figures = (
        f"{seconds(latency_s)}, {count(rate)} a second, {size(memory)}" + "; has inaccurate nodes" * is_unsure
    )
    numbers = {"latency": latency_s, "throughput": rate, "memory": memory}
    return {"name": printable(name), "figures": figures, "hover": hover(name, figures), **numbers}
