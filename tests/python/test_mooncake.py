"""The drop-in for Mooncake's engine, as its callers use it."""

import concurrent.futures
import json
import mmap
import os
import socket
import types
from unittest import mock

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import towline
from support import (
    KIB,
    MIB,
    SANITIZED,
    free_port,
    in_namespace,
    pattern,
    run_script,
    wait_for_stats,
    wait_until,
)
from towline.compat import _topology
from towline.compat.mooncake import Read, TransferEngine, TransferNotify, Write

SIZE = 4 * MIB


@pytest.fixture
def pair(make_engine):
    """An engine with a pattern in its memory, and a peer with zeros."""
    here, there = make_engine(), make_engine()
    mine, theirs = pattern(SIZE), np.zeros(SIZE, np.uint8)
    return types.SimpleNamespace(
        engine=here,
        peer=there,
        name=there.address,
        mine=mine,
        theirs=theirs,
        a=here.hold(mine),
        b=there.hold(theirs),
    )


def finish(engine, batch_id):
    statuses = []
    wait_until(lambda: statuses.append(engine.transfer_check_status(batch_id)) or statuses[-1])
    return statuses[-1]


class TestTransfers:
    @pytest.mark.parametrize("size", [1, 64 * KIB, 64 * KIB + 1, SIZE - 3])
    def test_a_write_and_a_read_are_exact(self, path, pair, size):
        assert pair.engine.transfer_sync_write(pair.name, pair.a + 1, pair.b + 2, size) == 0
        assert np.array_equal(pair.theirs, np.pad(pair.mine[1 : size + 1], (2, SIZE - size - 2)))
        back = np.zeros(size, np.uint8)
        assert pair.engine.transfer_sync_read(pair.name, pair.engine.hold(back), pair.b + 2, size) == 0
        assert np.array_equal(back, pair.mine[1 : size + 1])
        route = path.caller_route if size > 64 * KIB else "inline"
        for engine in (pair.engine, pair.peer):
            assert engine.stats()["bytes_by_route"] == {route: size}
            wait_for_stats(engine, offers=0, pushes=0, gets=0, leases=0)

    @settings(max_examples=30, deadline=None, suppress_health_check=[HealthCheck.function_scoped_fixture])
    @given(st.integers(0, 2**32), st.sampled_from([16, 256, 4 * KIB]), st.integers(0, 1024), st.booleans())
    def test_any_batch_lands_where_its_lists_say(self, path, pair, seed, slot, count, as_arrays):
        dice = np.random.default_rng(seed)
        here, there = (dice.permutation(1024)[:count].astype(np.uint64) * slot for _ in range(2))
        if seed % 2:
            there.sort()
        lengths = dice.choice(np.array([0, 1, slot, slot], np.uint64), count)
        pair.theirs[:] = 0
        expected = np.zeros(SIZE, np.uint8)
        for source, target, length in zip(here, there, lengths, strict=True):
            expected[target : target + length] = pair.mine[source : source + length]
        lists = here + pair.a, there + pair.b, lengths
        if as_arrays:
            assert pair.engine.batch_transfer_sync_write_arrays(pair.name, *lists) == 0
        else:
            assert pair.engine.batch_transfer_sync_write(pair.name, *(one.tolist() for one in lists)) == 0
        assert np.array_equal(pair.theirs, expected)

    @pytest.mark.parametrize("opcode", [Read, Write])
    def test_a_quarter_of_a_million_pieces(self, path, make_engine, opcode):
        # Under a sanitizer, the target would need longer for the list than a permit lasts.
        count, size = 16_384 if SANITIZED else 262_144, 512
        source, target = pattern(count * size), np.zeros(count * size, np.uint8)
        giver, taker = make_engine(), make_engine()
        order = np.random.default_rng(1).permutation(count).astype(np.uint64)
        sources = giver.hold(source) + order * size
        targets = taker.hold(target) + np.arange(count, dtype=np.uint64)[::-1] * size
        caller, *call = (
            (giver, taker.address, sources, targets)
            if opcode == Write
            else (taker, giver.address, targets, sources)
        )
        assert caller.batch_transfer_sync(*call, [size] * count, opcode) == 0
        assert np.array_equal(target.reshape(count, size)[::-1], source.reshape(count, size)[order])

    def test_many_threads_share_an_engine(self, path, pair):
        def write(part):
            at, size = part * 128 * KIB, 128 * KIB
            pieces = [(at, 100), (at + 100, size - 100)]
            return [pair.engine.transfer_sync_write(pair.name, pair.a + a, pair.b + a, n) for a, n in pieces]

        with concurrent.futures.ThreadPoolExecutor(10) as threads:
            assert list(threads.map(write, range(32))) == [[0, 0]] * 32
        assert np.array_equal(pair.theirs, pair.mine)

    def test_an_engine_reaches_itself(self, path, pair):
        copy = np.zeros(SIZE, np.uint8)
        assert pair.engine.transfer_sync_write(pair.engine.address, pair.a, pair.engine.hold(copy), SIZE) == 0
        assert np.array_equal(copy, pair.mine)

    def test_asynchronous_batches(self, path, pair):
        engine, half = pair.engine, SIZE // 2
        first = engine.transfer_submit_write(pair.name, pair.a, pair.b, half)
        second = engine.batch_transfer_async_write(pair.name, [pair.a + half], [pair.b + half], [half])
        assert 0 < first < 2**63
        assert engine.get_batch_transfer_status([first, second]) == 0
        assert np.array_equal(pair.theirs, pair.mine)
        pair.mine[:] = 0
        assert finish(engine, engine.batch_transfer_async_read(pair.name, [pair.a], [pair.b], [SIZE])) == 1
        assert np.array_equal(pair.mine, pattern(SIZE))

    def test_a_notification_follows_only_a_success(self, pair):
        note = TransferNotify("naïve\n", "done")
        assert pair.engine.transfer_sync(pair.name, pair.a, 8, 8, Write, note) == -1
        assert pair.peer.get_notifies() == []
        assert pair.engine.transfer_sync(pair.name, pair.a, pair.b, 8, Write, note) == 0
        assert pair.engine.batch_transfer_sync(pair.name, [pair.a], [pair.b], [8], Read, notify=note) == 0
        assert pair.peer.get_notifies() == [note, note]
        assert pair.peer.get_notifies() == []

    def test_managed_buffers(self, pair):
        mine, theirs = pair.engine.allocate_managed_buffer(100), pair.peer.allocate_managed_buffer(100)
        assert pair.engine.write_bytes_to_buffer(mine, b"\xff\0bytes and more", 7) == 0
        assert pair.engine.transfer_sync_write(pair.name, mine, theirs, 7) == 0
        assert pair.peer.read_bytes_from_buffer(theirs, 7) == b"\xff\0bytes"
        assert pair.peer.free_managed_buffer(theirs, 100) == 0
        assert pair.engine.transfer_sync_write(pair.name, mine, theirs, 7) == -1
        assert pair.peer.free_managed_buffer(theirs, 100) == -1

    def test_probes(self, pair):
        pair.peer.hold(pattern(8))
        assert pair.engine.send_probe(pair.name) == 0
        assert pair.engine.get_first_buffer_address(pair.name) == pair.b


