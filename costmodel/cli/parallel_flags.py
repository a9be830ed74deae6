"""The flags that stand for `parallel=` and `Cluster.of`, which several commands share."""

from functools import partial
from itertools import product
from typing import TYPE_CHECKING, Any, NamedTuple

import typer

from costmodel.cli import common
from costmodel.cli.flag_groups import Command, Given, flag_in, with_flags
from costmodel.common.errors import OptionError

if TYPE_CHECKING:
    from costmodel.hardware.cluster import UniformCluster
    from costmodel.hardware.parallel import Parallel

_flag = partial(flag_in, "Several devices")
_COUNTS = {
    "count": ("--devices", "How many of the device there are. Those that no split takes are replicas."),
    "dp": ("--dp", "Replicas, which share the batch."),
    "tp": ("--tp", "Devices that split each layer."),
    "pp": ("--pp", "Stages of the pipeline."),
    "cp": ("--cp", "Devices that split each sequence."),
    "ep": ("--ep", "Devices that the experts are spread over."),
    "zero": ("--zero", "ZeRO's stage, 0 to 3."),
    "virtual_stages": ("--virtual-stages", "Chunks of layers on each stage."),
}
_SWITCHES = {
    "sequence_parallel": _flag(bool, "--sequence-parallel", "Split the sequence between blocks."),
    "overlap_tp": _flag(bool, "--overlap-tp", "Run that traffic beside the products."),
    "overlap_dp": _flag(bool, "--overlap-dp/--no-overlap-dp", "Reduce gradients beside the backward pass."),
    "balance_stages": _flag(
        bool, "--balance-stages/--no-balance-stages", "Give the last stage fewer layers."
    ),
}
_FLAGS = {
    **{name: _flag(list[str], *described) for name, described in _COUNTS.items()},
    **_SWITCHES,
    "per_node": _flag(int, "--per-node", "Devices in one node. Default: 8."),
    "network_gb_s": _flag(float, "--network-gb-s", "One node's network, in gigabytes a second, one way."),
}


class Layouts(NamedTuple):
    """What the flags say."""

    choices: "list[Parallel]"
    per_node: int | None
    network_gb_s: float | None

    def cluster(self, device: str, count: int) -> "UniformCluster":
        from costmodel.hardware.cluster import Cluster

        return Cluster.of(device, count, self.per_node, self.network_gb_s)

    def options(self, device: str) -> dict[str, Any]:
        """For a command that takes one layout."""
        if len(self.choices) > 1:
            raise OptionError("Only 'costmodel sweep' and 'costmodel train' take a list of layouts.")
        return {"device": self.cluster(device, self.choices[0].devices), "parallel": self.choices[0]}


def with_parallel_flags(command: Command) -> Command:
    """The flags take the place of a command's `layouts` parameter, which gets Layouts or None."""
    return with_flags("layouts", _FLAGS, _layouts)(command)


def _layouts(fields: Given, others: Given) -> Layouts | None:
    """Every combination that is a layout. Where none is, the first one's error stands."""
    if not fields:
        return None
    if others.get("fallback"):
        raise OptionError("A layout needs identical devices, so it cannot be given with --fallback.")
    counts = {
        name: [common.whole_number(flag, text) for text in common.items(flag, fields[name])]
        for name, (flag, _) in _COUNTS.items()
        if name in fields
    }
    switches = {name: fields[name] for name in _SWITCHES if name in fields}
    found, refusals = [], []
    for chosen in product(*counts.values()):
        try:
            found.append(_parallel(**dict(zip(counts, chosen, strict=True)), **switches))
        except OptionError as error:
            refusals.append(str(error))
    if not found:
        raise OptionError(refusals[0])
    for refusal in dict.fromkeys(refusals):
        typer.echo(f"Left out: {refusal}", err=True)
    return Layouts(list(dict.fromkeys(found)), fields.get("per_node"), fields.get("network_gb_s"))


def _parallel(count: int | None = None, **fields: Any) -> "Parallel":
    from costmodel.hardware.parallel import Parallel

    if count is not None:
        split = Parallel(**{name: fields[name] for name in ("tp", "pp", "cp") if name in fields}).devices
        ranks = " ".join(f"--{name} {fields[name]}" for name in ("dp", "tp", "pp", "cp") if name in fields)
        if count < 1 or fields.setdefault("dp", count // split) * split != count:
            raise OptionError(f"--devices {count} cannot be laid out as {ranks or 'replicas'}.")
    return Parallel(**fields)
