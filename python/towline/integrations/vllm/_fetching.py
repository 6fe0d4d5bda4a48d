"""One encoder output on its way to one rank: by its push if that comes, and else by a pull.

A full pool never ends it. It waits for room, or once it is urgent lands in host memory.
"""

import contextlib
import math
import time

import torch

import towline
from towline.integrations.vllm._config import Config
from towline.integrations.vllm._messages import Fetch, log

# The encoder has begun its push before it answers, so one that is still unknown after this is not coming.
_PUSH_SECONDS = 1
# An encoder on a GPU answers before a pushed output can be pulled.
_KERNEL_SECONDS = 5
# Room is often about to be freed, so an urgent fetch still waits this long for it.
_ROOM_SECONDS = 0.1
_COMING = ("reserved", "filling", "ready")


class Fetching:
    def __init__(self, node: towline.Node, fetch: Fetch, config: Config) -> None:
        self._node = node
        self._fetch = fetch
        self._config = config
        self._started = time.monotonic()
        self._urgent_since = math.inf
        self._push_key = fetch.key
        self._pull: towline.Op | None = None
        # While the pool has no room: since when, and when to ask for it again.
        self._short_since: float | None = None
        self._retry_at = 0.0
        self._out: torch.Tensor | None = None

    def hurry(self) -> None:
        self._urgent_since = min(self._urgent_since, time.monotonic())

    def poll(self) -> object:
        """The item once it has been pulled, or None. Never waits. Raises when it cannot be had."""
        if self._awaits_push():
            return None
        if self._pull is not None and self._pull.done():
            pull, self._pull = self._pull, None
            try:
                return pull.result(timeout=0)
            except towline.Error as error:
                self._on_error(error)
        if self._must_pass_the_pool():
            self.cancel()
            self._short_since, self._out = None, self._host_memory()
        if self._pull is None and (self._out is not None or time.monotonic() >= self._retry_at):
            self._short_since = None
            self._start_pull(timeout=0)  # This fails at once if the encoder is gone.
        return None

    def cancel(self) -> None:
        pull, self._pull = self._pull, None
        if pull is not None:
            pull.cancel()

    def _awaits_push(self) -> bool:
        if self._push_key is None:
            return False
        state = self._node.status(self._push_key)
        is_young = time.monotonic() - self._started < _PUSH_SECONDS
        # A push that stays reserved waits for room at another rank, which may have turned to a pull.
        if state == "waiting" or (state == "reserved" and not is_young):
            self._short_since = self._short_since or time.monotonic()
            if not self._is_overdue():
                return True
            self._node.cancel(self._push_key)
        elif state in _COMING or (state == "unknown" and is_young):
            return True
        elif state == "unknown" and not self._is_pool_short():  # Else it may be waiting at another rank.
            log.warning(
                "The encoder at %r has not pushed %r to %s, so it is pulled; check the proxy's "
                "--ec-consumer-zmq-addrs",
                self._fetch.encoder,
                self._fetch.content,
                self._node.address,
            )
        self._push_key = None
        return False

    def _on_error(self, error: towline.Error) -> None:
        now = time.monotonic()
        if self._short_since is not None:
            # An output that is larger than the pool fails at once, and then only waits to become urgent.
            self._retry_at = (
                self._short_since + self._config.timeout if type(error) is towline.PoolFull else 0
            )
        elif isinstance(error, towline.PoolFull):
            self._short_since = now
            self._start_pull(timeout=self._config.timeout)
        elif not (
            isinstance(error, towline.NotFound) and self._fetch.key and now - self._started < _KERNEL_SECONDS
        ):
            raise error

    def _must_pass_the_pool(self) -> bool:
        return self._is_overdue() and (self._pull is None or self._is_pool_short())

    def _is_overdue(self) -> bool:
        if self._short_since is None:
            return False
        return time.monotonic() - max(self._short_since, self._urgent_since) > _ROOM_SECONDS

    def _is_pool_short(self) -> bool:
        return bool(self._node.stats()["pool_waiters"])

    def _host_memory(self) -> torch.Tensor:
        tokens, width = self._fetch.shape
        model = self._config.vllm.model_config
        with contextlib.suppress(RuntimeError):  # The width came from a client.
            return torch.empty(tokens, width or model.get_hidden_size(), dtype=model.dtype, device="cpu")
        raise towline.Unavailable(
            f"the host has no memory for {tokens} tokens of width {width}", reason="out_of_resources"
        )

    def _start_pull(self, timeout: float) -> None:
        content, origin = self._fetch.content, self._fetch.origin
        with origin.traced():
            self._pull = self._node.get_async(
                str(self._fetch.encoder),
                content,
                timeout=timeout,
                out=self._out,
                group=origin.group,
                content=content if self._out is None else None,
            )
