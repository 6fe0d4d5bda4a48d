"""What a node counts, its metrics and its log."""

import json
import logging

import numpy as np
import pytest

import towline
import towline.metrics
import wire
from flight import Flight, until_caught
from support import (
    HOSTILE,
    HOSTILE_SHOWN,
    KIB,
    MIB,
    in_namespace,
    pattern,
    run_script,
    wait_for_stats,
    wait_until,
    with_helpers,
)
from wire import Wire


class TestStatistics:
    @pytest.mark.parametrize("size", [KIB, MIB])
    def test_both_ends_count_the_same_bytes(self, source, reader, path, size):
        offer = source.put("key", pattern(size))
        with pytest.raises(towline.InvalidArgument):
            reader.get(source.address, "key", out=bytearray(1))
        reader.get(source.address, "key", select=np.s_[: size // 2])
        offer.result()
        source.push(reader.address, "pushed", pattern(size)).result()
        moved = size // 2 + size
        assert (
            source.stats()["bytes_sent"][path.transport]
            == reader.stats()["bytes_received"][path.transport]
            == moved
        )
        assert [
            (name, peer["bytes_sent"], peer["bytes_received"])
            for name, peer in source.stats()["peers"].items()
        ] == [(reader.address, moved, 0)]
        assert reader.stats()["peers"][source.address]["bytes_received"] == moved

    @until_caught
    def test_a_peer_shows_what_it_holds_until_it_is_gone(self, spawn):
        flight = Flight(spawn)
        peer = flight.source.stats()["peers"][flight.reader.address]
        assert (peer["leases"], peer["bytes_leased"]) == (1, flight.buffer.array.size)
        flight.reader.kill()
        wait_for_stats(flight.source, peers={})

    def test_the_holders_are_what_cannot_be_evicted(self, source):
        held = source.empty(2 * MIB, "uint8"), source.keep("held", pattern(MIB))
        source.put(HOSTILE, pattern(3 * MIB))
        source.keep("cached", pattern(4 * MIB))
        wait_for_stats(source, cache_items=1)
        holders = [(one["use"], one["key"], one["bytes"]) for one in source.stats()["pool_holders"]]
        assert holders == [("offer", HOSTILE_SHOWN, 3 * MIB), ("tensor", "", 2 * MIB), ("kept", "held", MIB)]
        with pytest.raises(towline.PoolFull, match=r'kept "held" \(1 MiB\); '):
            source.empty(30 * MIB, "uint8", timeout=0)
        del held

    def test_a_duration_includes_the_wait_and_only_successes_count(self, source, reader):
        waiting = reader.get_async(source.address, "key")
        with pytest.raises(towline.Timeout):
            reader.get(source.address, "absent", timeout=0.11)
        source.put("key", b"x")
        waiting.result()
        times = reader.stats()["durations"]["get"]
        assert (times["buckets"]["0.1"], times["buckets"]["+Inf"]) == (0, 1)
        assert times["seconds"] >= 0.11

    def test_only_the_token_gets_the_report(self, make_node):
        node = make_node(token="secret", encrypt=False)
        with pytest.raises(wire.Goodbye, match="token is wrong"):
            Wire.to(node.address).handshake(b"guess", inspects=True)
        inspector = Wire.to(node.address).handshake(b"secret", inspects=True)
        report = json.loads(inspector.expect(wire.REPORT)[4:])
        assert report.keys() == node.stats().keys()
        assert (report["incarnation"], report["sessions"]) == (inspector.incarnation, 0)
        assert "secret" not in str(report)
        with pytest.raises(EOFError):
            inspector.read(1)

    @pytest.mark.parametrize(("isolate", "told"), [(False, "key"), (True, "")])
    def test_an_isolated_node_tells_no_keys(self, make_node, isolate, told):
        node = make_node(token="secret", encrypt=False, isolate=isolate)
        node.put("key", b"x")
        inspector = Wire.to(node.address).handshake(b"secret", inspects=True)
        assert json.loads(inspector.expect(wire.REPORT)[4:])["pool_holders"][0]["key"] == told
        assert node.stats()["pool_holders"][0]["key"] == "key"


class TestMetrics:
    def test_by_default_they_cover_the_open_nodes(self, source, reader):
        reader.close()
        found = {
            one.labels["node"] for family in towline.metrics.Collector().collect() for one in family.samples
        }
        assert source.address in found
        assert reader.address not in found

    def test_processes_share_a_range_of_ports(self):
        script = """
            import os, towline, towline.metrics
            from series import nodes_on, scrape
            from towline.compat.mooncake import TransferEngine

            os.environ["TOWLINE_METRICS_LISTEN"] = "127.0.0.1:9400-9401"
            taken = towline.metrics.serve("9400")
            engines = [TransferEngine(), TransferEngine()]
            for engine in engines:
                engine.initialize("127.0.0.1", "P2PHANDSHAKE", "tcp", "")
            print(taken, len(nodes_on(scrape("127.0.0.1:9401"))))
            try:
                towline.metrics.serve(9401)
            except towline.Unavailable as error:
                print(error)
        """
        printed = run_script(with_helpers(script), prefix=in_namespace())
        assert printed.startswith(
            "127.0.0.1:9400 2\ncannot serve metrics on 127.0.0.1:9401: the port is taken"
        )


class TestLog:
    def test_it_is_quiet_when_all_is_well(self):
        script = """
            import logging, towline
            logging.basicConfig(level=logging.INFO)
            for transport in ("shm", "tcp"):
                options = {"pool": "4MiB", "transport": transport}
                with towline.Node(pool="4MiB") as source, towline.Node(**options) as reader:
                    source.put("key", bytes(1 << 20))
                    reader.get(source.address, "key")
                    print(source.push(reader.address, "key", bytes(1 << 20)).result()[reader.address])
        """
        assert run_script(script) == "copied\ncopied"

    def test_debug_follows_the_peers_and_their_words_stay_text(self, source, reader, caplog):
        caplog.set_level(logging.DEBUG, "towline")
        source.put("key", b"x")
        reader.get(source.address, "key")
        Wire.to(source.address).handshake(b"").send(wire.GOODBYE, b"\5" + wire.text(HOSTILE.encode()))
        wait_until(
            lambda: f"{source.address} has ended its session with test:1: {HOSTILE_SHOWN}" in caplog.messages
        )
        assert f"{reader.address} reaches {source.address} over shm" in caplog.text

    def test_a_silent_peer_is_a_warning(self, make_node, caplog):
        silent = Wire.to(make_node(peer_timeout=0.2).address).handshake(b"")
        wait_until(lambda: "test:1: the peer was silent for" in caplog.text)
        silent.socket.close()

    def test_a_strangers_words_stay_out_of_it(self, make_node, caplog):
        node = make_node(token="secret")
        stranger = Wire.to(node.address)
        stranger.hello(b"guess")
        stranger.send(wire.GOODBYE, bytes([wire.REFUSED]) + wire.text(b"call this number"))
        wait_until(lambda: node.address in caplog.text)
        assert "out of turn" in caplog.text
        assert "call this number" not in caplog.text

    def test_wrong_tokens_and_versions_give_one_warning_and_other_strangers_none(self, make_node, caplog):
        node = make_node(token="secret")
        Wire.to(node.address).socket.sendall(b"GET / HTTP/1.1\r\n\r\n")
        wait_for_stats(node, connections_rejected=1)
        for options in ({}, {}, {"versions": (8, 9)}):
            with pytest.raises(wire.Goodbye):
                Wire.to(node.address).handshake(b"guess", **options)
        wait_until(lambda: node.address in caplog.text)
        (line,) = (line for line in caplog.messages if node.address in line)
        assert "has refused a node at 127.0.0.1, and told it: the token is wrong" in line
