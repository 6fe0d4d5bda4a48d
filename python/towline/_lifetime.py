"""What the package keeps for the whole process: the courier thread, and the nodes to close at exit.

A node's own threads never take the GIL. The courier does that for them: it releases the Python objects that
an operation held, and wakes coroutines.
"""

import atexit
import logging
import os
import threading
import time
import weakref
from typing import Any, Protocol

from towline import _core


class _Node(Protocol):
    def close(self, timeout: float) -> None: ...
    def stats(self) -> dict[str, Any]: ...


class _Process:
    def __init__(self) -> None:
        self.lock = threading.RLock()  # A signal handler or a finaliser may make a node too.
        self.nodes: weakref.WeakSet[_Node] = weakref.WeakSet()
        self.courier: threading.Thread | None = None
        self.has_warned_of_fork = False


SHARES_METRICS = "_TOWLINE_SHARES_METRICS"
_EXIT_DRAIN_SECONDS = 1
_process = _Process()


def adopt(node: _Node) -> None:
    with _process.lock:
        _process.nodes.add(node)
        if _process.courier is None:
            courier = threading.Thread(target=_core.run_courier, name="towline-courier", daemon=True)
            courier.start()
            _process.courier = courier
    share_metrics()


def share_metrics() -> None:
    """Does nothing unless an ancestor serves them: a vLLM server, or `towline run --metrics`."""
    if SHARES_METRICS in os.environ:
        from towline import _process_tree  # noqa: PLC0415 - slow to import.

        _process_tree.answer_scrapes()


def nodes() -> list[_Node]:
    """Those that this process has made and still has, open or closed."""
    with _process.lock:
        return list(_process.nodes)


def _forget_parent() -> None:
    global _process
    _process = _Process()


def _explain_fork() -> None:
    """The child's fault cannot name its cause."""
    if not _process.has_warned_of_fork and _core.has_withheld_memory():
        _process.has_warned_of_fork = True
        logging.getLogger("towline").warning(
            "A forked child gets at most 32 MiB of the tensors in a pool, and ends with SIGSEGV if it "
            "touches a view of the others. If it needs them, copy them before the fork, or use spawn"
        )


def _close_all() -> None:
    """Ends all leases and copies before Python frees the memory that they use."""
    _core.begin_exit()
    left = nodes()
    deadline = time.monotonic() + _EXIT_DRAIN_SECONDS
    while left:
        try:
            left[-1].close(timeout=max(deadline - time.monotonic(), 0))
            left.pop()
        except BaseException:  # From a signal handler, which can only hurry the exit.
            if deadline == 0:
                left.pop()
            deadline = 0
    _core.stop_courier()
    if _process.courier is not None:
        _process.courier.join()


os.register_at_fork(after_in_parent=_explain_fork, after_in_child=_forget_parent)
atexit.register(_close_all)
