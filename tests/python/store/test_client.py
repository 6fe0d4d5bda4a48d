"""What a client checks and does by itself, whatever the store."""

import contextlib
import dataclasses
import json
import sys
import threading
import traceback
import types

import pytest
import torch

import towline
from store.entries import NAMESPACE, SHAPE, embedding, holds, log, put, settle
from store.servers import HOST
from support import run_script, wait_until
from towline.integrations.stores import Namespace, _mooncake_settings, _reader, _report, _url

NOBODY = f"{HOST}:1"


@pytest.fixture
def kind():
    return "towline"


def test_the_package_and_the_command_need_no_torch():
    assert run_script("import sys, towline.cli; print('torch' in sys.modules)") == "False"


def test_keys_are_vllms():
    assert NAMESPACE.key("a") == (
        "embedding@model:model@revision:main@encoder:encoder:default@dtype:torch.bfloat16@protocol:v3@id:a"
    )
    assert Namespace("m", "", torch.float16, "e", "p").key("a") == (
        "p@embedding@model:m@revision:default@encoder:e@dtype:torch.float16@protocol:v3@id:a"
    )


def test_an_address_may_be_written_in_the_usual_ways(server, store, open_store):
    assert put(store, "a", embedding())
    for form in ("127.0.0.1:{}", " Towline://localhost:{}/\n", "tcp://127.0.0.1:{}"):
        assert holds(open_store(form.format(server.port)), "a", embedding())


def test_a_client_does_not_take_the_advertised_address_of_the_main_node(make_node, open_store, monkeypatch):
    server = make_node(store=True)
    monkeypatch.setenv("TOWLINE_ADVERTISE", NOBODY)
    open_store(server.address)
    (client,) = server.stats()["peers"]
    assert client != NOBODY


@pytest.mark.parametrize(
    ("url", "options", "message"),
    [
        ("", {}, "a host and a port"),
        (HOST, {}, "a host and a port"),
        (None, {}, "must be a str"),
        (f"{HOST}:99999", {}, "port from 1"),
        ("::1:7100", {}, "brackets"),
        (f"reddis://:s3cret@{NOBODY}", {}, "did you mean 'redis"),
        (f"redis://:s3cret/x@{NOBODY}", {}, "percent-escape"),
        (f"redis://:12/s3cret@{NOBODY}", {}, "percent-escape"),
        (f"redis://:12#s3cret@{NOBODY}", {}, "percent-escape"),
        (f"towline://:s3cret@{NOBODY}", {}, "no user, password"),
        (f"towline://{NOBODY}?token=s3cret", {}, "does not take 'token'"),
        ("mooncake://", {}, "master's host"),
        (f"mooncake://{NOBODY}?protocl=tcp", {}, "did you mean 'protocol'"),
        (f"mooncake://{NOBODY}?global_segment_size=much", {}, "not a size"),
        (f"mooncake://{NOBODY}", {"namespace": dataclasses.replace(NAMESPACE, dtype=torch.int8)}, "float32"),
        (NOBODY, {"namespace": dataclasses.replace(NAMESPACE, dtype="bfloat16")}, "dtype"),
        (NOBODY, {"timeout": 0}, "timeout"),
        (NOBODY, {"timeout": float("nan")}, "timeout"),
        (NOBODY, {"max_pending_items": -1}, "max_pending_items"),
        (NOBODY, {"max_pending_bytes": -1}, "max_pending_bytes"),
        (NOBODY, {"allow_anonymous": "perhaps"}, "allow_anonymous"),
    ],
)
def test_a_wrong_setting_fails_at_start_and_shows_no_password(open_store, url, options, message):
    with pytest.raises(towline.InvalidArgument, match=message) as caught:
        open_store(url, wait=False, **options)
    assert "s3cret" not in "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize("scheme", ["redis", "valkey", "mooncake"])
def test_a_missing_client_is_named(open_store, monkeypatch, scheme):
    for name in ("redis", "valkey", "mooncake"):
        monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(towline.Unavailable, match=f"pip install {scheme}"):
        open_store(f"{scheme}://{NOBODY}", wait=False)


