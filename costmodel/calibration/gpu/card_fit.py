"""Fitting one card to its owner's timings."""

import numpy as np

from costmodel.calibration.gpu.kernel_rows import observe_kernels
from costmodel.calibration.gpu.observation import Observation
from costmodel.calibration.gpu.predictor import Predictor
from costmodel.calibration.gpu.solver import Level, own_values, solve
from costmodel.calibration.gpu.timing_tables import KernelTiming, Tables, read_timings
from costmodel.common.errors import DeviceError, FileError
from costmodel.hardware import catalog
from costmodel.hardware.catalog import DeviceLike
from costmodel.hardware.gpu_fit import TERMS, GpuFit
from costmodel.hardware.gpu_migration import current_values
from costmodel.hardware.spec import Device
from costmodel.timing.gpu.terms import shipped_defaults, term_values

#: Another machine runs other library versions too, so even a term that all GPUs share may move this much.
_SOFTWARE_SPREAD = 0.1
#: Timings that are typically this many times faster than the datasheet allows are of something else.
_IMPOSSIBLE = 3.0
_IMPLAUSIBLE = 30.0


def fit_card(device: DeviceLike, timings: Tables, *, data: str = "") -> Device:
    """`device` with its own values fitted to kernel timings: CSV paths, a DataFrame or a list of dicts.

    Terms that the timings say nothing about keep the values that `device` had. `data` describes the timings.
    """
    device = _fittable(device)
    rows = [row._replace(device=device.name, source="") for row in _rows_of(device, read_timings(timings))]
    return _fit(device, observe_kernels(rows, {device.name: device}), data)


def _fittable(name: DeviceLike) -> Device:
    device = catalog.device(name)
    if device.kind != "gpu" or not device.sms:
        raise DeviceError(
            f"Only a GPU whose spec has 'sms' can be fitted to kernel timings, and {device.name} is not one. "
            "Add it to the spec, or for a CPU use calibrate."
        )
    return device


def _fit(device: Device, observations: list[Observation], data: str) -> Device:
    if not observations:
        raise FileError("The timings have no rows to fit. Add a row for each kernel that was timed.")
    predictor = Predictor(observations, {device.name: device})
    start = np.array(list(term_values(device, shipped_defaults()).values()))
    _check_scale(device, float(np.median(predictor.measured_s / predictor.latencies_s(start[None]))))

    spreads = [
        np.linalg.norm([t.architecture_spread, t.card_spread, t.machine_spread, _SOFTWARE_SPREAD])
        for t in TERMS.values()
    ]
    ((factors,),) = solve(predictor, start, [Level([0], np.array(spreads))])
    errors = predictor.latencies_s((start * factors)[None]) / predictor.measured_s - 1
    earlier = device.fitted if isinstance(device.fitted, GpuFit) else GpuFit()
    fit = GpuFit(
        data="; then ".join(filter(None, [earlier.data, data or "the owner's kernel timings"])),
        rows=earlier.rows + len(observations),
        model_rows=earlier.model_rows,
        median_error=round(float(np.median(np.abs(errors))), 4),
        values={**current_values(earlier.values, device.power_w), **own_values(start, factors)},
    )
    return device.replace(fitted=fit)


def _rows_of(device: Device, rows: list[KernelTiming]) -> list[KernelTiming]:
    """A table of one card is taken to be of this one, whatever it calls it."""
    names = sorted({row.device for row in rows} - {""})
    if len(names) <= 1:
        return rows
    if device.name.casefold() not in names:
        raise FileError(
            f"The timings are of several devices ({', '.join(map(repr, names[:12]))}), none of them "
            f"{device.name!r}. Keep the rows of one, or name it so in the device column."
        )
    return [row for row in rows if row.device == device.name.casefold()]


def _check_scale(device: Device, measured_over_predicted: float) -> None:
    if not 1 / _IMPOSSIBLE < measured_over_predicted < _IMPLAUSIBLE:
        raise FileError(
            f"The timings are typically {measured_over_predicted:.2g} times what {device.name} should "
            "take. Check the latency's unit, that the timer waited for the GPU, and the card's spec."
        )
