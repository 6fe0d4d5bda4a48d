"""The node: all that a program calls."""

import math
import os
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import msgspec

from towline import _arguments, _autograd, _core, _lifetime, _nesting, _pages
from towline._errors import InvalidArgument
from towline._op import Op
from towline._streams import StreamReader, StreamWriter
from towline._watch import Watch

Address: TypeAlias = str | tuple[str, int]
Addresses: TypeAlias = Address | Iterable[Address]

_ANY_READERS = 2**63 - 1


class Node:
    """One endpoint: a port, a pool and the threads that serve them. Any thread may call any method.

    An option that is left out comes from its variable, such as TOWLINE_TOKEN, or else has its default.
    docs/reference/settings.md explains them all.
    """

    # A finaliser may close a node after Python has emptied the modules.
    _is_finalizing = staticmethod(sys.is_finalizing)

    def __init__(
        self,
        *,
        listen: Address | int | None = None,
        advertise: Address | None = None,
        address_setting: str | None = None,
        pool: int | str | None = None,
        device: object = None,
        transport: str | None = None,
        token: str | None = None,
        token_file: str | os.PathLike[str] | None = None,
        allow_anonymous: bool | None = None,
        encrypt: bool | None = None,
        isolate: bool | None = None,
        checksum: bool | None = None,
        peer_timeout: float | None = None,
        ranks: Addresses | None = None,
        ranks_later: bool | None = None,
        store: bool | None = None,
        max_lease: float | None = None,
        delivery_ttl: float | None = None,
        receive_share: float | None = None,
        prefault: bool | None = None,
        socket_dir: str | os.PathLike[str] | None = None,
        threads: int | None = None,
        streams: int | None = None,
        attach_limit: int | str | None = None,
        device_name: str | Iterable[str] | None = None,
        gid_index: int | None = None,
        traffic_class: int | None = None,
        service_level: int | None = None,
        ack_timeout: int | None = None,
        pkey_index: int | None = None,
        gpu_nics: str | Mapping[int | str, str | list[str]] | Iterable[str] | None = None,
    ) -> None:
        given = {
            name: value for name, value in locals().copy().items() if name != "self" and value is not None
        }
        self._core = _core.Node({name: _setting(name, value) for name, value in given.items()})
        _lifetime.adopt(self)

    @property
    def address(self) -> str:
        """The "host:port" that peers need."""
        return self._core.address

    @property
    def ranks(self) -> list[str]:
        """The addresses that this node stands for when others push to it, cancel at it or watch it."""
        return self._core.ranks

    @ranks.setter
    def ranks(self, addresses: Addresses) -> None:
        self._core.ranks = _arguments.addresses(addresses)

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
        readers: int | None = 1,
        ttl: float | None = 300,
        copy: bool = True,
        timeout: float = 30,
        group: str | None = None,
        ready: int | None = None,
        retries: bool = True,
    ) -> Op:
        """Offers `data` until `readers` reads have completed, or for `ttl` seconds. None is no limit.

        With `copy`, it returns once the data is in the pool, and waits up to `timeout` for room there.
        Without, readers copy from `data` itself, which must not change until the operation ends.
        With `ready`, only so many of its bytes are written yet, until `Op.set_ready` says more.
        Without `retries`, the first read that fails or is given up ends the offer.
        """
        call = _put_arguments(key, data, readers, ttl, copy, timeout, group, ready, retries)
        return Op(self, self._core.put(*call))

    def put_async(
        self,
        key: str,
        data: object,
        *,
        readers: int | None = 1,
        ttl: float | None = 300,
        copy: bool = True,
        timeout: float = 30,
        group: str | None = None,
        ready: int | None = None,
        retries: bool = True,
    ) -> Op:
        """Starts a `put` and returns at once. Leave `data` unchanged until the result's `copied()` ends."""
        call = _put_arguments(key, data, readers, ttl, copy, timeout, group, ready, retries)
        return Op(self, self._core.put_async(*call))

    def get(
        self,
        address: Address,
        key: str,
        *,
        timeout: float = 30,
        out: object = None,
        select: object = None,
        group: str | None = None,
        content: str | None = None,
        only: str | Iterable[str] | None = None,
    ) -> Any:
        """Reads `key` from the node at `address`, waiting for that node and for the key until `timeout`.

        Returns a `Tensor` in the pool, or the sender's nesting of them; or `out`, filled. `select` is a
        NumPy-style index for all tensors. With `timeout=0`, a key that is not there raises `NotFound`.
        With `content`, the item becomes resident under that id, as pushed content does.
        With `only`, just the tensors at or under those paths are read. So they are if `select` is a dict,
        which gives an index for each path.
        """
        flat = _destination(out)
        address, key, call = _get_arguments(address, key, timeout, flat, select, group, content, only)
        join = _nesting.join if call[-1] is None else _nesting.join_part
        if flat is not None and flat.torch_tensors:
            return _autograd.received(flat, self._core.get, address, key, call, join, flat)
        return self._core.get(address, key, call, join, flat)

    def get_async(
        self,
        address: Address,
        key: str,
        *,
        timeout: float = 30,
        out: object = None,
        select: object = None,
        group: str | None = None,
        content: str | None = None,
        only: str | Iterable[str] | None = None,
    ) -> Op:
        """Starts a `get` and returns at once."""
        flat = _destination(out)
        address, key, call = _get_arguments(address, key, timeout, flat, select, group, content, only)
        join = _nesting.join if call[-1] is None else _nesting.join_part
        return _autograd.receiving(self, self._core.get_async(address, key, call), flat, join)

    def describe(self, address: Address, key: str, *, timeout: float = 30) -> Any:
        """The item that `get` would return, with a `TensorSpec` for each tensor. It uses up no reader."""
        metadata, specs = self._core.describe(
            _arguments.address(address), _arguments.text(key, "key"), _arguments.seconds(timeout, "timeout")
        )
        return _nesting.outline(
            metadata, {name: _pages.TensorSpec(*spec) for name, spec in specs.items()}, None
        )

    def open_stream(
        self,
        key: str,
        *,
        readers: int = 1,
        window: int | str = "64MiB",
        ttl: float | None = 300,
        group: str | None = None,
    ) -> StreamWriter:
        """Starts a stream of chunks, of which each of `readers` gets all, if it comes within `ttl` seconds.

        A write waits while `window` bytes are unread.
        """
        core = self._core.open_stream(
            _arguments.text(key, "key"),
            _arguments.integer(readers, "readers"),
            _arguments.size(window, "window"),
            _ttl(ttl),
            _arguments.optional(group, "group"),
        )
        return StreamWriter(self, core)

    def read_stream(
        self, address: Address, key: str, *, timeout: float = 30, group: str | None = None
    ) -> StreamReader:
        """Joins the stream `key` at `address`, as soon as that is there. `timeout` is for each chunk."""
        seconds = _arguments.seconds(timeout, "timeout")
        core = self._core.read_stream(
            _arguments.address(address), _arguments.text(key, "key"), _arguments.optional(group, "group")
        )
        return StreamReader(self, core, seconds)

    def push(
        self,
        addresses: Addresses,
        key: str,
        data: object,
        *,
        content: str | None = None,
        copy: bool = True,
        timeout: float = 30,
        group: str | None = None,
    ) -> Op:
        """Delivers `data` to every rank of the nodes at `addresses`, or to none.

        `content` names bytes that never change: ranks then copy them once, and cache them.
        `copy` is as for `put`.
        """
        return Op(
            self, self._core.push(*_push_arguments(addresses, key, data, content, copy, timeout, group))
        )

    def push_async(
        self,
        addresses: Addresses,
        key: str,
        data: object,
        *,
        content: str | None = None,
        copy: bool = True,
        timeout: float = 30,
        group: str | None = None,
    ) -> Op:
        """Starts a `push` and returns at once. Leave `data` unchanged until the result's `copied()` ends."""
        call = _push_arguments(addresses, key, data, content, copy, timeout, group)
        return Op(self, self._core.push_async(*call))

    def take(self, key: str, *, timeout: float = 30, out: object = None, content: str | None = None) -> Any:
        """Waits for the delivery of `key`, consumes it, and returns it as `get` would.

        With `content`, a delivery of other content is refused and stays.
        """
        flat = _destination(out)
        key, call = _take_arguments(key, timeout, flat, content, True)
        if flat is not None and flat.torch_tensors:
            return _autograd.received(flat, self._core.take, key, call, _nesting.join, flat)
        return self._core.take(key, call, _nesting.join, flat)

    def take_async(
        self,
        key: str,
        *,
        timeout: float = 30,
        out: object = None,
        content: str | None = None,
        exclusive: bool = True,
    ) -> Op:
        """Starts a `take` and returns at once.

        Unless it is `exclusive`, other operations may have the same `out`, and you keep their copies apart.
        """
        flat = _destination(out)
        core = self._core.take_async(*_take_arguments(key, timeout, flat, content, bool(exclusive)))
        return _autograd.receiving(self, core, flat, _nesting.join)

    def lookup(self, content: str, *, group: str | None = None) -> Any:
        """The resident item, or None. It is not evicted while its tensors live."""
        item = self._core.lookup(_arguments.text(content, "content"), _arguments.optional(group, "group"))
        return None if item is None else _nesting.join(*item, None)

    def keep(self, content: str, data: object, *, timeout: float = 30, group: str | None = None) -> Any:
        """Copies `data` into the cache, unless the content is resident, and returns it as `lookup` would."""
        content, seconds = _arguments.text(content, "content"), _arguments.seconds(timeout, "timeout")
        group, flat = _arguments.optional(group, "group"), _nesting.Flat(data, borrowed=False)
        return _nesting.join(*self._core.keep(content, flat.metadata(), flat.leaves, seconds, group), None)

    def status(self, key: str) -> str:
        """Where the delivery of `key` stands here, such as "unknown", "filling", "ready" or "cancelled"."""
        return self._core.status(_arguments.text(key, "key"))

    def clear_cache(self) -> int:
        """Forgets all content, and returns the number of items. Deliveries and tensors stay valid."""
        return self._core.clear_cache()

    def watch(self, addresses: Addresses | None = None) -> Watch:
        """The events of this node, or of every rank at `addresses`, starting with what is ready there."""
        return Watch(self, self._core.watch(None if addresses is None else _arguments.addresses(addresses)))

    def cancel(
        self,
        key: str | None = None,
        *,
        group: str | None = None,
        at: Addresses | None = None,
        timeout: float = 30,
    ) -> int:
        """Cancels the operations and deliveries that match, here or else at every rank of `at`.

        Returns their number. Matching pushes that arrive there within the next hour are refused.
        """
        if at is None:
            return self._core.cancel(*_filter(key, group))
        core = self._cancel_at(key, group, at, timeout)
        core.result(None, False)
        return core.cancelled_count()

    def cancel_async(
        self, key: str | None = None, *, group: str | None = None, at: Addresses, timeout: float = 30
    ) -> Op:
        """Starts a `cancel` at other nodes and returns at once."""
        return Op(self, self._cancel_at(key, group, at, timeout))

    def _cancel_at(self, key: str | None, group: str | None, at: Addresses, timeout: float) -> _core.Op:
        seconds = _arguments.seconds(timeout, "timeout")
        return self._core.cancel_at(_arguments.addresses(at), *_filter(key, group), seconds)

    def register(self, tensors: object) -> None:
        """Holds long-lived memory until it is unregistered as often.

        No operation needs this first, but RDMA and CUDA IPC reach only the pool and such memory directly.
        """
        self._core.register(_nesting.Flat(tensors, borrowed=True).leaves)

    def unregister(self, tensors: object) -> None:
        """Undoes one `register`. Operations under way keep what they use."""
        self._core.unregister(_nesting.Flat(tensors, borrowed=True).leaves)

    def stats(self) -> dict[str, Any]:
        """The pool, the operations, the bytes moved, and the path to each peer with its reason."""
        return msgspec.json.decode(self._core.stats(), type=dict[str, Any])

    def close(self, timeout: float = 5) -> None:
        """Gives pushes and copies under way `timeout`, and cancels the rest. Tensors stay valid."""
        self._core.close(0 if self._is_finalizing() else _arguments.seconds(timeout, "timeout"))

    def __enter__(self) -> "Node":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<towline.Node {self.address}>"


