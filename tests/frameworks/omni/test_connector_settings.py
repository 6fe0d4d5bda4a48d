"""What TowlineConnector accepts and refuses at the start."""

import importlib.metadata
import pathlib
import subprocess
import sys

import pytest

from harness import HOST, snippets, wait_for
from omni import TOWLINE, WORKSHOP

# scripts/test frameworks unpacks it there.
NEXT_RELEASE = pathlib.Path(sys.prefix).with_name("omni-next") / "vllm_omni"


@pytest.fixture
def workshop(start):
    return start(WORKSHOP)


@pytest.fixture
def sender(edge):
    return {**edge, "role": "sender", "stage_id": 0}


def test_bad_settings_fail_with_their_cause(workshop, edge):
    cases = [
        ({"memory_pool_sise": 1}, "did you mean 'memory_pool_size'"),
        ({"tokne": "secret"}, "did you mean 'token'"),
        ({"tokn": "secret"}, "did you mean 'token'"),
        ({"zmq-port": 1}, "did you mean 'zmq_port'"),
        ({"Host": HOST}, "did you mean 'host'"),
        ({"role": "auto"}, "role must be sender or receiver, not 'auto'"),
        ({"protocol": "udp"}, "protocol must be rdma or tcp"),
        ({"memory_pool_device": "gpu"}, "memory_pool_device must be cpu or cuda"),
        ({"memory_pool_size": "lots"}, "lots"),
        ({"zmq_port": 70000}, "zmq_port must be a port"),
        ({"zmq_port": "$UNSET_PORT"}, "UNSET_PORT"),
        ({"token": "$UNSET_SECRET"}, "token names the variable 'UNSET_SECRET', which is not set"),
        ({"token": "half$ecret"}, "token names a variable that is not set; put"),
        ({"attach_limit": "much"}, "is not a size"),
        ({"listen": HOST}, "no setting 'listen'"),
        ({"memory_pool_size": "1000TiB"}, "lower memory_pool_size"),
        ({"readers": 0}, "readers must be a whole number from 1"),
        ({"buffer_ttl_seconds": "nan"}, "buffer_ttl_seconds must be a positive number"),
        ({"model_settings": "speed"}, "model_settings must be a list"),
        ({"transport": "pigeon"}, "pigeon"),
        ({"transport": "rdma", "device_name": "absent_0"}, "transport is rdma, but"),
        ({"gid_index": 256}, "gid_index must be from 0 to 255"),
        ({"traffic_class": 256}, "traffic_class must be from 0 to 255"),
        ({"service_level": 16}, "service_level must be from 0 to 15"),
        ({"memory_pool_device": "cuda:999"}, "device: "),
        ({"host": "127.0.0.1/8"}, "127.0.0.1/8"),
    ]
    errors = [(workshop.build({**edge, **settings}), expected) for settings, expected in cases]
    assert [(error, expected) for error, expected in errors if expected not in (error or "")] == []


def test_an_older_version_is_refused(workshop, sender):
    assert "supports vllm-omni 0.30, not 0.9.2" in workshop.build_on("0.9.2", sender)


def test_a_newer_version_warns_once(workshop, sender):
    assert [workshop.build_on("0.31.2rc1", sender) for _ in range(2)] == [None, None]
    assert workshop.warnings() == ["this connector is tested with vllm-omni 0.30, and runs on 0.31.2rc1"]


def test_a_newer_version_that_lacks_a_module_is_named(workshop, sender):
    lacking = "vllm_omni.distributed.omni_connectors.utils.serialization"
    assert "supports vllm-omni 0.30, not 1.0.0" in workshop.build_on("1.0.0", sender, lacking)


@pytest.mark.parametrize(("settings", "ttl"), [({}, 300), ({"buffer_ttl_seconds": "500ms"}, 0.5)])
def test_the_default_pool_and_the_ttl(workshop, sender, settings, ttl):
    del sender["memory_pool_size"]
    assert workshop.build({**sender, **settings, "prefault": False}) is None
    assert workshop.call(0, "health")["node"]["pool_bytes"] == 1 << 30
    assert workshop.ttl_of_a_put() == ttl


def test_a_put_that_times_out_is_not_unreachable(workshop, sender):
    assert workshop.build(sender) is None
    assert workshop.put_that_times_out() == (False, 0, None)
    assert workshop.call(0, "health")["problems"] == {"put": "timeouts: key@0_1: late"}


