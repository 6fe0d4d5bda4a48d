"""The drop-in for MemFabric, and the handing over of hardware that Towline does not drive."""

import concurrent.futures
import socket
import types

import numpy as np
import pytest

from support import MIB, in_namespace, pattern, run_script, same
from towline.compat import _topology, _vendors, memfabric, mooncake
from towline.compat.memfabric import GlobalMemfabricTE, TransDataOpType, TransferEngine

HOST = "127.0.0.1"


@pytest.fixture(autouse=True)
def devices(monkeypatch, tmp_path):
    """Stands for /dev, as no Ascend device is here."""
    monkeypatch.setattr(_vendors, "DEVICES", tmp_path)
    return tmp_path


def port_first():
    """As SGLang starts it."""
    engine = TransferEngine()
    session = f"{HOST}:{engine.get_rpc_port()}"
    assert memfabric.create_config_store(f"tcp://{HOST}:1") == 0
    assert (
        engine.initialize(f"tcp://{HOST}:1", session, "Prefill", 0, engine.TransDataOpType.DEVICE_RDMA) == 0
    )
    assert session == f"{HOST}:{engine.get_rpc_port()}"
    return engine, session


def port_afterwards():
    """As vllm-ascend does."""
    assert memfabric.set_log_level(2) == memfabric.set_conf_store_tls(False, "") == 0
    engine = TransferEngine()
    assert engine.initialize(f"tcp://{HOST}", HOST, "Decode", 0, store_server_role="Prefill") == 0
    return engine, f"{HOST}:{engine.get_rpc_port()}"


@pytest.mark.parametrize("start", [port_first, port_afterwards])
@pytest.mark.parametrize("way", ["read", "write"])
@pytest.mark.parametrize(
    "call",
    [
        "transfer_sync_{}",
        "batch_transfer_sync_{}",
        "transfer_async_{}_submit",
        "batch_transfer_async_{}_submit",
    ],
)
def test_host_memory_moves_in_both_call_orders(start, way, call):
    (engine, _), (peer, session) = start(), start()
    source, destination = pattern(MIB), np.zeros(MIB, np.uint8)
    here, there = (source, destination) if way == "write" else (destination, source)
    assert engine.register_memory(here.ctypes.data, MIB) == 0
    assert peer.batch_register_memory([there.ctypes.data], [MIB]) == 0
    piece = [[value] if "batch" in call else value for value in (here.ctypes.data, there.ctypes.data, MIB)]
    stream = [0] if "submit" in call else []
    assert getattr(engine, call.format(way))(session, *piece, *stream) == 0
    assert same(destination, pattern(MIB))
    assert peer.unregister_memory(there.ctypes.data) == 0
    assert getattr(engine, call.format(way))(session, *piece, *stream) == -2000


def test_bad_input_is_logged(caplog):
    assert TransferEngine().initialize("", HOST, "Encoder", 0) == -1
    assert TransferEngine().initialize("", HOST, "Decode", -1) == -1
    assert TransferEngine().initialize("", f"{HOST}:port", "Decode", 0) == -1
    assert memfabric.set_conf_store_tls(True, "") == -1
    for message, cause in zip(
        caplog.messages,
        ["role", "device id", "port", "TOWLINE_TOKEN on all peers, which encrypts"],
        strict=True,
    ):
        assert cause in message


@pytest.mark.parametrize("protocol", ["sdma", "device_rdma", "device_urma"])
@pytest.mark.parametrize(
    ("transport", "nics", "path"),
    [
        ("", [], "shared memory or CUDA IPC on this host, and between hosts TCP"),
        ("auto", ["a"], "and between hosts RDMA where a probe of it works, else TCP"),
        ("tcp", ["a"], "only tcp, as TOWLINE_TRANSPORT says"),
    ],
)
def test_the_path_that_stands_in_is_logged_once(monkeypatch, caplog, protocol, transport, nics, path):
    monkeypatch.setenv("TOWLINE_TRANSPORT", transport)
    monkeypatch.setattr(TransferEngine, "stats", lambda _: {"nics": nics})
    for _ in range(2):
        assert TransferEngine().initialize("", HOST, "Decode", 0, TransDataOpType[protocol.upper()]) == 0
    (message,) = caplog.messages
    assert message.startswith(f"{protocol} needs an Ascend device")
    assert message.endswith(path)


