"""Both ends of the lease by which an encoder keeps an output until a consumer has it.

The encoder offers two empty items. A consumer reads the first to renew the lease, and the encoder offers it
again. To end the lease it reads the second and then the first, so that no offer is left to fail.
"""

import contextlib
import functools
import itertools
import math
import socket
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import towline
from towline._adapting import error_of, open_client, warn_once
from towline._addresses import split_host
from towline._arguments import is_loopback
from towline.integrations._counts import Tally
from towline.integrations.vllm._config import Config
from towline.integrations.vllm._messages import Send, log
from towline.integrations.vllm._params import Lease
from towline.metrics import leave_out

# The `ttl` of an offer that the connector itself ends.
_RENEWALS_PER_PERIOD = 4
_TICK_SECONDS = 0.25


def _renewal(key: str) -> str:
    return f"{key}/renew"


def _receipt(key: str) -> str:
    return f"{key}/end"


@functools.lru_cache(256)
def _is_another_host(host: str) -> bool:
    with contextlib.suppress(socket.gaierror):
        for family, kind, _, _, address in socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM):
            with contextlib.suppress(OSError), socket.socket(family, kind) as probe:
                probe.bind(address)
                return False
        return True
    return False


@dataclass(eq=False)
class _Grant:
    number: int
    send: Send
    release: Callable[[], None]
    receipt: towline.Op
    renewal: towline.Op
    # The clock starts when the encoder has answered.
    deadline: float = math.inf


class Grants:
    """The encoder's end. Leases end on a thread of their own, as an idle engine takes no steps.

    `on_lost` gets each send whose push has failed, and whose consumer cannot pull it.
    """

    def __init__(
        self, node: towline.Node, config: Config, tally: Tally, on_lost: Callable[[Send], None]
    ) -> None:
        self._on_lost = on_lost
        self._node = node
        self._config = config
        self._tally = tally
        self._lock = threading.Lock()
        self._by_request: dict[str, set[_Grant]] = {}
        # Those that no consumer has asked about, from the oldest.
        self._unclaimed: dict[_Grant, None] = {}
        self._numbers = itertools.count()
        self._events = ThreadPoolExecutor(1, "towline-leases")

    def grant(self, send: Send, release: Callable[[], None], push: towline.Op | None) -> None:
        """Calls `release` once, when the lease ends."""
        receipt = self._node.put(_receipt(send.key), None, ttl=None, copy=False)
        renewal = self._offer_renewal(send, self._config.timeout)
        grant = _Grant(next(self._numbers), send, release, receipt, renewal)
        with self._lock:
            self._by_request.setdefault(send.request, set()).add(grant)
            self._unclaimed[grant] = None
        self._follow(grant.receipt, self._on_receipt, grant)
        self._follow(grant.renewal, self._on_renewal, grant)
        if push and is_loopback(split_host(self._node.address)[0]):
            self._follow(push, functools.partial(self._on_push_from_loopback, push), grant)

    def on_answered(self, request: str) -> None:
        with self._lock:
            for grant in self._by_request.get(request, ()):
                grant.deadline = min(grant.deadline, time.monotonic() + self._config.timeout)

    def revoke(self, request: str | None = None) -> None:
        """Those of one request, or all."""
        with self._lock:
            requests = list(self._by_request) if request is None else [request]
            grants = [grant for one in requests for grant in self._by_request.get(one, ())]
        for grant in grants:
            self._revoke(grant)

    def close(self) -> None:
        """Leaves the outputs, whose pushes may still finish."""
        with self._lock:
            grants = [grant for some in self._by_request.values() for grant in some]
            self._by_request.clear()
        self._events.shutdown(cancel_futures=True)
        for grant in grants:
            grant.receipt.cancel()
            grant.renewal.cancel()

    def _offer_renewal(self, send: Send, seconds: float) -> towline.Op:
        return self._node.put(_renewal(send.key), None, ttl=seconds, copy=False)

    def _follow(self, op: towline.Op, handle: Callable[[_Grant], None], grant: _Grant) -> None:
        def on_done() -> None:
            with contextlib.suppress(RuntimeError):  # After `close`.
                self._events.submit(handle, grant)

        op.on_done(on_done)

    def _on_push_from_loopback(self, push: towline.Op, grant: _Grant) -> None:
        """A consumer on another host can neither pull the output nor end its lease."""
        if _is_another_host(split_host(str(grant.send.consumer))[0]):
            warn_once("Set ec_ip, or consumers on other hosts cannot pull what they had no room for", log)
            if error_of(push):
                self._on_lost(grant.send)
            self._revoke(grant)

    def _on_receipt(self, grant: _Grant) -> None:
        if error_of(grant.receipt) is None:
            with self._lock:
                self._claim(grant)
            self._end(grant)

    def _on_renewal(self, grant: _Grant) -> None:
        with self._lock:
            if not self._is_live(grant):
                return
            if error_of(grant.renewal) is None:
                self._claim(grant)
                grant.deadline = time.monotonic() + self._config.lease_seconds
            if (left := grant.deadline - time.monotonic()) > 0:
                grant.renewal = self._offer_renewal(grant.send, min(left, self._config.timeout))
                return self._follow(grant.renewal, self._on_renewal, grant)
        self._tally.add(leases_expired=1)
        warn_once(
            "An output was kept until its lease expired, which takes room from later requests. A consumer "
            "has died or refused the request, cannot reach this encoder's ec_ip, or has an older Towline. "
            "leases_expired counts these",
            log,
        )
        self._revoke(grant)

    def _claim(self, grant: _Grant) -> None:
        """Younger outputs get their time anew: while older ones are still asked for, their turn has not come.

        The proxy may be waiting for another encoder, which is as far behind for them as it was for this one.
        """
        self._unclaimed.pop(grant, None)
        deadline = time.monotonic() + self._config.timeout
        for younger in reversed(self._unclaimed):
            if younger.number < grant.number:
                break
            younger.deadline = max(younger.deadline, deadline)

    def _is_live(self, grant: _Grant) -> bool:
        return grant in self._by_request.get(grant.send.request, ())

    def _revoke(self, grant: _Grant) -> None:
        self._end(grant)
        grant.receipt.cancel()
        grant.renewal.cancel()

    def _end(self, grant: _Grant) -> None:
        with self._lock:
            if not self._is_live(grant):
                return
            self._unclaimed.pop(grant, None)
            self._by_request[grant.send.request].remove(grant)
            if not self._by_request[grant.send.request]:
                del self._by_request[grant.send.request]
            release, grant.release = grant.release, lambda: None  # The last renewal may outlive the output.
        release()


