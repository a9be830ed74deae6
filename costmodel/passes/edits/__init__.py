"""The `edits` what-if: a change to the model's structure, priced before anyone makes it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from numbers import Integral
from typing import TYPE_CHECKING, Any, NamedTuple

from costmodel.common.errors import OptionError, check_choice
from costmodel.common.limits import MAX_DIMENSION

if TYPE_CHECKING:
    from costmodel.ir.program import Program
    from costmodel.ops.costing import Costing


class Edits(NamedTuple):
    """Checked, and hashable. Where names are taken, True stands for all that the edit applies to."""

    #: Each size with the one that replaces it.
    resize: tuple[tuple[int, int], ...] = ()
    #: Softmax nodes.
    fuse_attention: tuple[str, ...] | bool = ()
    cancel_transposes: bool = False
    avoid_copies: tuple[str, ...] = ()

    def applied(self, bound: Program, costing: Costing) -> Program:
        from costmodel.passes.edits.attention import fuse_attention
        from costmodel.passes.edits.movement import avoid_copies, cancel_transposes
        from costmodel.passes.edits.resizing import resize

        program = bound.fork()
        if self.resize:
            resize(program, dict(self.resize), costing)
        if self.cancel_transposes:
            cancel_transposes(program)
        if self.avoid_copies:
            avoid_copies(program, self.avoid_copies)
        if self.fuse_attention:
            fuse_attention(program, None if self.fuse_attention is True else self.fuse_attention)
        return program.freeze()

    def as_option(self) -> dict[str, Any]:
        """JSON-ready, and accepted by `read_edits`."""
        given = self._asdict() | {"resize": {str(old): new for old, new in self.resize}}
        return {
            name: list(value) if type(value) is tuple else value for name, value in given.items() if value
        }

    def described(self) -> Iterator[str]:
        yield from (f"size {old} as {new}" for old, new in self.resize)
        if self.fuse_attention:
            yield "attention fused"
        if self.cancel_transposes:
            yield "needless transposes removed"
        if self.avoid_copies:
            yield f"{len(self.avoid_copies)} copying node(s) free"


def read_edits(given: object) -> Edits | None:
    if not isinstance(given, Mapping | None):
        raise OptionError(f"edits is a mapping such as {{'resize': {{1001: 1008}}}}, not {given!r:.60}.")
    found = {check_choice("edits", name, Edits._fields): value for name, value in (given or {}).items()}
    sizes, fused = found.get("resize") or {}, found.get("fuse_attention")
    if not isinstance(sizes, Mapping):
        raise OptionError(f"edits: resize maps a size to a new one, as {{1001: 1008}}, not {sizes!r:.60}.")
    if not isinstance(cancel := found.get("cancel_transposes", False), bool):
        raise OptionError(f"edits: cancel_transposes is True or False, not {cancel!r:.60}.")
    edits = Edits(
        tuple((_size(old), _size(new)) for old, new in sizes.items()),
        fused is True or _names("fuse_attention", fused),
        cancel,
        _names("avoid_copies", found.get("avoid_copies")),
    )
    return edits if any(edits) else None


def _size(given: object) -> int:
    """JSON keeps a mapping's keys as text."""
    size = int(given) if isinstance(given, str) and given.isdecimal() and len(given) < 20 else given
    if not isinstance(size, Integral) or not 2 <= int(size) <= MAX_DIMENSION:
        raise OptionError(f"edits: resize takes whole numbers of 2 or more, not {given!r:.60}.")
    return int(size)


def _names(edit: str, given: object) -> tuple[str, ...]:
    names = [given] if isinstance(given, str) else given or ()
    if not isinstance(names, list | tuple):
        raise OptionError(f"edits: {edit} takes the names of nodes, not {given!r:.60}.")
    return tuple(map(str, names))
