"""The parts of vllm-omni that call a connector, set up from a deployment as its stages set them up."""

import os
from types import SimpleNamespace
from unittest import mock

import torch
from vllm_omni.data_entry_keys import CodesStruct, OmniPayloadStruct
from vllm_omni.distributed.omni_connectors import load_omni_transfer_config
from vllm_omni.distributed.omni_connectors.kv_transfer_manager import (
    KVCacheTransferData,
    OmniKVTransferManager,
)
from vllm_omni.distributed.omni_connectors.model_runner.omni_connector_runtime import (
    _OmniConnectorRuntimeMixin,
)
from vllm_omni.distributed.omni_connectors.transfer_adapter.chunk_transfer_adapter import (
    OmniChunkTransferAdapter,
)
from vllm_omni.distributed.omni_connectors.utils.initialization import resolve_omni_kv_config_for_stage
from vllm_omni.engine import stage_init_utils
from vllm_omni.engine.stage_engine_core_client import StageEngineCoreClient

from harness import Digest, wait_for

_BLOCK_SIZE = 16


class _Deployed:
    def __init__(self, deployment, stage_id, replica):
        os.environ["VLLM_OMNI_REPLICA_ID"] = str(replica)
        edges = load_omni_transfer_config(config_dict=deployment)
        self._model = SimpleNamespace(
            stage_id=stage_id,
            stage_connector_config=stage_init_utils.get_stage_connector_spec(edges, stage_id, True),
            worker_type="generation",
            custom_process_next_stage_input_func=f"{__name__}.as_payload",
        )
        kv = resolve_omni_kv_config_for_stage(edges, stage_id)
        stage_init_utils.inject_omni_kv_connector_config(vars(self._model), kv, stage_id)
        self._replica = replica

    def announced(self):
        """Where the orchestrator tells receivers to find this stage's payloads, and its KV."""
        client = object.__new__(StageEngineCoreClient)  # The constructor would start a model.
        vars(client).update(
            stage_id=self._model.stage_id,
            replica_id=self._replica,
            vllm_config=SimpleNamespace(model_config=self._model),
            _omni_kv_config=self._model.omni_kv_config,
            _kv_sender_initialized=False,
            _kv_sender_info=None,
            _kv_sender_host=None,
        )
        client._initialize_kv_sender_endpoint()
        return {"payload": client._build_payload_sender_info(), "kv": client.get_kv_sender_info()}


class ChunkStage(_Deployed):
    """Has both connectors of a stage that streams: its model runner's, and its scheduler's."""

    def __init__(self, deployment, stage_id, replica=0):
        super().__init__(deployment, stage_id, replica)
        self._runners = _OmniConnectorRuntimeMixin._create_connector(self._model)
        config = SimpleNamespace(model_config=self._model, scheduler_config=SimpleNamespace(max_num_seqs=4))
        self._adapter = OmniChunkTransferAdapter(config)
        self._request = SimpleNamespace(request_id="request", external_req_id="request", resumable=False)

    def send(self, is_last):
        """Sends the chunk that it last received, or else a new one."""
        received = getattr(self._request, "additional_information", None)
        codes = received["codes"]["audio"] if received else torch.randint(1 << 20, (512, 512))
        request = SimpleNamespace(**vars(self._request), is_finished=lambda: is_last)
        self._adapter.save_async({"codes": {"audio": codes}}, request)
        return Digest.of(codes)

    def expect(self, sender):
        self._request.payload_sender_info = sender
        self._adapter._finished_load_reqs.clear()
        self._adapter.load_async(self._request)

    def receive(self):
        """The chunk, and whether it is the last."""
        wait_for(lambda: self._adapter._finished_load_reqs, "a chunk")
        codes = self._request.additional_information["codes"]["audio"]
        return Digest.of(codes), "request" in self._adapter.upstream_exhausted_requests

    def model_setting(self, name):
        return self._adapter.connector.config[name]

    def close(self):
        self._adapter.shutdown()
        self._runners.close()


def as_payload(multimodal_output, **_):
    return OmniPayloadStruct(codes=CodesStruct(audio=multimodal_output["codes"]["audio"]))


class KvRank(_Deployed):
    """One tensor rank's KV manager. All ranks have their share of the heads of the same cache."""

    def __init__(self, deployment, stage_id, *, sends, rank, sizes, replica=0):
        super().__init__(deployment, stage_id, replica)
        os.environ["LOCAL_RANK"] = str(rank)
        self._model.omni_kv_config.update(
            need_send_cache=sends,
            need_recv_cache=not sends,
            recv_timeout=120,
            rank_mapping=dict(zip(("from_tp", "to_tp"), sizes, strict=True)),
        )
        self._manager = OmniKVTransferManager.from_model_config(self._model)
        assert self._manager.connector is not None, "the manager has only logged the connector's error"
        cache = torch.randn(2, 2, 32, _BLOCK_SIZE, 8, 128, generator=torch.Generator().manual_seed(0))
        self._layers = list(cache.bfloat16().chunk(sizes[not sends], dim=4)[rank].contiguous())

    def send(self, blocks, tokens):
        finished = {"request": {"block_ids": blocks, "seq_len": tokens}}
        self._manager.handle_finished_requests_kv_transfer(finished, self._layers, _BLOCK_SIZE, "bfloat16")

    def share(self, blocks, tokens):
        pieces = [layer[side, blocks].flatten(0, 1)[:tokens] for side in (0, 1) for layer in self._layers]
        return list(map(Digest.of, pieces))

    def receive(self, sender):
        self._request = SimpleNamespace(request_id="request", kv_sender_info=sender)
        assert self._manager.receive_kv_cache(self._request)
        cache = self._request.past_key_values
        return list(map(Digest.of, cache.key_cache + cache.value_cache))

    def send_as_a_gpu_would(self, blocks, tokens):
        """From an accelerator, the manager packs the cache into a tensor and not into `bytes`."""

        def as_tensor(data):
            return torch.frombuffer(bytearray(data.to_bytes()), dtype=torch.uint8)

        with mock.patch.object(KVCacheTransferData, "to_gpu_tensor", as_tensor):
            self.send(blocks, tokens)

    def receive_watched(self, sender):
        """Also gives the pool's use while the manager parses the cache, and while the request holds it."""
        parse, used = KVCacheTransferData.from_bytes, []

        def watched(raw):
            used.append(self.pool_use())
            assert isinstance(raw, memoryview), "the manager was given a copy"
            return parse(raw)

        with mock.patch.object(KVCacheTransferData, "from_bytes", watched):
            return self.receive(sender), used, self.pool_use()

    def pool_use(self):
        return self._manager.connector.health()["node"]["pool_bytes_used"]

    def close(self):
        self._manager.close()
