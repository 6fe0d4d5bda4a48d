"""What passes in this environment passes on Towline, and cannot have run on Mooncake or NIXL."""

import importlib.metadata
import os
import subprocess
import sys


def test_neither_engine_is_installed():
    names = [distribution.name.lower() for distribution in importlib.metadata.distributions()]
    assert "vllm" in names
    assert [name for name in names if "mooncake" in name or "nixl" in name] == []


def test_the_engine_is_towlines():
    from mooncake.engine import TransferEngine

    from towline.compat import mooncake

    assert TransferEngine is mooncake.TransferEngine


def test_without_towline_run_there_is_no_engine():
    plain = {
        name: value for name, value in os.environ.items() if name not in {"TOWLINE_REPLACE", "PYTHONPATH"}
    }
    done = subprocess.run(
        [sys.executable, "-c", "import mooncake"], env=plain, capture_output=True, text=True
    )
    assert "No module named 'mooncake'" in done.stderr
