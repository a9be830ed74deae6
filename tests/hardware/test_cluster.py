import pickle

import pytest

import costmodel
from costmodel.common.errors import DeviceError

THREE = {"a": "t4", "b": "l4", "c": "rpi5"}


def test_members_are_names_paths_or_devices(tmp_path):
    t4 = costmodel.device("t4")
    cluster = costmodel.Cluster({"a": "T4", "b": t4.save(tmp_path / "t4.toml"), "c": t4})
    assert cluster.devices == {"a": t4, "b": t4, "c": t4}


def test_a_pairs_link_serves_both_ways_unless_the_reverse_has_its_own():
    links = {("a", "b"): (450, 2e-6), ("a", "c"): 1, ("c", "a"): {"link_latency_s": 1e-3}}
    cluster = costmodel.Cluster(THREE, link_gb_s=10, link_latency_s=0, links=links)
    assert cluster.link("a", "b") == cluster.link("b", "a") == (450e9, 2e-6)
    assert cluster.link("a", "c") == (1e9, 0)
    assert cluster.link("c", "a") == (10e9, 1e-3)
    assert cluster.link("b", "c") == (10e9, 0)


def test_clusters_compare_by_value():
    cluster = costmodel.Cluster(THREE)
    assert len({cluster, pickle.loads(pickle.dumps(cluster)), costmodel.Cluster(THREE, link_gb_s=1)}) == 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"devices": {}}, "needs devices"),
        ({"devices": ["t4"]}, "needs devices"),
        ({"devices": {0: "t4"}}, "named by text"),
        ({"devices": {"a": "t44"}}, "Did you mean 't4'"),
        ({"link_gb_s": 0}, "link_gb_s"),
        ({"link_gb_s": float("nan")}, "link_gb_s"),
        ({"link_latency_s": -1}, "link_latency_s"),
        ({"links": {("a", "z"): 1}}, "no device 'z'"),
        ({"links": {("a", "a"): 1}}, "two different"),
        ({"links": {("a", "b"): "fast"}}, "link_gb_s"),
        ({"links": {("a", "b"): {"gb_s": 1}}}, "Did you mean 'link_gb_s'"),
    ],
)
def test_mistakes_are_named(arguments, message):
    with pytest.raises(DeviceError, match=message):
        costmodel.Cluster(**{"devices": THREE, **arguments})
