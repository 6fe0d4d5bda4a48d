"""The server's end: it offers or takes what each client orders."""

import collections
import contextlib
import itertools
import math
import threading
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import msgspec

import towline
from towline.cli import children
from towline.cli.bench import orders
from towline.cli.bench.orders import PATIENCE_SECONDS, Answer, Order

_MOST_CLIENTS = 8
_ANY_NUMBER = 2**62
# A push that finds no take goes through the pool, which is slower and may be too small.
_TAKES_AHEAD = 256


def serve(options: dict[str, Any], gpu: str, on_listening: Callable[[str], None]) -> NoReturn:
    places = threading.Semaphore(_MOST_CLIENTS)
    with towline.Node(**children.on_loopback() | options, pool="16MiB", device="cpu") as node:
        node.put(orders.GREETING, None, readers=_ANY_NUMBER, ttl=math.inf)
        on_listening(node.address)
        while True:
            try:
                order = msgspec.convert(node.take(orders.ORDERS, timeout=math.inf), Order)
                if not places.acquire(blocking=False):
                    _answer(
                        node, order, "ready", Answer(f"the server is busy with {_MOST_CLIENTS} other clients")
                    )
                    continue
            except (towline.Error, msgspec.ValidationError):
                continue  # Whoever sent that has failed, or is no client.
            threading.Thread(target=_carry_out, args=(node, order, gpu, places), daemon=True).start()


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
        offer = node.put(order.key("data"), source, readers=_ANY_NUMBER, ttl=_lifetime(order), copy=False)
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
    with contextlib.closing(children.Crew()) as crew:
        yield crew.ask(crew.start("the server", serve_parent), (options, gpu), str), options["token"]


def serve_parent(parent: children.Parent) -> None:
    options, gpu = parent.receive(tuple[dict[str, Any], str])
    serve(options, gpu, parent.reply)