def test_mooncakes_settings_come_from_the_url_and_then_from_vllms_file(tmp_path, monkeypatch):
    def arguments(url):
        settings = _mooncake_settings.Settings(_url.parse(url))
        return list(settings.setup_arguments(settings.segment_bytes).values())

    assert arguments(f"mooncake://{HOST}") == [HOST, "P2PHANDSHAKE", 4 << 30, 0, "tcp", "", f"{HOST}:50051"]
    monkeypatch.setenv("MOONCAKE_CONFIG_PATH", str(tmp_path / "file"))
    with pytest.raises(towline.InvalidArgument, match="cannot read MOONCAKE_CONFIG_PATH"):
        arguments(f"mooncake://{HOST}")
    (tmp_path / "file").write_text(
        '{"metadata_server": "m", "global_segment_size": "1GB", "device_name": "d", "tenant_id": "t"}'
    )
    url = f"mooncake://{NOBODY}?device_name=mlx5_0&local_hostname=me"
    assert arguments(url) == ["me", "m", 1 << 30, 0, "rdma", "mlx5_0", NOBODY, "t"]


class TestMooncakesNicsPerGpu:
    @pytest.fixture
    def nics(self, tmp_path, monkeypatch):
        def nics(visible, current, query="", **in_file):
            (tmp_path / "file").write_text(json.dumps({"device_name_per_gpu": ["a", "b", "c,d"], **in_file}))
            monkeypatch.setenv("MOONCAKE_CONFIG_PATH", str(tmp_path / "file"))
            monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
            monkeypatch.setattr(torch.cuda, "is_initialized", lambda: current is not None)
            monkeypatch.setattr(torch.cuda, "current_device", lambda: current)
            settings = _mooncake_settings.Settings(_url.parse(f"mooncake://{NOBODY}{query}"))
            return settings.setup_arguments(0)["rdma_devices"]

        return nics

    def test_the_gpus_number_in_the_machine_chooses(self, nics):
        assert [nics("", 1), nics("1, 2", 1), nics("2,0", 1), nics("1,2", None)] == ["b", "c,d", "a", "b"]
        assert nics("", 7, "?device_name=e") == "e"
        assert nics("", 0, device_name="f", device_name_per_gpu=None) == "f"

    def test_vllm_finds_the_number_of_a_uuid(self, nics, monkeypatch):
        platform = types.SimpleNamespace(visible_device_id_to_physical_device_id={1: 2}.get)
        monkeypatch.setitem(sys.modules, "vllm.platforms", types.SimpleNamespace(current_platform=platform))
        assert nics("GPU-ab,GPU-cd", 1) == "c,d"

    @pytest.mark.parametrize(
        ("visible", "in_file", "cause"),
        [
            ("3", {}, "has 3 entries, and so none for GPU 3"),
            ("GPU-ab", {}, "needs the GPU's number"),
            ("", {"device_name": "a"}, "together with device_name"),
            ("", {"device_name_per_gpu": "a"}, "must be a list"),
            ("", {"device_name_per_gpu": ["a", " "]}, "must be a list"),
            ("", {"device_name_per_gpu": []}, "has 0 entries"),
        ],
    )
    def test_a_list_that_gives_none_is_refused(self, nics, visible, in_file, cause):
        with pytest.raises(towline.InvalidArgument, match=f"device_name_per_gpu .*{cause}"):
            nics(visible, 0, **in_file)


def test_wrong_entries_are_dropped_or_missed_and_spoil_no_other(store):
    wrong = [None, embedding()[0], embedding()[:0], embedding().float(), embedding().to("meta")]
    assert not any(store.publish("a", one) for one in [*wrong, embedding().to_sparse()])
    assert not any(put(store, identifier, embedding()) for identifier in (7, "\ud800", "long" * 2000))
    assert put(store, "a", embedding())
    shapes = {"b": (0, 1), "c": (1,), "d": None, "e": (1.5, 2), "f": (2**40, 2**40), "g": (2**24, 2**23)}
    assert list(store.load(shapes | dict.fromkeys((7, "\ud800", "long" * 2000, "a"), SHAPE))) == ["a"]
    assert store.stats().items() >= {"errors": 18, "dropped": 9, "misses": 9, "available": 1}.items()


def test_32_items_may_be_pending_by_default(server, store):
    server.freeze()
    assert [store.publish(str(number), embedding()) for number in range(33)] == [True] * 32 + [False]
    assert store.stats().items() >= {"pending": 32, "dropped": 1}.items()


def test_a_wrong_token_is_logged(idle_server, open_store, monkeypatch, caplog):
    monkeypatch.setenv("TOWLINE_TOKEN", "right")
    idle_server.start()
    assert put(open_store(idle_server.url()), "a", embedding())
    assert not holds(open_store(idle_server.url(), token="wrong", wait=False), "a", embedding())
    assert "token" in log(caplog)[0]


