"""Takes registered memory away from peers."""

from collections.abc import Callable, Iterable, Sequence

import towline
from towline import _core


def withdraw(
    raw: _core.Raw, regions: Iterable[Sequence[int]], on_closed: Callable[[], None] = lambda: None
) -> list[towline.Error]:
    """Closes all the regions, each an address and a length, before it waits for the transfers in any.

    The errors of those waits come first in the result, as they say that memory is not free.
    """
    fences, refusals, failures = [], [], []
    for address, length in regions:
        try:
            fences.append(raw.withdraw(address, length))
        except towline.Error as error:
            refusals.append(error)
    on_closed()
    for fence in fences:
        try:
            fence.result(None, False)
        except towline.Error as error:
            failures.append(error)
    return failures + refusals
