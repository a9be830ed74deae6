"""What an Estimator keeps between estimates. Everything is keyed by all that it depends on."""

import gc
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from threading import Lock
from typing import Any, TypeVar

Result = TypeVar("Result")
Table = dict[Hashable, Any]

#: In all the tables together; each takes well under a kilobyte.
_MOST_ENTRIES = 100_000
_ENTRIES_A_TABLE = 100
#: The steps or kernels in all the kept results together.
_MOST_ITEMS = 100_000
#: The stages of the latest graph stay whatever its size, as the next point of a sweep needs them.
_FEWEST_RESULTS = 8


class ByIdentity:
    """A user's object as part of a key. It need not be hashable, and lives as long as the key does."""

    def __init__(self, item: object) -> None:
        self._item = item

    def __hash__(self) -> int:
        return id(self._item)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ByIdentity) and other._item is self._item


class Cache:
    """Bounded, and safe under threads. Dropping any of it changes no result."""

    def __init__(self) -> None:
        self._lock = Lock()
        self._tables: dict[Hashable, Table] = {}
        self._results: OrderedDict[Hashable, tuple[Any, int]] = OrderedDict()
        self._items = 0

    def table(self, *key: Hashable) -> Table:
        """For many small results, such as each node's work. Only get and set its entries: both are atomic."""
        with self._lock:
            return self._tables.setdefault(key, {})

    def stage(self, key: Hashable, make: Callable[[], Result], size: Callable[[Result], int]) -> Result:
        """The result of one stage of an estimate, which must never change. Two threads may both make it."""
        with self._lock:
            if key in self._results:
                self._results.move_to_end(key)
                kept: Result = self._results[key][0]
                return kept
        result = make()
        items = size(result) + _ENTRIES_A_TABLE
        with self._lock:
            if key not in self._results:
                self._results[key] = result, items
                self._items += items
            while self._items > _MOST_ITEMS and len(self._results) > _FEWEST_RESULTS:
                self._items -= self._results.popitem(last=False)[1][1]
        return result

    def trim(self) -> None:
        """Start the tables afresh if they are full. An estimate under way keeps those that it holds."""
        with self._lock:
            if sum([_ENTRIES_A_TABLE + len(table) for table in self._tables.values()]) > _MOST_ENTRIES:
                self._tables = {}


@contextmanager
def collector_paused() -> Iterator[None]:
    """Nearly all that is allocated meanwhile stays alive, so looking for garbage among it only costs time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
