"""Sizing the intervals from the errors on measurements that were left out of a fit."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from costmodel.calibration.gpu.derivatives import Floats
from costmodel.calibration.gpu.public_data import ModelTiming, PublicData
from costmodel.estimator.confidence import HostPart, host_part
from costmodel.estimator.result import Estimate
from costmodel.hardware.gpu_fit import GpuFit, Spreads
from costmodel.hardware.spec import Device
from costmodel.timing.gpu.model import kernel_spread
from costmodel.timing.model import Host

#: The share of left-out models that an interval is to hold.
_COVERAGE = 0.88
#: The rows come from few hosts, so a band must hold more of them to hold enough of a new host's.
_HOST_COVERAGE = 0.95
SMALL_BATCH = 8
_TRIED_SPREADS = np.round(np.arange(1.04, 2.5, 0.02), 2).tolist()
_ENDLESS = 1e9
#: `host_cpu` is set from a row that is at most so many estimates away.
_HOST_STEPS = 3


class Trial(NamedTuple):
    """One measured model, and what its interval depends on."""

    row: ModelTiming
    times: HostPart
    host: Host
    fit: GpuFit | None
    #: The same with `host_cpu` set from another row; None where no other row of its machine waits for it.
    with_host: HostPart | None = None

    @property
    def is_launched_by_a_framework(self) -> bool:
        return bool(self.host.issue_share) and not self.host.prepared

    def interval_s(self, spreads: Spreads, knows_host: bool = False) -> tuple[float, float]:
        times = self.with_host if knows_host and self.with_host else self.times
        spread = kernel_spread(spreads, self.fit, self.host)
        return times.interval_s(
            (1 / spread, spread), spreads.known_host if knows_host else spreads.unknown_host
        )

    def is_held(self, spreads: Spreads, knows_host: bool = False) -> bool:
        low_s, high_s = self.interval_s(spreads, knows_host)
        return low_s <= self.row.latency_s <= high_s


def trials_of(data: PublicData, device_for: Callable[[ModelTiming], Device]) -> list[Trial]:
    def estimate(row: ModelTiming, host_cpu: float | None = None) -> Estimate:
        return data.graphs.estimate(
            data.estimator.on(device_for(row)), row._replace(options={**row.options, "host_cpu": host_cpu})
        )

    def slowness_from(trial: Trial) -> float:
        slowness, times = 1.0, trial.times
        for _ in range(_HOST_STEPS):
            slowness *= min(max(1 + (trial.row.latency_s - times.latency_s) / times.issuing_s, 0.5), 2.0)
            times = host_part(estimate(trial.row, slowness)._run)
        return slowness

    trials = []
    for row in data.small_batches:
        run = estimate(row)._run
        setup = run.setups[0]
        fit = setup.device.fitted if isinstance(setup.device.fitted, GpuFit) else None
        trials.append(Trial(row, host_part(run), setup.host or Host(), fit))
    launched = [t for t in trials if t.is_launched_by_a_framework and t.row.batch <= SMALL_BATCH]
    slownesses: dict[int, float] = {}
    for place, trial in enumerate(trials):
        if any(trial is each for each in launched) and (other := _telling_row(trial, launched)):
            if id(other) not in slownesses:
                slownesses[id(other)] = slowness_from(other)
            trials[place] = trial._replace(
                with_host=host_part(estimate(trial.row, slownesses[id(other)])._run)
            )
    return trials


def _telling_row(trial: Trial, launched: Sequence[Trial]) -> Trial | None:
    """Of its machine's other rows, the one that should wait most for the host: in its runtime, if any."""

    def telling(other: Trial) -> tuple[bool, float]:
        return other.host == trial.host, other.times.waiting_s / other.times.latency_s

    machine = trial.row.source, trial.row.device
    others = [
        each for each in launched if (each.row.source, each.row.device) == machine and each is not trial
    ]
    return max(
        [each for each in others if each.times.issuing_s > 0.9 * each.times.latency_s],
        key=telling,
        default=None,
    )


def spread(ratios: Iterable[float]) -> float:
    """The factor, up and down, within which most of the `ratios` lie."""
    return round(float(np.exp(np.quantile(np.abs(np.log(list(ratios))), _COVERAGE))), 3)


def spreads_of(family_left_out: Floats, card_left_out: Floats, trials: Sequence[Trial]) -> Spreads:
    cards = {"measured_card": spread(family_left_out), "datasheet_card": spread(card_left_out)}
    return with_small_batches(Spreads(**cards, engine=1, unknown_host=(1, 1), known_host=(1, 1)), trials)


def with_small_batches(spreads: Spreads, trials: Sequence[Trial]) -> Spreads:
    """Each spread in turn becomes the narrowest that holds enough of the rows that it governs."""
    small = [trial for trial in trials if trial.row.batch <= SMALL_BATCH]
    launched = [trial for trial in small if trial.is_launched_by_a_framework]
    engines = [trial for trial in small if not trial.is_launched_by_a_framework]

    for name, rows in (("unknown_host", launched), ("known_host", [t for t in launched if t.with_host])):
        # Hosts are more often far slower than far faster, so each side has a factor of its own.
        down = np.array([_held(rows, spreads, name, (value, _ENDLESS)) for value in _TRIED_SPREADS])
        up = np.array([_held(rows, spreads, name, (_ENDLESS, value)) for value in _TRIED_SPREADS])
        is_enough = down.astype(float) @ up.T >= _HOST_COVERAGE * len(rows)
        is_enough[-1, -1] = True
        widths = np.where(is_enough, np.outer(_TRIED_SPREADS, _TRIED_SPREADS), np.inf)
        first, second = divmod(int(widths.argmin()), len(_TRIED_SPREADS))
        spreads = spreads.model_copy(update={name: (_TRIED_SPREADS[first], _TRIED_SPREADS[second])})
    for value in _TRIED_SPREADS:
        spreads = spreads.model_copy(update={"engine": value})
        if coverage(engines, spreads) >= _COVERAGE:
            break
    return spreads


def _held(trials: Sequence[Trial], spreads: Spreads, name: str, value: tuple[float, float]) -> list[bool]:
    tried = spreads.model_copy(update={name: value})
    return [trial.is_held(tried, name == "known_host") for trial in trials]


def coverage(trials: Sequence[Trial], spreads: Spreads, knows_host: bool = False) -> float:
    return sum(trial.is_held(spreads, knows_host) for trial in trials) / max(len(trials), 1)
