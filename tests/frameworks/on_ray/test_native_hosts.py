"""Towline's own transport between two hosts, which are network namespaces."""

import pytest

import towline
from hosts import Site
from on_ray.native import SIZE, Host

ADDRESSES = "10.0.0.1", "10.0.0.2"


@pytest.fixture(scope="module")
def hosts():
    with Site() as site:
        yield [site.host(lan=f"{address}/24").spawn(Host, address=address) for address in ADDRESSES]


def test_a_token_is_all_that_a_cluster_needs(hosts):
    source, reader = hosts
    assert [host.restart({"TOWLINE_TOKEN": "secret"}).partition(":")[0] for host in hosts] == [*ADDRESSES]
    assert reader.read(source.offer()) == SIZE


def test_without_one_another_host_is_refused_with_the_cure(hosts):
    source, reader = hosts
    for host in hosts:
        host.restart({})
    with pytest.raises(towline.Refused, match=r"TOWLINE_TOKEN.*ray start") as caught:
        reader.read(source.offer())
    assert caught.value.reason == "stranger"
    assert source.read(source.offer()) == SIZE


def test_the_variable_chooses_the_ports(hosts):
    assert hosts[0].restart({"TOWLINE_LISTEN": "10.0.0.1:15000-15000"}) == "10.0.0.1:15000"