class TestBadInput:
    @pytest.mark.parametrize("opcode", [Read, Write])
    @pytest.mark.parametrize(
        ("second", "cause"),
        [
            (lambda a, b: ([a], [b + SIZE - 1], [2]), "of the peer are not all in registered memory"),
            (lambda a, b: ([a], [8], [1]), "of the peer are not all in registered memory"),
            (lambda a, b: ([8], [b], [1]), "of this process are not all in registered memory"),
            (lambda a, b: ([a + SIZE - 1], [b], [2]), "of this process are not all in registered memory"),
            (lambda a, b: ([a], [b], [2**64 - 1]), "reach outside any memory"),
            (lambda a, b: ([a], [2**64 - 1], [2]), "reach outside any memory"),
            (lambda a, b: ([a], [], [1]), "unequal"),
            (lambda a, b: ([a], [b], []), "unequal"),
        ],
    )
    def test_a_bad_piece_moves_nothing(self, pair, caplog, opcode, second, cause):
        lists = [
            [*good, *bad]
            for good, bad in zip([[pair.a], [pair.b], [99]], second(pair.a, pair.b), strict=True)
        ]
        assert pair.engine.batch_transfer_sync(pair.name, *lists, opcode) == -1
        batch_id = pair.engine.batch_transfer_async(pair.name, *lists, opcode)
        assert batch_id == 0 or finish(pair.engine, batch_id) == -1
        assert [cause in message for message in caplog.messages] == [True, True]
        assert not pair.theirs.any()
        assert np.array_equal(pair.mine, pattern(SIZE))

    @pytest.mark.parametrize("length", [-1, 2**64, 1.5, "1", None])
    def test_a_length_that_is_no_size_raises(self, pair, length):
        with pytest.raises(TypeError):
            pair.engine.transfer_sync_write(pair.name, pair.a, pair.b, length)

    def test_a_spent_or_unknown_batch_id(self, pair, caplog):
        batch_id = pair.engine.transfer_submit_write(pair.name, pair.a, pair.b, 1)
        assert finish(pair.engine, batch_id) == 1
        for bad in (batch_id, 0, 12345):
            assert pair.engine.transfer_check_status(bad) == -1
            assert pair.engine.get_batch_transfer_status([bad]) == -1
        assert ["is spent" in message for message in caplog.messages] == [True] * 6

    @pytest.mark.parametrize(
        ("name", "cause"), [("127.0.0.1:1", "nobody listens"), ("bad\nname", "not an address")]
    )
    def test_an_unknown_peer_fails_at_once(self, make_engine, caplog, name, cause):
        engine = make_engine(MC_TRANSFER_TIMEOUT=3600)
        a = engine.hold_pattern(8)
        assert engine.transfer_sync_write(name, a, a, 8) == engine.transfer_sync_read(name, a, a, 8) == -1
        assert engine.batch_transfer_sync_read(name, [], [], []) == engine.send_probe(name) == -1
        assert engine.transfer_submit_write(name, a, a, 8) == engine.get_first_buffer_address(name) == 0
        assert [cause in message and "\n" not in message for message in caplog.messages] == [True] * 6

    def test_registration_is_all_or_nothing(self, make_engine, caplog):
        engine, array = make_engine(), pattern(8)
        a = array.ctypes.data
        assert engine.batch_register_memory([a, a], [8, 0]) == engine.batch_register_memory([a], []) == -1
        assert engine.stats()["registered_bytes"] == 0
        assert engine.register_memory(a, 8) == 0
        assert engine.batch_unregister_memory([a + 1, a]) == -3
        assert engine.stats()["registered_bytes"] == 0
        assert len(caplog.messages) == 3

    def test_what_is_not_host_memory_is_never_touched(self, make_engine, caplog):
        """A GPU's addresses look like this to the host: reserved, with no right of access."""
        import ctypes

        engine, reserved = make_engine(), mmap.mmap(-1, 3 * mmap.PAGESIZE)
        start = ctypes.addressof(ctypes.c_char.from_buffer(reserved))
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(start + mmap.PAGESIZE), mmap.PAGESIZE, 0) == 0
        assert engine.register_memory(start, len(reserved)) == engine.register_memory(8, 8) == -1
        assert engine.register_memory(start, 8, "npu:0") == engine.write_bytes_to_buffer(8, b"x", 1) == -1
        assert ["CUDA memory" in message for message in caplog.messages] == [True] * 4
        with pytest.raises(towline.InvalidArgument, match="host memory"):
            engine.read_bytes_from_buffer(start + mmap.PAGESIZE, 1)

    @pytest.mark.parametrize("kind", ["write", "read"])
    def test_a_failure_on_a_stream_raises(self, pair, caplog, kind):
        one, batch = (getattr(pair.engine, f"{form}transfer_{kind}_on_cuda") for form in ("", "batch_"))
        with pytest.raises(RuntimeError, match="unequal"):
            batch(pair.name, [pair.a], [], [1])
        with pytest.raises(RuntimeError, match="TypeError"):
            one(pair.name, pair.a, pair.b, 1, stream_ptr=-1)
        with pytest.raises(RuntimeError):
            one(pair.name, pair.a, 8, 1)
        assert len(caplog.messages) == 3

    def test_read_only_memory_is_only_read(self, pair, caplog):
        frozen = np.frombuffer(mmap.mmap(-1, 4096, prot=mmap.PROT_READ), np.uint8)
        b = pair.peer.hold(frozen)
        assert pair.engine.transfer_sync_write(pair.name, pair.a, b, 8) == -1
        assert "read-only" in caplog.text
        assert pair.engine.transfer_sync_read(pair.name, pair.a, b, 8) == 0

    def test_a_native_node_exposes_nothing(self, pair, source):
        array = pattern(8)
        source.register(array)
        assert pair.engine.transfer_sync_read(source.address, pair.a, array.ctypes.data, 8) == -1

    def test_a_wrong_token_is_refused(self, make_engine, caplog):
        assert make_engine(token="one").send_probe(make_engine(token="two").address) == -1
        assert "the token is wrong" in caplog.text

    def test_calls_before_initialize(self, caplog):
        engine = TransferEngine()
        assert engine.register_memory(8, 8) == engine.transfer_sync_write("a:1", 8, 8, 8) == -1
        assert (engine.get_rpc_port(), engine.get_notifies()) == (0, [])
        assert ["not initialised" in message for message in caplog.messages] == [True, True]

    def test_what_cannot_be_imitated_says_what_to_do(self, make_engine, caplog):
        assert TransferEngine().initialize("127.0.0.1", "etcd://127.0.0.1:2379", "tcp", "") == -1
        assert "pass 'P2PHANDSHAKE'" in caplog.text
        engine = make_engine()
        for name in ("get_engine", "get_engine_ptr"):
            with pytest.raises(towline.Unavailable, match="make its own"):
                getattr(engine, name)()
        assert not hasattr(engine, "get_engine_ptr")

    def test_memory_that_peers_must_not_reach_is_not_registered(self, pair, caplog):
        private = pattern(8)
        assert pair.peer.register_memory(private.ctypes.data, 8, remote_accessible=False) == -1
        assert "remote_accessible is False" in caplog.text
        assert pair.engine.transfer_sync_read(pair.name, pair.a, private.ctypes.data, 8) == -1
        assert pair.peer.register_memory(private.ctypes.data, 8, "*", True) == 0

    def test_an_unknown_address_does_not_hide_that_other_memory_is_not_free(self, make_engine):
        stuck = mock.Mock(**{"result.side_effect": towline.Unfenced("the device is stuck")})
        engine = make_engine()
        engine._engine_node._raw = mock.Mock(**{"withdraw.side_effect": [towline.NotFound("unknown"), stuck]})
        assert engine.batch_unregister_memory([8, 16]) == -1

    def test_unregistering_as_python_exits_is_no_error(self):
        code = """
            import atexit
            atexit.register(lambda: print(engine.unregister_memory(address)))
            from towline.compat.mooncake import TransferEngine
            engine = TransferEngine()
            engine.initialize("127.0.0.1", "P2PHANDSHAKE", "tcp", "")
            address = engine.allocate_managed_buffer(8)
        """
        assert run_script(code) == "0"

    def test_a_forked_child_fails_and_leaves_the_parent_alone(self, pair):
        if (child := os.fork()) == 0:
            os._exit(pair.engine.transfer_sync_write(pair.name, pair.a, pair.b, 8) & 0xFF)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 255
        assert pair.engine.transfer_sync_write(pair.name, pair.a, pair.b, 8) == 0


