"""Connectors under vllm-omni's factory and KV manager."""

STAGE = "omni.stage:Stage"
KV_STAGE = "omni.stage:KvStage"
KV_PORT_OFFSET = 100  # What the orchestrator adds to `zmq_port` when it points a receiver at a sender.

TOWLINE = "TowlineConnector"
LINK = "omni.native:Link"
KV_RANK = "omni.native:KvRank"
CHUNK_STAGE = "omni.native:ChunkStage"
WORKSHOP = "omni.native:Workshop"
