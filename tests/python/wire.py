"""The wire format, written from docs/internals/wire-format.md and sharing no code with the library.

It has no TLS, so over TCP a node with a token needs `encrypt=False` to welcome it.
"""

import hmac
import os
import pathlib
import socket
import struct

from support import PATIENCE

HELLO, CHALLENGE, PROOF, WELCOME, GOODBYE, HEARTBEAT, GET, GRANT, DENY, RELEASE, FETCH = range(1, 12)
INTRODUCE, _, ANNOUNCE, COMMIT, PROGRESS, SETTLE = range(13, 19)
REPORT = 37
REFUSED = 7
WAITING, RESERVED, COPIED, SHARED, FAILED = range(5)
DELIVERED, RETRYING, GIVEN_UP = range(3)
INLINE, MAPPED, ATTACH, FETCHED = range(4)
LEASE_ENDED, HELD, UNREADABLE, LENT, BYTES, RING, NO_RING = range(7)
NO_SLOT = 255


def text(value):
    return struct.pack("<I", len(value)) + value


def frame(kind, body=b""):
    return text(bytes([kind]) + body)


def manifest(shape):
    """Of one unnamed tensor of uint8."""
    tensor = text(b"") + struct.pack(f"<BBI{len(shape)}q", 1, 8, len(shape), *shape)
    return struct.pack("<?I", True, 1) + tensor + text(b"") + struct.pack("<I", 0)


def grant(request, shape, route, payload=b""):
    head = struct.pack("<Q", request) + manifest(shape) + bytes([route])
    return frame(GRANT, head + text(payload) + struct.pack("<IIQIQQ??", 0, 0, 0, 0, 0, 0, False, False))


class Goodbye(Exception):
    pass


class Wire:
    boot_id = pathlib.Path("/proc/sys/kernel/random/boot_id").read_bytes().strip()

    def __init__(self, connection):
        self.socket = connection
        self.socket.settimeout(PATIENCE)
        self.files = []

    @classmethod
    def to(cls, address):
        host, port = address.rsplit(":", 1)
        return cls(socket.create_connection((host, int(port))))

    @classmethod
    def to_neighbour(cls, incarnation):
        connection = socket.socket(socket.AF_UNIX)
        connection.connect(f"\0towline-{incarnation:x}")
        return cls(connection)

    def send(self, kind, body=b""):
        self.socket.sendall(frame(kind, body))

    def read(self, size):
        data = b""
        while len(data) < size:
            more, files, _, _ = socket.recv_fds(self.socket, size - len(data), 4)
            if not more:
                raise EOFError
            data += more
            self.files += [os.fdopen(file, "r+b") for file in files]
        return data

    def expect(self, kind):
        while True:
            message = self.read(struct.unpack("<I", self.read(4))[0])
            if message[0] == GOODBYE:
                raise Goodbye(message[6:][: struct.unpack_from("<I", message, 2)[0]].decode())
            if message[0] != HEARTBEAT:
                assert message[0] == kind
                return message[1:]

    def hello(self, token, ticket=0, versions=(2, 2), inspects=False, capabilities=0, later=b""):
        """Returns the proof that the node's challenge asks for."""
        local = self.socket.family == socket.AF_UNIX
        body = b"TOWL" + struct.pack("<HH", *versions) + text(bytes(32))
        body += struct.pack("<??QI", local, inspects, ticket, 60_000) + text(b"test:1")
        body += struct.pack("<??QI?", False, False, capabilities, 0, False) + later
        self.send(HELLO, body)
        challenge = self.expect(CHALLENGE)
        self.version, self.incarnation = struct.unpack_from("<HQ", challenge)
        self.transcript = (
            frame(HELLO, body) + frame(CHALLENGE, challenge) + (self.boot_id if local and token else b"")
        )
        return hmac.digest(token, b"towline dialer" + self.transcript, "sha256")

    def prove(self, token, **options):
        self.send(PROOF, text(self.hello(token, **options)))
        assert self.expect(PROOF) == text(hmac.digest(token, b"towline acceptor" + self.transcript, "sha256"))
        return self

    def handshake(self, token, **options):
        (self.ticket,) = struct.unpack_from("<Q", self.prove(token, **options).expect(WELCOME))
        return self

    def welcome(self, token):
        """Plays the acceptor, and returns all that the dialer sent."""
        hello, challenge = self.expect(HELLO), struct.pack("<HQ", 2, 7) + text(bytes(32)) + bytes([False])
        self.send(CHALLENGE, challenge)
        proof = self.expect(PROOF)
        mac = hmac.digest(
            token, b"towline acceptor" + frame(HELLO, hello) + frame(CHALLENGE, challenge), "sha256"
        )
        welcome = (
            struct.pack("<QI?QI?Q", 1, 60_000, False, 0, 0, False, 0) + text(b"a test has none") + bytes(9)
        )
        self.socket.sendall(frame(PROOF, text(mac)) + frame(WELCOME, welcome))
        return hello + proof

    def get(self, request, key, later=b""):
        body = (
            struct.pack("<Q", request) + text(key) + struct.pack("<????IQ", True, False, False, False, 0, 0)
        )
        self.send(GET, body + later)

    def ask(self, request, offset, length, takes_lent=False, slot=NO_SLOT):
        self.send(FETCH, struct.pack("<QQQ?BIQ", request, offset, length, takes_lent, slot, 0, 0))

    def answer(self, length):
        """The bytes that came on the socket, and the answer that ended them."""
        while (marker := self.read(1)[0]) in (RING, NO_RING):
            pass
        return (self.read(length), self.read(1)[0]) if marker == BYTES else (b"", marker)

    def fetch(self, request, offset, length, **options):
        self.ask(request, offset, length, **options)
        return self.answer(length)

    def announce(self, request, key, size, content=b""):
        names = text(key) + text(b"") + text(content)
        self.send(
            ANNOUNCE,
            struct.pack("<QQ", request, request)
            + names
            + manifest([size])
            + struct.pack("<I?", 60_000, False),
        )

    def progress(self):
        """The request and its step."""
        return struct.unpack_from("<Q8xB", self.expect(PROGRESS))

    def settle(self, request, verdict):
        self.send(SETTLE, struct.pack("<QB", request, verdict) + text(b"a reason"))
