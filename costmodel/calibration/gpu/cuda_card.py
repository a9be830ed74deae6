"""`calibrate` for a CUDA card: read its datasheet, time the kernel list in PyTorch, and fit the GPU model."""

import random
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from math import ceil
from statistics import median
from typing import Any

from costmodel.calibration.budget import Budget, CalibrationWarning, Progress
from costmodel.calibration.gpu.card_fit import fit_card
from costmodel.calibration.gpu.probes import kernel_list
from costmodel.calibration.gpu.timing_tables import Row
from costmodel.common.errors import DeviceError
from costmodel.hardware import catalog
from costmodel.hardware.catalog import host_name, host_spec_path
from costmodel.hardware.spec import Device
from costmodel.measuring.pytorch.bench import Bench, Task, first_line

_HOST_LINK_GB_S = 31.5
#: A sample lasts about this long, so that the synchronisation at its end does not count.
_SAMPLE_S = 4e-3
_SAMPLES = 3
_MOST_CAPTURED_CALLS = 100
_SINGLE_CALLS = 25
#: Makes a random tensor of the given sizes.
Draw = Callable[..., Any]
#: The share of the budget by which the timing ends. The rest is for fitting.
_TIMED_BY = 0.9
_MOST_ROUNDS = 5
_TOO_NOISY = 0.1


def calibrate_card(
    device: str, *, budget_s: float, name: str, save: bool, progress: Progress | None
) -> Device:
    spec, _ = fit_to_kernels(device, Budget(budget_s, progress))
    spec = spec.replace(name=host_name("gpu") if name == host_name() else name)
    if save:
        spec.save(host_spec_path("gpu"))
    return spec


def datasheet_of(device: str) -> Device:
    """What is known of a CUDA device before it is timed."""
    bench = Bench(device)
    return card_spec(bench.torch.cuda.get_device_properties(bench.device))


def fit_to_kernels(
    device: str, budget: Budget, spec: Device | None = None, rows: Sequence[Row] | None = None
) -> tuple[Device, list[Row]]:
    """The fitted spec, and the timings behind it. By default the card's own spec and its kernel list."""
    bench, spec = Bench(device), spec or datasheet_of(device)
    timed = _timed(kernel_list(spec) if rows is None else rows, device, budget)
    budget.spent("Fitting")
    fitted = fit_card(spec, timed, data=f"{len(timed)} kernels in PyTorch {bench.torch.__version__}")
    budget.finish()
    return fitted, timed


def card_spec(properties: Any) -> Device:
    """The catalog's spec for `torch.cuda.get_device_properties()`, or else one made from those."""
    with suppress(DeviceError):
        listed = catalog.device(properties.name)
        # A slice of a card can have its name.
        if listed.sms == properties.multi_processor_count:
            return listed.replace(memory_gib=_memory_gib(properties), aliases=())
    return _derived(properties)


def _memory_gib(properties: Any) -> float:
    return round(int(properties.total_memory) / 2**30, 1)


def _derived(properties: Any) -> Device:
    """A driver tells the SMs, clocks and bus, but not what an SM does in a cycle."""
    target = str(getattr(properties, "gcnArchName", "")).partition(":")[0]
    capability = target if target.startswith("gfx") else f"{properties.major}.{properties.minor}"
    sibling = _sibling(capability, properties.name)
    assert sibling.sms and sibling.clock_mhz
    sms = properties.multi_processor_count
    clock_mhz = getattr(properties, "clock_rate", 0) / 1e3 or sibling.clock_mhz
    scale = sms * clock_mhz / (sibling.sms * sibling.clock_mhz)
    # Two transfers a cycle; the clock is in kHz, and the bus in bits.
    bus_gb_s = (
        2 * getattr(properties, "memory_clock_rate", 0) * getattr(properties, "memory_bus_width", 0) / 8e6
    )
    return Device(
        name=properties.name,
        title=properties.name,
        kind="gpu",
        architecture=sibling.architecture,
        compute_capability=capability,
        sms=sms,
        clock_mhz=clock_mhz,
        l2_mib=properties.L2_cache_size / 2**20 or None,
        memory_gib=_memory_gib(properties),
        memory_bandwidth_gb_s=round(bus_gb_s or sibling.memory_bandwidth_gb_s * scale, 1),
        host_link_gb_s=None if properties.is_integrated else _HOST_LINK_GB_S,
        notes=f"Facts from the driver. Assumed: the SM of {sibling.name}, and a PCIe 4 link.",
        peak_tflops={dtype: round(rate * scale, 3) for dtype, rate in sibling.peak_tflops.items()},
    )


def _sibling(capability: str, name: str) -> Device:
    """The catalog's nearest card of that maker. GeForce cards accumulate in float32 at half the rate."""

    def distance(spec: Device) -> tuple[float, bool]:
        other_line = ("GeForce" in name) != ("GeForce" in (spec.title or ""))
        return abs(_generation(str(spec.compute_capability)) - _generation(capability)), other_line

    cards = [spec for spec in catalog.catalog() if spec.compute_capability and spec.sms and spec.clock_mhz]
    return min(cards, key=distance)


def _generation(capability: str) -> float:
    return int(capability[3:], 16) if capability.startswith("gfx") else float(capability)


