"""The tables that an Estimate and a Profile share, all made from their `kernels`.

Shares are of the rows shown. What a profile's source does not tell is NaN or empty, never zero.
"""

from __future__ import annotations

from collections.abc import Iterable
from math import prod
from typing import TYPE_CHECKING, Any

from onnx import defs

from costmodel.common.errors import OptionError, check_choice, suggest
from costmodel.estimator.options import whole

if TYPE_CHECKING:
    import pandas as pd

Ops = str | Iterable[str] | None
UNKNOWN_OP = "(unknown)"
NO_MODULE = "(top level)"
_RUN_ORDER_COLUMNS = (
    *("name", "op", "device", "count", "start_s", "time_s", "share", "cumulative_share", "macs_per_s"),
    *("kernel_shape", "strides", "pads", "dilations", "output_shapes", "buffer_id"),
)


class KernelTables:
    if TYPE_CHECKING:

        @property
        def kernels(self) -> pd.DataFrame: ...

    def by_op(self, ops: Ops = None, sort: str = "time") -> pd.DataFrame:
        """A row an operator, sorted by "time" or "name". `ops` keeps only those operators."""
        return _ranked(_totals(_selected(self.kernels, ops), ["op"]), sort)

    def by_shape(self, ops: Ops = None, sort: str = "time") -> pd.DataFrame:
        """A row for each operator and set of input shapes. The example is its slowest kernel's node."""
        kernels = _selected(self.kernels, ops).sort_values("time_s", ascending=False, kind="stable")
        firsts = zip(kernels["nodes"], kernels["name"], strict=True)
        kernels["example"] = [nodes[0] if nodes else name for nodes, name in firsts]
        table = kernels.groupby(["op", "input_shapes"]).agg(
            count=("count", "sum"), time_s=("time_s", "sum"), example=("example", "first")
        )
        table = _ranked(table, sort).reset_index()
        elements = table["input_shapes"].map(lambda shapes: sum(map(prod, shapes))).astype(float)
        table.insert(3, "mean_s", table["time_s"] / table["count"])
        table["ns_per_element"] = _ratio(table["mean_s"] * 1e9, elements)
        table["example"] = table.pop("example")
        return table

    def by_module(self, ops: Ops = None, sort: str = "time", depth: int | None = None) -> pd.DataFrame:
        """A row a module. With `depth`, a row for each path of that many dotted parts."""
        kernels = _selected(self.kernels, ops)
        parts = None if depth is None else whole("depth", depth, 1)
        kernels["module"] = [".".join(path.split(".")[:parts]) or NO_MODULE for path in kernels["module"]]
        return _ranked(_totals(kernels, ["module"]), sort)

    def module_tree(self, ops: Ops = None, sort: str = "time", depth: int | None = None) -> pd.DataFrame:
        """A row a module, with its submodules' time included, and then theirs. `depth` cuts the tree."""
        kernels = _selected(self.kernels, ops)
        parts = None if depth is None else whole("depth", depth, 1)
        paths = [tuple(filter(None, path.split(".")))[:parts] or (NO_MODULE,) for path in kernels["module"]]
        around: Any = [[path[: end + 1] for end in range(len(path))] for path in paths]
        kernels["module"] = around
        table = _totals(kernels.explode("module"), ["module"])
        times_s: dict[Any, float] = table["time_s"].to_dict()
        own_s = kernels["time_s"].groupby(kernels["module"].map(lambda paths: paths[-1])).sum().to_dict()
        table.insert(0, "depth", [len(path) for path in times_s])
        table.insert(3, "share", table["time_s"] / (kernels["time_s"].sum() or 1.0))
        table.insert(4, "own_time_s", [own_s.get(path, 0.0) for path in times_s])
        by_time = check_choice("sort", sort, ("time", "name")) == "time"
        ranks = [
            [(-times_s[path[: end + 1]] * by_time, part) for end, part in enumerate(path)] for path in times_s
        ]
        table = table.set_axis([".".join(path) for path in times_s]).rename_axis("module")
        return table.iloc[sorted(range(len(ranks)), key=ranks.__getitem__)]

    def run_order(self, ops: Ops = None) -> pd.DataFrame:
        """A row a kernel, in the order that they start."""
        kernels = _selected(self.kernels, ops).sort_values("start_s", kind="stable", ignore_index=True)
        kernels["macs_per_s"] = _ratio(kernels["macs"], kernels["time_s"])
        table = _with_shares(kernels).reindex(columns=list(_RUN_ORDER_COLUMNS))
        return table.astype({"buffer_id": "Int64"})


def _selected(kernels: pd.DataFrame, ops: Ops) -> pd.DataFrame:
    """A copy. An ONNX operator that does not run selects nothing; any other absent name is a slip."""
    kernels = kernels.assign(op=kernels["op"].replace("", UNKNOWN_OP), count=kernels["repeats"])
    if ops is None:
        return kernels
    if not isinstance(ops, Iterable):
        raise OptionError(f"ops must be an operator's name or a list of them, not {ops!r:.60}.")
    present = sorted(set(kernels["op"]))
    known = {op.casefold() for op in present}
    wanted = {str(op).strip().casefold(): str(op) for op in ([ops] if isinstance(ops, str) else ops)}
    for folded, op in wanted.items():
        if folded not in known and not any(folded == s.name.casefold() for s in defs.get_all_schemas()):
            raise OptionError(f"No kernel has the operator {op!r}. {suggest(op, present)}")
    return kernels[kernels["op"].isin([op for op in present if op.casefold() in wanted])].copy()


def _totals(kernels: pd.DataFrame, keys: list[str]) -> pd.DataFrame:
    groups = kernels.groupby(keys)
    table = groups[["count", "time_s", "macs", "flops", "bytes"]].sum()
    for amount in ("macs", "flops", "bytes"):
        # A sum over only the kernels whose work is known would pass for the whole.
        table[amount] = table[amount].where(groups[amount].count() == groups.size())
        table[f"{amount}_per_s"] = _ratio(table[amount], table["time_s"])
    return table


def _ranked(table: pd.DataFrame, sort: str) -> pd.DataFrame:
    """`table` comes sorted by name, which breaks ties in time."""
    if check_choice("sort", sort, ("time", "name")) == "time":
        table = table.sort_values("time_s", ascending=False, kind="stable")
    return _with_shares(table)


def _with_shares(table: pd.DataFrame) -> pd.DataFrame:
    share = table["time_s"] / (table["time_s"].sum() or 1.0)
    place = list(table.columns).index("time_s") + 1
    table.insert(place, "share", share)
    table.insert(place + 1, "cumulative_share", share.cumsum().clip(upper=1.0))
    return table


def _ratio(amounts: pd.Series, divisors: pd.Series) -> pd.Series:
    return amounts.astype(float) / divisors.where(divisors > 0)
