"""Who gets in without a token, with one, and with allow_anonymous: other users and other hosts."""

import os
import socket

import pytest

import towline
from commands import command
from stage import OPTIONS, SIZE, Stage, gets, pushes, routes, start, writes
from support import in_namespace, run_script, wait_until, with_helpers
from towline.cli.inspection import Obstacle, inspect

NOBODY = 65534
NO_TOKEN = {"token": None}
ANONYMOUS = {"token": None, "allow_anonymous": True}
CURE = "set the same TOWLINE_TOKEN at both ends"
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can become another user")


class Visitor(Stage):
    """A stage that may be another user's."""

    def __init__(self, options):
        if user := options.pop("user", None):
            os.setgid(user)
            os.setuid(user)
        super().__init__(options)

    def obstacle(self, address):
        try:
            inspect(address, 10)
        except Obstacle as obstacle:
            return obstacle.cause
        return None

    def cancel_at(self, address):
        self.node.cancel("got", at=address)

    def forbid_netlink(self):
        self.forbid("socket", socket.AF_NETLINK)


def visitor(host, **options):
    return host.spawn(Visitor, **{**OPTIONS, **options})


@pytest.fixture
def home(site):
    return site.host(lan="10.0.0.1/24")


@pytest.fixture(params=[pytest.param("user", marks=needs_root), "host"])
def stranger(request, site, home):
    """Starts a process that is no kin of those at `home`. Its `why` is what the refusal says of the two."""
    is_user = request.param == "user"
    host = home if is_user else site.host(lan="10.0.0.2/24")

    def make(**options):
        return visitor(host, user=is_user and NOBODY, **options)

    make.why = "different users" if is_user else "different hosts"
    return make


@pytest.mark.parametrize("transport", ["auto", "tcp"])
@pytest.mark.parametrize("theirs", [NO_TOKEN, ANONYMOUS], ids=["default", "anonymous"])
def test_a_stranger_is_refused_every_call(home, stranger, theirs, transport):
    node = visitor(home, listen=":7000", transport=transport, **NO_TOKEN)
    other = stranger(**theirs)
    for call in (gets, pushes, lambda caller, peer: caller.cancel_at(peer.address)):
        with pytest.raises(towline.Refused, match=f"{node.address}.*{stranger.why}.*{CURE}"):
            call(other, node)
    assert other.obstacle(node.address) == "token"
    assert (node.stats()["offers"], node.stats()["deliveries"], node.stats()["peers"]) == (1, 0, {})
    wait_until(lambda: "has refused a node" in node.log())
    assert gets(visitor(home, **NO_TOKEN), node)


def test_a_node_does_not_call_a_stranger_who_would_let_it_in(home, stranger):
    node, other = visitor(home, **NO_TOKEN), stranger(listen=":7000", **ANONYMOUS)
    for call in (gets, pushes):
        with pytest.raises(towline.Refused, match=f"{stranger.why}.*TOWLINE_ALLOW_ANONYMOUS=1 at both"):
            call(node, other)
    assert other.stats()["deliveries"] == 0
    # Reading statistics shows the other end nothing.
    assert node.obstacle(other.address) is None


@pytest.mark.parametrize("both", [{"token": "secret"}, ANONYMOUS], ids=["token", "anonymous"])
def test_a_setting_at_both_ends_lets_a_stranger_in(home, stranger, both):
    node, other = visitor(home, listen=":7000", **both), stranger(**both)
    assert gets(other, node)
    assert pushes(other, node)
    assert writes(other, node, "10.0.0.1", both=both)
    assert node.stats()["open_to_anyone"] == (both is ANONYMOUS)
    # These hosts share a machine.
    assert [line for line in node.log().splitlines() if not line.startswith("Slow path")] == []


def test_allow_anonymous_does_not_turn_a_token_off(source, make_node):
    with pytest.raises(towline.Refused, match="needs a token"):
        source.get(make_node(token="secret", allow_anonymous=True).address, "key")


def test_a_drop_in_without_a_token_starts_and_refuses_a_stranger(home, stranger):
    node, other, own = visitor(home, **NO_TOKEN), stranger(**NO_TOKEN), visitor(home, **NO_TOKEN)
    port, region = node.start_engine("10.0.0.1", token="")
    assert "has no token, so it refuses other hosts" in node.log()
    other.start_engine("127.0.0.1", token="", allow_anonymous=True)
    assert other.write(f"10.0.0.1:{port}", region) == -1
    assert CURE in other.log()
    assert not node.was_written()
    own.start_engine("127.0.0.1", token="")
    assert own.write(f"10.0.0.1:{port}", region) == 0
    assert node.was_written()