class TestTheProcessWideEngine:
    @pytest.fixture
    def bound(self):
        engine = GlobalMemfabricTE()
        engine.configure(role="Decode", device_id=0)
        yield engine
        engine.close()

    def test_its_role_may_be_repeated_but_not_changed(self, bound):
        bound.configure("Decode", 0, " SDMA ", store_server_role="Prefill")
        with pytest.raises(RuntimeError, match=r"store_server_role=Prefill, not .*store_server_role=Decode"):
            bound.configure("Decode", 0, store_server_role="Decode")
        with pytest.raises(
            RuntimeError, match=r"role=Decode.*sdma.*, not role=Prefill, device_id=1.*device_urma"
        ):
            bound.configure("Prefill", 1, "Device_URMA")

    @pytest.mark.parametrize("protocol", ["device_rdma", " Device_URMA "])
    def test_each_protocol_gives_an_engine_that_reads_and_writes(self, bound, request, protocol):
        other, source, copy = GlobalMemfabricTE(), pattern(100), pattern(100) * 0
        request.addfinalizer(other.close)
        for spelling in (protocol, protocol.strip().upper()):
            other.configure("Prefill", 3, spelling)
        with pytest.raises(RuntimeError, match=f"{protocol.strip().lower()}.*, not .*sdma"):
            other.configure("Prefill", 3)
        for side, array in ((bound, source), (other, copy)):
            engine = side.get_transfer_engine(HOST)
            side.register_buffer([array.ctypes.data], [100])
        assert (
            engine.batch_transfer_sync_read(bound.unique_id, [copy.ctypes.data], [source.ctypes.data], [100])
            == 0
        )
        assert bytes(copy) == bytes(source)
        lists = [copy.ctypes.data], [source.ctypes.data + 50], [50]
        assert engine.batch_transfer_sync_write(bound.unique_id, *lists) == 0
        assert bytes(source) == bytes(copy[:50]) * 2

    @pytest.mark.parametrize(
        "bad", [("Both", 0), ("Decode", -1), ("Decode", 0, "tcp"), ("Decode", 0, None, "Both")]
    )
    def test_bad_settings_bind_nothing(self, bad):
        engine = GlobalMemfabricTE()
        with pytest.raises(ValueError, match="not"):
            engine.configure(*bad)
        with pytest.raises(RuntimeError, match="configure"):
            engine.get_transfer_engine(HOST)

    def test_all_threads_get_one_engine_for_one_host(self, bound):
        with pytest.raises(RuntimeError, match="not been initialized"):
            _ = bound.unique_id
        with concurrent.futures.ThreadPoolExecutor(8) as threads:
            (engine,) = set(threads.map(bound.get_transfer_engine, [HOST] * 8))
        assert bound.unique_id == f"{HOST}:{engine.get_rpc_port()}"
        with pytest.raises(RuntimeError, match=r"127\.0\.0\.1.*localhost"):
            bound.get_transfer_engine("localhost")

    @pytest.mark.parametrize(("host", "written"), [("localhost", "localhost"), ("::1", "[::1]")])
    def test_it_reads_by_name_and_over_ipv6(self, host, written):
        code = """
            import logging, sys, numpy
            logging.disable(logging.WARNING)
            from towline.compat.memfabric import GlobalMemfabricTE, global_memfabric_te as decode
            prefill, source, copy = GlobalMemfabricTE(), numpy.arange(9), numpy.zeros(9, int)
            for side, role, array in ((prefill, "Prefill", source), (decode, "Decode", copy)):
                side.configure(role=role, device_id=0)
                engine = side.get_transfer_engine(sys.argv[1])
                side.register_buffer([array.ctypes.data], [72])
            lists = [copy.ctypes.data], [source.ctypes.data], [72]
            assert engine.batch_transfer_sync_read(prefill.unique_id, *lists) == 0
            print(prefill.unique_id.rpartition(":")[0], copy.sum())
        """
        assert run_script(code, host, prefix=in_namespace()) == f"{written} 36"

    def test_registration_is_whole_and_takes_later_buffers(self, bound):
        engine, array = bound.get_transfer_engine(HOST).engine, pattern(100)
        start = array.ctypes.data
        with pytest.raises(ValueError, match="2 pointers and 1 sizes"):
            bound.register_buffer([start, start], [1])
        with pytest.raises(RuntimeError, match="host memory"):
            bound.register_buffer([start, 8], [10, 10])
        assert engine.stats()["registered_bytes"] == 0
        bound.register_buffer([start], [10])
        bound.register_buffer([start, start + 10], [10, 20])
        assert engine.stats()["registered_bytes"] == 30
        assert engine.unregister_memory(start) == 0
        assert engine.stats()["registered_bytes"] == 20

    @pytest.mark.parametrize("way", ["read", "write"])
    def test_a_failed_transfer_logs_its_cause(self, bound, caplog, way):
        transfer = getattr(bound.get_transfer_engine(HOST), f"batch_transfer_sync_{way}")
        caplog.clear()
        assert transfer(f"{HOST}:1", [], [], []) == -1
        assert ["nobody listens" in message for message in caplog.messages] == [True]

    def test_closing_frees_the_port_and_the_role(self, bound):
        port = bound.get_transfer_engine(HOST).get_rpc_port()
        bound.close()
        socket.create_server((HOST, port)).close()
        bound.configure("Prefill", 1)
        assert bound.get_transfer_engine("localhost").get_rpc_port() > 0


