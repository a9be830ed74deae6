"""What an hour of each device costs, from a price list that may spell their names its own way."""

from collections.abc import Mapping
from decimal import Decimal
from math import inf
from numbers import Real

from costmodel.common.errors import DeviceError, OptionError, suggest
from costmodel.hardware import catalog
from costmodel.hardware.cluster import Cluster, UniformCluster
from costmodel.hardware.spec import Device


def hourly_prices(prices: Mapping[str, float], devices: Mapping[str, Device | Cluster]) -> dict[str, float]:
    """By the labels of `devices`, without the unpriced. The list may hold other catalog devices too.

    A cluster without a price of its own costs the sum of its members.
    """
    if not hasattr(prices, "items"):  # A pandas Series will do.
        raise OptionError(f"prices maps devices to their cost an hour, as {{'l4': 0.8}}, not {prices!r:.60}.")
    known = [*devices, *(name for device in devices.values() for name in _member_names(device))]
    listed: dict[str, float] = {}
    for given, price in prices.items():
        if isinstance(price, bool) or not isinstance(price, Real | Decimal) or not 0 <= float(price) < inf:
            raise OptionError(f"prices: {given!r} must cost a finite number, 0 or more, not {price!r:.60}.")
        name = _priced_name(given, known)
        if listed.setdefault(name, float(price)) != float(price):
            raise OptionError(f"prices: {name!r} has two prices, {listed[name]} and {price}. Keep one.")
    found = {}
    for label, device in devices.items():
        names = [label] if label in listed else _member_names(device)
        if all(name in listed for name in names):
            found[label] = sum(listed[name] for name in names)
    return found


def _member_names(device: Device | Cluster) -> list[str]:
    if isinstance(device, UniformCluster):
        return [device.device.name] * device.count
    return [spec.name for spec in device.devices.values()] if isinstance(device, Cluster) else [device.name]


def _priced_name(given: str, known: list[str]) -> str:
    if given in known:
        return given
    for name in known:
        if name.casefold() == str(given).casefold():
            return name
    try:
        return catalog.device(given).name
    except DeviceError:
        raise OptionError(f"prices: unknown device {given!r}. {suggest(given, known)}") from None
