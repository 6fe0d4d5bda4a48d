"""Keeps the run inside a network namespace with only loopback, as the peers listen on every interface."""

import ctypes
import os
import subprocess
import sys

from benchmarks.harness.errors import BenchmarkError

HOST = "127.0.0.1"
_CLONE_NEWNET = 0x40000000
_INSIDE = "BENCHMARK_IS_ISOLATED"

# Towline picks Reno for itself on loopback, so the namespace gives it to the peers too. Where /proc/sys is
# read-only they keep the default, which the report names. Debian leaves `ip` off an ordinary user's path.
_SET_UP = """
{ echo reno >/proc/sys/net/ipv4/tcp_congestion_control; } 2>/dev/null
PATH="$PATH:/usr/sbin:/sbin" ip link set lo up && exec "$@"
"""


def isolate() -> None:
    """Starts this program again in a new namespace, and returns only there."""
    if os.environ.pop(_INSIDE, None):
        return
    unshare = ["unshare", "--net", *(["--map-root-user"] if os.geteuid() else [])]
    inside = [*unshare, "sh", "-c", _SET_UP, "sh"]
    # A trial, because nothing is left to explain a failure once this process is replaced.
    try:
        subprocess.run([*inside, "true"], check=True, capture_output=True, text=True, timeout=30)
    except (OSError, subprocess.SubprocessError) as error:
        cause = str(getattr(error, "stderr", None) or error).strip()
        raise BenchmarkError(
            f"cannot create a network namespace ({cause}). The peers listen on every interface, so they do "
            "not run outside one. It takes util-linux and iproute2, and root or user namespaces."
        ) from error
    os.execvpe(inside[0], [*inside, sys.executable, *sys.orig_argv[1:]], {**os.environ, _INSIDE: "1"})


def enter_own(neighbour: int = 0) -> None:
    """Moves this process to a new namespace, which ends with it, or to that of the process `neighbour`."""
    libc = ctypes.CDLL(None, use_errno=True)
    if neighbour:
        with open(f"/proc/{neighbour}/ns/net") as theirs:
            has_failed = libc.setns(theirs.fileno(), _CLONE_NEWNET)
    else:
        has_failed = libc.unshare(_CLONE_NEWNET)
    if has_failed:
        raise BenchmarkError(f"cannot enter a network namespace: {os.strerror(ctypes.get_errno())}")
    configure("ip link set dev lo up")


def configure(command: str) -> None:
    # Debian leaves `ip` and `tc` off an ordinary user's path.
    variables = {**os.environ, "PATH": f"{os.environ.get('PATH', '')}:/usr/sbin:/sbin"}
    done = subprocess.run(command.split(), env=variables, capture_output=True, text=True, check=False)
    if done.returncode:
        raise BenchmarkError(f"{command}: {done.stderr.strip()}")