def test_a_backlog_is_swept_once_a_second_and_expires_in_one_line(workshop, sender):
    assert workshop.build(sender) is None
    assert workshop.sweep_a_backlog(100, times=[5, 5.1, 5.9, 6]) == 2
    assert workshop.warnings() == ["100 payloads expired unread: late"]
    assert workshop.call(0, "health")["expired_unread"] == 100


@pytest.mark.parametrize(
    ("logger", "with_handler", "shown"), [("", False, True), ("", True, False), ("towline", False, False)]
)
def test_warnings_show_unless_the_program_has_chosen_otherwise(workshop, sender, logger, with_handler, shown):
    workshop.quieten(logger, with_handler)
    assert workshop.build(sender) is None
    assert not workshop.call(0, "put", "0", "1", "key", range(3))[0]
    assert bool(workshop.warnings()) == shown


def test_the_guides_deployment_loads_and_its_settings_pass(workshop, sender, tmp_path):
    (text,) = snippets("integrations/vllm-omni.md", r"```yaml\n(.*?)```")
    (tmp_path / "deploy.yaml").write_text(text)
    loaded, devices = workshop.load(str(tmp_path / "deploy.yaml"))
    connector = loaded["connectors"]["towline"]
    assert (connector["name"], len(devices)) == (TOWLINE, 2)
    assert workshop.build({**connector["extra"], "stage_id": 0, "prefault": False}) is None


def test_the_token_and_the_advertised_host_may_be_variables(stage):
    secret = "a$b%c%"
    variables = {"SECRET": secret, "POD_IP": "localhost"}
    sender = stage(0, environment=variables, token="$SECRET", advertise="${POD_IP}")
    sent, record = sender.put("key", (4, 4))

    assert record["source_host"] == "localhost"
    assert stage(1, environment={"TOWLINE_TOKEN": secret}).get("key", record) == sent


def test_the_shipped_mooncake_settings_work_under_the_new_name(workshop, sender):
    shipped = workshop.shipped_settings("MooncakeTransferEngineConnector")
    assert {(each["host"], each["protocol"]) for each in shipped} == {("auto", "rdma")}
    for index, settings in enumerate(shipped):
        small = {"memory_pool_size": 1 << 20, "zmq_port": sender["zmq_port"] + index, "stage_id": 0}
        assert workshop.build({**settings, **small}) is None
        assert workshop.call(index, "put", "0", "1", "key", "value")[2]["source_host"] == HOST

    warnings = workshop.warnings()
    status = workshop.call(0, "health")["node"]["rdma"]
    assert sum("TOWLINE_TOKEN" in line for line in warnings) == len(shipped)
    others = [status in line for line in warnings if "TOWLINE_TOKEN" not in line]
    assert others == ([True] if status.startswith("unavailable") else [])


@pytest.mark.parametrize("package", [None, NEXT_RELEASE], ids=["installed", "next"])
def test_the_models_own_settings_pass(workshop, package):
    shipped = workshop.shipped_settings("SharedMemoryConnector", package)
    names = {name: value for settings in shipped for name, value in settings.items()}
    small = {"role": "receiver", "memory_pool_size": 1 << 20}

    assert len(names) > 30
    assert workshop.build({**names, **small}) is None
    assert workshop.build({"dit_steps": 2, "dit_cfg_scale": 2, **small}) is None
    assert "list it in model_settings" in workshop.build({"tokens": 2, **small})
    assert workshop.build({"tokens": 2, "model_settings": ["tok*"], **small}) is None


def test_another_accelerators_pool_is_staged_through_the_host(workshop, sender):
    for device in "cpu", "cpu:0", "npu:1", "npu:1":
        assert workshop.build({**sender, "memory_pool_device": device, "host": "auto", "token": "t"}) is None
    assert ["no pool on npu:1" in line for line in workshop.warnings()] == [True]


@pytest.mark.parametrize(
    ("source", "pool"), [("cpu", "cpu"), ("cuda", "cpu"), ("cpu", "cuda"), ("cuda", "cuda")]
)
def test_a_tensor_arrives_on_the_pools_device_and_an_object_on_the_host(workshop, sender, source, pool):
    if "cuda" in (source, pool) and not workshop.has_gpu():
        pytest.skip("torch has no GPU")
    for settings in sender, {**sender, "role": "receiver", "stage_id": 1}:
        assert workshop.build({**settings, "memory_pool_device": pool}) is None
    assert workshop.round_trip(source) == (pool, "cpu")