class TestSettings:
    @pytest.mark.parametrize(("options", "transport"), [({}, "shm"), ({"MC_FORCE_TCP": 0}, "tcp")])
    def test_one_host_uses_shared_memory_unless_tcp_is_forced(self, make_engine, options, transport):
        engine, peer = make_engine(**options), make_engine()
        assert engine.send_probe(peer.address) == 0
        assert engine.stats()["peers"][peer.address]["transport"] == transport

    def test_rdma_falls_back_with_one_warning(self, caplog):
        engines = TransferEngine(), TransferEngine()
        for engine, protocol in zip(engines, ("rdma", " RDMA "), strict=True):
            assert engine.initialize("localhost", "P2PHANDSHAKE", protocol, "") == 0
        status = engines[0].stats()["rdma"]
        expected = [True] if status.startswith("unavailable") else []
        assert [status in message for message in caplog.messages] == expected

    def test_an_absent_nic_gives_one_warning_and_no_rdma(self, caplog):
        engine = TransferEngine()
        assert engine.initialize("localhost", "P2PHANDSHAKE", "rdma", "absent_0") == 0
        wait_until(lambda: caplog.messages)
        assert ["RDMA is off" in message for message in caplog.messages] == [True]
        assert json.loads(engine.get_local_topology("absent_0"))["cpu:0"] == [[], []]

    def test_rdma_that_is_named_in_towlines_variable_never_falls_back(self, monkeypatch, caplog):
        monkeypatch.setenv("TOWLINE_TRANSPORT", "rdma")
        assert TransferEngine().initialize("localhost", "P2PHANDSHAKE", "rdma", "absent_0") == -1
        assert "transport is rdma, but" in caplog.text

    @pytest.mark.parametrize(
        ("nics", "variables", "expected"),
        [
            ("a, b", {}, {"device_name": ["a", "b"]}),
            ("a", {"TOWLINE_DEVICE_NAME": "b"}, {"device_name": ["a"]}),
            ("", {"MC_TE_FILTERS": " a , b ,"}, {"device_name": ["a", "b"]}),
            ("a,b", {"MC_TE_FILTERS": "b,c"}, {"device_name": ["b"]}),
            ("a", {"MC_TE_FILTERS": "b"}, {"device_name": ["a"]}),
            ("", {"MC_TE_FILTERS": "a", "TOWLINE_DEVICE_NAME": "b"}, {}),
            ("", {"MC_GID_INDEX": "0", "NCCL_IB_GID_INDEX": "3"}, {"gid_index": 0}),
            ("", {"NCCL_IB_GID_INDEX": "3"}, {"gid_index": 3}),
            ("", {"MC_GID_INDEX": "1", "TOWLINE_GID_INDEX": "3"}, {}),
            ("", {"MC_IB_TC": "106", "MC_IB_SL": " 3"}, {"traffic_class": 106, "service_level": 3}),
            ("", {"MC_IB_TC": "high", "MC_IB_SL": "16", "MC_GID_INDEX": "-1"}, {}),
        ],
    )
    def test_the_fabrics_settings_reach_the_node(self, monkeypatch, nics, variables, expected):
        given, start = {}, towline.Node.__init__

        def record(node, **options):
            given.update(options)
            start(node, **options)

        monkeypatch.setattr(towline.Node, "__init__", record)
        monkeypatch.delenv("NCCL_IB_GID_INDEX", raising=False)
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        assert TransferEngine().initialize("127.0.0.1", "P2PHANDSHAKE", "tcp", nics) == 0
        del given["listen"], given["address_setting"], given["pool"], given["device"]
        assert given == {"device_name": None, **expected}

    def test_the_topology_sorts_nics_by_numa_node(self, monkeypatch, tmp_path):
        for node, nic in enumerate("ab"):
            (tmp_path / f"devices/system/node/node{node}").mkdir(parents=True)
            (device := tmp_path / f"class/infiniband/{nic}/device").mkdir(parents=True)
            (device / "numa_node").write_text(f"{node}\n")
        monkeypatch.setattr(_topology, "SYS", tmp_path)
        assert _topology.by_numa_node(["a", "b:2", "virtual"]) == {
            "cpu:0": [["a"], ["b:2", "virtual"]],
            "cpu:1": [["b:2"], ["a", "virtual"]],
        }

    def test_ports_come_from_the_range(self):
        code = """
            import logging, os
            from towline.compat.mooncake import TransferEngine
            logging.disable()
            def start():
                engine = TransferEngine()
                code = engine.initialize("127.0.0.1", "P2PHANDSHAKE", "tcp", "")
                return code, engine.get_rpc_port(), engine
            assert 15000 <= start()[1] <= 17000
            os.environ.update(MC_MIN_RPC_PORT=" 20000", MC_MAX_RPC_PORT="", TOWLINE_LISTEN="127.0.0.1")
            assert 20000 <= start()[1] <= 22000
            os.environ["MC_MAX_RPC_PORT"] = "20002"
            print(sorted(started[:2] for started in [start() for _ in range(4)]))
            os.environ["MC_MAX_RPC_PORT"] = "9"
            assert 15000 <= start()[1] <= 17000
            os.environ["TOWLINE_LISTEN"] = "[::1]:7000"
            assert start()[1] == 7000
        """
        assert run_script(code, prefix=in_namespace()) == "[(-1, 0), (0, 20000), (0, 20001), (0, 20002)]"

    @pytest.mark.parametrize(("listen", "is_named"), [("", True), ("127.0.0.1:{}", False)])
    def test_a_full_range_of_one_port_names_its_variables(self, monkeypatch, caplog, listen, is_named):
        with socket.create_server(("127.0.0.1", 0)) as first, socket.create_server(("127.0.0.1", 0)) as other:
            for name in ("MC_MIN_RPC_PORT", "MC_MAX_RPC_PORT"):
                monkeypatch.setenv(name, str(first.getsockname()[1]))
            monkeypatch.setenv("TOWLINE_LISTEN", listen.format(other.getsockname()[1]))
            assert TransferEngine().initialize("127.0.0.1", "P2PHANDSHAKE", "tcp", "") == -1
        assert ("MC_MIN_RPC_PORT and MC_MAX_RPC_PORT" in caplog.text) == is_named

    @pytest.mark.parametrize("form", ["127.0.0.1:{}", " localhost:{} ", "127.0.0.1:{}:npu_3"])
    def test_a_port_in_the_host_name_is_taken_if_it_is_free(self, make_engine, caplog, form):
        port = free_port()
        first, second = make_engine(host=form.format(port)), make_engine(host=form.format(port))
        assert first.get_rpc_port() == port != second.get_rpc_port()
        assert "Address already in use" in caplog.text

    @pytest.mark.parametrize(
        "host", ["::1", "[::1]", "[::1]:23456", "::1:23456", "fd00::5", "[fd00::5]", "10.1.1.1"]
    )
    def test_addresses_with_and_without_brackets(self, host):
        code = """
            import logging, sys
            from towline.compat.mooncake import TransferEngine
            logging.basicConfig(stream=sys.stdout, format="%(message)s")
            engine, host = TransferEngine(), sys.argv[1]
            assert engine.initialize(host, "P2PHANDSHAKE", "tcp", "") == 0
            port, host = engine.get_rpc_port(), host.removesuffix(":23456").strip("[]")
            assert port == 23456 or not sys.argv[1].endswith("23456")
            assert engine.send_probe(f"{host}:{port}") == engine.send_probe(f"[{host}]:{port}") == 0
        """
        own = in_namespace("ip address add fd00::5/128 dev lo nodad && ip address add 10.1.1.1/32 dev lo")
        assert ("refuses other hosts" in run_script(code, host, prefix=own)) == ("::1" not in host)
