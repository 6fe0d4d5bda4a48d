"""Fills the modules that TOWLINE_REPLACE puts in the vendors' place, and loads the originals."""

import importlib
import importlib.util
import os
import sys
import threading
from importlib.machinery import ExtensionFileLoader
from types import ModuleType
from typing import Any

from _towline_replace import is_replaced, original_spec
from towline import __version__, _log

_lock = threading.RLock()
_originals: dict[str, ModuleType] = {}
_announcements: dict[int, object] = {}  # By process, as a forked child speaks for itself.


def original(name: str) -> ModuleType | None:
    """The vendor's own `mooncake.engine` or `memfabric_hybrid`, replaced or not. None if it is not installed.

    One that is installed but does not load raises ImportError.
    """
    try:
        module = _load_aside(name) if is_replaced(name) else importlib.import_module(name)
    except ModuleNotFoundError as error:
        if error.name in (name, name.partition(".")[0]):
            return None
        raise
    except OSError as error:  # MemFabric loads its libraries with ctypes.
        raise ImportError(f"{name}: {error}", name=name) from error
    # Any folder of that name imports, such as a checkout in the working directory.
    return module if getattr(module, "__file__", None) else None


def forward(module: ModuleType, replacement_name: str) -> None:
    """Gives `module` the names of the replacement, and those that only the original has."""
    replacement = importlib.import_module(replacement_name)

    def look_up(name: str) -> Any:
        missing = f"Towline's {module.__name__} has no attribute {name!r}"
        if name.startswith("_"):  # Tools ask every module for such names, and must not load the original.
            raise AttributeError(missing)
        if hasattr(replacement, name):
            return getattr(replacement, name)
        # NIXL's modules enter themselves under the replaced names, and its objects do not mix with these.
        if module.__name__.partition(".")[0] == "nixl":
            return getattr(replacement, name)
        try:
            vendor = original(module.__name__)
        except ImportError as error:
            raise AttributeError(f"{missing}, and the original does not load: {error}") from error
        if vendor is None:
            raise AttributeError(f"{missing}, and the original is not installed")
        return getattr(vendor, name)

    # Putting the replacement itself in sys.modules would hand an empty module to a thread that waits for
    # this import.
    vars(module).update(
        __all__=replacement.__all__,
        __doc__=replacement.__doc__,
        __file__=replacement.__file__,
        __getattr__=look_up,
        __dir__=lambda: dir(replacement),
    )


def announce(name: str, address: str) -> None:
    """Says once that the module is replaced, as the framework's own log goes on naming the vendor."""
    ours = object()
    if is_replaced(name) and _announcements.setdefault(os.getpid(), ours) is ours:
        _log.notice("towline.run", f"Towline {__version__} replaces {name}, and listens on {address}")


def _load_aside(name: str) -> ModuleType | None:
    """Runs the original without giving it the name in sys.modules."""
    # The original's imports of its own submodules go through the replacement, which has its path.
    importlib.import_module(name)
    parent = name.rpartition(".")[0]
    with _lock:
        if name in _originals:
            return _originals[name]
        spec = original_spec(name, sys.modules[parent].__path__ if parent else None)
        if spec is not None and isinstance(spec.loader, ExtensionFileLoader):
            # An extension enters itself in sys.modules. Only the last part of the name must be its own.
            spec = importlib.util.spec_from_file_location(f"{__name__}.{name}", spec.origin)
        if spec is None or spec.loader is None:
            return None
        module = _originals[name] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(module)
        except BaseException:
            del _originals[name]
            raise
        return module
