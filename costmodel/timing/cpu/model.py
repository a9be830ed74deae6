"""The time of a kernel on a CPU: its loops are counted, and each count has a unit cost."""

from functools import cache
from math import prod
from statistics import median

from pydantic import BaseModel, ConfigDict

from costmodel.common.caveats import Caveat
from costmodel.common.errors import DeviceError, suggest
from costmodel.hardware.catalog import SPECS_FOLDER
from costmodel.hardware.cpu_fit import CpuFit
from costmodel.hardware.spec import Device
from costmodel.hardware.spec_file import read_model
from costmodel.ir.work import Trait, Work
from costmodel.timing.cpu.counting import INTEGER_TYPES, usage_of
from costmodel.timing.cpu.machine import Machine, activation_bytes
from costmodel.timing.model import Conditions, Evidence, Timing
from costmodel.timing.roofline import bound_of

DEFAULTS_PATH = SPECS_FOLDER / "defaults" / "cpu.toml"
_USUAL_CLOCK_MHZ = 2500.0
#: The default costs of threads were measured on this many.
_USUAL_THREADS = 2
#: What an eager framework adds to each operator: the interpreter, dispatch and allocation.
_EAGER_DISPATCH_NS = 3000.0


class CpuDefaults(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    #: Where the costs come from.
    source: str
    #: The relative error that nine in ten real models stay within on a quiet, calibrated machine.
    validation_error: float
    #: Widens the slow side on several threads, where tensors pass between the cores' caches.
    threaded_spread: float
    #: By unit (see `units_ns`), then by term.
    costs: dict[str, dict[str, float]]
    #: A calibration that lacks one of these has counted its time in another term.
    once_merged: frozenset[str]


@cache
def defaults() -> CpuDefaults:
    return read_model(CpuDefaults, DEFAULTS_PATH)


def units_ns(device: Device) -> dict[str, float]:
    """The datasheet's times for one core, which the defaults are multiples of."""
    per_core = 2e9 * (device.cores or 1)
    return {
        "peak_macs": per_core / device.peak("float32", matrix=True).flops_per_s,
        "peak_int8_macs": per_core / device.peak("int8", matrix=True).flops_per_s,
        "cycles": 1e3 / (device.clock_mhz or _USUAL_CLOCK_MHZ),
        "ns": 1.0,
    }


def costs_ns(device: Device) -> dict[str, float]:
    units = units_ns(device)
    costs = {
        term: multiple * units[unit]
        for unit, table in defaults().costs.items()
        for term, multiple in table.items()
    }
    fitted = device.fitted.cost_ns if isinstance(device.fitted, CpuFit) else {}
    for term in sorted(fitted.keys() - costs.keys()):
        raise DeviceError(
            f"The spec of {device.name} has an unknown term {term!r} in [fitted.cost_ns]. "
            f"{suggest(term, costs)} If another version wrote the spec, calibrate again."
        )
    if isinstance(device.fitted, CpuFit) and device.fitted.residuals and 0 < len(fitted) < len(costs):
        # It was calibrated before some terms existed. They follow the machine's usual speed.
        slowness = median([cost / costs[term] for term, cost in fitted.items()])
        costs = {term: cost * slowness * (term not in defaults().once_merged) for term, cost in costs.items()}
    return costs | fitted


class CpuModel:
    def __init__(self, device: Device, conditions: Conditions) -> None:
        self._device = device
        self._conditions = conditions
        self._fit = device.fitted if isinstance(device.fitted, CpuFit) else None
        cores = device.cores or 1
        self._threads = conditions.threads or (self._fit.threads if self._fit else cores)
        self._machine = Machine.of(device, min(self._threads, cores), conditions.resident_bytes)
        self._costs = costs_ns(device)
        self._weight_misses = self._machine.past_l3(conditions.resident_bytes)
        self._dispatch_ns = _EAGER_DISPATCH_NS if conditions.host and conditions.host.interprets else 0.0
        self._products: dict[str, tuple[float, Caveat | None]] = {}

    @property
    def run_overhead_s(self) -> float:
        return self._costs["run.call"] * 1e-9

    def interval(self, evidence: Evidence) -> tuple[float, float] | None:
        if not (self._fit and self._fit.interval) or evidence is not Evidence.MODELS or self.notes:
            return None
        low, high = self._fit.interval
        return low, high * defaults().threaded_spread if self._machine.threads > 1 else high

    @property
    def notes(self) -> tuple[str, ...]:
        name, fit = self._device.name, self._fit
        notes = []
        if fit is None:
            notes.append(
                f"{name} is uncalibrated: times come from its datasheet and from defaults. "
                "Run 'costmodel calibrate' on such a machine for a checked estimate."
            )
            if self._machine.threads > _USUAL_THREADS:
                notes.append(
                    f"Scaling to {self._machine.threads} threads is extrapolated. Small models often take "
                    "several times as long as predicted on so many; threads=1 is the surer figure."
                )
        elif self._machine.threads > max(fit.scaling_threads, fit.threads):
            notes.append(
                f"{name} was calibrated with at most {fit.scaling_threads} thread(s); "
                f"scaling to {self._machine.threads} is extrapolated."
            )
        if self._threads > self._machine.threads:
            notes.append(
                f"{name} has {self._machine.threads} core(s), so {self._threads} threads run as that many."
            )
        return tuple(notes)

    def time(self, work: Work) -> Timing:
        if not self._conditions.names_cpu_kernels:
            work = _as_a_tuned_library_runs(work)
        machine, caveat = self._machine, None
        usage = usage_of(work, machine, self._costs)
        if (work.gemms or Trait.OPAQUE in work.traits) and work.matrix_flops:
            slowdown, caveat = self._products.get(work.dtype) or self._add_products(work.dtype)
            for term in usage.compute if slowdown != 1 else ():
                usage.compute[term] *= slowdown
        time, compute, memory, overhead = usage.times_ns(self._costs)
        time, overhead = time + self._dispatch_ns, overhead + self._dispatch_ns
        if usage.streaming:
            # A few cores are limited by their own outstanding misses, many by the memory channels.
            activations = activation_bytes(work)
            from_dram = work.weight_bytes * self._weight_misses + activations * machine.past_l3(activations)
            channels = from_dram / self._device.memory_bandwidth_gb_s
            time, memory = max(time, channels + overhead), max(memory, channels)
        bound = bound_of(compute, memory, overhead)
        return Timing(time * 1e-9, compute * 1e-9, memory * 1e-9, bound, 0.0, (caveat,) if caveat else ())

    def _add_products(self, dtype: str) -> tuple[float, Caveat | None]:
        """Floats other than float32 have no terms of their own, so they follow the datasheet's peaks."""
        peak, float32 = self._device.peak(dtype, matrix=True), self._device.peak("float32", matrix=True)
        slowdown = 1.0 if dtype in INTEGER_TYPES else float32.flops_per_s / peak.flops_per_s
        found = self._products[dtype] = slowdown, peak.caveat
        return found


def _as_a_tuned_library_runs(work: Work) -> Work:
    """Other runtimes' libraries block convolutions much as onnxruntime does."""
    conv = work.conv
    if conv is None:
        return work
    found = {Trait.CHANNELS_LAST if work.dtype in INTEGER_TYPES else Trait.NCHWC}
    if conv.groups == conv.in_channels > 1:
        found.add(Trait.DEPTHWISE)
    elif prod(conv.kernel) == 1:
        found.add(Trait.POINTWISE)
    return work._replace(traits=work.traits | found)
