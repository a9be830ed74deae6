"""Making names unique without changing those that already are."""

from collections.abc import Iterable, Sequence


class UniqueNames:
    def __init__(self, taken: Iterable[str] = ()) -> None:
        self._next_suffix = dict.fromkeys(taken, 2)

    def claim(self, wish: str) -> str:
        """`wish` if it is free, else `wish_2`, `wish_3` and so on."""
        name = wish
        while name in self._next_suffix:
            name = f"{wish}_{self._next_suffix[wish]}"
            self._next_suffix[wish] += 1
        self._next_suffix[name] = 2
        return name

    def claim_all(self, wishes: Sequence[tuple[str, str]]) -> list[str]:
        """Names for (given name, fallback) pairs. No made-up name displaces a given one."""
        firsts = [self.claim(name) if name and name not in self._next_suffix else "" for name, _ in wishes]
        return [
            first or self.claim(name or fallback)
            for first, (name, fallback) in zip(firsts, wishes, strict=True)
        ]
