"""`towline doctor`, against real nodes and real faults."""

import contextlib
import json
import os
import signal
import socket
import struct
import threading

import pytest

import support
import wire
from commands import assert_one_line_error, command, http_server, on_startup, running
from engines import Engine
from hosts import Site
from support import PATIENCE, in_namespace
from towline._adapting import open_node


def examine(*arguments, **variables):
    """The checks by name. The exit status must agree with them."""
    result = command("doctor", "--json", *arguments, **variables)
    assert result.stderr == ""
    found = json.loads(result.stdout)
    is_ok = all(check["state"] != "failed" for check in found["checks"])
    assert (found["ok"], result.returncode) == (is_ok, 0 if is_ok else 1)
    return {check["name"]: check for check in found["checks"]}


def failures(checks):
    return {name: check["cause"] for name, check in checks.items() if check["state"] == "failed"}


@contextlib.contextmanager
def answering(reply):
    """A server that is no node of this release. It sends `reply` to whoever speaks."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.settimeout(PATIENCE)

        def answer():
            with server, server.accept()[0] as caller:
                caller.recv(1024)
                caller.sendall(reply)

        thread = threading.Thread(target=answer)
        address = f"127.0.0.1:{server.getsockname()[1]}"
        thread.start()
        yield address
        thread.join()


class Connector:
    """Opens its node as the connectors do."""

    def __init__(self, options):
        self.node = open_node(listen=":7000", host_from="ec_ip", pool=0, **options)
        self.address = self.node.address


class MuteNameServer:
    def __init__(self, _options):
        self._socket = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
        self._socket.bind(("127.0.0.1", 53))
        self._socket.settimeout(PATIENCE)
        self.address = ""

    def first_question(self):
        return self._socket.recv(512)


def looking_names_up(folder, sources, options=""):
    """A prefix that gives a command its own nsswitch.conf, and loopback as its only name server."""
    (folder / "nsswitch.conf").write_text(f"hosts: {sources}\n")
    (folder / "resolv.conf").write_text(f"nameserver 127.0.0.1\noptions {options}\n")
    mounts = 'for file in nsswitch.conf resolv.conf; do mount --bind "$0/$file" "/etc/$file"; done; exec "$@"'
    return ["unshare", "--mount", "sh", "-ec", mounts, str(folder)]


class TestThisMachine:
    def test_each_path_works_or_has_a_reason(self):
        checks = examine()
        assert not failures(checks)
        assert [checks[name]["state"] for name in ("settings", "tcp", "shared memory")] == ["ok"] * 3
        for name in ("cross-memory attach", "rdma", "locked memory", "cuda"):
            assert checks[name]["detail"]

    def test_a_person_gets_plain_text_and_a_verdict(self):
        result = command("doctor", COLUMNS="60")
        assert "shared memory" in result.stdout
        assert result.stdout.splitlines()[-1].startswith("Towline works")
        assert max(map(len, result.stdout.splitlines())) <= 60
        assert "\x1b" not in result.stdout

    def test_a_filter_that_forbids_attach_is_found(self, tmp_path):
        forbid = f"""
            import sys
            if "read_trial" in " ".join(sys.orig_argv):
                sys.path.append({os.path.dirname(support.__file__)!r})
                from processes import Agent
                Agent.forbid_attach(None)
        """
        checks = examine(**on_startup(tmp_path, forbid))
        assert checks["shared memory"]["state"] == "ok"
        assert checks["cross-memory attach"]["state"] == "absent"
        assert "forbidden" in checks["cross-memory attach"]["detail"]

    def test_a_second_process_that_dies_is_a_failure(self, tmp_path):
        crash = "import os, sys; 'read_trial' in ' '.join(sys.orig_argv) and os._exit(9)"
        assert "status 9" in examine(**on_startup(tmp_path, crash))["tcp"]["detail"]

    @pytest.mark.parametrize(
        ("variables", "name"),
        [
            ({"TOWLINE_TRANSPORT": "RDMA", "TOWLINE_DEVICE_NAME": "absent"}, "rdma"),
            ({"TOWLINE_DEVICE": "cuda:99"}, "cuda"),
        ],
    )
    def test_missing_hardware_fails_once_it_is_asked_for(self, variables, name):
        assert set(failures(examine(**variables))) == {name}

    @pytest.mark.parametrize(
        ("name", "value"),
        [
            ("POOL", "lots"),
            ("STREAMS", "99"),
            ("LISTEN", "host:99999"),
            ("RANKS", "nowhere"),
            ("ADVERTISE", "host:1-2"),
            ("METRICS_LISTEN", "host:banana"),
        ],
    )
    def test_a_bad_variable_is_named(self, name, value):
        checks = examine(**{f"TOWLINE_{name}": value})
        assert set(failures(checks)) == {"settings"}
        assert name in checks["settings"]["detail"].upper()

    def test_a_misspelt_variable_is_noticed_and_the_token_is_not_shown(self):
        checks = examine(
            TOWLINE_TRANSPROT="tcp", TOWLINE_STREEMS="2", TOWLINE_POOL="2gi", TOWLINE_TOKEN="a secret"
        )
        assert checks["settings"]["state"] == "warning"
        assert checks["settings"]["cure"] == "Did you mean TOWLINE_STREAMS? Did you mean TOWLINE_TRANSPORT?"
        assert "TOWLINE_POOL=2 GiB" in checks["settings"]["detail"]
        assert "a secret" not in json.dumps(checks)

    def test_the_variables_of_a_kubernetes_service_are_no_mistakes(self):
        links = ["SERVICE_HOST", "SERVICE_PORT", "SERVICE_PORT_METRICS", "PORT", "PORT_7100_TCP_ADDR"]
        found = examine(TOWLINE_PORT="7000", **{f"TOWLINE_STORE_{link}": "1" for link in links})["settings"]
        assert found["cure"] == "Unset TOWLINE_PORT."

    def test_settings_with_which_no_node_starts_are_a_warning(self):
        found = examine(TOWLINE_LISTEN=":7000", TOWLINE_POOL="900TiB")["settings"]
        assert found["state"] == "warning"
        assert "Set TOWLINE_TOKEN" in found["cure"]
        assert "Lower pool" in found["cure"]
        assert examine(TOWLINE_LISTEN=":7000", TOWLINE_TOKEN="secret")["settings"]["state"] == "ok"

    def test_it_leaves_the_port_of_the_running_program_alone(self, source):
        assert not failures(examine(TOWLINE_LISTEN=source.address, TOWLINE_POOL="1TiB"))


class TestAnotherNode:
    def test_a_sound_one_and_its_path(self, make_node, path):
        node = make_node(token="secret")
        node.ranks = [node.address, make_node(token="secret").address]
        with node.watch() as events:
            checks = examine(f" towline://{node.address} ", TOWLINE_TOKEN="secret")
            assert events.poll() == []
        assert not failures(checks)
        assert checks["path"]["detail"].startswith(path.transport)
        assert "2 ranks" in checks["ranks"]["detail"]

    def test_a_closed_port(self, source):
        source.close()
        checks = examine(source.address)
        assert failures(checks) == {"connection": "refused"}
        assert "TOWLINE_LISTEN" in checks["connection"]["cure"]

    @pytest.mark.parametrize(("theirs", "ours"), [("secret", "guess"), ("secret", ""), (None, "secret")])
    def test_a_wrong_or_missing_token(self, make_node, theirs, ours):
        checks = examine(make_node(token=theirs).address, TOWLINE_TOKEN=ours)
        assert failures(checks) == {"connection": "token"}
        assert "TOWLINE_TOKEN" in checks["connection"]["cure"]

    @pytest.mark.parametrize(
        ("reply", "cause"),
        [
            (wire.frame(wire.GOODBYE, b"\7" + wire.text(b"words of a later release\x1b[2J")), "version"),
            (wire.frame(wire.CHALLENGE, struct.pack("<HQ", 9, 7) + wire.text(bytes(32)) + b"\0"), "version"),
            (wire.frame(wire.GOODBYE, b"\10" + wire.text(b"at the peer, no descriptor is left")), "other"),
            (b"SSH-2.0-OpenSSH_9.2\r\n", "foreign"),
            (b"\1\0\0\0\xff", "foreign"),
            (b"", "foreign"),
        ],
    )
    def test_another_version_or_another_program(self, reply, cause):
        with answering(reply) as address:
            checks = examine(address)
        assert failures(checks) == {"connection": cause}
        assert "\x1b" not in checks["connection"]["detail"]

    def test_a_frozen_one(self, spawn):
        node = spawn()
        node.freeze()
        assert failures(examine(node.address, "--timeout", "200ms")) == {"connection": "silent"}

    def test_an_http_port(self):
        with http_server("metrics") as address:
            checks = examine(address, "--timeout", 2)
        assert failures(checks) == {"connection": "http"}
        assert "towline top" in checks["connection"]["cure"]

    def test_no_route(self):
        assert failures(examine("10.1.2.3:7000", prefix=in_namespace())) == {"connection": "unreachable"}

    def test_an_unknown_name(self, tmp_path):
        prefix = [*in_namespace(), *looking_names_up(tmp_path, "files")]
        assert failures(examine("nowhere.invalid:7000", prefix=prefix)) == {"connection": "name"}

    @pytest.mark.parametrize(
        ("options", "timeout", "words"),
        [
            ("timeout:30 attempts:5", "500ms", "no answer for 0.5 s"),
            ("timeout:1 attempts:1", 60, "Temporary"),
        ],
        ids=["the command gives up", "the resolver gives up"],
    )
    def test_a_name_server_that_never_answers(self, site, tmp_path, options, timeout, words):
        host = site.host()
        server = host.spawn(MuteNameServer)
        prefix = [*host.inside, *looking_names_up(tmp_path, "dns", options)]
        checks = examine("prefill.invalid:7000", "--timeout", timeout, prefix=prefix)
        assert failures(checks) == {"connection": "lookup"}
        assert words in checks["connection"]["detail"]
        assert b"prefill" in server.first_question()

    @pytest.mark.parametrize(
        ("switch_mtu", "expected"), [(1500, {"connection": "mtu"}), (8000, {"connection": "mtu"}), (9000, {})]
    )
    def test_a_switch_that_drops_jumbo_frames(self, site, switch_mtu, expected):
        here, there = site.host(lan="10.0.0.1/24"), site.host(lan="10.0.0.2/24")
        for host in (here, there):
            host.run("ip link set dev lan mtu 9000 gso_max_segs 1")  # Packets as they are on a wire.
            site.switch.run(f"ip link set dev {site.port(host, 'lan')} mtu {switch_mtu}")
        there.spawn(listen=":7000", token="secret", pool=0).stats()
        checks = examine("10.0.0.2:7000", "--timeout", 2, prefix=here.inside, TOWLINE_TOKEN="secret")
        assert failures(checks) == expected

    @pytest.mark.parametrize("advertise", ["10.9.9.9", "127.0.0.1"])
    def test_an_advertised_address_that_cannot_be_reached(self, advertise):
        with Site() as site:
            here, there = site.host(lan="10.0.0.1/24"), site.host(lan="10.0.0.2/24")
            there.spawn(listen=":7000", advertise=advertise, allow_anonymous=True, pool=0).stats()
            checks = examine("10.0.0.2:7000", prefix=here.inside)
        assert failures(checks) == {"advertised address": "advertised"}
        assert f"{advertise}:7000" in checks["advertised address"]["detail"]
        assert "such as 10.0.0.2:7000" in checks["advertised address"]["cure"]
        assert checks["token"]["state"] == "warning"

    @pytest.mark.parametrize(
        ("kind", "options", "cure"),
        [
            (Connector, {}, "Set ec_ip to an address that its peers reach, such as 10.0.0.2."),
            (Connector, {"advertise": "10.9.9.9"}, "Set its advertise (TOWLINE_ADVERTISE) to"),
            (Engine, {"host": "10.9.9.9:7000"}, "Set the host name that the framework gives to initialize"),
            (Engine, {"host": "10.0.0.2:7000"}, ""),
        ],
    )
    def test_the_cure_names_the_setting_behind_the_address(self, site, kind, options, cure):
        here, there = site.host(lan="10.0.0.1/24"), site.host(lan="10.0.0.2/24", other="10.1.0.2/24")
        there.run("ip route add default dev other")
        there.spawn(kind, token="secret", **options)
        found = examine("10.0.0.2:7000", prefix=here.inside, TOWLINE_TOKEN="secret")["advertised address"]
        assert (found["state"], found["cure"][: len(cure) or None]) == ("failed" if cure else "ok", cure)

    def test_a_store_on_loopback_is_told_how_to_serve_other_hosts(self):
        with running("store", "--listen", "127.0.0.1:0", "--pool", "1MiB") as store:
            found = examine(store.stdout.readline())["advertised address"]
        assert found["state"] == "ok"
        assert "set the store's --listen" in found["cure"]

    def test_an_advertised_address_of_another_node(self, source, make_node):
        with socket.create_server(("127.0.0.1", 0)) as finder:
            address = f"127.0.0.1:{finder.getsockname()[1]}"
        make_node(listen=address, advertise=source.address)
        found = examine(address)["advertised address"]
        assert "another node" in found["detail"]
        assert "127.0.0.1" not in found["cure"]

    def test_a_rank_that_is_down(self, source, reader):
        source.ranks = [source.address, reader.address]
        reader.close()
        checks = examine(source.address)
        assert failures(checks) == {"ranks": "refused"}
        assert reader.address in checks["ranks"]["detail"]

    def test_transports_that_leave_no_path(self, make_node):
        checks = examine(make_node(transport="shm").address, TOWLINE_TRANSPORT="tcp")
        assert failures(checks) == {"path": "path"}
        assert "transport=shm" in checks["path"]["detail"]

    @pytest.mark.parametrize("address", ["no-port", "", "a\x1b[2J:1"])
    def test_what_is_no_address(self, address):
        result = command("doctor", address)
        assert_one_line_error(result, 2, "address")
        assert "\x1b" not in result.stderr

    def test_ctrl_c_ends_the_wait(self):
        with socket.create_server(("127.0.0.1", 0)) as server:
            server.settimeout(PATIENCE)
            with (
                running("doctor", f"127.0.0.1:{server.getsockname()[1]}", "--timeout", 9999) as doctor,
                server.accept()[0],
            ):
                doctor.send_signal(signal.SIGINT)
                assert doctor.wait(PATIENCE) == 130
