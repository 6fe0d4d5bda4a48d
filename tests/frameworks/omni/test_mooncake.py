"""vllm-omni's unchanged MooncakeTransferEngineConnector, on Towline's engine."""

import pytest

from harness import HOST, fresh_port
from omni import KV_PORT_OFFSET, KV_STAGE, STAGE

CONNECTOR = "MooncakeTransferEngineConnector"


@pytest.fixture
def settings():
    return {
        "host": HOST,
        "zmq_port": fresh_port(),
        "from_stage": 0,
        "protocol": "tcp",
        "memory_pool_size": 64 << 20,
        "memory_pool_device": "cpu:0",  # Plain "cpu" pins the pool, which takes a GPU's driver.
    }


def test_tensors_and_objects_arrive_exactly(start, settings, route):
    sender, receiver = (
        start(STAGE, CONNECTOR, settings, stage_id=id_, role=role, environment=route.mooncake_environment)
        for id_, role in enumerate(("sender", "receiver"))
    )
    tensor, metadata = sender.put("tensor", (2691, 3584))
    nested, _ = sender.put("nested", {"hidden": (256, 3584), "text": "hi"})

    # The connector drops the type and shape of a bare tensor.
    assert receiver.get("tensor", metadata).sha256 == tensor.sha256
    assert receiver.get("nested") == nested
    assert receiver.get("absent") is None
    assert route.carried(tensor.size + nested["hidden"].size)
    assert (sender.shut_down(), receiver.shut_down()) == (0, 0)


def test_the_kv_manager_moves_exactly_the_blocks_of_a_request(start, settings, route):
    sender, receiver = (
        start(KV_STAGE, CONNECTOR, settings, role=role, environment=route.mooncake_environment)
        for role in ("sender", "receiver")
    )
    sent = sender.send("request", blocks=[9, 1, 5, 30, 2, 17, 18], tokens=100)

    assert receiver.receive("request", HOST, settings["zmq_port"] + KV_PORT_OFFSET) == sent
    assert route.carried(sum(layer.size for layer in sent))
    assert (sender.shut_down(), receiver.shut_down()) == (0, 0)
