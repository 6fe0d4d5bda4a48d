"""vLLM's encoder-cache connector. docs/vllm.md is its guide."""

from towline.integrations._settings import written_for

with written_for("vllm", "0.35", "0.36"):
    from towline.integrations.vllm._connector import TowlineECConnector

__all__ = ["TowlineECConnector"]
