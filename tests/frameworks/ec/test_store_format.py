"""Entries that vLLM wrote to Mooncake Store are hits for Towline, and the other way round."""

import json
import os
import pathlib
import socket
import subprocess
import sys

import pytest

from harness import HOST, PATIENCE, fresh_port, wait_for

# scripts/test frameworks installs it there, as no other test may find a real Mooncake.
MOONCAKE = pathlib.Path(sys.prefix).with_name("mooncake")


def listens(master, port):
    assert master.poll() is None, "the master has ended"
    with socket.socket() as probe:
        return probe.connect_ex((HOST, port)) == 0


@pytest.mark.slow
def test_vllm_and_towline_read_each_others_entries(request, tmp_path):
    port = fresh_port()
    settings = {
        "metadata_server": "P2PHANDSHAKE",
        "master_server_address": f"{HOST}:{port}",
        "protocol": "tcp",
        "global_segment_size": "32MB",
        "local_buffer_size": "16MB",
    }
    (tmp_path / "mooncake.json").write_text(json.dumps(settings))
    environment = {
        **{name: value for name, value in os.environ.items() if name != "TOWLINE_REPLACE"},
        "PYTHONPATH": f"{MOONCAKE}:{pathlib.Path(__file__).parents[1]}",
        "MOONCAKE_CONFIG_PATH": str(tmp_path / "mooncake.json"),
    }
    options = f"--rpc_address={HOST}", f"--rpc_port={port}", f"--metrics_port={port + 1}"
    master = subprocess.Popen([sys.executable, "-m", "mooncake.cli", *options], env=environment)
    request.addfinalizer(master.wait)
    request.addfinalizer(master.kill)
    wait_for(lambda: listens(master, port), "the master")

    done = subprocess.run(
        [sys.executable, "-m", "ec.store_exchange", f"mooncake://{HOST}:{port}?global_segment_size=0"],
        env=environment,
        capture_output=True,
        text=True,
        timeout=PATIENCE,
    )
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout.splitlines()[-1]) == [[[True], [True]]] * 3, done.stderr