def test_an_objects_tensors_are_copied_out_of_a_pinned_pool(workshop, sender):
    for settings in sender, {**sender, "role": "receiver", "stage_id": 1}:
        assert workshop.build(settings) is None
    assert workshop.held_by_an_object(is_pinned=True) == 0 < workshop.held_by_an_object(is_pinned=False)


def test_a_tensor_in_a_pinned_pool_keeps_its_slot_for_the_current_stream(workshop, sender):
    for settings in sender, {**sender, "role": "receiver", "stage_id": 1}:
        assert workshop.build(settings) is None
    assert [workshop.streams_recorded_for_a_tensor(is_pinned) for is_pinned in (True, False)] == [[7], []]


@pytest.mark.parametrize(("keeps_a_view", "held"), [(False, [1, 0, 0, 0]), (True, [1, 1, 1, 0])])
def test_a_buffers_room_returns_at_release_unless_a_view_is_held(workshop, edge, keeps_a_view, held):
    assert [workshop.build({**edge, "role": role}) for role in ("sender", "receiver")] == [None, None]
    assert workshop.pool_use_around_a_release(keeps_a_view) == [count << 18 for count in held]


@pytest.mark.parametrize(
    ("stage", "packed"), [({}, ["Buffer", "Buffer"]), ({"stage_id": 1}, ["bytes", "Tensor"])]
)
def test_only_the_kv_manager_gets_buffers_and_only_for_packed_bytes(workshop, edge, sender, stage, packed):
    assert [workshop.build(sender), workshop.build({**edge, **stage, "role": "receiver"})] == [None, None]
    assert list(workshop.types_that_arrive().values()) == [*packed, "Tensor", "Tensor", "dict"]


def test_device_name_may_be_a_list_with_variables(start, sender):
    workshop = start(WORKSHOP, environment={"NIC": "absent_1"})
    assert workshop.build({**sender, "protocol": "rdma", "device_name": ["absent_0", "$NIC"]}) is None
    assert wait_for(workshop.warnings, "the warning")[0].startswith("RDMA is off")


def test_ipv6_and_variables(start, sender):
    workshop = start(WORKSHOP, environment={"STAGE_HOST": "::1", "STAGE_PORT": str(sender["zmq_port"])})
    settings = {**sender, "host": "$STAGE_HOST", "zmq_port": "${STAGE_PORT}"}
    assert workshop.build(settings) is None
    assert workshop.build({**settings, "role": "receiver", "stage_id": 1}) is None

    _, size, record = workshop.call(0, "put", "0", "1", "key", "value")
    assert record == {"source_host": "::1", "source_port": sender["zmq_port"], "data_size": size}
    assert workshop.call(1, "get", "0", "1", "key") == ("value", size)


def test_a_taken_port_fails_at_the_start(start, workshop, sender):
    assert workshop.build(sender) is None
    assert str(sender["zmq_port"]) in start(WORKSHOP).build(sender)


def test_a_worker_process_leaves_the_port_to_its_scheduler(start, workshop, sender):
    assert start(WORKSHOP, "VllmWorker-0").build(sender) is None
    assert workshop.build(sender) is None


def test_a_shared_port_outlives_the_first_connector_to_close(workshop, sender):
    assert [workshop.build(sender), workshop.build(sender)] == [None, None]
    workshop.call(0, "close")
    assert workshop.call(1, "put", "0", "1", "key", "value")[0]


def test_registering_twice_is_harmless(workshop):
    assert TOWLINE in workshop.register_again()


def test_without_vllm_omni_the_entry_point_imports_nothing():
    entry = importlib.metadata.entry_points(group="vllm.general_plugins")["towline_omni"]
    source = pathlib.Path(sys.modules[entry.load().__module__].__file__)
    script = f"import runpy, sys; runpy.run_path({str(source)!r})[{entry.attr!r}](); print(*sys.modules)"

    # Without site-packages.
    modules = subprocess.check_output([sys.executable, "-I", "-S", "-c", script], text=True).split()

    assert [name for name in modules if name.startswith(("towline", "vllm", "torch"))] == []
