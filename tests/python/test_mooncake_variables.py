"""Mooncake's variables that the drop-in ignores, and those that hand it over without a protocol."""

import sys
import types

import pytest

from towline.compat import _mooncake_settings, _vendors
from towline.compat.mooncake import TransferEngine

IMEX, NIC = "nvidia-caps-imex-channels/channel0", "infiniband/uverbs0"


@pytest.fixture(autouse=True)
def _no_devices(monkeypatch, tmp_path):
    monkeypatch.setattr(_vendors, "DEVICES", tmp_path)


def start(monkeypatch, variables):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    engine = TransferEngine()
    return engine.initialize("127.0.0.1", "P2PHANDSHAKE", "tcp", ""), engine


@pytest.mark.parametrize(
    ("variables", "ports"),
    [
        ({"MC_MIN_PRC_PORT": "30000", "MC_MAX_PRC_PORT": "30010"}, "30000-30010"),
        ({"MC_MIN_PRC_PORT": "30000", "MC_MAX_PRC_PORT": "30010", "MC_MIN_RPC_PORT": "30005"}, "30005-30010"),
        ({"MC_MIN_PRC_PORT": "16000", "MC_MIN_RPC_PORT": "0"}, "15000-17000"),
    ],
)
def test_the_old_spelling_of_the_ports_counts_where_the_new_is_unset(monkeypatch, caplog, variables, ports):
    _, engine = start(monkeypatch, variables)
    assert _mooncake_settings.ports() == ports
    low, high = map(int, ports.split("-"))
    assert low <= engine.get_rpc_port() <= high
    assert caplog.messages == []


def test_a_bad_range_is_named_as_it_was_spelt(monkeypatch, caplog):
    assert start(monkeypatch, {"MC_MIN_PRC_PORT": "30000", "MC_MAX_RPC_PORT": "9"})[0] == 0
    assert "MC_MIN_PRC_PORT=30000 and MC_MAX_RPC_PORT=9 are no range" in caplog.text


def test_one_warning_lists_the_variables_that_are_ignored(monkeypatch, caplog):
    ignored = ["MC_IB_PORT", "MC_TCP_BIND_ADDRESS", "MC_TE_FILTERS_EXCLUDE"]
    known = ["MC_FORCE_TCP", "MC_IB_TC", "MC_PKEY_INDEX", "MC_STORE_MEMCPY", "MC_USE_IPV6"]
    for _ in range(2):
        assert start(monkeypatch, dict.fromkeys(known + ignored, "1"))[0] == 0
    assert caplog.messages == [f"Towline ignores {', '.join(ignored)}; its own settings start with TOWLINE_"]


class TestHardwareWithoutAProtocol:
    THEIRS = 77

    @pytest.fixture
    def vendor(self, monkeypatch):
        engine = types.SimpleNamespace(initialize=lambda *_: self.THEIRS)
        vendor = types.SimpleNamespace(TransferEngine=lambda: engine, SUPPORT_MNNVL=True)
        monkeypatch.setattr(_vendors, "original", lambda name: vendor)
        return vendor

    @pytest.fixture
    def rocm(self, monkeypatch):
        torch = types.SimpleNamespace(version=types.SimpleNamespace(hip="7.0"))
        monkeypatch.setitem(sys.modules, "torch", torch)

    @pytest.mark.parametrize(
        ("variables", "devices", "is_theirs"),
        [
            ({"MC_FORCE_MNNVL": "1"}, [NIC], True),
            ({"MC_FORCE_MNNVL": "0"}, [], True),
            ({"MC_FORCE_MNNVL": ""}, [], True),
            ({"MC_FORCE_MNNVL": "1", "MC_FORCE_TCP": ""}, [], False),
            ({"MC_FORCE_MNNVL": "1", "MC_INTRANODE_NVLINK": "0"}, [], False),
            ({"MC_FORCE_MNNVL": "1", "TOWLINE_TRANSPORT": "auto"}, [], False),
            ({}, [IMEX], True),
            ({"MC_FORCE_TCP": "1"}, [IMEX], False),
            ({}, [IMEX, NIC], False),
            ({}, [], False),
        ],
    )
    def test_nvlink(self, vendor, monkeypatch, tmp_path, caplog, variables, devices, is_theirs):
        for device in devices:
            (tmp_path / device).parent.mkdir()
            (tmp_path / device).touch()
        assert start(monkeypatch, variables)[0] == (self.THEIRS if is_theirs else 0)
        said = ["NVLink between hosts, so mooncake.engine takes over" in one for one in caplog.messages]
        assert said == [True] * is_theirs

    def test_a_build_without_nvlink_does_not_take_over(self, vendor, monkeypatch, caplog):
        vendor.SUPPORT_MNNVL = False
        assert start(monkeypatch, {"MC_FORCE_MNNVL": "1"})[0] == 0
        assert "goes on without; install a build of mooncake-transfer-engine with MNNVL" in caplog.text

    def test_one_that_does_not_tell_does(self, vendor, monkeypatch):
        del vendor.SUPPORT_MNNVL
        assert start(monkeypatch, {"MC_FORCE_MNNVL": "1"})[0] == self.THEIRS

    @pytest.mark.parametrize("variables", [{}, {"MC_FORCE_TCP": "1"}])
    def test_amds_gpus_on_any_path(self, vendor, rocm, monkeypatch, caplog, variables):
        vendor.SUPPORT_MNNVL = False
        assert start(monkeypatch, variables)[0] == self.THEIRS
        assert "AMD GPUs, so mooncake.engine takes over" in caplog.text

    def test_without_mooncake_the_engine_stays_and_warns_once(self, rocm, monkeypatch, caplog):
        monkeypatch.setattr(_vendors, "original", lambda name: None)
        assert [start(monkeypatch, {})[0] for _ in range(2)] == [0, 0]
        assert ["AMD GPUs, and goes on without" in message for message in caplog.messages] == [True]

    def test_a_mooncake_that_does_not_load_is_an_error(self, monkeypatch, caplog):
        def original(name):
            raise ImportError("no libcuda.so.1")

        monkeypatch.setattr(_vendors, "original", original)
        assert start(monkeypatch, {"MC_FORCE_MNNVL": "1"})[0] == -1
        assert "fails to load: no libcuda.so.1" in caplog.text
