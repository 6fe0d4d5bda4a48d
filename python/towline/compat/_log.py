"""The drop-ins' log, and the warnings that they have in common."""

import logging
import os
from collections.abc import Iterable

from towline._adapting import warn_once
from towline._text import printable

log = logging.getLogger("towline.compat")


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


def warn_of_going_without(hardware: str, package: str) -> None:
    warn_once(f"Towline does not drive {hardware}, and goes on without; install {package}, which does", log)


def warn_of_handing_over(hardware: str, vendor: str, what: str) -> None:
    warn_once(
        f"Towline does not drive {hardware}, so {vendor} takes over this {what}, "
        "without Towline's guarantees",
        log,
    )
