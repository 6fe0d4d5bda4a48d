"""`towline top`, on real nodes."""

import json
import os
import signal
import socket
import threading

import pytest

import wire
from commands import (
    HTTP_SERVERS,
    PATIENCE,
    assert_one_line_error,
    command,
    http_server,
    in_a_terminal,
    running,
)
from processes import Agent
from support import HOSTILE, HOSTILE_SHOWN, MIB, pattern


def next_sample(top, condition):
    for _ in range(1000):
        if condition(sample := json.loads(top.stdout.readline())):
            return sample
    pytest.fail("no such sample came")


def test_it_shows_peers_paths_and_holders_as_text(source, reader, path):
    source.put(HOSTILE, pattern(3 * MIB), readers=2)
    reader.get(source.address, HOSTILE)
    result = command("top", source.address)
    assert (result.returncode, result.stderr) == (0, "")
    lines = [line.split() for line in result.stdout.splitlines()]
    assert "3 MiB of 32 MiB" in result.stdout
    key = "-" if path.options.get("isolate") else HOSTILE_SHOWN
    assert [key, "offer", "3", "MiB"] in [line[:4] for line in lines]
    assert [reader.address, path.transport] in [line[:2] for line in lines]
    assert all(line.isprintable() for line in result.stdout.split("\n"))


def test_it_shows_which_request_holds_the_memory(source):
    for key, size, group in (("a", 2 * MIB, HOSTILE), ("b", MIB, HOSTILE), ("c", MIB, "small")):
        source.put(key, pattern(size), group=group)
    lines = [line.split() for line in command("top", source.address, "--interval", 0.05).stdout.splitlines()]
    first = lines.index(["Request", "Items", "Holds", "Age"]) + 1
    assert [line[:4] for line in lines[first : first + 2]] == [
        [HOSTILE_SHOWN, "2", "3", "MiB"],
        ["small", "1", "1", "MiB"],
    ]
    assert [line[-1] for line in lines if line[:2] == ["c", "offer"]] == ["small"]
    assert not any("Fallback" in line for line in lines)


def test_it_shows_a_fallback_with_its_cure_and_so_do_the_list_and_the_doctor(site):
    hosts = [site.host(lan=f"10.0.0.{number}/24") for number in (1, 2)]
    source, reader = (host.spawn(listen=":0", token="secret", pool="4MiB", peer_timeout=60) for host in hosts)
    source.offer("key", MIB)
    reader.read(source.address, "key")
    there = {"prefix": hosts[1].inside, "TOWLINE_TOKEN": "secret"}
    words = " ".join(command("top", reader.address, "--interval", 0.05, **there).stdout.split())
    assert "tcp_on_one_host 1 MiB" in words
    assert "TOWLINE_SOCKET_DIR" in words
    listed = command("top", "--timeout", PATIENCE, **there).stdout
    assert f"{reader.address} has fallen back to a slower route (tcp_on_one_host)" in listed
    checks = json.loads(command("doctor", reader.address, "--json", **there).stdout)["checks"]
    (slow,) = (check for check in checks if check["name"] == "slow path")
    assert slow["state"] == "warning"
    assert "TOWLINE_SOCKET_DIR" in slow["detail"]


def test_rates_add_up_to_what_has_moved(source, reader):
    with running("top", reader.address, "--json", "--count", 0, "--interval", "50ms") as top:
        samples = [json.loads(top.stdout.readline())]
        source.put("key", pattern(MIB), readers=5)
        for _ in range(5):
            reader.get(source.address, "key")
        next_sample(
            top, lambda sample: samples.append(sample) or sample["stats"]["bytes_received"]["shm"] == 5 * MIB
        )

    def total(rate_of):
        return sum(rate_of(sample["rates"]) * sample["rates"]["seconds"] for sample in samples)

    assert total(lambda rates: rates["total"]["received"]) == pytest.approx(5 * MIB)
    assert total(lambda rates: rates["peers"].get(source.address, {}).get("received", 0)) == pytest.approx(
        5 * MIB
    )
    assert total(lambda rates: rates["operations"].get("get", {}).get("per_second", 0)) == pytest.approx(5)
    assert list(samples[-1]["stats"]["peers"]) == [source.address]


