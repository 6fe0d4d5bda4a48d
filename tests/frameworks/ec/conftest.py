import subprocess
import sys

import pytest

from ec import INSTANCE
from ec.checks import MIB, started
from harness import HOST, fresh_port


@pytest.fixture
def instance(start, request):
    """Starts an instance in the background. It has the `address` that the proxy would be given."""
    route = request.getfixturevalue("route").name if "route" in request.fixturenames else "auto"

    def make(
        role, pool=64 * MIB, port=None, extra=(), peer_timeout=120, device="cuda", variables=(), **options
    ):
        port = port or fresh_port()
        transfer = {
            "ec_connector": "TowlineECConnector",
            "ec_role": f"ec_{role}",
            "ec_port": port,
            "ec_buffer_size": pool,
            "ec_buffer_device": device,
            "ec_connector_extra_config": dict(extra),
        }
        environment = {"TOWLINE_TRANSPORT": route, "TOWLINE_PEER_TIMEOUT": str(peer_timeout)}
        environment.update(variables)
        made = start(INSTANCE, transfer, port=port + 100, environment=environment, **options)
        made.port, made.address = port, f"tcp://{HOST}:{port}"
        return made

    return make


@pytest.fixture
def pair(instance):
    return started(instance("producer"), instance("consumer"))


@pytest.fixture
def store():
    """The process of `towline store`, with the `extra` settings of an encoder that uses it."""
    address = f"{HOST}:{fresh_port()}"
    command = [sys.executable, "-m", "towline", "store", "--listen", address, "--pool", "32MiB"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        process.extra = {"store": f"towline://{address}"}
        yield process
        process.kill()
