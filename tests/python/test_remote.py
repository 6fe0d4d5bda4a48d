"""The harness that holds an object in another process."""

import os
import pathlib
import subprocess
import sys

import pytest

from remote import CallFailed, Interpreter, ProcessEnded, Remote, RemoteError
from support import wait_until, with_helpers


@pytest.fixture(params=["forkserver", Interpreter()], ids=["forked", "afresh"])
def start(request):
    return request.param


def is_running(pid):
    try:
        return "(zombie)" not in pathlib.Path(f"/proc/{pid}/status").read_text()
    except OSError:
        return False


def test_a_call_that_fails_leaves_the_object_at_work(start):
    with Remote("io:StringIO", ["text"], start=start) as remote:
        with pytest.raises(CallFailed, match="Negative seek") as failure:
            remote.seek(-1)
        assert isinstance(failure.value.original(), ValueError)
        assert (remote.read(2), remote.closed(), remote.shut_down()) == ("te", False, 0)


def test_the_first_call_says_why_there_is_no_object(start):
    with Remote("absent:Class", start=start) as remote, pytest.raises(CallFailed, match="named 'absent'"):
        remote.anything()


def test_a_process_that_dies_names_its_status(start):
    with Remote(os._exit, [9], start=start) as remote, pytest.raises(ProcessEnded, match="status 9"):
        remote.ready()


def test_a_call_that_hangs_ends_with_its_process(start):
    with Remote("threading:Event", start=start) as remote:
        remote.ready()
        remote._patience = 0.1
        with pytest.raises(RemoteError, match="wait did not return"):
            remote.wait()
    wait_until(lambda: not is_running(remote.pid))


def test_a_new_interpreter_that_is_stuck_ends_with_its_parent():
    program = """
        from remote import Interpreter, Remote
        remote = Remote("threading:Event", start=Interpreter())
        remote.ready()
        remote.tell("wait")
        print(remote.pid, flush=True)
        remote.answer()
    """
    with subprocess.Popen([sys.executable, "-c", with_helpers(program)], stdout=subprocess.PIPE) as parent:
        pid = int(parent.stdout.readline())
        was_running = is_running(pid)
        parent.kill()
    assert was_running
    wait_until(lambda: not is_running(pid))
