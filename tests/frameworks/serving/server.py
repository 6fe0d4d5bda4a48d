"""HTTP servers in processes of their own, to start, ask, kill and restart."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import urllib.request

import psutil
from prometheus_client.parser import text_string_to_metric_families

from harness import HOST, PATIENCE, fresh_port, wait_for
from loopback import require_loopback_only

# A proxy in the environment would be out of this namespace's reach.
_HTTP = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class Endpoint:
    def __init__(self, port):
        self.port, self.url = port, f"http://{HOST}:{port}"

    def get(self, route):
        with _HTTP.open(self.url + route, timeout=PATIENCE) as answer:
            return answer.read().decode()

    def post(self, route, body):
        headers = {"Content-Type": "application/json"}
        request = urllib.request.Request(self.url + route, json.dumps(body).encode(), headers)
        with _HTTP.open(request, timeout=PATIENCE) as answer:
            return json.load(answer)

    def metric(self, name, **labels):
        """The sum of the samples that have these labels."""
        return sum(
            sample.value
            for family in text_string_to_metric_families(self.get("/metrics"))
            for sample in family.samples
            if sample.name == name and labels.items() <= sample.labels.items()
        )

    def transferred_tokens(self):
        """Equal answers prove nothing without this, as a decoder that receives no cache computes its own."""
        return self.metric("vllm:prompt_tokens_by_source_total", source="external_kv_transfer")


class Server(Endpoint):
    """Runs a command that takes `--host` and `--port`, unless its `port` is known. Its runs share one log."""

    def __init__(self, command, log, environment, port=None):
        super().__init__(port or fresh_port())
        self.log = log
        self._command = command if port else [*command, "--host", HOST, "--port", str(self.port)]
        self._environment = {**os.environ, "PYTHONUNBUFFERED": "1", **environment}
        self._process = None
        log.write_text("")

    def start(self):
        """Returns at once, so that several start together. After `kill`, it restarts on the same port."""
        with self.log.open("a") as log:
            self._process = subprocess.Popen(
                self._command,
                env=self._environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def wait(self, route="/health"):
        """Until `route` succeeds."""
        self._wait_until(lambda: self.get(route) is not None)

    def wait_for_log(self, text):
        """Until `text` is logged and the port is open, for a server that has no route to tell."""
        self._wait_until(lambda: text in self.log.read_text() and not self._connect())

    def kill(self):
        """Kills the server and its workers without warning."""
        if self._process:
            with contextlib.suppress(ProcessLookupError):
                _kill_group(self._process.pid)
            self._process.wait()
            self._process = None

    def freeze(self):
        os.killpg(self._process.pid, signal.SIGSTOP)

    def thaw(self):
        os.killpg(self._process.pid, signal.SIGCONT)

    def listening_ports(self):
        leader = psutil.Process(self._process.pid)
        sockets = (
            one for process in [leader, *leader.children(True)] for one in process.net_connections("tcp")
        )
        return {one.laddr.port for one in sockets if one.status == psutil.CONN_LISTEN}

    def stop(self):
        """Asks the server to end before it kills what is left."""
        if self._process:
            self._process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(30)
        self.kill()

    def _connect(self):
        socket.create_connection((HOST, self.port), PATIENCE).close()

    def _wait_until(self, attempt):
        def ready():
            if (status := self._process.poll()) is not None:
                raise ChildProcessError(f"a server ended with status {status}; see {self.log}")
            with contextlib.suppress(OSError):
                return attempt()

        wait_for(ready, f"a server to start; see {self.log}")


class Fleet(contextlib.ExitStack):
    """Starts servers that log to a folder, and stops them at its end, or on a signal."""

    def __init__(self, logs):
        super().__init__()
        require_loopback_only()
        logs.mkdir(parents=True, exist_ok=True)
        self.logs = logs
        for number in (signal.SIGTERM, signal.SIGHUP):
            self.callback(signal.signal, number, signal.signal(number, lambda got, _: sys.exit(128 + got)))

    def start(self, name, command, port=None, **environment):
        server = Server(command, self.logs / f"{name}.log", environment, port)
        self.callback(server.stop)
        server.start()
        return server


def _kill_group(group):
    """Spares Python's resource tracker, which then empties /dev/shm of the others' files, and ends."""
    os.killpg(group, signal.SIGSTOP)
    for process in psutil.process_iter():
        with contextlib.suppress(ProcessLookupError, psutil.NoSuchProcess):
            if os.getpgid(process.pid) == group and "resource_tracker" not in " ".join(process.cmdline()):
                process.kill()
    os.killpg(group, signal.SIGCONT)
