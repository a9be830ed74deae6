"""`costmodel report`."""

from typing import Annotated

import typer

from costmodel.cli import common
from costmodel.common.errors import OptionError


def command(
    file: Annotated[str, typer.Argument(help="A report that was saved as .json.")],
    tables: common.Tables = None,
    ops: common.Ops = None,
    sort: common.Sort = None,
    depth: common.Depth = None,
    top: common.Top = None,
    reports: common.Reports = None,
) -> None:
    """Print a saved report, or write it in another format."""
    import pandas as pd

    from costmodel.estimator.kernel_tables import KernelTables
    from costmodel.reports.cells import grid
    from costmodel.reports.saved import read_report
    from costmodel.reports.text.tables import aligned

    result = read_report(file)
    if isinstance(result, KernelTables):
        text = common.with_tables(result, False, tables, ops, sort, depth, top)
    elif any(flag is not None for flag in (tables, ops, sort, depth, top)):
        raise OptionError(f"{file} holds no estimate or profile, so the table flags do not apply. Drop them.")
    else:
        text = "\n".join(aligned(grid(result))) if isinstance(result, pd.DataFrame) else str(result)
    with common.then_written(result, reports):
        print(text)
