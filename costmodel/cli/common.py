"""What several commands share: their arguments, how those are parsed, and printing and saving a result."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any

import typer

from costmodel.common.errors import CostModelError, FileError, OptionError, check_choice

if TYPE_CHECKING:
    from costmodel.estimator.result import Estimate
    from costmodel.profiles.profile import Profile
    from costmodel.reports.overviews import Result

Model = Annotated[
    str,
    typer.Argument(
        help="An ONNX or GraphML file, a zoo name such as resnet50, or timm:NAME, torchvision:NAME, hf:NAME."
    ),
]
DeviceName = Annotated[str, typer.Option("--device", "-d", help="A catalog name, a spec file, or 'host'.")]
Fallback = Annotated[
    str | None,
    typer.Option(help="The CPU that runs what an accelerator lacks: a catalog name or a spec file."),
]
Place = Annotated[
    list[str] | None,
    typer.Option(
        help="With --fallback: auto, or a node's name or pattern and its side: head*=cpu. Repeatable."
    ),
]
Batch = Annotated[int | None, typer.Option(help="Size of the inputs' leading free dimension.")]
Dims = Annotated[list[str] | None, typer.Option("--dim", help="Bind a dimension: seq=128. Repeatable.")]
Shapes = Annotated[list[str] | None, typer.Option("--shape", help="Pin a tensor: x=1x3x320x320. Repeatable.")]
Values = Annotated[list[str] | None, typer.Option("--value", help="Steer the graph: sr=16000. Repeatable.")]
Dtype = Annotated[str | None, typer.Option(help="What-if precision, such as float16, tf32 or int8.")]
WeightDtype = Annotated[str | None, typer.Option(help="Weight-only quantisation, such as int4.")]
RuntimeName = Annotated[
    str | None,
    typer.Option(
        "--runtime", help="Who runs it: pytorch, pytorch-compile, onnxruntime, tensorrt, plain, and others."
    ),
]
CudaGraph = Annotated[
    bool | None,
    typer.Option(
        "--cuda-graph/--no-cuda-graph", help="Replay as a CUDA graph. Default: the runtime's own way."
    ),
]
HostCpu = Annotated[
    str | None,
    typer.Option(help="The CPU that launches a GPU's kernels, or its launch time over the reference host's."),
]
Threads = Annotated[int | None, typer.Option(help="CPU threads.")]
Layout = Annotated[str | None, typer.Option(help="channels_last, for convolutions on a GPU.")]
Edits = Annotated[
    list[str] | None,
    typer.Option(
        "--edit",
        help="Price a changed model: resize=OLD,NEW, fuse_attention, cancel_transposes or avoid_copies=NODE.",
    ),
]
IncludeTransfers = Annotated[
    bool, typer.Option("--include-transfers", help="Count copying inputs and outputs.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON instead of text.")]
Reports = Annotated[
    list[str] | None, typer.Option("--report", help="Write a file; its suffix picks the format. Repeatable.")
]
Tables = Annotated[
    list[str] | None,
    typer.Option("--table", help="Print a table: op, shape, module, tree or order. Repeatable."),
]
Ops = Annotated[list[str] | None, typer.Option("--op", help="Keep these operators in tables: Conv,Gemm.")]
Sort = Annotated[str | None, typer.Option("--sort", help="Sort tables by time (the default) or name.")]
Depth = Annotated[int | None, typer.Option("--depth", help="Parts of a module's path to group by.")]
Top = Annotated[int | None, typer.Option("--top", min=1, help="Print only a table's first rows.")]


def binding_options(
    batch: int | None, dims: list[str] | None, shapes: list[str] | None, values: list[str] | None
) -> dict[str, Any]:
    """The keyword arguments that --batch, --dim, --shape and --value stand for."""
    return {
        "batch": batch,
        "dims": {name: whole_number("--dim", size) for name, size in assignments("--dim", dims).items()},
        "shapes": {name: parse_shape(text) for name, text in assignments("--shape", shapes).items()},
        "values": {name: _parse_value(text) for name, text in assignments("--value", values).items()},
    }


def parse_edits(texts: list[str] | None) -> dict[str, Any] | None:
    edits: dict[str, Any] = {}
    for text in texts or ():
        name, _, value = text.partition("=")
        name = name.strip().replace("-", "_")
        if name == "resize":
            if len(sizes := re.split("[,:]", value)) != 2:
                raise OptionError(f"--edit resize takes two sizes, as in resize=1001,1008, not {value!r}.")
            old, new = (whole_number("--edit resize", size) for size in sizes)
            edits.setdefault(name, {})[old] = new
        elif value.lower() in ("", "true") or edits.get(name) is True:
            edits[name] = True
        else:
            edits.setdefault(name, []).append(value)
    return edits or None


def with_fallback(device: str, cpu: str | None, place: list[str] | None) -> dict[str, Any]:
    """The `device` and `placement` that --device, --fallback and --place stand for."""
    if cpu is None:
        if place:
            raise OptionError(
                "--place chooses between an accelerator and its CPU. Name that with --fallback."
            )
        return {"device": device, "placement": None}
    from costmodel.hardware.cluster import Cluster

    board = Cluster({"npu": device, "cpu": cpu})
    if [member.kind for member in board.devices.values()] != ["accelerator", "cpu"]:
        raise OptionError("--fallback names a CPU, for a --device whose kind is accelerator.")
    placement = "auto" if place == ["auto"] else {"*": "npu"} | assignments("--place", place)
    return {"device": board, "placement": placement}


def assignments(flag: str, texts: list[str] | None) -> dict[str, str]:
    """NAME=VALUE pairs. The last `=` splits, because tensor names may hold one."""
    pairs: dict[str, str] = {}
    for text in texts or ():
        name, _, value = map(str.strip, text.rpartition("="))
        if not name:
            raise OptionError(f"{flag} takes NAME=VALUE, not {text!r}.")
        if pairs.setdefault(name, value) != value:
            raise OptionError(f"{flag} gives {name!r} twice: {pairs[name]} and {value}.")
    return pairs


def whole_number(flag: str, text: str) -> int:
    if re.fullmatch(r"0\d\d", text):
        raise OptionError(
            f"{flag} takes numbers without a thousands separator, and {text!r} looks like part of one."
        )
    try:
        return int(text)
    except ValueError:
        raise OptionError(f"{flag} needs a whole number, not {text!r}.") from None


def name_or_number(text: str | None) -> str | float | None:
    try:
        return None if text is None else float(text)
    except ValueError:
        return text


def parse_shape(text: str) -> tuple[int, ...]:
    sizes = text.lower().strip("()[], ")
    return (
        tuple(whole_number("--shape", size) for size in re.split(r"[x,\N{MULTIPLICATION SIGN}]", sizes))
        if sizes
        else ()
    )


def _parse_value(text: str) -> Any:
    try:
        return json.loads(f"[{text}]" if "," in text and "[" not in text else text.lower())
    except ValueError:
        raise OptionError(f"--value needs a number, true, false or a list of them, not {text!r}.") from None


def items(flag: str, texts: list[str] | None) -> list[str]:
    """A list given with commas, by repeating its flag, or both."""
    if not all(text.strip(", ") for text in texts or ()):
        raise OptionError(f"{flag} is given an empty list.")
    return [item.strip() for text in texts or () for item in text.split(",") if item.strip()]


def chosen_tables(
    as_json: bool,
    tables: list[str] | None,
    ops: list[str] | None,
    sort: str | None,
    depth: int | None,
    top: int | None,
) -> list[str]:
    """A flag that shapes a table is enough to ask for one. Raises for flags that no result could satisfy."""
    if not tables and (ops or sort or depth is not None or top is not None):
        tables = ["op" if depth is None else "module"]
    if not tables:
        return []
    if as_json:
        raise OptionError(
            "--json prints every row as data, so it takes no table flags. Drop one or the other."
        )
    from costmodel.reports.text.tables import TITLES

    check_choice("sort", sort or "time", ("time", "name"))
    return [check_choice("table", name, TITLES) for name in items("--table", tables)]


def with_tables(
    result: Estimate | Profile,
    as_json: bool,
    tables: list[str] | None,
    ops: list[str] | None,
    sort: str | None,
    depth: int | None,
    top: int | None,
) -> str:
    """What the command prints."""
    tables = chosen_tables(as_json, tables, ops, sort, depth, top)
    if as_json:
        return json.dumps(result.to_dict())
    if not tables:
        return str(result)
    from costmodel.reports.text.tables import header, table_text

    texts = [
        table_text(result, name, items("--op", ops) or None, sort or "time", depth, top) for name in tables
    ]
    return "\n\n".join([str(result), header(result), *texts])


def then_written(result: Result, reports: list[str] | None) -> AbstractContextManager[None]:
    """`then_saved`, for the files of --report."""
    if not reports:
        return nullcontext()
    from costmodel.reports.export import write_report

    return then_saved(dict.fromkeys(reports, partial(write_report, result)))


@contextmanager
def then_saved(writers: Mapping[str | None, Callable[[str], object]]) -> Iterator[None]:
    """Call each writer with its path, where one is given, after the block has printed.

    Neither a pipe such as `| head` that cuts the printing short, nor a file that fails, loses another file.
    """
    try:
        yield
    finally:
        written, failures = [], []
        for path, write in writers.items():
            try:
                if path is not None:
                    written.append(write(path))
            except CostModelError as error:
                failures.append(str(error))
        with suppress(OSError):
            for file in written:
                typer.echo(f"Wrote {file}", err=True)
        if failures:
            raise FileError(" ".join(failures))
