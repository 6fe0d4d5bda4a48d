"""Mooncake's settings: from the URL, else from the file that vLLM reads too, else the defaults."""

import json
import re
import socket
import sys
from pathlib import Path
from typing import Any

import torch

from towline import InvalidArgument
from towline._arguments import whole_number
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
        in_file = _from_file()
        # Now, as the current GPU is that of the caller's thread.
        if in_file.get("device_name_per_gpu") is not None and "device_name" not in url.query:
            in_file["device_name"] = _nics_of_this_gpu(in_file)
        given = {**in_file, **_from_environment(), **url.query}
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


def _nics_of_this_gpu(in_file: dict[str, Any]) -> str:
    listed = in_file["device_name_per_gpu"]
    if in_file.get("device_name"):
        raise _bad_list("cannot be set together with device_name")
    if not isinstance(listed, list) or not all(isinstance(one, str) and one.strip() for one in listed):
        raise _bad_list(f"must be a list with the NICs of each GPU, not {listed!r}")
    gpu = _physical_gpu()
    if gpu >= len(listed):
        raise _bad_list(f"has {len(listed)} entries, and so none for GPU {gpu}")
    return str(listed[gpu])


def _physical_gpu() -> int:
    """The current GPU's number in the machine. A process that has not started CUDA has its first one."""
    cuda: Any = torch.cuda  # Parts of it have no types.
    ordinal: int = cuda.current_device() if cuda.is_initialized() else 0
    visible = variable("CUDA_VISIBLE_DEVICES")
    if not visible:
        return ordinal
    entry = "".join(visible.split(",")[ordinal : ordinal + 1]).strip()
    if (number := whole_number(entry)) is not None:
        return number
    if entry.startswith(("GPU-", "MIG-")) and (platforms := sys.modules.get("vllm.platforms")):
        return int(platforms.current_platform.visible_device_id_to_physical_device_id(ordinal))
    raise _bad_list(f"needs the GPU's number, which CUDA_VISIBLE_DEVICES={visible!r} does not give")


def _bad_list(cause: str) -> InvalidArgument:
    return InvalidArgument(
        f"device_name_per_gpu in MOONCAKE_CONFIG_PATH {cause}",
        reason="bad_setting",
        hint="device_name in the store's URL wins over the file",
    )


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
