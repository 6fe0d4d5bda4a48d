"""The import hook behind TOWLINE_REPLACE, which towline_replace.pth installs as Python starts.

It lies outside the package so that only a process that imports an engine loads Towline, and so that
`towline run` can put it into a Python that lacks Towline.
"""

from __future__ import annotations

import os
import sys
from importlib.machinery import ModuleSpec

# Importing typing would double the time that Python takes to start.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator, Sequence
    from importlib.metadata import Distribution, DistributionFinder
    from types import ModuleType

VARIABLE = "TOWLINE_REPLACE"
ENGINES = ("mooncake", "memfabric", "nixl")

# The name of each module's replacement in towline.compat, which starts with its engine.
_MODULES = {
    "mooncake.engine": "mooncake",
    "memfabric_hybrid": "memfabric",
    "mf_adapter": "memfabric",
    **{name: name for name in ("nixl", "nixl._api", "nixl._bindings", "nixl._utils", "nixl.logging")},
}
# Modules through which a program reaches a vendor's engine all the same. Each is warned of once.
bypasses = {"mooncake.tent", "nixl_cu12", "nixl_cu13"}
# The engine of each distribution, and the release whose interface the replacement has.
_RELEASES = {
    "mooncake-transfer-engine": ("mooncake", "0.3.14"),
    "memfabric-hybrid": ("memfabric", "1.3.0"),
    "nixl": ("nixl", "1.5.2"),
}


def parse(text: str) -> list[str]:
    """The engines that a value of the variable names."""
    words = text.lower().replace(",", " ").split()
    for word in words:
        if word not in (*ENGINES, "all", "none"):
            raise ValueError(f"unknown engine {word!r}; the choices are {', '.join(ENGINES)}, all and none")
    return [engine for engine in ENGINES if engine in words or "all" in words]


def install() -> None:
    try:
        engines = parse(os.environ.get(VARIABLE, ""))
    except ValueError as error:
        _complain(f"{VARIABLE}: {error}")
        # After an exception Python would go on with the originals, and SystemExit would look like a crash.
        os._exit(2)
    if engines and not any(isinstance(finder, _Finder) for finder in sys.meta_path):
        sys.meta_path.insert(0, _Finder(engines))
    if "mooncake" in engines:
        # Its store would otherwise ask for Mooncake's C++ engine, and fail to start.
        os.environ.setdefault("SGLANG_HICACHE_MOONCAKE_REUSE_TE", "0")


def is_replaced(name: str) -> bool:
    return any(isinstance(finder, _Finder) and _engine_of(name) in finder.engines for finder in sys.meta_path)


def original_spec(name: str, path: Sequence[str] | None) -> ModuleSpec | None:
    """What Python would find without the hook."""
    for finder in sys.meta_path:
        if not isinstance(finder, _Finder) and hasattr(finder, "find_spec"):
            spec = finder.find_spec(name, path)
            if spec is not None:
                return spec
    return None


def _engine_of(name: str) -> str:
    return _MODULES.get(name, "").partition(".")[0]


class _Finder:
    def __init__(self, engines: list[str]) -> None:
        self.engines = engines

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        if name == "mooncake" and name in self.engines:
            return original_spec(name, path) or ModuleSpec(name, None, is_package=True)
        if name in bypasses and name.startswith((*self.engines,)) and original_spec(name, path):
            bypasses.discard(name)
            _complain(f"{name} is not replaced, so its transfers have none of Towline's guarantees")
        if _engine_of(name) not in self.engines:
            return None
        spec = ModuleSpec(name, self, origin=f"towline.compat.{_MODULES[name]}")  # type: ignore[arg-type]
        original = original_spec(name, path)
        if name == "nixl":
            spec.submodule_search_locations = []
        elif original is not None:
            spec.submodule_search_locations = original.submodule_search_locations
        return spec

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        try:
            from towline.compat._replace import forward  # noqa: PLC0415

            forward(module, f"towline.compat.{_MODULES[module.__name__]}")
        except ImportError as error:
            message = (
                f"cannot replace {module.__name__} in {sys.executable}: {error}; "
                f"install Towline for that Python, or start it without {VARIABLE}"
            )
            # Callers catch the error, and advise to install the original.
            _complain(message)
            raise ImportError(message, name=module.__name__) from error

    def find_distributions(self, context: DistributionFinder.Context) -> Iterator[Distribution]:
        """Answers a question about an absent engine's version. Lists of what is installed stay true."""
        name = (context.name or "").lower().replace("_", "-")
        engine, version = _RELEASES.get(name, ("", ""))
        if engine not in self.engines:
            return
        from importlib import metadata  # noqa: PLC0415
        from pathlib import Path  # noqa: PLC0415

        class Imitated(metadata.PathDistribution):
            def read_text(self, filename: str | os.PathLike[str]) -> str | None:
                return f"Name: {name}\nVersion: {version}\n" if filename == "METADATA" else None

        if not any(metadata.MetadataPathFinder().find_distributions(context)):
            yield Imitated(Path(__file__))


def _complain(message: str) -> None:
    print(f"towline: {message}", file=sys.stderr, flush=True)
