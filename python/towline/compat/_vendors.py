"""Hands an engine over to its vendor's package, for hardware that Towline does not drive."""

import enum
import pathlib
import sys
from collections.abc import Callable, Iterable
from dataclasses import astuple, is_dataclass
from types import ModuleType
from typing import Any

import towline
from towline.compat._log import warn_of_handing_over
from towline.compat._mooncake_tickets import VendorTicket
from towline.compat._replace import original as original

DEVICES = pathlib.Path("/dev")


class _Missing(towline.Unavailable, AttributeError):
    pass


class Absent:
    """A method that `hasattr` does not find, and whose use says why. Handing over may still set it."""

    def __init__(self, why: str) -> None:
        self._why = why

    def __get__(self, engine: object, owner: type | None = None) -> Any:
        if engine is None:
            return self  # For tools that go through a class's members.
        raise _Missing(self._why)


def has_device(pattern: str) -> bool:
    return any(DEVICES.glob(pattern))


def has_ascend() -> bool:
    return has_device("davinci*")


def memfabric() -> ModuleType | None:
    """The vendor's package, if engines are handed over to it."""
    try:
        return original("memfabric_hybrid") if has_ascend() else None
    except ImportError:
        return None  # The engine's `initialize` says why.


def torch_built_for(platform: str) -> str:
    """The version of "cuda" or "hip" in this process's torch. Empty if it has none."""
    return getattr(getattr(sys.modules.get("torch"), "version", None), platform, None) or ""


def is_rocm() -> bool:
    """Whether this process runs on AMD's GPUs."""
    return bool(torch_built_for("hip"))


def hand_over(
    engine: object, module_name: str, hardware: str, package: str, optional: Iterable[str] = ()
) -> None:
    """Makes each method of `engine` that of a new engine of the vendor's. Raises if there is none.

    `engine` loses those of the `optional` methods that the vendor's lacks, as callers look for them.
    """
    try:
        module = original(module_name)
    except ImportError as error:
        raise towline.Unavailable(f"{hardware} needs {module_name}, which fails to load: {error}") from error
    if module is None:
        raise towline.Unavailable(f"Towline does not drive {hardware}", hint=f"install {package}, which does")
    warn_of_handing_over(hardware, module_name, "engine")
    theirs = module.TransferEngine()
    for name in dir(theirs):
        method = getattr(theirs, name)
        if not name.startswith("_") and not isinstance(method, type):
            setattr(engine, name, _translating(method, module))
    absent = {
        name: Absent(f"{module_name} has taken over this engine, and its build has no {name}")
        for name in optional
        if not hasattr(theirs, name)
    }
    if absent:
        kind = type(engine)
        engine.__class__ = type(kind.__name__, (kind,), {"__module__": kind.__module__, **absent})


def _translating(method: Callable[..., Any], module: ModuleType) -> Callable[..., Any]:
    """The caller imported its opcodes, notifications and statuses from Towline; the vendor has its own."""

    def translate(value: Any) -> object:
        kind = type(value).__name__
        if isinstance(value, enum.Enum):
            return getattr(getattr(module.TransferEngine, kind), value.name)
        return getattr(module, kind)(*astuple(value)) if is_dataclass(type(value)) else value

    def call(*arguments: object, **keywords: object) -> Any:
        named = {name: translate(one) for name, one in keywords.items()}
        result = method(*map(translate, arguments), **named)
        return VendorTicket(result) if type(result).__name__ == "ScatterTransferTicket" else result

    return call
