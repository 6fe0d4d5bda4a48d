"""Keeps the run inside a network namespace with only loopback, as the peers listen on every interface."""

import os
import subprocess
import sys
from collections.abc import Sequence
from typing import NoReturn

from benchmarks.harness.errors import BenchmarkError

HOST = "127.0.0.1"

# Towline picks Reno for itself on loopback, so the namespace gives it to the peers too. Where /proc/sys is
# read-only they keep the default, which the report names. Debian leaves `ip` off an ordinary user's path.
_SET_UP = """
{ echo reno >/proc/sys/net/ipv4/tcp_congestion_control; } 2>/dev/null
PATH="$PATH:/usr/sbin:/sbin" ip link set lo up && exec "$@"
"""


def reexecute(arguments: Sequence[str]) -> NoReturn:
    """Replaces this process with Python, given `arguments`, in a new namespace."""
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
    os.execvp(inside[0], [*inside, sys.executable, *arguments])
