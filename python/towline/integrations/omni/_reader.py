"""Reads for callers that poll, and that can be told only of a payload or of none."""

import contextlib
import time
from typing import Any

import towline
from towline._adapting import error_of
from towline.integrations.omni import _payload
from towline.integrations.omni._health import Health, cause_of

# No payload has this key, as each ends in its stages.
_PROBE_KEY = "probe"
_PROBE_SECONDS = 0.02
# A sender that takes this long to fail is silent rather than absent.
_SILENCE_SECONDS = 0.5


class Reader:
    def __init__(self, health: Health, is_kv: bool) -> None:
        self._health = health
        self._is_kv = is_kv
        self._probes: dict[str, towline.Op | None] = {}

    def poll(self, node: towline.Node, sender: str, key: str) -> tuple[Any, int] | None:
        """Waits only for a copy. A silent sender holds up one poll, and is then probed in the background."""
        started = time.monotonic()
        try:
            if sender in self._probes and not self._answers(node, sender):
                raise towline.Timeout(
                    f"{sender} has not answered since it fell silent", reason="no_answer", peer=sender
                )
            return self._accept(node, sender, node.get(sender, key, timeout=0))
        except towline.Error as error:
            # A sender answers a poll at once, whether it has the key or not.
            cause = "unreachable" if _is_unanswered(error) else cause_of(error)
            is_down = self._record(sender, cause, error) in ("unreachable", "peer_lost")
            if is_down and time.monotonic() - started > _SILENCE_SECONDS:
                self._probes[sender] = None
            return None

    def wait(self, node: towline.Node, sender: str, key: str, seconds: float) -> tuple[Any, int] | None:
        try:
            return self._accept(node, sender, node.get(sender, key, timeout=seconds))
        except towline.Error as error:
            cause = cause_of(error)
            if _is_unanswered(error):
                cause = "not_ready" if _has_session(node, sender) else "unreachable"
            self._record(sender, cause, error)
            return None

    def _answers(self, node: towline.Node, sender: str) -> bool:
        """Whether the sender has broken its silence."""
        probe = self._probes.get(sender)
        if probe is None or _has_failed(probe):
            probe = self._probes[sender] = node.get_async(sender, _PROBE_KEY, timeout=0)
            with contextlib.suppress(towline.Error):
                probe.result(_PROBE_SECONDS)
        # A quick failure proves nothing, as the probe may have joined a dial that was about to time out.
        if not probe.done() or _has_failed(probe):
            return False
        self._probes.pop(sender, None)
        return True

    def _accept(self, node: towline.Node, sender: str, item: object) -> tuple[Any, int] | None:
        stats = node.stats()
        try:
            payload, size = _payload.unpack(
                item,
                # Stages keep some tensors for the life of a request, and those must not stop all later reads.
                is_crowded=2 * stats["pool_bytes_used"] > stats["pool_bytes"],
                is_plain_host=stats["pool_device"] == "cpu" and not stats["pool_pinned"],
                is_kv=self._is_kv,
            )
        except Exception as error:
            self._record(sender, "errors", f"the payload cannot be decoded: {error!r}")
            return None
        self._health.works(f"get from {sender}")
        self._health.count("gets")
        self._health.count("bytes_got", size)
        return payload, size

    def _record(self, sender: str, cause: str, error: object) -> str:
        if cause in ("not_ready", "withdrawn"):
            self._health.works(f"get from {sender}")
            self._health.count(cause)
        else:
            self._health.fails(f"get from {sender}", cause, error)
        return cause


def _is_unanswered(error: towline.Error) -> bool:
    """Whether time ran out before the copy began."""
    return isinstance(error, towline.Timeout) and error.reason != "copy_unfinished"


def _has_session(node: towline.Node, sender: str) -> bool:
    """`stats()["peers"]` would also list a sender that only reads from this node, and respell its address."""
    try:
        return node._core.raw().is_connected(sender)
    except towline.Error:  # The node has closed.
        return False


def _has_failed(probe: towline.Op) -> bool:
    return isinstance(error_of(probe), towline.Timeout | towline.PeerLost)
