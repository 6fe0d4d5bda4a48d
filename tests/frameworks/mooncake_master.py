"""The master of a real Mooncake Store."""

import contextlib
import pathlib
import socket
import subprocess
import sys

from harness import HOST, fresh_port, wait_for

# scripts/test installs it there, as no other test or server may find a real Mooncake.
MOONCAKE = pathlib.Path(sys.prefix).with_name("mooncake")


@contextlib.contextmanager
def running_master():
    """Gives its address, once it listens."""
    port = fresh_port()
    options = f"--rpc_address={HOST}", f"--rpc_port={port}", f"--metrics_port={port + 1}"

    def listens():
        assert master.poll() is None, "the master has ended"
        with socket.socket() as probe:
            return probe.connect_ex((HOST, port)) == 0

    with subprocess.Popen([sys.executable, "-m", "mooncake.cli", *options], cwd=MOONCAKE) as master:
        try:
            wait_for(listens, "the master")
            yield f"{HOST}:{port}"
        finally:
            master.kill()
