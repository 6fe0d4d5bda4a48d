"""Fork, exit, and what stays in the kernel after a peer has gone."""

import ctypes
import os
import signal

import pytest

import towline
from fabric import destination, exchange, far, near, resources
from flight import SMALL, until_caught
from processes import Agent
from support import MIB, pattern, run_script, same, wait_for_stats, wait_until


class Forking(Agent):
    def start_privately(self, address, key):
        """Private memory is what a fork could leave the device writing to the wrong copy of."""
        self.out = destination(self.node, SMALL)
        self.ops[key] = self.node.get_async(address, key, out=self.out)

    def fork(self):
        if child := os.fork():
            self.out[::4096] = 0
            return os.waitpid(child, 0)[1]
        try:
            self.node.stats()
        except towline.Unavailable:
            self.node.close()
            del self.node, self.ops
            ctypes.CDLL(None).exit(0)
        finally:
            os._exit(1)

    def leave_a_child(self):
        if (child := os.fork()) == 0:
            signal.pause()
        return child


def test_a_child_does_not_keep_what_its_killed_parent_had(spawn, make_node, cable):
    unused, parent = resources(cable.far), spawn(kind=Forking, **far(cable))
    exchange(parent, make_node(**near(cable)))
    child = parent.leave_a_child()
    try:
        parent.kill()
        wait_until(lambda: resources(cable.far) == unused)
    finally:
        os.kill(child, signal.SIGKILL)


@until_caught
def test_a_fork_under_reads_in_flight_harms_nothing(spawn, cable):
    source, reader = spawn(**far(cable)), spawn(kind=Forking, **near(cable))
    source.offer("key", SMALL, readers=3)
    reader.read(source.address, "key")
    with cable.unless_held_too_long():
        with cable.holding():
            reader.start_privately(source.address, "key")
            cable.catch(lambda: reader.done("key"))
            assert reader.fork() == 0
        reader.result("key")
    assert reader.holds("key", SMALL, 0)
    assert same(reader.read(source.address, "key"), pattern(SMALL))


def test_exit_with_reads_in_flight_is_clean(spawn, cable):
    script = """
        import subprocess, sys, time, towline
        address, near, far, size = sys.argv[1:]
        node, out = towline.Node(transport="rdma", device_name=near, pool=0), bytearray(int(size))
        node.register(out)
        node.get(address, "key", out=out)
        subprocess.run(f"tc qdisc add dev {far} root netem loss 100%".split(), check=True)
        op = node.get_async(address, "key", out=out)
        while b"dropped 0," in subprocess.check_output(f"tc -s qdisc show dev {far}".split()):
            time.sleep(0.01)
        print("leaving")
    """
    before, source = resources(cable.near), spawn(**far(cable))
    source.offer("key", SMALL, readers=2)
    assert run_script(script, source.address, cable.near, cable.far, str(SMALL)) == "leaving"
    wait_for_stats(source, leases=0, sessions=0, offers=1)
    assert resources(cable.near) == before


@pytest.mark.parametrize("isolate", [False, True], ids=["direct", "staged"])
def test_peers_that_are_gone_leave_nothing_in_the_device(spawn, make_node, cable, isolate):
    unused = resources(cable.near)
    node = make_node(**near(cable), isolate=isolate)
    idle = resources(cable.near)
    for ending in ("kill", "close"):
        peer = spawn(**far(cable))
        exchange(peer, node, MIB)
        node.put("key", pattern(MIB), copy=False)
        assert same(peer.read(node.address, "key"), pattern(MIB))
        assert resources(cable.near)["qp"] > idle["qp"]
        if ending == "kill":
            peer.kill()
        else:
            peer.close(timeout=5)
        wait_until(lambda: resources(cable.near) == idle)
        wait_until(lambda: resources(cable.far) == unused)
    node.close()
    wait_until(lambda: resources(cable.near) == unused)


def test_unregistering_returns_the_key(make_node, cable):
    node = make_node(**near(cable))
    idle = resources(cable.near)
    out = destination(node, MIB)
    assert resources(cable.near)["mr"] > idle["mr"]
    node.unregister(out)
    wait_until(lambda: resources(cable.near) == idle)
