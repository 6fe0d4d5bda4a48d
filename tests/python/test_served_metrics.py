"""One page has the metrics of all processes: that of `towline run --metrics`, and that of a vLLM server."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import textwrap

import pytest

import series
from commands import COMMAND, assert_one_line_error, command, environment
from remote import freeze
from series import NODE, await_equal, calls, received, with_pool
from support import MIB, run_script, wait_until, with_helpers

# A program that knows nothing of metrics. Its child and a grandchild by another program have the nodes.
PROGRAM = """
    import os, subprocess, sys, towline
    if len(sys.argv) == 1:
        with towline.Node(pool="4MiB") as source:
            source.put("key", bytes(1 << 20))
            print(os.getpid(), source.address, flush=True)
            subprocess.run(["sh", "-c", '"$@"; :', "sh", sys.executable, __file__, source.address])
            sys.stdin.read()
    else:
        with towline.Node(pool="4MiB") as reader:
            reader.get(sys.argv[1], "key")
            print(os.getpid(), reader.address, flush=True)
            sys.stdin.read()
"""


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as finder:
        return f"127.0.0.1:{finder.getsockname()[1]}"


def is_open(address):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", int(address.partition(":")[2]))) == 0


def unanswered(page):
    (value,) = (one.value for one in series.samples(page) if one.name == "towline_unanswered_processes")
    return value


class Run:
    def __init__(self, script, *options):
        line = [*COMMAND, "run", *options, sys.executable, script]
        pipes = dict.fromkeys(("stdin", "stdout"), subprocess.PIPE)
        self.process = subprocess.Popen(line, env=environment(), text=True, start_new_session=True, **pipes)

    def await_nodes(self):
        (_, self.source), (pid, self.reader) = (self.process.stdout.readline().split() for _ in range(2))
        self.reader_pid = int(pid)
        return self

    def kill(self):
        with self.process, contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)


@pytest.fixture
def run(tmp_path, request):
    (script := tmp_path / "program.py").write_text(textwrap.dedent(PROGRAM))

    def start(*options):
        request.addfinalizer((made := Run(script, *options)).kill)
        return made

    return start


def test_run_serves_the_nodes_of_its_own_processes_until_the_command_ends(run):
    address, other_address = free_address(), free_address()
    ours, other = run("--metrics", address), run("--metrics", other_address)
    ours.await_nodes(), other.await_nodes()
    idle = NODE | with_pool(4 * MIB) | {"peers shm": 1}
    for node, load in (
        (ours.source, calls(put=1) | {"sent_bytes_total shm": MIB}),
        (ours.reader, calls(get=1) | received(MIB, "shm", "mapped")),
    ):
        await_equal(lambda node=node: series.of_node(series.scrape(address), node), idle | load)
    assert series.nodes_on(series.scrape(address)) == {ours.source, ours.reader}

    # Its output ends with it, and its port closes however it ends.
    assert (ours.process.communicate()[0], ours.process.returncode) == ("", 0)
    other.process.kill()
    wait_until(lambda: not is_open(address) and not is_open(other_address))


def test_a_frozen_process_is_counted_and_a_dead_one_is_forgotten(run):
    ours = run("--metrics", address := free_address()).await_nodes()
    freeze(ours.reader_pid)
    page = series.scrape(address)
    assert (series.nodes_on(page), unanswered(page)) == ({ours.source}, 1)
    os.kill(ours.reader_pid, signal.SIGCONT)
    wait_until(lambda: series.nodes_on(series.scrape(address)) == {ours.source, ours.reader})
    os.kill(ours.reader_pid, signal.SIGKILL)
    wait_until(lambda: unanswered(series.scrape(address)) == 0)
    assert series.nodes_on(series.scrape(address)) == {ours.source}


def test_only_one_scrape_waits_for_a_frozen_process(run, monkeypatch):
    from towline import _process_tree

    ours = run("--metrics", free_address()).await_nodes()
    tree = _process_tree.ProcessTree(ours.process.pid)
    freeze(ours.reader_pid)
    for seconds in 1, 3600:
        monkeypatch.setattr(_process_tree, "_ANSWER_SECONDS", seconds)
        *_, missing = tree.collect()
    assert missing.samples[0].value == 1


def test_without_the_option_nothing_is_served(run):
    ours = run().await_nodes()
    with open("/proc/net/unix", "rb") as sockets:
        assert f"towline-metrics/{ours.reader_pid}/".encode() not in sockets.read()


def test_the_command_has_no_child_that_it_did_not_start():
    code = "import os\ntry: os.wait()\nexcept ChildProcessError: raise SystemExit(7)"
    assert command("run", "--metrics", free_address(), sys.executable, "-c", code).returncode == 7


def test_an_address_that_cannot_be_served_stops_the_command_before_it_starts():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        done = command("run", "--metrics", f"127.0.0.1:{taken.getsockname()[1]}", "echo", "started")
    assert_one_line_error(done, 1, "--metrics", "the port is taken")
    assert done.stdout == ""
    for wrong in ("127.0.0.1:banana", "127.0.0.1", ""):
        assert_one_line_error(command("run", "--metrics", wrong, "true"), 2, "--metrics")


@pytest.mark.parametrize("has_several_servers", [False, True])
def test_the_plug_in_adds_the_workers_to_the_registry_that_vllm_serves(tmp_path, has_several_servers):
    """With several API servers, the workers are not their descendants but their siblings."""
    script = """
        import multiprocessing, sys, prometheus_client.multiprocess, _towline_plugins, series

        def scrape():
            registry = prometheus_client.REGISTRY
            if sys.argv[1]:
                registry = prometheus_client.CollectorRegistry()
                prometheus_client.multiprocess.MultiProcessCollector(registry, sys.argv[1])
            return prometheus_client.generate_latest(registry).decode()

        def open_node():
            global node
            node = __import__("towline").Node(pool=0)
            return node.address

        for _ in range(2):
            _towline_plugins.register_with_vllm()
        assert "towline" not in sys.modules
        assert "towline" not in scrape()
        with multiprocessing.get_context("fork").Pool(1) as worker:
            with multiprocessing.get_context("fork").Pool(1) as server:
                address = worker.apply(open_node)
                page = server.apply(scrape) if sys.argv[1] else scrape()
        print(series.of_node(page, address) == series.NODE, series.nodes_on(page) == {address})
    """
    assert run_script(with_helpers(script), str(tmp_path) * has_several_servers) == "True True"
