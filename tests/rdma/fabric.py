"""Networks inside the guest, whose packets a test can hold or lose.

Traffic within one Soft-RoCE device never reaches its network interface. So a fault needs two devices.
"""

import contextlib
import ctypes
import json
import pathlib
import subprocess
import time

import numpy as np

import towline
from flight import CANARY, SMALL, Missed
from processes import Agent
from support import KIB, PATIENCE, pattern, same, wait_until

# A READ that goes unanswered for somewhat longer than this runs out of retries.
RETRIES_LAST = 1.5


def run(tool, *commands):
    lines = "".join(f"{command}\n" for command in commands)
    subprocess.run([tool, "-b", "-"], input=lines, text=True, check=True)


def query(tool, command):
    return json.loads(subprocess.check_output([tool, "-j", *command.split()]))


def resources(device):
    """What the kernel keeps for the device's users."""
    (counts,) = query("rdma", f"resource show {device}")
    return {kind: counts[kind] for kind in ("ctx", "pd", "cq", "qp", "mr")}


class Cable:
    """Two devices on a network of their own. `near` is for the reader, and `far` for the source."""

    def __init__(self, number):
        self.near, self.far = f"near{number}", f"far{number}"
        self._far_address = f"10.78.{number}.2/24 dev {self.far}"
        self._held_since = 0
        run(
            "ip",
            f"link add {self.near} mtu 9000 up type veth peer name {self.far} mtu 9000",
            f"link set {self.far} up",
            f"address add 10.78.{number}.1/24 dev {self.near}",
            f"address add {self._far_address}",
        )
        for end in (self.near, self.far):
            pathlib.Path(f"/proc/sys/net/ipv4/conf/{end}/accept_local").write_text("1")
        run("rdma", *(f"link add {end} type rxe netdev {end}" for end in (self.near, self.far)))
        self._wait_for_ports("ACTIVE")

    def remove(self):
        run("rdma", f"link delete {self.near}", f"link delete {self.far}")
        run("ip", f"link delete {self.near}")

    def carried(self):
        """The bytes that have reached the near end."""
        return int(pathlib.Path(f"/sys/class/net/{self.near}/statistics/rx_bytes").read_text())

    def hold(self):
        """Keeps the answers to READs on the wire."""
        # Without netem in front, a held packet would still belong to its queue pair and delay its end.
        run(
            "tc",
            f"qdisc add dev {self.far} root handle 1: netem delay 1us limit 1000000",
            f"qdisc add dev {self.far} parent 1:1 handle 2: plug limit 1000000000",
        )
        self._held_since = time.monotonic()

    def held(self):
        return max((queue["backlog"] for queue in self._queues()), default=0)

    def catch(self, done):
        """Returns once payload is held, so that READs are in flight."""
        wait_until(lambda: self.held() > 128 * KIB or done())
        if done():
            raise Missed

    def release(self):
        """Returns once all that was held has been delivered."""
        before, held = self.carried(), self.held()
        run("tc", f"qdisc change dev {self.far} parent 1:1 handle 2: plug release_indefinite")
        wait_until(lambda: self.carried() - before >= held and not self.held())
        self.clear()
        # The device handles what it received in a kernel thread.
        time.sleep(0.2)

    def clear(self):
        run("tc", f"qdisc delete dev {self.far} root")

    @contextlib.contextmanager
    def holding(self):
        self.hold()
        try:
            with self.unless_held_too_long(AssertionError):
                yield
        finally:
            self.release()

    @contextlib.contextmanager
    def unless_held_too_long(self, *symptoms):
        """On a busy machine the retries can run out first, and then the run shows nothing."""
        try:
            yield
        except (towline.Unavailable, *symptoms):
            if time.monotonic() - self._held_since > RETRIES_LAST:
                raise Missed from None
            raise

    @contextlib.contextmanager
    def broken(self, fault="silence"):
        """Loses what is held, and all that follows."""
        tool, breaks, mends = {
            "silence": ("tc", f"qdisc replace dev {self.far} root handle 3: netem loss 100%", None),
            "down": ("ip", f"link set {self.far} down", f"link set {self.far} up"),
            "address": ("ip", f"address delete {self._far_address}", f"address add {self._far_address}"),
        }[fault]
        run(tool, breaks)
        if mends and any(queue["kind"] == "netem" for queue in self._queues()):
            self.clear()
        if fault == "down":
            self._wait_for_ports("DOWN")
        try:
            yield
        finally:
            run(tool, mends) if mends else self.clear()
            self._wait_for_ports("ACTIVE")

    def _queues(self):
        return query("tc", f"-s qdisc show dev {self.far}")

    def _wait_for_ports(self, state):
        ports = [pathlib.Path(f"/sys/class/infiniband/{end}/ports/1") for end in (self.near, self.far)]
        wait_until(lambda: all(state in (port / "state").read_text() for port in ports))
        if state == "ACTIVE":
            wait_until(lambda: all(has_an_address(port) for port in ports))


def has_an_address(port):
    return any(":ffff:" in (port / f"gids/{index}").read_text() for index in range(8))


def near(*cables):
    return {"device_name": ",".join(cable.near for cable in cables)}


def far(*cables):
    return {"device_name": ",".join(cable.far for cable in cables)}


class InPod(Agent):
    def __init__(self, options):
        with open("/run/netns/pod") as namespace:
            assert ctypes.CDLL(None).setns(namespace.fileno(), 0) == 0
        super().__init__(options)


def make_pod():
    run(
        "ip",
        "netns add pod",
        "link add gate up type veth peer name inside netns pod",
        "address add 10.79.0.1/24 dev gate",
        "netns exec pod ip address add 10.79.0.2/24 dev inside",
        "netns exec pod ip link set inside up",
        "netns exec pod ip link set lo up",
    )
    return {"kind": InPod, "listen": "10.79.0.2:0"}


def destination(node, size, registered=True):
    out = np.zeros(size, np.uint8)
    if registered:
        node.register(out)
    return out


def exchange(source, reader, size=SMALL):
    """A whole read from a spawned source, which also connects the queue pairs."""
    source.offer("exchange", size, seed=9, copy=False)
    assert same(reader.get(source.address, "exchange", timeout=PATIENCE), pattern(size, 9))


def is_untouched(array):
    return array.min() == array.max() == CANARY


def reason(node):
    (peer,) = node.stats()["peers"].values()
    return peer["reason"]
