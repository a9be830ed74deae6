"""Triton's statistics: counted from a simulation, read from a server, and set side by side."""

import json
import math
import re
from collections.abc import Iterator
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import numpy as np

from costmodel.common.errors import FileError, OptionError, suggest
from costmodel.common.extras import require
from costmodel.common.files import PathLike, read_text
from costmodel.serving.triton.batch_times import BatchTime, MeasuredTimes
from costmodel.serving.triton.config import ModelConfig
from costmodel.serving.triton.records import PHASES, Records
from costmodel.serving.workloads import Floats

if TYPE_CHECKING:
    import pandas as pd

_DURATIONS = ("success", "fail", "queue", *PHASES, "cache_hit", "cache_miss")
_TOTALS = ("last_inference", "inference_count", "execution_count")
# The part of a metric's name, and the statistic behind it.
_TIMED = {"request": "success", "queue": "queue", **{phase: phase for phase in PHASES}}
_QUANTILES = (0.5, 0.9, 0.95, 0.99, 0.999)


class Statistics(dict[str, Any]):
    """One model's statistics, in the shape of Triton's /v2/models/NAME/stats. Times are nanoseconds."""

    @property
    def model(self) -> dict[str, Any]:
        """The one entry of "model_stats"."""
        entry: dict[str, Any] = self["model_stats"][0]
        return entry

    def __missing__(self, key: str) -> Any:
        """stats["inference_count"] is short for stats.model["inference_count"]."""
        if key == "model_stats":
            raise KeyError(key)
        return self.model[key]

    def summary(self) -> dict[str, float]:
        """The counts, and the mean seconds of each duration (NaN where nothing was counted)."""
        model = self.model
        executions = model["execution_count"]
        figures = {name: model[name] for name in ("inference_count", "execution_count")}
        figures["mean_batch_size"] = model["inference_count"] / executions if executions else math.nan
        for name, duration in model["inference_stats"].items():
            figures[f"{name}_count"] = duration["count"]
            figures[f"{name}_mean_s"] = _mean_s(duration)
        return figures

    def batch_latency(self) -> MeasuredTimes:
        """Batch size to seconds, from `batch_stats`, for `simulate`."""
        ran = [
            row for row in self.model["batch_stats"] if row["batch_size"] and row["compute_infer"]["count"]
        ]
        if not ran:
            raise OptionError("These statistics have no batch_stats. Save them after the model has run.")
        return MeasuredTimes(
            {row["batch_size"]: BatchTime(*(_mean_s(row[phase], 0.0) for phase in PHASES)) for row in ran},
            {row["batch_size"]: row["compute_infer"]["count"] for row in ran},
        )


def _mean_s(duration: dict[str, int], if_none: float = math.nan) -> float:
    return duration["ns"] / duration["count"] / 1e9 if duration["count"] else if_none


def _statistics(name: str, version: str, totals: list[int], durations: Any, batches: Any) -> Statistics:
    model = {"name": name, "version": version, **dict(zip(_TOTALS, totals, strict=True))}
    model |= {"inference_stats": durations, "response_stats": {}, "batch_stats": batches, "memory_usage": []}
    return Statistics(model_stats=[model])


def count_statistics(config: ModelConfig, records: Records) -> Statistics:
    def duration(seconds: Floats) -> dict[str, int]:
        return {"count": len(seconds), "ns": round(float(seconds.sum()) * 1e9)}

    executions = records.executions
    sizes = executions["batch_size"]
    last_ms = round((records.traffic.origin_s + executions["end_s"].max()) * 1e3) if len(sizes) else 0
    distinct, group, counts = np.unique(sizes, return_inverse=True, return_counts=True)
    sums_s = {phase: np.bincount(group, executions[phase]) for phase in PHASES}
    return _statistics(
        config.name,
        str(config.version),
        [last_ms, int(sizes.sum()), len(sizes)],
        {name: duration(seconds) for name, seconds in records.durations().items()},
        [
            {
                "batch_size": int(size),
                **{p: {"count": int(counts[place]), "ns": round(sums_s[p][place] * 1e9)} for p in PHASES},
            }
            for place, size in enumerate(distinct)
        ],
    )


def read_stats(path: PathLike, *, model: str | None = None, version: int | None = None) -> Statistics:
    """Read a server's statistics JSON, from HTTP or gRPC. Of several versions, the newest is the default."""
    try:
        entries = _field(json.loads(read_text(path)), "model_stats", list)
        if not entries:
            raise ValueError("it has no 'model_stats'")
        return _read_entry(_choose(entries, str(path), model, version))
    except (ValueError, RecursionError) as error:
        raise FileError(
            f"{path} is not Triton's statistics: {error}. Save the answer to /v2/models/NAME/stats."
        ) from error


def side_by_side(predicted: Statistics, measured: Statistics) -> "pd.DataFrame":
    import pandas as pd

    table = pd.DataFrame({"predicted": predicted.summary(), "measured": measured.summary()})
    table = table[table.fillna(0).ne(0).any(axis=1)]
    return table.assign(error=table["predicted"] / table["measured"].where(table["measured"] > 0) - 1)


