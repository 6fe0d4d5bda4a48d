"""The processes that commands start, and the private nodes that they and their parents use."""

import secrets
import subprocess
import sys
from typing import Any

# The `peer_timeout` of a node that must not give up on a dial: a probe of RDMA takes seconds to fail.
DIAL_SECONDS = 15


def start(module: str, function: str, *arguments: str, **options: Any) -> subprocess.Popen[bytes]:
    """Calls the function with the arguments in a new Python. The options are those of `Popen`."""
    # With this process's import path, so that a file in the current directory cannot stand in for a module.
    end = len(arguments) + 1
    call = f"from {module} import {function}; {function}(*sys.argv[1:{end}])"
    program = f"import sys; sys.path[:] = sys.argv[{end}:]; {call}"
    # By its number, so that the child gets the stand-in for a closed one too.
    options.setdefault("stderr", 2)
    # In a session of its own, so that Ctrl-C reaches only this process, which ends the other.
    return subprocess.Popen(
        [sys.executable, "-c", program, *arguments, *sys.path], start_new_session=True, **options
    )


def reap(process: subprocess.Popen[bytes], patience: float) -> int:
    try:
        return process.wait(patience)
    except subprocess.TimeoutExpired:
        process.kill()
        return process.wait()


def on_loopback() -> dict[str, Any]:
    """Keeps a command's node from taking the place of the one that the variables are meant for."""
    return {"listen": "127.0.0.1:0", "advertise": "", "ranks": [], "ranks_later": False, "store": False}


def private() -> dict[str, Any]:
    """The same for nodes that talk only to each other. Their token keeps all others out."""
    return {**on_loopback(), "token": secrets.token_hex(16)}
