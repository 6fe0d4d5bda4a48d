"""The node: all that a program calls."""

import os
from collections.abc import Sequence
from typing import Any, TypeAlias

from towline import _arguments, _core, _lifetime, _nesting
from towline._errors import InvalidArgument
from towline._op import Op

Address: TypeAlias = str | tuple[str, int]


class Node:
    """One endpoint: a port, a pool and the threads that serve them. Any thread may call any method.

    An option that is left out comes from its variable, such as TOWLINE_TOKEN, or else has its default.
    docs/settings.md explains them all.
    """

    def __init__(
        self,
        *,
        listen: Address | int | None = None,
        advertise: Address | None = None,
        pool: int | str | None = None,
        device: str | None = None,
        transport: str | None = None,
        token: str | None = None,
        allow_anonymous: bool | None = None,
        isolate: bool | None = None,
        peer_timeout: float | None = None,
        max_lease: float | None = None,
        receive_share: float | None = None,
        prefault: bool | None = None,
        socket_dir: str | os.PathLike[str] | None = None,
        threads: int | None = None,
        streams: int | None = None,
    ) -> None:
        given = {name: value for name, value in locals().items() if name != "self" and value is not None}
        self._core = _core.Node({name: _setting(name, value) for name, value in given.items()})
        _lifetime.adopt(self)

    @property
    def address(self) -> str:
        """The "host:port" that peers need."""
        return self._core.address

    def empty(self, shape: int | Sequence[int], dtype: object, *, timeout: float = 30) -> _core.Tensor:
        """An uninitialised tensor in the pool. Fill it and put it with `copy=False`, or use it as `out`."""
        return self._core.empty(
            _arguments.shape(shape), _arguments.dtype(dtype), _arguments.seconds(timeout, "timeout")
        )

    def put(
        self,
        key: str,
        data: object,
        *,
        readers: int = 1,
        ttl: float = 300,
        copy: bool = True,
        timeout: float = 30,
        group: str | None = None,
    ) -> Op:
        """Offers `data` until `readers` reads have completed, or nobody has come for `ttl` seconds.

        With `copy`, it returns once the data is in the pool, and waits up to `timeout` for room there.
        Without, readers copy from `data` itself, which must not change until the operation ends.
        """
        flat = _nesting.Flat(data, borrowed=False)
        core = self._core.put(
            _arguments.text(key, "key"),
            flat.metadata(),
            flat.leaves,
            _arguments.integer(readers, "readers"),
            _arguments.seconds(ttl, "ttl"),
            bool(copy),
            _arguments.seconds(timeout, "timeout"),
            _arguments.group(group),
        )
        return Op(self, core, is_get=False)

    def get(
        self, address: Address, key: str, *, timeout: float = 30, out: object = None, group: str | None = None
    ) -> Any:
        """Reads `key` from the node at `address`, waiting for that node and for the key until `timeout`.

        Returns a `Tensor` in the pool, or the sender's nesting of them; or `out`, filled.
        With `timeout=0`, a key that is not there raises `NotFound`.
        """
        flat = None if out is None else _nesting.Flat(out, borrowed=True)
        return _nesting.join(*self._core.get(*_read_arguments(address, key, timeout, flat, group)), flat)

    def get_async(
        self, address: Address, key: str, *, timeout: float = 30, out: object = None, group: str | None = None
    ) -> Op:
        """Starts a `get` and returns at once."""
        flat = None if out is None else _nesting.Flat(out, borrowed=True)
        return Op(
            self,
            self._core.get_async(*_read_arguments(address, key, timeout, flat, group)),
            is_get=True,
            out=flat,
        )

    def cancel(self, key: str | None = None, *, group: str | None = None) -> int:
        """Cancels this node's puts and gets that match, and returns their number once they have ended."""
        return self._core.cancel(
            None if key is None else _arguments.text(key, "key"), _arguments.group(group) or None
        )

    def register(self, tensors: object) -> None:
        """Holds long-lived memory until it is unregistered as often. No operation needs this first."""
        self._core.register(_nesting.Flat(tensors, borrowed=True).leaves)

    def unregister(self, tensors: object) -> None:
        """Undoes one `register`. Operations under way keep what they use."""
        self._core.unregister(_nesting.Flat(tensors, borrowed=True).leaves)

    def stats(self) -> dict[str, Any]:
        """The pool, the operations, the bytes received, and the path to each peer with its reason."""
        return self._core.stats()

    def close(self, timeout: float = 5) -> None:
        """Cancels what has not started to move, and gives the rest `timeout`. Tensors stay valid."""
        self._core.close(_arguments.seconds(timeout, "timeout"))

    def __enter__(self) -> "Node":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<towline.Node {self.address}>"


def _setting(name: str, value: object) -> str:
    if name == "token" and not isinstance(value, str):
        raise InvalidArgument(f"token must be a str, not {type(value).__name__}")
    if isinstance(value, tuple) and name in ("listen", "advertise"):
        return _arguments.address(value)
    return _arguments.text(str(value), name)


def _read_arguments(
    address: Address, key: str, timeout: float, out: _nesting.Flat | None, group: str | None
) -> tuple[str, str, float, list[_nesting.Leaf] | None, str]:
    return (
        _arguments.address(address),
        _arguments.text(key, "key"),
        _arguments.seconds(timeout, "timeout"),
        None if out is None else out.leaves,
        _arguments.group(group),
    )
