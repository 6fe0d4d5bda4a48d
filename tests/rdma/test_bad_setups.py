"""A named transport fails, and auto takes TCP. Either way the cause and the cure are named."""

import ctypes
import re
import resource
import subprocess

import pytest

import towline
from fabric import InPod, exchange, far, near, reason
from processes import Agent
from support import KIB, MIB, fallbacks, pattern, same, wait_until


class Unprivileged(Agent):
    """Obeys a limit on locked memory, which root does not."""

    def __init__(self, options):
        limit, ipc_lock, version = options.pop("limit"), 14, 0x20080522
        resource.setrlimit(resource.RLIMIT_MEMLOCK, (limit, limit))
        header, capabilities = (ctypes.c_uint32 * 2)(version, 0), (ctypes.c_uint32 * 6)()
        libc = ctypes.CDLL(None)
        assert libc.capget(header, capabilities) == 0
        capabilities[0] &= ~(1 << ipc_lock)
        assert libc.capset(header, capabilities) == 0
        super().__init__(options)


@pytest.fixture
def refuses(spawn, pod):
    """Checks both outcomes for a reader with the given options."""

    def refuses(cause, source=None, **options):
        source = spawn(**pod, transport="auto", **(source or {}))
        source.offer("key", MIB)
        with pytest.raises(towline.Unavailable, match=cause):
            spawn(**options).read(source.address, "key")
        reader = spawn(**options, transport="auto")
        assert same(reader.read(source.address, "key"), pattern(MIB))
        assert reader.stats()["bytes_by_route"] == {"stream": MIB}
        assert re.search(cause, reason(reader))
        return reader.stats()["rdma"]

    return refuses


def test_a_missing_device(refuses):
    assert refuses("mlx5_7.*rxe0.*rxe1", device_name="mlx5_7").startswith("unavailable")


def test_a_missing_port(refuses):
    assert refuses("rxe0:2", device_name="rxe0:2").startswith("unavailable")


def test_a_port_that_is_down(refuses, cable):
    with cable.broken("down"):
        assert refuses(f"{cable.near}.*down.*(cable|link)", **near(cable)).startswith("unavailable")


def test_a_port_that_is_down_beside_one_that_works(spawn, make_node, cable):
    with cable.broken("down"):
        reader = make_node(device_name=f"{cable.near},rxe0")
        exchange(spawn(), reader, MIB)
    assert re.match(f"available: rxe0.*{cable.near}.*down", reader.stats()["rdma"])


def test_a_wrong_gid_index(refuses):
    assert refuses("gid_index 9.*leave gid_index out", gid_index=9).startswith("unavailable")


def test_a_peer_that_no_device_reaches(refuses, cable):
    with cable.broken():
        refuses(f"{cable.near}.*check that", source=far(cable), **near(cable))


def test_a_peer_on_another_network(refuses):
    refuses("rxe0.*check that", source={"device_name": "rxe1"}, device_name="rxe0")


@pytest.mark.parametrize(
    ("theirs", "cause"),
    [({"transport": "tcp"}, "peer.*transport.*tcp"), ({"device_name": "absent"}, "peer.*RDMA")],
)
def test_a_peer_without_rdma(spawn, make_node, theirs, cause):
    source = spawn(**{"transport": "auto", **theirs})
    with pytest.raises(towline.Unavailable, match=f"{source.address}.*{cause}"):
        make_node().get(source.address, "key", timeout=3600)


def test_a_low_limit_on_locked_memory(refuses):
    refuses("locked.*ulimit -l", kind=Unprivileged, limit=64 * KIB)


def test_memory_beyond_the_limit_is_staged(spawn, make_node):
    source, reader = spawn(kind=Unprivileged, limit=24 * MIB, pool=0, device_name="rxe0"), make_node()
    exchange(source, reader, 28 * MIB)
    assert reader.stats()["bytes_by_route"] == {"rdma_staged": 28 * MIB}
    assert re.match("available.*locked.*ulimit -l", source.stats()["rdma"])
    assert fallbacks(reader) == {"rdma_staged": 28 * MIB}


class OnAnotherMachine(InPod):
    def __init__(self, options):
        assert ctypes.CDLL(None).unshare(0x20000) == 0  # CLONE_NEWNS
        random = "/proc/sys/kernel/random"
        subprocess.run(
            f"mount --make-rprivate / && mount --bind {random}/uuid {random}/boot_id", shell=True, check=True
        )
        super().__init__(options)


def test_tcp_from_a_machine_with_rdma_is_a_slow_path(spawn, make_node, pod, caplog):
    source = spawn(**{**pod, "kind": OnAnotherMachine}, transport="auto", device_name="mlx5_7")
    reader = make_node(transport="auto")
    exchange(source, reader, MIB)
    assert fallbacks(reader) == {"tcp_instead_of_rdma": MIB}
    wait_until(lambda: re.search("Slow path.*the peer has no RDMA.*mlx5_7.*towline doctor", caplog.text))


def test_a_pool_reaches_the_nics_after_its_first_use_and_is_no_slow_path_until_then(make_node):
    source, reader = make_node(prefault=None), make_node(prefault=None)

    def is_direct():
        source.put("key", pattern(MIB))
        assert same(reader.get(source.address, "key"), pattern(MIB))
        return reader.stats()["bytes_by_route"].get("rdma")

    wait_until(is_direct)
    assert not fallbacks(reader)


@pytest.mark.parametrize(
    "options",
    [{"gid_index": "first"}, {"traffic_class": 256}, {"service_level": 16}, {"device_name": "rxe0:x"}],
)
def test_a_setting_out_of_range(make_node, options):
    (name,) = options
    with pytest.raises((towline.InvalidArgument, towline.Unavailable), match=name):
        make_node(**options)