def test_it_goes_on_through_a_restart(make_node):
    first = make_node()
    with running("top", first.address, "--json", "--count", 0, "--interval", "50ms") as top:
        earlier = next_sample(top, lambda sample: sample["ok"])
        first.close()
        next_sample(top, lambda sample: sample.get("cause") == "refused")
        make_node(listen=first.address)
        later = next_sample(top, lambda sample: sample["ok"])
    assert later["stats"]["incarnation"] != earlier["stats"]["incarnation"]
    assert later["rates"]["seconds"] == later["stats"]["uptime"]


def test_the_status_is_that_of_the_last_sample(source):
    with running("top", source.address, "--json", "--count", 0, "--interval", "50ms") as top:
        top.stdout.readline()
        source.close()
        next_sample(top, lambda sample: not sample["ok"])
        top.send_signal(signal.SIGINT)
        assert top.wait(PATIENCE) == 1


def test_it_takes_a_terminals_screen_and_gives_it_back(source):
    with in_a_terminal("top", source.address, "--interval", "50ms") as (top, read_until):
        assert b"\x1b[?1049h" in read_until(b"No peers")
        source.put("a-new-offer", b"x")
        read_until(b"a-new-offer")
        top.send_signal(signal.SIGINT)
        read_until(b"\x1b[?1049l")
        assert top.wait(PATIENCE) == 0


def test_a_dumb_terminal_gets_one_sample(source):
    with in_a_terminal("top", source.address, "--interval", "50ms", kind="dumb") as (top, read_until):
        read_until(b"No peers")
        assert top.wait(PATIENCE) == 0


def test_it_needs_the_token(make_node):
    address = make_node(token="secret").address
    assert_one_line_error(command("top", address), 1, address, "TOWLINE_TOKEN")
    assert json.loads(command("top", address, "--json").stdout)["cause"] == "token"
    assert command("top", address, "--interval", 0.05, TOWLINE_TOKEN="secret").returncode == 0


@pytest.mark.parametrize("kind", HTTP_SERVERS)
def test_an_http_port_is_named_as_such(kind):
    with http_server(kind) as address:
        result = command("top", address, "--timeout", 2)
    assert_one_line_error(
        result, 1, f"{address} is the port of an HTTP server", "'towline top' with no address"
    )


def test_a_url_is_named_as_such():
    result = command("top", "http://127.0.0.1:8000/v1")
    assert result.returncode == 2
    assert "is the URL of an HTTP server" in result.stderr


class Resident(Agent):
    """A node that may be another user's."""

    def __init__(self, options):
        if user := options.pop("user", None):
            os.setuid(user)
        super().__init__(options)

    def relay_from_another_name(self):
        """Relays a handshake from a socket of another name to this node, and notes what follows it."""
        listener = socket.socket(socket.AF_UNIX)
        listener.bind("\0towline-bad")
        listener.listen()
        self._overheard = []

        def relay():
            caller = wire.Wire(listener.accept()[0])
            node = wire.Wire.to_neighbour(self.node.stats()["incarnation"])
            node.send(wire.HELLO, caller.expect(wire.HELLO))
            caller.send(wire.CHALLENGE, node.expect(wire.CHALLENGE))
            self._overheard.append(caller.socket.recv(1024))

        self._relay = threading.Thread(target=relay)
        self._relay.start()

    def overheard(self):
        self._relay.join(PATIENCE)
        return self._overheard