class TestHostRdma:
    def test_it_falls_back_with_one_warning(self, caplog):
        engine = TransferEngine()
        assert engine.initialize("", HOST, "Decode", 0, TransDataOpType.HOST_RDMA) == 0
        status = engine.stats()["rdma"]
        expected = [True] if status.startswith("unavailable") else []
        assert [status in message for message in caplog.messages] == expected

    @pytest.mark.parametrize(
        ("nic", "chosen"),
        [
            ("tcp://10.0.0.2:10005", ["b"]),
            ("tcp://[fd00::1]:1", ["a"]),
            ("tcp://10.0.0.3:1", None),
            ("", None),
        ],
    )
    def test_nic_chooses_the_device_with_that_address(self, monkeypatch, tmp_path, nic, chosen):
        for name, gid in ("a", "fd00" + ":0000" * 6 + ":0001"), ("b", "0000:" * 5 + "ffff:0a00:0002"):
            (gids := tmp_path / f"class/infiniband/{name}/ports/1/gids").mkdir(parents=True)
            (gids / "3").write_text(f"{gid}\n")
        monkeypatch.setattr(_topology, "SYS", tmp_path)
        engine, given = TransferEngine(), {}
        monkeypatch.setattr(engine._engine_node, "start", lambda *_, **options: given.update(options))
        assert engine.initialize("", HOST, "Decode", 0, TransDataOpType.HOST_RDMA, nic=nic) == 0
        assert given["device_name"] == chosen


class TestForeignHardware:
    """With a double for the vendor's package. test_vendors.py hands over to the real ones."""

    @pytest.fixture
    def calls(self, monkeypatch):
        calls = []

        class Theirs:
            class TransDataOpType:
                SDMA = "their SDMA"

            def initialize(self, *arguments):
                calls.append(arguments)
                return 0

            def register_memory(self, *arguments):
                calls.append(arguments)
                return 0

            def batch_transfer_sync_write(self, *arguments):
                return -2000

        vendor = types.SimpleNamespace(TransferEngine=Theirs, set_conf_store_tls=lambda *_: 0)
        monkeypatch.setattr(_vendors, "original", lambda name: vendor)
        return calls

    @pytest.mark.parametrize("protocol", ["ascend", "ascend_direct", "efa", "nvlink"])
    def test_mooncake_is_handed_over_and_says_so_once(self, calls, caplog, protocol):
        for engine in (mooncake.TransferEngine(), mooncake.TransferEngine()):
            assert engine.initialize("host:1:npu_0", "etcd://host", protocol, "") == 0
            assert engine.register_memory(8, 8) == 0
        assert calls == [("host:1:npu_0", "etcd://host", protocol, ""), (8, 8)] * 2
        assert ["takes over" in message for message in caplog.messages] == [True]

    def test_nvlink_within_a_host_stays_with_towline(self, calls):
        assert mooncake.TransferEngine().initialize(HOST, "P2PHANDSHAKE", "nvlink_intra", "") == 0
        assert calls == []

    def test_memfabric_is_handed_over_where_there_is_a_device(self, calls, devices, caplog):
        (devices / "davinci0").touch()
        assert TransferEngine().initialize("url", HOST, "Decode", 0, TransDataOpType.SDMA) == 0
        assert calls == [("url", HOST, "Decode", 0, "their SDMA")]
        assert ["takes over" in message for message in caplog.messages] == [True]

    def test_the_process_wide_engine_passes_on_the_stores_role_and_a_write(self, calls, devices, caplog):
        (devices / "davinci0").touch()
        bound = GlobalMemfabricTE()
        bound.configure("Prefill", 2, store_server_role="Decode")
        assert bound.get_transfer_engine(HOST).batch_transfer_sync_write("peer", [8], [8], [8]) == -1
        assert calls == [(f"tcp://{HOST}", HOST, "Prefill", 2, "their SDMA", "Decode")]
        assert "write to 'peer' has failed with the code -2000" in caplog.text

    def test_without_the_vendor_it_says_what_is_missing(self, monkeypatch, devices, caplog):
        monkeypatch.setattr(_vendors, "original", lambda name: None)
        (devices / "davinci0").touch()
        assert mooncake.TransferEngine().initialize(HOST, "P2PHANDSHAKE", "ascend", "") == -1
        assert TransferEngine().initialize("", HOST, "Decode", 0) == -1
        assert "install mooncake-transfer-engine-npu" in caplog.messages[0]
        assert "install memfabric-hybrid" in caplog.messages[1]
        assert TransferEngine().initialize("", HOST, "Decode", 0, TransDataOpType.HOST_RDMA) == 0
