"""The short form of scripts/stress chaos."""

import os
import pathlib
import subprocess
import sys

import pytest

TESTS = pathlib.Path(__file__).parents[1]


@pytest.mark.slow
@pytest.mark.parametrize("options", [[], ["--plain"]], ids=["tls", "plain"])
def test_the_promise_holds_through_half_a_minute_of_chaos(options):
    search = os.pathsep.join([str(TESTS / "support"), *filter(None, [os.environ.get("PYTHONPATH")])])
    command = [sys.executable, TESTS / "chaos", "--minutes", "0.5", *options]
    assert subprocess.run(command, env={**os.environ, "PYTHONPATH": search}).returncode == 0
