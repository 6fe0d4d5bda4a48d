"""Redis and Valkey, through the client of either."""

import contextlib
import importlib
import inspect
import re
from collections.abc import Mapping
from types import ModuleType
from typing import Any
from urllib.parse import urlencode

import torch

from towline import InvalidArgument, Unavailable
from towline.integrations.stores import _redis_value
from towline.integrations.stores._backend import Found, Rejected, Shape, size_of
from towline.integrations.stores._url import Url

# Servers and proxies drop the connection for a longer value, unless they are told otherwise.
_MAX_VALUE_BYTES = 512 << 20
_SECONDS = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}


class RedisBackend:
    def __init__(self, url: Url, dtype: torch.dtype, patience: float) -> None:
        self._expiry = _expiry(url.query.get("ttl"))
        package = _package(url.scheme)
        self._client = _client(package, url, patience)
        self._refusal: type[Exception] = package.ResponseError
        self._dtype = dtype

    def connect(self) -> None:
        self._client.ping()

    def read(self, wanted: Mapping[str, Shape]) -> Found:
        # One round trip settles all misses, and keeps a value of any other size from being fetched.
        pipeline = self._client.pipeline(transaction=False)
        for key in wanted:
            pipeline.strlen(key)
        for (key, shape), length in zip(wanted.items(), pipeline.execute(raise_on_error=False), strict=True):
            expected = _redis_value.HEADER_BYTES + size_of(shape, self._dtype)
            if isinstance(length, Exception):
                yield key, Rejected(length)
            elif length == expected:
                yield from self._fetch(key, shape)
            elif length:
                yield key, Rejected(f"it has {length} bytes, not {expected}")

    def write(self, key: str, tensor: torch.Tensor) -> None:
        if _redis_value.HEADER_BYTES + tensor.nbytes > _MAX_VALUE_BYTES:
            raise Rejected("it is larger than 512 MiB")
        try:
            self._client.set(key, _redis_value.encode(key, tensor), ex=self._expiry)
        except self._refusal as error:
            raise Rejected(error) from error

    def close(self, timeout: float) -> None:
        with contextlib.suppress(Exception):  # A thread may be closing the same connection.
            self._client.connection_pool.disconnect()

    def _fetch(self, key: str, shape: Shape) -> Found:
        try:
            if (value := self._client.get(key)) is not None:
                yield key, _redis_value.decode(key, value, shape, self._dtype)
        except (Rejected, self._refusal) as error:
            yield key, Rejected(error)


def _expiry(text: str | None) -> int | None:
    if text is None:
        return None
    match = re.fullmatch(r"(\d{1,9})\s*([smhd]?)", text.strip().lower())
    if match is None or not int(match[1]):
        raise InvalidArgument(f"ttl must be a time such as 3600, 90m, 12h or 7d, not {text!r}")
    return int(match[1]) * _SECONDS[match[2]]


def _package(scheme: str) -> ModuleType:
    """Either client speaks to either server."""
    names = ("valkey", "redis") if scheme.startswith("valkey") else ("redis", "valkey")
    for name in names:
        with contextlib.suppress(ImportError):
            return importlib.import_module(name)
    raise Unavailable(f"a {scheme}:// store needs its client: pip install {names[0]}")


def _client(package: ModuleType, url: Url, patience: float) -> Any:
    on_socket = url.scheme == "unix"
    if not (url.parts.path if on_socket else url.parts.hostname):
        raise InvalidArgument(f"{url.name} lacks {'the path of a socket' if on_socket else 'a host'}")
    # The clients would silently take database 0.
    if not on_socket and not re.fullmatch(r"/?\d*/?", url.parts.path):
        raise InvalidArgument(f"the path of {url.name} must be the number of a database")
    parameters = set(inspect.signature(package.Redis.__init__).parameters) - {"self", "decode_responses"}
    url.allow_only({"ttl", *parameters})

    scheme = url.scheme.replace("valkey", "redis")
    query = urlencode({name: value for name, value in url.query.items() if name != "ttl"})
    try:
        client = package.Redis.from_url(
            f"{scheme}://{url.parts.netloc}{url.parts.path}?{query}",
            socket_timeout=patience,
            socket_connect_timeout=patience,
        )
        # Some parameters are checked only here. It does not connect.
        client.connection_pool.connection_class(**client.connection_pool.connection_kwargs)
    except Exception as error:
        raise InvalidArgument(f"the parameters of {url.name} are wrong: {error}") from None
    return client
