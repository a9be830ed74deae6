"""Several devices, and the links between them."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cached_property
from itertools import combinations
from math import inf
from numbers import Integral, Real
from typing import NamedTuple

from costmodel.common.errors import DeviceError, suggest
from costmodel.common.limits import MAX_DEVICES
from costmodel.hardware.catalog import DeviceLike, device
from costmodel.hardware.spec import Device


class _Unstated(float):
    """A default that can be told from the same number given."""


#: One way over PCIe 4.0 x16, and about what starting a copy over it takes.
DEFAULT_LINK_GB_S = _Unstated(25.0)
DEFAULT_LINK_LATENCY_S = 1e-5
#: A node of linked cards has a network card for each, of 400 Gb/s at most; any other node has one of 100.
_NETWORK_SHARE_OF_HOST_LINK, _FASTEST_NETWORK_CARD_GB_S, _PLAIN_NETWORK_GB_S = 0.8, 50.0, 12.5
_USUAL_NODE = 8

#: A pair's GB/s; its (GB/s, seconds); or a mapping with `link_gb_s`, `link_latency_s` or both.
LinkLike = float | tuple[float, float] | Mapping[str, float]


class Link(NamedTuple):
    """One direction between two devices."""

    bytes_per_s: float
    latency_s: float


class Cluster:
    """Named devices with a link for each ordered pair.

    Without `link_gb_s`, a pair has the slower of its specs' host links. `links` overrides the common link for
    some pairs: `{("a", "b"): (450, 2e-6)}`. An entry serves both directions
    unless the reverse pair has its own.
    """

    def __init__(
        self,
        devices: Mapping[str, DeviceLike],
        link_gb_s: float = DEFAULT_LINK_GB_S,
        link_latency_s: float = DEFAULT_LINK_LATENCY_S,
        links: Mapping[tuple[str, str], LinkLike] | None = None,
    ) -> None:
        if not isinstance(devices, Mapping) or not devices:
            raise DeviceError('A Cluster needs devices by name, such as {"a": "l4", "b": "t4"}.')
        if not isinstance(links, Mapping | None):
            raise DeviceError('links maps pairs of devices to links, such as {("a", "b"): (450, 2e-6)}.')
        self.devices: dict[str, Device] = {name: _member(name, spec) for name, spec in devices.items()}
        self._common = {"link_gb_s": link_gb_s, "link_latency_s": link_latency_s}
        self._common_link = _checked_link("Cluster", **self._common)
        self._links = {self._pair(pair): self._own_link(pair, link) for pair, link in (links or {}).items()}

    @staticmethod
    def of(
        device: DeviceLike, count: int, per_node: int | None = None, network_gb_s: float | None = None
    ) -> UniformCluster:
        """`count` of one device, `per_node` (8) in a node, joined inside it by the links of their spec.

        `network_gb_s` is one node's total, in gigabytes a second and one direction.
        """
        return UniformCluster(device, count, per_node, network_gb_s)

    def link(self, source: str, target: str) -> Link:
        """What carries a tensor from `source` to `target`."""
        self._pair((source, target))
        return (
            self._links.get((source, target))
            or self._links.get((target, source))
            or self._usual_link((source, target))
        )

    def assumed_pairs(self) -> list[tuple[str, str]]:
        """The pairs whose link's rate neither the cluster nor a spec gives."""
        pairs = combinations(self.devices, 2) if isinstance(self._common["link_gb_s"], _Unstated) else ()
        stated = {frozenset(pair) for pair in self._links}
        return [pair for pair in pairs if frozenset(pair) not in stated and not self._host_links_gb_s(pair)]

    def _usual_link(self, pair: tuple[str, str]) -> Link:
        if isinstance(self._common["link_gb_s"], _Unstated) and (rates := self._host_links_gb_s(pair)):
            return self._common_link._replace(bytes_per_s=min(rates) * 1e9)
        return self._common_link

    def _host_links_gb_s(self, pair: tuple[str, str]) -> list[float]:
        return [rate for name in pair if (rate := self.devices[name].host_link_gb_s)]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Cluster) and self._identity() == other._identity()

    def __hash__(self) -> int:
        return hash(self._identity())

    def __repr__(self) -> str:
        return f"Cluster({ {name: spec.name for name, spec in self.devices.items()} })"

    def _identity(self) -> tuple[object, ...]:
        return (
            tuple(self.devices.items()),
            self._common_link,
            type(self._common["link_gb_s"]) is _Unstated,
            frozenset(self._links.items()),
        )

    def _pair(self, pair: tuple[str, str]) -> tuple[str, str]:
        if not isinstance(pair, tuple) or len(pair) != 2 or pair[0] == pair[1]:
            raise DeviceError(f'A link joins two different devices, such as ("a", "b"), not {pair!r}.')
        for name in pair:
            if name not in self.devices:
                raise DeviceError(f"The cluster has no device {name!r}. {suggest(name, self.devices)}")
        return pair

    def _own_link(self, pair: tuple[str, str], link: LinkLike) -> Link:
        if isinstance(link, Mapping):
            given = dict(link)
        elif isinstance(link, tuple | list) and len(link) == 2:
            given = dict(zip(self._common, link, strict=True))
        else:
            given = {"link_gb_s": link}
        for key in given:
            if key not in self._common:
                raise DeviceError(f"Link {pair}: unknown key {key!r}. {suggest(key, self._common)}")
        usual = self._common | {"link_gb_s": self._usual_link(pair).bytes_per_s / 1e9}
        return _checked_link(f"Link {pair}", **(usual | given))


