"""The shared tables as text, under a header of what the run counted."""

from __future__ import annotations

from typing import TYPE_CHECKING

from rich.cells import cell_len

from costmodel.common.errors import OptionError, check_choice
from costmodel.common.units import seconds, size
from costmodel.estimator.kernel_tables import Ops
from costmodel.estimator.result import Estimate
from costmodel.reports.cells import Grid, grid

if TYPE_CHECKING:
    import pandas as pd

    from costmodel.profiles.profile import Profile

TITLES = {
    "op": "By operator",
    "shape": "By input shape",
    "module": "By module",
    "tree": "Modules, each with its submodules",
    "order": "Run order",
}
#: Their rates say the same in less room.
_LEFT_OUT = ("flops", "bytes", "flops_per_s")


def shared_table(
    result: Estimate | Profile, table: str, ops: Ops = None, sort: str = "time", depth: int | None = None
) -> pd.DataFrame:
    """The table that `TITLES` has under that key, with the columns worth showing."""
    match check_choice("table", table, TITLES):
        case "op":
            frame = result.by_op(ops, sort)
        case "shape":
            frame = result.by_shape(ops, sort)
        case "module":
            frame = result.by_module(ops, sort, depth)
        case "tree":
            frame = result.module_tree(ops, sort, depth)
        case _:
            frame = result.run_order(ops)
    return frame.drop(columns=list(_LEFT_OUT), errors="ignore")


def table_text(
    result: Estimate | Profile,
    table: str,
    ops: Ops = None,
    sort: str = "time",
    depth: int | None = None,
    top: int | None = None,
) -> str:
    if top is not None and top < 1:
        raise OptionError(f"top must be at least 1, not {top}.")
    frame = shared_table(result, table, ops, sort, depth)
    if table == "tree":
        rest_s, frame = None, _indented(frame)
    else:
        rest_s = frame["time_s"].iloc[top:].sum()
    lines = [TITLES[check_choice("table", table, TITLES)], *aligned(grid(frame.iloc[:top]))]
    if frame.empty:
        lines[1:] = ["No such kernel runs. A fused operator counts under the kernel that absorbs it."]
    elif top is not None and len(frame) > top:
        time = "" if rest_s is None else f", which take {seconds(rest_s)}"
        lines.append(f"and {len(frame) - top} more{time}")
    return "\n".join(lines)


def _indented(tree: pd.DataFrame) -> pd.DataFrame:
    rows = zip(tree.index, tree["depth"], strict=True)
    names = ["  " * (depth - 1) + path.rpartition(".")[2] for path, depth in rows]
    return tree.drop(columns="depth").set_axis(names).rename_axis("module")


def header(result: Estimate | Profile) -> str:
    """Ops evaluated, the pool's allocations and hits, and the most activation memory, where known."""
    counted = {"ops_evaluated": int(result.kernels["repeats"].sum()), **_counters(result)}
    parts = [f"{counted['ops_evaluated']:,} ops evaluated in {seconds(result.kernels['time_s'].sum())}"]
    pool = [f"{counted[key]:,} {key[5:]}" for key in ("pool_allocations", "pool_hits") if key in counted]
    if pool:
        parts.append(f"pool: {', '.join(pool)}")
    if "max_activation_bytes" in counted:
        parts.append(f"activations: at most {size(counted['max_activation_bytes'])}")
    return "; ".join(parts)


def aligned(table: Grid) -> list[str]:
    """Never wrapped or cut, so that the lines can be searched and piped."""
    rows = [table.headings, *table.rows]
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]

    def padded(text: str, width: int, numeric: bool) -> str:
        padding = " " * (width - cell_len(text))
        return padding + text if numeric else text + padding

    return ["  ".join(map(padded, row, widths, table.numeric)).rstrip() for row in rows]


def _counters(result: Estimate | Profile) -> dict[str, int]:
    if not isinstance(result, Estimate):
        return result.counters
    pools = result.rows("pools")
    return {
        "pool_allocations": sum(pool.allocations for pool in pools),
        "pool_hits": sum(pool.hits for pool in pools),
        "max_activation_bytes": max(device.activation_bytes for device in result.rows("memory")),
    }
