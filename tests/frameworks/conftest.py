"""These tests run through scripts/test-frameworks, which gives them their environments."""

import pytest
from benchmarks.namespace import require_loopback_only

from harness import PATIENCE, loopback_bytes
from remote import Remote


@pytest.fixture(autouse=True, scope="session")
def _only_loopback():
    require_loopback_only()


def pytest_itemcollected(item):
    item.add_marker(pytest.mark.timeout(2 * PATIENCE))


@pytest.fixture
def start():
    """Makes a `Remote` that ends with the test."""
    remotes = []

    def start(*arguments, **keywords):
        remotes.append(Remote(*arguments, **keywords))
        return remotes[-1]

    yield start
    for remote in remotes:
        remote.kill()


class Route:
    """One of the two ways between processes on this host."""

    def __init__(self, name):
        self.name = name
        self.mooncake_environment = {"MC_FORCE_TCP": "1"} if name == "tcp" else {}
        self._before = loopback_bytes()

    def carried(self, size):
        """Whether the `size` bytes that the test has moved went this way."""
        crossed = loopback_bytes() - self._before
        return crossed >= size if self.name == "tcp" else crossed < size / 2


@pytest.fixture(params=["shm", "tcp"])
def route(request):
    return Route(request.param)
