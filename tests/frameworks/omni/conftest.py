import pytest

from harness import HOST, fresh_port
from omni import LINK


@pytest.fixture
def edge():
    """The settings of TowlineConnector that both ends share."""
    return {"host": HOST, "zmq_port": fresh_port(), "memory_pool_size": 64 << 20}


@pytest.fixture
def routed(edge, route):
    edge["transport"] = route.name
    return route


@pytest.fixture
def stage(start, edge):
    """Starts the connector of a stage, and waits for it."""

    def stage(stage_id, environment=(), **changes):
        role = "receiver" if stage_id else "sender"
        link = start(LINK, {**edge, **changes}, stage_id=stage_id, role=role, environment=environment)
        link.ready()
        return link

    return stage
