"""The client's end: it orders, runs and times the transfers."""

import array
import collections
import contextlib
import functools
import itertools
import time
from collections.abc import Callable, Iterator

import msgspec

import towline
from towline.cli import children
from towline.cli.bench import orders
from towline.cli.bench.orders import PATIENCE_SECONDS, Answer, Order
from towline.cli.inspection import CURES, inspect

_CURES = CURES | {"refused": "Run 'towline bench --serve' on that host, and use the address that it prints."}


class Result(msgspec.Struct):
    size: int
    route: str
    transfers: int
    seconds: float
    bytes_per_second: float
    median_seconds: float
    p99_seconds: float
    intact: bool


@contextlib.contextmanager
def connect(
    address: str, token: str | None, transport: str | None, timeout: float, gpu: str
) -> Iterator["Meter"]:
    # A transfer would wait for a server that is not there, and say less of why.
    check_server = functools.partial(inspect, address, timeout, token, _CURES)
    check_server()
    node = towline.Node(
        **children.on_loopback(),
        pool="1MiB",
        device="cpu",
        token=token,
        transport=transport,
        peer_timeout=children.DIAL_SECONDS,
    )
    try:
        yield Meter(node, address, timeout, check_server, gpu)
    finally:
        node.close(timeout=0)


class Meter:
    def __init__(
        self, node: towline.Node, address: str, timeout: float, check_server: Callable[[], object], gpu: str
    ) -> None:
        self._node = node
        self.address = address
        self._timeout = timeout
        self._gpu = gpu
        self._check_server = check_server
        self.results: list[Result] = []
        try:
            node.get(address, orders.GREETING, timeout=0)
        except towline.NotFound:
            raise towline.Refused(f"{address} is a Towline node, but not 'towline bench --serve'") from None
        path: dict[str, str] = next(iter(node.stats()["peers"].values()), {})
        self.transport, self.reason = path.get("transport", ""), path.get("reason", "")

    def measure(self, order: Order) -> Result:
        try:
            self._place(order)
            self.results.append((self._push if order.pushes else self._get)(order))
        except MemoryError:
            raise towline.Unavailable(
                "out of memory", reason="out_of_resources", hint="lower --size or --parallel"
            ) from None
        return self.results[-1]

    def _await(self, transfer: towline.Op) -> object:
        while True:
            try:
                return transfer.result(self._timeout)
            except towline.Pending:
                self._check_server()

    def _place(self, order: Order) -> None:
        deadline = time.monotonic() + PATIENCE_SECONDS
        while True:
            try:
                self._await(self._node.push(self.address, orders.ORDERS, msgspec.to_builtins(order)))
                break
            except towline.InvalidArgument:  # Another client's order has that key, until the server takes it.
                if time.monotonic() > deadline:
                    raise
                time.sleep(0.01)
        self._hear(order, "ready")

    def _hear(self, order: Order, part: str) -> Answer:
        asking = self._node.get_async(self.address, order.key(part), timeout=PATIENCE_SECONDS)
        answer = msgspec.convert(self._await(asking), Answer)
        if answer.problem:
            raise towline.Unavailable(answer.problem)
        return answer

    def _end(self, key: str) -> None:
        with contextlib.suppress(towline.Error):  # The server gives up by itself, later.
            self._node.cancel(key, at=self.address, timeout=2)

    def _get(self, order: Order) -> Result:
        node, key = self._node, order.key("data")
        try:
            destinations = order.destinations(self._gpu)
            outs, before = itertools.cycle(destinations), orders.routes(node)
            with orders.registered(node, destinations):
                seconds, times = self._repeat(
                    order, lambda: node.get_async(self.address, key, out=next(outs), timeout=PATIENCE_SECONDS)
                )
        finally:
            self._end(key)
        return _result(order, seconds, times, orders.main_route(node, before), order.is_in(destinations))

    def _push(self, order: Order) -> Result:
        node, keys = self._node, map(order.key, itertools.count())
        try:
            source = order.source(self._gpu)
            with orders.registered(node, source):
                seconds, times = self._repeat(
                    order,
                    lambda: node.push(self.address, next(keys), source, copy=False, timeout=PATIENCE_SECONDS),
                )
        finally:
            self._end(next(keys))
        verdict = self._hear(order, "verdict")
        return _result(order, seconds, times, verdict.route, verdict.intact)

    def _repeat(self, order: Order, start: Callable[[], towline.Op]) -> tuple[float, list[float]]:
        """The time of all, and of each. An untimed round opens the streams and touches the memory."""
        for warming in [start() for _ in range(order.parallel)]:
            self._await(warming)
        clock, times = time.perf_counter, array.array("d")
        began = clock()
        flying = collections.deque((clock(), start()) for _ in range(order.parallel))
        while flying:
            started, transfer = flying.popleft()
            self._await(transfer)
            now = clock()
            times.append(now - started)
            if now - began < order.seconds:
                flying.append((now, start()))
        return clock() - began, sorted(times)


def _result(order: Order, seconds: float, times: list[float], route: str, intact: bool) -> Result:
    count = len(times)
    return Result(
        order.size,
        route,
        count,
        seconds,
        order.size * count / seconds,
        times[count // 2],
        times[count * 99 // 100],
        intact,
    )
