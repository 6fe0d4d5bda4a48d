"""From a URL to a client of Redis or Valkey, whether the server stands alone or is a node of a cluster."""

import contextlib
import importlib
import inspect
import re
from types import ModuleType
from typing import Any
from urllib.parse import urlencode

from towline import InvalidArgument, Unavailable
from towline.integrations.stores._url import NO_SENTINEL, Url


class Server:
    """How to reach it. Making one checks the URL, and does not connect."""

    def __init__(self, url: Url, timeout: float) -> None:
        self.package = _package(url.scheme)
        self._url = _clients_url(self.package, url)
        self._timeouts = {"socket_timeout": timeout, "socket_connect_timeout": timeout}
        # A cluster's nodes as they were last seen, since the one in the URL may have gone.
        self.nodes: list[tuple[str, int]] = []
        try:
            pool = self.plain_client().connection_pool
            pool.connection_class(**pool.connection_kwargs)  # Some parameters are checked only here.
        except Exception as error:
            raise InvalidArgument(f"the parameters of {url.name} are wrong: {error}") from None

    def plain_client(self) -> Any:
        return self.package.Redis.from_url(self._url, **self._timeouts)

    def cluster_client(self, nodes: list[tuple[str, int]]) -> Any:
        """Returns once every primary has said that the cluster works."""
        package = self.package
        client = package.RedisCluster.from_url(
            self._url,
            startup_nodes=[package.cluster.ClusterNode(*node) for node in nodes],
            require_full_coverage=True,
            retry=package.retry.Retry(package.backoff.NoBackoff(), 0),  # The store has pauses of its own.
            **self._timeouts,
        )
        try:
            for primary in client.get_primaries():
                if client.cluster_info(target_nodes=primary)["cluster_state"] != "ok":
                    raise Unavailable(f"{primary.name} says that it is down")
        except Exception:
            client.disconnect_connection_pools()
            raise
        self.nodes = [(node.host, node.port) for node in client.get_nodes()]
        return client


class Connection:
    """One thread's client, opened when it is needed. Any thread may call `expire` and `close`."""

    def __init__(self, server: Server) -> None:
        self._server = server
        self._client: Any = None
        self._is_current = False
        self._is_closed = False

    def client(self) -> Any:
        if self._is_closed:
            raise Unavailable("the store is closed", reason="node_closed")
        if not self._is_current:
            self._disconnect()
            self._open()
            self._is_current = True
        return self._client

    def expire(self) -> None:
        """The next call dials anew, and so reaches whichever server has the address by then."""
        self._is_current = False

    def close(self) -> None:
        self._is_closed = True
        self._disconnect()

    def _open(self) -> None:
        server = self._server
        failure = None
        if server.nodes:
            try:
                self._client = server.cluster_client(server.nodes)
                return
            except Exception as error:
                failure = _in_cluster(error)  # Unless the URL has come to lead to another server.
        self._client = server.plain_client()  # Before it blocks, so that `close` finds it.
        try:
            self._client.ping()
        except Exception as error:
            raise failure or error from None
        if self._knows("CLUSTER", "SLOTS"):
            self._disconnect()
            try:
                self._client = server.cluster_client([])
            except Exception as error:
                raise _in_cluster(error) from None
        elif self._knows("SENTINEL", "MASTERS"):
            raise Unavailable(NO_SENTINEL)
        else:
            server.nodes = []

    def _knows(self, *command: str) -> bool:
        """INFO would tell the server's kind too, but ACLs class it as dangerous."""
        try:
            self._client.execute_command(*command)
        except self._server.package.ResponseError:
            return False
        return True

    def _disconnect(self) -> None:
        client = self._client
        with contextlib.suppress(Exception):  # Another thread may be closing the same connection.
            if isinstance(client, self._server.package.RedisCluster):
                client.disconnect_connection_pools()
            elif client is not None:
                client.connection_pool.disconnect()


def _in_cluster(error: Exception) -> Unavailable:
    return Unavailable(f"its cluster cannot be used: {error}")


def _package(scheme: str) -> ModuleType:
    """Either client speaks to either server."""
    names = ("valkey", "redis") if scheme.startswith("valkey") else ("redis", "valkey")
    for name in names:
        with contextlib.suppress(ImportError):
            return importlib.import_module(name)
    raise Unavailable(f"a {scheme}:// store needs its client: pip install {names[0]}")


def _clients_url(package: ModuleType, url: Url) -> str:
    on_socket = url.scheme == "unix"
    if not (url.parts.path if on_socket else url.parts.hostname):
        raise InvalidArgument(f"{url.name} lacks {'the path of a socket' if on_socket else 'a host'}")
    # The clients would silently take database 0.
    if not on_socket and not re.fullmatch(r"/?\d*/?", url.parts.path):
        raise InvalidArgument(f"the path of {url.name} must be the number of a database")
    parameters = set(inspect.signature(package.Redis.__init__).parameters) - {"self", "decode_responses"}
    url.allow_only({"ttl", *parameters})
    query = urlencode({name: value for name, value in url.query.items() if name != "ttl"})
    return f"{url.scheme.replace('valkey', 'redis')}://{url.parts.netloc}{url.parts.path}?{query}"
