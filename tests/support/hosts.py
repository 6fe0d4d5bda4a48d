"""Hosts as network namespaces, joined by networks of their own. Nothing here touches the machine's network.

A namespace has no name, and lives only as long as a process that ends with its pipe. So even a test that is
killed leaves none behind.
"""

import contextlib
import ctypes
import functools
import os
import signal
import subprocess

from processes import Agent, Remote
from support import PATIENCE

_IS_ROOT = os.geteuid() == 0
# Debian leaves `ip`, `tc` and `nft` off an ordinary user's path.
_ENVIRONMENT = {**os.environ, "PATH": f"{os.environ['PATH']}:/usr/sbin:/sbin"}
_NEW_MOUNTS, _NEW_IPC, _NEW_PIDS = 0x20000, 0x8000000, 0x20000000
_SIGNAL_AT_PARENTS_DEATH = 1


def shell(script, prefix=()):
    done = subprocess.run(
        [*prefix, "sh", "-ec", script], capture_output=True, text=True, timeout=PATIENCE, env=_ENVIRONMENT
    )
    assert done.returncode == 0, f"{script}: {done.stderr}"
    return done.stdout


def _libc(name, *arguments):
    if getattr(ctypes.CDLL(None, use_errno=True), name)(*arguments) != 0:
        raise OSError(ctypes.get_errno(), f"{name}: {os.strerror(ctypes.get_errno())}")


def _start_on(holder, kind, pod, setup, options):
    for namespace in ["net"] if _IS_ROOT else ["user", "net"]:
        with open(f"/proc/{holder}/ns/{namespace}") as file:
            _libc("setns", file.fileno(), 0)
    if pod or setup:
        _libc("unshare", _NEW_MOUNTS)
        shell("mount --make-rprivate /")
    if pod:
        _libc("unshare", _NEW_IPC | _NEW_PIDS)
        if os.fork():
            os.wait()
            os._exit(0)
        _libc("prctl", _SIGNAL_AT_PARENTS_DEATH, signal.SIGKILL)
        shell("mount -t proc proc /proc")
    if setup:
        shell(setup)
    return kind(options)


class Host:
    def __init__(self, cleanup, unshare):
        self._cleanup = cleanup
        holder = self._keep([*unshare, "sh", "-ec", "ip link set lo up; echo; read end"], subprocess.PIPE)
        assert holder.stdout.readline(), "cannot make a network namespace: that takes root or user namespaces"
        self.pid = holder.pid
        as_its_root = [] if _IS_ROOT else ["--user", "--preserve-credentials"]
        self.inside = ["nsenter", f"--target={self.pid}", *as_its_root, "--net"]
        self._remotes = []
        cleanup.callback(lambda: [remote.kill() for remote in self._remotes])

    def run(self, script):
        return shell(script, self.inside)

    def start(self, *command):
        """Runs a program that ends with its input."""
        return self._keep([*self.inside, *command], subprocess.DEVNULL)

    def spawn(self, kind=Agent, *, pod=False, setup="", **options):
        """A `Remote` on this host. `setup` is a script that runs first, in that process's own mounts.

        A `pod` also has PID and IPC namespaces of its own, and cannot be frozen.
        """
        remote = Remote(functools.partial(_start_on, self.pid, kind, pod, setup), **options)
        self._remotes.append(remote)
        return remote

    def reap(self, remote):
        self._remotes.remove(remote)
        remote.kill()

    def _keep(self, command, stdout):
        process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=stdout, env=_ENVIRONMENT)
        self._cleanup.enter_context(process)
        self._cleanup.callback(process.kill)
        return process


class Site(contextlib.ExitStack):
    """All the hosts of one test. Its networks are bridges on the host `switch`."""

    def __init__(self):
        super().__init__()
        self.switch = Host(self, ["unshare", "--net", *([] if _IS_ROOT else ["--map-root-user"])])
        self._networks = set()

    def host(self, **addresses):
        """With an interface on each network that is named, such as `lan="10.0.0.2/24"`."""
        host = Host(self, [*self.switch.inside, "unshare", "--net"])
        for network, address in addresses.items():
            self.plug(host, network, address)
        return host

    def plug(self, host, network, address):
        self.add_network(network)
        port = self.port(host, network)
        self.switch.run(
            f"ip link add name {port} type veth peer name {network} netns {host.pid}\n"
            f"ip link set dev {port} master {network} up"
        )
        at_once = "nodad" if ":" in address else ""
        host.run(f"ip address add {address} dev {network} {at_once}; ip link set dev {network} up")

    def add_network(self, network):
        if network not in self._networks:
            self._networks.add(network)
            self.switch.run(f"ip link add name {network} up type bridge mcast_snooping 0")

    @staticmethod
    def port(host, network):
        """The switch's end of a host's link."""
        return f"{network}{host.pid}"
