"""`towline store`."""

import signal
import subprocess
import sys

import pytest

from store.entries import embedding, holds, put
from store.servers import CAPACITY, HOST
from support import MIB, PATIENCE

COMMAND = [sys.executable, "-m", "towline", "store"]


@pytest.fixture
def kind():
    return "towline"


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGINT])
def test_it_prints_its_url_and_ends_cleanly(open_store, request, ending):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    process = subprocess.Popen([*COMMAND, "--listen", f"{HOST}:0", "--pool", "1MiB"], **pipes)
    request.addfinalizer(process.kill)
    assert put(open_store(process.stdout.readline()), "a", embedding())
    process.send_signal(ending)
    assert (*process.communicate(timeout=PATIENCE), process.returncode) == ("", "", 0)


def test_it_says_why_it_cannot_start(server):
    for options, status, message in (
        (f"--listen {HOST}:{server.port} --pool 1MiB", 1, "in use"),
        (f"--listen {HOST}:0 --pool much", 2, "not a size"),
        (f"--listen {HOST}:0 --pool 0", 2, "pool"),
    ):
        done = subprocess.run([*COMMAND, *options.split()], capture_output=True, text=True, timeout=PATIENCE)
        assert (done.returncode, done.stdout) == (status, "")
        assert message in done.stderr


def test_it_evicts_the_least_recently_used(store):
    tensor = embedding(shape=(512, 1024))
    for number in range(2 * CAPACITY // MIB):
        assert put(store, str(number), tensor)
        assert holds(store, "0", tensor)
    assert not holds(store, "1", tensor)
