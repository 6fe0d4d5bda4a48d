"""Hands an engine over to its vendor's package, for hardware that Towline does not drive."""

import enum
import pathlib
import sys
from collections.abc import Callable
from dataclasses import astuple, is_dataclass
from types import ModuleType
from typing import Any

import towline
from towline._adapting import warn_once
from towline.compat._engine_node import log
from towline.compat._replace import original

DEVICES = pathlib.Path("/dev")


def has_ascend() -> bool:
    return any(DEVICES.glob("davinci*"))


def memfabric() -> ModuleType | None:
    """The vendor's package, if engines are handed over to it."""
    try:
        return original("memfabric_hybrid") if has_ascend() else None
    except ImportError:
        return None  # The engine's `initialize` says why.


def is_rocm() -> bool:
    """Whether this process runs on AMD's GPUs."""
    return bool(getattr(getattr(sys.modules.get("torch"), "version", None), "hip", None))


def is_installed(module_name: str) -> bool:
    try:
        return original(module_name) is not None
    except ImportError:
        return True  # Handing over says why it does not load.


def hand_over(engine: object, module_name: str, hardware: str, package: str) -> None:
    """Makes each method of `engine` that of a new engine of the vendor's. Raises if there is none."""
    try:
        module = original(module_name)
    except ImportError as error:
        raise towline.Unavailable(f"{hardware} needs {module_name}, which fails to load: {error}") from error
    if module is None:
        raise towline.Unavailable(f"Towline does not drive {hardware}", hint=f"install {package}, which does")
    warn_once(
        f"Towline does not drive {hardware}, so {module_name} takes over this engine, "
        "without Towline's guarantees",
        log,
    )
    theirs = module.TransferEngine()
    for name in dir(theirs):
        method = getattr(theirs, name)
        if not name.startswith("_") and not isinstance(method, type):
            setattr(engine, name, _translating(method, module))


def _translating(method: Callable[..., Any], module: ModuleType) -> Callable[..., Any]:
    """The caller imported its opcodes and notifications from Towline, and the vendor takes only its own."""

    def translate(value: Any) -> object:
        kind = type(value).__name__
        if isinstance(value, enum.Enum):
            return getattr(getattr(module.TransferEngine, kind), value.name)
        return getattr(module, kind)(*astuple(value)) if is_dataclass(type(value)) else value

    def call(*arguments: object, **keywords: object) -> Any:
        return method(*map(translate, arguments), **{name: translate(one) for name, one in keywords.items()})

    return call
