"""What every connector checks as it starts."""

import difflib
import importlib.metadata
import math
from collections.abc import Iterable

import towline

RDMA_OPTIONS = ("device_name", "gid_index", "traffic_class", "service_level")


def check_names(given: Iterable[str], valid: Iterable[str], owner: str) -> None:
    names = sorted(valid)
    for name in given:
        if name not in names:
            (nearest,) = difflib.get_close_matches(str(name).strip().lower(), names, n=1, cutoff=0)
            raise towline.InvalidArgument(
                f"{owner} has no setting {name!r}; the nearest is {nearest!r}, of {', '.join(names)}"
            )


def check_version(distribution: str, supported: str) -> None:
    """`supported` is the major and the minor number, as the frameworks change their contracts with each."""
    try:
        installed = importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        raise towline.Unavailable(
            f"this connector needs {distribution} {supported}, and none is installed"
        ) from None
    if installed.split(".")[:2] != supported.split("."):
        raise towline.Unavailable(
            f"this connector supports {distribution} {supported}, not {installed}; install that, or keep the "
            "Mooncake connector and start it with towline run"
        )


def seconds(value: object, name: str) -> float:
    try:
        number = float(str(value).strip().lower().removesuffix("s"))
    except ValueError:
        number = math.nan
    if not 0 < number < math.inf:
        raise towline.InvalidArgument(f"{name} must be a positive number of seconds, not {value!r}")
    return number