def _setting(name: str, value: object) -> str:
    if name == "token" and not isinstance(value, str):
        raise InvalidArgument(f"token must be a str, not {type(value).__name__}")
    if name == "ranks":
        return ",".join(_arguments.addresses(value))
    if name == "gpu_nics" and isinstance(value, Mapping):
        lists = {gpu: nics if isinstance(nics, list | tuple) else [nics] for gpu, nics in value.items()}
        value = [f"{gpu}={_arguments.text(nic, name)}" for gpu, nics in lists.items() for nic in nics]
    if name in ("device_name", "gpu_nics") and isinstance(value, Iterable) and not isinstance(value, str):
        value = ",".join(_arguments.text(one, name) for one in value)
    if isinstance(value, tuple) and name in ("listen", "advertise"):
        return _arguments.address(value)
    return _arguments.text(str(value), name)


def _filter(key: str | None, group: str | None) -> tuple[str | None, str | None]:
    return _arguments.optional(key, "key") or None, _arguments.optional(group, "group") or None


def _destination(out: object) -> _nesting.Flat | None:
    return None if out is None else _nesting.Flat(out, borrowed=True, is_out=True)


def _ttl(ttl: float | None) -> float:
    return math.inf if ttl is None else _arguments.seconds(ttl, "ttl")


