"""A node as the engines' callers see it: exposed memory, and failures that are logged instead of raised."""

import contextlib
import errno
import ipaddress
import logging
import os
import re
import socket
from collections.abc import Iterable, Sequence
from typing import Any

import towline
from towline import _arguments, _core
from towline._adapting import ip_address, open_node, split_host, warn_once
from towline._errors import about
from towline._text import printable
from towline._variables import variable
from towline.compat._replace import announce

log = logging.getLogger("towline.compat")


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

        def listen(ports: object) -> towline.Node:
            return open_node(**_address_options(host, ports), pool=0, device="cpu", **options)

        try:
            node = listen(port or spare_ports)
        except towline.Unavailable as error:
            if not port:
                raise
            node = listen(spare_ports)
            log.warning("%s; listening on %s instead, which get_rpc_port() reports", error, node.address)
        self._node, self._raw = node, node._core.raw()
        self.port = split_host(node.address)[1]
        announce(self._module, node.address)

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
        """Closes all the regions before it waits for any. Returns the errors, which it has logged."""
        fences, errors = [], []
        for address in addresses:
            try:
                fences.append(self.raw.withdraw(address, 0))
            except towline.Error as error:
                errors.append(error)
        for fence in fences:
            try:
                fence.result(None, False)
            except towline.Error as error:
                errors.append(error)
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


def warn_of_ignored(prefixes: tuple[str, ...], known: Iterable[str]) -> None:
    """`known` are the vendor's variables that need no warning. One that ends in "_" is a prefix."""
    names = set(known)
    families = tuple(name for name in names if name.endswith("_"))
    ignored = sorted(
        name
        for name in set(os.environ) - names
        if name.startswith(prefixes) and not name.startswith(families)
    )
    if ignored:
        warn_once(
            f"Towline ignores {printable(', '.join(ignored))}; its own settings start with TOWLINE_", log
        )


def is_crowded(name: str, spare_ports: str) -> bool:
    """Whether `start` would choose among `spare_ports`, and each of them is in use."""
    try:
        host, first, last = _core.parse_listen(listen_address(split_host(name)[0], spare_ports))
    except towline.Error:
        return False
    return f"{first}-{last}" == spare_ports and all(_is_in_use(host, port) for port in range(first, last + 1))


def _is_in_use(host: str, port: int) -> bool:
    try:
        with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as probe:
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            probe.bind((host, port))
    except OSError as error:
        return error.errno == errno.EADDRINUSE
    return False


def listen_address(host: str, ports: object) -> str:
    """TOWLINE_LISTEN has the last word, and on the port too if it names one."""
    given = variable("TOWLINE_LISTEN")
    if not given:
        return f"{_interface(host)}:{ports}"
    if ip_address(given):
        return f"[{given}]:{ports}"
    return given if re.search(r"(^|:)[\d\s-]+$", given) else f"{given}:{ports}"


def _address_options(host: str, ports: object) -> dict[str, Any]:
    """Peers call an engine by the host that it was given, so that is what `towline doctor` must check."""
    listen = listen_address(host, ports)
    setting = "the host name that the framework gives to initialize (VLLM_HOST_IP in vLLM)"
    with contextlib.suppress(towline.InvalidArgument):  # The engines take any text as a name.
        if _core.parse_listen(listen)[0] in ("0.0.0.0", "::") and not variable("TOWLINE_ADVERTISE"):
            told = _arguments.address((host, 0))
            _core.parse_listen(told)
            return {"listen": listen, "advertise": told, "address_setting": setting}
    return {"listen": listen, "host_from": "TOWLINE_LISTEN" if variable("TOWLINE_LISTEN") else setting}


def _interface(host: str) -> str:
    """All interfaces, as with the engines, since the name may be that of a NAT or a service."""
    if _arguments.is_loopback(host):
        return f"[{host}]" if ":" in host else host
    is_ipv4 = isinstance(ip_address(host), ipaddress.IPv4Address)
    return "[::]" if not is_ipv4 and socket.has_dualstack_ipv6() else "0.0.0.0"
