"""The check of the TOWLINE_* variables. The program that they are meant for may be running."""

import difflib
import os
from collections.abc import Iterator
from typing import Any

import towline
from towline import _arguments, _core
from towline._errors import about
from towline._variables import variable
from towline.cli import children
from towline.cli.doctor.finding import Finding, sentence

_OTHER_VARIABLES = "TOWLINE_REPLACE", "TOWLINE_METRICS_LISTEN", "TOWLINE_TRACING"
_OTHER_POOLS = (
    " vLLM's encoder connector takes its pool's size from ec_buffer_size instead, and vllm-omni's from "
    "memory_pool_size. The KV connector, the drop-ins and Ray have no pool."
)


def check() -> Finding:
    try:
        settings = _core.settings(True)
        _check_addresses()
        _open_node(pool=0)
    except towline.InvalidArgument as error:
        return Finding("settings", "failed", str(error), "Correct the variable, or unset it.")
    except towline.Error as error:
        return Finding("settings", "failed", str(error))
    values = {name: value for _, name, value, _ in settings}
    changed = {name: values[name] for _, name, default, _ in _core.settings(False) if values[name] != default}
    changed |= {name: variable(name) for name in _OTHER_VARIABLES if variable(name)}
    detail = ", ".join(f"{name}={value}" for name, value in changed.items()) or "all have their defaults"
    doubts = [*_unknown_names([*values, *_OTHER_VARIABLES]), *_reasons_not_to_start(values, changed)]
    if not doubts:
        return Finding("settings", "ok", detail)
    problems, cures = zip(*doubts, strict=True)
    return Finding("settings", "warning", f"{detail}; but {', and '.join(problems)}", " ".join(cures))


def _open_node(**given: Any) -> None:
    settings: dict[str, Any] = {"ranks": None, "transport": "tcp", **given}
    towline.Node(**children.on_loopback() | settings).close()


def _parse(name: str) -> tuple[str, int, int]:
    try:
        return _core.parse_listen(variable(name).encode(errors="replace").decode() or "127.0.0.1:0")
    except towline.InvalidArgument as error:
        raise about(name, error) from None


def _check_addresses() -> None:
    _parse("TOWLINE_LISTEN")
    _parse("TOWLINE_METRICS_LISTEN")
    _, first, last = _parse("TOWLINE_ADVERTISE")
    if first != last:
        raise towline.InvalidArgument("TOWLINE_ADVERTISE takes one port, not a range")


def _unknown_names(known: list[str]) -> Iterator[tuple[str, str]]:
    # Kubernetes gives each pod several variables for each service, which may be named after Towline.
    services = [name.removesuffix("_SERVICE_HOST") for name in os.environ if name.endswith("_SERVICE_HOST")]
    links = tuple(f"{service}_{kind}" for service in services for kind in ("SERVICE_", "PORT"))
    for name in sorted(os.environ):
        if name.upper().startswith("TOWLINE_") and name not in known and not name.startswith(links):
            near = difflib.get_close_matches(name.upper(), known, 1, 0.85)
            yield f"{name} is not a setting", f"Did you mean {near[0]}?" if near else f"Unset {name}."


def _reasons_not_to_start(values: dict[str, str], changed: dict[str, str]) -> Iterator[tuple[str, str]]:
    """Only warnings, as a program may give other options, and may already hold the memory."""
    is_closed = {"TOWLINE_TOKEN", "TOWLINE_TOKEN_FILE", "TOWLINE_ALLOW_ANONYMOUS"}.isdisjoint(changed)
    if is_closed and not _arguments.is_loopback(_parse("TOWLINE_LISTEN")[0]):
        yield "a node without a token refuses other hosts", "Set TOWLINE_TOKEN on all nodes."
    if not values["TOWLINE_DEVICE"].strip().lower().startswith("cuda"):
        try:
            _open_node(prefault=False)  # An untouched pool takes no memory.
        except towline.Error as error:
            yield error.detail, sentence(error.hint) + (_OTHER_POOLS if error.reason == "too_large" else "")
