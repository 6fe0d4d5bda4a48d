"""The server's end: it offers or takes what each client orders."""

import collections
import contextlib
import itertools
import math
import threading
from collections.abc import Iterator
from typing import Any

import msgspec

import towline
from towline.cli import children
from towline.cli.bench import orders
from towline.cli.bench.orders import PATIENCE_SECONDS, Answer, Order

_MOST_CLIENTS = 8
# A push that finds no take goes through the pool, which is slower and may be too small.
_TAKES_AHEAD = 256


def open_node(options: dict[str, Any]) -> towline.Node:
    node = towline.Node(**children.on_loopback() | options, pool="16MiB", device="cpu")
    node.put(orders.GREETING, None, readers=None, ttl=None)
    return node


def serve(node: towline.Node, gpu: str) -> None:
    """Returns once the node has closed."""
    places = threading.Semaphore(_MOST_CLIENTS)
    while True:
        try:
            order = msgspec.convert(node.take(orders.ORDERS, timeout=math.inf), Order)
            if places.acquire(blocking=False):
                threading.Thread(target=_carry_out, args=(node, order, gpu, places), daemon=True).start()
            else:
                busy = Answer(f"the server is busy with {_MOST_CLIENTS} other clients")
                _answer(node, order, "ready", busy)
        except (towline.Error, msgspec.ValidationError) as error:
            # Any other error is that of a sender that has failed, or that is no client.
            if isinstance(error, towline.Error) and error.reason == "node_closed":
                return


def _carry_out(node: towline.Node, order: Order, gpu: str, places: threading.Semaphore) -> None:
    try:
        order.check()
        (_take if order.pushes else _offer)(node, order, gpu)
    except (towline.Error, MemoryError) as error:
        with contextlib.suppress(towline.Error):
            _answer(node, order, "ready", Answer(f"at the server: {str(error) or 'out of memory'}"))
    finally:
        places.release()


def _answer(node: towline.Node, order: Order, part: str, answer: Answer) -> None:
    node.put(order.key(part), msgspec.to_builtins(answer), ttl=PATIENCE_SECONDS)


def _lifetime(order: Order) -> float:
    """After which a client that has not ended its order counts as gone."""
    return order.seconds + 3 * PATIENCE_SECONDS


def _offer(node: towline.Node, order: Order, gpu: str) -> None:
    source = order.source(gpu)
    with orders.registered(node, source):
        offer = node.put(order.key("data"), source, readers=None, ttl=_lifetime(order), copy=False)
        _answer(node, order, "ready", Answer())
        with contextlib.suppress(towline.Error):
            offer.result()


def _take(node: towline.Node, order: Order, gpu: str) -> None:
    destinations = order.destinations(gpu)
    before = orders.routes(node)
    takes = (
        # The client starts a push only once the one that last used its destination has ended.
        node.take_async(order.key(number), out=out, timeout=_lifetime(order), exclusive=False)
        for number, out in enumerate(itertools.cycle(destinations))
    )
    with orders.registered(node, destinations):
        waiting = collections.deque(itertools.islice(takes, _TAKES_AHEAD))
        _answer(node, order, "ready", Answer())
        with contextlib.suppress(towline.Error):
            for take in takes:
                waiting.append(take)
                waiting.popleft().result()
        for take in waiting:
            take.cancel()
    _answer(
        node,
        order,
        "verdict",
        Answer(intact=order.is_in(destinations), route=orders.main_route(node, before)),
    )


@contextlib.contextmanager
def in_a_child(transport: str | None, gpu: str) -> Iterator[tuple[str, str]]:
    """Yields the address and the token of a server that ends with this process."""
    options = {**children.private(), "transport": transport}
    with children.Crew() as crew:
        yield crew.ask(crew.start("the server", start_serving), (options, gpu), str), options["token"]


def start_serving(request: tuple[dict[str, Any], str]) -> str:
    options, gpu = request
    node = open_node(options)
    threading.Thread(target=serve, args=(node, gpu), daemon=True).start()
    return node.address
