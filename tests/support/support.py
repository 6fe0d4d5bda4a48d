import ctypes
import os
import pathlib
import re
import socket
import subprocess
import sys
import textwrap
import time

import numpy as np

KIB = 1 << 10
MIB = 1 << 20
# Under scripts/sanitize --all.
SANITIZED = "TSAN_OPTIONS" in os.environ
# Bounds a wait that only a broken build exhausts.
PATIENCE = 180 if SANITIZED else 60
# In scripts/rdma-guest, where all is tens of times slower.
EMULATED = "RDMA_GUEST" in os.environ
# By default, large reads of caller memory on one host take the ring.
ALWAYS_ATTACH = {"attach_limit": "1TiB"}
# A key that would steer a terminal, forge a line of a log, or be taken for markup or a format.
HOSTILE = 'a\x1b[2J\x9b\n\u2028[red]%s"\\é'
HOSTILE_SHOWN = r'a\x1b[2J\xc2\x9b\x0a\xe2\x80\xa8[red]%s"\é'


def pattern(size, seed=0):
    """Bytes that are never zero, and differ by position and by seed."""
    words = np.arange(seed << 32, (seed << 32) + (size + 7) // 8, dtype=np.uint64)
    words *= np.uint64(0x9E3779B97F4A7C15)
    words |= np.uint64(0x0101010101010101)
    return words.view(np.uint8)[:size]


def same(received, expected):
    array = received.numpy() if hasattr(received, "numpy") else received
    return array.dtype == expected.dtype and np.array_equal(array, expected)


def fallbacks(node):
    """The bytes of each slow path that has any."""
    return {cause: one["bytes"] for cause, one in node.stats()["fallbacks"].items() if one["bytes"]}


def received(node):
    return sum(node.stats()["bytes_received"].values())


def wait_until(condition, pause=0.005):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(pause)


def wait_for_stats(node, **expected):
    wait_until(lambda: expected.items() <= node.stats().items())


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def pool_mappings():
    return [
        line for line in pathlib.Path("/proc/self/maps").read_text().splitlines() if "towline-pool" in line
    ]


def with_helpers(code):
    """A script that can import the modules of this folder and of tests/python."""
    here = os.path.dirname(__file__)
    return f"import sys; sys.path += {[here, f'{here}/../python']}\n{textwrap.dedent(code)}"


def memfd(name):
    """`os.memfd_create`, which conda-forge's Pythons lack."""
    descriptor = ctypes.CDLL(None, use_errno=True).memfd_create(name.encode(), 1)  # MFD_CLOEXEC
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), "memfd_create")
    return descriptor


def run_script(code, *arguments, prefix=(), status=0, is_tidy=False):
    """Runs Python in a fresh process, which must exit with `status` and silently. Returns what it printed.

    Unless it `is_tidy`, it may leave offers unread and deliveries untaken, of which its nodes warn.
    """
    command = [
        *prefix,
        sys.executable,
        "-W",
        "ignore::DeprecationWarning",
        "-c",
        textwrap.dedent(code),
        *arguments,
    ]
    done = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE)
    complaints = done.stderr if is_tidy else re.sub(r"(?m)^.*The node is closing with .*\n", "", done.stderr)
    assert (done.returncode, complaints) == (status, ""), f"status {done.returncode}: {done.stderr}"
    return done.stdout.strip()


def in_namespace(setup="true"):
    """A prefix that runs a command in a new network namespace, with only loopback and what `setup` adds."""
    as_root = [] if os.geteuid() == 0 else ["--map-root-user"]
    return ["unshare", "--net", *as_root, "sh", "-c", f'ip link set lo up && {setup} && exec "$@"', "sh"]