def _choose(entries: list[Any], source: str, model: str | None, version: int | None) -> Any:
    names = list(dict.fromkeys(_field(entry, "name", str) for entry in entries))
    if model is None and len(names) > 1:
        raise OptionError(f"{source} holds several models; name one. {suggest('', names)}")
    if model is not None and model not in names:
        raise OptionError(f"{source} has no model {model!r}. {suggest(model, names)}")
    chosen = [entry for entry in entries if model in (None, _field(entry, "name", str))]
    versions = {_count(entry, "version"): entry for entry in chosen}
    if len(versions) < len(chosen):
        raise ValueError("it lists one version of a model twice")
    if version is not None and version not in versions:
        raise OptionError(f"{source} has no version {version!r}. Choose from {sorted(versions)}.")
    return versions[max(versions) if version is None else version]


def _read_entry(entry: Any) -> Statistics:
    def durations(parent: Any, names: tuple[str, ...]) -> dict[str, dict[str, int]]:
        found = {name: _field(parent, name, dict) for name in names}
        return {name: {key: _count(found[name], key) for key in ("count", "ns")} for name in names}

    inference_stats = _field(entry, "inference_stats", dict)
    sizes = [_count(row, "batch_size") for row in _field(entry, "batch_stats", list)]
    if len(set(sizes)) < len(sizes):
        raise ValueError("'batch_stats' has two rows for one batch size")
    if not inference_stats:
        raise ValueError("the model has no 'inference_stats'")
    return _statistics(
        _field(entry, "name", str),
        str(_count(entry, "version")),
        [_count(entry, name) for name in _TOTALS],
        durations(inference_stats, _DURATIONS),
        [
            {"batch_size": _count(row, "batch_size"), **durations(row, PHASES)}
            for row in _field(entry, "batch_stats", list)
        ],
    )


def _find(parent: Any, name: str) -> Any:
    """protobuf's JSON may spell a name in camel case, and leaves out what is zero or empty."""
    if not isinstance(parent, dict):
        raise ValueError(f"{name!r} should be inside an object")
    wanted = name.replace("_", "")
    return next((value for key, value in parent.items() if key.replace("_", "").casefold() == wanted), None)


def _field(parent: Any, name: str, kind: type) -> Any:
    value = _find(parent, name)
    if value is not None and not isinstance(value, kind):
        raise ValueError(f"{name!r} should be a {kind.__name__}")
    return kind() if value is None else value


def _count(parent: Any, name: str) -> int:
    value = _find(parent, name) or 0
    if isinstance(value, str) and value.isdecimal():  # protobuf's JSON quotes 64-bit integers
        value = int(value)
    if not (isinstance(value, int | float) and 0 <= value < 2**64 and value == int(value)):
        raise ValueError(f"{name!r} is {str(value)[:40]!r}, not a count")
    return int(value)


def prometheus_text(config: ModelConfig, caches: bool, records: Records, summaries: bool) -> str:
    client = require("prometheus_client", "serving")
    labels = {"model": config.name, "version": str(config.version)}
    # Triton cuts each request's time down to whole microseconds before it adds it.
    micros = {name: np.round(seconds * 1e9) // 1000 for name, seconds in records.durations().items()}
    families = []
    for name, kind, meaning, samples in _metrics(caches, records, micros, summaries):
        family = client.Metric(name, meaning, kind)
        for suffix, more_labels, value in samples:
            family.add_sample(name + suffix, labels | more_labels, float(value))
        families.append(family)
    text = client.generate_latest(SimpleNamespace(collect=lambda: families)).decode()
    # The client heads every counter with "_total", which Triton's names lack.
    return re.sub(r"(?m)^(# (?:HELP|TYPE) \w+)_total ", r"\1 ", text)


def _metrics(
    caches: bool, records: Records, micros: dict[str, Floats], summaries: bool
) -> Iterator[tuple[str, str, str, list[tuple[str, dict[str, str], Any]]]]:
    sizes = records.executions["batch_size"]
    counters = {
        "nv_inference_request_success": ("Requests answered, cache hits included", len(micros["success"])),
        "nv_inference_count": ("Samples executed", sizes.sum()),
        "nv_inference_exec_count": ("Batches executed", len(sizes)),
    }
    for part, name in _TIMED.items():
        counters[f"nv_inference_{part}_duration_us"] = (
            f"Sum of {part} time over requests",
            micros[name].sum(),
        )
    for one, many in (("hit", "hits"), ("miss", "misses")) if caches else ():
        times = micros[f"cache_{one}"]
        counters[f"nv_cache_num_{many}_per_model"] = (f"Cache {many}", len(times))
        counters[f"nv_cache_{one}_duration_per_model"] = (f"Microseconds spent on cache {many}", times.sum())
    for name, (meaning, value) in counters.items():
        yield name, "counter", meaning, [("", {}, value)]

    failures = {"REJECTED": len(micros["fail"]), "CANCELED": 0, "BACKEND": 0, "OTHER": 0}
    by_reason = [("", {"reason": reason}, count) for reason, count in failures.items()]
    yield "nv_inference_request_failure", "counter", "Requests failed, but for full-queue refusals", by_reason
    yield "nv_inference_pending_request_count", "gauge", "Requests waiting after the drain", [("", {}, 0)]
    for part, name in _TIMED.items() if summaries else ():
        yield (
            f"nv_inference_{part}_summary_us",
            "summary",
            f"Quantiles of {part} time",
            _summary(micros[name]),
        )


def _summary(times: Floats) -> list[tuple[str, dict[str, str], Any]]:
    values = np.quantile(times, _QUANTILES) if len(times) else np.full(len(_QUANTILES), np.nan)
    quantiles = [("", {"quantile": str(q)}, value) for q, value in zip(_QUANTILES, values, strict=True)]
    return [("_count", {}, len(times)), ("_sum", {}, times.sum()), *quantiles]
