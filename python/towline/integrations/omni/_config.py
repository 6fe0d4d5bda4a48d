"""The connector's settings: those of vllm-omni's Mooncake connector, and Towline's own."""

import difflib
import fnmatch
import re
from collections.abc import Mapping
from typing import Any

from towline import InvalidArgument
from towline._adapting import warn_once
from towline._arguments import whole_number
from towline._variables import variable
from towline.integrations import _devices
from towline.integrations._settings import NODE_OPTIONS, seconds
from towline.integrations.omni._health import log

# `stage_id`, `to_stage` and `rank_mapping` are set or read by vllm-omni itself.
_NAMES = """host zmq_port protocol memory_pool_size memory_pool_device buffer_ttl_seconds
    sender_host sender_zmq_port role stage_id from_stage to_stage rank_mapping readers put_timeout
    model_settings"""
# Models keep settings of their own among the connector's. So only a name that is this like one of ours, by
# difflib's ratio, is taken for a slip.
_NEAR = 0.82
# Options of a node that have another name here.
_MEANT = {"listen": "host", "pool": "memory_pool_size", "device": "memory_pool_device"}
_VARIABLE = re.compile(r"\$\{([^}]+)\}|\$([A-Za-z_]\w*)")


class Config:
    def __init__(self, given: Mapping[str, Any]) -> None:
        self._given = {name: value for name, value in given.items() if value is not None}
        self._check_names()
        self.role = self._choice("role", "sender", "sender|receiver")
        self.host = self._host("host") or "auto"
        self.base_port = self._port("zmq_port", 50051)
        self.stage_id = self._integer("stage_id", 0)
        self.is_kv = self.stage_id is None  # Only the KV manager leaves it out.
        self.from_stage = self._integer("from_stage", 0)
        self.sender_host = self._host("sender_host")
        self.sender_port = self._port("sender_zmq_port", 0)
        self.readers = self._integer("readers", 1) or 1
        self.ttl = seconds(self._text("buffer_ttl_seconds", 300), "buffer_ttl_seconds")
        self.put_timeout = seconds(self._text("put_timeout", 2), "put_timeout")
        self.node_options = {name: self._node_option(name) for name in NODE_OPTIONS if name in self._given}
        self.node_options["pool"] = self._text("memory_pool_size", "") or None
        self.node_options["device"] = self._pool_device()
        # As with Mooncake, "tcp" does not rule out RDMA.
        self.node_options["expects_rdma"] = self._choice("protocol", "tcp", "rdma|tcp") == "rdma"

    def _check_names(self) -> None:
        declared = self._given.get("model_settings", [])
        if not isinstance(declared, list | tuple):
            raise self._invalid("model_settings", "a list of names")
        ours = [*_NAMES.split(), *NODE_OPTIONS]
        for name in map(str, self._given):
            if name in ours or any(fnmatch.fnmatch(name, str(pattern)) for pattern in declared):
                continue
            if meant := _MEANT.get(name) or _slip_for(name, ours):
                raise InvalidArgument(
                    f"TowlineConnector has no setting {name!r}",
                    reason="bad_setting",
                    hint=f"did you mean {meant!r}? "
                    "If it is a setting of the model, list it in model_settings",
                )

    def _pool_device(self) -> str:
        device = self._choice("memory_pool_device", "cpu", r"(cpu|cuda|npu|xpu|musa)(:\d+)?")
        kind, _, index = device.partition(":")
        if _devices.is_cuda(kind):
            return device if index else _devices.current_gpu()
        if kind != "cpu":
            warn_once(
                f"Towline has no pool on {device}: tensors are staged through host memory, and arrive there",
                log,
            )
        return "cpu"

    def _node_option(self, name: str) -> Any:
        value = self._given[name]
        if name == "device_name" and isinstance(value, list | tuple):
            value = ",".join(str(part).strip() for part in value)
        return _expanded(value, name) or None if isinstance(value, str) else value

    def _text(self, name: str, default: object) -> str:
        return _expanded(str(self._given.get(name, default)), name)

    def _host(self, name: str) -> str | None:
        host = self._text(name, "")
        return None if host.lower() in ("", "auto", "*", "0.0.0.0") else host

    def _choice(self, name: str, default: str, pattern: str) -> str:
        value = self._text(name, default).lower()
        if not re.fullmatch(pattern, value):
            raise self._invalid(name, " or ".join(re.findall(r"[a-z]{2,}", pattern)))
        return value

    def _integer(self, name: str, least: int) -> int | None:
        if name not in self._given:
            return None
        number = whole_number(self._text(name, ""))
        if number is None or number < least:
            raise self._invalid(name, f"a whole number from {least}")
        return number

    def _port(self, name: str, default: int) -> int:
        port = self._integer(name, 0)
        if port is not None and port > 65535:
            raise self._invalid(name, "a port, up to 65535")
        return default if port is None else port

    def _invalid(self, name: str, expected: str) -> InvalidArgument:
        return InvalidArgument(f"{name} must be {expected}, not {self._given[name]!r}")


def _slip_for(name: str, valid: list[str]) -> str | None:
    spelt = re.sub(r"[\s-]+", "_", name.strip().lower())
    near = difflib.get_close_matches(spelt, valid, n=1, cutoff=_NEAR)
    # One wrong or swapped letter takes a short name further than the ratio allows.
    near += [one for one in valid if len(one) == len(spelt) and _differs_once(one, spelt)]
    return near[0] if near else None


def _differs_once(first: str, second: str) -> bool:
    wrong = sum(a != b for a, b in zip(first, second, strict=True))
    return wrong == 1 or (wrong == 2 and sorted(first) == sorted(second))


def _expanded(text: str, setting: str) -> str:
    """vllm-omni's own expansion would print a token in its error, and refuse one that contains "$" or "%"."""

    def value(match: re.Match[str]) -> str:
        name = match[1] or match[2]
        if name.isascii() and (found := variable(name)):
            return found
        if setting == "token" and match[0] != text.strip():  # The name may be a piece of the secret.
            raise InvalidArgument(
                "token names a variable that is not set",
                reason="bad_setting",
                hint="put a token with $ in TOWLINE_TOKEN",
            )
        raise InvalidArgument(f"{setting} names the variable {name!r}, which is not set")

    return _VARIABLE.sub(value, text).strip()
