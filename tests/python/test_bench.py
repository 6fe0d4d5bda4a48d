"""`towline bench`, between real processes and hosts. No test here judges a speed."""

import contextlib
import json
import os
import pathlib
import select
import signal

import pytest

from commands import PATIENCE, assert_one_line_error, command, on_startup, running
from hosts import Site
from support import KIB, MIB, wait_until

QUICK = "--time", "50ms"


def measure(*arguments, **variables):
    result = command("bench", "--json", *QUICK, *arguments, **variables)
    assert (result.returncode, result.stderr) == (0, "")
    return json.loads(result.stdout)


@contextlib.contextmanager
def serving(listen="127.0.0.1:0", **variables):
    with running("bench", "--serve", "--json", "--listen", listen, **variables) as server:
        yield server, json.loads(server.stdout.readline())["address"]


def stats_of(address):
    return json.loads(command("top", address, "--json", "--interval", 0.05).stdout)["stats"]


@pytest.mark.parametrize("direction", [(), ("--push",)])
@pytest.mark.parametrize(("transport", "route"), [("shm", "ring"), ("TCP", "stream")])
def test_this_host_alone(transport, route, direction):
    found = measure("--size", "4 KiB, 5m", "--parallel", 3, "--transport", transport, *direction)
    assert found["transport"] == transport.lower()
    assert [(one["size"], one["route"], one["intact"]) for one in found["results"]] == [
        (4 * KIB, "inline", True),
        (5 * MIB, route, True),
    ]


@pytest.mark.parametrize(("direction", "counter"), [((), "bytes_sent"), (("--push",), "bytes_received")])
def test_the_figures_are_those_that_the_server_has_counted(direction, counter):
    with serving() as (server, address):
        (result,) = measure(address, "--size", "1MiB", "--parallel", 2, *direction)["results"]
        stats = stats_of(address)
        server.terminate()
        assert server.wait(PATIENCE) == 0
    assert sum(stats[counter].values()) // MIB == result["transfers"] + 2  # With the untimed round.
    assert result["bytes_per_second"] == pytest.approx(MIB * result["transfers"] / result["seconds"])
    assert 0 < result["median_seconds"] <= result["p99_seconds"] <= result["seconds"]


def test_between_two_hosts_by_the_commands_in_the_help():
    with Site() as site:
        here, there = site.host(lan="10.0.0.1/24"), site.host(lan="10.0.0.2/24")
        with running("bench", "--serve", prefix=there.inside) as server:
            assert "TOWLINE_TOKEN" in server.stderr.readline()
            server.stdout.readline()
            assert_one_line_error(command("bench", "10.0.0.2", prefix=here.inside), 1, "TOWLINE_TOKEN")
        with running("bench", "--serve", prefix=there.inside, TOWLINE_TOKEN="secret") as server:
            hint = server.stdout.readline().partition("towline ")[2].split()
            assert hint == ["bench", "10.0.0.2:7200"]
            assert_one_line_error(command(*hint, prefix=here.inside), 1, "TOWLINE_TOKEN")
            result = command(*hint, *QUICK, "--push", prefix=here.inside, TOWLINE_TOKEN="secret")
    assert result.returncode == 0
    assert "path: tcp" in result.stdout
    assert result.stdout.count(" ok\n") == 3


def test_clients_share_a_server_and_a_killed_one_holds_up_none():
    with serving() as (_, address), contextlib.ExitStack() as stack:
        with running("bench", address, "--time", 999, "--size", "1MiB", "--push"):
            wait_until(lambda: stats_of(address)["takes"])
        clients = [stack.enter_context(running("bench", address, *QUICK, "--size", "1MiB")) for _ in range(3)]
        assert [client.wait(PATIENCE) for client in clients] == [0, 0, 0]


@pytest.mark.parametrize("direction", [(), ("--push",)])
def test_ctrl_c_frees_the_server(direction):
    with (
        serving() as (_, address),
        running("bench", address, "--time", 999, "--size", "1MiB", *direction) as client,
    ):
        wait_until(
            lambda: any(
                peer["bytes_sent"] + peer["bytes_received"] > MIB
                for peer in stats_of(address)["peers"].values()
            )
        )
        client.send_signal(signal.SIGINT)
        assert client.wait(PATIENCE) == 130
        wait_until(lambda: not stats_of(address)["registered_bytes"])


@pytest.mark.parametrize("direction", [(), ("--push",)])
def test_a_wrong_byte_fails(tmp_path, direction):
    damage = """
        from towline.cli.bench.orders import Order
        source = Order.source
        Order.source = lambda order, gpu: source(order, gpu)[:-1] + b"\\0"
    """
    result = command("bench", *QUICK, "--size", "3MiB", *direction, **on_startup(tmp_path, damage))
    assert result.returncode == 1
    assert "FAILED" in result.stdout


def test_a_killed_client_leaves_no_server_behind():
    with running("bench", "--time", 999) as client:
        client.stdout.readline()
        (child,) = pathlib.Path(f"/proc/{client.pid}/task/{client.pid}/children").read_text().split()
        handle = os.pidfd_open(int(child))
    assert select.select([handle], [], [], PATIENCE)[0]
    os.close(handle)


def test_another_node_is_left_alone(source):
    assert_one_line_error(command("bench", source.address), 1, "not 'towline bench --serve'")
    assert source.stats()["deliveries"] == 0
    source.close()
    assert_one_line_error(command("bench", source.address), 1, "connection refused", "bench --serve")


@pytest.mark.parametrize("direction", [(), ("--push",)])
def test_a_server_that_goes_away_ends_the_run_with_the_results_so_far(direction):
    sizes = ",".join(["4KiB"] * 2000)
    with (
        serving() as (server, address),
        running("bench", address, "--json", *QUICK, "--timeout", 1, "--size", sizes, *direction) as client,
    ):
        wait_until(
            lambda: stats_of(address)["durations"].get("take", {}).get("buckets", {}).get("+Inf", 0) > 2
        )
        server.terminate()
        assert client.wait(PATIENCE) == 1
        found = json.loads(client.stdout.read())
    assert (found["ok"], bool(found["detail"])) == (False, True)
    assert all(result["intact"] for result in found["results"])


@pytest.mark.parametrize(("given", "meant"), [("127.0.0.1", "127.0.0.1:7200"), ("::1", "[::1]:7200")])
def test_the_port_has_a_default_and_a_failure_is_json_too(given, meant):
    with Site() as site:
        result = command("bench", given, "--json", prefix=site.host(lan="10.0.0.1/24").inside)
    found = json.loads(result.stdout)
    assert (result.returncode, found["server"], found["cause"], found["results"]) == (1, meant, "refused", [])


@pytest.mark.parametrize(
    "options",
    [
        ("--size", "0"),
        ("--size", "big"),
        ("--size", "1TiB"),
        ("--parallel", "65"),
        ("--time", "-1"),
        ("--serve", "a:1"),
        ("--listen", ":1"),
        ("--push", "--serve"),
    ],
)
def test_wrong_options(options):
    result = command("bench", *options)
    assert result.returncode == 2
    assert options[0] in result.stderr
