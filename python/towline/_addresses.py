"""Reads the hosts and ports that engines and frameworks name."""

import ipaddress

from towline._arguments import whole_number
from towline._errors import InvalidArgument


def ip_address(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(host)
    except ValueError:
        return None


def split_host(name: str) -> tuple[str, int]:
    """Reads "host", "host:port" or "host:port:npu_0", where the host may be IPv6. No port gives 0."""
    name = name.strip().removeprefix("tcp://")
    if name.startswith("["):
        host, _, rest = name[1:].partition("]")
        rest = rest.removeprefix(":")
    elif ip_address(name):
        host, rest = name, ""
    elif ip_address(name.rpartition(":")[0]):
        host, _, rest = name.rpartition(":")
    else:
        host, _, rest = name.partition(":")
    port = whole_number(rest.partition(":")[0].strip() or "0")
    if port is None or port > 65535:
        raise InvalidArgument(f"the port in {name!r} is not a number up to 65535")
    return host.strip(), port
