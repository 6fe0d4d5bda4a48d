"""Hands an agent over to NIXL itself, for the back ends that Towline does not drive."""

import functools
import importlib
import importlib.util
from collections.abc import Callable
from types import ModuleType
from typing import Any

import _towline_replace
from towline._adapting import warn_once
from towline.compat import _vendors
from towline.compat._log import log, warn_of_going_without, warn_of_handing_over
from towline.compat.nixl import _descs, _errors
from towline.compat.nixl._errors import logged, nixlNotFoundError


@functools.cache
def _package() -> ModuleType | None:
    """`nixl` only chooses between these, which are not replaced."""
    cuda = _vendors.torch_built_for("cuda")
    builds = sorted(("nixl_cu13", "nixl_cu12"), key=lambda name: not cuda.startswith(f"{name[-2:]}."))
    names = ["nixl_rocm"] if _vendors.is_rocm() else builds
    _towline_replace.bypasses.difference_update(names)
    for name in filter(importlib.util.find_spec, names):
        try:
            return importlib.import_module(name)
        except (ImportError, OSError) as error:
            warn_once(f"{name} is installed, but does not load: {error}", log)
    return None


@functools.cache
def plugins() -> tuple[str, ...]:
    return tuple(ask("get_plugin_list")) if _package() else ()


def low_level(name: str) -> Any:
    """SGLang builds the inner agent for its storage by itself."""
    if (package := _package()) is None:
        raise AttributeError(f"Towline has no nixl._bindings.{name}, and NIXL, which has, is not installed")
    warn_once("Towline does not stand in for NIXL's low-level agent, which has none of its guarantees", log)
    return getattr(package._bindings, name)


def parameters(backend: str, threads: int) -> dict[str, str]:
    """What NIXL gives a back end that is named in the agent's configuration."""
    names = {
        "GDS_MT": "thread_count",
        "UCCL": "num_cpus",
        **dict.fromkeys(["UCX", "OBJ", "LIBFABRIC"], "num_threads"),
    }
    return {names[backend]: str(threads)} if threads > 0 and backend in names else {}


def ask(method: str, *arguments: str) -> Any:
    """For what NIXL, which must be installed, says of its plug-ins."""
    package = _package()
    assert package is not None
    return getattr(package.nixl_agent("towline", package.nixl_agent_config(backends=[])), method)(*arguments)


def is_needed_for_gpus() -> bool:
    """Without NIXL the agent stays, as it still moves host memory."""
    if not _vendors.is_rocm():
        return False
    if _package() is None:
        warn_of_going_without("AMD's GPUs", "nixl_rocm")
    return _package() is not None


def check_has(backend: str) -> None:
    if backend not in plugins():
        lack = "the installed NIXL has no such plug-in" if _package() else "NIXL is not installed"
        raise logged(
            nixlNotFoundError, f"Towline stands in only for UCX and does not drive {backend!r}, and {lack}"
        )


def hand_over(agent: Any, config: Any, hardware: str) -> None:
    """Makes each method of `agent` that of a new agent of NIXL's, which has no back end yet."""
    package = _package()
    assert package is not None
    warn_of_handing_over(hardware, "NIXL", "agent")
    mode = config.sync_mode and package.nixl_thread_sync_t[config.sync_mode.name]
    options = config.enable_pthread, config.enable_listen, config.port, config.capture_telemetry
    theirs = package.nixl_agent(agent.name, package.nixl_agent_config(*options, config.num_threads, [], mode))
    theirs.agent = vars(agent).get("agent", theirs.agent)
    for name in (name for name in dir(theirs) if not name.startswith("_")):
        value = getattr(theirs, name)
        setattr(agent, name, _translating(value, package._bindings) if callable(value) else value)


def _translating(method: Callable[..., Any], bindings: ModuleType) -> Callable[..., Any]:
    """The caller has imported its lists and exceptions from Towline."""

    def translate(value: Any) -> object:
        if not isinstance(value, _descs.DescList):
            return value
        return getattr(bindings, type(value).__name__)(getattr(bindings, value.getType().name), list(value))

    def call(*arguments: object, **keywords: object) -> Any:
        try:
            return method(
                *map(translate, arguments), **{name: translate(one) for name, one in keywords.items()}
            )
        except Exception as error:
            if not hasattr(_errors, type(error).__name__):
                raise
            raise getattr(_errors, type(error).__name__)(*error.args) from error

    return call