class Claims:
    """The consumer's end, in the scheduler. With its own node and thread, a paused engine renews too."""

    def __init__(self, config: Config) -> None:
        self._node = open_client(**config.node_options(has_pool=False) | {"threads": 1})
        leave_out(self._node)
        self._lock = threading.Lock()
        # By the encoder's address and the lease, when to renew it.
        self._due: dict[tuple[str, Lease], float] = {}
        self._closed = threading.Event()
        threading.Thread(target=self._renew, name="towline-claims", daemon=True).start()

    def add(self, encoder: str, lease: Lease) -> None:
        with self._lock:
            self._due[encoder, lease] = 0

    def end(self, encoder: str, lease: Lease) -> None:
        with self._lock:
            if self._due.pop((encoder, lease), None) is None:
                return
        if receipt := self._read(encoder, _receipt(lease.key)):
            receipt.on_done(functools.partial(self._on_receipt, receipt, encoder, lease))

    def close(self) -> None:
        self._closed.set()
        self._node.close(timeout=0)

    def _on_receipt(self, receipt: towline.Op, encoder: str, lease: Lease) -> None:
        if error_of(receipt) is None:  # The encoder may be about to offer it again, after an earlier renewal.
            self._read(encoder, _renewal(lease.key), lease.seconds)

    def _renew(self) -> None:
        while not self._closed.wait(_TICK_SECONDS):
            now = time.monotonic()
            with self._lock:
                due = [claim for claim, when in self._due.items() if when <= now]
                for encoder, lease in due:
                    self._due[encoder, lease] = now + lease.seconds / _RENEWALS_PER_PERIOD
            for encoder, lease in due:
                self._read(encoder, _renewal(lease.key))

    def _read(self, encoder: str, key: str, timeout: float = 0) -> towline.Op | None:
        """A failure needs no report here: the fetch meets it too, and the encoder sees the lease expire."""
        try:
            return self._node.get_async(encoder, key, timeout=timeout)
        except towline.Error:
            return None