def latency_s(row: Mapping[str, Any], device: str) -> float:
    """One call's time, taken as the row's `timing` says."""
    bench = Bench(device, row["dtype"], "channels_last" if row.get("layout") == "nhwc" else None)
    with bench.settings():
        task = kernel_task(row, bench)
        # The first calls load code and search for an algorithm.
        bench.wall_s(task, 2)
        calls = ceil(_SAMPLE_S / bench.wall_s(task))
        if row["timing"] == "wall":
            return median(bench.wall_s(task) for _ in range(_SINGLE_CALLS))
        captured = min(calls, _MOST_CAPTURED_CALLS) if row["timing"] == "graph" else 1
        timed = bench.without_host(task, captured) if row["timing"] == "graph" else task
        calls = ceil(_SAMPLE_S / bench.wall_s(timed, 2))
        return median(bench.wall_s(timed, calls) for _ in range(_SAMPLES)) / captured


def kernel_task(row: Mapping[str, Any], bench: Bench) -> Task:
    """Operands are random, because zeros draw less power and so run at a higher clock."""
    torch = bench.torch
    random = torch.Generator(bench.device).manual_seed(0)

    def draw(*sizes: int) -> Any:
        return bench.place(torch.randn(sizes, generator=random, device=bench.device))

    return _TASKS.get(row["op"], _vector)(torch, row, draw)


def _product(torch: Any, row: Mapping[str, Any], draw: Draw) -> Task:
    batch, m, n, k = row["batch"], row["m"], row["n"], row["k"]
    if row["op"] == "bmm":
        return partial(torch.bmm, draw(batch, m, k), draw(batch, k, n))
    bias = draw(n) if row["op"] == "linear" else None
    return partial(torch.nn.functional.linear, draw(batch * m, k), draw(n, k), bias)


def _convolution(torch: Any, row: Mapping[str, Any], draw: Draw) -> Task:
    image = draw(row["batch"], row["c_in"], row["h"], row["w"])
    filters = draw(row["c_out"], row["c_in"] // row["groups"], row["kh"], row["kw"])
    stride, padding = (row["stride_h"], row["stride_w"]), (row["pad_h"], row["pad_w"])
    return partial(torch.conv2d, image, filters, None, stride, padding, 1, row["groups"])


def _attention(torch: Any, row: Mapping[str, Any], draw: Draw) -> Task:
    kv_heads = row["kv_heads"] or row["heads"]
    queries = draw(row["batch"], row["heads"], row["q_len"], row["head_dim"])
    keys, values = (draw(row["batch"], kv_heads, row["kv_len"], row["head_dim"]) for _ in range(2))
    # A lone query is the newest, which sees every key.
    options = {"is_causal": bool(row["causal"]) and row["q_len"] > 1, "enable_gqa": kv_heads != row["heads"]}
    return partial(torch.nn.functional.scaled_dot_product_attention, queries, keys, values, **options)


def _vector(torch: Any, row: Mapping[str, Any], draw: Draw) -> Task:
    functional, op, cols = torch.nn.functional, row["op"], row["cols"]
    x = draw(row["rows"], cols)
    match op.removesuffix("_scalar"):
        case "add" | "mul" | "div" | "pow" as name:
            return partial(getattr(torch, name), x, draw(row["rows"], cols) if op == name else 3.0)
        case "softmax":
            return partial(torch.softmax, x, -1)
        case "layernorm":
            return partial(functional.layer_norm, x, (cols,), draw(cols), draw(cols))
        case "rmsnorm":
            return partial(functional.rms_norm, x, (cols,), draw(cols))
    return partial(getattr(functional, op), x)


_TASKS = {
    "matmul": _product,
    "linear": _product,
    "bmm": _product,
    "conv": _convolution,
    "attention": _attention,
}


def _timed(rows: Sequence[Row], device: str, budget: Budget) -> list[Row]:
    """Round-robin and shuffled, so that a slow spell or a short budget costs every kind of kernel alike."""
    order = random.Random(0).sample(range(len(rows)), len(rows))
    times_s: dict[int, list[float]] = {}
    failures: dict[int, str] = {}
    for done, index in ((done, index) for done in range(_MOST_ROUNDS) for index in order):
        if budget.spent(f"Timing, round {done + 1}") > _TIMED_BY and times_s:
            break
        if index not in failures:
            try:
                time_s = latency_s(rows[index], device)
                times_s.setdefault(index, []).append(time_s)
            except RuntimeError as error:  # Out of memory, or a kernel that this card lacks.
                failures[index] = first_line(error)
    if not times_s:
        raise DeviceError(f"No kernel ran on {device} ({failures[order[0]]}). Check the driver and PyTorch.")
    for doubt in _doubts(len(rows), list(times_s.values()), list(failures.values())):
        warnings.warn(doubt, CalibrationWarning, stacklevel=5)
    return [rows[index] | {"latency_us": 1e6 * median(times_s[index])} for index in sorted(times_s)]


def _doubts(listed: int, times_s: Sequence[list[float]], failures: Sequence[str]) -> list[str]:
    doubts = []
    if failures:
        doubts.append(f"{len(failures)} of {listed} kernels did not run, the first for this: {failures[0]}.")
    if len(times_s) + len(failures) < listed / 2:
        doubts.append(f"There was time for only {len(times_s)} of {listed} kernels. Allow a longer budget.")
    noise = median([max(rounds) / min(rounds) - 1 for rounds in times_s if len(rounds) > 1] or [0.0])
    if noise > _TOO_NOISY:
        doubts.append(
            f"A kernel's rounds typically differ by {noise:.0%}. Stop other work on the card, and try again."
        )
    return doubts