class UniformCluster(Cluster):
    """Nodes of identical devices. It is a topology: its size costs nothing until `devices` is asked for."""

    def __init__(
        self, spec: DeviceLike, count: int, per_node: int | None, network_gb_s: float | None
    ) -> None:
        self.device, self.count = device(spec), _checked_count("count", count)
        self.per_node = min(
            self.count, _USUAL_NODE if per_node is None else _checked_count("per_node", per_node)
        )
        if network_gb_s is not None and (
            isinstance(network_gb_s, bool)
            or not isinstance(network_gb_s, Real)
            or not 1e-9 < network_gb_s < 1e30
        ):
            raise DeviceError(
                f"Cluster.of: network_gb_s must be a positive number, not {network_gb_s!r:.60}."
            )
        self.network_is_assumed = network_gb_s is None and self.count > self.per_node
        self.network_gb_s = self._usual_network_gb_s() if network_gb_s is None else float(network_gb_s)

    @cached_property
    def devices(self) -> dict[str, Device]:  # type: ignore[override]
        return {f"{self.device.name}:{index}": self.device for index in range(self.count)}

    @property
    def title(self) -> str:
        return f"{self.count} x {self.device.name}" if self.count > 1 else self.device.name

    @property
    def network_bytes_s(self) -> float:
        return self.network_gb_s * 1e9

    def ranks_in_a_node(self, ranks: int, stride: int) -> int:
        """Of the worst placed of the groups whose members lie `stride` devices apart."""
        if ranks * stride < self.per_node < self.count and self.per_node % (ranks * stride):
            return max(ranks - 1, 1)
        return min(ranks, max(self.per_node // stride, 1))

    def is_direct(self, ranks: int, stride: int) -> bool:
        """Whether so many members of one node reach each other without the host's bus."""
        return bool(self.device.link_gb_s) and ranks * stride <= (self.device.link_devices or inf)

    def link_bytes_s(self, ranks: int, stride: int) -> float:
        """Each way, from one of so many members of a node to the others."""
        spec = self.device
        if not spec.link_gb_s or not self.is_direct(ranks, stride):
            return (spec.host_link_gb_s or DEFAULT_LINK_GB_S) * 1e9
        peers = (spec.link_devices or _USUAL_NODE) - 1
        return spec.link_gb_s * 1e9 * (min(max(ranks - 1, 1) / peers, 1) if spec.link_mesh else 1)

    def link(self, source: str, target: str) -> Link:
        first, second = (int(name.rpartition(":")[2]) for name in self._pair((source, target)))
        if first // self.per_node != second // self.per_node:
            return Link(self.network_bytes_s / self.per_node, DEFAULT_LINK_LATENCY_S)
        return Link(self.link_bytes_s(2, abs(first - second)), DEFAULT_LINK_LATENCY_S)

    def assumed_pairs(self) -> list[tuple[str, str]]:
        return []

    def _usual_network_gb_s(self) -> float:
        if not self.device.link_gb_s or self.device.link_devices == 2:
            return _PLAIN_NETWORK_GB_S
        host_gb_s = self.device.host_link_gb_s or DEFAULT_LINK_GB_S
        return self.per_node * min(round(host_gb_s * _NETWORK_SHARE_OF_HOST_LINK), _FASTEST_NETWORK_CARD_GB_S)

    def __repr__(self) -> str:
        several = f", per_node={self.per_node}, network_gb_s={self.network_gb_s:g}"
        return f"Cluster.of({self.device.name!r}, {self.count}{several * (self.count > self.per_node)})"

    def _identity(self) -> tuple[object, ...]:
        return self.device, self.count, self.per_node, self.network_gb_s, self.network_is_assumed


def _checked_count(name: str, count: object) -> int:
    if isinstance(count, bool) or not isinstance(count, Integral) or not 1 <= int(count) <= MAX_DEVICES:
        raise DeviceError(
            f"Cluster.of: {name} must be a whole number from 1 to {MAX_DEVICES}, not {count!r:.60}."
        )
    return int(count)


def _member(name: object, spec: DeviceLike) -> Device:
    if not isinstance(name, str) or not name:
        raise DeviceError(f"A cluster's devices are named by text, not by {name!r}.")
    return device(spec)


def _checked_link(place: str, link_gb_s: object, link_latency_s: object) -> Link:
    if not isinstance(link_gb_s, Real) or not float(link_gb_s) > 0:
        raise DeviceError(f"{place}: link_gb_s must be a positive number, not {link_gb_s!r}.")
    if not isinstance(link_latency_s, Real) or not 0 <= float(link_latency_s) < inf:
        raise DeviceError(f"{place}: link_latency_s must be zero or more seconds, not {link_latency_s!r}.")
    return Link(float(link_gb_s) * 1e9, float(link_latency_s))
