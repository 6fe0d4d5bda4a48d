"""Redis and Valkey, through the client of either."""

import contextlib
import re
from collections.abc import Iterator, Mapping

import torch

from towline import InvalidArgument, Unavailable
from towline.integrations.stores import _redis_value
from towline.integrations.stores._backend import Found, Rejected, Shape, size_of
from towline.integrations.stores._redis_connection import Connection, Server
from towline.integrations.stores._url import Url

_SECONDS = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}


class RedisBackend:
    def __init__(self, url: Url, dtype: torch.dtype, timeout: float) -> None:
        self._expiry = _expiry(url.query.get("ttl"))
        server = Server(url, timeout)
        self._errors = server.package.exceptions
        self._reading, self._writing = Connection(server), Connection(server)
        self._dtype = dtype
        # The key whose write has put the store out of use. A client that only loads may use a replica.
        self._unwritten: str | None = None

    def connect(self) -> None:
        self._writing.expire()
        self._reading.expire()
        self._reading.client()
        if key := self._unwritten:
            self._check_writable(self._reading, key)
            self._unwritten = None

    def read(self, wanted: Mapping[str, Shape]) -> Found:
        client = self._reading.client()
        with self._explained():
            # One round trip settles all misses, and keeps a value of any other size from being fetched.
            pipeline = client.pipeline(transaction=False)
            for key in wanted:
                pipeline.strlen(key)
            lengths = pipeline.execute(raise_on_error=False)
            for (key, shape), length in zip(wanted.items(), lengths, strict=True):
                expected = _redis_value.HEADER_BYTES + size_of(shape, self._dtype)
                try:
                    if isinstance(length, Exception):
                        raise length
                    if length and length != expected:
                        raise Rejected(f"it has {length} bytes, not {expected}")
                    if length and (value := client.get(key)) is not None:
                        yield key, _redis_value.decode(key, value, shape, self._dtype)
                except Rejected as error:
                    yield key, error
                except self._errors.ResponseError as error:
                    if not str(error).startswith("WRONGTYPE"):
                        raise
                    yield key, Rejected(error)

    def write(self, key: str, tensor: torch.Tensor) -> None:
        """A failover and a value beyond the server's limit may both just end the connection.

        So after a failure it dials anew, sees whether the server takes a write at all, and tries once more.
        """
        value = _redis_value.encode(key, tensor)
        for is_retry in (False, True):
            client = self._writing.client()
            try:
                client.set(key, value, ex=self._expiry)
            except (self._errors.OutOfMemoryError, self._errors.NoPermissionError) as error:
                raise Rejected(error) from error
            except self._errors.TimeoutError:
                raise
            except Exception as error:
                cause = str(error)
            else:
                if is_retry:
                    self._reading.expire()  # It may still be with the former primary.
                return
            self._writing.expire()
            try:
                self._check_writable(self._writing, key)
            except Exception:
                self._unwritten = key
                raise
        raise Rejected(
            f"the server takes small values, but not this one of {len(value)} bytes; "
            f"see its proto-max-bulk-len and client-query-buffer-limit: {cause}"
        )

    def close(self, timeout: float) -> None:
        self._reading.close()
        self._writing.close()

    def _check_writable(self, connection: Connection, key: str) -> None:
        """It writes nothing, as no such key exists. The name has the prefix and the slot of `key`."""
        errors = self._errors
        with self._explained(), contextlib.suppress(errors.OutOfMemoryError, errors.NoPermissionError):
            connection.client().set(f"{key}@probe:{{{key}}}", b"", xx=True)

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except self._errors.ReadOnlyError:
            raise Unavailable("it is a read-only replica, and the URL must lead to the primary") from None
        except self._errors.ResponseError as error:
            # A cluster's client follows redirections. Of the plain ones, only redis has a class for them.
            if isinstance(error, self._errors.AskError) or str(error).startswith(("MOVED ", "ASK ")):
                raise Unavailable(
                    "it is a node of a cluster, and its user may not run CLUSTER SLOTS"
                ) from None
            raise


def _expiry(text: str | None) -> int | None:
    if text is None:
        return None
    match = re.fullmatch(r"(\d{1,9})\s*([smhd]?)", text.strip().lower())
    if match is None or not int(match[1]):
        raise InvalidArgument(f"ttl must be a time such as 3600, 90m, 12h or 7d, not {text!r}")
    return int(match[1]) * _SECONDS[match[2]]
