"""These tests run through scripts/test rdma, in a guest whose network they may change."""

import pytest

from fabric import Cable, make_pod
from logs import caplog  # noqa: F401 - it takes the place of pytest's.
from support import EMULATED
from tests.python.conftest import DEFAULTS, PATHS, make_engine, make_node, spawn, spawn_engine  # noqa: F401


@pytest.fixture(autouse=True, scope="session")
def _only_in_the_guest():
    if not EMULATED:
        pytest.skip("needs the guest of scripts/test rdma")


@pytest.fixture(autouse=True)
def path():
    return PATHS["rdma"]


@pytest.fixture(autouse=True)
def _laid():
    """Outlives the test's nodes, as a device cannot be removed while it is open."""
    cables = []
    yield cables
    for cable in cables:
        cable.remove()


@pytest.fixture
def cable(_laid):
    _laid.append(Cable(0))
    return _laid[-1]


@pytest.fixture
def cables(cable, _laid):
    _laid.append(Cable(1))
    return _laid


@pytest.fixture(scope="session")
def _pod():
    return make_pod()


@pytest.fixture
def pod(_pod, monkeypatch):
    """The options that `spawn` a node which, like one on another host, shares no Unix socket with ours."""
    monkeypatch.setitem(DEFAULTS, "allow_anonymous", True)
    return _pod
