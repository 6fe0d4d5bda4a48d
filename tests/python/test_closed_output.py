"""The commands, once what they write to has gone."""

import contextlib
import fcntl
import os
import pty
import select
import signal
import subprocess
import termios

import numpy as np
import pytest

import towline
from commands import COMMAND, PATIENCE, environment
from store.servers import HOST, free_port
from support import wait_until
from towline.cli.inspection import Obstacle, inspect

QUICK_BENCH = "bench", "--size", "4KiB", "--time", "0.05"


@pytest.fixture
def start(request):
    """Starts a command behind a shell's redirections. Standard error ends once all its children have too."""

    def start(*arguments, redirect="", stdout=subprocess.DEVNULL, **options):
        process = subprocess.Popen(
            ["sh", "-c", f'exec "$@" {redirect}', "sh", *COMMAND, *map(str, arguments)],
            env=environment(TERM="xterm"),
            text=True,
            **{"stdout": stdout, "stderr": subprocess.PIPE, **options},
        )
        request.addfinalizer(process.communicate)
        request.addfinalizer(process.kill)
        return process

    return start


@pytest.fixture
def broken_pipe():
    reading, writing = os.pipe()
    os.close(reading)
    yield writing
    os.close(writing)


@pytest.fixture
def terminal():
    """The options that start a command on a terminal of its own, and a function that hangs it up."""
    ours, theirs = (os.fdopen(end, "r+b", buffering=0) for end in pty.openpty())

    def hang_up(after):
        shown = b""
        while after not in shown:
            assert select.select([ours], [], [], PATIENCE)[0], shown
            shown += ours.read(65536)
        ours.close()

    def options(*, sends_sighup):
        def control():
            signal.signal(signal.SIGHUP, signal.SIG_DFL)
            if sends_sighup:
                fcntl.ioctl(1, termios.TIOCSCTTY, 0)

        return {"stdout": theirs, "start_new_session": True, "preexec_fn": control}

    with ours, theirs:
        yield options, hang_up


@pytest.fixture
def sample(tmp_path):
    np.save(tmp_path / "sample.npy", np.arange(1000))
    return tmp_path / "sample.npy"


@pytest.fixture(params=["--help", "top", "top --json", "doctor", "doctor --json", "demo", "bench"])
def printing(request, source, sample):
    """The arguments of a command that prints. `top` would go on for ever."""
    name, *options = request.param.split()
    rest = {"top": (source.address, "--count", 0, "--interval", 0.05), "demo": (sample,)}
    return *(QUICK_BENCH if name == "bench" else [name]), *rest.get(name, ()), *options


def ending(process):
    errors = process.communicate(timeout=PATIENCE)[1]
    return process.returncode, errors


def test_a_pipe_without_a_reader_ends_a_command_quietly(start, printing, broken_pipe):
    assert ending(start(*printing, stdout=broken_pipe)) == (141, "")


@pytest.mark.parametrize(
    ("redirect", "cause"), [(">/dev/full", "No space left on device"), (">&-", "Bad file descriptor")]
)
@pytest.mark.parametrize("printing", ["--help", "top", "doctor --json", "demo"], indirect=True)
def test_output_that_cannot_be_written_is_an_error(start, printing, redirect, cause):
    assert ending(start(*printing, redirect=redirect)) == (1, f"towline: cannot write the output: {cause}\n")


@pytest.mark.parametrize("redirect", ["2>&-", "2>/dev/full", ""])
@pytest.mark.parametrize("arguments", [("demo", "/no/such/file"), ("--wrong",), ("run", "/no/such/file")])
def test_an_error_that_cannot_be_written_keeps_its_status(start, broken_pipe, arguments, redirect):
    process = start(*arguments, redirect=redirect, stdout=subprocess.PIPE, stderr=broken_pipe)
    assert process.communicate(timeout=PATIENCE)[0] == ""
    assert process.returncode == (127 if arguments[0] == "run" else 2)


@pytest.mark.parametrize("printing", ["demo", "bench"], indirect=True)
def test_a_command_needs_only_its_output(start, printing):
    process = start(*printing, "--json", redirect="<&- 2>&-", stdout=subprocess.PIPE)
    assert process.communicate(timeout=PATIENCE)[0].startswith("{")
    assert process.returncode == 0


def test_run_hands_on_what_is_closed(start):
    is_open = "test -e /proc/$$/fd/0 || test -e /proc/$$/fd/1 || test -e /proc/$$/fd/2"
    assert ending(start("run", "sh", "-c", is_open, redirect="<&- >&- 2>&-")) == (1, "")


@pytest.mark.parametrize("sends_sighup", [True, False])
@pytest.mark.parametrize("name", ["top", "demo"])
def test_a_terminal_that_hangs_up_ends_a_command(start, terminal, source, sample, name, sends_sighup):
    options, hang_up = terminal
    rest = (source.address, "--interval", 0.05) if name == "top" else (sample, "--rounds", 10**9)
    process = start(name, *rest, **options(sends_sighup=sends_sighup))
    hang_up(after=b"Pool" if name == "top" else b"0%")
    assert ending(process) == (129, "")


@pytest.fixture(params=[("store", "--pool", "1MiB"), ("bench", "--serve")], ids=["store", "bench"])
def serve(request, start):
    address = f"{HOST}:{free_port()}"
    return lambda **options: (start(*request.param, "--listen", address, **options), address)


def keeps_serving(server, address):
    """Also after a caller that it logs."""

    def answers():
        assert server.poll() is None
        with contextlib.suppress(Obstacle):
            return inspect(address, PATIENCE)

    wait_until(answers, 0.05)
    with towline.Node(pool=0, token="wrong") as stranger, pytest.raises(towline.Refused):
        stranger.get(address, "key")
    assert answers()
    server.terminate()
    return server.wait(PATIENCE) == 0


@pytest.mark.parametrize("redirect", ["", ">/dev/full 2>&1", "<&- >&- 2>&-"])
def test_a_server_needs_no_output(serve, broken_pipe, redirect):
    assert keeps_serving(*serve(redirect=redirect, stdout=broken_pipe, stderr=broken_pipe))


def test_a_server_outlives_its_terminal(serve, terminal):
    options, hang_up = terminal
    server, address = serve(redirect="2>&1", **options(sends_sighup=True))
    hang_up(after=address.encode())
    assert keeps_serving(server, address)