class TestTheList:
    """Each test has a network namespace of its own, where the command finds only that test's nodes."""

    @pytest.fixture
    def host(self, site):
        return site.host(lan="10.0.0.1/24")

    @staticmethod
    def start(host, **options):
        return host.spawn(Resident, **{"pool": "4MiB", "prefault": False, "peer_timeout": 60, **options})

    @staticmethod
    def shown(host, *options, timeout=PATIENCE, **variables):
        result = command("top", "--timeout", timeout, *options, prefix=host.inside, **variables)
        assert (result.returncode, result.stderr) == (0, "")
        return result.stdout

    def listed(self, host, **options):
        return {node.pop("pid"): node for node in json.loads(self.shown(host, "--json", **options))["nodes"]}

    def test_it_has_each_node_whatever_its_transport(self, host):
        source, reader = self.start(host), self.start(host, transport="tcp")
        source.offer("key", MIB, readers=2)
        reader.read(source.address, "key")
        source.offer("withdrawn", 1)
        source.cancel("withdrawn")  # Which is no error.
        with running("store", "--pool", "1MiB", prefix=host.inside) as store:
            store.stdout.readline()
            nodes = self.listed(host)
            rows = {
                line.split()[0]: line.split() for line in self.shown(host, COLUMNS="40").splitlines() if line
            }
        assert {pid: node["address"] for pid, node in nodes.items()} == {
            source.pid: source.address,
            reader.pid: reader.address,
            store.pid: "127.0.0.1:7100",
        }
        assert nodes[reader.pid]["stats"]["bytes_received"]["tcp"] == MIB
        assert rows["127.0.0.1:7100"][1:3] == [str(store.pid), "towline"]
        assert rows[source.address][-5:] == ["25%", "1", "1", "MiB", "0"]
        assert (source.stats()["connections_rejected"], reader.stats()["connections_rejected"]) == (0, 0)

    def test_it_says_what_it_cannot_see(self, site, host):
        self.start(site.host()).stats()
        text = " ".join(self.shown(host).split())
        assert text.startswith("No node was found. This list cannot see nodes in other network namespaces")

    def test_a_shared_folder_shows_other_pods_but_not_dead_ones(self, site, host, tmp_path_factory):
        folder = tmp_path_factory.mktemp("sockets")
        live, dead = (self.start(site.host(), socket_dir=folder) for _ in range(2))
        dead.stats()
        dead.kill()
        expected = [live.pid]
        assert len(list(folder.iterdir())) == 2
        assert list(self.listed(host, TOWLINE_SOCKET_DIR=str(folder))) == expected

    def test_a_node_with_a_token_needs_it(self, host):
        pid = self.start(host, token="secret", transport="tcp").pid
        for guess in ("", "a guess"):
            found = self.listed(host, TOWLINE_TOKEN=guess)[pid]
            assert (found["cause"], "stats" in found) == ("token", False)
        assert f"Cannot read a node of process {pid} (" in self.shown(host)
        assert self.listed(host, TOWLINE_TOKEN="secret")[pid]["ok"]

    @pytest.mark.skipif(os.geteuid() != 0, reason="only root can become another user")
    def test_another_users_node_refuses(self, host):
        pid = self.start(host, user=65534, transport="tcp").pid
        found = self.listed(host)[pid]
        assert (found["cause"], "stats" in found) == ("token", False)
        assert "different users" in found["detail"]

    @pytest.mark.skipif(os.geteuid() != 0, reason="only root can become another user")
    def test_another_users_socket_gets_no_proof_of_the_token(self, host):
        pid = self.start(host, user=65534, token="secret").pid
        found = self.listed(host, TOWLINE_TOKEN="secret")[pid]
        assert (found["cause"], "stats" in found) == ("token", False)
        assert "different users" in found["detail"]

    def test_a_frozen_node_is_named_beside_the_others(self, host):
        frozen, live = self.start(host), self.start(host)
        pids = frozen.pid, live.pid
        frozen.freeze()
        nodes = self.listed(host, timeout=2)
        assert [nodes[pid].get("cause") for pid in pids] == ["silent", None]

    def test_a_socket_that_relays_to_a_node_gets_no_proof(self, host):
        node = self.start(host, token="secret")
        node.relay_from_another_name()
        assert list(self.listed(host, TOWLINE_TOKEN="secret")) == [node.pid]
        assert node.overheard() == [b""]


def test_the_socket_of_a_node_without_shared_memory_opens_no_session(make_node):
    node = make_node(transport="tcp")
    with pytest.raises(wire.Goodbye, match="only statistics"):
        wire.Wire.to_neighbour(node.stats()["incarnation"]).handshake(b"")


@pytest.mark.parametrize(
    "options", [("a:1", "--interval", "0"), ("a:1", "--interval", "nan"), ("a:1", "--count", "x"), ("a",)]
)
def test_wrong_options(options):
    assert command("top", *options).returncode == 2
