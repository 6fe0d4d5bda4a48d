"""The connector of one vllm-omni stage, made as a stage makes it. Data stays here, and digests go out."""

import torch
from vllm_omni.distributed.omni_connectors import ConnectorSpec, OmniConnectorFactory
from vllm_omni.distributed.omni_connectors.kv_transfer_manager import OmniKVCacheConfig, OmniKVTransferManager
from vllm_omni.distributed.omni_connectors.utils.initialization import resolve_connector_spec
from vllm_omni.plugins import load_omni_general_plugins

from harness import Digest

BLOCK_SIZE = 16


class Stage:
    """Puts for the next stage, and gets from the one before."""

    def __init__(self, name, settings, *, stage_id, role):
        load_omni_general_plugins()
        spec = resolve_connector_spec(ConnectorSpec(name, settings), stage_id=stage_id, role=role)
        self._connector = OmniConnectorFactory.create_connector(spec)
        self._id = stage_id

    def put(self, key, outline):
        """Puts `outline` with a random tensor for each tuple, which is its shape. Gives the metadata too."""
        data = _fill(outline)
        accepted, _, metadata = self._connector.put(str(self._id), str(self._id + 1), key, data)
        assert accepted
        return _digest(data), metadata

    def get(self, key, metadata=None):
        found = self._connector.get(str(self._id - 1), str(self._id), key, metadata)
        return found and _digest(found[0])

    def close(self):
        self._connector.close()


class KvStage:
    """The KV manager of stage 0, which sends, or of stage 1."""

    def __init__(self, name, settings, *, role):
        load_omni_general_plugins()
        sends = role == "sender"
        config = OmniKVCacheConfig(
            connector_config={"type": name, **settings, "role": role},
            from_stage="0",
            to_stage="1",
            stage_id=0 if sends else 1,
            engine_input_source=[] if sends else [0],
            need_send_cache=sends,
            need_recv_cache=not sends,
            recv_timeout=120,
        )
        self._manager = OmniKVTransferManager(config)
        assert self._manager.connector is not None, "the manager has only logged the connector's error"

    def send(self, request, blocks, tokens):
        """Sends the first tokens of some blocks of a random cache."""
        layers = [_fill((2, max(blocks) + 2, BLOCK_SIZE, 8, 128)) for _ in range(4)]
        finished = {request: {"block_ids": blocks, "seq_len": tokens}}
        self._manager.handle_finished_requests_kv_transfer(finished, layers, BLOCK_SIZE, "bfloat16")
        return [Digest.of(layer[side, blocks].flatten(0, 1)[:tokens]) for side in (0, 1) for layer in layers]

    def receive(self, request, host, port):
        self._manager.update_sender_info({"host": host, "zmq_port": port})
        data, _ = self._manager.receive_kv_cache_for_request(request)
        return data and [
            Digest.of(layer) for side in ("key_cache", "value_cache") for layer in data["layer_blocks"][side]
        ]

    def close(self):
        self._manager.close()


def _fill(outline):
    if isinstance(outline, dict):
        return {name: _fill(part) for name, part in outline.items()}
    return torch.randn(outline).bfloat16() if isinstance(outline, tuple) else outline


def _digest(data):
    if isinstance(data, dict):
        return {name: _digest(part) for name, part in data.items()}
    if hasattr(data, "release"):  # A piece of the connector's pool.
        digest = Digest.of(data.tensor)
        data.release()
        return digest
    return Digest.of(data) if isinstance(data, torch.Tensor) else data
