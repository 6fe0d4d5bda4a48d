"""Whether Mooncake would use hardware that Towline does not drive."""

import os

from towline._variables import is_set
from towline.compat import _vendors
from towline.compat._log import warn_of_going_without

# By protocol: the hardware, and the build of Mooncake that drives it.
_ASCEND = "Ascend devices", "mooncake-transfer-engine-npu"
_BY_PROTOCOL = {
    "ascend": _ASCEND,
    "ascend_direct": _ASCEND,
    "efa": ("EFA", "a build of mooncake-transfer-engine with EFA"),
    "cxi": ("Slingshot", "a build of mooncake-transfer-engine with CXI"),
    "hip": ("AMD GPUs", "a build of mooncake-transfer-engine with ROCm"),
    "xgmi": ("AMD GPUs", "a build of mooncake-transfer-engine with ROCm"),
    "musa": ("Moore Threads GPUs", "mooncake-transfer-engine-musa"),
    "nvlink": ("NVLink between hosts", "a build of mooncake-transfer-engine with MNNVL"),
}


def foreign(protocol: str) -> tuple[str, str] | None:
    """The hardware for which the engine must be handed over, and the package that drives it."""
    if protocol in _BY_PROTOCOL:
        return _BY_PROTOCOL[protocol]
    is_rocm = _vendors.is_rocm()
    if not is_rocm and not _implies_nvlink():
        return None
    hardware, package = _BY_PROTOCOL["hip" if is_rocm else "nvlink"]
    try:
        vendor = _vendors.original("mooncake.engine")
    except ImportError:
        return hardware, package  # Handing over says why it does not load.
    # A build without MNNVL would use RDMA or TCP, as Towline does. Older builds do not tell.
    if vendor and (is_rocm or getattr(vendor, "SUPPORT_MNNVL", True)):
        return hardware, package
    warn_of_going_without(hardware, package)
    return None


def _implies_nvlink() -> bool:
    """In Mooncake's order. Any value of its variables counts, even 0 or an empty one."""
    if is_set("TOWLINE_TRANSPORT") or "MC_FORCE_TCP" in os.environ or "MC_INTRANODE_NVLINK" in os.environ:
        return False
    # It is also the default where there is no NIC, but reaches other hosts only through an IMEX channel.
    return "MC_FORCE_MNNVL" in os.environ or (
        _vendors.has_device("nvidia-caps-imex-channels/channel*")
        and not _vendors.has_device("infiniband/uverbs*")
    )
