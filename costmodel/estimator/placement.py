"""Giving each step of a program its device in a cluster."""

import re
from collections.abc import Hashable, Mapping, Sequence
from fnmatch import fnmatchcase
from itertools import accumulate
from math import inf
from typing import Literal, NamedTuple

from costmodel.common.errors import OptionError, suggest
from costmodel.estimator.fallback import Fallback, fall_back, refused_by
from costmodel.estimator.module_paths import modules_of
from costmodel.estimator.setup import DeviceSetup, Timer, check_size
from costmodel.estimator.weights import stored_behind
from costmodel.frontends.checked_graph import CheckedGraph
from costmodel.hardware.cluster import Cluster
from costmodel.ir.program import Program
from costmodel.ir.step import Step, Value
from costmodel.schedule.placement import Item, Placer
from costmodel.timing.link import transfer_time

#: What a caching allocator is taken to hold besides the live activations, before there is a schedule.
_USUAL_SLACK = 0.2
_WILDCARDS = re.compile(r"[*?]|\[.+?\]")


class Placement(NamedTuple):
    """Devices go by their place in the cluster. All are empty on a single device."""

    #: Every step that is not folded.
    steps: dict[Step, int]
    #: Inputs and weights that were given a device. Any other is wherever it is read.
    homes: dict[Value, int]
    #: By node name.
    fallbacks: dict[str, Fallback]


def device_choices(
    checked: CheckedGraph,
    setups: Sequence[DeviceSetup],
    placement: Mapping[str, str] | Literal["auto"] | None,
) -> list[Sequence[DeviceSetup]]:
    """The sets of devices to try, each in the order of their names, so that a cluster's own order is idle.

    Placing node by node cannot see what fusion gains, so "auto" also tries each device alone.
    """
    if len(setups) == 1:
        return [setups]
    by_name = sorted(setups, key=lambda setup: setup.name)
    named = {definition.device for definition in checked.definitions if definition.device}
    if placement != "auto":
        named.update((placement or {}).values())
        return [[setup for setup in by_name if setup.name in named] or by_name]
    alone = [[other for other in by_name if other is setup or other.name in named] for setup in by_name]
    return [by_name, *(used for used in alone if len(used) < len(setups))]


def place(
    checked: CheckedGraph,
    program: Program,
    cluster: Cluster | None,
    setups: Sequence[DeviceSetup],
    used: Sequence[DeviceSetup],
) -> Placement:
    """Nodes that were given no device go to one of `used`."""
    placement = setups[0].settings.placement
    if cluster is None:
        if isinstance(placement, Mapping):
            raise OptionError(f"placement needs a Cluster, but the device is {setups[0].name} alone.")
        return Placement({}, {}, {})
    members = {setup.name: setup for setup in setups}
    places = {name: index for index, name in enumerate(members)}
    steps, homes = _by_name(checked, program, cluster, members, [setup.name for setup in used], placement)
    fallbacks = fall_back(program, steps, members)
    return Placement(
        {s: places[name] for s, name in steps.items()},
        {v: places[name] for v, name in homes.items()},
        fallbacks,
    )


def _by_name(
    checked: CheckedGraph,
    program: Program,
    cluster: Cluster,
    members: Mapping[str, DeviceSetup],
    used: Sequence[str],
    placement: Mapping[str, str] | Literal["auto"] | None,
) -> tuple[dict[Step, str], dict[Value, str]]:
    given = {} if placement is None or placement == "auto" else placement
    matched = _by_pattern(checked, program, given)

    def in_cluster(node: str, device: str | None) -> str | None:
        if device is not None and device not in members:
            raise OptionError(
                f"Node {node!r} is placed on {device!r}, which the cluster lacks. {suggest(device, members)}"
            )
        return device

    homes = {
        program.values[source.tensor]: device
        for source in checked.sources
        if (device := in_cluster(source.name, given.get(source.name, source.device)))
        and source.tensor in program.values
    }
    steps = [step for step in program.steps if not step.folded]
    pinned = {
        s: device
        for s in steps
        if (device := in_cluster(s.name, _given_to(s.name, given) or s.device or matched.get(s.name)))
    }
    if len(pinned) == len(steps):
        return pinned, homes
    if placement != "auto" and len(members) > 1:
        loose = list(dict.fromkeys(step.name for step in steps if step not in pinned))
        raise OptionError(
            f"{len(loose)} node(s) have no device in the cluster, the first being {loose[0]!r}. "
            'Name one in placement=, where "*" stands for the rest, or use placement="auto".'
        )
    return _automatic(program, steps, pinned, homes, cluster, members, used), homes


