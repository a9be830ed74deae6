"""From options with lists in them to the option sets that they stand for."""

from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from itertools import islice, product
from math import prod
from typing import Any, NamedTuple

import numpy as np

from costmodel.common.errors import LimitError, OptionError
from costmodel.common.limits import MAX_SWEEP_POINTS
from costmodel.estimator.options import check_names
from costmodel.hardware.spec import Device

#: Keys of the device's spec, which a sweep takes beside the options of an estimate.
SPEC = "spec"
#: Options that map names to values, each of which can be swept alone.
_BY_NAME = ("dims", "shapes", "values", SPEC)
#: The keys of a spec whose one value is a list.
_LISTS_IN_A_SPEC = ("array", "operators", "isa")


class Setting(NamedTuple):
    """An option, or one entry of `dims`, `shapes`, `values` or `spec`."""

    option: str
    name: str | None = None

    def __str__(self) -> str:
        return self.option if self.name is None else f"{self.option}.{self.name}"

    def read(self, options: Mapping[str, Any]) -> Any:
        given = options.get(self.option)
        if self.name is None:
            return given
        return given.get(self.name) if isinstance(given, Mapping) else None


class Grid:
    """`scalars` names the tensors of one element: for any other, a list in `values` is its value."""

    def __init__(
        self, options: Mapping[str, Any], points: Sequence[Mapping[str, Any]] | None, scalars: Container[str]
    ) -> None:
        self._scalars = scalars
        #: What gets a column: whatever is given as a list, or named by a point. Ordered, as a set is not.
        self.swept: dict[Setting, None] = {}
        common = self._axes(options, all_swept=False)
        own = [self._axes(point, all_swept=True) for point in _checked_points(points)]
        self._blocks = [common | axes for axes in own]

    def option_sets(self, repeats: int) -> list[dict[str, Any]]:
        """`repeats` is how many points each one makes: graphs x devices."""
        count = repeats * sum(prod(map(len, axes.values())) for axes in self._blocks)
        if count > MAX_SWEEP_POINTS:
            raise LimitError(f"The sweep has {count:,} points; the limit is {MAX_SWEEP_POINTS:,}. Split it.")
        return [
            _assembled(dict(zip(axes, chosen, strict=True)))
            for axes in self._blocks
            for chosen in product(*axes.values())
        ]

    def _axes(self, options: Mapping[str, Any], all_swept: bool) -> dict[Setting, Sequence[Any]]:
        check_names(name for name in options if name != SPEC)
        axes: dict[Setting, Sequence[Any]] = {}
        for setting, given in _entries(options):
            choices = self._choices(setting, given)
            axes[setting] = [given] if choices is None else choices
            if choices is not None and setting.option in _BY_NAME and setting.name is None:
                entries = (entry for choice in choices for entry in _entries({setting.option: choice}))
                self.swept.update((named, None) for named, _ in entries if named.name is not None)
            elif choices is not None or all_swept or (setting.option == SPEC and setting.name):
                self.swept[setting] = None
        return axes

    def _choices(self, setting: Setting, given: Any) -> Sequence[Any] | None:
        """None where `given` is one value."""
        is_tensor = setting.option == "values" and setting.name and setting.name not in self._scalars
        if is_tensor or not is_many(given):
            return None
        choices = listed(str(setting), given)
        takes_sequence = setting.option == "outputs" or (setting.option == "shapes" and setting.name)
        if setting.option == SPEC and setting.name:
            takes_sequence = str(setting.name).rpartition(".")[2].lower() in _LISTS_IN_A_SPEC
        if takes_sequence and not any(is_many(choice) for choice in choices):
            return None if isinstance(given, Sequence | np.ndarray) else [choices]
        if not choices:
            raise OptionError(f"{setting} is an empty list, so the sweep has no points.")
        return choices


def is_many(given: object) -> bool:
    """A list, or anything used as one: a tuple, range, set, array, Series or generator."""
    if isinstance(given, np.ndarray):
        return given.ndim > 0
    is_one = isinstance(given, str | bytes | Mapping | type | Device)
    return not is_one and isinstance(given, Iterable)


def listed(what: str, many: Any) -> list[Any]:
    """At most the limit is ever read, as a range or a generator may be endless."""
    ordered = sorted(many, key=lambda item: (len(str(item)), str(item))) if isinstance(many, set) else many
    items = list(islice(ordered, MAX_SWEEP_POINTS + 1))
    if len(items) > MAX_SWEEP_POINTS:
        raise LimitError(f"{what} has more values than the limit of {MAX_SWEEP_POINTS:,} points in a sweep.")
    return [item.item() if isinstance(item, np.generic) else item for item in items]


def _checked_points(points: object) -> list[Mapping[str, Any]]:
    if points is None:
        return [{}]
    sets = listed("points", points) if is_many(points) else []
    if not sets or not all(isinstance(point, Mapping) for point in sets):
        example = [{"batch": 1, "dims": {"seq": 512}}, {"batch": 8, "dims": {"seq": 64}}]
        raise OptionError(f"points is a list of option sets, such as {example}, not {points!r:.60}.")
    return sets


def _entries(options: Mapping[str, Any]) -> Iterator[tuple[Setting, Any]]:
    for option, given in options.items():
        if option in _BY_NAME and isinstance(given, Mapping):
            yield from ((Setting(option, name), value) for name, value in given.items())
        else:
            yield Setting(option), given


def _assembled(chosen: Mapping[Setting, Any]) -> dict[str, Any]:
    options: dict[str, Any] = {}
    for (option, name), value in chosen.items():
        earlier = options.get(option)
        addition = value if name is None else {name: value}
        both_map = option in _BY_NAME and isinstance(earlier, Mapping) and isinstance(addition, Mapping)
        options[option] = {**earlier, **addition} if both_map else addition  # type: ignore[dict-item]
    return options
