"""The names of `memfabric_hybrid` that its callers use, and the process-wide engine."""

from towline.compat import _vendors
from towline.compat._log import log
from towline.compat._memfabric_engine import TransDataOpType, TransferEngine
from towline.compat._memfabric_process import GlobalMemfabricTE, MemfabricBackend
from towline.compat._opcode import TransferOpcode

__all__ = [
    "GlobalMemfabricTE",
    "MemfabricBackend",
    "TransDataOpType",
    "TransferEngine",
    "TransferOpcode",
    "create_config_store",
    "global_memfabric_te",
    "set_conf_store_tls",
    "set_log_level",
]

global_memfabric_te = GlobalMemfabricTE()


def create_config_store(store_url: str) -> int:
    """Towline's engines find each other by address, and need no store."""
    vendor = _vendors.memfabric()
    return int(vendor.create_config_store(store_url)) if vendor else 0


def set_log_level(level: int) -> int:
    """Only for the vendor's engine. Towline logs through `logging`."""
    vendor = _vendors.memfabric()
    return int(vendor.set_log_level(level)) if vendor else 0


def set_conf_store_tls(enable: bool, tls_info: str) -> int:
    vendor = _vendors.memfabric()
    if vendor:
        return int(vendor.set_conf_store_tls(enable, tls_info))
    if enable:
        log.error(
            "Towline has no config store to set up TLS for; turn it off, and set the same TOWLINE_TOKEN on "
            "all peers, which encrypts what goes over TCP"
        )
    return -1 if enable else 0