def _by_pattern(checked: CheckedGraph, program: Program, given: Mapping[str, str]) -> dict[str, str]:
    """The device of each step that a pattern matches, by its name or by a module that it lies in.

    The pattern that spells out most wins, and of equal ones the last.
    """
    known = {node.name for nodes in (checked.sources, checked.definitions, program.steps) for node in nodes}
    patterns = [name for name in given if name not in known]
    if not patterns:
        return {}
    # A node that does not run for these outputs is no mistake, here as with an exact name.
    aliases = {definition.name: [definition.name] for definition in checked.definitions}
    for name, module in modules_of(program).items():
        aliases[name] = [name, *filter(None, accumulate(module.split("."), "{}.{}".format))]
    devices: dict[str, str] = {}
    for pattern in sorted(patterns, key=lambda pattern: len(_WILDCARDS.sub("", pattern))):
        matched = [name for name, own in aliases.items() if any(fnmatchcase(one, pattern) for one in own)]
        if not matched:
            what = "operator that matches" if _WILDCARDS.search(pattern) else "node"
            hint = suggest(pattern, sorted(known))
            raise OptionError(f"placement: the graph has no {what} {pattern!r}. {hint}")
        devices.update(dict.fromkeys(matched, given[pattern]))
    return devices


def _given_to(name: str, given: Mapping[str, str]) -> str | None:
    """A node inside an If, a Loop or a function goes where that does."""
    while name and name not in given:
        name = name.rpartition("/")[0]
    return given.get(name)


def _automatic(
    program: Program,
    steps: list[Step],
    pinned: Mapping[Step, str],
    homes: Mapping[Value, str],
    cluster: Cluster,
    members: Mapping[str, DeviceSetup],
    used: Sequence[str],
) -> dict[Step, str]:
    """Judged by each node's own time, before any fusion."""
    stored = set(program.weights)
    weight_bytes = sum(value.tensor.bytes for value in stored)
    timers = {name: Timer(member, weight_bytes) for name, member in members.items()}
    refused = {name: refused_by(members[name], program) for name in used}
    items: dict[Step, Item] = {}
    for step in steps:
        durations_s = {}
        able = [name for name in used if step not in refused[name]]
        for name in [pinned[step]] if step in pinned else able or used:
            target = members[name].target
            check_size(work := target.work(step.node))
            work = work if step.time_s is None else work._replace(time_s=step.time_s)
            timing = timers[name].time(target.in_arithmetic_type(work), step.op_name, step.name)
            durations_s[name] = max(timing.time_s, timing.issue_s) * step.repeats
        reads = [value for value in step.inputs if value and (value in homes or not value.tensor.constant)]
        reads.sort(key=lambda value: value.name)
        weights = stored_behind(
            program, [value for value in step.inputs if value not in homes], stored, set()
        )
        producers = dict.fromkeys(program.producer(value) for value in (*reads, *step.after))
        needs = [items[producer] for producer in producers if producer in items]
        sizes: list[dict[Hashable, int]] = [
            {value: value.tensor.bytes for value in values} for values in (weights, reads, step.outputs)
        ]
        items[step] = Item(step.name, durations_s, needs, sizes[0], sizes[1], sizes[2])

    def transfer_s(source: str, target: str, size_bytes: int) -> float:
        return transfer_time(cluster.link(source, target), size_bytes).time_s

    def spare_bytes(name: str, weight_bytes: int, activation_bytes: int) -> float:
        device, runtime = members[name].device, members[name].runtime
        slack = 0.0 if runtime.allocator is None else runtime.allocator.slack or _USUAL_SLACK
        needed_bytes = weight_bytes + activation_bytes * (1 + slack) + runtime.context_bytes(device)
        return (device.usable_memory_bytes or inf) - needed_bytes

    Placer(transfer_s, spare_bytes, {value: {home: 0.0} for value, home in homes.items()}).place(
        list(items.values())
    )
    return {step: item.device for step, item in items.items()}
