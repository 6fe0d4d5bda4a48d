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
    """Towline's endpoint in a process. It sends and receives items, and any thread may call it.

    A node listens on its port as soon as it is created. Use it as a context manager, or call `close`. In all
    of its methods, times are in seconds, and an address is `"host:port"` or `(host, port)`.

    An option that you leave out is read from its environment variable, such as `TOWLINE_TOKEN` for `token`,
    or else has its default. [Settings](settings.md) explains every option. Most programs need only the ones
    below.

    Args:
        listen: The address to listen on. The default is a free port of 127.0.0.1.
        pool: The size of the pool, such as `"256MiB"`. The default is 1 GiB.
        device: Where the pool lies: `"cpu"`, which is the default, or a GPU such as `"cuda:0"`.
        token: The secret that all nodes share. Without it, only processes of the same user on the same host
            can connect.

    Raises:
        InvalidArgument: An option or an environment variable has a wrong value.
        Unavailable: The port, the device or the memory for the pool is not available.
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
        """The `"host:port"` at which peers reach this node."""
        return self._core.address

    @property
    def ranks(self) -> list[str]:
        """The addresses of the ranks that this node stands for. You can assign to it.

        A `push`, `cancel` or `watch` that names this node goes to exactly these addresses. So the list must
        include this node's own address if it is one of the ranks. While the list is empty, the node stands
        for itself.
        """
        return self._core.ranks

    @ranks.setter
    def ranks(self, addresses: Addresses) -> None:
        self._core.ranks = _arguments.addresses(addresses)

    def empty(self, shape: int | Sequence[int], dtype: object, *, timeout: float = 30) -> _core.Tensor:
        """Allocates an uninitialised tensor in the pool.

        Fill the tensor and `put` it with `copy=False`, which is the fastest way to send on one host. You can
        also use it as `out`.

        Args:
            shape: The tensor's shape, or its length.
            dtype: A name such as `"bfloat16"`, or a dtype of torch or NumPy.
            timeout: How long to wait for room in the pool.

        Returns:
            The tensor. Its room is freed when it and all its views are gone.

        Raises:
            PoolFull: The pool had no room in time, or is smaller than the tensor.
        """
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
        """Offers `data` under `key`, for other nodes to read with `get`.

        The call does not wait for a reader. A process that is about to exit should wait for the returned
        `Op`, because closing the node withdraws its offers.

        Putting a key again replaces its offer. The earlier `Op`, and any read of it that is under way, then
        ends in `Expired`. Of two puts that overlap in time, the one that was called later stays. A put that
        finds no room leaves the earlier offer in place.

        Args:
            key: The name by which readers ask for the item.
            data: A tensor, or tensors and plain values in dicts, lists and tuples. See [Data](data.md).
            readers: How many complete reads end the offer, or `None` for no limit. A read that fails or is
                cancelled does not count. Surplus readers wait, and step in if a read fails.
            ttl: For how long new reads may start, or `None` for no limit. Reads that are under way at that
                time may still finish.
            copy: If true, the call copies `data` into the pool, and you may change `data` once it returns. If
                false, readers copy straight from `data`. That needs no room in the pool, but `data` must not
                change until the operation has ended.
            timeout: How long to wait for room in the pool.
            group: A label by which `cancel` can find this operation, such as a request's id.
            ready: For a [growing item](data.md#growing-items), the number of bytes that are already written.
                `Op.set_ready` announces the rest. It needs `copy=False`.
            retries: If false, the first read that fails or is cancelled ends the offer in `Expired`.

        Returns:
            An operation that succeeds when `readers` reads have completed. It ends in `Expired` if `ttl`
            passes first.

        Raises:
            PoolFull: The pool had no room in time, or is smaller than the item.
            InvalidArgument: `data` cannot be sent, or `key` names a stream.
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
        """Starts a `put`, with the same arguments, and returns at once.

        Returns:
            The put's operation, which also covers the wait for room and so may end in `PoolFull`. Leave
            `data` unchanged until the operation's `copied()` has ended.
        """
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
        """Reads the item that the node at `address` offers under `key`.

        The call waits for that node to start, for the key to be offered and for room in the pool. So the
        sender and the reader may start in any order. A get that fails or is cancelled does not count as one
        of the offer's `readers`.

        Args:
            address: The sender's address.
            key: The key that the sender gave to `put`.
            timeout: The time limit for the whole read. With 0, the call does not wait for the peer to start,
                for the key or for room. The peer then has `peer_timeout` to answer, and the copy has
                `max_lease` to finish.
            out: [Your own tensors](data.md#receiving-into-your-own-tensors) to receive into, nested like the
                item and with the same shapes and dtypes. Without it, the item lands in the pool.
            select: A NumPy-style index, such as `numpy.s_[:, :4]`, that picks the part to read of every
                tensor. A dict from paths to indices reads only those paths, each with its own index. See
                [Pages](../guides/pages.md).
            group: A label by which `cancel` can find this operation, such as a request's id.
            content: A content id under which this node also caches the item, for `lookup`. It cannot be
                combined with `out`, or with reading a part.
            only: The paths to read, such as `["fc", "blocks/[0]"]`. A path includes all tensors under it.

        Returns:
            The item, with a `Tensor` in the place of each tensor. With `out`, the filled `out`.

        Raises:
            Timeout: The peer, the key or the end of the copy was still missing at the time limit.
            NotFound: `timeout` is 0, and the key is not offered.
            PoolFull: This node's pool had no room in time.
            Expired: The offer was withdrawn or replaced during the read.
            PeerLost: The sender died, closed its node or fell silent.
            Refused: The token or the version of the two nodes does not match.
            InvalidArgument: `out`, `select` or `only` does not fit the item.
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
        """Starts a `get`, with the same arguments, and returns at once.

        Start several of these to read from several senders at the same time.

        Returns:
            An operation whose result is the item, or the error that `get` would raise.
        """
        flat = _destination(out)
        address, key, call = _get_arguments(address, key, timeout, flat, select, group, content, only)
        join = _nesting.join if call[-1] is None else _nesting.join_part
        return _autograd.receiving(self, self._core.get_async(address, key, call), flat, join)

    def describe(self, address: Address, key: str, *, timeout: float = 30) -> Any:
        """Returns the structure of an offered item, without reading its tensors.

        It waits and fails as `get` does, but does not count as one of the offer's `readers`.

        Args:
            address: The sender's address.
            key: The key that the sender gave to `put`.
            timeout: How long to wait for the peer and the key.

        Returns:
            The item's nesting and plain values, with a `TensorSpec` in the place of each tensor.
        """
        metadata, specs = self._core.describe(
            _arguments.address(address), _arguments.text(key, "key"), _arguments.seconds(timeout, "timeout")
        )
        return _nesting.outline(metadata, {name: _pages.TensorSpec(*spec) for name, spec in specs.items()})

    def open_stream(
        self,
        key: str,
        *,
        readers: int = 1,
        window: int | str = "64MiB",
        ttl: float | None = 300,
        group: str | None = None,
    ) -> StreamWriter:
        """Opens a [stream](../guides/streams.md) under `key`, for other nodes to read with `read_stream`.

        Args:
            key: The name by which readers ask for the stream.
            readers: The number of readers. Each of them gets every chunk.
            window: The number of unread bytes at which a write waits, such as `"64MiB"`.
            ttl: How long the readers have to join, or `None` for no limit.
            group: A label by which `cancel` can find this stream, such as a request's id.

        Returns:
            The stream's writer.

        Raises:
            InvalidArgument: `key` already names an offer or another stream.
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
        """Joins the stream that the node at `address` writes under `key`.

        The call returns at once, and the stream need not exist yet.

        Args:
            address: The writer's address.
            key: The key that the writer gave to `open_stream`.
            timeout: How long to wait for each chunk.
            group: A label by which `cancel` can find this reader, such as a request's id.

        Returns:
            An iterator over the chunks, for `for` and `async for`.
        """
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
        """[Delivers](../guides/push.md) `data` to every rank of the nodes at `addresses`.

        Each rank then gets the item with `take`. If the push fails at one rank, it is withdrawn from the
        other ranks that have not yet taken it.

        Args:
            addresses: One address or several. A node whose `ranks` is set stands for those ranks.
            key: The name by which the ranks take the item.
            data: A tensor, or tensors and plain values in dicts, lists and tuples. See [Data](data.md).
            content: A content id for bytes that never change. A rank caches such an item, and does not copy
                it again when it is pushed under another key.
            copy: If true, the call copies `data` into the pool, and you may change `data` once it returns. If
                false, `data` must not change until the operation has ended.
            timeout: The time limit for the whole push, which is cut to an hour. With 0, the push waits
                neither for a rank to start nor for room.
            group: A label by which `cancel` can find this push, here and at the ranks.

        Returns:
            An operation that succeeds when every rank can take the item. Its `ranks()` gives the outcome at
            each rank.

        Raises:
            PoolFull: This node's pool had no room in time. A failure at a rank ends the operation instead.
            InvalidArgument: `data` cannot be sent.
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
        """Starts a `push`, with the same arguments, and returns at once.

        Returns:
            The push's operation, which also covers the wait for room. Leave `data` unchanged until the
            operation's `copied()` has ended.
        """
        call = _push_arguments(addresses, key, data, content, copy, timeout, group)
        return Op(self, self._core.push_async(*call))

    def take(self, key: str, *, timeout: float = 30, out: object = None, content: str | None = None) -> Any:
        """Waits for an item to be pushed to this node under `key`, and consumes that delivery.

        A take that times out or is interrupted leaves the delivery for the next take.

        Args:
            key: The key that the sender gave to `push`.
            timeout: How long to wait. With 0, the call takes only a delivery that is ready.
            out: Your own tensors to receive into, as for `get`. If the take starts before the push, the bytes
                land there directly.
            content: The content id that the delivery must have. A delivery of other content is refused, and
                stays.

        Returns:
            The item, as `get` returns it.

        Raises:
            Timeout: No delivery was ready in time.
            NotFound: `timeout` is 0, and no delivery is ready.
            Cancelled: The key was cancelled, or the sender gave up.
            Expired: The delivery had waited for longer than `delivery_ttl`.
            PeerLost: The sender was lost during the push. Take again to wait for a retry.
            InvalidArgument: `out` or `content` does not fit the delivery.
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
        """Starts a `take` and returns at once. It has the arguments of `take`, and one more.

        Args:
            exclusive: If false, `out` may share memory with other operations, which Towline otherwise
                refuses. You must then make sure that their copies happen one after another.

        Returns:
            An operation whose result is the item, or the error that `take` would raise.
        """
        flat = _destination(out)
        core = self._core.take_async(*_take_arguments(key, timeout, flat, content, bool(exclusive)))
        return _autograd.receiving(self, core, flat, _nesting.join)

    def lookup(self, content: str, *, group: str | None = None) -> Any:
        """Looks for an item in this node's cache, without waiting.

        Args:
            content: The content id that was given to `push`, `get` or `keep`.
            group: A label under which the statistics list this memory, such as a request's id.

        Returns:
            The item, or `None` if it is not cached. Its tensors are [read-only](data.md#resident-content),
            and it is not evicted while you hold them.
        """
        item = self._core.lookup(_arguments.text(content, "content"), _arguments.optional(group, "group"))
        return None if item is None else _nesting.join(*item, None)

    def keep(self, content: str, data: object, *, timeout: float = 30, group: str | None = None) -> Any:
        """Copies data of this process into this node's cache, unless that content is already cached.

        Args:
            content: The content id under which to cache the item.
            data: A tensor, or tensors and plain values in dicts, lists and tuples.
            timeout: How long to wait for room in the pool.
            group: A label under which the statistics list this memory, such as a request's id.

        Returns:
            The cached item, as `lookup` returns it.

        Raises:
            PoolFull: The pool had no room in time, or is smaller than the item.
        """
        content, seconds = _arguments.text(content, "content"), _arguments.seconds(timeout, "timeout")
        group, flat = _arguments.optional(group, "group"), _nesting.Flat(data, borrowed=False)
        return _nesting.join(*self._core.keep(content, flat.metadata(), flat.leaves, seconds, group), None)

    def status(self, key: str) -> str:
        """Tells how far a push to this node has come.

        Args:
            key: The key that the sender gave to `push`.

        Returns:
            `"unknown"` before the push, then `"waiting"` for room, `"reserved"`, `"filling"` and `"ready"`. A
            delivery ends as `"taken"`, `"cancelled"`, `"expired"` or `"failed"`.
        """
        return self._core.status(_arguments.text(key, "key"))

    def clear_cache(self) -> int:
        """Empties this node's cache. Deliveries, and tensors that you hold, stay valid.

        Returns:
            The number of items that were cached.
        """
        return self._core.clear_cache()

    def watch(self, addresses: Addresses | None = None) -> Watch:
        """Subscribes to events about pushed items, such as a delivery becoming ready.

        The call returns once each rank has accepted the subscription or has proved unreachable. The first
        events report the deliveries that are already ready.

        Args:
            addresses: The nodes to watch, each with all its ranks. The default is this node.

        Returns:
            The subscription, whose `poll` gives the events.
        """
        return Watch(self, self._core.watch(None if addresses is None else _arguments.addresses(addresses)))

    def cancel(
        self,
        key: str | None = None,
        *,
        group: str | None = None,
        at: Addresses | None = None,
        timeout: float = 30,
    ) -> int:
        """Cancels the operations and deliveries that match, and returns once they have ended.

        For the next 65 minutes, the node also refuses matching pushes, and takes of that key, with
        `Cancelled`. So a cancel works even if it overtakes its push, but you cannot reuse the key or the
        group for a push.

        Args:
            key: The key to cancel.
            group: The group to cancel. If you also give `key`, both must match.
            at: The nodes at which to cancel instead of this one, each with all its ranks.
            timeout: With `at`, how long to try to reach those nodes.

        Returns:
            The number of operations and deliveries that were cancelled.

        Raises:
            InvalidArgument: Neither `key` nor `group` is given.
            Error: A node in `at` could not be told in time. The other nodes still cancel.
        """
        if at is None:
            return self._core.cancel(*_filter(key, group))
        core = self._cancel_at(key, group, at, timeout)
        core.result(None, False)
        return core.cancelled_count()

    def cancel_async(
        self, key: str | None = None, *, group: str | None = None, at: Addresses, timeout: float = 30
    ) -> Op:
        """Starts a `cancel` at other nodes, with the same arguments, and returns at once.

        Returns:
            An operation that succeeds when all those nodes have cancelled.
        """
        return Op(self, self._cancel_at(key, group, at, timeout))

    def _cancel_at(self, key: str | None, group: str | None, at: Addresses, timeout: float) -> _core.Op:
        seconds = _arguments.seconds(timeout, "timeout")
        return self._core.cancel_at(_arguments.addresses(at), *_filter(key, group), seconds)

    def register(self, tensors: object) -> None:
        """Registers long-lived memory, such as a KV cache, so that NICs and other GPUs can reach it.

        No call requires this, but it saves a copy over [RDMA](../operations/rdma.md), and for [some GPU
        memory](../operations/cuda.md#routes). The node holds the tensors until you have unregistered them as
        often as you registered them, or until it closes.

        Args:
            tensors: A tensor, or tensors in dicts, lists and tuples. They may overlap.
        """
        self._core.register(_nesting.Flat(tensors, borrowed=True).leaves)

    def unregister(self, tensors: object) -> None:
        """Undoes one `register`. Operations that are under way keep the memory that they use.

        Args:
            tensors: The tensors that were given to `register`.

        Raises:
            InvalidArgument: One of the tensors is not registered.
        """
        self._core.unregister(_nesting.Flat(tensors, borrowed=True).leaves)

    def stats(self) -> dict[str, Any]:
        """Reports the use of the pool, the operations, the bytes moved and the transport to each peer.

        Returns:
            A dict, whose keys [Monitoring](../operations/monitoring.md#statistics) explains.
        """
        return msgspec.json.decode(self._core.stats(), type=dict[str, Any])

    def close(self, timeout: float = 5) -> None:
        """Closes the node. Tensors that it has returned stay valid, and keep the pool mapped.

        The node refuses new calls, and at once cancels all that has not started to move: offers that nobody
        is reading, gets and takes that are still waiting, streams that are still open, and deliveries that no
        take is receiving. So if an offer must be read, wait for its `Op` before you close.

        The node logs one warning if it closes with unread offers, and one if deliveries were never taken. An
        offer for 1,000 readers or more is assumed to be for whoever may come, and causes no warning.

        Args:
            timeout: How long this node's pushes, its closed streams, and copies that are under way in either
                direction have to finish. Ctrl-C cuts this wait short, and so does a `close` with a shorter
                timeout on another thread.
        """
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