def test_the_token_may_come_from_a_file(idle_server, open_store, monkeypatch, tmp_path):
    monkeypatch.setenv("TOWLINE_TOKEN", "right")
    idle_server.start()
    monkeypatch.delenv("TOWLINE_TOKEN")
    (tmp_path / "token").write_text("right\n")
    assert put(open_store(idle_server.url(), token_file=tmp_path / "token"), "a", embedding())


def test_what_is_refused_is_not_copied(server, open_store):
    store = open_store(server.url(), max_pending_items=2, max_pending_bytes=3 * embedding().nbytes)
    small, large = embedding(), embedding(shape=(1024, 1024))
    server.freeze()
    with torch.profiler.profile() as profile:
        taken = [store.publish(name, large if name == "large" else small) for name in ("large", *"aabc")]
    assert taken == [False, True, False, True, False]
    assert sum(event.name == "aten::copy_" for event in profile.events()) == 2


@pytest.mark.filterwarnings("ignore:The PyTorch API of MaskedTensors")
def test_a_tensor_that_wraps_others_is_refused(server, open_store, caplog):
    store = open_store(server.url(), dataclasses.replace(NAMESPACE, dtype=torch.float32))
    assert not store.publish("a", torch.masked.masked_tensor(embedding().float(), embedding() > 0))
    assert "MaskedTensor" in log(caplog)[0]


def test_a_tensor_whose_storage_was_freed_is_dropped(store):
    tensor = embedding()
    tensor.untyped_storage().resize_(0)
    assert not store.publish("a", tensor)
    assert store.stats().items() >= {"errors": 1, "pending": 0, "pending_bytes": 0}.items()


def test_a_device_tensor_is_copied_in_the_order_of_its_stream(store, monkeypatch):
    """A stand-in for a GPU, which runs its queue only after `publish` has returned."""
    queue, has_run, streams = [], threading.Event(), []

    class OnDevice(torch.Tensor):
        device = torch.device("cuda:1")

        def copy_(self, source):
            queue.append(lambda: torch.Tensor.copy_(self, source))
            return self

        def cpu(self):
            assert streams == ["a side stream of cuda:1"]
            return self.as_subclass(torch.Tensor).clone()

    def empty(shape, dtype, device):
        memory = torch.zeros(shape, dtype=dtype)
        return memory if device == "cpu" else memory.as_subclass(OnDevice)

    def record_event():
        assert len(queue) == 2, "the event must follow the copy"
        return types.SimpleNamespace(synchronize=lambda: waiting.set() or has_run.wait())

    waiting = threading.Event()
    module = types.SimpleNamespace(
        current_stream=lambda device: types.SimpleNamespace(record_event=record_event),
        Stream=lambda device: f"a side stream of {device}",
        stream=lambda stream: contextlib.nullcontext(streams.append(stream)),
    )
    monkeypatch.setattr(torch, "get_device_module", lambda device: module)
    monkeypatch.setattr(torch, "empty", empty)
    buffer = empty(SHAPE, torch.bfloat16, OnDevice.device)
    assert store.publish("a", buffer.copy_(embedding()))
    buffer.copy_(embedding(1))
    wait_until(lambda: waiting.is_set() or not store.stats()["pending"])
    for work in queue:
        work()
    has_run.set()
    assert settle(store)["published"] == 1
    assert holds(store, "a", embedding())


def test_a_store_that_keeps_relapsing_rests_longer_each_time(monkeypatch):
    rests = []
    monkeypatch.setattr(_reader, "_RELAPSE_SECONDS", 3600)
    monkeypatch.setattr(_reader.Reader, "_sleep", lambda _, seconds: rests.append(seconds))
    answers_but_fails = types.SimpleNamespace(connect=lambda: None, read=lambda wanted: 1 / 0)
    reader = _reader.Reader(answers_but_fails, _report.Report("", []))
    wait_until(lambda: reader.read({"a": SHAPE}, 3600) or len(rests) >= 9)
    reader.close()
    reader.thread.join()
    assert rests[:9] == [0.25, 0.5, 1, 2, 4, 8, 16, 30, 30]


def test_a_process_exits_cleanly_while_it_publishes_to_a_frozen_store(server):
    code = """
        import os, signal, sys, torch
        from towline.integrations.stores import Namespace, SharedStore
        store = SharedStore(sys.argv[1], Namespace("model", "", torch.float32), timeout=3600)
        store.load({"a": (1, 1)})
        os.kill(int(sys.argv[2]), signal.SIGSTOP)
        print(store.publish("a", torch.ones(1024, 1024)))
    """
    assert run_script(code, server.url(), str(server.process.pid)) == "True"
