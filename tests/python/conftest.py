import functools
import importlib
import os
import signal
from dataclasses import dataclass

import pytest

import towline
from engines import Engine
from hosts import Site
from logs import caplog  # noqa: F401 - it takes the place of pytest's.
from nixl_agents import NixlAgent
from processes import Remote
from support import ALWAYS_ATTACH
from towline._adapting import warn_once


@dataclass(frozen=True)
class Path:
    """A way for bytes to travel: the options that choose it, and what stats() must then report."""

    options: dict
    transport: str
    pool_route: str
    caller_route: str

    @property
    def unregistered_route(self):
        """`caller_route` is for memory that is registered where that matters."""
        return "rdma_staged" if self.transport == "rdma" else self.caller_route

    @property
    def needs_the_source(self):
        """Whether a read stalls while its source is frozen."""
        return self.caller_route in ("ring", "stream", "rdma_staged")


PATHS = {
    "shm": Path({"transport": "shm", **ALWAYS_ATTACH}, "shm", "mapped", "attach"),
    "ring": Path({"transport": "shm", "isolate": True}, "shm", "ring", "ring"),
    "tcp": Path({"transport": "tcp"}, "tcp", "stream", "stream"),
    "rdma": Path({"transport": "rdma"}, "rdma", "rdma", "rdma"),
    "staged": Path({"transport": "rdma", "isolate": True}, "rdma", "rdma_staged", "rdma_staged"),
}
# Every test that takes `path` runs on each of these.
CHOSEN = os.environ.get("TEST_PATHS", "shm,ring,tcp").split(",")

# Tests of silence choose a short peer_timeout. The others must not notice a busy machine.
DEFAULTS = {"pool": "32MiB", "prefault": False, "peer_timeout": 60}


def pytest_configure():
    # A job in the background of a script ignores Ctrl-C, and so would each process that a test starts.
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def _no_settings_from_outside(monkeypatch):
    for name in set(os.environ) - {"TOWLINE_BUILD_DIR"}:
        if name.startswith(("TOWLINE_", "MC_", "NIXL_", "UCX_")):
            monkeypatch.delenv(name)


@pytest.fixture(autouse=True)
def _warn_afresh():
    warn_once.cache_clear()


@pytest.fixture(params=CHOSEN)
def path(request):
    return PATHS[request.param]


def _factory(request, make, finish):
    options = request.getfixturevalue("path").options if "path" in request.fixturenames else {}

    def create(**own):
        made = make(**{**DEFAULTS, **options, **own})
        request.addfinalizer(lambda: finish(made))
        return made

    return create


@pytest.fixture
def make_node(request):
    """Makes nodes in this process, on the test's `path` if it has one."""
    return _factory(request, towline.Node, lambda node: node.close(timeout=0))


@pytest.fixture
def spawn(request):
    """The same, each in a process of its own."""
    return _factory(request, Remote, Remote.kill)


@pytest.fixture
def make_engine(request):
    """The same two for drop-in engines."""
    return _factory(request, lambda **options: Engine(options), Engine.close)


@pytest.fixture
def spawn_engine(request):
    return _factory(request, lambda **options: Remote(Engine, **options), Remote.kill)


@pytest.fixture
def make_agent(request):
    """The same for agents of NIXL's drop-in."""
    return _factory(request, lambda **options: NixlAgent(options), NixlAgent.close)


@pytest.fixture
def spawn_agent(request):
    return _factory(request, functools.partial(Remote, NixlAgent), Remote.kill)


@pytest.fixture
def site():
    with Site() as site:
        yield site


@pytest.fixture
def torch():
    """Only for the tests that need it: in the RDMA guest, the import takes half a minute."""
    return importlib.import_module("torch")


@pytest.fixture
def source(make_node):
    return make_node()


@pytest.fixture
def reader(make_node):
    return make_node()


@pytest.fixture
def move(source, reader):
    def move(data, copy=True, **options):
        op = source.put("key", data, copy=copy)
        received = reader.get(source.address, "key", **options)
        op.result()
        return received

    return move