def test_a_listener_here_does_not_vouch_for_another_host_that_calls_from_its_port(site, home):
    """Asked for a connection that it does not have, the kernel answers with any listener on that port."""
    away = site.host(lan="10.0.0.2/24")
    away.run("echo 7000 7000 >/proc/sys/net/ipv4/ip_local_port_range")
    node = visitor(home, listen=":7000", **NO_TOKEN)
    with pytest.raises(towline.Refused, match="different hosts"):
        gets(visitor(away, listen=7001, **ANONYMOUS), node)


@needs_root
def test_another_user_is_refused_on_the_unix_socket(source):
    code = """
        import os, sys, wire
        incarnation = int(sys.argv[1])
        os.setuid(65534)
        stranger = wire.Wire.to_neighbour(incarnation)
        try:
            stranger.handshake(b"")
        except wire.Goodbye as refusal:
            print(len(stranger.files), refusal)
    """
    told = run_script(with_helpers(code), str(source.stats()["incarnation"]))
    assert told.startswith("0 without a token")
    assert "different users" in told


@pytest.mark.parametrize(
    ("listen", "host"),
    [(":7000", "10.0.0.1"), ("[::]:7000", "10.0.0.1"), ("[::]:7000", "127.0.0.1"), ("[::]:7000", "[::1]")],
)
def test_the_same_user_gets_in_over_tcp_at_any_address_of_the_host(home, listen, host):
    node, caller = (visitor(home, listen=own, transport="tcp", **NO_TOKEN) for own in (listen, 0))
    assert gets(caller, node, f"{host}:7000")
    assert pushes(caller, node, f"{host}:7000")


def test_the_same_user_gets_in_from_another_pod_through_a_shared_folder(site, home, tmp_path_factory):
    shared = {"socket_dir": tmp_path_factory.mktemp("sockets"), "pod": True, **NO_TOKEN}
    node, caller = start(home, listen=":7000", **shared), start(site.host(lan="10.0.0.2/24"), **shared)
    assert gets(caller, node)
    assert pushes(caller, node)
    assert routes(caller) == routes(node) == {"ring": SIZE}
    assert "refused a node" not in node.log()


def test_a_sandbox_without_netlink_leaves_the_unix_socket(home):
    node, caller, over_tcp = (visitor(home, transport=kind, **NO_TOKEN) for kind in ("auto", "auto", "tcp"))
    for stage in (node, caller, over_tcp):
        stage.forbid_netlink()
    assert gets(caller, node)
    assert caller.obstacle(node.address) is None
    with pytest.raises(towline.Refused, match=f"does not say who holds a connection.*{CURE}"):
        gets(over_tcp, node)


def test_users_that_a_namespace_does_not_map_are_not_taken_for_one():
    code = """
        import logging, towline
        logging.disable()
        with towline.Node(pool=0) as node:
            try:
                node.get(node.address, "key", timeout=0)
            except towline.Refused as error:
                print(error)
    """
    assert "does not tell apart" in run_script(code, prefix=[*in_namespace(), "unshare", "--user"])


class TestTokenFile:
    @pytest.fixture
    def secret(self, tmp_path):
        (path := tmp_path / "token").write_text("secret\n")
        return path

    @pytest.mark.parametrize("saved", [b"secret", b"secret\n", b"\xef\xbb\xbfsecret\r\n", b"\n secret \n\n"])
    def test_it_is_the_token_however_it_was_saved(self, make_node, secret, saved):
        secret.write_bytes(saved)
        node = make_node(token_file=secret)
        node.put("key", b"bytes")
        with pytest.raises(towline.Refused, match="needs a token"):
            make_node().get(node.address, "key")
        assert bytes(make_node(token="secret").get(node.address, "key")) == b"bytes"

    def test_the_commands_read_it_and_do_not_show_it(self, make_node, secret):
        secret.write_text("hunter2")
        done = command("doctor", make_node(token="hunter2").address, TOWLINE_TOKEN_FILE=str(secret))
        assert done.returncode == 0, done.stdout
        assert "hunter2" not in done.stdout

    def test_an_argument_wins_over_either_variable(self, make_node, secret, monkeypatch):
        monkeypatch.setenv("TOWLINE_TOKEN", "other")
        node = make_node(token_file=secret)
        node.put("key", b"bytes")
        monkeypatch.setenv("TOWLINE_TOKEN_FILE", "/absent")
        assert bytes(make_node(token="secret").get(node.address, "key")) == b"bytes"
        with pytest.raises(towline.InvalidArgument, match="keep one of them"):
            make_node()

    @pytest.mark.parametrize(
        ("name", "cause"),
        [("absent", "No such file"), ("", "Is a directory"), ("token", "empty"), ("/dev/zero", "more than")],
    )
    def test_a_bad_file_never_means_no_token(self, make_node, secret, name, cause):
        secret.write_text(" \n")
        path = secret.parent / name
        with pytest.raises(towline.InvalidArgument, match=f"token_file.*{path}.*{cause}"):
            make_node(token_file=path)
