"""The overview of a result that has none of its own: its figures and tables as they come."""

from costmodel.reports.cells import cell, heading
from costmodel.reports.overviews.parts import Fact, Overview
from costmodel.reports.record import Record


def plain_overview(record: Record) -> Overview:
    data = record.to_dict()
    tables = [
        name for name, rows in data.items() if isinstance(rows, list) and rows and type(rows[0]) is dict
    ]
    return Overview(
        title=str(record).partition("\n")[0],
        facts=[Fact(heading(name), cell(name, v)) for name, v in data.items() if isinstance(v, int | float)],
        notes=data.get("notes", ()),
        problems={},
        tables={heading(name).capitalize(): getattr(record, name) for name in tables},
    )
