"""The time of a collective: hops round a ring, and bytes over its slowest link."""

from functools import cache
from math import ceil, log2, sqrt

from costmodel.hardware.catalog import SPECS_FOLDER
from costmodel.hardware.cluster import Cluster, Link, UniformCluster
from costmodel.hardware.link_fit import LinkDefaults, LinkFit
from costmodel.hardware.spec import Device
from costmodel.hardware.spec_file import read_model
from costmodel.ir.work import Collective, Exchange, Kind, Trait, Work
from costmodel.timing.model import TimeModel, Timing

DEFAULTS_FILE = "defaults/links.toml"

_MICROSECOND = 1e-6
_SMALL_KERNEL = Work(Kind.ELEMENTWISE, "float32", (4,), (4,), simple_ops=1, elements=1)
#: NVSwitch adds from Hopper on, and NCCL lets it for more than four ranks.
_FIRST_WITH_SWITCH_REDUCE, _MOST_RANKS_WITHOUT = (9, 0), 4


@cache
def shipped_defaults() -> LinkDefaults:
    return read_model(LinkDefaults, SPECS_FOLDER / DEFAULTS_FILE)


def collective_time(work: Work, target: UniformCluster | Device, model: TimeModel) -> Timing:
    """`model` says how fast the host is. Of one device, as many are taken as needed."""
    assert work.collective
    if isinstance(target, Device):
        target = Cluster.of(target, work.collective.ranks * work.collective.stride)
    time_s = collective_s(work.collective, target, Trait.PEER_MEMORY in work.traits)
    issue_s = (
        model.time(_SMALL_KERNEL).issue_s if Trait.PEER_MEMORY in work.traits else collective_issue_s(model)
    )
    return Timing(time_s, 0.0, time_s, "transfer", issue_s)


def collective_issue_s(model: TimeModel) -> float:
    return model.time(_SMALL_KERNEL).issue_s * shipped_defaults().issue_kernels


def collective_s(
    collective: Collective,
    cluster: UniformCluster,
    in_peer_memory: bool = False,
    defaults: LinkDefaults | None = None,
) -> float:
    """Every device of the cluster takes part in one such group at once, so they share the network.

    `in_peer_memory`: the ranks may read each other's buffers, as the engines' own all-reduce does.
    """
    exchange, size, ranks, stride = collective
    if ranks == 1:
        return 0.0
    defaults = defaults or shipped_defaults()
    in_node = cluster.ranks_in_a_node(ranks, stride)
    nodes = ceil(ranks / in_node)
    direct = cluster.is_direct(in_node, stride)
    fit = _fit_of(cluster.device, direct, defaults)
    laps = 2 if exchange is Exchange.ALL_REDUCE else 1
    link_rate = cluster.link_bytes_s(in_node, stride) * _share_reached(fit, max(in_node, 2))
    network_rate = cluster.network_bytes_s * defaults.network.efficiency * in_node / cluster.per_node
    if laps == 2 and direct and in_node > _MOST_RANKS_WITHOUT and _switch_adds(cluster.device):
        link_rate *= fit.switch_reduce_gain

    hops, network_hops = float(laps * (ranks - nodes)), float(laps * (nodes - 1))
    in_ring = laps * size * (ranks - 1) / ranks
    over_links, over_network = in_ring * (in_node > 1), in_ring * (nodes > 1)
    if exchange is Exchange.ALL_TO_ALL:
        # Each rank sends straight to every other.
        hops, network_hops = in_node - 1.0, min(network_hops, 1.0)
        over_links, over_network = size * (in_node - 1) / ranks, size * in_node * (ranks - in_node) / ranks
    elif laps == 2 and nodes > 1:
        # Each node adds up its own, and only those sums go up and down a tree of nodes.
        hops, network_hops = 2.0 * (in_node - 1), 2 * log2(nodes)
        over_links, over_network = 2 * size * (in_node - 1) / in_node, 2 * size * (nodes - 1) / nodes
    wire_s = max(over_links / link_rate, over_network / network_rate)
    latency_s = (fit.launch_us + hops * fit.hop_us + network_hops * defaults.network.hop_us) * _MICROSECOND
    time_s = latency_s + wire_s + sqrt(wire_s * fit.chunk_us * _MICROSECOND)
    if in_peer_memory and laps == 2 and nodes == 1 and (direct or ranks == 2):
        return min(time_s, _peer_memory_s(fit, ranks, size / link_rate))
    return time_s


def link_between(cluster: UniformCluster, distance: int) -> Link:
    """What carries a tensor to the device `distance` further on, while every device sends one too."""
    defaults = shipped_defaults()
    if cluster.ranks_in_a_node(cluster.count // distance, distance) * distance < cluster.count:
        # Some such pair lies in two nodes, and it holds the others up.
        fit, network = _fit_of(cluster.device, True, defaults), defaults.network
        rate = cluster.network_bytes_s * network.efficiency / min(distance, cluster.per_node)
        rate = min(rate, (cluster.device.host_link_gb_s or rate) * 1e9)
        return Link(rate, (fit.launch_us + network.hop_us) * _MICROSECOND)
    fit = _fit_of(cluster.device, cluster.is_direct(2, distance), defaults)
    return Link(
        cluster.link_bytes_s(2, distance) * fit.efficiency, (fit.launch_us + fit.hop_us) * _MICROSECOND
    )


def _peer_memory_s(fit: LinkFit, ranks: int, one_copy_s: float) -> float:
    """Between barriers, a rank reads all of every buffer; or a slice of each, and then the others' sums."""
    at_once_s = 2 * fit.hop_us * _MICROSECOND + (ranks - 1) * one_copy_s
    in_two_s = 4 * fit.hop_us * _MICROSECOND + 2 * (ranks - 1) / ranks * one_copy_s
    return (
        fit.launch_us * _MICROSECOND
        + min(at_once_s, in_two_s)
        + sqrt(one_copy_s * fit.chunk_us * _MICROSECOND)
    )


def _fit_of(device: Device, direct: bool, defaults: LinkDefaults) -> LinkFit:
    """A card's own values are those of its fastest link."""
    own = device.fitted_links if direct == bool(device.link_gb_s) else None
    return own or (defaults.direct if direct else defaults.host)


def _share_reached(fit: LinkFit, ranks: int) -> float:
    return min(float(fit.efficiency * (ranks / 2) ** fit.ranks_exponent), 1.0)


def _switch_adds(device: Device) -> bool:
    return (device.cuda_capability or (0, 0)) >= _FIRST_WITH_SWITCH_REDUCE
