"""One encoder output on its way to one rank: by its push if that comes, and else by a pull."""

import time

import towline
from towline.integrations.vllm._messages import Fetch, log

# The encoder has begun its push before it answers, so one that is still unknown after this is not coming.
_PUSH_SECONDS = 1
_COMING = ("waiting", "reserved", "filling", "ready")


class Fetching:
    def __init__(self, node: towline.Node, fetch: Fetch, timeout: float) -> None:
        self._node = node
        self._fetch = fetch
        self._started = time.monotonic()
        self._timeout = timeout
        self._pull: towline.Op | None = None
        self._waits_for_room = False

    def poll(self) -> object:
        """The item once it has been pulled, or None. Never waits. Raises when it cannot be had."""
        if self._pull is None:
            if self._awaits_push():
                return None
            self._pull = self._start_pull(timeout=0)  # This fails at once if the encoder is gone.
        try:
            return self._pull.result(timeout=0)
        except towline.Pending:
            return None
        except towline.PoolFull:
            if self._waits_for_room:
                raise
        self._waits_for_room = True
        self._pull = self._start_pull(timeout=max(self._started + self._timeout - time.monotonic(), 0))
        return None

    def cancel(self) -> None:
        if self._pull is not None:
            self._pull.cancel()

    def _awaits_push(self) -> bool:
        if self._fetch.key is None:
            return False
        state = self._node.status(self._fetch.key)
        if state == "unknown" and time.monotonic() - self._started > _PUSH_SECONDS:
            log.warning(
                "The encoder at %r has not pushed %r to %s, so it is pulled; check the proxy's "
                "--ec-consumer-zmq-addrs",
                self._fetch.encoder,
                self._fetch.identifier,
                self._node.address,
            )
            return False
        return state == "unknown" or state in _COMING

    def _start_pull(self, timeout: float) -> towline.Op:
        identifier = self._fetch.identifier
        return self._node.get_async(str(self._fetch.encoder), identifier, timeout=timeout, content=identifier)
