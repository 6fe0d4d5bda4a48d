"""The connector's settings: those of vllm-omni's Mooncake connector, and Towline's own."""

import fnmatch
import logging
import re
from collections.abc import Mapping
from typing import Any

from vllm_omni.distributed.omni_connectors.utils.env import expand_env_value

from towline import InvalidArgument
from towline._adapting import warn_once
from towline._arguments import whole_number
from towline.integrations import _devices
from towline.integrations._settings import RDMA_OPTIONS, check_names, seconds

_log = logging.getLogger("towline.omni")

# `stage_id`, `to_stage` and `rank_mapping` are set or read by vllm-omni itself.
_NAMES = """host zmq_port protocol memory_pool_size memory_pool_device buffer_ttl_seconds
    sender_host sender_zmq_port role stage_id from_stage to_stage rank_mapping readers put_timeout
    model_settings"""
_NODE_OPTIONS = """token allow_anonymous advertise transport isolate socket_dir peer_timeout max_lease
    receive_share prefault threads streams checksum"""
# The models of vllm-omni 0.30 keep settings of their own among the connector's.
_MODEL_PATTERNS = """audio8_* audiocodec_* cfm_* code2wav_* code_predictor_* codec_* connector_get_*
    crossfade_sec decode_* decoder_* enable_*_graph fish_speech_* hift_* initial_* latent_* native_talker
    prompt_cache_id prompt_wav ref_audio_* ref_code_* token2wav_*"""


class Config:
    def __init__(self, given: Mapping[str, Any]) -> None:
        self._given = {name: value for name, value in given.items() if value is not None}
        self._check_names()
        self.role = self._choice("role", "sender", "sender|receiver")
        self.host = self._host("host") or "auto"
        self.base_port = self._port("zmq_port", 50051)
        self.stage_id = self._integer("stage_id", 0)
        self.from_stage = self._integer("from_stage", 0)
        self.sender_host = self._host("sender_host")
        self.sender_port = self._port("sender_zmq_port", 0)
        self.readers = self._integer("readers", 1) or 1
        self.ttl = seconds(self._text("buffer_ttl_seconds", 300), "buffer_ttl_seconds")
        self.put_timeout = seconds(self._text("put_timeout", 2), "put_timeout")
        self.node_options = {name: given[name] for name in _NODE_OPTIONS.split() if name in self._given}
        self.node_options["pool"] = self._text("memory_pool_size", "") or None
        self.node_options["device"] = self._pool_device()
        self.node_options |= {name: self._list(name) or None for name in RDMA_OPTIONS}
        # As with Mooncake, "tcp" does not rule out RDMA.
        self.node_options["expects_rdma"] = self._choice("protocol", "tcp", "rdma|tcp") == "rdma"

    def _check_names(self) -> None:
        declared = self._given.get("model_settings", [])
        if not isinstance(declared, list | tuple):
            raise self._invalid("model_settings", "a list of names")
        patterns = [*_MODEL_PATTERNS.split(), *map(str, declared)]
        ours = [name for name in self._given if not any(fnmatch.fnmatch(str(name), p) for p in patterns)]
        check_names(ours, [*_NAMES.split(), *_NODE_OPTIONS.split(), *RDMA_OPTIONS], "TowlineConnector")

    def _pool_device(self) -> str:
        device = self._choice("memory_pool_device", "cpu", r"(cpu|cuda|npu|xpu|musa)(:\d+)?")
        kind, _, index = device.partition(":")
        if _devices.is_cuda(kind):
            return device if index else _devices.current_gpu()
        if kind != "cpu":
            warn_once(
                f"Towline has no pool on {device}: tensors are staged through host memory, and arrive there",
                _log,
            )
        return "cpu"

    def _list(self, name: str) -> str:
        value = self._given.get(name, "")
        parts = value if isinstance(value, list | tuple) else [value]
        return ",".join(str(expand_env_value(part, strict=True, field_name=name)).strip() for part in parts)

    def _text(self, name: str, default: object) -> str:
        return str(expand_env_value(self._given.get(name, default), strict=True, field_name=name)).strip()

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
