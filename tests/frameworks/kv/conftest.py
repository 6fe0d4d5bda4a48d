import pytest

from harness import fresh_port
from kv import INSTANCE


@pytest.fixture
def instance(start, request):
    """Starts an instance in the background. It has the `port` that a router would be given."""
    route = request.getfixturevalue("route").name if "route" in request.fixturenames else "auto"

    def make(role, ranks=1, stages=1, port=None, extra=(), transfer=(), **options):
        port = port or fresh_port()
        transfer = {
            "kv_connector": "TowlineKVConnector",
            "kv_role": f"kv_{role}",
            "kv_port": port,
            "kv_connector_extra_config": {"peer_timeout": 120, "claim_timeout": 3600, **dict(extra)},
            **dict(transfer),
        }
        sizes = {"tensor_parallel_size": ranks, "pipeline_parallel_size": stages}
        environment = {"TOWLINE_TRANSPORT": route}
        made = start(INSTANCE, transfer, fresh_port(), environment=environment, **sizes, **options)
        made.port = port
        return made

    return make


@pytest.fixture
def pair(instance):
    return instance("producer"), instance("consumer")
