import os

import pytest

from loopback import require_loopback_only
from store import servers
from store.entries import NAMESPACE
from support import PATIENCE, wait_until
from towline.integrations.stores import SharedStore, _store

# Mooncake listens on every interface, so test_namespace.py runs its tests in a pytest of their own.
IN_NAMESPACE = "STORE_TESTS_IN_NAMESPACE" in os.environ
collect_ignore = ["test_namespace.py"] if IN_NAMESPACE else ["test_mooncake.py"]
KINDS = ["mooncake"] if IN_NAMESPACE else ["towline", pytest.param("redis", marks=pytest.mark.slow)]


@pytest.fixture(autouse=True)
def _only_the_callers_deadline(monkeypatch):
    """No other timeout then hides a call that would block, or notices a busy machine."""
    monkeypatch.setattr(_store, "_GRACE_SECONDS", 3600)
    monkeypatch.setenv("TOWLINE_PEER_TIMEOUT", "3600")
    for name in ("MOONCAKE_CONFIG_PATH", "MOONCAKE_REQUESTER_LOCAL_HOSTNAME"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture(params=KINDS)
def kind(request):
    return request.param


@pytest.fixture
def idle_server(kind):
    if kind == "mooncake":
        require_loopback_only()
    server = getattr(servers, kind.title())()
    yield server
    server.kill()


@pytest.fixture
def server(idle_server):
    return idle_server.start()


@pytest.fixture
def open_store(request):
    def open_store(url, namespace=NAMESPACE, *, timeout=PATIENCE, wait=True, **options):
        store = SharedStore(url, namespace, timeout=timeout, **options)
        request.addfinalizer(lambda: store.close(timeout=0))
        wait_until(lambda: not wait or store.stats()["available"])
        return store

    return open_store


@pytest.fixture
def store(server, open_store):
    return open_store(server.url())