def _put_arguments(
    key: str,
    data: object,
    readers: int | None,
    ttl: float | None,
    copy: bool,
    timeout: float,
    group: str | None,
    ready: int | None,
    retries: bool,
) -> tuple[Any, ...]:
    key = _arguments.text(key, "key")
    options = (
        _ANY_READERS if readers is None else _arguments.integer(readers, "readers"),
        _ttl(ttl),
        bool(copy),
        _arguments.seconds(timeout, "timeout"),
        _arguments.optional(group, "group"),
        -1 if ready is None else _arguments.size(ready, "ready"),
        bool(retries),
    )
    flat = _nesting.Flat(data, borrowed=ready is not None)  # Last, as it may copy.
    return key, flat.metadata(), flat.leaves, *options


def _push_arguments(
    addresses: Addresses,
    key: str,
    data: object,
    content: str | None,
    copy: bool,
    timeout: float,
    group: str | None,
) -> tuple[Any, ...]:
    ranks, key = _arguments.addresses(addresses), _arguments.text(key, "key")
    options = (
        _arguments.optional(content, "content"),
        bool(copy),
        _arguments.seconds(timeout, "timeout"),
        _arguments.optional(group, "group"),
    )
    flat = _nesting.Flat(data, borrowed=False, has_content=content is not None)
    return ranks, key, flat.metadata(), flat.leaves, *options


def _get_arguments(
    address: Address,
    key: str,
    timeout: float,
    out: _nesting.Flat | None,
    select: object,
    group: str | None,
    content: str | None,
    only: object,
) -> tuple[str, str, tuple[object, ...]]:
    seconds = _arguments.seconds(timeout, "timeout")
    selection, parts = _pages.choice(select, only)
    call = (
        seconds,
        None if out is None else out.leaves,
        "" if group is None else _arguments.optional(group, "group"),
        selection,
        "" if content is None else _arguments.optional(content, "content"),
        parts,
    )
    return _arguments.address(address), _arguments.text(key, "key"), call


def _take_arguments(
    key: str, timeout: float, out: _nesting.Flat | None, content: str | None, exclusive: bool
) -> tuple[str, tuple[object, ...]]:
    call = _arguments.seconds(timeout, "timeout"), out and out.leaves, _arguments.optional(content, "content")
    return _arguments.text(key, "key"), (*call, exclusive)
