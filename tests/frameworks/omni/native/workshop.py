"""A process in which a test builds connectors, and runs vllm-omni's loaders."""

import importlib.metadata
import multiprocessing
import pathlib
from unittest import mock

import vllm_omni
import yaml
from vllm_omni.config.stage_config import load_deploy_config, resolve_deploy_yaml
from vllm_omni.distributed.omni_connectors import ConnectorSpec, OmniConnectorFactory

from omni import TOWLINE
from omni.native.link import record_log


class Workshop:
    def __init__(self, process_name=None):
        self._log = record_log()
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

    def build_on(self, version):
        with mock.patch.object(importlib.metadata, "version", return_value=version):
            return self.build({})

    def call(self, index, method, *arguments):
        return getattr(self._connectors[index], method)(*arguments)

    def warnings(self):
        return [record.getMessage() for record in self._log]

    def register_again(self):
        importlib.metadata.entry_points(group="vllm.general_plugins")["towline_omni"].load()()
        return OmniConnectorFactory.list_registered_connectors()

    def shipped_settings(self, connector):
        """Those of each `connector` in the deployments that come with vllm-omni."""
        files = (pathlib.Path(vllm_omni.__file__).parent / "deploy").rglob("*.yaml")
        entries = [
            entry
            for file in files
            for entry in (yaml.load(file.read_text(), yaml.CSafeLoader).get("connectors") or {}).values()
        ]
        return [entry.get("extra", {}) for entry in entries if entry.get("name") == connector]

    def load(self, path):
        """The deployment as the connectors' loader takes it, and as that of the stages reads its devices."""
        return resolve_deploy_yaml(path), [stage.devices for stage in load_deploy_config(path).stages]
