"""Nodes with a token use TLS: what someone on the path can read, alter, repeat or turn off."""

import contextlib
import ctypes
import hmac
import json
import struct

import numpy as np
import pytest

import towline
import wire
from relay import Relay
from support import KIB, MIB, pattern, run_script, same, wait_for_stats
from wire import Wire

TOKEN = "a shared secret"
MARK = b"a private prompt"
# One fits in a session's messages, and one takes data connections.
SMALL, LARGE = MARK * 4, MARK * (256 * KIB)


@pytest.fixture
def node(make_node):
    return lambda **options: make_node(**{"token": TOKEN, "transport": "tcp", **options})


class Tap:
    """On the way to a node. `alter(chunk, answers, offset)` gives what to pass on."""

    def __init__(self, target, alter):
        self.streams = []
        self._alter = alter
        host, port = target.address.split(":")
        self.relay = Relay((host, int(port)), self._forward)
        self.address = f"127.0.0.1:{self.relay.port}"

    def _forward(self, source, sink, answers):
        self.streams.append((answers, seen := bytearray()))
        with contextlib.suppress(OSError):
            while chunk := source.recv(MIB):
                offset = len(seen)
                seen += chunk
                sink.sendall(self._alter(chunk, answers, offset))
        sink.shutdown(2)

    def has_seen(self, words):
        return any(words in seen for _, seen in self.streams)


@pytest.fixture
def tap(request):
    def make(target, alter=lambda chunk, *_: chunk):
        made = Tap(target, alter)
        request.addfinalizer(made.relay.close)
        return made

    return make


def flipping(position, in_answers):
    """Flips a bit at that position of each connection."""

    def alter(chunk, answers, offset):
        altered = bytearray(chunk)
        if answers == in_answers and 0 <= position - offset < len(chunk):
            altered[position - offset] ^= 1
        return altered

    return alter


def is_encrypted(node):
    (peer,) = node.stats()["peers"].values()
    return peer["encrypted"]


@pytest.mark.parametrize("at_source", [True, False])
@pytest.mark.parametrize("at_reader", [True, False])
@pytest.mark.parametrize("data", [SMALL, LARGE], ids=["small", "large"])
def test_the_path_reads_nothing_unless_both_ends_say_so(node, tap, at_source, at_reader, data):
    source, reader = node(encrypt=at_source), node(encrypt=at_reader)
    path = tap(source)
    source.put("a private key", data)
    assert bytes(reader.get(path.address, "a private key")) == data
    assert is_encrypted(source) == is_encrypted(reader) == (at_source or at_reader)
    reader.push(path.address, "pushed", data).result()
    assert bytes(source.take("pushed")) == data
    assert path.has_seen(MARK) == path.has_seen(b"a private key") == (not at_source and not at_reader)
    assert not path.has_seen(TOKEN.encode())


def test_it_is_on_by_default_and_has_a_variable(node, monkeypatch):
    def encrypts():
        source, reader = node(), node()
        source.put("key", SMALL)
        reader.get(source.address, "key")
        return is_encrypted(reader)

    assert encrypts()
    monkeypatch.setenv("TOWLINE_ENCRYPT", "0")
    assert not encrypts()


@pytest.mark.parametrize("options", [{"token": None}, {"transport": "shm"}], ids=["no token", "shm"])
def test_the_statistics_do_not_claim_it_where_it_is_not(node, options):
    source, reader = node(**options), node(**options)
    source.put("key", SMALL)
    reader.get(source.address, "key")
    assert not is_encrypted(source)
    assert not is_encrypted(reader)


def test_strided_memory_and_pages_arrive_exactly(node):
    source, reader = node(), node()
    rows = pattern(8 * MIB).reshape(-1, 4 * KIB)
    for key, part in {"short runs": np.s_[:, :100], "pages": np.s_[::2], "whole": np.s_[:]}.items():
        out = np.zeros_like(rows)
        source.put(key, rows[part], copy=False)
        reader.get(source.address, key, out=out[part])
        assert same(out[part], rows[part])


