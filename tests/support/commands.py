"""Runs the `towline` command as a user does."""

import contextlib
import json
import os
import pty
import select
import subprocess
import sys
import textwrap
import time

from support import in_namespace

COMMAND = [sys.executable, "-m", "towline"]
PATIENCE = 120
HTTP_SERVERS = {
    "http.server": """
        import http.server
        server = http.server.HTTPServer(("127.0.0.1", 0), http.server.BaseHTTPRequestHandler)
        print(server.server_port, flush=True)
        server.serve_forever()
    """,
    "metrics": """
        import signal, towline.metrics
        print(towline.metrics.serve("127.0.0.1:0").rpartition(":")[2], flush=True)
        signal.pause()
    """,
    "uvicorn": """
        import socket, uvicorn
        async def application(scope, receive, send):
            await send({"type": "http.response.start", "status": 404})
            await send({"type": "http.response.body"})
        listener = socket.create_server(("127.0.0.1", 0))
        server = uvicorn.Server(uvicorn.Config(application, lifespan="off", access_log=False))
        print(listener.getsockname()[1], flush=True)
        server.run([listener])
    """,
}


def environment(**variables):
    ignored = ("TOWLINE_", "FORCE_COLOR", "TTY_")
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(ignored)}
    return {**inherited, "COLUMNS": "100", **variables}


def command(*arguments, prefix=(), **variables):
    return subprocess.run(
        [*prefix, *COMMAND, *map(str, arguments)],
        env=environment(**variables),
        capture_output=True,
        text=True,
        timeout=PATIENCE,
    )


def run_isolated(*arguments):
    """The last line that Python prints, as JSON, and all of its log. It sees only loopback."""
    done = subprocess.run(
        [*in_namespace(), sys.executable, *arguments], capture_output=True, text=True, timeout=2 * PATIENCE
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1]), done.stderr


@contextlib.contextmanager
def http_server(kind):
    """Yields the address of a real one. They differ in what they make of bytes that are no request."""
    with subprocess.Popen(
        [sys.executable, "-c", textwrap.dedent(HTTP_SERVERS[kind])],
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        text=True,
    ) as server:
        try:
            yield f"127.0.0.1:{int(server.stdout.readline())}"
        finally:
            server.kill()


def assert_one_line_error(result, status, *words):
    assert result.returncode == status
    assert result.stderr.count("\n") == 1
    for word in words:
        assert word in result.stderr


def on_startup(folder, source):
    """The variables that make every Python process of the demo run `source` first."""
    (folder / "sitecustomize.py").write_text(textwrap.dedent(source))
    return {"PYTHONPATH": os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))}


@contextlib.contextmanager
def running(*arguments, prefix=(), stdout=subprocess.PIPE, **variables):
    line = [*prefix, *COMMAND, *map(str, arguments)]
    with subprocess.Popen(
        line, env=environment(**variables), stdout=stdout, stderr=subprocess.PIPE, text=True
    ) as process:
        try:
            yield process
        finally:
            process.kill()


@contextlib.contextmanager
def in_a_terminal(*arguments, kind="xterm"):
    """Yields the process, and a function that reads the screen until it has shown some bytes."""
    ours, theirs = pty.openpty()

    def read_until(wanted):
        shown, deadline = b"", time.monotonic() + PATIENCE
        while wanted not in shown:
            assert time.monotonic() < deadline, shown[-2000:]
            assert select.select([ours], [], [], PATIENCE)[0], shown
            shown += os.read(ours, 65536)
        return shown

    try:
        with running(*arguments, stdout=theirs, TERM=kind, LINES="40") as process:
            yield process, read_until
    finally:
        os.close(ours)
        os.close(theirs)
