"""The numbers of a spec that `refine` may move, and how far each may be off, alone or with others."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from math import hypot
from types import MappingProxyType
from typing import NamedTuple

from costmodel.hardware.cpu_fit import CpuFit
from costmodel.hardware.gpu_fit import TERMS, GpuFit
from costmodel.hardware.refinement import KINDS_OF_WORK, Refinement
from costmodel.hardware.spec import Device
from costmodel.timing.cpu.machine import MIB, Machine
from costmodel.timing.cpu.model import costs_ns, defaults
from costmodel.timing.gpu.host import HOST_TERMS
from costmodel.timing.gpu.terms import shipped_defaults, term_values

Values = Mapping[str, float]

# Spreads are standard deviations of a term's logarithm. They add up, so a term moves with the whole machine,
# with the terms that are like it, and alone. That is how kernels that were not measured learn too.
_MACHINE_SPREAD = 0.5
_CPU_GROUP_SPREAD, _CPU_FAMILY_SPREAD, _CPU_TERM_SPREAD = 0.2, 0.1, 0.2
#: A calibration leaves this much of the last three.
_LEFT_BY_CALIBRATING = 0.4
_USABLE_L3 = "usable_l3_mib"
#: Another machine runs other library versions, so even a term that all GPUs share may move this much.
_SOFTWARE_SPREAD = 0.15
_GPU_SPREAD, _HOST_SPREAD = 0.15, 0.4
#: A GPU term's unit says whether it is a time or a rate.
_GPU_SENSES = {"_us": 1.0, "_cycles": 1.0, "_efficiency": -1.0, "_per_cycle": -1.0}
_ROOFLINE_SPREAD, _LAUNCH_SPREAD = 0.7, 1.5
_USUAL_LAUNCH_US = 2.0
_LAUNCH = "launch_us"


class Terms(NamedTuple):
    values: Values
    #: Independent ways for the spec to be off: each moves the logarithms of some terms by so much.
    ways: list[Values]
    #: The spec with some values changed.
    spec_with: Callable[[Values], Device]
    #: Physical limits.
    most: Values = MappingProxyType({})
    #: Places in `ways` to also start the fit from, far down each.
    other_starts: tuple[int, ...] = ()


def _alone(names: Iterable[str], spread: float) -> list[Values]:
    return [{name: spread} for name in names]


def _together(names: Iterable[str], group_of: Callable[[str], str], spread: float) -> list[Values]:
    groups: defaultdict[str, dict[str, float]] = defaultdict(dict)
    for name in names:
        groups[group_of(name)][name] = spread
    return list(groups.values())


def cpu_terms(device: Device, blank: CpuFit) -> Terms:
    """`blank` is the table for a spec that has none."""
    fit = device.fitted if isinstance(device.fitted, CpuFit) else blank
    costs = {term: cost for term, cost in costs_ns(device).items() if cost}
    units = {term: unit for unit, table in defaults().costs.items() for term in table}
    doubt = _LEFT_BY_CALIBRATING if fit.residuals else 1.0

    def limited_by(term: str) -> str:
        """What a datasheet gets wrong for all of them: a peak, the clock, or a level of the memory."""
        if not term.endswith("_byte") or term.startswith("threads."):
            return units[term]
        return next((level for level in ("dram", "l2") if level in term), "l3")

    def spec_with(values: Values) -> Device:
        changed = {term: value for term, value in values.items() if term != _USABLE_L3}
        update = {"cost_ns": fit.cost_ns | changed, _USABLE_L3: values.get(_USABLE_L3, fit.usable_l3_mib)}
        return device.model_copy(update={"fitted": fit.model_copy(update=update)})

    ways = [
        dict.fromkeys(costs, _MACHINE_SPREAD),
        *_together(costs, limited_by, doubt * _CPU_GROUP_SPREAD),
        *_together(costs, lambda term: term.partition(".")[0], doubt * _CPU_FAMILY_SPREAD),
        *_together(costs, lambda term: term.partition(".")[2], doubt * _CPU_FAMILY_SPREAD),
        *_alone([*costs, _USABLE_L3], doubt * _CPU_TERM_SPREAD),
    ]
    return Terms({**costs, _USABLE_L3: Machine.of(device, 1, 0).l3_bytes / MIB}, ways, spec_with)


def gpu_terms(device: Device) -> Terms:
    fit = device.fitted if isinstance(device.fitted, GpuFit) else GpuFit()
    values = term_values(device, shipped_defaults())
    senses = {
        name: sense
        for name in values
        for unit, sense in _GPU_SENSES.items()
        if name.endswith(unit) and name not in HOST_TERMS
    }

    def spec_with(changed: Values) -> Device:
        return device.model_copy(
            update={"fitted": fit.model_copy(update={"values": {**fit.values, **changed}})}
        )

    ways: list[Values] = [
        {name: sense * _GPU_SPREAD for name, sense in senses.items()},
        dict.fromkeys(HOST_TERMS, _HOST_SPREAD),
        *({name: hypot(t.architecture_spread, t.card_spread, _SOFTWARE_SPREAD)} for name, t in TERMS.items()),
    ]
    return Terms(values, ways, spec_with, {name: max(t.most, values[name]) for name, t in TERMS.items()})


def roofline_terms(device: Device) -> Terms:
    """Named `compute_efficiency.KIND`, `memory_efficiency.KIND` and `launch_us`."""
    earlier = device.refined or Refinement()
    tables = {
        "compute_efficiency": earlier.compute_efficiency,
        "memory_efficiency": earlier.memory_efficiency,
    }
    shares = {
        f"{name}.{kind}": table.get(kind, 1.0) for name, table in tables.items() for kind in KINDS_OF_WORK
    }
    values = {**shares, _LAUNCH: earlier.launch_us or device.launch_us or _USUAL_LAUNCH_US}

    def spec_with(changed: Values) -> Device:
        now = {**values, **changed}
        update = {name: {kind: now[f"{name}.{kind}"] for kind in KINDS_OF_WORK} for name in tables}
        return device.model_copy(
            update={"refined": earlier.model_copy(update={**update, _LAUNCH: now[_LAUNCH]})}
        )

    ways = [
        *_together(shares, lambda term: term.partition(".")[0], _ROOFLINE_SPREAD),
        dict.fromkeys(shares, _MACHINE_SPREAD),
        *_together(shares, lambda term: term.partition(".")[2], _ROOFLINE_SPREAD / 2),
        *_alone(shares, _ROOFLINE_SPREAD / 2),
        {_LAUNCH: _LAUNCH_SPREAD},
    ]
    # A roofline has no slope on the side that does not bind, so each side gets a start at which it does.
    return Terms(values, ways, spec_with, other_starts=(0, 1))
