"""These tests run through scripts/test frameworks, which gives them their environments."""

import multiprocessing

import pytest

from harness import PATIENCE, loopback_bytes
from loopback import require_loopback_only
from remote import Remote


@pytest.fixture(autouse=True, scope="session")
def _only_loopback():
    require_loopback_only()


def pytest_itemcollected(item):
    item.add_marker(pytest.mark.timeout(2 * PATIENCE))


@pytest.fixture
def start():
    """Makes a `Remote` of `driver`, given as "module:Class", that ends with the test."""
    remotes = []

    def start(driver, *arguments, environment=(), **keywords):
        # All processes are forked from one, so that the framework is imported only once.
        multiprocessing.set_forkserver_preload([driver.partition(":")[0]])
        remotes.append(Remote(driver, arguments, keywords, environment=dict(environment), patience=PATIENCE))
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
