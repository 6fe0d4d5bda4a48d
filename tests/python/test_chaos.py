"""The short form of scripts/chaos."""

import os
import pathlib
import subprocess
import sys

import pytest

HERE = pathlib.Path(__file__).parent


@pytest.mark.slow
def test_the_promise_holds_through_half_a_minute_of_chaos():
    search = os.pathsep.join([str(HERE), *filter(None, [os.environ.get("PYTHONPATH")])])
    command = [sys.executable, HERE.parent / "chaos", "--minutes", "0.5"]
    assert subprocess.run(command, env={**os.environ, "PYTHONPATH": search}).returncode == 0
