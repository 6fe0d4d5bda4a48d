"""The drivers for TowlineConnector. They share a package so that the forkserver imports all of them once."""

from vllm_omni.plugins import load_omni_general_plugins

from omni.native.link import Link
from omni.native.pipeline import ChunkStage, KvRank
from omni.native.workshop import Workshop

__all__ = ["ChunkStage", "KvRank", "Link", "Workshop"]

load_omni_general_plugins()