def test_the_statistics_of_top_and_doctor_are_encrypted_too(node, tap):
    source = node()
    source.put("a private key", SMALL)
    path = tap(source)
    assert "a private key" in towline._core.inspect(path.address, {"token": TOKEN})
    assert not path.has_seen(b"a private key")


@pytest.mark.parametrize(
    ("data", "position"), [(MARK * KIB, 8 * KIB), (LARGE, 100 * KIB)], ids=["small", "large"]
)
def test_an_altered_byte_never_lands(node, tap, data, position):
    source, reader = node(), node()
    source.put("key", data, readers=2)
    out = np.zeros(len(data), np.uint8)
    with pytest.raises((towline.PeerLost, towline.Timeout)):
        reader.get(tap(source, flipping(position, True)).address, "key", out=out, timeout=2)
    assert np.all((out == 0) | (out == np.frombuffer(data, np.uint8)))
    assert bytes(reader.get(source.address, "key")) == data


def test_an_altered_session_says_so(node, tap):
    source = node()
    source.put("key", MARK * KIB)
    with pytest.raises(towline.PeerLost, match="altered their traffic") as raised:
        node().get(tap(source, flipping(8 * KIB, True)).address, "key")
    assert raised.value.reason == "encryption"


def test_a_recorded_session_cannot_be_played_again(node, tap):
    target = node()
    path = tap(target)
    node().push(path.address, "key", SMALL).result()
    assert bytes(target.take("key")) == SMALL
    (recorded,) = (bytes(seen) for answers, seen in path.streams if not answers)
    stranger = Wire.to(target.address)
    stranger.socket.sendall(recorded)
    wait_for_stats(target, connections_rejected=1)
    assert target.stats()["deliveries"] == 0


@pytest.mark.parametrize(("at_source", "at_reader"), [(True, True), (True, False), (False, True)])
def test_nobody_on_the_path_can_turn_it_off(node, tap, at_source, at_reader):
    def say_no(chunk, answers, offset):
        """The flag ends a Challenge. In a Hello, the capabilities, the round and one flag follow it."""
        at = len(chunk) - (1 if answers else 14)
        return chunk[:at] + b"\0" + chunk[at + 1 :] if offset == 0 else chunk

    source = node(encrypt=at_source)
    source.put("key", SMALL)
    path = tap(source, say_no)
    with pytest.raises(towline.Refused):
        node(encrypt=at_reader).get(path.address, "key", timeout=5)
    assert not path.has_seen(b"key")


def test_a_holder_of_the_token_gets_nothing_in_the_clear_from_a_node_that_encrypts(node):
    source = node()
    source.put("key", SMALL)
    peer = Wire.to(source.address).prove(TOKEN.encode())
    assert peer.read(2) == b"\x16\x03"  # A record of TLS's handshake.
    peer.get(1, b"key")
    answer = b""
    with contextlib.suppress(ConnectionError):
        while more := peer.socket.recv(MIB):
            answer += more
    wait_for_stats(source, connections_rejected=1)
    assert MARK not in answer


def test_a_stranger_gets_nothing_that_depends_on_the_token(node):
    def answers(token):
        stranger = Wire.to(node(token=token).address)
        stranger.send(wire.PROOF, wire.text(stranger.hello(b"a guess")))
        rest = b"".join(iter(lambda: stranger.socket.recv(MIB), b""))
        # Beside its random incarnation and nonce, a Challenge has only the version and the flag.
        return stranger.version, stranger.transcript[-1], rest

    assert answers("one token") == answers("another token")


@pytest.mark.parametrize("encrypt", [True, False])
def test_a_wrong_token_is_named(node, encrypt):
    source = node(encrypt=encrypt)
    with pytest.raises(towline.Refused, match="the token is wrong") as raised:
        node(token="a guess").get(source.address, "key")
    assert (raised.value.reason, raised.value.hint) == (
        "token",
        "give both nodes the same token or TOWLINE_TOKEN",
    )


