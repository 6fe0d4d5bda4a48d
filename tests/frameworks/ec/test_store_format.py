"""Entries that vLLM wrote to Mooncake Store are hits for Towline, and the other way round."""

import json
import os
import pathlib
import subprocess
import sys

import pytest

from harness import PATIENCE
from mooncake_master import MOONCAKE, running_master


@pytest.fixture
def master():
    with running_master() as address:
        yield address


@pytest.mark.slow
def test_vllm_and_towline_read_each_others_entries(master, tmp_path):
    settings = {
        "metadata_server": "P2PHANDSHAKE",
        "master_server_address": master,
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
    done = subprocess.run(
        [sys.executable, "-m", "ec.store_exchange", f"mooncake://{master}?global_segment_size=0"],
        env=environment,
        capture_output=True,
        text=True,
        timeout=PATIENCE,
    )
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout.splitlines()[-1]) == [[[True], [True]]] * 3, done.stderr
