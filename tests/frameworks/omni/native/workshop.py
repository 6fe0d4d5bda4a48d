"""A process in which a test builds connectors, and runs vllm-omni's loaders."""

import importlib.metadata
import logging
import multiprocessing
import pathlib
import sys
from unittest import mock

import pytest
import torch
import vllm_omni
import yaml
from vllm_omni.config.stage_config import load_deploy_config, resolve_deploy_yaml
from vllm_omni.distributed.omni_connectors import ConnectorSpec, OmniConnectorFactory

import towline
from logs import Recorder
from omni import TOWLINE


class Workshop:
    def __init__(self, process_name=None):
        self._log = Recorder("towline")
        self._connectors = []
        if process_name:
            multiprocessing.current_process().name = process_name

    def build(self, settings):
        """The error's text, if there is one."""
        try:
            self._connectors.append(OmniConnectorFactory.create_connector(ConnectorSpec(TOWLINE, settings)))
        except ValueError as error:
            return str(error)
        return None

    def build_on(self, version, settings, lacking=None):
        """As if vllm-omni had this version, and were `lacking` a module."""
        with mock.patch.object(importlib.metadata, "version", return_value=version):
            if lacking:
                sys.modules[lacking] = None
            return self.build(settings)

    def quieten(self, logger, with_handler):
        logging.getLogger(logger).setLevel(logging.ERROR)
        logging.root.handlers = [logging.NullHandler()] if with_handler else []

    def ttl_of_a_put(self):
        node = self._connectors[0]._stage_node.node
        with mock.patch.object(node, "put", wraps=node.put) as put:
            self.call(0, "put", "0", "1", "key", "value")
        return put.call_args.kwargs["ttl"]

    def put_that_times_out(self):
        """As when the GPU's queued work outlasts `put_timeout`."""
        with mock.patch.object(
            self._connectors[0]._stage_node.node, "put", side_effect=towline.Timeout("late")
        ):
            return self.call(0, "put", "0", "1", "key", "value")

    def sweep_a_backlog(self, length, times):
        """How often `reap_consumed`, called at these times, looks at each chunk. All expire at the last."""
        from towline.integrations.omni import _offers

        chunk = mock.Mock(**{"done.return_value": False, "result.side_effect": towline.Expired("late")})
        with mock.patch.object(self._connectors[0]._stage_node.node, "put", return_value=chunk):
            for number in range(length):
                self.call(0, "put", "0", "1", str(number), "value")
        chunk.done.reset_mock()
        for now in times:
            chunk.done.return_value = now == times[-1]
            with mock.patch.object(_offers, "time", **{"monotonic.return_value": now}):
                self.call(0, "reap_consumed")
        return chunk.done.call_count / length

    def call(self, index, method, *arguments):
        return getattr(self._connectors[index], method)(*arguments)

    def has_gpu(self):
        return torch.cuda.is_available()

    def round_trip(self, device):
        """From the first connector to the second: where a tensor arrives alone, and where in an object."""
        sender, receiver = self._connectors
        tensor = torch.randn(256, 256, device=device).t()
        for key, data in {"alone": tensor, "object": {"tensor": tensor}, "bytes": b"bytes"}.items():
            assert sender.put("0", "1", key, data)[0], self.warnings()
        alone, nested, raw = (receiver.get("0", "1", key)[0] for key in ("alone", "object", "bytes"))
        assert raw == b"bytes"
        assert all(torch.equal(one.to(device), tensor) for one in (alone, nested["tensor"]))
        return alone.device.type, nested["tensor"].device.type

    def held_by_an_object(self, is_pinned):
        """The bytes of the second connector's pool that a received object keeps."""
        sender, receiver = self._connectors
        sender.put("0", "1", "key", {"tensor": torch.ones(1 << 16)})
        node = receiver._stage_node.node
        stats = {**node.stats(), "pool_pinned": is_pinned}
        with mock.patch.object(node, "stats", return_value=stats):
            payload, _ = receiver.get("0", "1", "key")
        assert payload["tensor"].all()
        return node.stats()["pool_bytes_used"]

    def pool_use_around_a_release(self, keeps_a_view):
        """At first, after each of two calls of `release`, and once a view has gone too."""
        sender, receiver = self._connectors
        sent = torch.randint(256, (1 << 18,), dtype=torch.uint8)
        record = sender.put("0", "1", "key", sent)[2]
        buffer, _ = receiver.get("0", "1", "key", record)
        assert torch.equal(buffer.tensor, sent)
        views = [buffer.tensor[5:]] if keeps_a_view else []
        used = []
        for step in lambda: None, buffer.release, buffer.release, views.clear:
            step()
            used.append(receiver.health()["node"]["pool_bytes_used"])
            assert all(torch.equal(view, sent[5:]) for view in views)
        with pytest.raises(towline.InvalidArgument, match="released"):
            _ = buffer.tensor
        return used

    def types_that_arrive(self):
        sender, receiver = self._connectors
        flat = torch.zeros(64, dtype=torch.uint8)
        payloads = {
            "bytes": b"kv",
            "flat": flat,
            "image": flat.view(8, 8),
            "floats": flat.float(),
            "dict": {"a": flat},
        }
        records = {key: sender.put("0", "1", key, data)[2] for key, data in payloads.items()}
        return {key: type(receiver.get("0", "1", key, one)[0]).__name__ for key, one in records.items()}

    def streams_recorded_for_a_tensor(self, is_pinned):
        sender, receiver = self._connectors
        sender.put("0", "1", "key", torch.ones(1 << 16))
        node = receiver._stage_node.node
        with (
            mock.patch.object(node, "stats", return_value={**node.stats(), "pool_pinned": is_pinned}),
            mock.patch("torch.cuda.current_stream", return_value=7),
            mock.patch.object(towline.Tensor, "record_stream") as record,
        ):
            assert receiver.get("0", "1", "key")[0].all()
        return [call.args[-1] for call in record.call_args_list]

    def warnings(self):
        return list(self._log.messages)

    def register_again(self):
        importlib.metadata.entry_points(group="vllm.general_plugins")["towline_omni"].load()()
        return OmniConnectorFactory.list_registered_connectors()

    def shipped_settings(self, connector, package=None):
        """Those of each `connector` in the deployments of vllm-omni, or of another `package` of it."""
        files = ((package or pathlib.Path(vllm_omni.__file__).parent) / "deploy").rglob("*.yaml")
        entries = [
            entry
            for file in files
            for entry in (yaml.load(file.read_text(), yaml.CSafeLoader).get("connectors") or {}).values()
        ]
        return [entry.get("extra", {}) for entry in entries if entry.get("name") == connector]

    def load(self, path):
        """The deployment as the connectors' loader takes it, and as that of the stages reads its devices."""
        return resolve_deploy_yaml(path), [stage.devices for stage in load_deploy_config(path).stages]
