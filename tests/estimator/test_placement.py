import pytest

from costmodel import Cluster, CostModelError, estimate
from tests.builders import ROUND, Graph

PAIR = Cluster({"a": ROUND, "b": ROUND})


def chain(**devices):
    g, last = Graph(), ()
    for name in ("/body/0/MatMul", "/body/1/MatMul", "/head/MatMul", "tail[0]"):
        last = (g.task(name, 1, *last, device=devices.get(name)),)
    return g


@pytest.mark.parametrize(
    ("placement", "devices"),
    [
        ({"*": "b"}, "bbbb"),
        ({"*": "a", "/head/*": "b"}, "aaba"),
        ({"/head/*": "b", "*": "a"}, "aaba"),
        ({"*": "a", "body": "b"}, "bbaa"),
        ({"*": "a", "body.[1-9]": "b"}, "abaa"),
        ({"*": "a", "tail[0]": "b"}, "aaab"),
        ({"/body/0/MatMul": "a", "*": "b"}, "abbb"),
    ],
)
def test_the_most_specific_name_or_pattern_places_a_node(placement, devices):
    assert "".join(estimate(chain(), PAIR, placement=placement).nodes["device"]) == devices


def test_a_nodes_own_device_goes_before_a_pattern():
    assert "".join(estimate(chain(**{"tail[0]": "a"}), PAIR, placement={"*": "b"}).nodes["device"]) == "bbba"


def test_a_pattern_that_matches_nothing_is_refused():
    with pytest.raises(CostModelError, match=r"no operator that matches 'haed\*'"):
        estimate(chain(), PAIR, placement={"*": "a", "haed*": "b"})