def test_it_is_the_tls_that_the_wire_format_describes(node):
    """Through OpenSSL's own socket layer, which shares nothing with the node's."""
    ssl = ctypes.CDLL("libssl.so.3")
    for name in "TLS_server_method", "SSL_CTX_new", "SSL_new", "SSL_get_current_cipher":
        getattr(ssl, name).restype = ctypes.c_void_p
    ssl.SSL_get_version.restype = ssl.SSL_CIPHER_get_name.restype = ctypes.c_char_p
    peer = Wire.to(node().address).prove(TOKEN.encode(), inspects=True)
    peer.socket.settimeout(None)

    @ctypes.CFUNCTYPE(ctypes.c_uint, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p, ctypes.c_uint)
    def find_key(_connection, identity, key, _room):
        ctypes.memmove(key, hmac.digest(TOKEN.encode(), b"towline key" + peer.transcript, "sha256"), 32)
        return 32 if identity == b"towline" else 0

    context = ctypes.c_void_p(ssl.SSL_CTX_new(ctypes.c_void_p(ssl.TLS_server_method())))
    ssl.SSL_CTX_set_psk_server_callback(context, find_key)
    ssl.SSL_CTX_set_num_tickets(context, ctypes.c_size_t(0))
    server = ctypes.c_void_p(ssl.SSL_new(context))
    ssl.SSL_set_fd(server, peer.socket.fileno())
    assert ssl.SSL_accept(server) == 1
    cipher = ssl.SSL_CIPHER_get_name(ctypes.c_void_p(ssl.SSL_get_current_cipher(server)))
    assert (ssl.SSL_get_version(server), cipher) == (b"TLSv1.3", b"TLS_AES_128_GCM_SHA256")
    negotiated_group, p256 = 134, 415
    assert ssl.SSL_ctrl(server, negotiated_group, ctypes.c_long(0), None) == p256
    frames, room = b"", ctypes.create_string_buffer(64 * KIB)
    while (count := ssl.SSL_read(server, room, len(room))) > 0:
        frames += room.raw[:count]
    ssl.SSL_free(server)
    ssl.SSL_CTX_free(context)
    report = frames[4 + struct.unpack_from("<I", frames)[0] :]
    assert json.loads(report[9:])["incarnation"] == peer.incarnation


def test_a_process_can_fork_and_exit_in_the_middle_of_it():
    script = """
        import os, threading, towline
        def exchange():
            with towline.Node(token="t", transport="tcp", pool="8MiB", prefault=False) as node:
                node.put("key", bytes(1 << 20))
                return len(bytes(node.get(node.address, "key")))
        def repeat():
            while True:
                exchange()
        threading.Thread(target=repeat, daemon=True).start()
        for _ in range(10):
            if (child := os.fork()) == 0:
                os._exit(exchange() >> 20)
            print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), end="", flush=True)
    """
    assert run_script(script) == "1" * 10


def test_the_hosts_settings_for_tls_change_nothing(node, tmp_path):
    (tmp_path / "openssl.cnf").write_text(
        "openssl_conf = top\n[top]\nssl_conf = all\n[all]\nsystem_default = tls\n[tls]\n"
        "MaxProtocol = TLSv1.2\nProtocol = -TLSv1.3\nCiphersuites = TLS_AES_256_GCM_SHA384\n"
        "CipherString = DEFAULT@SECLEVEL=5\nGroups = ffdhe8192\nSignatureAlgorithms = RSA+SHA1\n"
        "RecordPadding = 16384\nVerifyMode = Require\n"
    )
    script = f"""
        import ssl, sys, towline
        print(ssl.create_default_context().maximum_version.name)
        node = towline.Node(token={TOKEN!r}, transport="tcp", pool="8MiB")
        print(len(bytes(node.get(sys.argv[1], "key"))), node.stats()["peers"][sys.argv[1]]["encrypted"])
        node.put("own", b"abc")
        print(bytes(node.get(node.address, "own")))
    """
    source = node()
    source.put("key", LARGE)
    printed = run_script(script, source.address, prefix=["env", f"OPENSSL_CONF={tmp_path}/openssl.cnf"])
    assert printed.split() == ["TLSv1_2", str(len(LARGE)), "True", "b'abc'"]
