"""A collective's time on round-number links."""

import pytest

from costmodel import Cluster
from costmodel.hardware.link_fit import LinkFit
from costmodel.ir.work import Collective, Exchange
from costmodel.timing.collectives import collective_s, link_between, shipped_defaults
from tests.builders import round_device

GIGABYTE = 10**9
PERFECT = LinkFit(launch_us=0, hop_us=0, chunk_us=0, efficiency=1, ranks_exponent=0)
CARD = round_device(link_gb_s=100.0, host_link_gb_s=50.0, fitted_links=PERFECT)
NETWORK_SHARE = shipped_defaults().network.efficiency


def time_s(exchange, ranks, stride=1, size=GIGABYTE, card=CARD, network_gb_s=80):
    return collective_s(Collective(exchange, size, ranks, stride), Cluster.of(card, 64, 8, network_gb_s))


@pytest.mark.parametrize(
    ("exchange", "laps"),
    [
        (Exchange.ALL_REDUCE, 2),
        (Exchange.ALL_GATHER, 1),
        (Exchange.REDUCE_SCATTER, 1),
        (Exchange.ALL_TO_ALL, 1),
    ],
)
def test_inside_a_node_each_link_carries_all_but_a_ranks_own_part(exchange, laps):
    assert time_s(exchange, 4) == pytest.approx(laps * (3 / 4) / 100)
    assert time_s(exchange, 1) == 0


def test_a_small_message_pays_for_each_hop():
    card = CARD.replace(fitted_links=PERFECT.model_copy(update={"launch_us": 10, "hop_us": 1}))
    assert time_s(Exchange.ALL_REDUCE, 8, size=8, card=card) == pytest.approx((10 + 2 * 7) * 1e-6, rel=1e-3)


def test_groups_that_share_a_node_share_its_network():
    alone, one_of_eight = time_s(Exchange.ALL_GATHER, 64), time_s(Exchange.ALL_GATHER, 8, stride=8)
    assert alone == pytest.approx((63 / 64) / (80 * NETWORK_SHARE), rel=0.01)
    assert one_of_eight == pytest.approx((7 / 8) / (10 * NETWORK_SHARE), rel=0.01)


def test_a_group_that_does_not_divide_its_node_reaches_into_the_next():
    assert time_s(Exchange.ALL_GATHER, 3) > 5 * time_s(Exchange.ALL_GATHER, 4)


def test_only_a_nodes_sums_cross_the_network():
    assert time_s(Exchange.ALL_REDUCE, 16, network_gb_s=8) == pytest.approx(1 / (8 * NETWORK_SHARE), rel=0.01)


def test_bridged_pairs_use_the_hosts_bus_for_larger_groups():
    bridged = CARD.replace(link_devices=2)
    assert time_s(Exchange.ALL_GATHER, 2, card=bridged) == time_s(Exchange.ALL_GATHER, 2)
    assert time_s(Exchange.ALL_GATHER, 4, card=bridged) > 2 * time_s(Exchange.ALL_GATHER, 4)


def test_stages_in_two_nodes_talk_over_the_network():
    assert link_between(Cluster.of(CARD, 8), 4).bytes_per_s == 100e9
    assert link_between(Cluster.of(CARD, 16, 8, 80), 8).bytes_per_s == pytest.approx(10e9 * NETWORK_SHARE)
