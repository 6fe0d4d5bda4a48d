"""Mooncake's settings: from the URL, else from the file that vLLM reads too, else the defaults."""

import json
import re
import socket
from pathlib import Path
from typing import Any

from towline import InvalidArgument
from towline._variables import variable
from towline.integrations._settings import size
from towline.integrations.stores._url import Url, parse

_HANDSHAKE = "P2PHANDSHAKE"
_DEFAULTS = {
    "metadata_server": _HANDSHAKE,
    "protocol": "tcp",
    "device_name": "",
    "global_segment_size": "4GiB",
    "local_hostname": "",
    "tenant_id": "default",
}
_MASTER_PORT = 50051


class Settings:
    def __init__(self, url: Url) -> None:
        url.allow_only_an_address()
        url.allow_only(_DEFAULTS)
        given = {**_from_file(), **_from_environment(), **url.query}
        self._values = {
            **_DEFAULTS,
            **{name: str(one).strip() for name, one in given.items() if one is not None},
        }
        # In vLLM's file a GB is binary.
        binary = re.sub(r"(?i)(?<=[kmgt])b$", "iB", self._values["global_segment_size"])
        self.segment_bytes = size(binary, "global_segment_size")
        self._master = self._values.get("master_server_address", "")
        if url.parts.hostname:
            self._master = url.address if url.parts.port else f"{url.address.rstrip(':')}:{_MASTER_PORT}"
        if not self._master or (url.address and not url.parts.hostname):
            raise InvalidArgument(
                "the store's URL needs the master's host, as in mooncake://host:50051", reason="bad_setting"
            )

    def setup_arguments(self, segment_bytes: int) -> dict[str, object]:
        """For `MooncakeDistributedStore.setup`. It may look up a name."""
        values = self._values
        tenant, metadata = values["tenant_id"], values["metadata_server"]
        return {
            "local_hostname": values["local_hostname"] or self._address_toward_master(),
            "metadata_server": _HANDSHAKE if metadata.upper() in ("", _HANDSHAKE) else metadata,
            "global_segment_size": segment_bytes,
            "local_buffer_size": 0,  # Only calls that take `bytes` use it.
            "protocol": values["protocol"].lower(),
            "rdma_devices": values["device_name"],
            "master_server_addr": self._master,
            **({} if tenant in ("", "default") else {"tenant_id": tenant}),
        }

    def _address_toward_master(self) -> str:
        # Replicated masters are named as etcd://first:port;second:port.
        master = parse(self._master.rpartition("://")[2].split(";")[0]).parts
        routes = socket.getaddrinfo(master.hostname, master.port or _MASTER_PORT, type=socket.SOCK_DGRAM)
        family, kind, _, _, address = min(routes, key=lambda route: route[0] != socket.AF_INET)
        with socket.socket(family, kind) as route:
            route.connect(address)  # It sends nothing.
            return str(route.getsockname()[0])


def _from_environment() -> dict[str, str]:
    host = variable("MOONCAKE_REQUESTER_LOCAL_HOSTNAME")
    return {"local_hostname": host} if host else {}


def _from_file() -> dict[str, Any]:
    path = variable("MOONCAKE_CONFIG_PATH")
    if not path:
        return {}
    try:
        values = json.loads(Path(path).read_bytes())
    except (OSError, RecursionError, ValueError) as error:
        raise InvalidArgument(f"cannot read MOONCAKE_CONFIG_PATH, {path}: {error}") from None
    if not isinstance(values, dict):
        raise InvalidArgument(f"MOONCAKE_CONFIG_PATH, {path}, must hold a JSON object")
    # Hosts share the file, so vLLM takes no host name from it. Its protocol there defaults to RDMA.
    return {"protocol": "rdma", **values, "local_hostname": None}
