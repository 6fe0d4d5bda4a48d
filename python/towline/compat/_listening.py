"""Opens a drop-in's node where its engine would listen."""

import contextlib
import errno
import ipaddress
import re
import socket
from typing import Any

import towline
from towline import _arguments, _core
from towline._adapting import open_node
from towline._addresses import ip_address, split_host
from towline._variables import variable
from towline.compat._replace import announce

_WILDCARDS = "0.0.0.0", "::"


def listen(module: str, host: str, ports: object, **options: Any) -> towline.Node:
    """`module` is the vendor's, and `ports` is one port or a range."""
    node = open_node(**_address_options(host, ports), pool=0, device="cpu", **options)
    announce(module, node.address)
    return node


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
    if host in _WILDCARDS:
        return {"listen": listen}
    setting = "the host name that the framework gives to initialize (VLLM_HOST_IP in vLLM)"
    with contextlib.suppress(towline.InvalidArgument):  # The engines take any text as a name.
        if _core.parse_listen(listen)[0] in _WILDCARDS and not variable("TOWLINE_ADVERTISE"):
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


def are_all_taken(name: str, spare_ports: str) -> bool:
    """Whether an engine called `name` would choose among `spare_ports`, and each of them is in use."""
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
