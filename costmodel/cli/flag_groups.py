"""Groups of flags that several commands share, each given to its command as one parameter."""

import inspect
from collections.abc import Callable, Mapping
from functools import wraps
from typing import Annotated, Any

import typer

from costmodel.cli import common

Command = Callable[..., None]
Decorator = Callable[[Command], Command]
Given = dict[str, Any]

#: By the option of `estimate` that each sets.
_OPTION_FLAGS = {
    "batch": common.Batch,
    "dims": common.Dims,
    "shapes": common.Shapes,
    "values": common.Values,
    "dtype": common.Dtype,
    "weight_dtype": common.WeightDtype,
    "runtime": common.RuntimeName,
    "cuda_graph": common.CudaGraph,
    "host_cpu": common.HostCpu,
    "threads": common.Threads,
    "layout": common.Layout,
    "edits": common.Edits,
    "include_transfers": common.IncludeTransfers,
}


def flag_in(panel: str, kind: Any, flag: str, text: str) -> Any:
    return Annotated[kind | None, typer.Option(flag, help=text, rich_help_panel=panel)]


def with_flags(parameter: str, flags: Mapping[str, Any], read: Callable[[Given, Given], Any]) -> Decorator:
    """`flags` take the place of a command's `parameter`. One that the command defines stays its own.

    `read` makes the parameter's value from the flags that were given, and may change the other arguments.
    """

    def decorate(command: Command) -> Command:
        signature = inspect.signature(command, eval_str=True)
        kept = {name: p for name, p in signature.parameters.items() if name != parameter}
        added = {name: flag for name, flag in flags.items() if name not in kept}

        @wraps(command)
        def flagged(**others: Any) -> None:
            given = {name: value for name in added if (value := others.pop(name)) not in (None, [])}
            value = read(given, others)
            command(**others, **{parameter: value})

        parameters = [*kept.values()] + [
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
            for name, annotation in added.items()
        ]
        flagged.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
        flagged.__annotations__ = {p.name: p.annotation for p in parameters}
        return flagged

    return decorate


def with_option_flags(*, without: tuple[str, ...] = ()) -> Decorator:
    """The command's `options` gets the keyword arguments of `estimate` that its flags stand for."""
    return with_flags("options", {n: flag for n, flag in _OPTION_FLAGS.items() if n not in without}, _options)


def _options(given: Given, _: Given) -> Given:
    read = common.binding_options(*map(given.get, ("batch", "dims", "shapes", "values")))
    read["host_cpu"] = common.name_or_number(given.get("host_cpu"))
    read["edits"] = common.parse_edits(given.get("edits"))
    return {name: read.get(name, value) for name, value in given.items()}
