"""A node as the engines' callers see it: exposed memory, and failures that are logged instead of raised."""

from collections.abc import Sequence
from typing import Any

import towline
from towline import _core
from towline._addresses import split_host
from towline._errors import about
from towline.compat._listening import listen
from towline.compat._log import log
from towline.compat._regions import withdraw


class EngineNode:
    """The methods that return a bool log the cause of each False. `module` is the vendor's."""

    def __init__(self, module: str) -> None:
        self._module = module
        self.port = 0
        self.last_error = ""
        self._node: towline.Node | None = None
        self._raw: _core.Raw | None = None

    @property
    def raw(self) -> _core.Raw:
        if self._raw is None:
            raise towline.Unavailable("the engine is not initialised")
        return self._raw

    def start(self, name: str, spare_ports: str, **options: Any) -> None:
        """Listens on the port in `name`; or if it has none or that is taken, on one of `spare_ports`."""
        host, port = split_host(name)
        self.close()
        try:
            node = listen(self._module, host, port or spare_ports, **options)
        except towline.Unavailable as error:
            if not port:
                raise
            node = listen(self._module, host, spare_ports, **options)
            log.warning("%s; listening on %s instead, which get_rpc_port() reports", error, node.address)
        self._node, self._raw = node, node._core.raw()
        self.port = split_host(node.address)[1]

    def close(self) -> None:
        node, self._node, self._raw, self.port = self._node, None, None, 0
        if node is not None:
            node.close(timeout=0)

    def stats(self) -> dict[str, Any]:
        return self._node.stats() if self._node else {}

    def complain(self, cause: object) -> None:
        self.last_error = f"{type(cause).__name__}: {cause}" if isinstance(cause, Exception) else str(cause)
        log.error("%s", self.last_error)

    def register(self, addresses: Sequence[int], lengths: Sequence[int]) -> bool:
        try:
            self.raw.expose(addresses, lengths)
        except towline.Error as error:
            self.complain(about("register", error))
            return False
        return True

    def unregister(self, addresses: Sequence[int]) -> list[towline.Error]:
        """Returns the errors, the gravest first, which it has logged."""
        try:
            errors = withdraw(self.raw, [(address, 0) for address in addresses])
        except towline.Unavailable as error:  # The engine is not initialised.
            errors = [error] * len(addresses)
        for failure in errors:
            self.complain(failure)
        return errors

    def transfer(
        self,
        writes: bool,
        peer: str,
        here: Sequence[int],
        there: Sequence[int],
        lengths: Sequence[int],
        timeout: float,
    ) -> bool:
        try:
            self.raw.transfer(writes, peer, here, there, lengths, timeout)
        except towline.Error as error:
            self.complain(error)
            return False
        return True
